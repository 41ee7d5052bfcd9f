"""A file that the mirror has already, such as a frozen model's, is linked or copied there, and not sent again."""

import math
import os
from typing import NamedTuple

from accel_ckpt.errors import CheckpointError
from accel_ckpt.location import LocalPath, Location
from accel_ckpt.progress import ProgressCallback
from accel_ckpt.store import disk
from accel_ckpt.store.checksums import is_users_to_edit
from accel_ckpt.store.file_hash import is_unchanged
from accel_ckpt.store.folder import MANIFEST
from accel_ckpt.store.manifest import FileRecord
from accel_ckpt.store.remote.buckets import BucketPath
from accel_ckpt.store.remote.transfer import Files


class _Sent(NamedTuple):
    folder: str
    record: FileRecord
    version: object
    """The object's size and ETag in a bucket, where reading it back would cost as much as uploading it again."""


class Reusable:
    """The files of one rank's last upload. The next checkpoint gets links or copies, so it survives their deletion."""

    def __init__(self) -> None:
        self._sent: dict[str, _Sent] = {}

    def note(self, folder: Location, files: Files, is_committed: bool = False) -> None:
        """Remembers the files of this upload. With `is_committed`, only those no newer than its manifest."""
        committed_at = math.inf
        if is_committed and isinstance(folder, BucketPath):
            committed_at = (folder / MANIFEST).written_at()
        self._sent = {}
        for name, record in files.items():
            if not record or is_users_to_edit(name):
                continue
            file = folder / name
            if not isinstance(file, BucketPath):
                self._sent[name] = _Sent(folder.name, record, None)
            elif file.is_file() and file.written_at() <= committed_at:
                self._sent[name] = _Sent(folder.name, record, file.version())

    def reuse(self, folder: Location, files: Files, advance: ProgressCallback) -> set[str]:
        """Links or copies the unchanged files into `folder`, and returns their names."""
        done = set()
        for name, record in files.items():
            sent = self._sent.get(name)
            if record and sent and sent.record.xxh3 == record.xxh3 and _link_or_copy(sent, folder, name):
                advance(record.size)
                done.add(name)
        return done


def _link_or_copy(sent: _Sent, folder: Location, name: str) -> bool:
    source, target = folder.parent / sent.folder / name, folder / name
    try:
        if isinstance(source, BucketPath) and isinstance(target, BucketPath):
            if source.version() != sent.version:
                return False
            if sent.folder != folder.name:  # Else this is a further attempt at the same upload.
                target.copy_from(source)
            return True
        assert isinstance(source, LocalPath) and isinstance(target, LocalPath)
        if not is_unchanged(source, sent.record):
            return False
        if sent.folder != folder.name:
            disk.make_folder(target.path.parent)
            target.path.unlink(missing_ok=True)
            os.link(source.path, target.path)
            disk.flush(target.path.parent)
        return True
    except (OSError, CheckpointError):  # It has been pruned, or the storage has no links. The upload reports the rest.
        return False
