"""`accel-ckpt run` puts this folder on PYTHONPATH, so each Python process of its command runs this file at its start.

`accel-ckpt rehearse` does the same. Else this imports nothing until the process asks for an Accelerator or a Trainer.
"""

import os
import sys


class _Trigger:
    def find_spec(self, name: str, *_: object) -> object:
        # All that `install` hooks. They import each other, and one that is half imported could not be hooked.
        if name not in ("accelerate.accelerator", "transformers.trainer", "transformers.trainer_utils"):
            return None
        sys.meta_path.remove(self)  # type: ignore[arg-type]
        try:
            from accel_ckpt.launch.install import install
        except ImportError as error:
            print(f"[accel_ckpt] WARNING {sys.executable} runs without accel_ckpt: {error}", file=sys.stderr)
            return None
        from importlib.util import find_spec

        install()
        return find_spec(name)


def _run_the_one_that_this_hides() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    own = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)


def _join_the_rehearsal() -> None:
    try:
        from accel_ckpt.rehearsal.inside.entry import begin
    except ImportError:  # Another Python may do a chore. The rehearsal stops it if it imports torch.
        return
    begin()


sys.meta_path.insert(0, _Trigger())  # type: ignore[arg-type]
_run_the_one_that_this_hides()
if "ACCEL_CKPT_REHEARSAL" in os.environ:
    _join_the_rehearsal()
