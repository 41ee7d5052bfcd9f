"""The plain objects that a module holds, such as a running mean, in whose attributes it may keep state."""

import weakref
from collections.abc import Iterator
from typing import Any

from accel_ckpt.training.found.libraries import WITHOUT_HELPERS
from accel_ckpt.training.found.walk import SCALARS, Path, is_a, is_helper, is_sequence

_MOST_ITEMS, _LONGEST_PATH = 64, 3


def helpers_in(path: Path, value: Any) -> Iterator[tuple[Path, object]]:
    """The value itself, or those in its small lists and dicts."""
    if type(value) in SCALARS or len(path) > _LONGEST_PATH:
        return
    if is_searched(value):
        yield path, value
    elif (is_a(value, dict) or is_sequence(value)) and len(value) <= _MOST_ITEMS:
        for key, item in list(dict.items(value) if is_a(value, dict) else enumerate(value)):
            if type(key) in (str, int):
                yield from helpers_in((*path, key), item)


def is_searched(value: object) -> bool:
    """What is opened and closed, as a writer or a timer is, belongs to one process."""
    kind = type(value)
    if not is_helper(value) or hasattr(kind, "close") or hasattr(kind, "__exit__"):
        return False
    return WITHOUT_HELPERS.isdisjoint(str(base.__module__).partition(".")[0] for base in kind.__mro__)


class Identity:
    """Stands for a helper. Another of its class may take its place, if nothing else refers to the first."""

    def __init__(self, helper: object) -> None:
        self._kind, self._address = type(helper), id(helper)
        self._reference = weakref.ref(helper) if self._kind.__weakrefoffset__ else None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Identity) or other._kind is not self._kind:
            return False
        return other._address == self._address or self._is_freed() or other._is_freed()

    def _is_freed(self) -> bool:
        return self._reference is not None and self._reference() is None

    def __repr__(self) -> str:
        return repr(self._kind.__name__)
