"""The arithmetic of a merge, as float32 tensors that are computed a block at a time."""

import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from accel_ckpt.dtypes import BY_NAME, Array, cast_into
from accel_ckpt.location import BLOCK
from accel_ckpt.view import LazyTensor, StridedView, cast

FLOAT32 = BY_NAME["float32"]
_PANEL = BLOCK
"""How many elements of the left factor are read at once. For an embedding, that factor has a row for each token."""
_CACHE_BYTES = 32 * BLOCK


class Cache:
    """An LRU cache of factors, which each block of a weight needs again."""

    def __init__(self) -> None:
        self._arrays, self._lock = OrderedDict[Hashable, Array](), threading.Lock()

    def get(self, key: Hashable, read: Callable[[], Array]) -> Array:
        with self._lock:
            if key not in self._arrays:
                held = sum(array.nbytes for array in self._arrays.values())
                while held > _CACHE_BYTES and len(self._arrays) > 2:
                    held -= self._arrays.popitem(last=False)[1].nbytes
                self._arrays[key] = read()
            self._arrays.move_to_end(key)
            return self._arrays[key]


@dataclass(frozen=True)
class Factor:
    """A matrix among a tensor's flat elements."""

    tensor: LazyTensor
    shape: tuple[int, int]
    strides: tuple[int, int]
    offset: int = 0

    @classmethod
    def of(cls, tensor: LazyTensor) -> "Factor":
        """A convolution's further axes count as columns."""
        columns = math.prod(tensor.shape[1:])
        return cls(tensor, (tensor.shape[0], columns), (columns, 1))

    def transposed(self) -> "Factor":
        return Factor(self.tensor, self.shape[::-1], self.strides[::-1], self.offset)

    def rows(self, first: int, stop: int) -> Array:
        shape, offset = (min(stop, self.shape[0]) - first, self.shape[1]), self.offset + first * self.strides[0]
        if self.strides[0] < self.strides[1]:
            across = Factor(self.tensor, shape, self.strides, offset).transposed()
            return np.ascontiguousarray(across.rows(0, shape[1]).T)
        out, step = np.empty(shape, FLOAT32), max(BLOCK // 4 // max(self.strides[0], 1), 1)
        view = cast(StridedView(self.tensor, offset, shape, self.strides), FLOAT32)
        for row in range(0, shape[0], step):  # A read also takes what lies between its rows.
            view.fill(row * shape[1], out[row : row + step].reshape(-1))
        return out


class Updated(LazyTensor):
    """`weight + scale * left @ right`."""

    def __init__(self, weight: LazyTensor, left: Factor, right: Factor, scale: float, cache: Cache) -> None:
        super().__init__(weight.shape, FLOAT32, (weight, left.tensor, right.tensor))
        self._weight, self._left, self._right, self._scale, self._cache = weight, left, right, scale, cache

    def fill(self, start: int, out: Array) -> None:
        rank, width = self._right.shape
        right = self._cache.get(self._right, lambda: self._right.rows(0, rank))
        height = max(_PANEL // rank, 1)
        cast(self._weight, FLOAT32).fill(start, out)
        done = 0
        while done < out.size:
            row, column = divmod(start + done, width)
            rows_left = -(-(column + out.size - done) // width)
            left = self._panel(row - row % height, height)[row % height :][:rows_left]
            with np.errstate(over="ignore", invalid="ignore"):
                update = (left @ right).reshape(-1)[column:][: out.size - done]
                update *= self._scale
                out[done : done + update.size] += update
            done += update.size

    def _panel(self, top: int, height: int) -> Array:
        return self._cache.get((self._left, top), lambda: self._left.rows(top, top + height))


class Rescaled(LazyTensor):
    """DoRA: the weights of each output, a row or else a column, are scaled to the norm that was trained for it."""

    def __init__(self, direction: LazyTensor, magnitude: LazyTensor, by_columns: bool) -> None:
        super().__init__(direction.shape, FLOAT32, (direction, magnitude))
        self._direction, self._magnitude, self._by_columns = direction, magnitude, by_columns
        self._width, self._lock = math.prod(self.shape[1:]), threading.Lock()
        self._factors: Array | None = None

    def fill(self, start: int, out: Array) -> None:
        row, column = divmod(start, self._width)
        rows = self._rows(row, -(-(start + out.size) // self._width))
        with np.errstate(all="ignore"):
            if self._by_columns:
                rows *= self._column_factors()
            else:
                lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64)).astype(FLOAT32)
                rows *= (cast(self._magnitude, FLOAT32).read(row, row + len(rows)) / lengths)[:, None]
        out[:] = rows.reshape(-1)[column:][: out.size]

    def _rows(self, first: int, stop: int) -> Array:
        return self._direction.read(first * self._width, min(stop * self._width, self.numel)).reshape(-1, self._width)

    def _column_factors(self) -> Array:
        """The first call reads the whole weight."""
        with self._lock:
            if self._factors is None:
                squares, step = np.zeros(self._width), max(BLOCK // 4 // self._width, 1)
                for row in range(0, self.shape[0], step):
                    rows = self._rows(row, row + step)
                    squares += np.einsum("ij,ij->j", rows, rows, dtype=np.float64)
                self._factors = cast(self._magnitude, FLOAT32).read() / np.sqrt(squares).astype(FLOAT32)
            return self._factors


class Shifted(LazyTensor):
    """`bias + scale * shift`."""

    def __init__(self, bias: LazyTensor, shift: LazyTensor, scale: float) -> None:
        super().__init__(bias.shape, FLOAT32, (bias, shift))
        self._bias, self._shift, self._scale = cast(bias, FLOAT32), cast(shift, FLOAT32), scale

    def fill(self, start: int, out: Array) -> None:
        stop = start + out.size
        out[:] = self._bias.read(start, stop) + self._shift.read(start, stop) * self._scale


class WithRows(LazyTensor):
    """A matrix in which some rows are replaced."""

    def __init__(self, weight: LazyTensor, indices: Sequence[int], rows: LazyTensor) -> None:
        super().__init__(weight.shape, FLOAT32, (weight, rows))
        self._weight, self._indices, self._rows = cast(weight, FLOAT32), np.array(indices), rows

    def fill(self, start: int, out: Array) -> None:
        self._weight.fill(start, out)
        width, stop = self.shape[1], start + out.size
        for position in np.flatnonzero((self._indices >= start // width) & (self._indices * width < stop)).tolist():
            top = int(self._indices[position]) * width
            first, last = max(top, start), min(top + width, stop)
            row = self._rows.read(position * width + first - top, position * width + last - top)
            cast_into(row, out[first - start : last - start])


def expert_factors(a: LazyTensor, b: LazyTensor, count: int) -> list[tuple[Factor, Factor]]:
    """Each expert's B and A. PEFT stacks the rows of A by expert, and interleaves the columns of B."""
    (stacked, inputs), outputs = a.shape, b.shape[0]
    rank = stacked // count
    return [
        (
            Factor(b, (outputs, rank), (stacked, count), expert),
            Factor(a, (rank, inputs), (inputs, 1), expert * rank * inputs),
        )
        for expert in range(count)
    ]
