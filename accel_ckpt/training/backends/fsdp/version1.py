"""FSDP1, whose ranks each hold a range of a flattened parameter."""

from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import torch
from torch.distributed import fsdp
from torch.utils._pytree import tree_map

from accel_ckpt.training.backends.base import LocalShard, parameters_in
from accel_ckpt.training.backends.fsdp import internals
from accel_ckpt.training.backends.fsdp.backend import FsdpBackend, has_shape_of
from accel_ckpt.training.backends.fsdp.files import SavedState, read_span, read_whole
from accel_ckpt.training.backends.wrappers import uncompiled
from accel_ckpt.training.runtime import Runtime
from accel_ckpt.training.state.digests import Span


class Fsdp1Backend(FsdpBackend):
    """`module` is the model as it was before wrapping, with stand-ins for the parameters that FSDP has flattened."""

    _may_leave_out_frozen = False

    @classmethod
    def claims(cls, held: Any, is_prepared: bool, runtime: Runtime) -> bool:
        return isinstance(uncompiled(held), fsdp.FullyShardedDataParallel)

    @cached_property
    def _unflattened(self) -> tuple[torch.nn.Module, list[internals.Member]]:
        return internals.without_flattening(self.model.held)

    @cached_property
    def module(self) -> torch.nn.Module:  # type: ignore[override]
        return self._unflattened[0]

    @cached_property
    def _by_stand_in(self) -> dict[int, internals.Member]:
        return {id(member.stand_in): member for member in self._unflattened[1]}

    @cached_property
    def _by_stepped(self) -> dict[int, list[internals.Member]]:
        found: dict[int, list[internals.Member]] = {}
        for member in self._unflattened[1]:
            found.setdefault(id(member.stepped), []).append(member)
        return found

    def _members(self, stepped: torch.Tensor) -> list[torch.Tensor]:
        return [member.stand_in for member in self._by_stepped.get(id(stepped), ())] or [stepped]

    def span_of(self, tensor: Any) -> Span | None:
        member = self._by_stand_in.get(id(tensor))
        return member.in_shard() if member else super().span_of(tensor)

    def local_shards(self) -> list[LocalShard]:
        names = self.model.names_by_id
        shards = []
        for stepped in parameters_in(self.torch_optimizers):
            if members := self._by_stepped.get(id(stepped)):
                spans = {names[id(member.stand_in)]: member.in_stepped() for member in members}
                shards.append(LocalShard(stepped, spans))
        return shards + super().local_shards()  # Those are the parameters that FSDP was told to ignore.

    def shards_saved_in_place(self) -> list[LocalShard]:
        return []

    def rewriting_weights(self) -> AbstractContextManager[None]:
        internals.drop_gathered(self.model.held)
        return super().rewriting_weights()

    def _in_shards(self) -> AbstractContextManager[object]:
        configs = (
            fsdp.ShardedStateDictConfig(offload_to_cpu=True),
            fsdp.ShardedOptimStateDictConfig(offload_to_cpu=True),
        )
        kind = fsdp.StateDictType.SHARDED_STATE_DICT
        return fsdp.FullyShardedDataParallel.state_dict_type(self.model.held, kind, *configs)

    def _as_it_saves(self) -> AbstractContextManager[object]:
        if self.is_sharded:
            return self._in_shards()
        on_first = dict.fromkeys(["offload_to_cpu", "rank0_only"], self.model.runtime.topology.world > 1)
        configs = fsdp.FullStateDictConfig(**on_first), fsdp.FullOptimStateDictConfig(**on_first)
        kind = fsdp.StateDictType.FULL_STATE_DICT
        return fsdp.FullyShardedDataParallel.state_dict_type(self.model.held, kind, *configs)

    def _model_state(self, without_frozen: bool) -> dict[str, Any]:
        with self._as_it_saves():
            return {name: internals.as_dtensor(value) for name, value in self.model.held.state_dict().items()}

    def _optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        with self._as_it_saves():
            state = fsdp.FullyShardedDataParallel.optim_state_dict(self.model.held, optimizer)
        return tree_map(internals.as_dtensor, state)  # type: ignore[no-any-return]

    def _read_slots(self, stepped: torch.Tensor, states: list[dict[str, Any]], saved: SavedState) -> dict[str, Any]:
        if id(stepped) not in self._by_stepped:
            return read_whole(states[0])  # type: ignore[no-any-return]
        slots: dict[str, Any] = {}
        for member, state in zip(self._by_stepped[id(stepped)], states, strict=True):
            if member.original is not None and not member.count:  # It gets no gradient here, so its count would lag.
                continue
            for slot, value in state.items():
                if not has_shape_of(member.stand_in, slot, value):
                    slots[slot] = read_whole(value)
                    continue
                if slot not in slots:
                    slots[slot] = torch.zeros_like(stepped.detach())
                read_span(value, member.in_stepped()._replace(holder=slots[slot]))
        return slots
