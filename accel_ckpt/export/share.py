"""Writes one rank's share of an export, and proves from all the shares that the source was sound."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from accel_ckpt.export.ranges import ByteRange
from accel_ckpt.formats.records import Record, checking, records_of, tallying
from accel_ckpt.location import Location, relative_to
from accel_ckpt.progress import ProgressCallback
from accel_ckpt.store.checksums import Part
from accel_ckpt.store.disk import DurableFile
from accel_ckpt.store.file_hash import FileHash
from accel_ckpt.view import LazyTensor


class Written(NamedTuple):
    """What a rank tells rank 0."""

    parts: dict[str, Part]
    """By output file."""
    read: dict[tuple[str, int], list[tuple[int, int, int]]]
    """By the file and the offset of a source's record: the start, the stop and the CRC of each run that was read."""


def write_share(ranges: list[ByteRange], target: Path, source: Location, advance: ProgressCallback) -> Written:
    """In order, so that it is hashed on the way. The source's records span several shares, so `prove` judges them."""
    records = records_of(tensor for part in ranges for tensor, _, _ in part.file.tensors_in(part.start, part.stop))
    with tallying([record for record in records if record.crc is not None]) as tallies:
        parts = {part.name: _write_range(part, target / part.name, advance) for part in ranges}
    read = {_key(source, record): list(tally.runs.values()) for record, tally in tallies.items() if tally.runs}
    return Written(parts, read)


def _write_range(part: ByteRange, path: Path, advance: ProgressCallback) -> Part:
    path.parent.mkdir(parents=True, exist_ok=True)
    digest, is_whole = FileHash(), part.stop - part.start == part.file.size
    with DurableFile(path, is_shared=not is_whole) as file:
        for block in part.file.blocks(part.start, part.stop):
            file.write_at(part.start + digest.size, block)
            digest.update(block)
            advance(len(block))
    return Part(part.start, digest.size, digest.xxh3)


def prove(tensors: list[LazyTensor], source: Location, reports: Iterable[Written]) -> None:
    """Raises DamageError unless what all the ranks read of these tensors adds up to the source's CRCs."""
    records = records_of(tensors)
    with checking(tensors):
        tallies = {_key(source, record): record.tally for record in records if record.tally}
        for key, runs in (entry for report in reports for entry in report.read.items()):
            for start, stop, crc in runs if key in tallies else ():
                tallies[key].add(start, stop - start, crc)


def _key(source: Location, record: Record) -> tuple[str, int]:
    return relative_to(source, record.file), record.offset
