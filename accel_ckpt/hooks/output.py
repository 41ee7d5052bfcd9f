"""Keeps a job alive for its last save when the reader of its output has died."""

import os
import select
import stat
import time
from contextlib import suppress

_SIGNAL_SECONDS = 0.25
"""The sender of a signal may come to us before it comes to the reader."""


def discard_if_unread() -> None:
    """Call it at a signal that ends the job. A terminal and SLURM also send that to the `tee` behind a pipe.

    The next `print` or progress bar would then raise BrokenPipeError, before the step's end and its save.
    """
    deadline = time.monotonic() + _SIGNAL_SECONDS
    for descriptor in (1, 2):
        with suppress(OSError):  # The script has closed it.
            if _loses_its_reader(descriptor, deadline):
                nowhere = os.open(os.devnull, os.O_WRONLY)
                os.dup2(nowhere, descriptor)
                os.close(nowhere)


def _loses_its_reader(descriptor: int, deadline: float) -> bool:
    if not stat.S_ISFIFO(os.fstat(descriptor).st_mode):
        return False
    errors = select.poll()
    errors.register(descriptor, select.POLLERR)
    return bool(errors.poll(max(deadline - time.monotonic(), 0) * 1000))
