"""Finds the intact records of a damaged torch archive. They are found by scanning, and accepted by their CRC."""

import re
import struct
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from accel_ckpt.errors import CheckpointError, damaged, unless_damaged
from accel_ckpt.formats.records import Record
from accel_ckpt.formats.torch_archive.zips import DESCRIPTOR_MAGIC, LOCAL, find_ending, parse_directory
from accel_ckpt.location import Location

_NAME = re.compile(r"[^/]+/(data\.pkl|data/\d+|byteorder|version|\.format_version|\.storage_alignment|\.data/\w+)")
_DESCRIPTORS = (struct.Struct("<4s3I"), struct.Struct("<4sI2Q"))
"""What follows a record's data: its CRC and its size, in 32 or 64 bits."""


class Lost(Record):
    """Stands in for a record that the pickle refers to, but that was not found intact."""

    __slots__ = ()

    def read_into(self, start: int, buffer: memoryview) -> None:
        raise damaged(self.file, f"has lost {self.name}")


class _Header(NamedTuple):
    name: str
    position: int
    data: int
    """Where the record's data begins."""

    @property
    def key(self) -> int:
        """A storage's number."""
        return int(self.name.removeprefix("data/"))


def occurrences(file: Location, pattern: bytes) -> Iterator[tuple[int, bytes]]:
    """The position and the bytes of each match of a regular expression for four-byte magic numbers."""
    magic, tail, start = re.compile(pattern), b"", 0
    for block in file.blocks():
        text = tail + block
        yield from ((start - len(tail) + found.start(), found[0]) for found in magic.finditer(text))
        tail, start = text[-3:], start + len(block)


def proved_records(file: Location) -> dict[str, Record]:
    """The records whose CRC is right, by their names inside the archive, such as data/3."""
    headers: list[_Header] = []
    endings: dict[tuple[int, int], int] = {}  # The CRC that a descriptor gives, by the start and size that it implies.
    for at, magic in occurrences(file, b"PK(?:\3\4|\7\x08)"):
        if magic == DESCRIPTOR_MAGIC:
            endings |= {(at - size, size): crc for crc, size in _described(file, at)}
        elif header := _header(file, at):
            headers.append(header)
    sizes_from: dict[int, list[tuple[int, int]]] = {}
    for (start, size), crc in endings.items():
        sizes_from.setdefault(start, []).append((size, crc))
    listed = _directory(file)
    candidates = [
        (name, start, size, crc)
        for name, (size, crc) in listed.items()
        for start in _starts(name, size, crc, headers, endings)
    ]
    trusted = [header for header in _in_sequence(headers, sizes_from) if header.name not in listed]
    candidates += [(h.name, h.data, size, crc) for h in trusted for size, crc in sizes_from.get(h.data, [(0, 0)])]
    proved: dict[str, Record] = {}
    for name, start, size, crc in candidates:
        record = Record(file, name, start, size, crc)
        if name not in proved and unless_damaged(partial(record.check, explain=False)) is not None:
            proved[name] = record
    return proved


def _starts(name: str, size: int, crc: int, headers: list[_Header], crcs: dict[tuple[int, int], int]) -> Iterator[int]:
    """Where a record's data may begin: after its header or, should that be gone, before its descriptor."""
    yield from (header.data for header in headers if header.name == name)
    yield from (start for (start, length), found in crcs.items() if (length, found) == (size, crc))
    if not size:
        yield 0


def _in_sequence(headers: list[_Header], sizes_from: dict[int, list[tuple[int, int]]]) -> list[_Header]:
    """The headers whose names can be trusted. A name has no checksum, but torch writes its storages in order.

    That is the order of their numbers or, up to torch 2.6, of their names as text: 0, 1, 10, 11, 2.
    """
    storages = [header for header in headers if header.name.startswith("data/")]
    count = max((header.key for header in storages), default=0) + 1
    doubtful_as_numbers: set[_Header] = set()
    doubtful_as_text: set[_Header] = set()
    for first, second in pairwise(storages):
        gaps = [second.position - first.data - size for size, _ in sizes_from.get(first.data, ())]
        are_adjacent = any(gap == layout.size for gap in gaps for layout in _DESCRIPTORS)
        if second.key <= first.key or (are_adjacent and second.key != first.key + 1):
            doubtful_as_numbers |= {first, second}
        if second.name <= first.name or (are_adjacent and second.key != _next_as_text(first.key, count)):
            doubtful_as_text |= {first, second}
    doubtful = min(doubtful_as_numbers, doubtful_as_text, key=len)
    return [header for header in headers if header not in doubtful]


def _next_as_text(key: int, count: int) -> int:
    """What follows `key` when the numbers below `count` are sorted as text."""
    if 0 < 10 * key < count:
        return 10 * key
    while key and (key % 10 == 9 or key + 1 == count):
        key //= 10
    return key + 1


def _header(file: Location, at: int) -> _Header | None:
    head = file.read(at, min(LOCAL.size + 512, file.size() - at))
    if len(head) < LOCAL.size:
        return None
    *_, name_size, extra_size = LOCAL.unpack_from(head)
    name = _NAME.fullmatch(head[LOCAL.size :][:name_size].decode(errors="replace"))
    return _Header(name[1], at, at + LOCAL.size + name_size + extra_size) if name else None


def _described(file: Location, at: int) -> Iterator[tuple[int, int]]:
    """The CRC and size in a descriptor, for each of its two layouts that is plausible."""
    content = file.read(at, min(_DESCRIPTORS[1].size, file.size() - at))
    for layout in _DESCRIPTORS:
        if len(content) >= layout.size:
            _, crc, packed, size = layout.unpack_from(content)
            if packed == size <= at:
                yield crc, size


def _directory(file: Location) -> dict[str, tuple[int, int]]:
    """Each record's size and CRC, if the file's end has survived."""
    try:
        ending = find_ending(file, 0, file.size())
        records = parse_directory(file, 0, ending) if ending else []
    except CheckpointError:  # The records' own headers and descriptors must do.
        return {}
    names = [record.name.partition("/")[2] for record in records]
    keys = [name for name in names if name.startswith("data/")]
    expected = [f"data/{key}" for key in range(len(keys))]
    if keys not in (expected, sorted(expected)):  # The directory has no checksum either.
        return {}
    return {name: (r.size, r.crc) for name, r in zip(names, records, strict=True) if r.crc is not None}
