"""Which boxes of a DTensor a rank holds. Live tensors and pickled ones both come here."""

import math
from collections.abc import Sequence
from itertools import accumulate, product
from typing import NamedTuple

from accel_ckpt.tiles import Box, Placement
from accel_ckpt.view import Shape


class Cut(NamedTuple):
    """What one axis of a mesh does to a tensor: a `Shard`, or with `groups` a `_StridedShard`."""

    dim: int
    ranks: int
    position: int
    """This rank's position among those `ranks`."""
    groups: int = 1
    """The dimension is first cut into this many groups, and the rank gets a part of each, as in gate_up_proj."""


def placement_of(whole: Shape, cuts: Sequence[Cut]) -> Placement:
    """`cuts` are in the order of the mesh's axes, without those that replicate."""
    by_dim = [
        _indices_held(size, [cut for cut in cuts if cut.dim % len(whole) == dim]) for dim, size in enumerate(whole)
    ]
    # A box is one run of indices in each dimension. In the rank's own tensor, a dimension's runs lie end to end.
    sides = [list(zip(runs, _starts(runs), strict=False)) for runs in by_dim]
    boxes = []
    for box in product(*sides):
        shape = tuple(len(run) for run, _ in box)
        in_whole = tuple(run.start for run, _ in box)
        in_part = tuple(at for _, at in box)
        boxes.append(Box(shape, in_whole, in_part))
    return Placement(whole, tuple(sum(map(len, runs)) for runs in by_dim), tuple(boxes))


def _indices_held(size: int, cuts: list[Cut]) -> list[range]:
    """The runs of indices that the rank holds of one dimension."""
    runs = [range(size)]
    for cut in _in_order(cuts):
        held = range(sum(map(len, runs)))
        parts = (_chunk(_chunk(held, cut.groups, group), cut.ranks, cut.position) for group in range(cut.groups))
        runs = [run for part in parts for run in _select(runs, part)]
    return runs


def _in_order(cuts: list[Cut]) -> list[Cut]:
    """The order in which the cuts were made.

    FSDP's axis comes first in the mesh, but it cuts what tensor parallelism has left. torch notes that as a stride.
    """
    if len(cuts) < 2:
        return cuts
    first, *rest = cuts
    if first.groups == math.prod(cut.ranks for cut in rest):
        return [*_in_order(rest), first._replace(groups=1)]
    return [first, *_in_order(rest)]


def _chunk(indices: range, count: int, index: int) -> range:
    """As `torch.chunk` cuts: the last ones may be short or empty."""
    each = -(-len(indices) // count)
    return indices[each * index : each * (index + 1)]


def _select(runs: list[range], wanted: range) -> list[range]:
    """The part of the runs that lies at these positions when they are laid end to end."""
    pairs = zip(runs, _starts(runs), strict=False)
    return [part for run, at in pairs if (part := run[max(wanted.start - at, 0) : max(wanted.stop - at, 0)])]


def _starts(runs: list[range]) -> list[int]:
    return list(accumulate(map(len, runs), initial=0))
