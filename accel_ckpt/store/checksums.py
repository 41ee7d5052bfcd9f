"""Recording a file's size and checksum, and saying how it has changed since."""

import errno
from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import NamedTuple

import xxhash

from accel_ckpt.errors import (
    COPY_AGAIN,
    CheckpointError,
    DamageError,
    Kind,
    Problem,
    UnsupportedError,
    damaged,
    share_text,
    size_text,
    unless_damaged,
)
from accel_ckpt.formats.file_checks import check_structure
from accel_ckpt.formats.placeholders import refuse_placeholder
from accel_ckpt.formats.text import read_json
from accel_ckpt.location import Location
from accel_ckpt.store.file_hash import FileHash, hash_of, joined_hash
from accel_ckpt.store.manifest import FileRecord, value_digest
from accel_ckpt.store.parity import is_parity, parity_name
from accel_ckpt.store.resaved import is_resaved_setting, resaved_weights, samples_of

_TAIL = 4096
_NOT_STATE = frozenset({"latest", "zero_to_fp32.py", "zero_to_torch.py", "README.md"})
"""Saved with a checkpoint, but never loaded by us, and people edit or drop them."""


def is_needed(name: str) -> bool:
    return name.rpartition("/")[2] not in _NOT_STATE and not is_parity(name)


class Digest(FileHash):
    """It also keeps the file's last bytes, for its record."""

    _tail = b""

    def update(self, data: bytes | memoryview) -> None:
        super().update(data)
        self._tail = (self._tail + bytes(data[-_TAIL:]))[-_TAIL:]

    def record(self, file: Location, rank: int = 0) -> FileRecord:
        tail = xxhash.xxh3_64_hexdigest(self._tail)
        canonical, samples = _canonical(file), samples_of(file)
        return FileRecord(size=self.size, xxh3=self.xxh3, tail=tail, canonical=canonical, samples=samples, rank=rank)


def record_file(file: Location, rank: int = 0) -> FileRecord:
    digest = Digest()
    for block in file.blocks():
        digest.update(block)
    return digest.record(file, rank)


class Part(NamedTuple):
    """A range of a file, hashed by the rank that wrote it."""

    start: int
    size: int
    xxh3: str


def record_parts(file: Location, parts: Iterable[Part]) -> FileRecord:
    """For a file that was hashed as it was written. Raises unless the parts make up all of it."""
    starts, sizes, hashes = zip(*sorted(parts), strict=True)
    if (*starts, size := file.size()) != tuple(accumulate(sizes, initial=0)):
        raise damaged(file, f"is not the {size_text(sum(sizes))} that the ranks wrote", "Check that they share it.")
    tail = xxhash.xxh3_64_hexdigest(file.read(max(size - _TAIL, 0), min(size, _TAIL)))
    several = list(sizes) if len(sizes) > 1 else None
    return FileRecord(size=size, xxh3=joined_hash(hashes), tail=tail, samples=samples_of(file), parts=several)


def _canonical(file: Location) -> str | None:
    """None for a file of which only the bytes can be compared."""
    return unless_damaged(lambda: value_digest(read_json(file))) if file.name.endswith("config.json") else None


def is_unchanged(file: Location, record: FileRecord, thorough: bool = True) -> bool:
    """Whether it has the very bytes; unless `thorough`, the size and the last bytes."""
    if (size := file.size()) != record.size:
        return False
    start = max(size - _TAIL, 0)
    ends_alike = xxhash.xxh3_64_hexdigest(file.read(start, size - start)) == record.tail
    return ends_alike and (not thorough or hash_of(file, record.parts) == record.xxh3)


def check_file(folder: Location, name: str, files: Mapping[str, FileRecord], thorough: bool = True) -> Problem | None:
    """Compares a file with its record. One that a library wrote again from the same state passes too."""
    file, record = folder / name, files[name]
    if not is_needed(name):
        return None
    try:
        if is_unchanged(file, record, thorough) or (record.canonical and record.canonical == _canonical(file)):
            return None
        if not (is_resaved_setting(folder, name, record) or resaved_weights(folder, name, record, thorough)):
            raise _diagnose(file, record, files)
    except DamageError as error:
        return error.problems[0]
    except CheckpointError as error:
        if parity_name(name) not in files or getattr(error.__cause__, "errno", None) != errno.EIO:
            raise
        return Problem(str(file), "has blocks that the disk cannot read")
    return None


def _diagnose(file: Location, record: FileRecord, files: Mapping[str, FileRecord]) -> DamageError:
    size = file.size()
    if record.size:
        refuse_placeholder(file)
    try:
        proved = check_structure(file)
    except DamageError as error:
        if size >= record.size or error.problems[0].kind is not Kind.CUT_SHORT:
            return error
        proved = False
    except UnsupportedError:  # Such as a flipped bit that makes a header claim gigabytes.
        proved = False
    if proved or size == record.size:
        found = hash_of(file)
        if twin := next((name for name, other in files.items() if other.xxh3 == found), None):
            cause = f"holds what was saved as {twin}: files were swapped"
            return damaged(file, cause, "Give each back its name.", Kind.MIXED_UP)
    if proved:
        cause = "is whole, but not the file that was saved: it is from another step or run"
        advice = "Copy all the files again from one checkpoint, or use another checkpoint."
        return damaged(file, cause, advice, Kind.MIXED_UP)
    if size < record.size:
        advice = f"Rank {record.rank}'s file was whole when saved, so a later copy did not finish. {COPY_AGAIN}"
        return damaged(file, f"is cut short: {share_text(size, record.size)}", advice, Kind.CUT_SHORT)
    if size > record.size:
        return damaged(file, f"has {size_text(size - record.size)} added, or was replaced after the save")
    return damaged(file, "fails its checksum: bits were flipped or zeroed, or it was overwritten after the save")
