"""The Accelerator's methods that close its trackers or free its models. They wait for a background save."""

import weakref
from collections.abc import Callable
from typing import Any

from accelerate import Accelerator

from accel_ckpt.hooks.attributes import intercepted
from accel_ckpt.hooks.lifetime import shared
from accel_ckpt.training.save.pipeline import Saver

_savers = weakref.WeakSet[Saver]()


def wait_before_the_end(saver: Saver) -> None:
    if saver.pending.hooks:
        _savers.add(saver)
        saver.pending.hooks.update(
            shared(intercepted, Accelerator, name, _wait) for name in ("end_training", "free_memory")
        )


def _wait(_: object, stock: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
    for saver in list(_savers):
        saver.wait_for_writing()
    return stock(*given, **named)
