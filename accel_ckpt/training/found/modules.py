"""What a model's modules keep outside their state dicts: plain attributes, helper objects and unsaved buffers.

A model has thousands of modules, so a save compares only an outline of each attribute with the one at the start. It
takes what is small, such as a counter or a temperature. What is large is most often a cache, and is only named.
"""

import math
import weakref
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
import torch

from accel_ckpt.training.backends.wrappers import unwrap
from accel_ckpt.training.found import numbers, values
from accel_ckpt.training.found.contents import is_log
from accel_ckpt.training.found.entries import GENERATOR, LEFT_OUT, Entries, left_out_entry
from accel_ckpt.training.found.helpers import Identity, helpers_in, is_searched
from accel_ckpt.training.found.libraries import ADDED_TO_MODULES, CONFIG_OF_DIFFUSERS
from accel_ckpt.training.found.slots import attributes_of
from accel_ckpt.training.found.walk import (
    SCALARS,
    Known,
    Owner,
    Path,
    is_a,
    is_array,
    is_generator,
    is_plain_set,
    is_sequence,
)
from accel_ckpt.training.state import rng
from accel_ckpt.training.state.digests import is_plain
from accel_ckpt.training.state.values import of_value
from accel_ckpt.view import clean_names

_NO_STATE = frozenset({*vars(torch.nn.Module()), CONFIG_OF_DIFFUSERS})
_MOST_ELEMENTS, _MOST_ITEMS, _DEPTH = 1024, 64, 2
_TOO_LARGE = "A module's plain attributes are saved only if they are small."


class _Start(NamedTuple):
    module: weakref.ref[torch.nn.Module]
    outlines: dict[Path, object]
    helpers: set[Path]
    shared: set[Path]
    """The places of helpers that are searched at an earlier place."""

    def held_now(self, module: torch.nn.Module, saved: Collection[int] = ()) -> "_Held":
        """With the helpers that training has made, but not with the records that it has added to a list."""

        def is_taken(place: Path, helper: object) -> bool:
            is_new = type(place[-1]) is str and place not in self.shared
            return (place in self.helpers or is_new) and id(helper) not in saved

        return _held_by(module, is_taken)


class _Held(NamedTuple):
    attributes: dict[Path, Any]
    """A module's own, and those of its helper objects."""
    helpers: dict[Path, object]


_as_prepared: weakref.WeakKeyDictionary[torch.nn.Module, dict[str, _Start]] = weakref.WeakKeyDictionary()


def note_prepared(model: torch.nn.Module) -> None:
    """For an unedited script, whose manager is made only at its first save."""
    bare = unwrap(model)
    if bare not in _as_prepared:
        seen = set[int]()
        _as_prepared[bare] = {place: _start_of(module, seen) for place, module in _modules_in(bare).items()}


def _modules_in(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """By clean name. A module with extra state is left out, since it names its state itself."""
    modules = dict(model.named_modules())
    # A wrapper has the same clean name as the module in it, which comes later and so takes its place.
    by_place = {clean: modules[name] for name, clean in clean_names(modules).items()}
    plain = torch.nn.Module.get_extra_state
    return {place: module for place, module in by_place.items() if type(module).get_extra_state is plain}


def _start_of(module: torch.nn.Module, seen: set[int]) -> _Start:
    """Each layer may hold the same helper, so it adds those that it searches to `seen`."""
    shared = set[Path]()

    def is_first(place: Path, helper: object) -> bool:
        if id(helper) in seen:
            shared.add(place)
        seen.add(id(helper))
        return place not in shared

    attributes, helpers = _held_by(module, is_first)
    outlines = {path: _outline(value, _DEPTH) for path, value in attributes.items()}
    return _Start(weakref.ref(module), outlines, set(helpers), shared)


class ModuleAttributes:
    def __init__(self) -> None:
        self._starts: dict[str, _Start] = {}

    def note_start(self, models: dict[str, torch.nn.Module], again: bool) -> None:
        """Without `again`, a module that has been noted keeps its start."""
        for model_name, model in models.items():
            prepared, seen = _as_prepared.get(model, {}), set[int]()
            for place, module in _modules_in(model).items():
                name = f"{model_name}.{place}".removesuffix(".")
                start = self._starts.get(name) or prepared.get(place)
                if again or start is None or start.module() is not module:
                    start = _start_of(module, seen)
                self._starts[name] = start

    def owners(self) -> Iterator[Owner]:
        for name, start in self._starts.items():
            module = start.module()
            if module is not None:
                attributes = start.held_now(module).attributes
                generators = {path: value for path, value in attributes.items() if is_generator(value)}
                yield Owner(name, vars(module), leaves=generators, holders=(module,))

    def began_as(self, owner: Owner, path: Path) -> str | None:
        """None for an owner that is none of these modules."""
        start = self._starts.get(owner.name)
        return repr(start.outlines.get(path)) if start else None

    def entries(self, saved: Collection[int] = ()) -> Entries:
        """`saved` has the identities of the helpers that are saved in another way."""
        entries = Entries()
        for name, start in self._starts.items():
            module, outlines = start.module(), start.outlines
            if module is None:
                continue
            attributes, helpers = start.held_now(module, saved)
            changed = {}
            for path, value in attributes.items():
                if value is not outlines.get(path) and _has_changed(path, value, outlines.get(path)):
                    changed[path] = value
            for path in [path for path in changed if path[:-1] in helpers]:
                if not _is_small(changed[path], _DEPTH) and _is_a_lone_log(path, changed, outlines):
                    del changed[path]
            if changed:
                owner = Owner(name, vars(module), holders=(module, *helpers.values()))
                entries |= _entries_of(owner, changed, outlines)
        return entries


def _is_a_lone_log(path: Path, changed: dict[Path, Any], outlines: dict[Path, object]) -> bool:
    """It has grown from nothing, and the object that keeps it has no count that might be an index into it."""
    siblings = [other for other in changed if other[:-1] == path[:-1]]
    return all(outlines.get(each) == [] and is_log(changed[each]) for each in siblings)


def _entries_of(owner: Owner, changed: dict[Path, Any], outlines: dict[Path, object]) -> Entries:
    changes, obstacle = [], None
    for path, value in changed.items():
        if not (is_a(value, Enum) or values.is_data(value, Known([], []))):
            obstacle = numbers.goes_with(owner.name_of(path))
            continue
        if not _is_small(value, _DEPTH):
            obstacle = _TOO_LARGE
        changes.append(numbers.Change(path, value, repr(outlines.get(path)), outlines.get(path) is None))
    entries = numbers.entries_of(owner, changes, obstacle)
    left_out = [name for name, entry in entries.items() if entry["kind"] == LEFT_OUT]
    for path, value in changed.items():
        name, was = owner.name_of(path), outlines.get(path)
        if name not in entries or name in left_out:
            continue
        is_drawn_from = isinstance(was, _Drawn) and is_generator(value)
        if left_out and (is_drawn_from or (path[1:] and path[0] != "_buffers")):
            entries[name] = left_out_entry(path, value, numbers.goes_with(left_out[0]))
        elif is_drawn_from:
            entries[name] = {"kind": GENERATOR, "value": rng.state_of(value)}
        elif isinstance(was, _Sample):
            entries[name]["is_in_place"] = was.tensor() is value
    return {name: entry | {"owner": owner.name} for name, entry in entries.items()}


def _held_by(module: torch.nn.Module, is_taken: Callable[[Path, object], bool]) -> _Held:
    attributes, helpers = list(_attributes_of(module)), dict[Path, object]()
    for path, value in attributes:
        for place, helper in helpers_in(path, value):
            if is_taken(place, helper):
                helpers[place] = helper
                attributes += [((*place, name), item) for name, item in list(attributes_of(helper).items())]
    return _Held(dict(attributes), helpers)


def _attributes_of(module: torch.nn.Module) -> Iterator[tuple[Path, Any]]:
    attributes = vars(module)
    for name in sorted(attributes.keys() - _NO_STATE):
        if not (name.startswith(ADDED_TO_MODULES) or _is_reparametrized(module, name)):
            yield (name,), attributes[name]
    for name in attributes.get("_non_persistent_buffers_set", ()):
        yield ("_buffers", name), attributes["_buffers"].get(name)


def _is_reparametrized(module: torch.nn.Module, name: str) -> bool:
    """torch's pruning, spectral norm and weight norm compute it from such a parameter before each forward pass."""
    return f"{name}_orig" in module._parameters or f"{name}_v" in module._parameters


def _has_changed(path: Path, value: Any, was: object) -> bool:
    if was is None and type(value) is bool and len(path) == 1:  # Libraries mark the modules that they have hooked.
        return False
    if is_a(value, torch.Tensor) and _is_derived(value):
        return False
    return _outline(value, _DEPTH) != was


def _is_derived(tensor: torch.Tensor) -> bool:
    """A weight, FSDP's view of one, or a result that the next forward pass makes again."""
    return tensor.requires_grad or not is_plain(tensor) or is_a(tensor._base, torch.nn.Parameter)


def _outline(value: Any, depth: int) -> object:
    """It holds no reference, since the script must be able to free its model."""
    if type(value) in SCALARS or is_a(value, Enum):
        return value
    if is_a(value, torch.Tensor):
        return "derived" if _is_derived(value) else _Sample(value)
    if is_array(value):
        return _Sample(value)
    if is_generator(value) and not rng.is_global(value):
        return _Drawn(of_value(rng.state_of(value)).crc)
    if is_plain_set(value):
        return values.mark_of_set(value)
    if is_searched(value):
        return Identity(value)
    if is_a(value, dict) or is_sequence(value):
        if not depth or len(value) > _MOST_ITEMS:
            return len(value)
        return [_outline(item, depth - 1) for item in _items_of(value)]
    return value.item() if is_a(value, np.number) else type(value).__name__


def _is_small(value: Any, depth: int) -> bool:
    if is_a(value, dict) or is_sequence(value):
        return depth > 0 and len(value) <= _MOST_ITEMS and all(_is_small(item, depth - 1) for item in _items_of(value))
    if is_a(value, torch.Tensor):
        return bool(value.numel() <= _MOST_ELEMENTS)
    if is_array(value):
        return bool(value.size <= _MOST_ELEMENTS)
    return not values.holds_tensors(value)


def _items_of(container: Any) -> Any:
    return dict.values(container) if is_a(container, dict) else container


@dataclass(frozen=True)
class _Drawn:
    """A generator's state. It comes back whatever seed the job begins with, as that of the global ones does."""

    digest: int = field(repr=False)


class _Sample:
    """A small tensor's elements, or some of a large one's. One that has only been cast or moved is the same."""

    def __init__(self, tensor: Any) -> None:
        """It may be a NumPy array."""
        self.tensor, self._shape = weakref.ref(tensor), tuple(tensor.shape)
        step = math.prod(self._shape) // (_MOST_ELEMENTS + 1) + 1
        if is_array(tensor):
            elements = torch.from_numpy(tensor.flat[::step].view(np.uint8))
        elif step == 1 or tensor.is_contiguous():
            elements = tensor.flatten()[::step]
        else:  # `flatten` would copy all of it, and an expanded mask can be larger than the memory.
            elements = tensor[np.unravel_index(np.arange(0, tensor.numel(), step), self._shape)]
        self._elements = elements.to("cpu", copy=True)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Sample) or other._shape != self._shape:
            return False
        # By checksum, since a NaN does not equal itself.
        own, dtype, mark = self._elements, other._elements.dtype, values.mark_of([other._elements])
        if values.mark_of([own.to(dtype)]) == mark:
            return True
        halves = (torch.bfloat16, torch.float16) if own.is_floating_point() and own.itemsize > 1 else ()
        return any(values.mark_of([own.to(half).to(dtype)]) == mark for half in halves)

    def __repr__(self) -> str:
        return f"{self._shape} {values.mark_of([self._elements])}"
