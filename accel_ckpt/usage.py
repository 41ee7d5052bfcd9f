"""Warns, once, if the command of `accel-ckpt run` trains or ends without having used accel_ckpt."""

import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

_UNUSED = "ACCEL_CKPT_UNUSED"
"""Names a temporary file, which the first process to use accel_ckpt deletes."""
_WARNING = (
    "[accel_ckpt] WARNING The command has ended without using accel_ckpt: none of its processes here made a Trainer, "
    "or saved or loaded with an Accelerator or a DeepSpeed engine. If one did, check that it runs the Python in which "
    "accel_ckpt is installed, without -E, -I or -S, and that it is given PYTHONPATH."
)
_EARLY_WARNING = (
    "[accel_ckpt] WARNING This process trains without a Trainer, an Accelerator or a DeepSpeed engine so far. Unless "
    "it makes one and saves through that, accel_ckpt does not see its checkpoints, and the options of `accel-ckpt run` "
    "do not apply to them."
)


def note_use() -> bool:
    """Returns whether this process is the first."""
    if marker := os.environ.pop(_UNUSED, None):
        with suppress(OSError):  # Another rank was first, or the file is on another machine.
            os.unlink(marker)
            return True
    return False


def warn_of_training() -> None:
    """It takes the place of the warning at the end."""
    if note_use():
        print(_EARLY_WARNING, file=sys.stderr, flush=True)


def watch_for_use() -> dict[str, str]:
    """Starts a process that warns if this one ends first. Returns the variables that this one must pass on."""
    import psutil

    command = psutil.Process()
    descriptor, marker = tempfile.mkstemp(prefix="accel_ckpt-unused-")
    os.close(descriptor)

    def is_running() -> bool:
        with suppress(psutil.NoSuchProcess):
            return bool(command.is_running() and command.status() != psutil.STATUS_ZOMBIE)
        return False

    if child := os.fork():
        os.waitpid(child, 0)
        return {_UNUSED: marker}
    try:
        os.setsid()  # Signals for the command are not for it.
        if not os.fork():  # Nor is it a child for which the command might wait.
            os.closerange(0, 2)
            while os.path.exists(marker) and is_running():
                time.sleep(0.02)
            if os.path.exists(marker):
                Path(marker).unlink()
                print(_WARNING, file=sys.stderr, flush=True)
    finally:
        os._exit(0)
