"""Records, which are byte ranges of a file; the tensors stored in them; and checking their CRCs as they are read."""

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

    __slots__ = ("_offset", "crc", "file", "log", "name", "size")

    def __init__(self, file: Location, name: str, offset: int, size: int, crc: int | None = None) -> None:
        self.file, self.name, self._offset, self.size, self.crc = file, name, offset, size, crc
        self.log: ReadLog | None = None
        """While it is set, reads are noted in it, so that `check` need not repeat them."""

    @property
    def offset(self) -> int:
        return self._offset

    def place_at(self, offset: int) -> None:
        """For a format that gives a record's size before its place."""
        self._offset = offset

    def span(self, first: float, last: float) -> Span:
        """The range to prefetch for it. This reads nothing."""
        return Span(self.file, self._offset, self._offset + self.size, self.size, first, last)

    def read_into(self, start: int, buffer: memoryview) -> None:
        self.file.read_into(self.offset + start, buffer)
        if (log := self.log) is not None:
            log.add(start, len(buffer), zlib_ng.crc32(buffer))

    def content(self) -> bytes:
        content = self.file.read(self.offset, self.size)
        self._require_crc(zlib_ng.crc32(content))
        return content

    def check(self, explain: bool = True) -> "Record":
        """Raises unless the CRC is right. It reads only the bytes that are not in the log."""
        if self.crc is None:
            return self
        crc = position = 0
        seen = sorted(self.log.runs.values()) if self.log else []
        for start, stop, part in [*seen, (self.size, self.size, 0)]:
            if start >= position:
                for block in self.file.blocks(self.offset + position, self.offset + start):
                    crc = zlib_ng.crc32(block, crc)
                crc, position = zlib_ng.crc32_combine(crc, part, stop - start), stop
        self._require_crc(crc, explain)
        return self

    def _require_crc(self, crc: int, explain: bool = True) -> None:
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
    """The ranges of a record that have been read, with their CRCs.

    Adjacent ranges are merged, so reading in any order costs little memory.
    """

    __slots__ = ("_ends", "runs")
    _lock = threading.Lock()

    def __init__(self) -> None:
        self.runs: dict[int, tuple[int, int, int]] = {}
        """The start, stop and CRC of each range, by its start."""
        self._ends: dict[int, int] = {}
        """The start of each range, by its stop."""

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
    """A tensor whose elements are a record's bytes."""

    __slots__ = ("record",)

    def __init__(self, record: Record, dtype: DType, shape: Iterable[int] | None = None) -> None:
        super().__init__((record.size // dtype.itemsize,) if shape is None else shape, dtype)
        self.record = record

    def fill(self, start: int, out: Array) -> None:
        self.record.read_into(start * self.dtype.itemsize, bytes_of(out))


def checked_view(file: object, elements: LazyTensor, offset: Any, shape: Any, strides: Any) -> LazyTensor:
    """A `StridedView` whose offset, shape and strides were read from a file, and so are validated."""
    offset = limits.checked_size(file, offset)
    strides = tuple(limits.checked_size(file, stride) for stride in strides[: limits.DIMENSIONS + 1])
    view = StridedView(elements, offset, limits.checked_shape(file, shape), strides)
    limits.enforce(file, "elements in an expanded tensor", view.numel, max(elements.numel, limits.EXPANDED_ELEMENTS))
    return view


class Enclosed(LazyTensor):
    """A tensor in an archive of its own. `checking` does not open it early, which would cost a server requests."""

    __slots__ = ()

    @abstractmethod
    def log_reads(self, is_on: bool) -> None:
        """While this is on, opening the archive must call `start_logs` on its tensor."""

    @abstractmethod
    def is_closed(self) -> bool: ...

    @abstractmethod
    def span(self, first: float, last: float) -> Span:
        """The range to prefetch for the whole archive."""


def start_logs(opened: LazyTensor) -> None:
    _set_logs(records_of([opened]), True)


def _set_logs(parts: Iterable[Record | Enclosed], is_on: bool) -> None:
    for part in parts:
        if isinstance(part, Record):
            part.log = ReadLog() if is_on and part.crc is not None else None
        else:
            part.log_reads(is_on)


def _parts_of(tensor: LazyTensor) -> Iterator[Record | Enclosed]:
    if isinstance(tensor, Stored):
        yield tensor.record
    elif isinstance(tensor, Enclosed) and tensor.is_closed():
        yield tensor
    else:
        for source in tensor.sources():
            yield from _parts_of(source)


def _uses(tensors: Iterable[LazyTensor]) -> dict[Record | Enclosed, tuple[int, int]]:
    """When each record is first and last needed if the tensors are read in order, counted in their bytes."""
    uses: dict[Record | Enclosed, tuple[int, int]] = {}
    done = 0
    for tensor in tensors:
        use = done, done + tensor.nbytes
        done = use[1]
        for part in _parts_of(tensor):
            uses[part] = (uses[part][0], done) if part in uses else use
    return uses


def records_of(tensors: Iterable[LazyTensor]) -> list[Record]:
    """The records that the tensors are read from, each once."""
    records: list[Record] = []
    for tensor in tensors:
        if isinstance(tensor, Stored):
            records.append(tensor.record)
        else:
            records += records_of(tensor.sources())
    return list(dict.fromkeys(records))


def crc_of(tensor: LazyTensor) -> int:
    """The CRC-32 of a tensor's elements, in their order."""
    crc = 0
    for span in tensor.ranges():
        crc = zlib_ng.crc32(bytes_of(tensor.read(*span)), crc)
    return crc


@contextmanager
def logging_reads(records: Sequence[Record]) -> Iterator[dict[Record, ReadLog]]:
    """Notes which bytes of each record the block reads. Unlike `checking`, it checks no CRC."""
    logs = {record: ReadLog() for record in records}
    for record, log in logs.items():
        record.log = log
    try:
        yield logs
    finally:
        _set_logs(records, False)


def file_holding(tensor: LazyTensor, index: int) -> Location:
    """The file that one element is read from."""
    with logging_reads(records_of([tensor])) as logs:
        tensor.read(index, index + 1)
    return next(record.file for record, log in logs.items() if log.runs)


@contextmanager
def checking(tensors: Iterable[LazyTensor]) -> Iterator[None]:
    """Checks the CRCs of these tensors' records when the block ends, without reading again what the block has read.

    Remote files are prefetched, on the assumption that the block reads all of the tensors, in this order.
    """
    uses = _uses(tensors)
    _set_logs(uses, True)
    records: list[Record] = []
    try:
        with expecting(part.span(first, last) for part, (first, last) in uses.items()):
            yield
            problems: dict[str, Problem] = {}
            for part in uses:
                own = [part] if isinstance(part, Record) else records_of([part])
                records += own
                for record in own:
                    try:
                        record.check()
                    except DamageError as error:
                        problems.setdefault(str(record.file), error.problems[0])
        if problems:
            raise DamageError(*problems.values())
    finally:
        _set_logs([*uses, *records], False)
