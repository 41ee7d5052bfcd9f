"""The files of the unsharded copy. They follow the commit, have a manifest of their own, and a resume needs none."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from accel_ckpt.errors import DamageError, Problem, unless_damaged
from accel_ckpt.location import LocalPath, Location
from accel_ckpt.store import disk
from accel_ckpt.store.checksums import Checker, record_file
from accel_ckpt.store.folder import COPY_MANIFEST, STAGING, is_bookkeeping
from accel_ckpt.store.manifest import FileRecord, Manifest, SidecarManifest
from accel_ckpt.store.own_files import unchanged_files
from accel_ckpt.store.transaction import Transaction

_ADVICE = "It belongs to the unsharded copy, which a resume does not need. `accel-ckpt convert` makes a new one."


def publish(transaction: Transaction, checkpoint: Manifest, known: Mapping[str, FileRecord]) -> None:
    """Moves the staged copy into place, replacing only an earlier copy's files. The `known` files are not read."""
    folder, staging = transaction.folder, transaction.staging

    def is_taken(name: str) -> bool:
        return name in checkpoint.files or os.path.lexists(folder / name) or bool(disk.link_above(folder, name))

    disk.remove_files(folder, unchanged_files(folder, COPY_MANIFEST))
    staged = sorted(name for name in {*disk.files_below(staging), *known} if not is_bookkeeping(name))
    taken = list(filter(is_taken, staged))
    disk.remove_files(staging, taken)
    files = {name: known.get(name) or record_file(LocalPath(staging / name)) for name in staged if name not in taken}
    if files:
        # Its manifest goes first, so that whatever a crash leaves is known to be ours.
        manifest = SidecarManifest(checkpoint=checkpoint.id, files=files)
        disk.write_atomically(folder / COPY_MANIFEST, [manifest.to_bytes()])
        transaction.publish(known=files)


def records(folder: Location, checkpoint: Manifest | None = None) -> dict[str, FileRecord]:
    """The copy's files. With `checkpoint`, none unless the copy was made from that save."""
    if not (folder / COPY_MANIFEST).is_file():
        return {}
    found = SidecarManifest.read(folder / COPY_MANIFEST)
    return found.files if checkpoint is None or found.checkpoint == checkpoint.id else {}


def whole(folder: Location, checkpoint: Manifest | None = None) -> dict[str, FileRecord]:
    """Like `records`, but empty unless the copy's manifest is sound and all its files are there."""
    files = unless_damaged(lambda: records(folder, checkpoint)) or {}
    return files if all((folder / name).is_file() for name in files) else {}


def is_whole(folder: Path) -> bool:
    return bool(whole(LocalPath(folder)))


def problems(folder: Location) -> list[Problem]:
    """Reads every byte of the copy. Files that are still staged are skipped, since the manifest is published first."""

    def is_staged(name: str) -> bool:
        return isinstance(folder, LocalPath) and (folder / STAGING / name).is_file()

    try:
        files = records(folder)
        checker = Checker(folder, files)
        arrived = [name for name in files if not is_staged(name)]
        found = list(filter(None, map(checker.problem_of, arrived)))
    except DamageError as error:
        found = list(error.problems)
    return [replace(problem, advice=_ADVICE) for problem in found]
