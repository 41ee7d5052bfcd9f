"""A command's output in a bucket, which counts as incomplete until all of it is there.

In an empty folder, weights are written to their final names, under the incomplete mark. Configs and indexes are staged
under a hidden name, and copied into place on the server at the end. In any other folder, all files are staged. An empty
marker file is written before each file gets its final name, so that a cleanup after a kill deletes just those.
"""

import posixpath
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from accel_ckpt.errors import CheckpointError, escape
from accel_ckpt.formats.names import LATEST, METADATA
from accel_ckpt.store.folder import MANIFEST, MARK, PLAIN_MARK, Form, form_of, is_bookkeeping
from accel_ckpt.store.remote.buckets import BucketPath, ObjectWriter
from accel_ckpt.threads import in_threads

if TYPE_CHECKING:
    from accel_ckpt.store.manifest import FileRecord

_OUTPUT = ".accel_ckpt.output."
_BEGUN, _MARKED, _PLACED, _WAITING = "begun", "marked", "placed", "waiting"
_FILES_AT_ONCE = 8


class BucketOutput:
    def __init__(self, target: BucketPath) -> None:
        self._target, self._name = target.fresh(), f"{_OUTPUT}{uuid.uuid4().hex[:12]}"
        form, names = form_of(self._target), self._target.names()
        self._is_in_place = form is Form.INCOMPLETE or all(map(is_bookkeeping, names))
        self._marks = form in (None, Form.INCOMPLETE)
        """Whether the folder gets the incomplete mark. A checkpoint that is converted into its own folder does not."""
        self._is_marked = MARK in names
        self.records: dict[str, FileRecord] = {}
        """Computed during the upload, so that no file has to be downloaded again for a manifest."""

    def begin(self) -> "Staged":
        self._note(_BEGUN)
        if self._is_in_place:
            self._mark()
        return Staged(self)

    def _at(self, name: str) -> BucketPath:
        """A fresh location each time: threads write in parallel, and a write clears its location's cache."""
        return self._target.fresh() / name

    def _note(self, name: str) -> None:
        self._at(f"{self._name}/{name}").write_bytes(b"")

    def _mark(self) -> None:
        if self._marks and not self._is_marked:
            self._note(_MARKED)
            self._at(MARK).write_bytes(PLAIN_MARK)
            self._is_marked = True

    def _is_staged(self, name: str) -> bool:
        return _goes_last(name) or not self._is_in_place

    def _file(self, name: str) -> BucketPath:
        return self._at(f"{self._name}/{_WAITING}/{name}" if self._is_staged(name) else name)

    def _require_ours(self) -> None:
        if not self._at(f"{self._name}/{_BEGUN}").is_file():
            raise CheckpointError(f"Another command has begun to write {escape(self._target)}. Name another folder.")

    @contextmanager
    def create(self, name: str, size: int) -> Iterator[ObjectWriter]:
        from accel_ckpt.store.checksums import (
            RecordingHash,  # It imports pydantic, which an output on a disk does not need.
        )

        digest = RecordingHash()
        if not self._is_staged(name):
            self._note(f"{_PLACED}/{name}")
        with self._file(name).create(size) as file:
            file.observe = digest.update
            yield file
            self._require_ours()
        self.records[name] = digest.record()

    def publish(self, outdated: Collection[str]) -> None:
        self._require_ours()
        waiting = list(filter(self._is_staged, self.records))
        in_threads(self._note, (f"{_PLACED}/{name}" for name in {*waiting, *outdated}), _FILES_AT_ONCE)
        self._mark()
        # First, so that old and new shards are never seen together.
        self._at("").remove(name for name in outdated if name in waiting or name not in self.records)
        last = set(filter(_goes_last, waiting))
        for names in (set(waiting) - last, last - {MANIFEST}, last & {MANIFEST}):
            in_threads(lambda name: self._at(name).copy_from(self._file(name)), names, _FILES_AT_ONCE)
        if self._marks:
            self._at("").remove([MARK])
        _remove_notes(self._at(self._name))

    def discard(self) -> None:
        _discard(self._at(""), self._name)


@dataclass(frozen=True)
class Staged:
    """A file or folder inside a `BucketOutput`."""

    output: BucketOutput
    at: str = ""

    def __truediv__(self, relative: str) -> "Staged":
        return Staged(self.output, f"{self.at}/{relative}".strip("/"))

    def write(self, blocks: Callable[[], Iterable[bytes | memoryview]], size: int = 0) -> None:
        with self.output.create(self.at, size) as file:
            for block in blocks():
                file.write(block)


def _goes_last(name: str) -> bool:
    """Configs and indexes go after the weights, so that a loader which finds them finds all."""
    return name.endswith(".json") or posixpath.basename(name) in (METADATA, LATEST)


def clear_interrupted(target: BucketPath) -> None:
    """Discards unfinished outputs. A bucket has no lock, so a live one is discarded too, and its command then fails."""
    for name in target.fresh().names():
        if name.startswith(_OUTPUT):
            _discard(target.fresh(), name)


def _discard(target: BucketPath, name: str) -> None:
    notes = target.fresh() / name
    if (notes / _BEGUN).is_file() and form_of(target) is Form.INCOMPLETE:
        target.remove(list((notes / _PLACED).files()))
        if (notes / _MARKED).is_file():
            target.remove([MARK])
    _remove_notes(notes)


def _remove_notes(notes: BucketPath) -> None:
    notes.remove([_BEGUN])
    notes.remove(list(notes.files()))
