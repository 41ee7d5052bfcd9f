"""The reader's handle: retention spares what is being read, and a reader gets one save whole or an error."""

import fcntl
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from accel_ckpt.errors import CheckpointError, escape
from accel_ckpt.location import LocalPath, Location
from accel_ckpt.store.folder import MANIFEST, STAGING, is_sign_of_stock
from accel_ckpt.store.locks import try_flock, unlock

T = TypeVar("T")


class SavedAgain(CheckpointError):
    """Says nothing against the checkpoint that is there now."""


class ReadHandle:
    """Held until it is released or dropped. Nothing on a server is replaced or pruned, so there it does nothing."""

    def __init__(self, checkpoint: Location) -> None:
        self.location = pinned(checkpoint)
        """The checkpoint. Reads through it raise once it has been saved again."""
        self.release: Callable[[], object] = lambda: None
        if isinstance(checkpoint, LocalPath):
            with suppress(OSError, CheckpointError):  # What is wrong with the folder is for the read to report.
                descriptor = os.open(_locked_by_readers(checkpoint.path), os.O_RDONLY | os.O_NONBLOCK)
                self.release = weakref.finalize(self, unlock, descriptor, os.getpid())
                _share(descriptor)

    def require_same(self) -> None:
        """After code that opens the files by their paths."""
        if isinstance(self.location, _Pinned):
            self.location.require_same()


def _share(descriptor: int) -> None:
    """`is_being_read` holds the file for an instant."""
    for _ in range(1000):
        if try_flock(descriptor, fcntl.LOCK_SH) is not False:
            return
        os.sched_yield()


def is_being_read(checkpoint: Path) -> bool:
    """It keeps no lock: on SMB that would fail every read of the file, and BeeGFS does not move an open one."""
    file = _locked_by_readers(checkpoint)
    for access in (os.O_RDONLY, os.O_RDWR):  # NFS wants the second, which a bucket mount takes for a wish to write.
        try:
            descriptor = os.open(file, access | os.O_NONBLOCK)
        except OSError:
            return False
        is_free, has_locks = try_flock(descriptor, fcntl.LOCK_EX), try_flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
        if is_free is not None or not has_locks:
            return is_free is False
    return False


def _locked_by_readers(checkpoint: Path) -> Path:
    """A file, since other machines do not see the lock of a folder."""
    if checkpoint.is_file():
        return checkpoint
    if (checkpoint / MANIFEST).exists():
        return checkpoint / MANIFEST
    return checkpoint / next(filter(is_sign_of_stock, LocalPath(checkpoint).names()), MANIFEST)


class _Pinned(LocalPath):
    """Knows which save its checkpoint held. A commit comes before any file of the old save is touched."""

    _checkpoint: LocalPath
    _stamp: tuple[int, int] | None

    def __truediv__(self, relative: str) -> LocalPath:
        return _pin(super().__truediv__(relative), self._checkpoint, self._stamp)

    def require_same(self) -> None:
        if _stamp_of(self._checkpoint) != self._stamp:
            raise SavedAgain(
                f"{escape(self._checkpoint)} was saved again or removed while it was being read. Read it again. "
                "A job that saves to numbered folders leaves each one as it is."
            )

    def _checked(self, read: Callable[[], T]) -> T:
        try:
            return read()
        finally:
            self.require_same()

    def is_file(self) -> bool:
        return self._checked(super().is_file)

    def names(self) -> list[str]:
        return self._checked(super().names)

    def size(self) -> int:
        return self._checked(super().size)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self._checked(lambda: LocalPath.read_into(self, offset, buffer))


def _stamp_of(checkpoint: LocalPath) -> tuple[int, int] | None:
    for file in (f"{checkpoint.path}/{STAGING}/{MANIFEST}", f"{checkpoint.path}/{MANIFEST}"):
        try:
            status = os.stat(file)
        except OSError:  # What is wrong with the folder is for the read to report.
            continue
        return status.st_size, status.st_mtime_ns
    return None


def _pin(path: LocalPath, checkpoint: LocalPath, stamp: tuple[int, int] | None) -> LocalPath:
    located = object.__new__(_Pinned)
    vars(located).update(vars(path), _checkpoint=checkpoint, _stamp=stamp)
    return located


def pinned(checkpoint: Location) -> Location:
    """For a glance that need not keep retention away."""
    if not isinstance(checkpoint, LocalPath) or isinstance(checkpoint, _Pinned):
        return checkpoint
    return _pin(checkpoint, checkpoint, _stamp_of(checkpoint))
