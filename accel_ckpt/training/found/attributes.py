"""The state in the attributes of a Trainer, its callbacks and their helper objects.

It is what has a state dict, and the tensors, generators and models that differ from what the script had built before
`train`. An object that holds such state gets back all its numbers and flags too, such as the count that goes with an
average. For any other object, `numbers` decides. Lists of figures that grow are logs, and are left alone.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

import torch

from accel_ckpt.training.backends.base import local_tensor
from accel_ckpt.training.found import numbers, values
from accel_ckpt.training.found.contents import Contents
from accel_ckpt.training.found.entries import GENERATOR, STATE_DICT, TENSOR, Entries, attribute_entry, left_out_entry
from accel_ckpt.training.found.walk import SCALARS, Known, Owner, Path, is_a, is_array, is_generator, is_stateful
from accel_ckpt.training.log import WarnOnce
from accel_ckpt.training.state import rng
from accel_ckpt.training.state.pickles import why_unpicklable
from accel_ckpt.training.state.values import of_value

_FILLED, _EMPTY_DICT = object(), object()


@dataclass
class _Start:
    """An owner just before the first step."""

    holder: Callable[[], object] = lambda: None
    """Gives the object, or None once it has been freed."""
    outline: dict[str, object] = field(default_factory=dict)
    """Each attribute's value if that is a scalar."""
    tensors: dict[Path, weakref.ref[Any]] = field(default_factory=dict)
    """With the arrays."""
    contents: dict[str, Contents] = field(default_factory=dict)

    @classmethod
    def of(cls, owner: Owner) -> "_Start":
        holder = owner.holders[-1]
        attributes = _defaults_of(type(holder)) | owner.own_attributes()
        return cls(
            weakref.ref(holder) if type(holder).__weakrefoffset__ else lambda: holder,
            {name: _outline(value) for name, value in attributes.items()},
            {path: weakref.ref(leaf) for path, leaf in owner.leaves.items() if _has_elements(leaf)},
            {name: Contents(name, value) for name, value in attributes.items()},
        )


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
        for owner in owners:
            if owner.name not in self._starts:
                self._starts[owner.name] = _Start.of(owner)

    def began_as(self, owner: Owner, path: Path) -> str:
        contents = self._starts.get(owner.name, _Start()).contents.get(str(path[0]))
        return contents.as_text(path) if contents else ""

    def made_in_training(self, owner: Owner) -> dict[Path, Any]:
        """The attributes that were absent or empty at the start, which a resumed job has no place for yet."""
        start, made = self._starts.get(owner.name, _Start()), dict[Path, Any]()
        for name, value in owner.own_attributes().items():
            was = start.outline.get(name)
            if was is _EMPTY_DICT:
                is_made = is_a(value, dict) and bool(value) and not _is_log(value)
            elif was is None:
                is_made = value is not None
            else:  # A sum that begins as 0 becomes a tensor.
                is_made = was is not _FILLED and type(value) not in SCALARS
            if is_made:
                made[name,] = value
        return made

    def _replaced(self, owner: Owner, made: dict[Path, Any]) -> dict[Path, Any]:
        """The new values of the other attributes, or of the parts of them that have changed."""
        replaced: dict[Path, Any] = {}
        for name, contents in self._starts.get(owner.name, _Start()).contents.items():
            if name in owner.attributes and name not in owner.ignored and (name,) not in made:
                replaced |= contents.changes(owner.attributes[name])
        return replaced

    def as_at_start(self, owner: Owner) -> Owner:
        """With only the leaves that a resumed job has a place for."""
        made = self.made_in_training(owner)
        new = {*made, *self._replaced(owner, made)}
        leaves = {}
        for path, leaf in owner.leaves.items():
            if new.isdisjoint(path[:length] for length in range(1, len(path) + 1)):
                leaves[path] = leaf
        return replace(owner, leaves=leaves)

    def entries(self, owner: Owner, known: Known, obstacle: str | None) -> Entries:
        """`known` includes the owner's models that are saved as models. `obstacle` keeps mere numbers out."""
        start = self._starts.get(owner.name)
        if start is None:
            return {}
        entries, made = self._entries_of_leaves(owner, start, known), self.made_in_training(owner)
        changes = dict(made)
        for path, value in self._replaced(owner, made).items():
            if not (is_a(value, Enum) or values.is_data(value, known)):
                continue
            if values.holds_tensors(value) or start.contents[str(path[0])].had_a_tensor(path):
                entries[owner.name_of(path)] = attribute_entry(path, value)
            else:
                changes[path] = value
        made_state = [path for path in made if any(leaf[:1] == path for leaf in owner.leaves)]
        unsaved = [path for path, value in made.items() if not values.is_data(value, known)]
        if unsaved:
            obstacle = numbers.goes_with(owner.name_of(unsaved[0]))
            if made_state:
                self._warn_once(
                    f"{owner.name_of(made_state[0])} is not saved, so a resumed run makes it anew. "
                    f"{owner.name_of(unsaved[0])} was made during training, and cannot be saved. "
                    "Make that in __init__ or on_train_begin."
                )
            for path in unsaved:
                if path[0] not in owner.helpers:  # Such as a lock or a file, which is no state.
                    del changes[path]
        elif entries or made_state or any(map(known.has, owner.leaves.values())):
            return entries | self._entries_beside_tensors(owner, changes, made)
        elif start.holder() is not None and start.holder() is not owner.holders[-1]:
            obstacle = "Training has put another object in the place of the one that holds it."
        listed = [
            numbers.Change(path, value, self.began_as(owner, path), path in made) for path, value in changes.items()
        ]
        return entries | numbers.entries_of(owner, listed, obstacle)

    def _entries_beside_tensors(self, owner: Owner, changes: dict[Path, Any], made: dict[Path, Any]) -> Entries:
        entries = Entries()
        for name, value in owner.own_attributes().items():
            if owner.name_of((name,)) in self.changed and type(value) in SCALARS:
                entries[owner.name_of((name,))] = attribute_entry((name,), value)
        for path, value in changes.items():
            if path not in made and is_a(value, (str, Enum)):
                entries.setdefault(owner.name_of(path), left_out_entry(path, value, numbers.FLAG))
            elif path not in made and (obstacle := numbers.obstacle_in_set(value)):
                entries[owner.name_of(path)] = left_out_entry(path, value, obstacle)
            elif path in made or not numbers.is_a_time_stamp(value, owner):
                entries[owner.name_of(path)] = attribute_entry(path, value)
        return entries

    def _entries_of_leaves(self, owner: Owner, start: _Start, known: Known) -> Entries:
        entries = Entries()
        for path, leaf in self.as_at_start(owner).leaves.items():
            if known.has(leaf):
                continue
            if entry := self._entry_of_leaf(owner.name_of(path), leaf, start.tensors.get(path)):
                entries[owner.name_of(path)] = entry
        return entries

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


def _defaults_of(kind: type) -> dict[str, Any]:
    """A count often begins as an attribute of the class."""
    inherited = {name: value for base in reversed(kind.__mro__) for name, value in vars(base).items()}
    return {name: value for name, value in inherited.items() if type(value) in (bool, int, float)}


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
