"""FSDP2, whose parameters are DTensors."""

from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

from accel_ckpt.training.backends.base import parameters_in
from accel_ckpt.training.backends.fsdp.backend import FsdpBackend, has_shape_of
from accel_ckpt.training.backends.fsdp.files import SavedState, read_whole
from accel_ckpt.training.backends.wrappers import unwrap
from accel_ckpt.training.cluster.ranks import own_rank
from accel_ckpt.training.runtime import Runtime
from accel_ckpt.view import clean_names


class Fsdp2Backend(FsdpBackend):
    _may_leave_out_frozen = True

    @classmethod
    def claims(cls, held: Any, is_prepared: bool, runtime: Runtime) -> bool:
        """Accelerate shards the wrapper of a compiled model, not the model."""
        return any(isinstance(module, fsdp.FSDPModule) for module in (held, unwrap(held)))

    @classmethod
    def parameters_of(cls, held: Any) -> list[torch.Tensor]:
        """After an evaluation, the root lists gathered ones. One rank may ask by itself, so this does not reshard."""
        parameters = super().parameters_of(held)
        for state in (module._get_fsdp_state() for module in held.modules() if isinstance(module, fsdp.FSDPModule)):
            groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
            parameters += [each.sharded_param for group in groups if group for each in group.fsdp_params]
        return parameters

    @cached_property
    def module(self) -> torch.nn.Module:  # type: ignore[override]
        """A forward pass without a backward pass leaves gathered parameters in the place of the optimizer's."""
        for module in self.model.held.modules():
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()
        return self.model.held  # type: ignore[no-any-return]

    def _members(self, stepped: torch.Tensor) -> list[torch.Tensor]:
        return [stepped]

    def _in_shards(self) -> AbstractContextManager[object]:
        return nullcontext()

    @property
    def _wants_peft_names(self) -> bool:
        return self.is_sharded and self._has_peft_names

    def _model_state(self, without_frozen: bool) -> dict[str, Any]:
        state = {_in_file(name): value for name, value in self.module.state_dict().items()}
        return self._gathered(self.model.without_frozen(state) if without_frozen and not self.is_sharded else state)

    def _optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        """torch's own function would take a step if the optimizer has no state yet."""
        names = {id(parameter): _in_file(name) for name, parameter in self.module.named_parameters()}
        by_key = [names[id(parameter)] for parameter in parameters_in([optimizer])]
        state = optimizer.state_dict()
        groups = [group | {"params": [by_key[key] for key in group["params"]]} for group in state["param_groups"]]
        by_name = {by_key[key]: slots for key, slots in state["state"].items()}
        return self._gathered({"state": by_name, "param_groups": groups})

    def _gathered(self, state: dict[str, Any]) -> dict[str, Any]:
        def gather(tensor: Any) -> torch.Tensor | None:
            whole = tensor.to(tensor.device_mesh.device_type).full_tensor()
            return whole.cpu() if own_rank() == 0 else None

        return state if self.is_sharded else tree_map_only(DTensor, gather, state)

    def _read_slots(self, stepped: torch.Tensor, states: list[dict[str, Any]], saved: SavedState) -> dict[str, Any]:
        slots = {}
        for slot, value in states[0].items():
            if has_shape_of(stepped, slot, value):
                slots[slot] = torch.empty_like(stepped.detach())
                saved.fill(slots[slot], value)
            else:
                slots[slot] = read_whole(value)
        return slots


def _in_file(name: str) -> str:
    """Without the parts that wrappers add. A leading `module.` is the user's own here."""
    return clean_names([name, ""])[name]
