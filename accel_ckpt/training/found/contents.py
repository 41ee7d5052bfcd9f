"""Tells what training has changed in an attribute: its value, or what its lists, dicts and sets hold."""

from collections import deque
from collections.abc import Iterator
from enum import Enum, auto
from itertools import islice
from typing import Any

import numpy as np
import torch

from accel_ckpt.training.found.values import mark_of_set
from accel_ckpt.training.found.walk import (
    CONTAINER_DEPTH,
    MOST_ITEMS,
    SCALARS,
    Path,
    is_a,
    is_array,
    is_plain_set,
    is_sequence,
)


class _Kind(Enum):
    TENSOR = auto()
    """Or an array. A mark tells whether its values have changed."""
    NAMES = auto()
    """A dict whose keys are names. One that is added is a change of its own."""
    OBJECT = auto()


class Contents:
    """Of one attribute, as they were when this was made."""

    def __init__(self, attribute: str, value: Any) -> None:
        self._top: Path = (attribute,)
        self._was = dict(islice(_outlines(self._top, value), MOST_ITEMS + 1))
        if len(self._was) > MOST_ITEMS:
            self._was = {}

    def changes(self, value: Any) -> dict[Path, Any]:
        """The outermost parts that are not as they were, but for logs."""
        if not self._was:
            return {}
        return dict(self._changes(self._top, value))

    def had_a_tensor(self, path: Path) -> bool:
        return _Kind.TENSOR in self._within(path)

    def as_text(self, path: Path) -> str:
        """What was at this place, the same in every process."""
        return repr(self._within(path))

    def _changes(self, path: Path, value: Any) -> Iterator[tuple[Path, Any]]:
        if path in self._was and self._was[path] == _outline(value):
            for inner, item in _items(path, value):
                yield from self._changes(inner, item)
        elif not (is_log(value) or _Kind.OBJECT in self._within(path)):
            yield path, value  # Never in place of an object, to which others may refer.

    def _within(self, path: Path) -> list[object]:
        if path not in self._was:
            return []
        if type(self._was[path]) is not tuple and self._was[path] is not _Kind.NAMES:
            return [self._was[path]]
        return [outline for inner, outline in self._was.items() if inner[: len(path)] == path]


def _outlines(path: Path, value: Any) -> Iterator[tuple[Path, object]]:
    yield path, _outline(value)
    for inner, item in _items(path, value):
        yield from _outlines(inner, item)


def _outline(value: Any) -> object:
    if type(value) in SCALARS or is_a(value, Enum):
        return value
    if is_a(value, np.number):
        return value.item()
    if is_a(value, torch.Tensor) or is_array(value):
        return _Kind.TENSOR
    if is_sequence(value):
        return list, len(value)
    if is_plain_set(value):
        return mark_of_set(value)
    if is_a(value, dict):
        if _has_names(value):
            return _Kind.NAMES
        return dict, len(value)
    return _Kind.OBJECT


def _items(path: Path, value: Any) -> Iterator[tuple[Path, Any]]:
    if len(path) > CONTAINER_DEPTH:
        return
    if is_sequence(value):
        for index, item in enumerate(list(value)):
            yield (*path, index), item
    elif is_a(value, dict):
        for key, item in list(dict.items(value)):
            if type(key) in (str, int):
                yield (*path, key), item


def _has_names(held: dict[Any, Any]) -> bool:
    return all(type(key) is str for key in dict.keys(held))


def is_log(value: Any, depth: int = CONTAINER_DEPTH) -> bool:
    """It can grow without end, and has a figure or a record for each step. A list of whole tensors is none."""
    if is_a(value, dict):
        return not depth or not _has_names(value) or any(is_log(item, depth - 1) for item in dict.values(value))
    if type(value) is list or (type(value) is deque and value.maxlen is None):
        return not any(map(_is_more_than_a_figure, list(value)))
    return False


def _is_more_than_a_figure(value: Any) -> bool:
    return is_a(value, torch.nn.Module) or (is_a(value, torch.Tensor) and value.numel() > 1)
