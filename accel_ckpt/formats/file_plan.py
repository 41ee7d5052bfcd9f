"""A file before it is written: its own bytes, and slots for tensors at known offsets. It is plain data."""

import struct
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

CHUNK = 1 << 20
"""What one thread works on at a time. It stays in that core's cache."""
_LEAST_STRETCH, _MOST_STRETCHES = 8 * CHUNK, 16


class CrcField(NamedTuple):
    """Four bytes in a gap, which get the CRC-32 of a slot."""

    position: int
    slot: int


Piece = tuple[int, int, int, int]
"""The number of a slot or a gap, a start in that, a size, and a start in the chunk's buffer."""


class Chunk(NamedTuple):
    """A range of the file that crosses no multiple of `CHUNK`. It has the same alignment in a buffer as in the file."""

    offset: int
    size: int
    slots: list[Piece]
    gaps: list[Piece]


class Stretch(NamedTuple):
    """A range of the file that one thread writes and hashes, in order."""

    start: int
    stop: int
    is_late: bool
    """Whether it holds the CRC of bytes in other stretches, and so must be written after them."""


@dataclass(frozen=True)
class FilePlan:
    """The file is gap 0, slot 0, gap 1, and so on to the last gap. A slot is aligned to the size of its elements."""

    gaps: tuple[bytes, ...]
    slots: tuple[int, ...]
    """The size of each slot, in bytes."""
    crc_fields: tuple[tuple[CrcField, ...], ...]
    """The CRC fields in each gap."""

    @classmethod
    def end_to_end(cls, slots: Sequence[int], header: bytes = b"", alignment: int = 1) -> "FilePlan":
        gaps = (header, *(bytes(-size % alignment) for size in slots))
        return cls(gaps, tuple(slots), ((),) * len(gaps))

    @cached_property
    def _edges(self) -> list[int]:
        """Gap n starts at edge 2n, and slot n at edge 2n + 1."""
        sizes = [0] * (len(self.gaps) + len(self.slots))
        sizes[::2], sizes[1::2] = map(len, self.gaps), self.slots
        return list(accumulate(sizes, initial=0))

    @property
    def size(self) -> int:
        return self._edges[-1]

    def offset_of(self, slot: int) -> int:
        return self._edges[2 * slot + 1]

    def gap_with(self, number: int, crc_of: Callable[[int], int]) -> bytearray:
        """A gap's bytes with its CRC fields filled in. `crc_of` takes a slot's number."""
        content = bytearray(self.gaps[number])
        for position, slot in self.crc_fields[number]:
            struct.pack_into("<I", content, position, crc_of(slot))
        return content

    def chunks(self, start: int, stop: int) -> Iterator[Chunk]:
        edges = self._edges
        index = bisect_right(edges, start) - 1
        while start < stop:
            base = start - start % CHUNK
            end = min(base + CHUNK, stop)
            chunk = Chunk(start, end - start, [], [])
            while start < end:
                size = min(edges[index + 1], end) - start
                if size:
                    pieces = chunk.slots if index % 2 else chunk.gaps
                    pieces.append((index // 2, start - edges[index], size, start - base))
                    start += size
                if start == edges[index + 1]:
                    index += 1
            yield chunk

    def stretches(self, start: int, stop: int) -> list[Stretch]:
        """Splits a range among threads. The cuts depend on the plan alone, so a checksum is the same on any machine."""
        if start == stop:
            return [Stretch(start, stop, False)]
        length = max(_LEAST_STRETCH, -(-(stop - start) // _MOST_STRETCHES // CHUNK) * CHUNK)
        cuts = {start, stop, *range(start - start % CHUNK + length, stop, length)}
        # A gap that is cut off from a slot whose CRC it holds becomes a stretch of its own. That may cut off others.
        late: set[tuple[int, int]] = set()
        while len(cuts) > 2 and (found := self._gaps_cut_from_their_slots(sorted(cuts)) - late):
            late |= found
            cuts.update(*found)
        return [
            Stretch(low, high, any(first <= low < last for first, last in late)) for low, high in pairwise(sorted(cuts))
        ]

    def _gaps_cut_from_their_slots(self, cuts: list[int]) -> set[tuple[int, int]]:
        found = set()
        for gap, fields in enumerate(self.crc_fields):
            if fields:  # They are sorted by slot.
                start, stop = self._edges[2 * gap : 2 * gap + 2]
                if cuts[bisect_right(cuts, self.offset_of(fields[0].slot))] < stop:
                    found.add((start, stop))
        return found


class PlanBuilder:
    """Builds a `FilePlan` from a file's parts, in their order."""

    def __init__(self) -> None:
        self.size = 0
        self._gaps = [bytearray()]
        self._slots: list[int] = []
        self._crc_fields: list[list[CrcField]] = [[]]

    def add_bytes(self, content: bytes, crc_of: int | None = None, at: int = 0) -> None:
        """With `crc_of`, the four bytes at the offset `at` of `content` will get the CRC of that slot."""
        if crc_of is not None:
            self._crc_fields[-1].append(CrcField(len(self._gaps[-1]) + at, crc_of))
        self._gaps[-1] += content
        self.size += len(content)

    def add_slot(self, size: int) -> int:
        """Returns its number."""
        self._slots.append(size)
        self._gaps.append(bytearray())
        self._crc_fields.append([])
        self.size += size
        return len(self._slots) - 1

    def plan(self) -> FilePlan:
        fields = (tuple(sorted(each, key=lambda field: field.slot)) for each in self._crc_fields)
        return FilePlan(tuple(map(bytes, self._gaps)), tuple(self._slots), tuple(fields))
