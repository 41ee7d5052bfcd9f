"""How far two tensors of one shape lie apart, measured a block at a time."""

import math
from dataclasses import dataclass

import numpy as np

from accel_ckpt.dtypes import Array, cast_into, is_castable
from accel_ckpt.view import LazyTensor, cast

_EXACT_IN_FLOAT32 = (1e-25, 1e30)
"""Outside this range, a sum of squares may have underflowed or overflowed, as that of Adam's second moments does."""


@dataclass
class Gap:
    """The sums leave out NaN and Inf, so that they still say how far the other values have moved."""

    values: int = 0
    differing: int = 0
    not_finite: int = 0
    """Of the differing values, those that are NaN or Inf on a side."""
    largest: float = 0.0
    squares: float = 0.0
    """Of the first tensor."""
    squared_gaps: float = 0.0

    def add(self, other: "Gap") -> None:
        self.values += other.values
        self.differing += other.differing
        self.not_finite += other.not_finite
        self.largest = max(self.largest, other.largest)
        self.squares += other.squares
        self.squared_gaps += other.squared_gaps

    @property
    def relative(self) -> float:
        """What began as zeros, as a bias may, has changed wholly."""
        return math.sqrt(self.squared_gaps / self.squares) if self.squares else float(self.squared_gaps > 0)


def gap_between(first: LazyTensor, second: LazyTensor) -> Gap:
    """In the lower of their precisions."""
    lower, total = min(first.dtype, second.dtype, key=lambda dtype: (dtype.itemsize, dtype.name)), Gap()
    with np.errstate(all="ignore"):
        for span in first.ranges():
            total.add(_gap_of_blocks(cast(first, lower).read(*span), cast(second, lower).read(*span)))
    return total


def _gap_of_blocks(a: Array, b: Array) -> Gap:
    wide = _widened(a)
    gap = Gap(values=a.size, squares=_sum_of_squares(wide))
    if np.array_equal(a.view(np.uint8), b.view(np.uint8)):
        return gap
    other = _widened(b)
    gaps = np.abs(other - wide)
    differs = a != b if a.dtype.kind in "iu" else wide != other  # float64 cannot tell all integers apart.
    if not math.isfinite(gaps.max()):
        differs &= (wide == wide) | (other == other)  # NaN equals NaN here.
        is_finite = np.isfinite(gaps)
        gap.not_finite, gaps = int(np.count_nonzero(differs & ~is_finite)), gaps[is_finite]
    gap.differing = int(np.count_nonzero(differs))
    gap.largest, gap.squared_gaps = float(gaps.max(initial=0)), _sum_of_squares(gaps)
    return gap


def _widened(block: Array) -> Array:
    if block.dtype == np.float32:
        return block
    if is_castable(block.dtype) and block.dtype.itemsize < 4:
        cast_into(block, wide := np.empty(block.size, np.float32))
        return wide
    return block.astype(np.complex128 if block.dtype.kind == "c" else np.float64)


def _sum_of_squares(block: Array) -> float:
    total = float(np.vdot(block, block).real)
    if _EXACT_IN_FLOAT32[0] < total < _EXACT_IN_FLOAT32[1]:
        return total
    finite = np.abs(block[np.isfinite(block)]).astype(np.float64)
    return float(finite @ finite)
