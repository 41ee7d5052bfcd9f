"""Runs of bytes inside a file, the tensors stored in them, and the checking of what was read."""

import re
import threading
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from zlib_ng import zlib_ng

from accel_ckpt.dtypes import Array, DType, bytes_of
from accel_ckpt.errors import DamageError, Problem, damaged
from accel_ckpt.formats import limits
from accel_ckpt.location import Location, Span, expecting
from accel_ckpt.view import LazyTensor, StridedView

_HOLE = re.compile(rb"\0{64,}")


class Record:
    """`size` bytes of `file`, with their CRC-32 if the format keeps one."""

    __slots__ = ("_offset", "crc", "file", "name", "size", "tally")

    def __init__(self, file: Location, name: str, offset: int, size: int, crc: int | None = None) -> None:
        self.file, self.name, self._offset, self.size, self.crc = file, name, offset, size, crc
        self.tally: ReadLog | None = None

    @property
    def offset(self) -> int:
        return self._offset

    def span(self, first: float, last: float) -> Span:
        """Known without a read."""
        return Span(self.file, self._offset, self._offset + self.size, self.size, first, last)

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
            return f"bits were flipped, or a run of {longest:,} zero bytes suggests that a part was zeroed"
        return "bits were flipped or overwritten"


class ReadLog:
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


def checked_view(file: object, elements: LazyTensor, offset: Any, shape: Any, strides: Any) -> LazyTensor:
    """A view whose place and size were read from a file."""
    (offset,) = limits.checked_shape(file, [offset])
    strides = tuple(limits.checked_shape(file, [stride])[0] for stride in strides[: limits.DIMENSIONS + 1])
    view = StridedView(elements, offset, limits.checked_shape(file, shape), strides)
    # Zero strides let a few bytes pose as terabytes.
    limits.enforce(file, "elements in an expanded tensor", view.numel, max(elements.numel, 1 << 28))
    return view


class Enclosed(LazyTensor):
    """A tensor in an archive of its own. `checking` leaves it closed, since opening it costs a remote file requests."""

    __slots__ = ()

    @abstractmethod
    def tally(self, is_on: bool) -> None:
        """While it is on, what the archive holds must go through `tallied` when it is opened."""

    @abstractmethod
    def is_closed(self) -> bool: ...

    @abstractmethod
    def span(self, first: float, last: float) -> Span:
        """Of the whole archive."""


def tallied(opened: LazyTensor) -> None:
    _set_tallies(records_of([opened]), True)


def _set_tallies(parts: Iterable[Record | Enclosed], is_on: bool) -> None:
    for part in parts:
        if isinstance(part, Record):
            part.tally = ReadLog() if is_on and part.crc is not None else None
        else:
            part.tally(is_on)


def _parts_of(tensor: LazyTensor) -> Iterator[Record | Enclosed]:
    if isinstance(tensor, Stored):
        yield tensor.record
    elif isinstance(tensor, Enclosed) and tensor.is_closed():
        yield tensor
    else:
        for source in tensor.sources():
            yield from _parts_of(source)


def _turns(tensors: Iterable[LazyTensor]) -> dict[Record | Enclosed, tuple[int, int]]:
    """For what they are read from: how many of their bytes come before its first use, and up to its last."""
    turns: dict[Record | Enclosed, tuple[int, int]] = {}
    done = 0
    for tensor in tensors:
        turn = done, (done := done + tensor.nbytes)
        for part in _parts_of(tensor):
            turns[part] = (turns[part][0], done) if part in turns else turn
    return turns


def records_of(tensors: Iterable[LazyTensor]) -> list[Record]:
    below = ([tensor.record] if isinstance(tensor, Stored) else records_of(tensor.sources()) for tensor in tensors)
    return list(dict.fromkeys(record for records in below for record in records))


def crc_of(tensor: LazyTensor) -> int:
    """Of its elements, in their order."""
    crc = 0
    for span in tensor.ranges():
        crc = zlib_ng.crc32(bytes_of(tensor.read(*span)), crc)
    return crc


@contextmanager
def tallying(records: Sequence[Record]) -> Iterator[dict[Record, ReadLog]]:
    """Notes which bytes of each record the block reads. Unlike `checking`, it proves nothing."""
    tallies = {record: ReadLog() for record in records}
    for record, tally in tallies.items():
        record.tally = tally
    try:
        yield tallies
    finally:
        _set_tallies(records, False)


def file_holding(tensor: LazyTensor, index: int) -> Location:
    """The file that one element is read from."""
    with tallying(records_of([tensor])) as tallies:
        tensor.read(index, index + 1)
    return next(record.file for record, tally in tallies.items() if tally.runs)


@contextmanager
def checking(tensors: Iterable[LazyTensor]) -> Iterator[None]:
    """Proves by CRC, when the block ends, what it read of these tensors, without reading it twice.

    Remote files fetch ahead, on the guess that the block reads all of the tensors, in this order.
    """
    turns = _turns(tensors)
    _set_tallies(turns, True)
    records: list[Record] = []
    try:
        with expecting(part.span(*turn) for part, turn in turns.items()):
            yield
            problems: dict[str, Problem] = {}
            for part in turns:
                records += (own := [part] if isinstance(part, Record) else records_of([part]))
                for record in own:
                    try:
                        record.check()
                    except DamageError as error:
                        problems.setdefault(str(record.file), error.problems[0])
        if problems:
            raise DamageError(*problems.values())
    finally:
        _set_tallies([*turns, *records], False)
