"""The writer's lock: one writer for a folder, among threads, users and machines. It ends with its process."""

import errno
import fcntl
import os
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path

from accel_ckpt.errors import escape
from accel_ckpt.formats.names import AUTOMATIC_FOLDER
from accel_ckpt.hooks.forks import in_each_child
from accel_ckpt.store import disk
from accel_ckpt.store.abilities import is_on_a_local_disk
from accel_ckpt.store.lease import LEASE, Busy, Lease, busy, is_leased

_RETRY_SECONDS = 0.1
"""How long a writer retries. `is_locked` holds the lock for an instant, which must not make a writer fail."""
_CANNOT_WRITE = (*disk.NO_SPACE, errno.EACCES, errno.EPERM, errno.EROFS)


class WriterLock:
    """Held until it is released or garbage-collected.

    On one machine it is a `flock` of the folder itself, which leaves no file and needs no write permission. Other
    machines see a lease in `lease_in`. That defaults to the folder, or to no lease if the folder is on a local disk.
    """

    def __init__(self, folder: Path, lease_in: Path | None = None) -> None:
        """Raises Busy, or FileNotFoundError if the last holder has just moved or removed the folder."""
        self._folder, self._lease_in = folder, lease_in or folder
        self._descriptor = os.open(folder, os.O_RDONLY)
        self._leases: list[Lease] = []
        self.release = weakref.finalize(self, _release, self._descriptor, self._leases, os.getpid())
        _held.add(self)
        in_each_child(_leave_to_parent)
        try:
            self._take(needs_lease=lease_in is not None or not is_on_a_local_disk(folder))
        except BaseException:
            self.release()
            raise

    def _take(self, needs_lease: bool) -> None:
        deadline = time.monotonic() + _RETRY_SECONDS
        while (is_ours := try_flock(self._descriptor, fcntl.LOCK_EX)) is False:
            if time.monotonic() > deadline:
                raise busy(self._folder, self._lease_in)
            time.sleep(_RETRY_SECONDS / 10)
        if is_ours and not os.path.samestat(os.fstat(self._descriptor), os.stat(self._folder)):
            raise FileNotFoundError(errno.ENOENT, "The folder was moved", str(self._folder))
        if not needs_lease:
            return
        lease = Lease(self._lease_in)
        self._leases.append(lease)
        try:
            if not lease.take(is_alone_here=bool(is_ours)):
                raise busy(self._folder, self._lease_in)
        except OSError as error:  # A job must be able to resume from a disk that is full or read-only.
            if error.errno not in _CANNOT_WRITE:
                raise

    def require_held(self) -> None:
        if any(lease.is_taken_over() for lease in self._leases):
            raise Busy(f"Another job has taken {escape(self._folder)} over, so this one must not save there.")

    def rename_folder(self, target: Path) -> None:
        """Renames the locked folder, and keeps the lock."""
        if self._leases:
            self._leases[0].rename_folder(target)
        else:
            os.replace(self._folder, target)
        self._folder = self._lease_in = target

    def remove_folder(self) -> None:
        """Releases the lock, and removes the folder unless the next writer has put its lease there."""
        for lease in self._leases:
            lease.give_up()
        with suppress(OSError):
            self._folder.rmdir()
        self.release()

    def delete_folder(self) -> None:
        """Deletes everything in the folder, and then calls `remove_folder`."""
        disk.empty(self._folder, but=[LEASE])
        self.remove_folder()


def try_flock(descriptor: int, kind: int) -> bool | None:
    """Whether it got the lock. None where the file system has no such lock."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except OSError as error:
        return False if error.errno in (errno.EAGAIN, errno.EACCES) else None
    return True


def unlock(descriptor: int, owner: int) -> None:
    if os.getpid() == owner:  # Closing alone would leave the lock to any child forked meanwhile.
        try_flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


def _release(descriptor: int, leases: list[Lease], owner: int) -> None:
    if os.getpid() == owner:
        for lease in leases:
            lease.give_up()
    unlock(descriptor, owner)


def is_locked(folder: Path, lease_in: Path | None = None) -> bool:
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except (FileNotFoundError, NotADirectoryError):
        return False
    is_free = try_flock(descriptor, fcntl.LOCK_SH)
    unlock(descriptor, os.getpid())
    return is_free is False or is_leased(lease_in or folder, is_alone_here=bool(is_free))


_held = weakref.WeakSet[WriterLock]()
_run_locks = weakref.WeakValueDictionary[tuple[int, int, int], WriterLock]()
_run_locks_mutex = threading.Lock()


def lock_run(run: Path, bookkeeping: Path) -> WriterLock:
    """Locks a run's folder. All managers of one process share the lock.

    If `bookkeeping` is another folder, as with Accelerate's automatic naming, a local disk needs no lease there.
    """
    status = os.stat(run)
    identity = os.getpid(), status.st_dev, status.st_ino
    with _run_locks_mutex:
        lock = _run_locks.get(identity)
        if lock is None:
            needs_lease = bookkeeping == run or not is_on_a_local_disk(run)
            lock = _run_locks[identity] = WriterLock(run, bookkeeping if needs_lease else None)
        return lock


def folder_of_job(run: Path) -> Path | None:
    """The folder that a live job in `run` saves to, or None. Accelerate's automatic naming uses a subfolder."""
    if is_locked(run / AUTOMATIC_FOLDER, run):
        return run / AUTOMATIC_FOLDER
    if is_locked(run) or (run.name == AUTOMATIC_FOLDER and is_locked(run, run.parent)):
        return run
    return None


def _leave_to_parent() -> None:
    """Runs in a forked child, such as a loader worker, which would otherwise keep the folder locked after the job."""
    for lock in list(_held):
        lock.release()
