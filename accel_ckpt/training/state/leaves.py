"""Takes a batch apart, in an order that is the same in every process."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

_DEPTH = 8


def leaves(value: Any, depth: int = _DEPTH) -> Iterator[Any]:
    """What lies in its containers and data classes, with the keys."""
    if depth and isinstance(value, Mapping):
        for key in sorted(value, key=str):  # Their order may come from a set.
            yield from leaves((key, value[key]), depth - 1)
    elif depth and isinstance(value, list | tuple | deque):
        for item in value:
            yield from leaves(item, depth - 1)
    elif depth and is_dataclass(value):
        yield from leaves([getattr(value, each.name, None) for each in fields(value)], depth - 1)
    else:
        yield value
