"""A file's `xxh3`. XXH3 hashes cannot be combined, so a file written in parts gets the hash of the parts' hashes."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

import xxhash

from accel_ckpt.cores import own_cores
from accel_ckpt.location import LocalPath, Location
from accel_ckpt.threads import in_threads

if TYPE_CHECKING:
    from accel_ckpt.store.manifest import FileRecord

TAIL = 4096


class FileHash:
    """Takes a file's bytes in order. To compare with a record, give it the record's `parts`."""

    def __init__(self, parts: Sequence[int] | None = None) -> None:
        self.size, self._hashes = 0, [xxhash.xxh3_128()]
        self._cuts = list(accumulate(parts[:-1]))[::-1] if parts else []

    def update(self, data: bytes | memoryview) -> None:
        while self._cuts and (count := self._cuts[-1] - self.size) < len(data):
            self._hashes[-1].update(data[:count])
            self._hashes.append(xxhash.xxh3_128())
            self.size, data = self._cuts.pop(), memoryview(data)[count:]
        self.size += len(data)
        self._hashes[-1].update(data)

    @property
    def xxh3(self) -> str:
        return joined_hash([part.hexdigest() for part in self._hashes])


def joined_hash(hashes: Sequence[str]) -> str:
    return hashes[0] if len(hashes) == 1 else xxhash.xxh3_128_hexdigest("".join(hashes).encode())


def hash_of(file: Location, parts: Sequence[int] | None = None) -> str:
    """Reads the whole file. The parts of a local file are hashed in parallel."""
    if not (parts and isinstance(file, LocalPath) and sum(parts) == file.size()):
        digest = FileHash(parts)
        for block in file.blocks():
            digest.update(block)
        return digest.xxh3
    hashes = {edges: xxhash.xxh3_128() for edges in pairwise(accumulate(parts, initial=0))}

    def read(edges: tuple[int, int]) -> None:
        for block in file.blocks(*edges):
            hashes[edges].update(block)

    in_threads(read, hashes, own_cores())
    return joined_hash([each.hexdigest() for each in hashes.values()])


def tail_of(file: Location, size: int) -> str:
    start = max(size - TAIL, 0)
    return xxhash.xxh3_64_hexdigest(file.read(start, size - start))


def is_unchanged(file: Location, record: "FileRecord", thorough: bool = True) -> bool:
    """Whether the file matches its record. Without `thorough`, only its size and last bytes are compared."""
    if file.size() != record.size or tail_of(file, record.size) != record.tail:
        return False
    return not thorough or hash_of(file, record.parts) == record.xxh3
