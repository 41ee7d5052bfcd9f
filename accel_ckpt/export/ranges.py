"""Which bytes of an export each of several ranks writes."""

from collections.abc import Mapping
from typing import NamedTuple

from accel_ckpt.export.write import WeightsFile
from accel_ckpt.location import BLOCK


class ByteRange(NamedTuple):
    name: str
    file: WeightsFile
    start: int
    stop: int


def ranges_of(files: Mapping[str, WeightsFile], rank: int, world: int) -> list[ByteRange]:
    """Lays the files end to end, and gives each rank an equal share of the bytes."""
    total = sum(file.size for file in files.values())
    # Cuts fall on multiples of a power of two: on page borders, which network file systems write whole, unless the
    # shares are tiny, and never inside an element.
    unit = min(1 << max((total // world // 16).bit_length() - 1, 3), BLOCK)
    ranges = []
    before = 0
    for name, file in files.items():
        cuts = (max(total * edge // world - before, 0) for edge in (rank, rank + 1))
        start, stop = (file.size if cut >= file.size else cut - cut % unit for cut in cuts)
        if start < stop:
            ranges.append(ByteRange(name, file, start, stop))
        before += file.size
    return ranges


def whole_files_of(files: Mapping[str, WeightsFile], rank: int, world: int) -> list[ByteRange]:
    """Each file, the largest first, goes to the rank that has least so far."""
    loads, ranges = [0] * world, []
    for name, file in sorted(files.items(), key=lambda item: -item[1].size):
        owner = loads.index(min(loads))
        loads[owner] += file.size
        if owner == rank:
            ranges.append(ByteRange(name, file, 0, file.size))
    return ranges
