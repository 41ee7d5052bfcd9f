"""A reader gets one save whole, or an error, though the folder may be saved again while it reads."""

import os
from collections.abc import Callable
from typing import TypeVar

from accel_ckpt.errors import CheckpointError, escape
from accel_ckpt.location import LocalPath, Location
from accel_ckpt.store.folder import MANIFEST, STAGING

T = TypeVar("T")


class SavedAgain(CheckpointError):
    """Says nothing against the checkpoint that is there now."""


class Pin:
    """Notes which save a folder holds. A commit comes before any file of the old save is touched."""

    def __init__(self, folder: LocalPath) -> None:
        self._folder = folder
        self._files = [os.path.join(folder.path, STAGING, MANIFEST), os.path.join(folder.path, MANIFEST)]
        self._stamp = self._look()

    def _look(self) -> tuple[int, int] | None:
        for file in self._files:
            try:
                status = os.stat(file)
            except OSError:  # What is wrong with the folder is for the read to report.
                continue
            return status.st_size, status.st_mtime_ns
        return None

    def require_same(self) -> None:
        if self._look() != self._stamp:
            raise SavedAgain(
                f"{escape(self._folder)} was saved again or removed while it was being read. Read it again. "
                "A job that saves to numbered folders leaves each one as it is."
            )


class _Pinned(LocalPath):
    _pin: Pin

    def __truediv__(self, relative: str) -> LocalPath:
        return _with_pin(super().__truediv__(relative), self._pin)

    def _checked(self, read: Callable[[], T]) -> T:
        try:
            return read()
        finally:
            self._pin.require_same()

    def is_file(self) -> bool:
        return self._checked(super().is_file)

    def names(self) -> list[str]:
        return self._checked(super().names)

    def size(self) -> int:
        return self._checked(super().size)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self._checked(lambda: LocalPath.read_into(self, offset, buffer))


def _with_pin(path: LocalPath, pin: Pin) -> LocalPath:
    pinned = object.__new__(_Pinned)
    vars(pinned).update(vars(path), _pin=pin)
    return pinned


def pinned(folder: Location) -> Location:
    """Nothing on a mirror is ever replaced, so only a local folder needs it."""
    return _with_pin(folder, Pin(folder)) if isinstance(folder, LocalPath) else folder
