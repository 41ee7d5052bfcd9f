"""Hearing of each optimizer's steps, through one pair of torch's global hooks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from accel_ckpt.hooks.lifetime import shared

Listener = Callable[[Any], None]
_listeners: list[tuple[Listener | None, Listener | None]] = []


@contextmanager
def around_steps(before: Listener | None, after: Listener | None) -> Iterator[None]:
    """Each is called with the optimizer."""
    hook = shared(_registered)
    _listeners.append((before, after))
    try:
        yield
    finally:
        _listeners.remove((before, after))
        del hook


@contextmanager
def _registered() -> Iterator[None]:
    with register_optimizer_step_pre_hook(_before), register_optimizer_step_post_hook(_after):
        yield


def _before(optimizer: Any, *_: object) -> None:
    for listener, _after_it in tuple(_listeners):
        if listener:
            listener(optimizer)


def _after(optimizer: Any, *_: object) -> None:
    for _before_it, listener in tuple(_listeners):
        if listener:
            listener(optimizer)
