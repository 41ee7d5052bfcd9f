"""Replaces a library's methods and attributes for a while. Those of the standard library are never touched."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from types import FunctionType, MethodType, ModuleType
from typing import Any

_ABSENT = object()
_layers: dict[tuple[int, str], dict[object, Any]] = {}
"""For each attribute that is patched: what it was, under None, and what each open block has set."""


class _PatchedMethod(partial[Any]):
    """A method that was set on one object. A deep copy or a pickle of that object gets the original method."""

    original: Callable[[], tuple[Any, ...]]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.original()


def is_stand_in(value: object) -> bool:
    return type(value) is _PatchedMethod


def _stand_in(target: Any, name: str, value: Any) -> Any:
    if isinstance(target, ModuleType) or not isinstance(value, FunctionType | MethodType | partial):
        return value
    before, stand_in = vars(target).get(name), _PatchedMethod(value)
    if before is None:
        stand_in.original = lambda: (getattr, (target, name))  # The copy has no attributes yet, so this is its class's.
    else:
        stand_in.original = lambda: (partial, (before,))
    return stand_in


@contextmanager
def patched(target: Any, **attributes: Any) -> Iterator[None]:
    """Sets attributes on one object or module for the length of the block. Its class stays as it is."""
    with ExitStack() as stack:
        for name, value in attributes.items():
            stack.enter_context(_patched(target, name, value))
        yield


@contextmanager
def _patched(target: Any, name: str, value: Any) -> Iterator[None]:
    """Patches are kept as layers, because blocks in two threads may end in any order."""
    own, key, block = vars(target), (id(target), name), object()
    layers = _layers.setdefault(key, {None: own.get(name, _ABSENT)})
    own[name] = layers[block] = _stand_in(target, name, value)
    try:
        yield
    finally:
        del layers[block]
        newest = next(reversed(layers.values()))
        if newest is _ABSENT:
            own.pop(name, None)
        else:
            own[name] = newest
        if len(layers) == 1:
            del _layers[key]


def is_set_by_others(target: Any, name: str) -> bool:
    """Whether the object has this attribute in its own `__dict__`, and not from a patch of ours."""
    layers = _layers.get((id(target), name), {None: vars(target).get(name, _ABSENT)})
    return layers[None] is not _ABSENT


@contextmanager
def intercepted(kind: type, name: str, handle: Callable[..., Any]) -> Iterator[None]:
    """Sends calls of a method that the class defines to `handle(instance, method, ...)`, with the method bound."""
    stock, is_active = vars(kind)[name], True

    @wraps(stock)
    def method(self: Any, /, *given: Any, **named: Any) -> Any:
        bound = stock.__get__(self, type(self))
        if is_active:
            return handle(self, bound, *given, **named)
        return bound(*given, **named)

    setattr(kind, name, method)
    try:
        yield
    finally:
        is_active = False
        if vars(kind).get(name) is method:  # Else someone has wrapped ours since, which now only passes calls on.
            setattr(kind, name, stock)


@contextmanager
def replaced_everywhere(name: str, stock: Any, replacement: Any) -> Iterator[None]:
    """Replaces a function in every module that has it under this name, as after `from library import name`."""
    _rebind(name, stock, replacement)
    try:
        yield
    finally:
        _rebind(name, replacement, stock)


def _rebind(name: str, old: Any, new: Any) -> None:
    for module in list(sys.modules.values()):
        if isinstance(module, ModuleType) and object.__getattribute__(module, "__dict__").get(name) is old:
            setattr(module, name, new)
