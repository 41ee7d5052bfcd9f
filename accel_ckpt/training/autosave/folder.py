"""One run's own folder inside the one that `autosave` names."""

import os
import shutil
import stat
from pathlib import Path

from accel_ckpt.catalog import lineage
from accel_ckpt.catalog.listing import entries_in, read_entry
from accel_ckpt.errors import CheckpointError, size_text
from accel_ckpt.location import LocalPath
from accel_ckpt.store import disk
from accel_ckpt.store.abilities import is_on_a_local_disk, kind_of_mount
from accel_ckpt.store.folder import MANIFEST, MARK, STAGING
from accel_ckpt.store.lease import machine
from accel_ckpt.store.leftovers import is_left_over
from accel_ckpt.store.locks import WriterLock
from accel_ckpt.store.manifest import Manifest
from accel_ckpt.store.run_folder import NAMED_AUTOMATICALLY
from accel_ckpt.store.transaction import HIDDEN
from accel_ckpt.training.cluster.ranks import Storage
from accel_ckpt.training.run import Run
from accel_ckpt.training.staging.memory import Need, available_memory, share_out

_LEFT_TO_OTHERS = 0.25
"""Of a folder in memory. Loader workers and communication libraries die when /dev/shm is full."""
_UNLIMITED = 1 << 62


class AutosaveFolder:
    """Only a node's leader locks it, and only the holder of the lock changes it."""

    def __init__(self, fast: Path, run: Run) -> None:
        self.run, self.trainer = run, run.trainer
        place = lineage.place_of(LocalPath(run.folder))
        self.path = fast / f"accel_ckpt-{run.folder.name[:40]}-{place}-{run.trainer}"
        self.is_in_memory = kind_of_mount(fast) in ("tmpfs", "ramfs")
        self.storage: Storage = "local" if is_on_a_local_disk(_nearest_existing(fast)) else None
        self._lock: WriterLock | None = None

    def lock(self) -> None:
        """A resume executes the pickles in it, and anyone can make a folder of this name in /dev/shm."""
        if self._lock and self.path.is_dir():
            return
        disk.make_folder(self.path.parent)
        self.path.mkdir(mode=0o700, exist_ok=True)
        status = self.path.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
            raise CheckpointError(f"{self.path} is a link, or another user's. Remove it, or choose another folder.")
        self._lock = WriterLock(self.path)

    def finite_ones(self) -> dict[str, Manifest]:
        self.lock()
        entries = entries_in(LocalPath(self.path))
        finite = {entry.name: entry.manifest for entry in entries if entry.manifest and entry.health == "finite"}
        return {name: manifest for name, manifest in finite.items() if manifest.name == name}

    def remove_all(self, but: str | None = None) -> None:
        """What has no autosave's name stays. A link that has one goes, or a later autosave would be written through."""
        if self._lock is None:
            return
        for name in LocalPath(self.path).names():
            if name == but or not (NAMED_AUTOMATICALLY.fullmatch(name) or HIDDEN.fullmatch(name)):
                continue
            path = self.path / name
            if path.is_symlink():
                path.unlink()
            elif HIDDEN.fullmatch(name) or is_left_over(path) or _is_an_autosave(path):
                _remove(path)

    def release(self) -> None:
        """The folder goes too, if it is empty."""
        lock, self._lock = self._lock, None
        if lock:
            lock.remove_folder()

    def need(self, size: int, is_leader: bool) -> Need:
        """The room that this rank needs. The leader also measures what is free, once it has cleared the folder."""
        existing = _nearest_existing(self.path)
        device, usage, room = existing.stat().st_dev, shutil.disk_usage(existing), _UNLIMITED
        if is_leader and usage.total:
            room = usage.free - int(_LEFT_TO_OTHERS * usage.total) if self.is_in_memory else usage.free
        if is_leader and self.is_in_memory:  # Its size may be above the job's limit, which kills the job.
            room = min(room, available_memory())
        if device == _nearest_existing(self.run.folder).stat().st_dev:  # The run's next checkpoint must fit too.
            size *= 2
        return Need(f"{machine()} {device}", size, 0, max(room, 0))

    def require_room(self, needs: list[Need]) -> None:
        if share_out(needs) is None:
            raise CheckpointError(
                f"The next one needs room for {size_text(sum(need.wanted for need in needs))} on all nodes together, "
                f"and a node can spare only {size_text(min(need.available for need in needs))}. Choose a folder with "
                "room for three checkpoints."
            )


def _is_an_autosave(path: Path) -> bool:
    """One whose manifest is damaged counts too."""
    entry = read_entry(LocalPath(path))
    if entry and entry.manifest:
        return entry.manifest.name == path.name
    return bool(entry and entry.error)


def _remove(autosave: Path) -> None:
    """The manifest becomes the mark, which needs no room. That goes last, so a later job knows the remains."""
    if (autosave / MANIFEST).exists():
        disk.move(autosave / MANIFEST, autosave / MARK)
    disk.empty(autosave, but=[MARK, STAGING])
    disk.remove_tree(autosave)


def _nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if os.path.exists(folder))
