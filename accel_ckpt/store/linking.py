"""Hard links to the unchanged files of an earlier checkpoint. Each checkpoint stays whole when the others go."""

import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from accel_ckpt.errors import CheckpointError
from accel_ckpt.location import LocalPath
from accel_ckpt.store.checksums import check_file
from accel_ckpt.store.folder import read_manifest
from accel_ckpt.store.manifest import FileRecord
from accel_ckpt.store.sinks import Sink


class PreviousCheckpoint:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @cached_property
    def _files(self) -> dict[str, FileRecord]:
        return read_manifest(LocalPath(self._folder)).files

    def link(self, name: str, produce: Callable[[Sink], object], target: Path) -> FileRecord | None:
        """Links if `produce` would write the very bytes that the earlier file still has. Else the caller writes."""
        try:
            if name not in self._files:
                return None
            produce(sink := Sink(None))
            sink.flush()
            record = sink.digest.record(LocalPath(target))
            if record.xxh3 != self._files[name].xxh3 or check_file(LocalPath(self._folder), name, self._files):
                return None
            os.link(self._folder / name, target)
        except (OSError, CheckpointError):  # Gone, damaged, on another disk, or a file system without links.
            return None
        return record
