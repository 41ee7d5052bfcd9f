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


def write(folder: Path, doomed: list[str]) -> None:
    _write_list(folder / MARK, "delete", doomed)


def carry_out(folder: Path, is_of_a_transaction: bool) -> None:
    """Deletes the files that the mark lists, and then the mark. What remains must not look like a stock checkpoint."""
    here = LocalPath(folder)
    if form_of(here) is Form.INCOMPLETE:
        doomed = marked_for_deletion(here)
        disk.remove_files(folder, _still_doomed(folder, doomed))
        disk.flush(folder)
        left = here.names()
        if not looks_like_stock(here, left):
            (folder / REMOVED).unlink(missing_ok=True)
        elif doomed and all(_is_older_than_mark(folder, name) for name in left if not name.startswith(".")):
            _write_list(folder / REMOVED, "left", left)
        elif not (doomed or is_of_a_transaction):  # Half of an upload.
            return
    (folder / MARK).unlink()


def _write_list(file: Path, key: str, names: list[str]) -> None:
    file.unlink(missing_ok=True)
    disk.write_new(file, json.dumps({key: names}).encode())
    disk.flush(file.parent)


def _still_doomed(folder: Path, doomed: list[str]) -> list[str]:
    if doomed == EVERYTHING:
        return [name for name in disk.files_below(folder) if OF_A_SAVE.fullmatch(name.partition("/")[0])]
    return [name for name in doomed if os.path.lexists(folder / name) and _is_older_than_mark(folder, name)]


def _is_older_than_mark(folder: Path, name: str) -> bool:
    """A newer file was written by the user or a stock job after the crash. Folders always count as older."""
    path = folder / name
    return path.is_dir() or path.lstat().st_mtime_ns <= (folder / MARK).stat().st_mtime_ns
