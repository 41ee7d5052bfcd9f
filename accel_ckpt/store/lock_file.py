"""A lock that other machines can see, and that a dead machine does not keep."""

import errno
import fcntl
import os
import socket
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path

from accel_ckpt.errors import CheckpointError, escape

RUN_LOCK = ".accel_ckpt.lock"
TAKEN = (errno.EAGAIN, errno.EACCES)
BEAT_SECONDS = 4.0
STALE_SECONDS = 30.0
"""A holder on another machine that has not rewritten its file for this long is taken to be dead."""
_LENGTH = 256


class Busy(CheckpointError):
    """Another job has the lock."""


class LockFile:
    """Held until dropped.

    On one machine a POSIX record lock decides, which forked loader workers do not inherit. Between machines that is
    not enough: NFS keeps a dead client's lock, and a FUSE mount's locks are known only to its own machine. So the
    holder also rewrites the file every few seconds.
    """

    def __init__(self, folder: Path, run: Path) -> None:
        self._run, self._held = run, _Held(folder.absolute() / RUN_LOCK, run)
        weakref.finalize(self, self._held.give_up)

    def follow(self, folder: Path) -> None:
        """After its folder was renamed."""
        self._held.file = folder / RUN_LOCK

    def is_in(self, folder: Path) -> bool:
        return self._held.file.parent.resolve() == folder.resolve()

    def require_held(self) -> None:
        """A job that was frozen for long may have been taken for dead."""
        if not self._held.is_in_place() and (holder := _holder(_read(self._held.file))) not in ("", self._held.name):
            raise Busy(f"Another job ({escape(holder)}) has taken {self._run} over, so this one must not save there.")


class _Held:
    def __init__(self, file: Path, run: Path) -> None:
        self.file, self._owner = file, os.getpid()
        self.name = f"process {os.getpid()} on {socket.gethostname()}"
        self._descriptor = _take(file, run)
        self._writing, self._is_given_up = threading.Lock(), threading.Event()
        self._beat(0)
        threading.Thread(target=self._keep_beating, name="accel_ckpt lock", daemon=True).start()

    def is_in_place(self) -> bool:
        try:
            return is_still_at(self._descriptor, self.file)
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
            return False

    def _keep_beating(self) -> None:
        while not self._is_given_up.wait(BEAT_SECONDS):
            self._beat(time.time_ns())

    def _beat(self, number: int) -> None:
        # A full disk must not turn into a failure to resume. A lost beat only lets a second job in sooner.
        with self._writing, suppress(OSError):
            if not self._is_given_up.is_set():
                os.pwrite(self._descriptor, f"{self.name}\n{_boot()}\n{number}".ljust(_LENGTH).encode(), 0)
                os.fsync(self._descriptor)

    def give_up(self) -> None:
        if os.getpid() == self._owner:
            self._is_given_up.set()
            with self._writing, suppress(OSError):  # A file that stays does no harm.
                if self.is_in_place():
                    self.file.unlink()
        os.close(self._descriptor)


def _take(file: Path, run: Path) -> int:
    has_broken_in = False
    while True:
        descriptor = os.open(file, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        is_free, text = _try_to_lock(descriptor), os.pread(descriptor, _LENGTH, 0).decode(errors="replace")
        holder, is_elsewhere = _holder(text), _is_elsewhere(text)
        if not is_elsewhere and (is_free or (has_broken_in and not holder)):
            if is_still_at(descriptor, file):  # Or the job before has just removed it, and it keeps nobody out.
                return descriptor
            os.close(descriptor)
            continue
        silent = time.time() - os.fstat(descriptor).st_mtime
        os.close(descriptor)
        if not is_elsewhere or _is_alive(file, text, silent, is_free):
            said = escape(holder) or "unknown"
            raise Busy(f"Another job ({said}) is saving to {run}. Stop it first, or give this job a folder of its own.")
        file.unlink(missing_ok=True)
        has_broken_in = True


def has_live_holder(file: Path) -> bool:
    """It takes no lock, so keeps no job out. Not for the holder's own process, whose lock it would end."""
    try:
        with file.open("rb") as opened:
            is_free, text = _try_to_lock(opened.fileno(), only_ask=True), opened.read(_LENGTH).decode(errors="replace")
            silent = time.time() - os.fstat(opened.fileno()).st_mtime
    except (FileNotFoundError, NotADirectoryError):
        return False
    return _is_alive(file, text, silent, is_free) if _is_elsewhere(text) else not is_free


def _is_elsewhere(text: str) -> bool:
    is_other_host = " on " in (holder := _holder(text)) and not holder.endswith(f" on {socket.gethostname()}")
    return is_other_host or (text.count("\n") > 1 and text.split("\n")[1] != _boot())  # A pod's successor has its name.


def _try_to_lock(descriptor: int, only_ask: bool = False) -> bool:
    try:
        os.lockf(descriptor, os.F_TEST, 0) if only_ask else fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # Any other error means that the file system has no locks.
        return error.errno not in TAKEN
    return True


def _is_alive(file: Path, text: str, silent: float, is_free: bool) -> bool:
    """The machines' clocks may differ, so a lock that is still held is watched for a few beats, however old."""
    end = time.monotonic() + min(max(STALE_SECONDS - silent, 0 if is_free else 2.5 * BEAT_SECONDS), STALE_SECONDS)
    while (now := _read(file)) == text and time.monotonic() < end:
        time.sleep(BEAT_SECONDS / 10)
    return now not in (text, "")


def _read(file: Path) -> str:
    """Opened anew, so that NFS asks its server."""
    try:
        with file.open("rb") as opened:
            return opened.read(_LENGTH).decode(errors="replace")
    except FileNotFoundError:
        return ""


def _boot() -> str:
    file = Path("/proc/sys/kernel/random/boot_id")
    return file.read_text().strip() if file.exists() else ""


def _holder(text: str) -> str:
    return text.partition("\n")[0].strip()


def is_still_at(descriptor: int, file: Path) -> bool:
    return file.exists() and os.path.samestat(os.fstat(descriptor), file.stat())
