"""The zip container that torch.save writes, and what can go wrong with it.

Python's `zipfile` forgives bytes in front of an archive, which torch does not, and cannot say what is wrong.
"""

import struct
from typing import NamedTuple

from accel_ckpt.errors import DamageError, Kind, UnsupportedError, damaged, escape, size_text
from accel_ckpt.formats import limits
from accel_ckpt.formats.placeholders import refuse_placeholder
from accel_ckpt.formats.records import Record
from accel_ckpt.location import Location, Span

LOCAL_MAGIC, ENTRY_MAGIC, END_MAGIC = b"PK\3\4", b"PK\1\2", b"PK\5\6"
END64_MAGIC, LOCATOR_MAGIC, DESCRIPTOR_MAGIC = b"PK\6\6", b"PK\6\7", b"PK\7\x08"
LOCAL = struct.Struct("<4s5H3I2H")
ENTRY = struct.Struct("<4s6H3I5H2I")
END = struct.Struct("<4s4H2IH")
END64 = struct.Struct("<4sQ2H2I4Q")
LOCATOR = struct.Struct("<4sIQI")
_USUAL_EXTRA = 128
"""torch pads a header so that the data is aligned to 64 bytes."""
OVERFLOW = 0xFFFFFFFF
"""In a 32-bit field: the real value is in the zip64 extension."""


class ZipRecord(Record):
    """A record whose data begins after a local header of varying length. That header is read when first needed."""

    __slots__ = ("header",)

    def __init__(self, file: Location, name: str, header: int, size: int, crc: int | None) -> None:
        super().__init__(file, name, -1, size, crc)
        self.header = header

    def span(self, first: float, last: float) -> Span:
        stop = self.header + LOCAL.size + len(self.name) + _USUAL_EXTRA + self.size
        return Span(self.file, self.header, stop, self.size, first, last)

    @property
    def offset(self) -> int:
        if self._offset < 0:
            name = self.name.encode(errors="surrogateescape")
            head = self.file.read(self.header, LOCAL.size + len(name))
            magic, *_, name_size, extra_size = LOCAL.unpack_from(head)
            if magic != LOCAL_MAGIC or name_size != len(name) or not head.endswith(name):
                harm = "overwritten" if any(head) else "zeroed"
                raise damaged(self.file, f"is {harm} near byte {self.header:,}, in the header of {self.name}")
            self._offset = self.header + LOCAL.size + name_size + extra_size
        return self._offset


class EndRecord(NamedTuple):
    """What the "end of central directory" record says about the rest of an archive."""

    directory: int
    """Where the directory lies, counted from the archive's start."""
    directory_size: int
    entries: int
    shift: int
    """Bytes added (or, below zero, lost) before the directory since it was written."""
    trailing: int
    """Bytes added after the archive's end."""


def starts_like_a_zip(file: Location) -> bool:
    return file.read(0, min(file.size(), len(LOCAL_MAGIC))) == LOCAL_MAGIC


def read_directory(file: Location, start: int = 0, size: int | None = None) -> list[ZipRecord]:
    """The records of the archive that fills `size` bytes from `start`. Raises with the cause if it is not whole."""
    size = file.size() if size is None else size
    ending = find_ending(file, start, size)
    begins_well = size >= 4 and file.read(start, 4) == LOCAL_MAGIC
    if ending is None:
        raise _without_ending(file, start, size)
    if ending.shift < 0:
        place = "in the middle" if begins_well else "at its start"
        raise damaged(file, f"has lost {size_text(-ending.shift)} {place}; its end is intact")
    if ending.shift > 0:
        if file.read(start + ending.shift, 4) == LOCAL_MAGIC and not begins_well:
            advice = f"Cut them off with `tail -c +{ending.shift + 1}`, or copy the file again."
            raise damaged(file, f"has {size_text(ending.shift)} added in front of the archive", advice)
        raise damaged(file, f"has {size_text(ending.shift)} added in the middle, as a restarted download leaves it")
    if ending.trailing:
        raise damaged(file, f"has {size_text(ending.trailing)} added after the end of the archive")
    if not begins_well:
        refuse_placeholder(file)
        raise damaged(file, f"is overwritten at byte {start:,}, where its archive should start")
    return parse_directory(file, start, ending)


def find_ending(file: Location, start: int, size: int) -> EndRecord | None:
    for window in (128, 1 << 16):
        tail_start = max(size - window, 0)
        tail = file.read(start + tail_start, size - tail_start)
        if (at := tail.rfind(END_MAGIC, 0, max(len(tail) - END.size + 4, 0))) >= 0:
            break
    else:
        return None
    *_, entries, directory_size, directory, comment = END.unpack_from(tail, at)
    position = tail_start + at
    trailing = max(size - position - END.size - comment, 0)
    zip64_position = position - LOCATOR.size - END64.size
    if zip64_position >= 0:
        zip64 = file.read(start + zip64_position, END64.size + LOCATOR.size)
        if zip64.startswith(END64_MAGIC) and zip64[END64.size :].startswith(LOCATOR_MAGIC):
            position = zip64_position
            *_, entries, directory_size, directory = END64.unpack_from(zip64)
    found_at = position - directory_size
    if found_at < 0:
        return None
    return EndRecord(found_at, directory_size, entries, found_at - directory, trailing)


def parse_directory(file: Location, start: int, ending: EndRecord) -> list[ZipRecord]:
    limits.enforce(file, "bytes of zip directory", ending.directory_size, limits.METADATA_BYTES)
    directory = file.read(start + ending.directory, ending.directory_size)
    records: list[ZipRecord] = []
    at = 0
    try:
        while at < len(directory):
            fields = ENTRY.unpack_from(directory, at)
            magic, _, _, _, method, _, _, crc, packed, size, name_size, extra_size, comment_size, *_, header = fields
            name_end = at + ENTRY.size + name_size
            name = directory[at + ENTRY.size : name_end].decode(errors="surrogateescape")
            size, packed, header = _widen([size, packed, header], directory[name_end : name_end + extra_size])
            if magic == ENTRY_MAGIC and method and packed != size:
                raise UnsupportedError(
                    f"{escape(file)} is a compressed zip, which torch.save never writes. "
                    "If it is an archive of a checkpoint, unzip it first."
                )
            if magic != ENTRY_MAGIC or method or packed != size or header + size > ending.directory - ending.shift:
                raise ValueError(f"entry {len(records)} is wrong")
            records.append(ZipRecord(file, name, start + header, size, crc))
            at = name_end + extra_size + comment_size
        if len(records) != ending.entries:
            raise ValueError(f"{len(records)} entries of {ending.entries}")
    except (struct.error, ValueError) as error:
        raise damaged(file, f"has a zip directory that was zeroed or overwritten ({error})") from error
    if not any(record.crc for record in records):  # Written under set_crc32_options(False).
        for record in records:
            record.crc = None
    return records


def _widen(values: list[int], extra: bytes) -> list[int]:
    """Replaces each value that has overflowed with its 64-bit one from the entry's extra field."""
    while OVERFLOW in values and extra:
        kind, size = struct.unpack_from("<2H", extra)
        if kind == 1:
            wide = list(struct.unpack_from(f"<{values.count(OVERFLOW)}Q", extra, 4))
            return [wide.pop(0) if value == OVERFLOW else value for value in values]
        extra = extra[4 + size :]
    return values


def _without_ending(file: Location, start: int, size: int) -> DamageError:
    refuse_placeholder(file)
    if not LOCAL_MAGIC.startswith(file.read(start, min(size, 4))):
        return damaged(file, "is not a file that torch.save wrote: it neither starts nor ends like one")
    cause = f"is cut short: it ends after {size_text(size)}, without its zip directory"
    if size >= 512 and not any(file.read(start + size - 64, 64)):
        cause = f"is cut short or zeroed at its end: its {size_text(size)} end in zeros, not in a zip directory"
    return damaged(file, cause, kind=Kind.CUT_SHORT)
