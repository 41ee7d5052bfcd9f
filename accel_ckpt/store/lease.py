"""The part of a writer's lock that other machines see: a file that its holder rewrites every few seconds.

File locks are not enough across machines. NFS keeps those of a dead client, a FUSE mount's are local to one machine,
and SMB's would keep others from reading who the holder is.
"""

import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

from accel_ckpt import meter
from accel_ckpt.errors import CheckpointError, escape
from accel_ckpt.store import disk

LEASE = ".accel_ckpt.lock"
BEAT_SECONDS = 4.0
STALE_SECONDS = 30.0
"""A holder on another machine that has not rewritten its file for this long is taken to be dead."""


class Busy(CheckpointError):
    """Another job has the lock."""


def busy(folder: Path, lease_in: Path) -> Busy:
    holder = _read(lease_in / LEASE).partition("\n")[0].strip()
    who = f"Another job ({escape(holder)})" if holder else "Another job"
    return Busy(f"{who} is saving to {escape(folder)}. Stop it first, or give this job a folder of its own.")


class Lease:
    def __init__(self, folder: Path) -> None:
        self._file = folder / LEASE
        self._holder = f"process {os.getpid()} on {machine()}\n{uuid.uuid4().hex}\n"
        self._mutex, self._is_given_up = threading.Lock(), threading.Event()

    def take(self, is_alone_here: bool) -> bool:
        """False if a live job holds it. `is_alone_here` means that `flock` has ruled out a holder on this machine."""
        while not self._create():
            found = _read(self._file)
            if self._is_alive(found, is_alone_here):
                return False
            if _read(self._file) == found:
                self._file.unlink(missing_ok=True)
        threading.Thread(target=self._renew, name="accel_ckpt lock", daemon=True).start()
        return True

    def _create(self) -> bool:
        try:
            with disk.DurableFile(self._file) as file:
                file.write(self._holder.encode())
        except FileExistsError:
            return False
        except PermissionError:  # mountpoint-s3 returns this for a file that exists.
            if not self._file.exists():
                raise
            return False
        return True

    def _is_alive(self, found: str, is_alone_here: bool) -> bool:
        """Waits until the holder rewrites the lease, whose text was `found`, or until it goes stale."""
        if _is_from_this_machine(found) and (is_alone_here or not _has_its_process(found)):
            return False
        # An empty file has just been created, or its creator was killed before it could write.
        patience = STALE_SECONDS - self._age() if found else BEAT_SECONDS / 4
        end = time.monotonic() + min(patience, STALE_SECONDS)
        while _read(self._file) == found and time.monotonic() < end:
            meter.sleep(BEAT_SECONDS / 20)
        return _read(self._file) not in (found, "")

    def _age(self) -> float:
        """Seconds since the last rewrite, by the file system's clock, since the machines' clocks may differ."""
        now = self._file.with_name(f"{LEASE}.{uuid.uuid4().hex}")
        disk.write_new(now, b"")
        try:
            return now.stat().st_mtime - self._file.stat().st_mtime
        except FileNotFoundError:  # Its holder is replacing it, or has given it up.
            return 0
        finally:
            now.unlink()

    def _renew(self) -> None:
        while not self._is_given_up.wait(BEAT_SECONDS):
            # A full disk must not end the job. A missed renewal only lets a second job in sooner.
            with self._mutex, suppress(OSError):
                if not self._is_given_up.is_set() and _read(self._file).startswith(self._holder):
                    disk.write_atomically(self._file, [f"{self._holder}{time.time_ns()}".encode()])

    def is_taken_over(self) -> bool:
        """Whether another job holds it now, which can happen after this one was suspended for long."""
        found = _read(self._file)
        return bool(found) and not found.startswith(self._holder)

    def rename_folder(self, target: Path) -> None:
        with self._mutex:  # SMB renames no folder that has an open file.
            os.replace(self._file.parent, target)
            self._file = target / LEASE

    def give_up(self) -> None:
        self._is_given_up.set()
        with self._mutex, suppress(OSError):  # If it cannot be deleted, it goes stale.
            if _read(self._file).startswith(self._holder):
                self._file.unlink()


def is_leased(folder: Path, is_alone_here: bool) -> bool:
    """Whether a job that `flock` does not show holds the lease. It neither waits nor writes."""
    found = _read(folder / LEASE)
    if _is_from_this_machine(found):
        return not is_alone_here and _has_its_process(found)
    try:
        return bool(found) and time.time() - (folder / LEASE).stat().st_mtime < STALE_SECONDS
    except FileNotFoundError:
        return False


def _read(file: Path) -> str:
    """Empty if the file is missing or unreadable."""
    try:
        return file.read_bytes().decode(errors="replace")
    except OSError:
        return ""


def machine() -> str:
    """Identifies this machine. A restarted pod keeps its host name and containers share a boot id, so it has both."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return f"{socket.gethostname()}\n{boot.read_text().strip() if boot.exists() else ''}"


def _is_from_this_machine(text: str) -> bool:
    return f" on {machine()}\n" in text


def _has_its_process(text: str) -> bool:
    number = text.split()[1]
    return number.isdecimal() and bool(psutil.pid_exists(int(number)))
