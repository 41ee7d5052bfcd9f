"""The output folder of a command, which appears whole or not at all."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from accel_ckpt.errors import CheckpointError, UsageError, escape, first_few, reporting_os_errors
from accel_ckpt.formats.names import SHARD_NUMBER
from accel_ckpt.location import LocalPath
from accel_ckpt.store import disk
from accel_ckpt.store.abilities import abilities_of

_STAGING = ".accel_ckpt.partial"


def weights_files_in(folder: Path, stem: str) -> list[str]:
    """An earlier output of this name, whether it was one file or shards and an index."""
    pattern = re.compile(rf"{stem}({SHARD_NUMBER})?\.safetensors(\.index\.json)?")
    return list(filter(pattern.fullmatch, LocalPath(folder).names()))


def staging_of(target: Path) -> Path:
    return target.resolve() / _STAGING if target.is_dir() else disk.partial_name(target.resolve())


@contextmanager
def staged_output(
    target: Path, outdated: Callable[[Path], Iterable[str]] | None = None, force: bool = False
) -> Iterator[Path]:
    """Yields a folder to write into. A new target is committed by one rename; into an existing one, files move.

    `outdated` names the files of the target that the output replaces. Without it, the target must be empty.
    """
    with reporting_os_errors("write", target):
        if target.exists() and not target.is_dir():
            raise UsageError(f"{escape(target)} is a file. Name a folder to write into.")
        present = [name for name in LocalPath(target).names() if name != _STAGING]
        if present and outdated is None:
            raise CheckpointError(f"{escape(target)} is not empty. Name a new folder.")
        doomed = sorted(outdated(target)) if outdated and present else []
        if doomed and not force:
            raise CheckpointError(f"{escape(target)} already holds {first_few(doomed)}. Pass --force to replace that.")
        target = target.resolve()
        disk.make_folder(target.parent)
        abilities_of(target if target.is_dir() else target.parent)
        staging = staging_of(target)
        disk.remove_tree(staging)  # Left by an attempt that was killed.
        staging.mkdir()
        try:
            yield staging
            disk.flush_folders(staging)
        except BaseException:
            disk.remove_tree(staging)
            raise
        disk.remove_files(target, doomed)  # First, so that old and new shards are never seen together.
        disk.publish(staging, target)
