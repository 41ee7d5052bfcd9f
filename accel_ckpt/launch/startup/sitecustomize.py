"""`accel-ckpt run` puts this folder on PYTHONPATH, so each Python process of its command runs this file at its start.

`accel-ckpt rehearse` does the same. Else this imports nothing until the process asks for a library that trains.
"""

import os
import sys


class _Trigger:
    """Calls a function of accel_ckpt just before the first of these modules is imported."""

    def __init__(self, home: str, function: str, *modules: str) -> None:
        self._home, self._function, self._modules = home, function, modules

    def find_spec(self, name: str, *_: object) -> object:
        if name not in self._modules:
            return None
        from importlib import import_module, util

        sys.meta_path.remove(self)  # type: ignore[arg-type]
        try:
            function = getattr(import_module(f"accel_ckpt.launch.{self._home}"), self._function)
        except ImportError as error:
            print(f"[accel_ckpt] WARNING {sys.executable} runs without accel_ckpt: {error}", file=sys.stderr)
        else:
            function()
        return util.find_spec(name)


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


# All that `install` hooks. They import each other, and one that is half imported could not be hooked.
_HOOKED = "accelerate.accelerator", "deepspeed.runtime.engine", "transformers.trainer", "transformers.trainer_utils"
sys.meta_path.insert(0, _Trigger("install", "install", *_HOOKED))  # type: ignore[arg-type]
if "ACCEL_CKPT_UNUSED" in os.environ:
    sys.meta_path.insert(0, _Trigger("unreached", "watch", "torch"))  # type: ignore[arg-type]
_run_the_one_that_this_hides()
if "ACCEL_CKPT_REHEARSAL" in os.environ:
    _join_the_rehearsal()
