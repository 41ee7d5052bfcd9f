"""Which files of a checkpoint's folder we wrote and nobody has changed since. Only those are ours to delete."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from accel_ckpt.errors import CheckpointError, first_few, unless_damaged
from accel_ckpt.location import LocalPath
from accel_ckpt.store import disk
from accel_ckpt.store.file_hash import is_unchanged
from accel_ckpt.store.folder import COPY_MANIFEST, MANIFEST, RUN_STATE, later_draws_in

if TYPE_CHECKING:
    from accel_ckpt.store.manifest import FileList, FileRecord

ALWAYS_HASHED = 1 << 20
"""Files up to this size are always hashed. For a larger one that is older than its manifest, size and tail suffice."""


def list_of_files(folder: Path, manifest: str) -> "FileList | None":
    """Reads the manifest of this name. None if it is missing or damaged, and then no file is known to be ours."""
    if not (folder / manifest).is_file():  # The usual case. From Python 3.12, an error would keep locals in a cycle.
        return None
    from accel_ckpt.store.manifest import Manifest, SidecarManifest  # A stock run need not pay for pydantic.

    kind = Manifest if manifest == MANIFEST else SidecarManifest
    return unless_damaged(lambda: kind.read(LocalPath(folder / manifest)))


def listed_files(folder: Path) -> set[str]:
    """The names in the manifests of the checkpoint and of its unsharded copy, whether or not the files still exist."""
    names: set[str] = set()
    for manifest in (MANIFEST, COPY_MANIFEST):
        if listed := list_of_files(folder, manifest):
            names.update(listed.files, listed.links, _added_after_commit(folder, manifest, listed))
    return names


def _added_after_commit(folder: Path, manifest: str, listed: "FileList") -> list[str]:
    if manifest != MANIFEST or (folder / RUN_STATE).is_symlink():
        return []
    return later_draws_in(LocalPath(folder), listed.save_id)


def unchanged_files(folder: Path, manifest: str, among: Callable[[str], bool] = bool) -> list[str]:
    """The files of this manifest that match `among`, are as they were written, and do not lie behind a link."""
    listed = list_of_files(folder, manifest)
    if listed is None:
        return []
    committed_at = (folder / manifest).stat().st_mtime_ns
    files = [name for name in filter(among, listed.files) if _is_ours(folder, name, listed.files[name], committed_at)]
    links = [name for name in filter(among, listed.links) if _is_link_to(folder / name, listed.links[name])]
    added = list(filter(among, _added_after_commit(folder, manifest, listed)))
    return files + links + added


def _is_ours(folder: Path, name: str, record: "FileRecord", committed_at: int) -> bool:
    file = folder / name
    if file.is_symlink() or disk.link_above(folder, name):
        return False
    try:
        is_in_doubt = record.size <= ALWAYS_HASHED or file.stat().st_mtime_ns >= committed_at
        return is_unchanged(LocalPath(file), record, thorough=is_in_doubt)
    except (OSError, CheckpointError):  # It is gone, or cannot be read and so cannot be vouched for.
        return False


def _is_link_to(path: Path, target: str) -> bool:
    return path.is_symlink() and os.readlink(path) == target


def require_written(folder: Path, files: "Mapping[str, FileRecord]") -> None:
    """Checks just before a commit that no cleanup script, other job or user code has removed or resized a file."""

    def is_there(name: str) -> bool:
        return (folder / name).is_file() and (folder / name).stat().st_size == files[name].size

    if lost := [name for name in files if not is_there(name)]:
        raise CheckpointError(
            f"Something removed or changed {first_few(lost)} in {folder} while it was being saved, so it was not "
            "committed. Earlier checkpoints are untouched. Keep other jobs and cleanup scripts out of that folder."
        )
