"""What the stand-ins for Accelerator's and Trainer's methods share."""

from collections.abc import Container, Mapping
from dataclasses import fields
from typing import Any

from accel_ckpt.catalog.rules import Retention
from accel_ckpt.store.remote.base import without_secrets
from accel_ckpt.training.config import Config, require_hyperparameters
from accel_ckpt.training.log import WarnOnce, logger

Options = Mapping[str, Any]
RETENTION = [field.name for field in fields(Retention)]
warn_once = WarnOnce()
_announced: set[str] = set()


def only(options: Options, names: Container[str]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in names}


def check(options: Options) -> None:
    Config(**only(options, [field.name for field in fields(Config)]), retention=Retention(**only(options, RETENTION)))
    require_hyperparameters(options.get("hyperparameters", "checkpoint"))


def announce(options: Options, accelerator: Any) -> None:
    shown = ", ".join(f"{name}={value}" for name, value in options.items() if name not in ("models", "tokenizer"))
    if accelerator.is_main_process and shown not in _announced:
        _announced.add(shown)
        logger.info(without_secrets(f"Active: checkpoints go through accel_ckpt{f', with {shown}' * bool(shown)}."))


def warn(accelerator: Any, message: str) -> None:
    if accelerator.is_main_process:
        warn_once(message)


def warn_of_stock(accelerator: Any, error: Exception) -> None:
    warn(accelerator, f"This job saves and loads as it would without accel_ckpt. {error}")
