"""Calls listeners before and after every optimizer's step, through one pair of torch's global hooks."""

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


def _before(optimizer: Any, *_arguments: object) -> None:
    for before, _ in tuple(_listeners):
        if before:
            before(optimizer)


def _after(optimizer: Any, *_arguments: object) -> None:
    for _, after in tuple(_listeners):
        if after:
            after(optimizer)
