"""Lists what a Trainer, its callbacks and their helper objects hold. It calls none of their code."""

import sys
from collections import deque
from collections.abc import Iterable, Iterator, MutableMapping
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from itertools import islice
from types import ModuleType
from typing import Any

import numpy as np
import torch

from accel_ckpt.training.backends.wrappers import unwrap
from accel_ckpt.training.found.slots import attributes_of
from accel_ckpt.training.frontends.base import Root
from accel_ckpt.training.state import rng

Path = tuple[str | int, ...]
"""An attribute's name, and the keys and indices that lead into its value."""
SCALARS = (bool, int, float, str, type(None))
_OWNER_DEPTH, CONTAINER_DEPTH = 2, 4
MOST_ITEMS = 20_000
"""An attribute with more is a data set or a log."""
_OF_A_MODULE = ("_parameters", "_buffers", "_modules")
_OF_THE_PROCESS = (sys.stdlib_module_names - {"types", "argparse"}) | {"accel_ckpt"}
"""Packages whose objects hold no training state, such as threads, queues and loggers. Namespaces may."""


@dataclass
class Owner:
    """An object that may hold state in its attributes."""

    name: str
    """Empty for the Trainer."""
    attributes: MutableMapping[str, Any]
    """Writing to it changes the object."""
    ignored: frozenset[str] = frozenset()
    leaves: dict[Path, Any] = field(default_factory=dict)
    """Its tensors, arrays, generators, models, optimizers, and objects with a state dict."""
    holders: tuple[object, ...] = ()
    """The objects that lead to it from the Trainer or a callback. The last is the object itself."""
    helpers: set[str] = field(default_factory=set)
    """The attributes that lead to further owners."""

    def name_of(self, path: Path) -> str:
        return ".".join(str(part) for part in (self.name, *path) if part != "" and part not in _OF_A_MODULE)

    def own_attributes(self) -> dict[str, Any]:
        return {name: value for name, value in self.attributes.items() if name not in self.ignored}


def is_a(value: object, kinds: type | tuple[type, ...]) -> bool:
    """`isinstance` would ask a proxy for its `__class__`."""
    return issubclass(type(value), kinds)


def is_sequence(value: object) -> bool:
    is_a_named_tuple = is_a(value, tuple) and hasattr(type(value), "_make")
    return is_a_named_tuple or type(value) in (list, tuple, deque)


def is_plain_set(value: Any) -> bool:
    """Of numbers, texts or tuples of them, such as the ids that have been seen."""
    return type(value) in (set, frozenset) and all(map(_is_plain_member, list(islice(value, MOST_ITEMS))))


def _is_plain_member(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain_member, value))
    return type(value) in (*SCALARS, bytes) or is_a(value, np.number)


def is_stateful(value: object) -> bool:
    """Asking a data loader for its state would start an iteration."""
    kind = type(value)
    return hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict") and not hasattr(kind, "__iter__")


def is_array(value: Any) -> bool:
    """One that is mapped from a file or cannot be written is data."""
    return type(value) is np.ndarray and value.flags.writeable and not (value.dtype.hasobject or _is_mapped(value))


def _is_mapped(array: Any) -> bool:
    return is_a(array, np.memmap) or (is_a(array, np.ndarray) and _is_mapped(array.base))


def is_generator(value: object) -> bool:
    return type(value) in rng.GENERATOR_KINDS


class Known:
    """What is saved anyway."""

    def __init__(self, modules: list[Any], optimizers: list[Any], others: Iterable[object] = ()) -> None:
        self._tensors = [tensor for module in modules for tensor in (*module.parameters(), *module.buffers())]
        self._tensors += [p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]]
        parts = [part for module in modules for part in module.modules()]
        self.identities = set(map(id, [*parts, *self._tensors, *optimizers, *others]))

    @cached_property
    def _addresses(self) -> set[int]:
        return set(map(_address, self._tensors)) - {0}

    def has(self, value: Any) -> bool:
        if id(value) in self.identities:
            return True
        if is_a(value, torch.nn.Module):
            return id(unwrap(value)) in self.identities
        return is_a(value, torch.Tensor) and _address(value) in self._addresses

    def shares_with(self, module: torch.nn.Module) -> bool:
        return any(map(self.has, module.parameters()))


def _address(tensor: torch.Tensor) -> int:
    """A view of a parameter, such as its `data`, is the parameter's state."""
    is_located = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() if is_located else 0


def owners_within(roots: list[Root], known: Known) -> list[Owner]:
    """Each leaf is listed once, at the first place that leads to it. A callback with a state dict is one leaf."""
    seen = {id(root.holder) for root in roots}
    seen |= {id(value) for root in roots for name, value in vars(root.holder).items() if name in root.ignored}
    owners = []
    waiting = deque[tuple[Owner, int]]()
    for root in roots:
        if root.name and is_stateful(root.holder) and not is_a(root.holder, torch.nn.Module):
            owner = Owner(root.name, {}, leaves={("state_dict",): root.holder}, holders=(root.holder,))
        else:
            owner = Owner(root.name, attributes_of(root.holder), root.ignored, holders=(root.holder,))
        waiting.append((owner, 0))
    while waiting:
        owner, depth = waiting.popleft()
        owners.append(owner)
        for helper in _sort(owner, known, seen):
            if "_modules" in helper.attributes:  # A model that shares weights with a saved one has its own deep inside.
                waiting.append((helper, depth))
            elif depth < _OWNER_DEPTH:
                waiting.append((helper, depth + 1))
    return owners


def _sort(owner: Owner, known: Known, seen: set[int]) -> list[Owner]:
    """Fills in the owner's leaves, and returns its helper objects."""
    helpers = []
    for attribute, held in list(owner.own_attributes().items()):
        for path, value in _items_of(attribute, held):
            is_tensor = is_a(value, torch.Tensor) or is_array(value)  # Two attributes may begin as one, and part later.
            if (id(value) in seen and not is_tensor) or known.has(value):
                continue
            seen.add(id(value))
            if is_a(value, torch.nn.Module):
                is_leaf = not known.shares_with(value)
            else:
                is_leaf = is_tensor or is_stateful(value) or is_generator(value)
            if is_leaf:
                owner.leaves[path] = value
            elif is_helper(value):
                owner.helpers.add(attribute)
                ignored = frozenset({"training"} if is_a(value, torch.nn.Module) else ())
                helpers.append(Owner(owner.name_of(path), attributes_of(value), ignored, {}, (*owner.holders, value)))
    return helpers


def _items_of(attribute: str, held: Any) -> list[tuple[Path, Any]]:
    items = []
    for item in _flattened((attribute,), held):
        items.append(item)
        if len(items) > MOST_ITEMS:
            return []
    return [(path, value) for path, value in items if type(value) not in SCALARS]


def _flattened(path: Path, value: Any) -> Iterator[tuple[Path, Any]]:
    if len(path) <= CONTAINER_DEPTH and is_a(value, dict):
        for key, item in list(dict.items(value)):
            if type(key) in (str, int):
                yield from _flattened((*path, key), item)
    elif len(path) <= CONTAINER_DEPTH and is_sequence(value):
        if value and not is_a(value, tuple) and type(value[0]) in SCALARS and type(value[-1]) in SCALARS:
            return  # A list of figures.
        for index, item in enumerate(list(value)):
            yield from _flattened((*path, index), item)
    else:
        yield path, value


def is_helper(value: object) -> bool:
    """Data sets and loaders are none."""
    kind = type(value)
    if is_a(value, torch.nn.Module):
        return True
    if is_a(value, (type, ModuleType, Enum)) or kind.__module__.partition(".")[0] in _OF_THE_PROCESS:
        return False
    has_attributes = bool(kind.__dictoffset__) or hasattr(kind, "__slots__")
    return has_attributes and not (hasattr(kind, "__iter__") or hasattr(kind, "__getitem__"))


def put(container: Any, path: Path, value: Any) -> Any:
    """Returns the container, which is a new one if it is a tuple."""
    if not path:
        return value
    if is_helper(container):
        put(attributes_of(container), path, value)
        return container
    item = put(container[path[0]] if path[1:] else None, path[1:], value)
    if isinstance(container, tuple):
        items = list(container)
        items[int(path[0])] = item
        return tuple.__new__(type(container), items)
    container[path[0]] = item
    return container
