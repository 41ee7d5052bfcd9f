"""What an optimizer keeps outside its `state`, and torch's `load_state_dict` therefore does not give back.

GrokAdamW keeps its moments in its groups, by parameter. They are saved, but under copies that nothing trains.
FSDP's files leave them out, so there each rank saves its own.
AdaLomo keeps them in attributes, by name. Those are not saved at all.
"""

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from accel_ckpt.training.backends.base import local_tensor, parameters_in
from accel_ckpt.training.found.walk import Known, is_a
from accel_ckpt.training.state.groups import moments_in, tensors_in
from accel_ckpt.training.state.values import of_value

References = dict[tuple[int, str], tuple[list[int | None], int]]
"""By group and entry: which parameter each of its tensors is, and a digest of those that are none."""
_PARAMETER, _TENSOR, _SHARD = "accel_ckpt: parameter ", "accel_ckpt: tensor ", "accel_ckpt: shard "


class OutsideState:
    """Load it after the optimizer's own state dict. ZeRO-3 puts its `masters` into the groups only during a step."""

    def __init__(self, optimizer: Any, masters: Sequence[torch.Tensor] = (), is_of_fsdp: bool = False) -> None:
        self._optimizer, self._parameters = optimizer, masters or parameters_in([optimizer])
        self._is_of_fsdp = is_of_fsdp

    def state_dict(self) -> dict[str, Any]:
        """Empty for most optimizers."""
        state: dict[str, Any] = {"attributes": self._attributes()}
        if self._is_of_fsdp:
            state["moments"] = self._own_moments()
        else:
            state["references"] = self._references()
        return {name: part for name, part in state.items() if part}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, saved in state.get("attributes", {}).items():
            if isinstance(saved, dict):
                self._fill(vars(self._optimizer).setdefault(name, {}), saved)
            else:
                setattr(self._optimizer, name, saved)
        for (index, name), (places, digest) in state.get("references", {}).items():
            self._relink(self._optimizer.param_groups[index], name, places, digest)
        for (index, name), saved in state.get("moments", {}).items():
            self._optimizer.param_groups[index][name] = self._with_live_tensors(**saved)

    def _own_moments(self) -> dict[tuple[int, str], dict[str, Any]]:
        found = {}
        for index, group in enumerate(self._optimizer.param_groups):
            for name in moments_in(self._optimizer, group):
                found[index, name] = self._without_live_tensors(group[name])
        return found

    def _without_live_tensors(self, value: Any) -> dict[str, Any]:
        """In `value`, a label stands for each tensor. `tensors` has this rank's part of those that are no parameter."""
        places = {id(parameter): place for place, parameter in enumerate(self._parameters)}
        tensors: list[tuple[torch.Tensor, torch.Size, bool]] = []

        def label(tensor: torch.Tensor) -> str:
            if id(tensor) in places:
                return f"{_PARAMETER}{places[id(tensor)]}"
            tensors.append((local_tensor(tensor).detach(), tensor.shape, local_tensor(tensor).is_cpu))
            return f"{_SHARD if isinstance(tensor, DTensor) else _TENSOR}{len(tensors) - 1}"

        return {"value": _replaced(value, torch.Tensor, label), "tensors": tensors}

    def _with_live_tensors(self, value: Any, tensors: list[tuple[torch.Tensor, torch.Size, bool]]) -> Any:
        live: dict[str, torch.Tensor] = {f"{_PARAMETER}{place}": p for place, p in enumerate(self._parameters)}
        sharded = {p.shape: p for p in self._parameters if isinstance(p, DTensor)}

        def tensor_of(label: str) -> Any:
            if not label.startswith((_SHARD, _TENSOR)):
                return live[label] if label.startswith(_PARAMETER) else label
            part, shape, was_on_host = tensors[int(label.rpartition(" ")[2])]
            tensor = part.to("cpu" if was_on_host else self._parameters[0].device, copy=True)
            if label.startswith(_TENSOR):
                return tensor
            like = sharded[shape]
            return DTensor.from_local(tensor, like.device_mesh, like.placements, shape=shape, stride=like.stride())

        return _replaced(value, str, tensor_of)

    def _references(self) -> References:
        places = {id(parameter): place for place, parameter in enumerate(self._parameters)}
        found = References()
        for index, group in enumerate(self._optimizer.param_groups):
            for name in group.keys() - {"params"}:
                tensors = tensors_in(group[name], places)
                if any(id(tensor) in places for tensor in tensors):
                    own = [places.get(id(tensor)) for tensor in tensors]
                    found[index, name] = own, _digest_of_others(tensors, own)
        return found

    def _relink(self, group: dict[str, Any], name: str, places: list[int | None], digest: int) -> None:
        copies, live = tensors_in(group.get(name), {}), {}
        if len(copies) != len(places) or _digest_of_others(copies, places) != digest:
            raise ValueError(f"{name!r} of its groups was not loaded, as happens in another layout")
        for loaded, place in zip(copies, places, strict=True):
            if place is None:
                continue
            if place >= len(self._parameters) or self._parameters[place].shape != loaded.shape:
                raise ValueError(f"{name!r} of its groups refers to other parameters than this job's")
            live[id(loaded)] = self._parameters[place]
        group[name] = _replaced(group[name], torch.Tensor, lambda tensor: live.get(id(tensor), tensor))

    def _attributes(self) -> dict[str, Any]:
        """Its tensors by name, with its counts. Where there is a `state`, attributes may be only caches of that."""
        optimizer = self._optimizer
        if getattr(type(optimizer), "state_dict", None) is not Optimizer.state_dict or optimizer.state:
            return {}
        tables = {name: held for name, held in vars(optimizer).items() if _is_table(held)}
        if not tables:
            return {}
        known, found = Known([], [optimizer]), dict[str, Any]()
        for name, table in tables.items():
            if not any(map(known.has, table.values())):
                found[name] = {key: local_tensor(tensor).detach() for key, tensor in table.items()}
        if found:
            found |= {name: held for name, held in vars(optimizer).items() if type(held) is int}
        return found

    def _fill(self, table: dict[str, torch.Tensor], saved: dict[str, torch.Tensor]) -> None:
        for key, tensor in saved.items():
            if key in table:
                local_tensor(table[key]).detach().copy_(tensor)
            else:
                table[key] = tensor.to(self._parameters[0].device)


def _digest_of_others(tensors: list[torch.Tensor], places: list[int | None]) -> int:
    return of_value([tensor for tensor, place in zip(tensors, places, strict=True) if place is None]).crc


def _is_table(held: Any) -> bool:
    if not (is_a(held, dict) and held):
        return False
    return all(type(key) is str and is_a(item, torch.Tensor) for key, item in held.items())


def _replaced(value: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """A copy of the containers, with each part of this `kind` replaced. A dict keeps its class and its default."""
    within = partial(_replaced, kind=kind, replace=replace)
    if isinstance(value, kind):
        return replace(value)
    if isinstance(value, dict):
        replaced = copy(value)
        replaced.clear()
        replaced.update(map(within, value.items()))
        return replaced
    if type(value) in (list, tuple, set):
        return type(value)(map(within, value))
    return value
