"""Finds the parts of a dataset, a collator or a sampler that have random generators of their own, as transforms do."""

import weakref
from collections import deque
from collections.abc import Iterator
from functools import partial
from types import MethodType, ModuleType
from typing import Any

from torch.utils.data import Dataset, Sampler

from accel_ckpt.training.state import rng

_WITHOUT_PARTS = (str, int, float, type, ModuleType, *weakref.ProxyTypes)
_MOST_ITEMS = 1000
"""A container with more holds the data itself."""
_MOST_VISITS, _MOST_FOUND = 20_000, 64
"""The state of each one found is taken with every batch."""


def parts_with_generators(tops: dict[str, Any]) -> dict[str, Any]:
    """By their place, nearest first, and without the `tops` themselves."""
    found: dict[str, Any] = {}
    seen = set(map(id, tops.values()))
    waiting = deque((place, _parts_of(top)) for place, top in tops.items())
    while waiting and len(seen) < _MOST_VISITS:
        outer, parts = waiting.popleft()
        for name, part in parts:
            if id(part) in seen or issubclass(type(part), _WITHOUT_PARTS):
                continue
            seen.add(id(part))
            if rng.generators_of(part) and len(found) < _MOST_FOUND and not _is_a_mere_iterable(part):
                found[f"{outer}.{name}"] = part
            if callable(part) or isinstance(part, Dataset | dict | list | tuple):  # Not a Trainer, say.
                waiting.append((f"{outer}.{name}", _parts_of(part)))
    return found


def samplers_in(batcher: Any) -> dict[str, Any]:
    """By their place: a batch sampler, and the samplers that it draws from."""
    found, seen = [("batches", batcher)], {id(batcher)}
    for outer, holder in found:
        for name, part in _parts_of(holder):
            is_a_sampler = issubclass(type(part), Sampler) or "sampler" in str(name)
            if is_a_sampler and id(part) not in seen and len(found) < _MOST_FOUND:
                seen.add(id(part))
                found.append((f"{outer}.{name}", part))
    return dict(found)


def _is_a_mere_iterable(part: Any) -> bool:
    """Such as a loader, a sampler or a stage of a `datasets` stream, whose generators are restored with the order."""
    return hasattr(type(part), "__iter__") and not (callable(part) or isinstance(part, Dataset))


def _parts_of(value: Any) -> Iterator[tuple[object, Any]]:
    if isinstance(value, dict | list | tuple):
        if len(value) <= _MOST_ITEMS:
            yield from dict.items(value) if isinstance(value, dict) else enumerate(value)
    elif isinstance(value, MethodType):
        yield "self", value.__self__
    elif isinstance(value, partial):
        yield from {"func": value.func, "args": value.args, "keywords": value.keywords}.items()
    else:
        yield from getattr(value, "__dict__", {}).items()
