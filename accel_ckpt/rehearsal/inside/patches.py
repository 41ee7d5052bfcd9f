"""Stand-ins that last as long as the process, which the rehearsal kills."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial, update_wrapper
from types import ModuleType
from typing import Any

from accel_ckpt.hooks.attributes import intercepted, replaced_everywhere
from accel_ckpt.hooks.imports import when_imported

_kept: list[AbstractContextManager[None]] = []


def keep(hook: AbstractContextManager[None]) -> None:
    hook.__enter__()
    _kept.append(hook)


def stand_in(target: str, handle: Callable[..., Any]) -> None:
    """For "module:function" or "module:Class.method", from when the module is imported, if it has that.

    A function's `handle` is given the original and the arguments. A method's is first given the instance.
    """
    home, _, path = target.partition(":")
    owner, _, name = path.rpartition(".")

    def hook(module: ModuleType) -> None:
        if owner and name in vars(getattr(module, owner, object)):
            keep(intercepted(getattr(module, owner), name, handle))
        elif not owner and hasattr(module, name):
            stock = getattr(module, name)
            keep(replaced_everywhere(name, stock, update_wrapper(partial(handle, stock), stock)))

    when_imported(home, hook)


def change_argument(target: str, position: int, change: Callable[[Any], Any]) -> None:
    """The argument at this position, also if it is given by name."""

    def call(stock: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
        if position < len(given):
            return stock(*given[:position], change(given[position]), *given[position + 1 :], **named)
        for name in list(inspect.signature(stock).parameters)[position : position + 1]:
            if name in named:
                named[name] = change(named[name])
        return stock(*given, **named)

    if "." in target.partition(":")[2]:
        stand_in(target, lambda _, /, *given, **named: call(*given, **named))
    else:
        stand_in(target, call)


def change_attributes(target: str, **changes: Callable[[Any], Any]) -> None:
    """Of each instance of "module:Class", whenever they are set."""
    home, _, name = target.partition(":")

    def set_attribute(instance: object, attribute: str, value: Any) -> None:
        if attribute in changes:
            value = changes[attribute](value)
        object.__setattr__(instance, attribute, value)

    when_imported(home, lambda module: setattr(getattr(module, name), "__setattr__", set_attribute))
