"""Hard links to the unchanged files of an earlier checkpoint. Each checkpoint stays whole when the others go.

Linked files share their bad blocks too. So a save links to the checkpoint before the last, never to the last: two
copies of a frozen file alternate, and one bad block cannot take both of the newest checkpoints.
"""

import os
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from accel_ckpt.errors import CheckpointError
from accel_ckpt.location import LocalPath
from accel_ckpt.store.file_hash import is_unchanged
from accel_ckpt.store.folder import MANIFEST, read_manifest
from accel_ckpt.store.manifest import FileRecord


class LinkSource:
    """A checkpoint that a save may hard-link files from, except those that it shares with `neighbour`."""

    def __init__(self, folder: Path, neighbour: Path | None) -> None:
        self._folder, self._neighbour = folder, neighbour

    @cached_property
    def _files(self) -> dict[str, FileRecord]:
        return read_manifest(LocalPath(self._folder)).files

    def link(self, name: str, target: Path, record_new: Callable[[], FileRecord]) -> FileRecord | None:
        """Links the earlier file if it is intact and identical to the one that would be written. Else returns None."""
        try:
            record = self._files.get(name)
            if record is None or self._is_shared_with_neighbour(name):
                return None
            if record_new().xxh3 != record.xxh3 or not is_unchanged(LocalPath(self._folder / name), record):
                return None
            os.link(self._folder / name, target)
        except (OSError, CheckpointError):  # Gone, damaged, on another disk, or a file system without links.
            return None
        return record

    def _is_shared_with_neighbour(self, name: str) -> bool:
        """The two can share a file after an older checkpoint was loaded."""
        if self._neighbour is None or not (self._neighbour / name).exists():
            return False
        return (self._neighbour / name).samefile(self._folder / name)


def link_source(target: Path, recent: Sequence[Path]) -> LinkSource | None:
    """Chooses the source for a save to `target`. `recent` are the last two saved or loaded, oldest first."""
    if target in recent:  # The save replaces that checkpoint, so it can take over its files.
        return LinkSource(target, next((folder for folder in recent if folder != target), None))
    if len(recent) < 2:
        return None
    if not os.path.exists(recent[0] / MANIFEST):  # The run keeps only one, so the last is deleted after this save.
        return LinkSource(recent[1], None)
    return LinkSource(*recent)
