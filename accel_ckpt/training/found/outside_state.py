"""What an optimizer keeps outside its `state`, and torch's `load_state_dict` therefore does not give back.

GrokAdamW keeps its moments in its groups, by parameter. They are saved, but under copies that nothing trains.
AdaLomo keeps them in attributes, by name. Those are not saved at all.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from accel_ckpt.training.backends.base import local_tensor
from accel_ckpt.training.found.walk import Known, is_a
from accel_ckpt.training.state.values import of_value

References = dict[tuple[int, str], tuple[list[int | None], int]]
"""By group and entry: which parameter each of its tensors is, and a digest of those that are none."""


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class OutsideState:
    """Load it after the optimizer's own state dict. ZeRO-3 puts its `masters` into the groups only during a step."""

    def __init__(self, optimizer: Any, masters: Sequence[torch.Tensor] = ()) -> None:
        self._optimizer, self._parameters = optimizer, masters or parameters_of(optimizer)

    def state_dict(self) -> dict[str, Any]:
        """Empty for most optimizers."""
        state = {"references": self._references(), "attributes": self._attributes()}
        return {name: part for name, part in state.items() if part}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, saved in state.get("attributes", {}).items():
            if isinstance(saved, dict):
                self._fill(vars(self._optimizer).setdefault(name, {}), saved)
            else:
                setattr(self._optimizer, name, saved)
        for (index, name), (places, digest) in state.get("references", {}).items():
            self._relink(self._optimizer.param_groups[index], name, places, digest)

    def _references(self) -> References:
        places = {id(parameter): place for place, parameter in enumerate(self._parameters)}
        found = References()
        for index, group in enumerate(self._optimizer.param_groups):
            for name in group.keys() - {"params"}:
                tensors = _tensors_in(group[name], places)
                if any(id(tensor) in places for tensor in tensors):
                    own = [places.get(id(tensor)) for tensor in tensors]
                    found[index, name] = own, _digest_of_others(tensors, own)
        return found

    def _relink(self, group: dict[str, Any], name: str, places: list[int | None], digest: int) -> None:
        copies, live = _tensors_in(group.get(name), {}), {}
        if len(copies) != len(places) or _digest_of_others(copies, places) != digest:
            raise ValueError(f"{name!r} of its groups was not loaded, as happens under FSDP and in another layout")
        for copy, place in zip(copies, places, strict=True):
            if place is None:
                continue
            if place >= len(self._parameters) or self._parameters[place].shape != copy.shape:
                raise ValueError(f"{name!r} of its groups refers to other parameters than this job's")
            live[id(copy)] = self._parameters[place]
        group[name] = _replaced(group[name], lambda tensor: live.get(id(tensor), tensor))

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


def _tensors_in(value: Any, places: dict[int, int]) -> list[torch.Tensor]:
    """In an order that pickling keeps. In a set, those of one shape may stand for each other."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.items())
    if not isinstance(value, list | tuple | set):
        return []
    tensors = [tensor for item in value for tensor in _tensors_in(item, places)]
    if isinstance(value, set):
        tensors.sort(key=lambda tensor: (tensor.shape, places.get(id(tensor), -1)))
    return tensors


def _replaced(value: Any, replace: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """A dict stays the same object, and so keeps its class and its default."""
    within = partial(_replaced, replace=replace)
    if isinstance(value, torch.Tensor):
        return replace(value)
    if isinstance(value, dict):
        items = list(map(within, value.items()))
        value.clear()
        value.update(items)
    elif type(value) in (list, tuple, set):
        return type(value)(map(within, value))
    return value
