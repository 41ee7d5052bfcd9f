"""`install`: every Accelerator and Trainer of this process saves and loads through accel_ckpt."""

import os
from collections.abc import Callable, Iterable
from functools import cache, wraps
from importlib import import_module
from typing import Any

from accel_ckpt.errors import UsageError, first_few
from accel_ckpt.launch.imports import when_imported
from accel_ckpt.launch.last_checkpoint import remember_answers
from accel_ckpt.launch.options import PARSERS, from_environment

_options: dict[str, Any] = {}


def install(**options: Any) -> None:
    """Makes every `Accelerator.save_state` and `load_state` go through a manager, and gives every Trainer the callback.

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
    if unknown := options.keys() - {*PARSERS, "models", "tokenizer"}:
        raise UsageError(f"install() has no option {first_few(sorted(unknown))}. It has {', '.join(PARSERS)}.")
    merged = from_environment(os.environ) | _options | options
    if options:
        import_module("accel_ckpt.launch.adoption").check(merged)
    _options.update(merged)
    _patch_when_imported()


@cache
def _patch_when_imported() -> None:
    methods = ("__init__", "save_state", "load_state")
    when_imported("accelerate.accelerator", lambda module: _patch(module.Accelerator, methods, "accelerators"))
    when_imported("transformers.trainer", lambda module: _patch(module.Trainer, ["__init__"], "trainers"))
    when_imported("transformers.trainer_utils", remember_answers)


def _patch(kind: type, methods: Iterable[str], home: str) -> None:
    """`home` is the module beside this one that has their stand-ins."""
    for method in methods:
        setattr(kind, method, _standing_in_for(getattr(kind, method), home, method.strip("_")))


def _standing_in_for(stock: Callable[..., Any], home: str, name: str) -> Callable[..., Any]:
    """Ours is imported at its first call: launchers import Accelerate too, and its own import has yet to end."""

    @wraps(stock)
    def method(self: Any, *arguments: Any, **named: Any) -> Any:
        return getattr(import_module(f"accel_ckpt.launch.{home}"), name)(_options, stock, self, *arguments, **named)

    return method
