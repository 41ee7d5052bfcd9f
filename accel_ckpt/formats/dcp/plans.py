"""Predicts the order in which DCP's writers put a model's chunks into files, for a folder without metadata."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple

from accel_ckpt.view import Shape

WEIGHT, MOMENTS, STEP = "weight", ("exp_avg", "exp_avg_sq"), "step"


class Skeleton(NamedTuple):
    """A model's names and shapes, without values."""

    shapes: Mapping[str, Shape]
    """In the order of the state dict."""
    buffers: frozenset[str] = frozenset()
    aliases: frozenset[str] = frozenset()


class WriteItem(NamedTuple):
    """One tensor of the state dict. `role` is `WEIGHT`, or the name of an optimizer's slot."""

    name: str
    role: str
    whole: Shape
    itemsize: int
    is_replicated: bool = False

    @property
    def size(self) -> int:
        """In bytes. DCP balances its ranks by the size of the whole tensor, and not of the chunk."""
        return math.prod(self.whole) * self.itemsize

    def rows_of(self, rank: int, world: int) -> tuple[int, Shape]:
        """The first row and the shape of a rank's chunk, as `torch.chunk` cuts it."""
        if self.is_replicated:
            return 0, self.whole
        rows = -(-self.whole[0] // world)
        first = min(rank * rows, self.whole[0])
        return first, (min(rows, self.whole[0] - first), *self.whole[1:])


WritePlan = dict[tuple[int, int], list[WriteItem]]
"""The items of each file in their order, by rank and file number."""


def plans(
    skeleton: Skeleton, files_of_rank: Sequence[int], itemsizes: Sequence[int]
) -> Iterator[tuple[str, WritePlan]]:
    """Every way known to us in which this model could have been written, each with its description."""
    for content, entries in _state_dicts(skeleton, itemsizes):
        for lowest, by_size in product((False, True), repeat=2):
            owners = _owners(entries, len(files_of_rank), lowest)
            plan: WritePlan = {}
            for rank, count in enumerate(files_of_rank):
                own = [entry for entry, owner in zip(entries, owners, strict=True) if owner in (rank, None)]
                for number, bucket in enumerate(_buckets(own, count)):
                    plan[rank, number] = sorted(bucket, key=lambda entry: entry.size) if by_size else bucket
            yield f"{content}, in {'CUDA' if by_size else 'CPU'} order", plan


def _state_dicts(skeleton: Skeleton, itemsizes: Sequence[int]) -> Iterator[tuple[str, list[WriteItem]]]:
    shapes = skeleton.shapes
    trained = [name for name in shapes if name not in skeleton.buffers | skeleton.aliases]
    # The optimizer lists its state by group: one for all, or matrices apart from vectors, or embeddings last too.
    orders = [
        trained,
        sorted(trained, key=lambda name: len(shapes[name]) < 2),
        sorted(trained, key=lambda name: len(shapes[name]) > 1),
        sorted(trained, key=lambda name: len(shapes[name]) < 2 or "embed" in name or "wte" in name),
    ]
    for dropped, weight_size in product({frozenset[str](), skeleton.aliases}, itemsizes):
        names = [name for name in shapes if name not in dropped]
        model = [WriteItem(n, WEIGHT, shapes[n], weight_size, n in skeleton.buffers or not shapes[n]) for n in names]
        yield "the model alone", model
        for order, moment_size in product(dict.fromkeys(map(tuple, orders)), itemsizes):
            adam = [entry for name in order for entry in _adam(name, shapes[name], moment_size)]
            yield "the model, then Adam's state", model + adam
            yield "Adam's state, then the model", adam + model


def _adam(name: str, shape: Shape, itemsize: int) -> list[WriteItem]:
    return [
        WriteItem(name, STEP, (), 4, True),
        *(WriteItem(name, role, shape, itemsize, not shape) for role in MOMENTS),
    ]


def _owners(entries: list[WriteItem], world: int, lowest: bool) -> list[int | None]:
    """The rank that writes each replicated item, and None for a sharded one.

    That is rank 0 with `lowest`, and else the rank with the least to write so far, counted along rank 0's plan.
    """
    loads = [0] * world
    owners: list[int | None] = []
    for entry in entries:
        owner = 0 if lowest or not entry.is_replicated else loads.index(min(loads))
        loads[owner] += entry.size
        owners.append(owner if entry.is_replicated else None)
    return owners


def _buckets(entries: list[WriteItem], count: int) -> list[list[WriteItem]]:
    """Splits a rank's items among its threads' files: the largest first, each to the file that has least so far."""
    if count == 1:
        return [entries]
    buckets: list[list[WriteItem]] = [[] for _ in range(count)]
    sizes = [0] * count
    for entry in sorted(entries, key=lambda entry: entry.size, reverse=True):
        lightest = sizes.index(min(sizes))
        buckets[lightest].append(entry)
        sizes[lightest] += entry.size
    return buckets
