"""Advisory locks. They end with their process, and where a file system has none, work goes on without."""

import errno
import fcntl
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import ClassVar

from accel_ckpt.errors import CheckpointError
from accel_ckpt.location import LocalPath, Location
from accel_ckpt.store.abilities import abilities_of, is_on_a_local_disk
from accel_ckpt.store.disk import NO_SPACE
from accel_ckpt.store.folder import MANIFEST, is_sign_of_stock
from accel_ckpt.store.lock_file import RUN_LOCK, TAKEN, Busy, LockFile, has_live_holder, is_still_at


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
        if error.errno not in NO_SPACE:  # A job on a full disk must still be able to resume.
            raise
        return True


def is_locked(folder: Path, run: Path) -> bool:
    """Whether a live job has what `lock_run` gives."""
    if folder != run and is_on_a_local_disk(run):
        descriptor = os.open(run, os.O_RDONLY)
        try:
            return not _share(descriptor)
        finally:
            os.close(descriptor)
    is_ours = any(held.is_in(folder) for (process, *_), held in list(_lock_files.items()) if process == os.getpid())
    return is_ours or has_live_holder(folder / RUN_LOCK)


def leased_file(folder: Path) -> Path:
    """What readers lock. Not the folder itself, since that is what a save locks."""
    names = [] if (folder / MANIFEST).exists() else LocalPath(folder).names()
    return folder / next(filter(is_sign_of_stock, names), MANIFEST)


class ReadLease:
    """Keeps retention away from a checkpoint until it is released, or dropped."""

    def __init__(self, folder: Location) -> None:
        descriptors: list[int] = []
        self.release = weakref.finalize(self, _unlock, descriptors, os.getpid())
        self.is_refused = False
        """Whether the checkpoint is being removed or cut down already."""
        if isinstance(folder, LocalPath):
            with suppress(OSError, CheckpointError):  # What is wrong with the folder is for the read to report.
                descriptors.append(os.open(leased_file(folder.path), os.O_RDONLY | os.O_NONBLOCK))
                self.is_refused = not _share(descriptors[0])


def _share(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:  # Any other error means that the file system has no locks.
        return error.errno not in TAKEN
    return True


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
        descriptors.append(os.open(file, os.O_RDONLY | os.O_NONBLOCK))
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
    with exclusively(leased_file(folder)) as is_free:
        return not is_free


@contextmanager
def unless_in_use(folder: Path) -> Iterator[bool]:
    """Keeps saves and other jobs' retention away from a checkpoint. Yields False if it is being read or written."""
    held: list[Lock] = []
    with exclusively(leased_file(folder)) as is_free:
        with suppress(Busy):
            held += [lock_folder(folder)] if is_free else []
        try:
            yield bool(held)
        finally:
            held.clear()


def has_locks(file: Path) -> bool:
    try:
        with file.open("rb") as opened:
            fcntl.flock(opened, fcntl.LOCK_UN)
    except OSError as error:
        return error.errno == errno.ENOENT
    return True
