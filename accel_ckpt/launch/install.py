"""`install`: every Accelerator, Trainer and DeepSpeed engine of this process saves and loads through accel_ckpt."""

import os
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from types import ModuleType
from typing import Any

from accel_ckpt.errors import UsageError, first_few
from accel_ckpt.hooks.attributes import intercepted
from accel_ckpt.hooks.imports import when_imported
from accel_ckpt.hooks.lifetime import Hook
from accel_ckpt.launch import unreached
from accel_ckpt.launch.last_checkpoint import remembering_answers
from accel_ckpt.launch.options import from_environment
from accel_ckpt.training.config import OPTIONS, Config

_options: dict[str, Any] = {}
_hooks: list[Hook] = []
"""They stay for the life of the process."""


def install(**options: Any) -> None:
    """Makes every `Accelerator.save_state` and `load_state` go through a manager, and gives every Trainer the callback.

    So do `save_checkpoint` and `load_checkpoint` of a DeepSpeed engine, where the script calls them itself.

    Call it before the Trainer is made. A second call adds its options to those of the first. A `CheckpointManager` or
    `CheckpointCallback` that the script makes itself keeps its own options.

    Args:
        **options: Those of `CheckpointManager` and `CheckpointCallback`, and `resume=True`, with which a Trainer goes
            on from its newest checkpoint though the script does not ask for that. The `ACCEL_CKPT_*` variables, such
            as `ACCEL_CKPT_KEEP_LAST`, give their defaults.

    Raises:
        ValueError: An option is unknown, or has a wrong value.

    Example:
        >>> accel_ckpt.install(background=True, mirror="s3://bucket/run")
        >>> framework.main()
    """
    if unknown := options.keys() - OPTIONS.keys():
        raise UsageError(f"install() has no option {first_few(sorted(unknown))}. It has {', '.join(OPTIONS)}.")
    merged = from_environment(os.environ) | _options | options
    Config(**merged)
    _options.update(merged)
    _hook_when_imported()


@cache
def _hook_when_imported() -> None:
    when_imported("accelerate.accelerator", _hook_accelerator)
    when_imported("deepspeed.runtime.engine", _hook_engine)
    when_imported("transformers.trainer", _hook_trainer)
    when_imported("transformers.trainer_utils", lambda module: _hooks.append(Hook(remembering_answers(module))))


def _hook_accelerator(module: ModuleType) -> None:
    _hook(module.Accelerator, "accelerators", "__init__", "prepare", "save_state", "load_state")


def _hook_engine(module: ModuleType) -> None:
    _hook(module.DeepSpeedEngine, "engines", "__init__", "save_checkpoint", "load_checkpoint")


def _hook_trainer(module: ModuleType) -> None:
    _hook(module.Trainer, "trainers", "__init__")


def _hook(kind: type, home: str, *methods: str) -> None:
    for method in methods:
        _hooks.append(Hook(intercepted(kind, method, partial(_call, home, method.strip("_")))))


def _call(home: str, name: str, instance: Any, stock: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
    """Ours is imported at its first call: launchers import Accelerate too, and its own import has yet to end."""
    unreached.end_watch()
    stand_in = getattr(import_module(f"accel_ckpt.launch.{home}"), name)
    return stand_in(Config(**_options), stock, instance, *given, **named)
