"""Completing or clearing away what a killed writer has left."""

import os
from collections.abc import Container
from pathlib import Path

from accel_ckpt.errors import DamageError, UnsupportedError
from accel_ckpt.formats.names import series_of
from accel_ckpt.location import LocalPath
from accel_ckpt.store import disk
from accel_ckpt.store.folder import MANIFEST, MARK, PREPARED, STAGING, is_moving
from accel_ckpt.store.lease import Busy
from accel_ckpt.store.locks import WriterLock
from accel_ckpt.store.manifest import Manifest
from accel_ckpt.store.run_folder import NAMED_AUTOMATICALLY
from accel_ckpt.store.transaction import HIDDEN, ByMarker, begin, hidden_name


def is_left_over(folder: Path) -> bool:
    """Whether a save or a removal has begun in this folder of a run, and has not finished."""
    try:
        names = os.listdir(folder)
    except OSError:  # It is a file, or we may not read it.
        return False
    if folder.is_symlink():
        return False
    if not names:
        return bool(NAMED_AUTOMATICALLY.fullmatch(folder.name))
    return STAGING in names or MARK in names


def clear_if_idle(folder: Path) -> bool:
    """Completes or discards what a killed writer left in the folder. False if a live writer holds its lock."""
    try:
        if HIDDEN.fullmatch(folder.name):
            WriterLock(folder).delete_folder()
        elif os.listdir(folder):
            with ByMarker(folder) as transaction:
                transaction.lock()
        disk.remove_if_empty(folder)
    except Busy:
        return False
    except FileNotFoundError:  # Its writer has just ended.
        pass
    return True


def hidden_in(parent: Path, like: str | None = None) -> list[Path]:
    """The hidden staging folders in `parent`. With `like`, only those for that name with any numbers in it."""
    if not os.access(parent, os.R_OK):
        return []
    names = [name for name in LocalPath(parent).names() if HIDDEN.fullmatch(name)]
    if like is not None:  # The folder may hold other jobs' saves.
        series = series_of(hidden_name(Path(like)))
        names = [name for name in names if series_of(name) == series]
    return [parent / name for name in names if not (parent / name).is_symlink()]


def complete(folder: Path, timeout: float, committed: Container[str] = ()) -> None:
    """Moves a committed save into place, or waits for its writer to do so.

    A crash can come between two nodes' commits. So a prepared save is committed here if its id is in `committed`, the
    ids that other nodes have committed.
    """
    if committed and prepared_id(folder) in committed:
        with ByMarker(folder) as transaction:
            transaction.lock()
            transaction.commit()
    elif is_moving(LocalPath(folder)):
        begin(folder, timeout=timeout, is_checkpoint=False).close()


def prepared_id(folder: Path) -> str | None:
    return _id_in(folder / STAGING / PREPARED)


def committed_id(folder: Path) -> str | None:
    if is_moving(LocalPath(folder)) and (staged := _id_in(folder / STAGING / MANIFEST)):
        return staged
    return _id_in(folder / MANIFEST)


def _id_in(file: Path) -> str | None:
    try:
        return Manifest.read(LocalPath(file)).id
    except (DamageError, UnsupportedError):  # Absent, half-written, or not ours to judge here.
        return None
