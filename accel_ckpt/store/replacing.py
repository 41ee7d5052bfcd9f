"""Moving a staged save into a folder that holds an older one, or the user's own files."""

import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from accel_ckpt.errors import CheckpointError, escape, first_few, unless_damaged
from accel_ckpt.formats.names import COUNTED_BY_STOCK
from accel_ckpt.formats.text import read_json
from accel_ckpt.location import LocalPath
from accel_ckpt.store import disk
from accel_ckpt.store.abilities import abilities_of
from accel_ckpt.store.folder import COPY_MANIFEST, MANIFEST, MARK, STAGING, UNSHARDED, is_bookkeeping, read_manifest
from accel_ckpt.store.own_files import list_of_files, unchanged_files

if TYPE_CHECKING:
    from accel_ckpt.store.manifest import Manifest

_FOUND = ".accel_ckpt.found.json"

Listing = dict[str, list[int] | None]
"""Each file's size and mtime when the save's call returned. None for a subfolder that was not listed."""


def listing_of(folder: Path) -> Listing:
    """Lists only the subfolders that the save writes into. The others may hold a million files of the user's."""
    opened = {UNSHARDED, *os.listdir(folder / STAGING)}
    listing: Listing = {}
    for name in os.listdir(folder):
        path = folder / name
        if path.is_symlink() or not path.is_dir():
            listing[name] = _stamp_of(path)
        elif name in opened:
            listing |= {f"{name}/{below}": _stamp_of(path / below) for below in disk.files_below(path)}
        else:
            listing[name] = None
    return listing


def record_listing(folder: Path, listing: Listing) -> None:
    """Stores the listing in the staging folder, for whoever completes the save after a crash."""
    disk.write_new(folder / STAGING / _FOUND, json.dumps(listing).encode())


def _stamp_of(path: Path) -> list[int] | None:
    try:
        status = path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return [status.st_size, status.st_mtime_ns]


def require_room_for(folder: Path, names: Collection[str]) -> None:
    """Checks before the commit that no file is in a folder's way, or the reverse, since the move must not fail."""
    paths = [folder / name for name in names]
    parents = {folder / parent for name in names for parent in Path(name).parents[:-1]}
    of_wrong_type = [path for path in paths if path.is_dir()] + [path for path in parents if path.is_file()]
    if in_the_way := [path for path in of_wrong_type if not path.is_symlink()]:
        raise CheckpointError(
            f"{first_few(in_the_way)} is a file where the save has a folder, or the reverse, so nothing was saved to "
            f"{escape(folder)}. Move it away."
        )


def move_up(folder: Path) -> list[str]:
    """Moves a committed save from the staging folder into place. It can be repeated after a crash at any point.

    As without accel_ckpt, the later write wins: a file that was written after the save's call returned is kept, and the
    staged one is dropped. Returns the names of those files.
    """
    staging = folder / STAGING
    manifest = read_manifest(LocalPath(folder))
    # A cached listing may lack what other machines wrote.
    known = [name for name in manifest.files if (staging / name).exists()]
    staged = {name for name in (*known, *disk.files_below(staging)) if not is_bookkeeping(name)} - {MANIFEST}
    found = unless_damaged(lambda: read_json(LocalPath(staging / _FOUND)))

    # If the folder was copied, the old checkpoint's files have new times. Their checksums still identify them.
    seemingly_new = {name for name in staged if _is_new(folder, name, found)}
    old = {COPY_MANIFEST}
    for old_manifest in (MANIFEST, COPY_MANIFEST):
        old.update(unchanged_files(folder, old_manifest, lambda name: name in seemingly_new))

    # The old version goes first, so that stock tools, which know no manifest, never see a mixture of the two.
    disk.remove_files(folder, _old_version(folder, manifest, staged))
    later = []
    for name in sorted(staged):
        if name not in old and _is_new(folder, name, found):
            (staging / name).unlink()
            later.append(name)
        else:
            make_way(folder, name)
    if not abilities_of(folder, staging).renames_files:  # A half-made copy of ours would pass for a later write.
        (staging / _FOUND).unlink(missing_ok=True)
    disk.move_entries(staging, folder, known, leave=lambda name: name == MANIFEST or is_bookkeeping(name))
    disk.move(staging / MANIFEST, folder / MANIFEST)
    disk.flush(folder)
    return later


def make_way(folder: Path, name: str) -> None:
    """Removes the file of this name. If it lies behind a link, only the link is removed."""
    path = disk.link_above(folder, name) or folder / name
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)


def _is_new(folder: Path, name: str, found: Listing | None) -> bool:
    """Whether the file was written after the save's call returned. `found` is None for saves by earlier releases."""
    if found is None or disk.link_above(folder, name):
        return False
    top, _, below = name.partition("/")
    if below and top in found:  # That subfolder was not listed.
        return False
    return _stamp_of(folder / name) not in (None, found.get(name))


def _old_version(folder: Path, new: "Manifest", staged: set[str]) -> list[str]:
    """The files of the old checkpoint that must be deleted, because no new file of the same name replaces them."""
    old, copy = list_of_files(folder, MANIFEST), list_of_files(folder, COPY_MANIFEST)

    def is_outdated(name: str) -> bool:
        if name in staged or name in new.links:
            return False
        if name not in new.files:
            return True
        # A node may have fetched the old file from another, which has the new one.
        return bool(new.nodes and old and name in old.files and old.files[name].xxh3 != new.files[name].xxh3)

    # A repeated move finds the new copy in place already.
    is_new_copy = copy is not None and copy.save_id == new.id and not new.weights_only
    kept = set(copy.files) if copy and is_new_copy else set()
    names = [*new.replaces, *unchanged_files(folder, MANIFEST, is_outdated), *_stock_leftovers(folder, new)]
    if not is_new_copy:
        names += [*unchanged_files(folder, COPY_MANIFEST, is_outdated), COPY_MANIFEST]
    return [name for name in names if name not in kept and (name not in new.files or is_outdated(name))]


def _stock_leftovers(folder: Path, new: "Manifest") -> list[str]:
    """The numbered files of an older stock save. Stock loaders find them by pattern, and would mix the two saves."""
    if (folder / MANIFEST).exists() or (folder / MARK).exists():
        return []
    shared = {Path(name).parent for name in new.files}
    names = (str(parent / name) for parent in shared for name in LocalPath(folder / parent).names())
    return [name for name in names if COUNTED_BY_STOCK.fullmatch(Path(name).name)]


def withdraw_half_a_copy(folder: Path) -> None:
    """Deletes an unsharded copy that a crash left partly staged. Call it before the staged files are discarded."""
    staging = folder / STAGING
    if not staging.is_dir() or all(map(is_bookkeeping, os.listdir(staging))):
        return
    listed = list_of_files(folder, COPY_MANIFEST)  # It is published before the files that it lists.
    if listed and any((staging / name).exists() and not (folder / name).exists() for name in listed.files):
        disk.remove_files(folder, unchanged_files(folder, COPY_MANIFEST))
        (folder / COPY_MANIFEST).unlink()
