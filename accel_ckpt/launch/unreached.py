"""Under `accel-ckpt run`: warns at the first optimizer step of a process that has nothing which we could serve."""

from importlib import import_module
from typing import Any

from accel_ckpt import usage
from accel_ckpt.hooks.imports import when_imported
from accel_ckpt.hooks.lifetime import Hook

_hooks: list[Hook] = []


def watch() -> None:
    when_imported("torch", _watch_steps)


def _watch_steps(torch: Any) -> None:
    def after_a_step(_: object) -> None:
        if not torch.compiler.is_compiling():
            usage.warn_of_training()

    _hooks.append(Hook(import_module("accel_ckpt.hooks.optimizers").around_steps(None, after_a_step)))


def end_watch() -> None:
    """The script has made an Accelerator, a Trainer or an engine."""
    _hooks.clear()
