"""Advisory locks. They end with their process, and where a file system has none, work goes on without."""

import errno
import fcntl
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import ClassVar

from accel_ckpt.location import LocalPath, Location
from accel_ckpt.store.abilities import abilities_of, is_on_a_local_disk
from accel_ckpt.store.folder import MANIFEST
from accel_ckpt.store.lock_file import RUN_LOCK, TAKEN, Busy, LockFile, is_still_at


class FolderLock:
    """Held until dropped, with no file to show for it. Other machines do not see it."""

    _held: ClassVar = weakref.WeakValueDictionary[tuple[int, int], "FolderLock"]()

    def __init__(self, folder: Path) -> None:
        descriptor = os.open(folder, os.O_RDONLY)
        self._close = weakref.finalize(self, os.close, descriptor)
        self._close.atexit = False
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # Any other error means that the file system has no locks.
            if error.errno == errno.EWOULDBLOCK:
                self._close()
                raise Busy(
                    f"Another job is saving to {folder}. Stop it first, or give this job a folder of its own."
                ) from error

        if not is_still_at(descriptor, folder):
            raise FileNotFoundError(errno.ENOENT, "The folder was moved", str(folder))

    @classmethod
    def on(cls, folder: Path) -> "FolderLock":
        """A process's managers share one, or they would lock each other out."""
        status = os.stat(folder)
        identity = status.st_dev, status.st_ino
        lock = cls._held[identity] = cls._held.get(identity) or cls(folder)
        return lock

    @classmethod
    def leave_to_parent(cls) -> None:
        """A forked loader worker would keep the run locked after the job's end."""
        for lock in list(cls._held.values()):
            lock._close()
        cls._held.clear()


os.register_at_fork(after_in_child=FolderLock.leave_to_parent)


_lock_files: weakref.WeakValueDictionary[tuple[int, int, int], LockFile] = weakref.WeakValueDictionary()


class Lock:
    """One writer for a folder, until dropped. Where the file system allows no kind of lock, it holds nothing."""

    def __init__(self, held: LockFile | FolderLock | None) -> None:
        self._held = held

    def follow(self, folder: Path) -> None:
        """After its folder was renamed."""
        if isinstance(self._held, LockFile):
            self._held.follow(folder)

    def require_held(self) -> None:
        if isinstance(self._held, LockFile):
            self._held.require_held()


def lock_folder(folder: Path) -> Lock:
    """For one save. It takes a file only where other machines must see the lock."""
    return Lock(FolderLock.on(folder)) if is_on_a_local_disk(folder) else lock_run(folder, folder)


def lock_run(folder: Path, run: Path) -> Lock:
    """A process's managers share one lock: closing any descriptor of the file would end it for all.

    A `folder` that is not the `run` itself is the user's, and gets a file only where other machines must see the lock.
    """
    if folder != run and is_on_a_local_disk(run):
        return Lock(FolderLock.on(run))
    if not _can_hold_a_lock_file(folder):
        return Lock(None)

    def identity() -> tuple[int, int, int]:
        status = os.stat(folder / RUN_LOCK)
        return os.getpid(), status.st_dev, status.st_ino

    if not (folder / RUN_LOCK).exists() or (held := _lock_files.get(identity())) is None:
        held = LockFile(folder, run)
        _lock_files[identity()] = held
    return Lock(held)


def _can_hold_a_lock_file(folder: Path) -> bool:
    try:
        return abilities_of(folder).writes_anywhere
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # A job on a full disk must still be able to resume.
            raise
        return True


class ReadLease:
    """Keeps retention away from a checkpoint until it is released, or dropped."""

    def __init__(self, folder: Location) -> None:
        descriptors: list[int] = []
        self.release = weakref.finalize(self, _unlock, descriptors, os.getpid())
        if isinstance(folder, LocalPath):
            with suppress(OSError):  # No manifest or no locks: then we have nothing that retention would heed.
                descriptors.append(os.open(folder.path / MANIFEST, os.O_RDONLY))
                fcntl.flock(descriptors[0], fcntl.LOCK_SH | fcntl.LOCK_NB)


def _unlock(descriptors: list[int], owner: int) -> None:
    for descriptor in descriptors:
        if os.getpid() == owner:  # Closing alone would leave the lock to any child forked meanwhile.
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


@contextmanager
def exclusively(file: Path) -> Iterator[bool]:
    """Yields False if someone else has a lock on the file."""
    descriptors: list[int] = []
    is_free = True
    try:
        # NFS wants a file open for writing. A bucket mount would take that for a wish to replace it.
        descriptors.append(os.open(file, os.O_RDONLY))
        try:
            fcntl.flock(descriptors[0], fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno != errno.EBADF:
                raise
            descriptors.append(os.open(file, os.O_RDWR))
            fcntl.flock(descriptors[1], fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        is_free = not (descriptors and error.errno in TAKEN)
    try:
        yield is_free
    finally:
        _unlock(descriptors, os.getpid())


def is_being_read(folder: Path) -> bool:
    with exclusively(folder / MANIFEST) as is_free:
        return not is_free
