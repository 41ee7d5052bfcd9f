"""Tensors that tensor or expert parallelism has cut into boxes: the whole from its parts, and a part from the whole."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from accel_ckpt.dtypes import Array, DType
from accel_ckpt.location import BLOCK
from accel_ckpt.view import LazyTensor, Shape, StridedView


class Box(NamedTuple):
    """A block of elements, whose first corner lies at `in_whole` in the whole tensor and at `in_part` in a rank's."""

    shape: Shape
    in_whole: Shape
    in_part: Shape


@dataclass(frozen=True)
class Placement:
    """How a rank's tensor of shape `part` is made of boxes of a tensor of shape `whole`. They cover the part."""

    whole: Shape
    part: Shape
    boxes: tuple[Box, ...]
    name: str | None = None
    """The whole tensor's name, if the library that split the model has renamed it."""

    @classmethod
    def one_box(cls, whole: Shape, part: Shape, corner: Shape, name: str | None = None) -> "Placement":
        return cls(whole, part, (Box(part, corner, (0,) * len(part)),), name)


class Tile(LazyTensor):
    """A box of a larger tensor, with its corner at `corner`."""

    __slots__ = ("_source", "corner")

    def __init__(self, corner: Shape, source: LazyTensor) -> None:
        super().__init__(source.shape, source.dtype, (source,))
        self.corner, self._source = corner, source

    def fill(self, start: int, out: Array) -> None:
        self._source.fill(start, out)


T = TypeVar("T", bound=Tile)


class Tiled(LazyTensor, Generic[T]):
    """A tensor that tiles cover exactly. FSDP cuts it into rows; tensor parallelism also cuts across the rows."""

    __slots__ = ("_by_rows", "_first_rows", "chunks")

    def __init__(self, shape: Shape, dtype: DType, chunks: Iterable[T]) -> None:
        self.chunks = sorted((chunk for chunk in chunks if chunk.numel), key=lambda chunk: chunk.corner)
        super().__init__(shape, dtype, self.chunks)
        self._first_rows = [chunk.corner[0] if shape else 0 for chunk in self.chunks]
        self._by_rows = all(chunk.shape[1:] == shape[1:] for chunk in self.chunks)
        covered = sum(chunk.numel for chunk in self.chunks)
        if not all(map(self._contains, self.chunks)) or covered != self.numel or self._overlaps():
            raise ValueError(f"the chunks of a tensor of shape {list(shape)} do not cover it")

    def _contains(self, tile: Tile) -> bool:
        return all(at + size <= whole for at, size, whole in zip(tile.corner, tile.shape, self.shape, strict=True))

    def _overlaps(self) -> bool:
        if self._by_rows:
            return any(not self.shape or a.corner[0] + a.shape[0] > b.corner[0] for a, b in pairwise(self.chunks))
        low = np.array([chunk.corner for chunk in self.chunks])
        high = low + np.array([chunk.shape for chunk in self.chunks])
        return any(((low[i] < high[:i]) & (low[:i] < high[i])).all(axis=1).any() for i in range(len(low)))

    def fill(self, start: int, out: Array) -> None:
        row_size = math.prod(self.shape[1:])
        stop = start + out.size
        if self._by_rows:  # The tiles lie end to end in the flat order.
            index = bisect_right(self._first_rows, start // row_size) - 1
            position = start
            while position < stop:
                chunk = self.chunks[index]
                within = position - self._first_rows[index] * row_size
                count = min(chunk.numel - within, stop - position)
                chunk.fill(within, out[position - start :][:count])
                index += 1
                position += count
        elif row_size > BLOCK // 4:  # A row, such as one expert's matrix, is too large to read for a part of it.
            for row in range(start // row_size, -(-stop // row_size)):
                first = max(start, row * row_size)
                self._row(row).fill(first - row * row_size, out[first - start : (row + 1) * row_size - start])
        else:  # A partial row, whole rows, and a partial row. Reading no byte twice keeps the running CRC valid.
            low = min(start + -start % row_size, stop)
            high = max(stop - stop % row_size, low)
            if start < low:
                self._row(start // row_size).fill(start % row_size, out[: low - start])
            if low < high:
                self._fill_rows(low // row_size, out[low - start : high - start])
            if high < stop:
                self._row(high // row_size).fill(0, out[high - start :])

    def _row(self, row: int) -> "Tiled[Tile]":
        tiles = []
        for chunk in self.chunks:
            if 0 <= row - chunk.corner[0] < chunk.shape[0]:
                offset = (row - chunk.corner[0]) * math.prod(chunk.shape[1:])
                tiles.append(Tile(chunk.corner[1:], StridedView(chunk, offset, chunk.shape[1:])))
        return Tiled(self.shape[1:], self.dtype, tiles)

    def _fill_rows(self, first: int, out: Array) -> None:
        rows = out.reshape(-1, *self.shape[1:])
        for chunk in self.chunks:
            top, width = chunk.corner[0], math.prod(chunk.shape[1:])
            low, high = max(first, top), min(first + len(rows), top + chunk.shape[0])
            if low < high:
                box = (slice(c, c + n) for c, n in zip(chunk.corner[1:], chunk.shape[1:], strict=True))
                part = chunk.read((low - top) * width, (high - top) * width)
                place = slice(low - first, high - first), *box
                rows[place] = part.reshape(high - low, *chunk.shape[1:])


def strides_of(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def index_of(corner: Shape, shape: Shape) -> int:
    """The flat index of an element in a contiguous tensor."""
    return sum(at * stride for at, stride in zip(corner, strides_of(shape), strict=True))


def _cut(tensor: LazyTensor, of: Shape, corner: Shape, shape: Shape) -> LazyTensor:
    return StridedView(tensor, index_of(corner, of), shape, strides_of(of))


def joined(parts: Iterable[tuple[LazyTensor, Placement]]) -> Tiled[Tile]:
    """The whole tensor from the ranks' parts. Raises ValueError unless their boxes cover it.

    A box that several ranks hold is taken from the first.
    """
    parts = list(parts)
    tiles: dict[tuple[Shape, Shape], Tile] = {}
    for tensor, placement in parts:
        for shape, in_whole, in_part in placement.boxes:
            if 0 not in shape and (shape, in_whole) not in tiles:
                tiles[shape, in_whole] = Tile(in_whole, _cut(tensor, placement.part, in_part, shape))
    tensor, placement = parts[0]
    return Tiled(placement.whole, tensor.dtype, tiles.values())


def part_of(whole: LazyTensor, placement: Placement | None) -> LazyTensor:
    """A rank's part of a whole tensor."""
    if placement is None:
        return whole
    boxes = (box for box in placement.boxes if 0 not in box.shape)
    chunks = [Tile(box.in_part, _cut(whole, placement.whole, box.in_whole, box.shape)) for box in boxes]
    return Tiled(placement.part, whole.dtype, chunks)


def blocks_in(shape: Shape, start: int, stop: int) -> Iterator[tuple[Shape, Shape]]:
    """The corners and shapes of the few boxes that make up a flat range, in its order."""
    if start >= stop:
        return
    if not shape:
        yield (), ()
        return
    row_size = math.prod(shape[1:])
    row, within = divmod(start, row_size)
    if within or stop - start < row_size:
        end = min(stop, (row + 1) * row_size)
        for corner, size in blocks_in(shape[1:], within, end - row * row_size):
            yield (row, *corner), (1, *size)
    else:
        end = stop - stop % row_size
        yield (row, *[0] * len(shape[1:])), (end // row_size - row, *shape[1:])
    yield from blocks_in(shape, end, stop)
