"""A save until its commit: where it is written, and the lock that keeps other saves out of its folder."""

import os
import re
import time
import uuid
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path

from accel_ckpt.errors import CheckpointError, first_few
from accel_ckpt.formats.names import series_of
from accel_ckpt.location import LocalPath
from accel_ckpt.store import commit, disk
from accel_ckpt.store.abilities import PROBE, abilities_of
from accel_ckpt.store.folder import EVERYTHING, MANIFEST, MARK, STAGING
from accel_ckpt.store.lock_file import RUN_LOCK, Busy
from accel_ckpt.store.locks import Lock, lock_folder
from accel_ckpt.store.manifest import FileRecord, Manifest

HIDDEN = re.compile(r"\..+\.accel_ckpt\.new")
BOOKKEEPING = (RUN_LOCK, MARK)
"""What may lie among a draft's files without being one."""
_PROBE_SECONDS = 600
_POLL_SECONDS = 0.05


def hidden_name(folder: Path) -> str:
    return f".{folder.name[:100]}.accel_ckpt.new"


class Mode(Enum):
    STAGED = auto()
    """In the folder's staging folder, and moved up after the commit. See store/commit.py."""
    HIDDEN = auto()
    """A new folder, under a hidden name. Renaming it is the commit, so scripts never find it half-written."""
    DIRECT = auto()
    """A new folder on a mount that cannot rename one. It is marked incomplete until its manifest is written."""


class Draft:
    """For a node's leader. `hide_in` says where a new folder may be hidden, and that nobody else writes into it."""

    def __init__(self, folder: Path, hide_in: Path | None = None) -> None:
        self.folder, self._hide_in, self.mode = folder, hide_in, Mode.STAGED
        self._lock: Lock | None = None
        self._manifest = b""

    def staging(self, mode: Mode) -> Path:
        """Where the files go, on any rank, once the leader has chosen the mode."""
        if self._hide_in and mode is Mode.HIDDEN:
            return self._hide_in / hidden_name(self.folder)
        return self.folder if mode is Mode.DIRECT else self.folder / STAGING

    @property
    def _home(self) -> Path:
        return self.staging(self.mode) if self.mode is Mode.HIDDEN else self.folder

    def begin(self, timeout: float) -> None:
        """Waits for any other job's save to this folder, and makes an empty folder to write into."""
        deadline = time.monotonic() + timeout
        while not self._take_lock(is_last_try=time.monotonic() > deadline):
            time.sleep(_POLL_SECONDS)
        if self.mode is Mode.HIDDEN:
            disk.empty(self._home, but=[RUN_LOCK])
        elif self.mode is Mode.DIRECT and set(LocalPath(self.folder).names()) <= {RUN_LOCK}:
            commit.mark(self.folder, EVERYTHING)
        else:
            self.mode = Mode.STAGED
            commit.stage(self.folder)

    def _take_lock(self, is_last_try: bool) -> bool:
        disk.make_folder(self.folder.parent)
        is_new = not os.path.lexists(self.folder)
        abilities = abilities_of((self._hide_in or self.folder.parent) if is_new else self.folder)
        if_new = Mode.HIDDEN if abilities.renames_folders else Mode.DIRECT
        self.mode = if_new if is_new and self._hide_in else Mode.STAGED
        if self.mode is Mode.HIDDEN and self._home.is_symlink():
            raise CheckpointError(f"{self._home} is a link, where a save makes a folder of its own. Remove the link.")
        disk.make_folder(self._home)
        try:
            self._lock = lock_folder(self._home)
        except (Busy, FileNotFoundError):  # The other save may just have renamed or removed it.
            if is_last_try:
                raise
            return False
        if self.mode is Mode.HIDDEN and os.path.lexists(self.folder):
            self.abandon()
        return self._lock is not None

    def prepare(self, manifest: Manifest | None) -> None:
        """Every file in the manifest must have been flushed. Only a new folder can do without one."""
        if self.mode is Mode.STAGED and manifest:
            commit.prepare(self.folder, manifest)
            return
        self._manifest = manifest.to_bytes() if manifest else b""
        if self.mode is Mode.HIDDEN and manifest:
            disk.write_new(self._home / MANIFEST, self._manifest)
        disk.flush_folders(self._home)

    def commit(self) -> None:
        assert self._lock
        self._lock.require_held()
        if self.mode is Mode.STAGED:
            commit.commit(self.folder)
        elif self.mode is Mode.DIRECT:
            if self._manifest:
                disk.write_new(self.folder / MANIFEST, self._manifest)
            (self.folder / MARK).unlink()
            disk.flush(self.folder)
        elif os.path.lexists(self.folder):  # The user's own code has made it meanwhile.
            self._lock = None
            self._lock = lock_folder(self.folder)
            commit.stage(self.folder).rmdir()
            disk.move_folder(self._home, self.folder / STAGING)
        else:
            disk.move_folder(self._home, self.folder)
            self._lock.follow(self.folder)
        self.mode = Mode.STAGED

    def abandon(self) -> None:
        if self._lock and self._home.is_dir():
            if self.mode is Mode.DIRECT:  # All in it is this save's. The mark goes last.
                disk.empty(self.folder, but=BOOKKEEPING)
            if self.mode is Mode.HIDDEN:
                disk.empty(self._home, but=[RUN_LOCK])
            else:
                commit.tidy(self.folder)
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


def keep_a_copy(folder: Path, manifest: Manifest | None) -> Path:
    """Of the checkpoint that is about to be replaced. Hard links make it free.

    Its name does not begin as the folder's does, since scripts read a number from every `checkpoint*`.
    """
    target = folder.with_name(f"kept-{folder.name}.{manifest.id[:8] if manifest else uuid.uuid4().hex[:8]}")
    if not manifest or commit.committed_id(target) != manifest.id:
        draft = Draft(target, hide_in=folder.parent)
        draft.begin(timeout=0)
        names = (
            manifest.files if manifest else (n for n in LocalPath(folder).files() if not n.startswith(".accel_ckpt"))
        )
        for name in (name for name in names if (folder / name).is_file()):
            disk.link_or_copy(folder / name, draft.staging(draft.mode) / name)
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
    if HIDDEN.fullmatch(folder.name):
        disk.empty(folder, but=[RUN_LOCK])
    else:
        commit.tidy(folder)
    del lock
    disk.remove_if_empty(folder)
    return True


def clear_hidden(parent: Path, like: str | None = None) -> None:
    """With `like`, only those whose names differ from it in their numbers: the folder may hold other jobs' saves."""
    series = like and series_of(hidden_name(Path(like)))
    for name in LocalPath(parent).names():
        if HIDDEN.fullmatch(name) and not (parent / name).is_symlink() and series in (None, series_of(name)):
            clear_if_idle(parent / name)
        elif name.startswith(PROBE):
            with suppress(FileNotFoundError):  # It was a live job's.
                if not like or time.time() - (parent / name).stat().st_mtime > _PROBE_SECONDS:
                    disk.remove_tree(parent / name)
