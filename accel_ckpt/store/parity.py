"""What rebuilds one bad run of bytes in a file that checkpoints share. docs/format.md specifies it."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np
import xxhash

from accel_ckpt.errors import CheckpointError
from accel_ckpt.location import Location
from accel_ckpt.store.manifest import FileRecord

_FOLDER = "run_state/parity/"
_SECTOR, _STRIPE, _SUM = 1 << 16, 1 << 20, 8
Patches = dict[int, bytes]
"""Right bytes by their offsets."""


def parity_name(name: str) -> str:
    return f"{_FOLDER}{name}.xor"


def is_parity(name: str) -> bool:
    return name.startswith(_FOLDER)


class Parity:
    """Takes a file's bytes in order, and keeps each sector's checksum and the exclusive-or of all stripes."""

    def __init__(self) -> None:
        self._size, self._sums, self._sector = 0, bytearray(), xxhash.xxh3_64()
        self._lanes = np.zeros(_STRIPE, np.uint8)

    def update(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while len(piece := rest[: _SECTOR - self._size % _SECTOR]):
            self._lanes[self._size % _STRIPE :][: len(piece)] ^= np.frombuffer(piece, np.uint8)
            self._sector.update(piece)
            self._size, rest = self._size + len(piece), rest[len(piece) :]
            if self._size % _SECTOR == 0:
                self._sums += self._sector.digest()
                self._sector.reset()

    def to_bytes(self) -> bytes:
        last = self._sector.digest() if self._size % _SECTOR else b""
        return bytes(self._sums) + last + self._lanes[: self._size].tobytes()


def rebuild(folder: Location, name: str, files: Mapping[str, FileRecord]) -> Patches | None:
    """What gives the file its recorded hash again. None if the damage is too wide, or there is no sound parity."""
    file, stored, size = folder / name, folder / parity_name(name), files[name].size
    offsets = range(0, size, _SECTOR)
    if parity_name(name) not in files or not file.is_file():
        return None
    if (content := _read(stored, 0, len(offsets) * _SUM + min(size, _STRIPE))) is None:
        return None
    lanes, lost = np.frombuffer(content, np.uint8)[len(offsets) * _SUM :].copy(), dict[int, int]()
    read = partial(_sector, file, size)
    for index, offset in enumerate(offsets):
        if (sector := read(offset)) and xxhash.xxh3_64_digest(sector) == content[index * _SUM : (index + 1) * _SUM]:
            lanes[offset % _STRIPE :][: len(sector)] ^= np.frombuffer(sector, np.uint8)
        elif lost.setdefault(offset % _STRIPE, offset) != offset:
            return None
    patches = {offset: lanes[lane:][: min(_SECTOR, size - offset)].tobytes() for lane, offset in lost.items()}
    whole = xxhash.xxh3_128()
    for offset in offsets:
        whole.update(patches.get(offset) or read(offset) or b"")
    return patches if whole.hexdigest() == files[name].xxh3 else None


def _sector(file: Location, size: int, offset: int) -> bytes | None:
    return _read(file, offset, min(_SECTOR, size - offset))


def _read(file: Location, offset: int, count: int) -> bytes | None:
    try:
        return file.read(offset, count)
    except CheckpointError:  # Unreadable, or beyond a lost tail: the very damage that is looked for.
        return None


def mend(path: Path, patches: Patches, size: int) -> None:
    """In place, which mends all of the file's links. Only bad sectors are written, so a crash does no further harm."""
    with path.open("r+b") as file:
        for offset, sector in patches.items():
            file.seek(offset)
            file.write(sector)
        file.truncate(size)
        file.flush()
        os.fsync(file.fileno())
