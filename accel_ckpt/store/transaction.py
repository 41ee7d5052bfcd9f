"""Writing, replacing and deleting a folder's files, so that a crash at any instant leaves them whole or absent.

Files are written in a staging folder. Its lock keeps other writers out, and shows that its writer is alive.
docs/format.md lists the steps of each kind of transaction.
"""

import errno
import os
import re
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from typing_extensions import Self

from accel_ckpt import meter
from accel_ckpt.errors import CheckpointError, escape
from accel_ckpt.location import LocalPath
from accel_ckpt.store import disk, marks, replacing
from accel_ckpt.store.abilities import abilities_of
from accel_ckpt.store.folder import (
    EVERYTHING,
    MANIFEST,
    MARK,
    PREPARED,
    STAGING,
    Form,
    form_of,
    is_bookkeeping,
    is_moving,
)
from accel_ckpt.store.lease import LEASE, Busy
from accel_ckpt.store.locks import WriterLock, is_locked
from accel_ckpt.store.reading import is_being_read

if TYPE_CHECKING:
    from accel_ckpt.store.manifest import Manifest

HIDDEN = re.compile(r"\..+\.accel_ckpt\.new")
TIMEOUT = 1800.0
"""How long a command waits for another writer."""
_POLL_SECONDS = 0.05


class Transaction(ABC):
    """For a checkpoint, call `prepare` and `commit`; for other files, `publish`. Then call `close`.

    Any rank can construct one to learn the staging folder. Only the one that `begin` returns may write.
    """

    def __init__(self, folder: Path, hide_in: Path | None = None) -> None:
        self.folder = folder
        self.is_open = False
        self._lock: WriterLock | None = None
        self._locked = folder / STAGING
        self.staging = self._locked
        """Where the files are written."""

    @property
    def committed(self) -> Path:
        """The folder that holds the whole checkpoint between `commit` and `close`."""
        return self.folder

    def lock(self) -> None:
        """Raises Busy, or FileNotFoundError if another writer has just moved the folder."""
        disk.make_folder(self._locked.parent)
        if self._locked.is_symlink():
            raise CheckpointError(f"{escape(self._locked)} is a link, where a save makes a folder. Remove the link.")
        self._locked.mkdir(exist_ok=True)
        self._lock, self.is_open = WriterLock(self._locked), True

    def note_contents(self) -> None:
        """Call it when the save's call returns. Files written into the folder after that are not replaced."""
        return

    @abstractmethod
    def prepare(self, manifest: "Manifest") -> None:
        """Stages the manifest, whose files must all be flushed. With several nodes, all prepare before any commits."""

    def commit(self) -> None:
        if self._lock:
            self._lock.require_held()
        self._commit()

    @abstractmethod
    def _commit(self) -> None: ...

    @abstractmethod
    def publish(self, outdated: Iterable[str] = (), known: Collection[str] = ()) -> None:
        """Moves the flushed files into place, and deletes the `outdated`. A cached listing may lack the `known`."""

    @abstractmethod
    def close(self) -> list[str]:
        """Completes what was committed, and discards what was not. Returns the files that a later write overrode."""

    def release(self) -> None:
        """Unlocks without any cleanup. The next writer completes or discards what is staged."""
        if self._lock:
            self._lock.release()
        self._lock, self.is_open = None, False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.close()
        finally:
            self.release()


class ByRename(Transaction):
    """A new folder, written under a hidden name. Renaming it is the commit, so nobody finds it half-written."""

    def __init__(self, folder: Path, hide_in: Path | None = None) -> None:
        super().__init__(folder)
        self.staging = self._locked = (hide_in or folder.parent) / hidden_name(folder)
        self._is_renamed = False

    def clear(self) -> None:
        """Empties the staging folder of what a killed save left."""
        try:
            disk.empty(self.staging, but=[LEASE])
        except PermissionError:  # Another user's killed save. We may still rename it out of the way.
            self.release()
            self.staging.rename(self.staging.with_name(hidden_name(Path(uuid.uuid4().hex))))
            self.lock()

    def prepare(self, manifest: "Manifest") -> None:
        disk.write_new(self.staging / MANIFEST, manifest.to_bytes())
        disk.flush_folders(self.staging)

    def _commit(self) -> None:
        if not self._rename():
            self._merge()

    def _rename(self) -> bool:
        """False if the user's own code has created the folder meanwhile."""
        assert self._lock
        if os.path.lexists(self.folder):
            return False
        try:
            self._lock.rename_folder(self.folder)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            return False
        self._is_renamed = True
        disk.flush(self.folder.parent)
        return True

    def _merge(self) -> None:
        """Hands the staged files to a transaction inside the existing folder, and commits that."""
        is_checkpoint = (self.staging / MANIFEST).exists()
        with begin(self.folder, is_checkpoint=is_checkpoint) as inside:
            disk.move_entries(self.staging, inside.staging, leave=lambda name: name in (MANIFEST, LEASE))
            if is_checkpoint:
                disk.move(self.staging / MANIFEST, inside.staging / PREPARED)
                inside.commit()
            else:
                inside.publish()

    def publish(self, outdated: Iterable[str] = (), known: Collection[str] = ()) -> None:
        disk.flush_folders(self.staging)
        self.commit()

    def close(self) -> list[str]:
        if self._lock and not self._is_renamed:
            self._lock.delete_folder()
        self.release()
        return []


class ByMarker(Transaction):
    """Stages inside the folder, which may hold an older checkpoint or the user's files, and so is never renamed.

    A folder that is no checkpoint yet is marked incomplete. Renaming the staged manifest is the commit, and the files
    then move up.
    """

    _listing: replacing.Listing | None = None
    _owns_folder = False
    """Whether the folder is removed if it ends up empty."""
    _owns_mark = False
    """Whether the folder's mark was written by a transaction, and not by an upload or a move."""

    @property
    def committed(self) -> Path:
        return self.staging

    def lock(self) -> None:
        self._owns_folder = not os.path.lexists(self.folder)
        self._owns_mark = self._locked.exists()
        super().lock()

    def settle(self, keeps_staged: bool = False) -> list[str]:
        """Completes a committed save or a begun deletion, and discards any other staged files."""
        later = []
        if is_moving(LocalPath(self.folder)):
            replacing.withdraw_half_a_copy(self._locked)  # The copy is written before the files move up.
            later = replacing.move_up(self.folder)
        # Without rename, the commit copies PREPARED. If that were deleted first, the copy would count as committed.
        if (self._locked / PREPARED).exists():
            (self._locked / MANIFEST).unlink(missing_ok=True)
        if not keeps_staged:
            replacing.withdraw_half_a_copy(self.folder)
            disk.empty(self._locked, but=[LEASE])
        if (self.folder / MARK).exists():
            marks.carry_out(self.folder, is_of_a_transaction=self._owns_mark)
        return later

    def mark(self, to_delete: list[str]) -> None:
        """Marks a folder without a manifest as incomplete. If it stays so, `settle` deletes the listed files."""
        marks.write(self.folder, to_delete)
        self._owns_mark = True

    def note_contents(self) -> None:
        self._listing = replacing.listing_of(self.folder)

    def prepare(self, manifest: "Manifest") -> None:
        replacing.require_room_for(self.folder, manifest.files)
        listing = replacing.listing_of(self.folder) if self._listing is None else self._listing
        replacing.record_listing(self.folder, listing)
        disk.write_new(self.staging / PREPARED, manifest.to_bytes())
        disk.flush_folders(self.staging)
        disk.flush(self.folder)

    def _commit(self) -> None:
        disk.move(self.staging / PREPARED, self.staging / MANIFEST)
        disk.flush(self.staging)

    def publish(self, outdated: Iterable[str] = (), known: Collection[str] = ()) -> None:
        disk.flush_folders(self.staging)
        names = sorted({*known, *disk.payload_files(self.staging)})
        replacing.require_room_for(self.folder, names)
        is_marked = (self.folder / MARK).exists()
        if is_marked:
            self.mark(names)
        disk.remove_files(self.folder, outdated)  # First, so that old and new shards are never seen together.
        for name in names:
            replacing.make_way(self.folder, name)
        disk.move_entries(self.staging, self.folder, known, leave=is_bookkeeping)
        if is_marked:
            (self.folder / MARK).unlink()
            disk.flush(self.folder)

    def delete(self, names: list[str], everything: bool = False) -> None:
        """Deletes these files, or with `everything` all, as stock's limits do. The mark and the manifest come first."""
        if self.folder.is_symlink():
            raise Busy(f"{escape(self.folder)} is a link, and what it leads to is not ours to delete.")
        if everything:
            names = disk.payload_files(self.folder)
        for parent in {(self.folder / name).parent for name in names}:  # Fail before anything is deleted.
            if parent.is_dir() and not os.access(parent, os.W_OK | os.X_OK):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(parent))
        try:
            self.mark(names)
        except OSError as error:  # On a full disk, delete without the mark, and the manifest last.
            if error.errno not in disk.NO_SPACE:
                raise
            disk.remove_files(self.folder, sorted(names, key=lambda name: name == MANIFEST))
        (self.folder / MANIFEST).unlink(missing_ok=True)
        disk.flush(self.folder)
        disk.remove_files(self.folder, names)
        if everything:
            disk.empty(self.folder, but=[MARK, STAGING])
        self._owns_folder = True

    def close(self) -> list[str]:
        if not self.is_open:
            return []
        is_ours = self._owns_folder or (self.folder / MARK).exists()
        later = self.settle()
        if self._lock:
            self._lock.remove_folder()
        else:
            disk.remove_if_empty(self._locked)
        self.release()
        if is_ours:
            disk.remove_if_empty(self.folder)
        return later


class InPlace(ByMarker):
    """A new folder on a mount that cannot rename one. Files are written under their final names and the mark."""

    def __init__(self, folder: Path, hide_in: Path | None = None) -> None:
        super().__init__(folder)
        self.staging, self._manifest = folder, b""

    def note_contents(self) -> None:
        return

    def prepare(self, manifest: "Manifest") -> None:
        self._manifest = manifest.to_bytes()
        disk.flush_folders(self.folder)

    def _commit(self) -> None:
        disk.write_new(self.folder / MANIFEST, self._manifest)
        (self.folder / MARK).unlink()
        disk.flush(self.folder)
        self.close()  # Frees the staging folder for the unsharded copy's own transaction.

    def close(self) -> list[str]:
        if self.is_open and (self.folder / MARK).exists():  # The save has failed, and all in the folder is its own.
            disk.empty(self.folder, but=[MARK, STAGING])
        return super().close()


def begin(
    folder: Path,
    hide_in: Path | None = None,
    timeout: float = TIMEOUT,
    is_checkpoint: bool = True,
    keeps_staged: bool = False,
) -> Transaction:
    """Waits for any other writer, and returns a locked transaction with an empty staging folder.

    With `hide_in`, a new folder is staged under a hidden name in that directory. The caller then promises that nobody
    else writes into `folder` before the commit. With `keeps_staged`, the last writer's staged files stay.
    """
    deadline = time.monotonic() + timeout
    while True:
        try:
            is_new = hide_in is not None and not os.path.lexists(folder)
            if is_new and (hidden := _begin_hidden(folder, hide_in)):
                return hidden
            return _begin_inside(folder, is_new and is_checkpoint, is_checkpoint, keeps_staged)
        except (Busy, FileNotFoundError):
            if time.monotonic() > deadline or not folder.parent.is_dir():
                raise
        meter.sleep(_POLL_SECONDS)


def _begin_hidden(folder: Path, hide_in: Path | None) -> ByRename | None:
    """None if the mount cannot rename a folder, or the previous writer has created this one meanwhile."""
    disk.make_folder(folder.parent)
    transaction = ByRename(folder, hide_in)
    transaction.lock()
    with ExitStack() as stack:
        stack.enter_context(transaction)
        transaction.clear()
        abilities = abilities_of(transaction.staging.parent, transaction.staging)
        if os.path.lexists(folder) or not abilities.renames_folders:
            return None
        stack.pop_all()
    return transaction


def _begin_inside(folder: Path, may_be_in_place: bool, is_checkpoint: bool, keeps_staged: bool) -> ByMarker:
    is_in_place = may_be_in_place and not os.path.lexists(folder)
    transaction = InPlace(folder) if is_in_place else ByMarker(folder)
    transaction.lock()
    with ExitStack() as stack:
        stack.callback(transaction.release)
        transaction.settle(keeps_staged)
        if is_in_place and os.listdir(folder) != [STAGING]:
            raise Busy(f"Another job has just saved to {escape(folder)}. Give this job a folder of its own.")
        stack.enter_context(transaction)
        abilities_of(folder, folder / STAGING)
        if is_checkpoint and form_of(LocalPath(folder)) in (None, Form.INCOMPLETE):  # An older version stays valid.
            transaction.mark(EVERYTHING if is_in_place else [])
        stack.pop_all()
    return transaction


def take_over(folder: Path) -> ByMarker:
    """Locks a checkpoint in order to delete from it. Raises Busy if it is being read or written."""
    transaction = ByMarker(folder)
    if is_being_read(folder) or is_locked(folder):
        raise Busy(f"{escape(folder)} is in use by a job or a command.")
    try:
        transaction.lock()
    except OSError as error:
        if error.errno not in disk.NO_SPACE:
            raise
        transaction.is_open = True  # Go on unlocked. A live writer would have created the staging folder.
    transaction.settle()
    return transaction


def is_being_written(folder: Path) -> bool:
    """True from a save's start until its unsharded copy is in place."""
    return is_locked(folder / STAGING) or is_locked(folder)


def hidden_name(folder: Path) -> str:
    return f".{folder.name[:100]}.accel_ckpt.new"
