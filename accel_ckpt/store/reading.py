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
    """The checkpoint was replaced during a read. The new one may be perfectly sound."""


class ReadHandle:
    """A shared lock on a local checkpoint, held until it is released or garbage-collected. A URL gets none."""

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
        """Raises if the checkpoint was saved again. Call it after code that opened the files by their paths."""
        if isinstance(self.location, _Pinned):
            self.location.require_same()


def _share(descriptor: int) -> None:
    """Takes the shared lock. It retries, because `is_being_read` holds the exclusive one for an instant."""
    for _ in range(1000):
        if try_flock(descriptor, fcntl.LOCK_SH) is not False:
            return
        os.sched_yield()


def is_being_read(checkpoint: Path) -> bool:
    """Whether a `ReadHandle` is held. It unlocks at once: on SMB a lock fails reads, and BeeGFS moves no open file."""
    file = _locked_by_readers(checkpoint)
    # NFS needs a writable descriptor for an exclusive lock. That comes second, as a bucket mount may begin an upload.
    for access in (os.O_RDONLY, os.O_RDWR):
        try:
            descriptor = os.open(file, access | os.O_NONBLOCK)
        except OSError:
            return False
        is_free = try_flock(descriptor, fcntl.LOCK_EX)
        has_locks = try_flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
        if is_free is not None or not has_locks:
            return is_free is False
    return False


def _locked_by_readers(checkpoint: Path) -> Path:
    """The file that readers lock. Other machines would not see a lock on the folder."""
    if checkpoint.is_file():
        return checkpoint
    if (checkpoint / MANIFEST).exists():
        return checkpoint / MANIFEST
    return checkpoint / next(filter(is_sign_of_stock, LocalPath(checkpoint).names()), MANIFEST)


class _Pinned(LocalPath):
    """A path that raises once the checkpoint's manifest has changed. A save changes that before any old file."""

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
    """Like `ReadHandle.location`, but without the lock, for a short read that need not hold off retention."""
    if not isinstance(checkpoint, LocalPath) or isinstance(checkpoint, _Pinned):
        return checkpoint
    return _pin(checkpoint, checkpoint, _stamp_of(checkpoint))
