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
    """This rank's, among those `ranks`."""
    groups: int = 1
    """The dimension is first cut into so many, and the rank gets its part of each, as of a packed gate and up."""


def placement_of(whole: Shape, cuts: Sequence[Cut]) -> Placement:
    """`cuts` are in the order of the mesh's axes, without those that replicate."""
    by_dim = []
    for dim, size in enumerate(whole):
        runs = [range(size)]
        for cut in _in_order([cut for cut in cuts if cut.dim % len(whole) == dim]):
            held = range(sum(map(len, runs)))
            parts = (_chunk(_chunk(held, cut.groups, group), cut.ranks, cut.position) for group in range(cut.groups))
            runs = [run for part in parts for run in _select(runs, part)]
        by_dim.append(runs)
    sides = [[(len(run), run.start, at) for run, at in zip(runs, _starts(runs), strict=False)] for runs in by_dim]
    boxes = (Box(*(tuple(side[field] for side in box) for field in range(3))) for box in product(*sides))
    return Placement(whole, tuple(sum(map(len, runs)) for runs in by_dim), tuple(boxes))


def _in_order(cuts: list[Cut]) -> list[Cut]:
    """FSDP cuts what tensor parallelism has left, though its axis comes first, and notes that as a stride."""
    if len(cuts) > 1 and cuts[0].groups == math.prod(cut.ranks for cut in cuts[1:]):
        return [*_in_order(cuts[1:]), cuts[0]._replace(groups=1)]
    return cuts[:1] + _in_order(cuts[1:]) if cuts else []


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
