"""A state dict may refer to other objects of the job, as a scheduler inside a scheduler does to the optimizer.

Unpickling gives copies of those, which would then be stepped in place of the real ones. The live state dict shows where
the references were, so the files stay as stock writes them.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import MethodType
from typing import Any

import torch

from accel_ckpt.hooks.attributes import patched

_DEPTH = 8


@contextmanager
def keeping_references(statefuls: Iterable[Any], identities: set[int]) -> Iterator[None]:
    """Inside the block, the `statefuls` are loaded with references to the objects with these `identities`."""

    def load(stateful: Any, stock: Any, saved: Any, /, *given: Any, **named: Any) -> Any:
        if _holds_objects(saved, _DEPTH):
            saved = _Relinker(identities).relinked(saved, stateful.state_dict(), _DEPTH)
        return stock(saved, *given, **named)

    with ExitStack() as stack:
        for stateful in {id(each): each for each in statefuls}.values():
            if hasattr(stateful, "__dict__") and hasattr(stateful, "load_state_dict"):
                stack.enter_context(
                    patched(stateful, load_state_dict=partial(load, stateful, stateful.load_state_dict))
                )
        yield


def _holds_objects(state: Any, depth: int) -> bool:
    """Most hold none, and an object may have no state dict to ask for before it is loaded."""
    if isinstance(state, dict | list | tuple):
        parts = state.values() if isinstance(state, dict) else state
        return depth > 0 and any(_holds_objects(part, depth - 1) for part in parts)
    return type(state) is not torch.Tensor and hasattr(state, "__dict__")


class _Relinker:
    def __init__(self, identities: set[int]) -> None:
        self._identities = identities
        self._live: dict[int, tuple[Any, Any]] = {}
        """By the identity of a copy: the copy, and the live object that takes its place."""
        self._links = 0

    def relinked(self, saved: Any, live: Any, depth: int) -> Any:
        if id(saved) in self._live:
            self._links += 1
            return self._live[id(saved)][1]
        if type(saved) is not type(live) or not depth:
            return saved
        if id(live.__self__ if isinstance(live, MethodType) else live) in self._identities:
            self._live[id(saved)] = saved, live
            self._links += 1
            return live
        if isinstance(saved, dict):
            for key in saved:
                saved[key] = self.relinked(saved[key], live.get(key), depth - 1)
        elif isinstance(saved, list):
            saved[: len(live)] = [self.relinked(*pair, depth - 1) for pair in zip(saved, live, strict=False)]
        elif type(saved) is tuple and len(saved) == len(live):
            return tuple(self.relinked(*pair, depth - 1) for pair in zip(saved, live, strict=True))
        elif isinstance(getattr(saved, "__dict__", None), dict) and not isinstance(saved, torch.Tensor):
            return self._in_the_live_object(saved, live, depth)
        return saved

    def _in_the_live_object(self, saved: Any, live: Any, depth: int) -> Any:
        """One that refers to the job's objects is part of the job, and the script may hold it too."""
        before = self._links
        self.relinked(vars(saved), vars(live), depth - 1)
        if self._links == before:
            return saved
        vars(live).update(vars(saved))
        self._live[id(saved)] = saved, live
        return live
