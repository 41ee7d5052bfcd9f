"""The output folder of a command, which appears whole or not at all."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from accel_ckpt.errors import CheckpointError, UsageError, escape, first_few, reporting_os_errors
from accel_ckpt.formats.names import SHARD_NUMBER
from accel_ckpt.location import LocalPath
from accel_ckpt.store.folder import STAGING
from accel_ckpt.store.transaction import begin, hidden_name


def weights_files_in(folder: Path, stem: str) -> list[str]:
    """An earlier output of this name, whether it was one file or shards and an index."""
    pattern = re.compile(rf"{stem}({SHARD_NUMBER})?\.safetensors(\.index\.json)?")
    return list(filter(pattern.fullmatch, LocalPath(folder).names()))


def staging_of(target: Path) -> Path:
    """For the ranks that did not begin the output."""
    target = target.resolve()
    return target / STAGING if target.is_dir() else target.with_name(hidden_name(target))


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
        present = [name for name in LocalPath(target).names() if name != STAGING]
        if present and outdated is None:
            raise CheckpointError(f"{escape(target)} is not empty. Name a new folder.")
        doomed = sorted(outdated(target)) if outdated and present else []
        if doomed and not force:
            raise CheckpointError(f"{escape(target)} already holds {first_few(doomed)}. Pass --force to replace that.")
        target = target.resolve()
        with begin(target, hide_in=target.parent, is_checkpoint=False) as transaction:
            yield transaction.staging
            transaction.publish(doomed)
