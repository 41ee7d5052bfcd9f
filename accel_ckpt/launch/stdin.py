"""Gives a restart the standard input that the first attempt had.

Else `bash < job.sh` or `python - <<END` would find nothing left to read, and end as if the job had finished.
"""

import ctypes
import fcntl
import os
import select
import tempfile
from contextlib import suppress

_SPLICE_F_NONBLOCK = 2


class StandardInput:
    """A terminal, and a pipe that is still being written, cannot be read again and are left as they are."""

    def __init__(self) -> None:
        self._position: int | None = None
        self._content = b""
        with suppress(OSError):  # It is no file.
            self._position = os.lseek(0, 0, os.SEEK_CUR)
        with suppress(OSError):  # It is no pipe.
            self._content = _content_of_finished_pipe()

    def rewind(self) -> None:
        if self._position is not None:
            os.lseek(0, self._position, os.SEEK_SET)
        elif self._content:
            with tempfile.TemporaryFile() as copy:
                copy.write(self._content)
                copy.seek(0)
                os.dup2(copy.fileno(), 0)


def _content_of_finished_pipe() -> bytes:
    """It stays in the pipe, since a shell's `while read` loop around this process may be waiting for the rest."""
    size, hang_ups = fcntl.fcntl(0, fcntl.F_GETPIPE_SZ), select.poll()
    hang_ups.register(0, select.POLLHUP)
    if not hang_ups.poll(0):
        return b""
    read_end, write_end = os.pipe()
    with open(read_end, "rb") as copy:
        with open(write_end, "wb"):
            fcntl.fcntl(write_end, fcntl.F_SETPIPE_SZ, size)
            ctypes.CDLL(None).tee(0, write_end, ctypes.c_size_t(size), _SPLICE_F_NONBLOCK)
        return copy.read()
