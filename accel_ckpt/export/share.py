"""Writes one rank's share of an export, and checks the source's CRCs from what all ranks have read."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from accel_ckpt.dtypes import Array
from accel_ckpt.export.ranges import ByteRange
from accel_ckpt.export.write import WeightsFile
from accel_ckpt.formats.file_plan import Piece
from accel_ckpt.formats.records import Record, checking, logging_reads, records_of
from accel_ckpt.location import Location, relative_to
from accel_ckpt.progress import ProgressCallback
from accel_ckpt.store import engine
from accel_ckpt.store.checksums import Part
from accel_ckpt.view import LazyTensor


class Written(NamedTuple):
    """What a rank tells rank 0."""

    parts: dict[str, list[Part]]
    """By output file."""
    read: dict[tuple[str, int], list[tuple[int, int, int]]]
    """By the file and the offset of a source's record: the start, the stop and the CRC of each run that was read."""


def write_share(
    ranges: list[ByteRange], target: Path, source: Location, advance: ProgressCallback, threads: int
) -> Written:
    """Writes and hashes the ranges. A record of the source may span several shares, so `prove` checks its CRC."""
    records = records_of(tensor for part in ranges for tensor in part.file.tensors_in(part.start, part.stop))
    parts = {}
    with logging_reads([record for record in records if record.crc is not None]) as logs:
        for name, file, start, stop in ranges:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            parts[name] = engine.write_range(target / name, file.plan, ReadTensors(file, advance), threads, start, stop)
    read = {_key(source, record): list(log.runs.values()) for record, log in logs.items() if log.runs}
    return Written(parts, read)


class ReadTensors(engine.Contents):
    """The tensors of a weights file, as contents for the engine."""

    def __init__(self, file: WeightsFile, advance: ProgressCallback = lambda _: None) -> None:
        self._file, self._advance = file, advance

    def fill(self, pieces: list[Piece], buffer: Array) -> None:
        self._file.fill(pieces, buffer)
        self._advance(sum(size for _, _, size, _ in pieces))


def prove(tensors: list[LazyTensor], source: Location, reports: Iterable[Written]) -> None:
    """Raises DamageError unless what all the ranks read of these tensors adds up to the source's CRCs."""
    records = records_of(tensors)
    with checking(tensors):
        logs = {_key(source, record): record.log for record in records if record.log}
        for report in reports:
            for key in report.read.keys() & logs.keys():
                for start, stop, crc in report.read[key]:
                    logs[key].add(start, stop - start, crc)


def _key(source: Location, record: Record) -> tuple[str, int]:
    return relative_to(source, record.file), record.offset
