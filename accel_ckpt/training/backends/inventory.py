"""Takes stock of a job's live state. A save digests it, and a load digests it again and compares."""

import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from accel_ckpt.errors import UnsupportedError
from accel_ckpt.training.backends.base import LocalShard, local_tensor
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.cluster.ranks import own_rank
from accel_ckpt.training.state.digests import Sharing, Span, is_plain

WEIGHT, BUFFER, MASTER, ROUNDED = "weight", "buffer", "master weight", "rounded master weight"
EXTRA_STATE, COUNTER, SCHEDULE, OPTION = "extra state", "counter", "schedule", "group option"
SCALER, REGISTERED, UNSAVED_SLOTS, FOUND = "scaler", "registered object", "optimizer state", "found state"
_OF_THE_MODEL = (WEIGHT, BUFFER, ROUNDED, EXTRA_STATE)
_NO_SLOTS = (*_OF_THE_MODEL, MASTER, COUNTER, SCHEDULE, OPTION, SCALER, REGISTERED, FOUND)
_PROGRESS = ("_step_count", "last_batch_iteration", "_last_lr", "scale", "_growth_tracker")
"""What says how far a scheduler or a scaler has come. The rest of its state may be the script's to set."""


class Key(NamedTuple):
    """Names one value of the live state."""

    model: str
    """Empty for what belongs to no model."""
    role: str
    """One of the constants above, or an optimizer's slot."""
    name: str
    rank: int | None = None
    """Given where each rank has a value of its own."""

    @property
    def is_of_the_model(self) -> bool:
        return self.role in _OF_THE_MODEL

    @property
    def is_slot(self) -> bool:
        return self.role not in _NO_SLOTS

    def __str__(self) -> str:
        name = f"{self.role} of {self.name}" if self.is_slot else f"{self.role} {self.name}"
        if self.model:
            name += f" in '{self.model}'"
        if self.rank is not None:
            name += f" on rank {self.rank}"
        return name


@dataclass
class Inventory:
    """One rank's live state, by key. It holds references, not copies."""

    is_after_load: bool = False
    """After a load, it lists each copy of a weight that the model may run with. In a save, what the files will hold."""
    spans: list[tuple[Key, Span]] = field(default_factory=list)
    numbers: dict[Key, float] = field(default_factory=dict)
    objects: dict[Key, Any] = field(default_factory=dict)
    """The states of modules and registered objects, which only their own code understands."""
    frozen: set[Key] = field(default_factory=set)
    mastered: set[Key] = field(default_factory=set)
    """The weights that have a master copy."""
    opaque: set[Key] = field(default_factory=set)
    """What is there, but cannot be digested."""
    self_loading: set[Key] = field(default_factory=set)
    """The progress of schedulers and scalers that load in a way of their own."""

    def add_span(self, key: Key, span: Span | None) -> None:
        if span is None or not is_plain(span.holder):
            self.opaque.add(key)
        elif span.count or not span.whole_numel:
            if span.placement:
                key = key._replace(name=span.whole_name(key.name))
            if span.sharing is Sharing.OWN:
                key = key._replace(rank=own_rank())
            self.spans.append((key, span))

    def add_numbers(self, key: Key, value: Any) -> None:
        if isinstance(value, list | tuple):
            for index, item in enumerate(value):
                self.add_numbers(key._replace(name=f"{key.name}[{index}]"), item)
        elif isinstance(value, torch.Tensor):
            if value.numel() == 1 and is_plain(local := local_tensor(value)):
                self.add_numbers(key, local.item())
        elif isinstance(value, float) or (isinstance(value, int) and abs(value) <= sys.float_info.max):
            self.numbers[key] = float(value)

    def add_progress(self, key: Key, stateful: Any) -> None:
        """Adds how far a scheduler or a scaler has come."""
        state = stateful.state_dict() if hasattr(stateful, "state_dict") else None
        if not isinstance(state, dict):
            return
        before = set(self.numbers)
        for name, value in state.items():
            if name in _PROGRESS:
                self.add_numbers(key._replace(name=f"{key.name}{name}"), value)
        if has_own_loader(getattr(stateful, "scheduler", stateful)):
            self.self_loading |= self.numbers.keys() - before

    def add_model(self, model: LiveModel) -> None:
        backend, weights = model.backend, model.backend.weights()
        whole = {name: weight.span.whole_name(name) if weight.span else name for name, weight in weights.items()}
        try:
            shards = backend.local_shards() if model.has_optimizer else []
        except UnsupportedError:  # An optimizer that we do not know has them.
            shards = []
            self.opaque |= {Key(model.name, MASTER, name) for name in whole.values()}
        mastered = {name for shard in shards if shard.is_master for name in shard.members}
        self.mastered |= {Key(model.name, WEIGHT, whole.get(name, name)) for name in mastered}
        frozen = model.frozen_names()
        for name, weight in weights.items():
            key = Key(model.name, BUFFER if weight.is_buffer else WEIGHT, whole[name])
            if name in frozen:
                self.frozen.add(key)
            is_made_from_master = name in mastered and weight.span and weight.span.sharing is Sharing.SHARD
            if self.is_after_load or not is_made_from_master:
                self.add_span(key, weight.span)
            if self.is_after_load and weight.gathered:
                self.add_span(key, weight.gathered)
        for name, module in model.modules_with_extra_state().items():
            self.objects[Key(model.name, EXTRA_STATE, name)] = module.get_extra_state()
        slots = slots_by_tensor(backend.torch_optimizers)
        dtypes = {} if self.is_after_load else {name: w.span.holder.dtype for name, w in weights.items() if w.span}
        for shard in shards:
            self._add_shard(model.name, shard, slots.get(id(shard.flat), {}), dtypes)
        for name, number in backend.counters().items():
            self.add_numbers(Key(model.name, COUNTER, name), number)
        if model.has_optimizer:
            self._add_options(model.name, backend.torch_optimizer.param_groups)

    def _add_options(self, model: str, groups: list[dict[str, Any]]) -> None:
        for index, group in enumerate(groups):
            for option in ("lr", "betas", "eps", "weight_decay", "momentum"):
                self.add_numbers(Key(model, OPTION, f"{option} of group {index}"), group.get(option))

    def add_lone_parameters(self, parameters: dict[str, torch.Tensor], optimizers: list[Any]) -> None:
        slots = slots_by_tensor(optimizers) if parameters else {}
        for name, parameter in parameters.items():
            span = Span.whole(parameter)
            self.add_span(Key("", WEIGHT, name), span)
            self._add_shard("", LocalShard(parameter, {name: span}), slots.get(id(parameter), {}), {})

    def _add_shard(self, model: str, shard: LocalShard, slots: dict[str, Any], dtypes: dict[str, torch.dtype]) -> None:
        members, shape = shard.members, local_tensor(shard.flat).shape
        if shard.is_master:
            for name, span in members.items():
                self.add_span(Key(model, MASTER, name), span)
                if name in dtypes and dtypes[name] != span.holder.dtype:
                    self.add_span(Key(model, ROUNDED, name), span._replace(dtype=dtypes[name]))
        for slot, value in slots.items():
            if slot == "step" or not isinstance(value, torch.Tensor):
                for name, span in members.items():
                    if span.count:
                        rank = own_rank() if span.sharing is Sharing.OWN else None
                        self.add_numbers(Key(model, slot, span.whole_name(name), rank), value)
            elif shard.slot_layout:
                for name, span in shard.slot_layout.spans(members, value, every_copy=False).items():
                    self.add_span(Key(model, slot, name), span)
            elif (held := local_tensor(value)).shape == shape:
                for name, span in members.items():
                    self.add_span(Key(model, slot, name), Span(held, *span[1:]))
            elif members:  # Factors or scales, which cannot be told apart by parameter and element.
                name, span = next(iter(members.items()))
                is_whole = len(members) == 1 and span.sharing is Sharing.REPLICA
                self.add_span(Key(model, slot, name), Span.whole(held, Sharing.REPLICA if is_whole else Sharing.OWN))


def has_own_loader(stateful: object) -> bool:
    """Whether it has a `load_state_dict` of its own. Those of torch, DeepSpeed and Accelerate restore everything."""
    owners = (kind.__module__ for kind in type(stateful).__mro__ if "load_state_dict" in vars(kind))
    return not all(owner.startswith(("torch.", "deepspeed.", "accelerate.")) for owner in owners)


def slots_by_tensor(optimizers: list[Any]) -> dict[int, dict[str, Any]]:
    """By the identity of the tensor that is stepped. A wrapper's own slots are added to those of what it wraps."""
    found: dict[int, dict[str, Any]] = {}
    for state in _states_within(optimizers):
        for tensor, slots in state.items():
            if isinstance(tensor, torch.Tensor) and isinstance(slots, dict):
                found.setdefault(id(tensor), {}).update({str(slot): value for slot, value in slots.items()})
    return found


def unsaved_slots(model: LiveModel, is_saved: Callable[[torch.Tensor], bool]) -> dict[Key, Any]:
    """The state of each optimizer whose `state_dict` leaves some of it out, as wrappers' often do."""
    names, found = model.names_by_id, {}
    for index, state in enumerate(_states_within(model.optimizers)):
        own = {names[id(p)]: slots for p, slots in state.items() if id(p) in names and isinstance(slots, dict)}
        values = (value for slots in own.values() for value in slots.values())
        if not all(is_saved(value) for value in values if torch.is_tensor(value) and value.dim()):
            found[Key(model.name, UNSAVED_SLOTS, str(index))] = own
    return found


def restore_slots(model: LiveModel, rest: dict[Key, Any]) -> None:
    """Puts back what `unsaved_slots` has found."""
    groups = (group for optimizer in model.optimizers for group in optimizer.param_groups)
    counts_on_device = any(group.get("fused") or group.get("capturable") for group in groups)
    for index, state in enumerate(_states_within(model.optimizers)):
        for name, slots in rest.get(Key(model.name, UNSAVED_SLOTS, str(index)), {}).items():
            parameter = model.tensors[name]
            placed = dict(slots)
            for slot, value in slots.items():
                if torch.is_tensor(value) and (slot != "step" or counts_on_device):  # As torch's own load has it.
                    placed[slot] = value.to(parameter.device)
            state[parameter] = placed | state.get(parameter, {})


def restore_lone_parameters(parameters: dict[str, torch.Tensor], rest: dict[Key, Any]) -> None:
    for name, parameter in parameters.items():
        if (value := rest.get(Key("", WEIGHT, name))) is not None and value.shape == parameter.shape:
            parameter.detach().copy_(value)


def optimizers_within(optimizer: Any, depth: int = 4) -> list[Any]:
    """The optimizer, and those that it wraps."""
    found = [optimizer]
    if not depth:
        return found
    for value in getattr(optimizer, "__dict__", {}).values():
        for inner in value if isinstance(value, list | tuple) else [value]:
            if not isinstance(inner, dict) and isinstance(getattr(inner, "param_groups", None), list | tuple):
                found += optimizers_within(inner, depth - 1)
    return found


def _states_within(optimizers: Iterable[Any]) -> Iterator[dict[Any, Any]]:
    """The `state` of each optimizer and of those that it wraps. One that a wrapper shares is given only once."""
    for optimizer in optimizers:
        states = (getattr(each, "state", None) for each in optimizers_within(optimizer))
        yield from {id(state): state for state in states if isinstance(state, dict)}.values()
