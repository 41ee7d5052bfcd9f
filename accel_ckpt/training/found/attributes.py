"""The state in the attributes of a Trainer, its callbacks and their helper objects.

It is what has a state dict, and the tensors, generators and models that differ from what the script had built before
`train`. An object that holds such state gets back its numbers too, such as the count that goes with an average.
Lists of figures that grow are logs, and are left alone.
"""

import weakref
from collections import deque
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from accel_ckpt.training.backends.base import local_tensor
from accel_ckpt.training.found import values
from accel_ckpt.training.found.contents import Contents
from accel_ckpt.training.found.walk import SCALARS, Known, Owner, Path, is_a, is_array, is_generator, is_stateful, put
from accel_ckpt.training.log import WarnOnce
from accel_ckpt.training.state import rng
from accel_ckpt.training.state.pickles import why_unpicklable
from accel_ckpt.training.state.values import of_value

Entries = dict[str, dict[str, Any]]
"""By name. Each has a `kind` and an `owner`, and they are part of the checkpoint's format."""
TENSOR, GENERATOR, STATE_DICT, ATTRIBUTE = "tensor", "generator", "state dict", "attribute"
_FILLED, _EMPTY_DICT = object(), object()


@dataclass
class _Start:
    """An owner just before the first step."""

    outline: dict[str, object] = field(default_factory=dict)
    """Each attribute's value if that is a scalar."""
    tensors: dict[Path, weakref.ref[Any]] = field(default_factory=dict)
    """With the arrays."""
    contents: dict[str, Contents] = field(default_factory=dict)


class Attributes:
    def __init__(self) -> None:
        self.changed: set[str] = set()
        """The names that have differed from the script's own values in this run. They are saved from then on."""
        self._marks: dict[str, object] = {}
        self._starts: dict[str, _Start] = {}
        self._warn_once = WarnOnce()

    def note_as_built(self, owners: list[Owner]) -> None:
        for owner in owners:
            for path, leaf in owner.leaves.items():
                if _is_plain_leaf(leaf):
                    self._marks[owner.name_of(path)] = _mark(leaf)

    def note_start(self, owners: list[Owner]) -> None:
        """A further `train` of the same Trainer keeps the first one's start."""
        for owner in (owner for owner in owners if owner.name not in self._starts):
            outline = {name: _outline(value) for name, value in owner.own_attributes().items()}
            tensors = {path: weakref.ref(leaf) for path, leaf in owner.leaves.items() if _has_elements(leaf)}
            contents = {
                name: Contents(name, value)
                for name, value in owner.own_attributes().items()
                if type(value) not in SCALARS
            }
            self._starts[owner.name] = _Start(outline, tensors, contents)

    def made_in_training(self, owner: Owner) -> dict[str, Any]:
        """The attributes that were absent or empty at the start, which a resumed job has no place for yet."""
        start, made = self._starts.get(owner.name, _Start()), {}
        for name, value in owner.own_attributes().items():
            was = start.outline.get(name)
            if was is _EMPTY_DICT:
                is_made = is_a(value, dict) and bool(value) and not _is_log(value)
            elif was is None:
                is_made = value is not None
            else:  # A sum that begins as 0 becomes a tensor.
                is_made = was is not _FILLED and type(value) not in SCALARS
            if is_made:
                made[name] = value
        return made

    def _refilled(self, owner: Owner, made: dict[str, Any]) -> dict[Path, Any]:
        """What has been added to the other attributes, or has taken the place of something else in them."""
        refilled: dict[Path, Any] = {}
        for name, contents in self._starts.get(owner.name, _Start()).contents.items():
            if name in owner.attributes and name not in made:
                refilled |= contents.changes(owner.attributes[name])
        return refilled

    def as_at_start(self, owner: Owner) -> Owner:
        """With only the leaves that a resumed job has a place for."""
        made = self.made_in_training(owner)
        new = {*((name,) for name in made), *self._refilled(owner, made)}
        leaves = {}
        for path, leaf in owner.leaves.items():
            if new.isdisjoint(path[:length] for length in range(1, len(path) + 1)):
                leaves[path] = leaf
        return replace(owner, leaves=leaves)

    def entries(self, owner: Owner, known: Known) -> Entries:
        """`known` includes the owner's models that are saved as models."""
        if (start := self._starts.get(owner.name)) is None:
            return {}
        made, entries = self.made_in_training(owner), Entries()
        for path, leaf in self.as_at_start(owner).leaves.items():
            if known.has(leaf):
                continue
            if entry := self._entry_of_leaf(owner.name_of(path), leaf, start.tensors.get(path)):
                entries[owner.name_of(path)] = entry
        numbers = Entries()
        for path, value in self._refilled(owner, made).items():
            if not values.is_data(value, known):
                continue
            entry = attribute_entry(str(path[0]), value) | {"keys": list(path[1:])}
            if values.holds_tensors(value) or start.contents[str(path[0])].had_a_tensor(path):
                entries[owner.name_of(path)] = entry
            else:
                numbers[owner.name_of(path)] = entry
        holds_state = [name for name in made if any(path[0] == name for path in owner.leaves)]
        if not (entries or holds_state or any(map(known.has, owner.leaves.values()))):
            return {}
        # Code that makes several things at its first step tests for one of them, so it needs all or none.
        if obstacle := next((name for name, value in made.items() if not values.is_data(value, known)), None):
            if holds_state:
                self._warn_once(
                    f"{owner.name_of((holds_state[0],))} is not saved, so a resumed run makes it anew. "
                    f"{owner.name_of((obstacle,))} was made during training, and cannot be saved. "
                    "Make that in __init__ or on_train_begin."
                )
            return entries
        for name, value in owner.own_attributes().items():
            is_counted = type(value) in (bool, int, float) and value != start.outline.get(name)
            if name in made or is_counted or (owner.name_of((name,)) in self.changed and type(value) in SCALARS):
                entries[owner.name_of((name,))] = attribute_entry(name, value)
        return entries | numbers

    def _entry_of_leaf(self, name: str, leaf: Any, at_start: weakref.ref[Any] | None) -> dict[str, Any] | None:
        if not _is_plain_leaf(leaf):
            is_saved = name in self.changed or not is_a(leaf, torch.nn.Module)
            return self.state_dict_entry(name, leaf) if is_saved else None
        if _has_elements(leaf) and at_start is None:
            return None
        if name not in self.changed and self._marks.get(name) == _mark(leaf):
            return None
        self.changed.add(name)
        if at_start is None:
            return {"kind": GENERATOR, "value": rng.state_of(leaf)}
        value = leaf if is_array(leaf) else local_tensor(leaf)
        return {"kind": TENSOR, "is_in_place": at_start() is leaf, **values.packed(value)}

    def state_dict_entry(self, name: str, stateful: Any) -> dict[str, Any] | None:
        """Nobody has asked for it, so it must not cost the checkpoint."""
        try:
            state = stateful.state_dict()
            obstacle = why_unpicklable(state)
        except Exception as error:
            obstacle = f"{type(error).__name__}: {error}"
        if obstacle:
            self._warn_once(f"The state of {name} cannot be saved, so a resumed run starts it anew. {obstacle}", name)
            return None
        return {"kind": STATE_DICT, "value": state}


def attribute_entry(attribute: str, value: Any) -> dict[str, Any]:
    return {"kind": ATTRIBUTE, "attribute": attribute, **values.packed(value)}


def restore_attribute(entry: dict[str, Any], owner: Owner, device: torch.device) -> None:
    path, saved = (entry["attribute"], *entry.get("keys", ())), values.unpacked(entry, device)
    live: Any = owner.attributes
    for key in path:
        live = live.get(key) if is_a(live, dict) else live[key]
    if is_a(live, dict) and is_a(saved, dict):  # Others may refer to it.
        live.clear()
        live.update(saved)
    elif type(live) in (list, deque) and type(saved) is type(live):
        live.clear()
        live.extend(saved)
    else:
        put(owner.attributes, path, saved)


def restore_leaf(entry: dict[str, Any], owner: Owner, path: Path, device: torch.device) -> None:
    """A tensor is changed in place or exchanged, as the run that saved it did, so that the same names share it."""
    live = owner.leaves[path]
    if entry["kind"] == GENERATOR:
        rng.set_state(live, entry["value"])
    elif is_array(live) and entry["is_in_place"]:
        np.copyto(live, entry["value"])
    elif is_array(live):
        put(owner.attributes, path, entry["value"])
    elif not entry["is_in_place"] and local_tensor(live) is live:
        put(owner.attributes, path, values.unpacked(entry, device))
    elif local_tensor(live).shape == entry["value"].shape:
        local_tensor(live).detach().copy_(entry["value"])
    elif local_tensor(live) is live and not live.requires_grad:  # It has grown.
        live.data = entry["value"].to(live.device, copy=True)  # A loaded storage cannot be resized.
    else:
        raise ValueError(f"its shape was {tuple(entry['value'].shape)}, and is {tuple(local_tensor(live).shape)}")


def _is_plain_leaf(leaf: Any) -> bool:
    return not (is_stateful(leaf) or is_a(leaf, torch.nn.Module))


def _has_elements(leaf: Any) -> bool:
    return torch.is_tensor(leaf) or is_array(leaf)


def _mark(leaf: Any) -> object:
    if is_generator(leaf):
        return of_value(rng.state_of(leaf))
    return of_value(leaf) if is_array(leaf) else values.mark_of([leaf])


def _outline(value: Any) -> object:
    if type(value) in SCALARS:
        return value
    return _EMPTY_DICT if is_a(value, dict) and not value else _FILLED


def _is_log(held: dict[Any, Any]) -> bool:
    """It has an entry for each step, or a list for each figure."""
    for key, item in held.items():
        if type(key) is not str or is_a(item, list) or (is_a(item, dict) and _is_log(item)):
            return True
    return False
