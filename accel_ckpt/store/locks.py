"""Advisory locks. They end with their process, and where a file system has none, work goes on without."""

import errno
import fcntl
import os
import socket
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import ClassVar

from accel_ckpt.errors import CheckpointError, escape
from accel_ckpt.location import LocalPath, Location
from accel_ckpt.store.folder import MANIFEST

RUN_LOCK = ".accel_ckpt.lock"
_LOCAL_DISKS = ("ext4", "xfs", "btrfs", "zfs", "tmpfs", "overlay", "apfs")
_TAKEN = (errno.EAGAIN, errno.EACCES)


class Busy(CheckpointError):
    """Another job has the lock."""


class RunLock:
    """One writer for a run, until dropped. A POSIX record lock, because forked loader workers do not inherit those."""

    def __init__(self, folder: Path, run: Path) -> None:
        file = folder / RUN_LOCK
        while not _take(descriptor := os.open(file, os.O_RDWR | os.O_CREAT, 0o666), file, run):
            os.close(descriptor)
        self._descriptor, self._file = descriptor, [file.absolute()]
        weakref.finalize(self, _give_up, descriptor, self._file, os.getpid())
        with suppress(OSError):  # Only a courtesy, which a full disk must not turn into a failure to resume.
            os.pwrite(descriptor, f"process {os.getpid()} on {socket.gethostname()}".ljust(100).encode(), 0)

    def follow(self, folder: Path) -> None:
        """After its folder was renamed."""
        self._file[0] = folder / RUN_LOCK


def _take(descriptor: int, file: Path, run: Path) -> bool:
    """False if the job before has removed this file meanwhile, so that a lock on it would keep nobody out."""
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno not in _TAKEN:
            return True
        holder = escape(os.pread(descriptor, 100, 0).decode(errors="replace").strip()) or "unknown"
        os.close(descriptor)
        raise Busy(
            f"Another job ({holder}) is saving to {run}. Stop it first, or give this job a folder of its own."
        ) from error
    return _is_still_at(descriptor, file)


def _is_still_at(descriptor: int, file: Path) -> bool:
    return file.exists() and os.path.samestat(os.fstat(descriptor), file.stat())


def _give_up(descriptor: int, place: list[Path], owner: int) -> None:
    file = place[0]
    with suppress(OSError):  # A file that stays does no harm: the lock ends with the descriptor.
        if os.getpid() == owner and _is_still_at(descriptor, file):
            file.unlink()
    os.close(descriptor)


class FolderLock:
    """One writer for a run, until dropped, with no file to show for it."""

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

        if not _is_still_at(descriptor, folder):
            raise FileNotFoundError(errno.ENOENT, "The folder was moved", str(folder))

    def follow(self, folder: Path) -> None:
        """It is on the folder itself, and moves with it."""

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


_run_locks: weakref.WeakValueDictionary[tuple[int, int, int], RunLock] = weakref.WeakValueDictionary()


def _is_on_a_local_disk(folder: Path) -> bool:
    import psutil

    mounts = (mount for mount in psutil.disk_partitions(all=True) if folder.resolve().is_relative_to(mount.mountpoint))
    return getattr(max(mounts, key=lambda mount: len(mount.mountpoint), default=None), "fstype", None) in _LOCAL_DISKS


Lock = RunLock | FolderLock


def lock_folder(folder: Path) -> Lock:
    """For one save. It takes a file only where other machines must see the lock."""
    return FolderLock.on(folder) if _is_on_a_local_disk(folder) else lock_run(folder, folder)


def lock_run(folder: Path, run: Path) -> Lock:
    """A process's managers share one lock: closing any descriptor of the file would end it for all.

    A `folder` that is not the `run` itself is the user's, and gets a file only where other machines must see the lock.
    """
    if folder != run and _is_on_a_local_disk(run):
        return FolderLock.on(run)

    def identity() -> tuple[int, int, int]:
        status = os.stat(folder / RUN_LOCK)
        return os.getpid(), status.st_dev, status.st_ino

    if not (folder / RUN_LOCK).exists() or (lock := _run_locks.get(identity())) is None:
        lock = RunLock(folder, run)
        _run_locks[identity()] = lock
    return lock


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
        descriptors.append(os.open(file, os.O_RDWR))
        fcntl.flock(descriptors[0], fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        is_free = not (descriptors and error.errno in _TAKEN)
    try:
        yield is_free
    finally:
        _unlock(descriptors, os.getpid())


def is_being_read(folder: Path) -> bool:
    with exclusively(folder / MANIFEST) as is_free:
        return not is_free
