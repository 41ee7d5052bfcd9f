"""A save until its commit: where it is written, and the lock that keeps other saves out of its folder."""

import os
import re
import time
from pathlib import Path

from accel_ckpt.errors import CheckpointError, first_few
from accel_ckpt.location import LocalPath
from accel_ckpt.store import commit, disk
from accel_ckpt.store.folder import MANIFEST, STAGING
from accel_ckpt.store.locks import RUN_LOCK, Busy, Lock, lock_folder
from accel_ckpt.store.manifest import FileRecord, Manifest

HIDDEN = re.compile(r"\..+\.accel_ckpt\.new")
_POLL_SECONDS = 0.05


def hidden_name(folder: Path) -> str:
    return f".{folder.name[:100]}.accel_ckpt.new"


class Draft:
    """For a node's leader.

    With `hide_in`, a folder that does not exist yet is written there under a hidden name, and renaming it is the
    commit. Then a script that takes the highest `checkpoint-N` never finds a half-written one.
    """

    def __init__(self, folder: Path, hide_in: Path | None = None) -> None:
        self.folder, self._hide_in = folder, hide_in
        self._home = folder
        self._lock: Lock | None = None

    @property
    def is_hidden(self) -> bool:
        return self._home != self.folder

    def staging(self, is_hidden: bool) -> Path:
        """Where the files go, on any rank, once the leader has said whether it `is_hidden`."""
        return self._hide_in / hidden_name(self.folder) if self._hide_in and is_hidden else self.folder / STAGING

    def begin(self, timeout: float) -> None:
        """Waits for any other job's save to this folder, and makes an empty folder to write into."""
        deadline = time.monotonic() + timeout
        while not self._take_lock(is_last_try=time.monotonic() > deadline):
            time.sleep(_POLL_SECONDS)
        if self.is_hidden:
            disk.empty(self._home, but=RUN_LOCK)
        else:
            commit.stage(self.folder)

    def _choose_home(self) -> Path:
        return self.staging(True) if self._hide_in and not os.path.lexists(self.folder) else self.folder

    def _take_lock(self, is_last_try: bool) -> bool:
        self._home = self._choose_home()
        disk.make_folder(self.folder.parent)
        disk.make_folder(self._home)
        try:
            self._lock = lock_folder(self._home)
        except (Busy, FileNotFoundError):  # The other save may just have renamed or removed it.
            if is_last_try:
                raise
            return False
        if self.is_hidden and os.path.lexists(self.folder):
            self.abandon()
        return self._lock is not None

    def prepare(self, manifest: Manifest) -> None:
        """Every file in the manifest must have been flushed."""
        if self.is_hidden:
            disk.write_new(self._home / MANIFEST, manifest.to_bytes())
            disk.flush_folders(self._home)
        else:
            commit.prepare(self.folder, manifest)

    def commit(self) -> None:
        assert self._lock
        if not self.is_hidden:
            commit.commit(self.folder)
        elif os.path.lexists(self.folder):  # The user's own code has made it meanwhile.
            self._lock = None
            self._lock = lock_folder(self.folder)
            commit.stage(self.folder).rmdir()
            disk.move_folder(self._home, self.folder / STAGING)
        else:
            disk.move_folder(self._home, self.folder)
            self._lock.follow(self.folder)
        self._home = self.folder

    def abandon(self) -> None:
        if self._lock and self._home.is_dir():
            disk.empty(self._home, but=RUN_LOCK) if self.is_hidden else commit.tidy(self.folder)
            self.release()
            disk.remove_if_empty(self._home)

    def release(self) -> None:
        self._lock = None


def require_written(staging: Path, files: dict[str, FileRecord]) -> None:
    """Just before the commit: a cleaner, another job or the user's own code may have been at them."""

    def is_there(name: str) -> bool:
        return (staging / name).is_file() and (staging / name).stat().st_size == files[name].size

    if lost := [name for name in files if not is_there(name)]:
        raise CheckpointError(
            f"Something removed or changed {first_few(lost)} in {staging} while it was being saved, so it was not "
            "committed. Earlier checkpoints are untouched. Keep other jobs and cleaning scripts out of that folder."
        )


def keep_a_copy(folder: Path, manifest: Manifest) -> Path:
    """Of the checkpoint that is about to be replaced, under a longer name. Hard links make it free."""
    target = folder.with_name(f"{folder.name}.{manifest.id[:8]}")
    if commit.committed_id(target) != manifest.id:
        draft = Draft(target)
        draft.begin(timeout=0)
        for name in (name for name in manifest.files if (folder / name).is_file()):
            disk.link_or_copy(folder / name, target / STAGING / name)
        draft.prepare(manifest)
        draft.commit()
        commit.finish_move(target)
    return target


def clear_if_idle(folder: Path) -> bool:
    """Completes or clears away what a crash has left in it. False if a save is at work there."""
    try:
        lock: Lock | None = lock_folder(folder)
    except Busy:
        return False
    except FileNotFoundError:
        return True
    disk.empty(folder, but=RUN_LOCK) if HIDDEN.fullmatch(folder.name) else commit.tidy(folder)
    del lock
    disk.remove_if_empty(folder)
    return True


def clear_hidden(parent: Path, like: str | None = None) -> None:
    """With `like`, only those whose names differ from it in their numbers: the folder may hold other jobs' saves."""
    kind = like and re.sub(r"\d+", "0", hidden_name(Path(like)))
    for name in filter(HIDDEN.fullmatch, LocalPath(parent).names()):
        if kind in (None, re.sub(r"\d+", "0", name)):
            clear_if_idle(parent / name)
