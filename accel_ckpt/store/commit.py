"""How a checkpoint appears, is replaced and disappears, so that a crash at any instant leaves it whole or absent.

The folder may hold an older checkpoint or the user's own files, so it is never renamed. A save is staged inside it,
committed by writing the manifest there, and then moved up, the manifest last.
"""

import json
import os
import re
import time
from collections.abc import Iterable
from pathlib import Path

from accel_ckpt.errors import DamageError, UnsupportedError, unless_damaged
from accel_ckpt.formats.names import COUNTED_BY_STOCK, STOCK_FOLDER, STOCK_STATE
from accel_ckpt.location import LocalPath
from accel_ckpt.store import disk
from accel_ckpt.store.abilities import is_on_a_local_disk
from accel_ckpt.store.checksums import check_file
from accel_ckpt.store.folder import (
    EVERYTHING,
    MANIFEST,
    MARK,
    MODEL_INFO,
    PREPARED,
    SCORES,
    STAGING,
    State,
    is_moving,
    marked_for_deletion,
    state_of,
)
from accel_ckpt.store.locks import exclusively, has_locks
from accel_ckpt.store.manifest import Manifest, listed_files
from accel_ckpt.store.run_folder import NAMED_AUTOMATICALLY
from accel_ckpt.store.sidecar import SIDECARS

OF_A_SAVE = re.compile(
    rf"{STOCK_STATE.pattern}|{STOCK_FOLDER.pattern}|{re.escape(MANIFEST)}|{MODEL_INFO}|run_state|latest|zero_to_\w+\.py"
    r"|(adapter_|pytorch_)?model(_fsdp)?(_\d+|-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
    r"|sampler(_\d+)?\.bin|training_args\.bin"
)
_WHILE_AT_WORK = {STAGING, MARK, *(sidecar.staging for sidecar in SIDECARS)}
_STILL_SECONDS = 10.0
_PREPARED = Path(STAGING, PREPARED)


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
    disk.move(folder / _PREPARED, folder / STAGING / MANIFEST)
    disk.flush(folder / STAGING)


def prepared_id(folder: Path) -> str | None:
    return _id_in(folder / _PREPARED)


def committed_id(folder: Path) -> str | None:
    return (is_moving(LocalPath(folder)) and _id_in(folder / STAGING / MANIFEST)) or _id_in(folder / MANIFEST)


def _id_in(file: Path) -> str | None:
    try:
        return Manifest.read(LocalPath(file)).id
    except (DamageError, UnsupportedError):  # Absent, half-written, or not ours to judge here.
        return None


def wait_for_its_mover(folder: Path) -> None:
    """For a reader, where no lock shows whether the job that is moving a save up is alive: watches it for a while."""
    here, seen, since = LocalPath(folder), None, time.monotonic()
    if not is_moving(here) or (is_on_a_local_disk(folder) and has_locks(folder / STAGING / MANIFEST)):
        return
    while is_moving(here) and time.monotonic() - since < _STILL_SECONDS:
        if seen != (seen := unless_damaged(lambda: [(name, (here / name).size()) for name in here.files()])):
            since = time.monotonic()
        time.sleep(0.2)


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
    older = {*_owned_files(folder), *manifest.replaces, *_stock_leftovers(folder, set(new)), *new}
    disk.remove_files(folder, sorted(name for name in older if name not in new or (staging / name).exists()))
    disk.remove_files(folder, _outdated_copies(folder, manifest))
    disk.remove_files(folder, [sidecar.manifest for sidecar in SIDECARS])
    disk.publish(staging, folder, last=MANIFEST, names=new)
    (folder / MARK).unlink(missing_ok=True)


def tidy(folder: Path) -> None:
    """Completes what was committed or being deleted, and discards what was neither."""
    finish_move(folder)
    if (folder / _PREPARED).exists():  # A copy of it that is left alone would count as committed.
        (folder / STAGING / MANIFEST).unlink(missing_ok=True)
    disk.remove_tree(folder / STAGING)
    for sidecar in SIDECARS:
        sidecar.discard_staged(folder)
    if state_of(LocalPath(folder)) is State.INCOMPLETE:
        disk.remove_files(folder, _doomed_files(folder))
        disk.flush(folder)
    (folder / MARK).unlink(missing_ok=True)


def is_left_over(run: Path, name: str) -> bool:
    """Whether a save or a removal has not ended in this folder of a run."""
    try:
        names = os.listdir(os.path.join(run, name))
    except (FileNotFoundError, NotADirectoryError):
        return False
    return not _WHILE_AT_WORK.isdisjoint(names) if names else bool(NAMED_AUTOMATICALLY.fullmatch(name))


def abandon(folder: Path) -> None:
    tidy(folder)
    disk.remove_if_empty(folder)


def remove(folder: Path, everything: bool = False, stock_files: Iterable[str] = ()) -> None:
    """Deletes our files, and the user's only with `everything`. The folder stops being a checkpoint first."""
    tidy(folder)
    doomed = all_files(folder) if everything else [*own_files(folder), *stock_files]
    try:
        mark(folder, doomed)
    except OSError as error:  # A full disk is the very reason to delete.
        if error.errno not in disk.NO_SPACE:
            raise
        disk.remove_files(folder, sorted(doomed, key=lambda name: name == MANIFEST))
    (folder / MANIFEST).unlink(missing_ok=True)
    disk.flush(folder)
    abandon(folder)
    if everything:
        disk.remove_tree(folder)


def own_files(folder: Path) -> list[str]:
    """All that a removal deletes, apart from the manifest."""
    return [*_owned_files(folder), SCORES, *(sidecar.manifest for sidecar in SIDECARS)]


def mark(folder: Path, doomed: list[str]) -> None:
    """Makes the folder incomplete. Should it stay so, `tidy` deletes the `doomed` files."""
    (folder / MARK).unlink(missing_ok=True)
    disk.write_new(folder / MARK, json.dumps({"delete": doomed}).encode())
    disk.flush(folder)


def _doomed_files(folder: Path) -> list[str]:
    names = marked_for_deletion(LocalPath(folder))
    if names != EVERYTHING:
        return names
    # The user may have put files there since the crash, so only what every save writes is taken for ours.
    return [name for name in all_files(folder) if OF_A_SAVE.fullmatch(name.partition("/")[0])]


def _owned_files(folder: Path) -> list[str]:
    derived = [name for sidecar in SIDECARS for name in sidecar.names(folder)]
    return [*derived, *listed_files(LocalPath(folder / MANIFEST), Manifest)]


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
    return [name for name in names if COUNTED_BY_STOCK.fullmatch(Path(name).name)]


def all_files(folder: Path) -> list[str]:
    """Links to folders are not followed: what they point to is not in this checkpoint."""
    return [str(Path(parent, name).relative_to(folder)) for parent, _, names in os.walk(folder) for name in names]
