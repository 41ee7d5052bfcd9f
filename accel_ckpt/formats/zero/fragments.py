"""A compact table of the ranks' parts of frozen parameters. A LoRA run on a thousand ranks has nearly a million."""

import re
import struct
from collections.abc import Iterator, Mapping
from weakref import WeakValueDictionary

from accel_ckpt.dtypes import BY_NAME
from accel_ckpt.formats.records import Stored
from accel_ckpt.formats.torch_archive.zips import ZipRecord
from accel_ckpt.location import Location
from accel_ckpt.view import LazyTensor, StridedView

_ROW = struct.Struct("<QQIIB")
"""A record's header, size, CRC and number, and its type's place in `_DTYPES`."""
_DTYPES = list(BY_NAME.values())
_CODES = {dtype: code for code, dtype in enumerate(_DTYPES)}
_NUMBERED = re.compile(r"(.*/)(0|[1-9][0-9]{0,8})")


class _WeakRecord(ZipRecord):
    __slots__ = ("__weakref__",)


class PackedFragments(Mapping[str, LazyTensor]):
    """One rank's fragments, in 25 bytes each. A `Record` is made on demand, and reused while anyone holds it."""

    def __init__(self, file: Location, stem: str, rows: bytes, positions: dict[str, int]) -> None:
        self._file, self._stem, self._rows, self._positions = file, stem, rows, positions
        self._held = WeakValueDictionary[int, _WeakRecord]()

    def __getitem__(self, name: str) -> LazyTensor:
        header, size, crc, number, code = _ROW.unpack_from(self._rows, self._positions[name] * _ROW.size)
        if (record := self._held.get(number)) is None:
            record = self._held[number] = _WeakRecord(self._file, f"{self._stem}{number}", header, size, crc)
        return Stored(record, _DTYPES[code])

    def __iter__(self) -> Iterator[str]:
        return iter(self._positions)

    def __len__(self) -> int:
        return len(self._positions)


def pack(file: Location, fragments: dict[str, LazyTensor], positions: dict[str, int]) -> Mapping[str, LazyTensor]:
    """`positions` numbers the names. The fragments are returned unpacked unless each of them is a whole record."""
    if fragments.keys() != positions.keys():
        return fragments
    rows, stems = bytearray(), set()
    for name in positions:
        fragment = fragments[name]
        stored = fragment.whole_source() if isinstance(fragment, StridedView) else None
        record = stored.record if isinstance(stored, Stored) else None
        if not (isinstance(record, ZipRecord) and record.crc is not None):
            return fragments
        if not (match := _NUMBERED.fullmatch(record.name)):
            return fragments
        stems.add(match[1])
        rows += _ROW.pack(record.header, record.size, record.crc, int(match[2]), _CODES[fragment.dtype])
    return PackedFragments(file, stems.pop(), bytes(rows), positions) if len(stems) == 1 else fragments
