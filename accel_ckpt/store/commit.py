"""How a checkpoint appears, is replaced and disappears, so that a crash at any instant leaves it whole or absent.

The folder may hold an older checkpoint or the user's own files, so it is never renamed. A save is staged inside it,
committed by writing the manifest there, and then moved up, the manifest last.
"""

import json
import os
import re
import time
from pathlib import Path

from accel_ckpt.errors import DamageError, UnsupportedError
from accel_ckpt.formats.text import read_json
from accel_ckpt.formats.zero.files import STATE_FILE
from accel_ckpt.location import LocalPath, stays_inside
from accel_ckpt.store import disk
from accel_ckpt.store.checksums import check_file, record_file
from accel_ckpt.store.folder import CONVERTING, COPY_MANIFEST, MANIFEST, MARK, STAGING, State, is_moving, state_of
from accel_ckpt.store.locks import exclusively
from accel_ckpt.store.manifest import CopyManifest, Manifest

_PREPARED = disk.partial_name(Path(STAGING, MANIFEST))
_COUNTED_BY_STOCK = re.compile(rf"(random_states|custom_checkpoint|rng_state)_\d+\.(pkl|pth)|{STATE_FILE.pattern}")
"""Files of a replaced stock checkpoint that stock loaders would find by pattern and take for the new one's."""


def stage(folder: Path) -> Path:
    """Returns an empty folder to write the next version into."""
    disk.make_folder(folder)
    tidy(folder)
    if state_of(LocalPath(folder)) is None:  # An older version stays valid, so it must not be marked.
        mark(folder, [])
    (folder / STAGING).mkdir()
    return folder / STAGING


def prepare(folder: Path, manifest: Manifest) -> None:
    """Every file in the manifest must have been flushed. With several nodes, all prepare before any commits."""
    disk.write_new(folder / _PREPARED, manifest.to_bytes())
    disk.flush_folders(folder / STAGING)
    disk.flush(folder)


def commit(folder: Path) -> None:
    os.replace(folder / _PREPARED, folder / STAGING / MANIFEST)
    disk.flush(folder / STAGING)


def prepared_id(folder: Path) -> str | None:
    return _id_in(folder / _PREPARED)


def committed_id(folder: Path) -> str | None:
    return _id_in(folder / STAGING / MANIFEST) or _id_in(folder / MANIFEST)


def _id_in(file: Path) -> str | None:
    try:
        return Manifest.read(LocalPath(file)).id
    except (DamageError, UnsupportedError):  # Absent, half-written, or not ours to judge here.
        return None


def finish_move(folder: Path) -> None:
    """Ends a committed save. It can be repeated from any point."""
    while is_moving(LocalPath(folder)):
        # A job that is only reading comes here too, and would take the files that we have moved for old ones.
        with exclusively(folder / STAGING / MANIFEST) as is_ours:
            if is_ours and is_moving(LocalPath(folder)):
                return _move_up(folder)
        time.sleep(0.05)
    return None


def _move_up(folder: Path) -> None:
    staging = folder / STAGING
    manifest = Manifest.read(LocalPath(staging / MANIFEST))
    new = manifest.files
    # The old version goes first, so that stock tools, which know no manifest, never see a mixture of the two.
    older = {*_owned_files(folder), *_stock_leftovers(folder, set(new)), *new}
    disk.remove_files(folder, sorted(name for name in older if name not in new or (staging / name).exists()))
    disk.remove_files(folder, _outdated_copies(folder, manifest))
    (folder / COPY_MANIFEST).unlink(missing_ok=True)
    disk.move_entries(staging, folder, leave=MANIFEST)
    os.replace(staging / MANIFEST, folder / MANIFEST)
    disk.flush(folder)
    disk.remove_tree(staging)
    (folder / MARK).unlink(missing_ok=True)


def tidy(folder: Path) -> None:
    """Completes what was committed or being deleted, and discards what was neither."""
    finish_move(folder)
    for leftover in (folder / STAGING, folder / CONVERTING, disk.partial_name(folder / COPY_MANIFEST)):
        disk.remove_tree(leftover)
    if state_of(LocalPath(folder)) is State.INCOMPLETE:
        disk.remove_files(folder, _doomed_files(folder))
        disk.flush(folder)
    (folder / MARK).unlink(missing_ok=True)


def is_untidy(folder: Path) -> bool:
    return not {STAGING, CONVERTING, MARK}.isdisjoint(LocalPath(folder).names())


def abandon(folder: Path) -> None:
    tidy(folder)
    disk.remove_if_empty(folder)


def remove(folder: Path, everything: bool = False) -> None:
    """Deletes our files, and the user's only with `everything`. The folder stops being a checkpoint first."""
    tidy(folder)
    doomed = _all_files(folder) if everything else [*_owned_files(folder), COPY_MANIFEST]
    mark(folder, doomed)
    (folder / MANIFEST).unlink(missing_ok=True)
    disk.flush(folder)
    abandon(folder)
    if everything:
        disk.remove_tree(folder)


def stage_copy(folder: Path) -> Path:
    """Returns an empty folder for the unsharded copies, laid out as they will lie in the checkpoint."""
    disk.remove_tree(folder / CONVERTING)
    (folder / CONVERTING).mkdir()
    return folder / CONVERTING


def commit_copy(folder: Path, manifest: Manifest) -> None:
    """The copies' manifest goes first, so that whatever a crash leaves is known to be ours."""
    staging = LocalPath(folder / CONVERTING)
    if files := {name: record_file(staging / name) for name in staging.files() if name not in manifest.files}:
        disk.remove_files(staging.path, [name for name in staging.files() if name not in files])
        disk.flush_folders(staging.path)
        disk.remove_files(folder, _listed_files(folder / COPY_MANIFEST, CopyManifest))
        disk.write_atomically(folder / COPY_MANIFEST, CopyManifest(checkpoint=manifest.id, files=files).to_bytes())
        disk.move_entries(staging.path, folder)
    disk.remove_tree(staging.path)


def has_copy(folder: Path) -> bool:
    files = _listed_files(folder / COPY_MANIFEST, CopyManifest)
    return bool(files) and all((folder / name).is_file() for name in files)


def mark(folder: Path, doomed: list[str]) -> None:
    """Makes the folder incomplete. Should it stay so, `tidy` deletes the `doomed` files."""
    (folder / MARK).unlink(missing_ok=True)
    disk.write_new(folder / MARK, json.dumps({"delete": doomed}).encode())
    disk.flush(folder)


def _doomed_files(folder: Path) -> list[str]:
    try:
        names = read_json(LocalPath(folder / MARK)).get("delete", [])
    except DamageError:  # The crash came while the mark was being written, so before any deletion.
        return []
    return [name for name in names if isinstance(name, str) and stays_inside(name)]


def _owned_files(folder: Path) -> list[str]:
    return [*_listed_files(folder / COPY_MANIFEST, CopyManifest), *_listed_files(folder / MANIFEST, Manifest)]


def _listed_files(file: Path, kind: type[Manifest] | type[CopyManifest]) -> list[str]:
    try:
        return list(kind.read(LocalPath(file)).files)
    except DamageError:  # Absent or unreadable: no file is known to be ours, so none is deleted.
        return []


def _outdated_copies(folder: Path, new: Manifest) -> list[str]:
    """Old files that this node had fetched from another, which now has their new versions."""
    if not new.nodes or _id_in(folder / MANIFEST) is None:
        return []
    old = Manifest.read(LocalPath(folder / MANIFEST)).files
    changed = [name for name in old if name in new.files and old[name].xxh3 != new.files[name].xxh3]
    return [name for name in changed if (folder / name).exists() and not check_file(LocalPath(folder), name, old)]


def _stock_leftovers(folder: Path, new: set[str]) -> list[str]:
    if (folder / MANIFEST).exists() or (folder / MARK).exists():
        return []
    shared = {Path(name).parent for name in new}
    names = (str(parent / name) for parent in shared for name in LocalPath(folder / parent).names())
    return [name for name in names if _COUNTED_BY_STOCK.fullmatch(Path(name).name)]


def _all_files(folder: Path) -> list[str]:
    """Links to folders are not followed: what they point to is not in this checkpoint."""
    return [str(Path(parent, name).relative_to(folder)) for parent, _, names in os.walk(folder) for name in names]
