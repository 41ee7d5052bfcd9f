"""Measuring how much two tensors of one shape differ, a block at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from accel_ckpt.dtypes import Array, cast_into, is_castable
from accel_ckpt.view import LazyTensor, cast

_EXACT_IN_FLOAT32 = (1e-25, 1e30)
"""Outside this range, a sum of squares may have underflowed or overflowed, as that of Adam's second moments does."""


@dataclass(frozen=True)
class Change:
    """How far the values of a tensor, or of all of a layer's tensors, have moved from the first side to the second.

    Attributes:
        relative: `distance` divided by `norm`, or 1 if the first side is all zeros.
        distance: The L2 norm of the difference.
        norm: The L2 norm of the first side.
        largest: The largest absolute difference of one value.
        values: The number of values.
        differing: The number of those that differ.
        not_finite: The number of differing values that are NaN or Inf on a side. The norms and `largest` omit them.
    """

    relative: float
    distance: float
    norm: float
    largest: float
    values: int
    differing: int
    not_finite: int


def change_between(first: LazyTensor, second: LazyTensor) -> Change:
    """Compares them in the lower of their two precisions."""
    lower = min(first.dtype, second.dtype, key=lambda dtype: (dtype.itemsize, dtype.name))
    a, b = cast(first, lower), cast(second, lower)
    with np.errstate(all="ignore"):
        return summed([_of_blocks(a.read(*span), b.read(*span)) for span in first.ranges()])


def summed(parts: Sequence[Change]) -> Change:
    """The change over all the values of these parts."""
    distance, norm = math.hypot(*(part.distance for part in parts)), math.hypot(*(part.norm for part in parts))
    return Change(
        relative=_relative(distance, norm),
        distance=distance,
        norm=norm,
        largest=max((part.largest for part in parts), default=0.0),
        values=sum(part.values for part in parts),
        differing=sum(part.differing for part in parts),
        not_finite=sum(part.not_finite for part in parts),
    )


def _relative(distance: float, norm: float) -> float:
    """A tensor that was all zeros, as a bias may be, counts as changed by 100%."""
    return distance / norm if norm else float(distance > 0)


def _of_blocks(a: Array, b: Array) -> Change:
    wide = _widened(a)
    norm = math.sqrt(_sum_of_squares(wide))
    if np.array_equal(a.view(np.uint8), b.view(np.uint8)):
        return Change(relative=0.0, distance=0.0, norm=norm, largest=0.0, values=a.size, differing=0, not_finite=0)
    other, not_finite = _widened(b), 0
    gaps = np.abs(other - wide)
    differs = a != b if a.dtype.kind in "iu" else wide != other  # float64 cannot tell all integers apart.
    if not math.isfinite(gaps.max()):
        differs &= (wide == wide) | (other == other)  # NaN equals NaN here.
        is_finite = np.isfinite(gaps)
        not_finite, gaps = int(np.count_nonzero(differs & ~is_finite)), gaps[is_finite]
    distance, largest = math.sqrt(_sum_of_squares(gaps)), float(gaps.max(initial=0))
    return Change(
        _relative(distance, norm), distance, norm, largest, a.size, int(np.count_nonzero(differs)), not_finite
    )


def _widened(block: Array) -> Array:
    if block.dtype == np.float32:
        return block
    if is_castable(block.dtype) and block.dtype.itemsize < 4:
        wide = np.empty(block.size, np.float32)
        cast_into(block, wide)
        return wide
    return block.astype(np.complex128 if block.dtype.kind == "c" else np.float64)


def _sum_of_squares(block: Array) -> float:
    total = float(np.vdot(block, block).real)
    if _EXACT_IN_FLOAT32[0] < total < _EXACT_IN_FLOAT32[1]:
        return total
    finite = np.abs(block[np.isfinite(block)]).astype(np.float64)
    return float(finite @ finite)
