"""Where DeepSpeed keeps Muon's momentum, which is not always beside the master."""

from itertools import accumulate
from typing import Any

import torch

from accel_ckpt.training.backends.base import SlotLayout
from accel_ckpt.training.state.digests import Span

_SLOT = "momentum_buffer"


class WholeMatrices(SlotLayout):
    """At stages 1 and 2, a rank has the whole momentum of each matrix that its partition touches."""

    def __init__(self, master: torch.Tensor, members: dict[str, Span]) -> None:
        numels = {name: span.numel for name, span in members.items() if span.count}
        self._offsets = dict(zip(numels, accumulate(numels.values(), initial=0), strict=False))
        self._master, self._numel = master, sum(numels.values())

    @classmethod
    def of(cls, engine: Any, master: torch.Tensor, members: dict[str, Span]) -> "WholeMatrices | None":
        optimizer = engine.optimizer
        if not hasattr(optimizer, "_muon_momentum_buffer") or optimizer.cpu_offload:
            return None
        group = next(group for group in optimizer.optimizer.param_groups if any(p is master for p in group["params"]))
        return cls(master, members) if group.get("use_muon") else None

    def new(self, slot: str) -> torch.Tensor:
        return self._master.new_zeros(self._numel)

    def spans(self, members: dict[str, Span], tensor: torch.Tensor, every_copy: bool) -> dict[str, Span]:
        held = {name: members[name]._replace(holder=tensor, offset=at) for name, at in self._offsets.items()}
        if every_copy:
            return {name: span._replace(start=0, count=span.numel) for name, span in held.items()}
        return {name: span._replace(offset=span.offset + span.start) for name, span in held.items()}


def adopt_momentum(engine: Any) -> None:
    """After a load. ZeRO-3 may step with a buffer of its own, which its load leaves as it was."""
    optimizer = engine.optimizer
    for index, buffer in getattr(optimizer, "muon_momentum_buffer_partitioned_groups_flat", {}).items():
        slots = optimizer.optimizer.state[optimizer.fp32_partitioned_groups_flat[index]]
        if (loaded := slots.get(_SLOT, buffer)) is not buffer:
            slots[_SLOT] = buffer.copy_(loaded)
