"""A few values of a tensor, from the same places however it is sharded. Unlike a digest, they show how far it moved."""

import math

import numpy as np
import torch

from accel_ckpt.tiles import Placement, index_of
from accel_ckpt.training.state.digests import Span, is_plain

_COUNT = 16
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
"""Its multiples spread evenly, and do not keep to one column as equal steps would."""
_HALVES = (torch.bfloat16, torch.float16)
_SAMPLED = (*_HALVES, torch.float32, torch.float64, torch.uint8, torch.int8)
_ROUNDING = 0.01
"""The relative distance up to which rounding explains a change. One rounding to bfloat16 makes about 0.002."""
Taken = dict[int, float]
"""Those that lie in one span, by their number."""


def take(span: Span) -> Taken:
    if span.holder.dtype not in _SAMPLED or not span.count or not is_plain(span.holder):
        return {}
    if span.holder.untyped_storage().nbytes() < span.holder.nbytes:  # Offloading has taken its memory away.
        return {}
    offsets = {}
    for number in range(_COUNT):
        share = (number + 1) * _GOLDEN_RATIO % 1
        index = _in_part(span.placement, int(share * span.whole_numel))
        if index is not None and span.start <= index < span.start + span.count:
            offsets[number] = index - span.start
    if not offsets:
        return {}
    values = span.elements().reshape(-1)[list(offsets.values())].nan_to_num().tolist()
    return dict(zip(offsets, values, strict=True))


def _in_part(placement: Placement | None, index: int) -> int | None:
    if placement is None:
        return index
    point = np.array(np.unravel_index(index, placement.whole))
    for box in placement.boxes:
        in_box = point - box.in_whole
        if (in_box >= 0).all() and (in_box < box.shape).all():
            return index_of(tuple((in_box + box.in_part).tolist()), placement.part)
    return None


def merge(taken: dict[str, Taken], others: dict[str, Taken]) -> dict[str, Taken]:
    """Adds another rank's, by the tensors' names."""
    for name, values in others.items():
        taken.setdefault(name, {}).update(values)
    return taken


def in_order(taken: dict[str, Taken]) -> dict[str, list[float]]:
    """A tensor that lacks some is left out."""
    return {name: [values[n] for n in range(_COUNT)] for name, values in taken.items() if len(values) == _COUNT}


def are_close(saved: list[float], live: list[float]) -> bool:
    return math.dist(saved, live) <= _ROUNDING * math.hypot(*saved)


def precision_of(values: list[float]) -> set[torch.dtype]:
    """The 16-bit types that hold them exactly. A job may load a model in one, and then keep it in float32."""
    exact = torch.tensor(values, dtype=torch.float64)
    return {half for half in _HALVES if torch.equal(exact.to(half).double(), exact)}
