"""Hard links to the unchanged files of an earlier checkpoint. Each checkpoint stays whole when the others go."""

import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from accel_ckpt.errors import CheckpointError
from accel_ckpt.location import LocalPath
from accel_ckpt.store.file_hash import is_unchanged
from accel_ckpt.store.folder import read_manifest
from accel_ckpt.store.manifest import FileRecord
from accel_ckpt.store.parity import Parity, parity_name
from accel_ckpt.store.sinks import Sink, write_recorded


class PreviousCheckpoint:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @cached_property
    def _files(self) -> dict[str, FileRecord]:
        return read_manifest(LocalPath(self._folder)).files

    def link(self, name: str, target: Path, produce: Callable[[Sink], object] | None = None) -> FileRecord | None:
        """Links the earlier file if it is sound, and has the very bytes that `produce` would write."""
        try:
            if (record := self._files.get(name)) is None:
                return None
            if produce:
                produce(sink := Sink(None))
                sink.flush()
                if sink.digest.xxh3 != record.xxh3:
                    return None
            if not is_unchanged(LocalPath(self._folder / name), record):
                return None
            os.link(self._folder / name, target)
        except (OSError, CheckpointError):  # Gone, damaged, on another disk, or a file system without links.
            return None
        return record


def write_shared(
    folder: Path, name: str, produce: Callable[[Sink], object], earlier: PreviousCheckpoint | None
) -> dict[str, FileRecord]:
    """Links or writes a file that checkpoints may share. They then share its bad blocks too, so it gets a parity."""
    path, guard, parity = folder / name, parity_name(name), Parity()
    (folder / guard).parent.mkdir(parents=True, exist_ok=True)
    (folder / guard).unlink(missing_ok=True)
    if earlier and (record := earlier.link(name, path, produce)):
        if linked := earlier.link(guard, folder / guard):
            return {name: record, guard: linked}
        for block in LocalPath(path).blocks():
            parity.update(block)
    else:
        record = write_recorded(path, produce, parity)
    return {name: record, guard: write_recorded(folder / guard, lambda sink: sink.write(parity.to_bytes()))}
