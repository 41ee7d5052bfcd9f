"""Holds prefetched bytes until they are read, so that memory does not grow with the number of files."""

import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable

from accel_ckpt.errors import reporting_os_errors

ReadAt = Callable[[int, memoryview], None]
"""Fills a buffer from an offset in what was stored."""
_IN_MEMORY = 16 << 20
_PLACE = "a temporary file (TMPDIR says where)"


class Spool:
    """Keeps the first few megabytes in memory, and the rest in one temporary file."""

    def __init__(self) -> None:
        self._memory, self._end, self._descriptor = _IN_MEMORY, 0, -1
        self._free: dict[int, list[int]] = {}
        self._lock = threading.Lock()

    def store(self, size: int, chunks: Iterable[bytes]) -> ReadAt:
        """Returns a function that reads the data back. Its space is reused once that function is garbage-collected."""
        with self._lock:
            is_in_memory = size <= min(self._memory, _IN_MEMORY // 16)
            if is_in_memory:
                self._memory -= size
        if is_in_memory:
            return _from_memory(memoryview(b"".join(chunks)))
        # Sizes are rounded up to a power of two, so that freed space fits later data. The file is sparse.
        room = 1 << max(size - 1, 0).bit_length()
        start = position = self._reserve(room)

        def read(offset: int, buffer: memoryview) -> None:
            with reporting_os_errors("read", _PLACE):
                os.preadv(self._descriptor, [buffer], start + offset)

        weakref.finalize(read, self._free[room].append, start)
        for whole in chunks:
            chunk = memoryview(whole)
            with reporting_os_errors("write", _PLACE):
                while len(chunk):
                    count = os.pwrite(self._descriptor, chunk, position)
                    chunk, position = chunk[count:], position + count
        return read

    def _reserve(self, room: int) -> int:
        with self._lock, reporting_os_errors("write", _PLACE):
            if self._descriptor < 0:
                with tempfile.TemporaryFile() as file:
                    self._descriptor = os.dup(file.fileno())
                weakref.finalize(self, os.close, self._descriptor).atexit = False  # A request may be under way then.
            if free := self._free.setdefault(room, []):
                return free.pop()
            self._end += room
            return self._end - room


def _from_memory(content: memoryview) -> ReadAt:
    def read(offset: int, buffer: memoryview) -> None:
        buffer[:] = content[offset : offset + len(buffer)]

    return read
