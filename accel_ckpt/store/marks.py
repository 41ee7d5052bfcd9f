"""The mark: a file that makes its folder incomplete, and lists the files to delete if it stays so."""

import json
import os
from pathlib import Path

from accel_ckpt.location import LocalPath
from accel_ckpt.store import disk
from accel_ckpt.store.folder import (
    EVERYTHING,
    MARK,
    OF_A_SAVE,
    REMOVED,
    Form,
    form_of,
    looks_like_stock,
    marked_for_deletion,
)


def write(folder: Path, to_delete: list[str]) -> None:
    _write_list(folder / MARK, "delete", to_delete)


def carry_out(folder: Path, is_of_a_transaction: bool) -> None:
    """Deletes the files that the mark lists, and then the mark. What remains must not look like a stock checkpoint."""
    here = LocalPath(folder)
    if form_of(here) is Form.INCOMPLETE:
        to_delete = marked_for_deletion(here)
        disk.remove_files(folder, _files_to_delete(folder, to_delete))
        disk.flush(folder)
        left = here.names()
        if not looks_like_stock(here, left):
            (folder / REMOVED).unlink(missing_ok=True)
        elif to_delete and all(_is_older_than_mark(folder, name) for name in left if not name.startswith(".")):
            _write_list(folder / REMOVED, "left", left)
        elif not (to_delete or is_of_a_transaction):  # It is an unfinished upload, which must stay marked.
            return
    (folder / MARK).unlink()


def _write_list(file: Path, key: str, names: list[str]) -> None:
    file.unlink(missing_ok=True)
    disk.write_new(file, json.dumps({key: names}).encode())
    disk.flush(file.parent)


def _files_to_delete(folder: Path, to_delete: list[str]) -> list[str]:
    if to_delete == EVERYTHING:
        return [name for name in disk.files_below(folder) if OF_A_SAVE.fullmatch(name.partition("/")[0])]
    return [name for name in to_delete if os.path.lexists(folder / name) and _is_older_than_mark(folder, name)]


def _is_older_than_mark(folder: Path, name: str) -> bool:
    """A newer file was written by the user or a stock job after the crash. Folders always count as older."""
    path = folder / name
    return path.is_dir() or path.lstat().st_mtime_ns <= (folder / MARK).stat().st_mtime_ns
