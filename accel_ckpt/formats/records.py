"""Runs of bytes inside a file, the tensors stored in them, and the checking of what was read."""

import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from zlib_ng import zlib_ng

from accel_ckpt.dtypes import Array, DType, bytes_of
from accel_ckpt.errors import DamageError, Problem, damaged
from accel_ckpt.location import Location
from accel_ckpt.view import LazyTensor

_HOLE = re.compile(rb"\0{64,}")


class Record:
    """`size` bytes of `file`, with their CRC-32 if the format keeps one."""

    __slots__ = ("_offset", "crc", "file", "name", "size", "tally")

    def __init__(self, file: Location, name: str, offset: int, size: int, crc: int | None = None) -> None:
        self.file, self.name, self._offset, self.size, self.crc = file, name, offset, size, crc
        self.tally: _Tally | None = None

    @property
    def offset(self) -> int:
        return self._offset

    def read_into(self, start: int, buffer: memoryview) -> None:
        self.file.read_into(self.offset + start, buffer)
        if (tally := self.tally) is not None:
            tally.add(start, len(buffer), zlib_ng.crc32(buffer))

    def content(self) -> bytes:
        content = self.file.read(self.offset, self.size)
        self._judge(zlib_ng.crc32(content))
        return content

    def check(self, explain: bool = True) -> "Record":
        """Raises unless the CRC holds. Reads only the bytes that `checking` has not seen go by."""
        if self.crc is None:
            return self
        crc = position = 0
        seen = sorted(self.tally.runs.values()) if self.tally else []
        for start, stop, part in [*seen, (self.size, self.size, 0)]:
            if start >= position:
                for block in self.file.blocks(self.offset + position, self.offset + start):
                    crc = zlib_ng.crc32(block, crc)
                crc, position = zlib_ng.crc32_combine(crc, part, stop - start), stop
        self._judge(crc, explain)
        return self

    def _judge(self, crc: int, explain: bool = True) -> None:
        if self.crc not in (None, crc):
            cause = f": {self._guess_cause()}" if explain else ""
            raise damaged(self.file, f"fails its checksum in {self.name}{cause}")

    def _guess_cause(self) -> str:
        blocks = self.file.blocks(self.offset, self.offset + self.size)
        longest = max((hole.end() - hole.start() for block in blocks for hole in _HOLE.finditer(block)), default=0)
        if longest:
            return f"a run of {longest:,} zero bytes suggests that a part was zeroed, or else bits were flipped"
        return "bits were flipped or overwritten"


class _Tally:
    """The CRCs of the ranges read so far. Neighbours are joined, so reading in any order costs little memory."""

    __slots__ = ("_ends", "runs")
    _lock = threading.Lock()

    def __init__(self) -> None:
        self.runs: dict[int, tuple[int, int, int]] = {}
        self._ends: dict[int, int] = {}

    def add(self, start: int, count: int, crc: int) -> None:
        stop = start + count
        with self._lock:
            if start in self.runs or stop in self._ends:
                return
            if start in self._ends:
                start, _, before = self.runs.pop(self._ends.pop(start))
                crc = zlib_ng.crc32_combine(before, crc, count)
            if stop in self.runs:
                middle, stop, after = self.runs.pop(stop)
                crc = zlib_ng.crc32_combine(crc, after, stop - middle)
            self.runs[start], self._ends[stop] = (start, stop, crc), start


class Stored(LazyTensor):
    """A record's bytes as elements."""

    __slots__ = ("record",)

    def __init__(self, record: Record, dtype: DType, shape: Iterable[int] | None = None) -> None:
        super().__init__((record.size // dtype.itemsize,) if shape is None else shape, dtype)
        self.record = record

    def fill(self, start: int, out: Array) -> None:
        self.record.read_into(start * self.dtype.itemsize, bytes_of(out))


def records_of(tensors: Iterable[LazyTensor]) -> list[Record]:
    below = ([tensor.record] if isinstance(tensor, Stored) else records_of(tensor.sources()) for tensor in tensors)
    return list(dict.fromkeys(record for records in below for record in records))


def file_holding(tensor: LazyTensor, index: int) -> Location:
    """The file that one element is read from."""
    records = records_of([tensor])
    for record in records:
        record.tally = _Tally()
    tensor.read(index, index + 1)
    touched = [record for record in records if record.tally and record.tally.runs]
    for record in records:
        record.tally = None
    return touched[0].file


@contextmanager
def checking(tensors: Iterable[LazyTensor]) -> Iterator[None]:
    """Proves by CRC, when the block ends, what it read of these tensors, without reading it twice."""
    records = [record for record in records_of(tensors) if record.crc is not None]
    for record in records:
        record.tally = _Tally()
    try:
        yield
        problems: dict[str, Problem] = {}
        for record in records:
            try:
                record.check()
            except DamageError as error:
                problems.setdefault(str(record.file), error.problems[0])
        if problems:
            raise DamageError(*problems.values())
    finally:
        for record in records:
            record.tally = None
