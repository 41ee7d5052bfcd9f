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
    """The files end to end, in equal runs. Cuts fall on page borders, which network file systems write whole."""
    total, before, ranges = sum(file.size for file in files.values()), 0, []
    unit = min(1 << max((total // world // 16).bit_length() - 1, 3), BLOCK)  # No element is cut.
    for name, file in files.items():
        cuts = (max(total * edge // world - before, 0) for edge in (rank, rank + 1))
        start, stop = (file.size if cut >= file.size else cut - cut % unit for cut in cuts)
        ranges += [ByteRange(name, file, start, stop)] if start < stop else []
        before += file.size
    return ranges


def whole_files_of(files: Mapping[str, WeightsFile], rank: int, world: int) -> list[ByteRange]:
    """Each file, the largest first, goes to the rank that has least so far."""
    loads, ranges = [0] * world, []
    for name, file in sorted(files.items(), key=lambda item: -item[1].size):
        loads[owner := loads.index(min(loads))] += file.size
        ranges += [ByteRange(name, file, 0, file.size)] if owner == rank else []
    return ranges
