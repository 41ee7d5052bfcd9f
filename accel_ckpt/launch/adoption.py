"""What an unedited script is told."""

from typing import Any

from accel_ckpt.store.remote.base import without_secrets
from accel_ckpt.training.config import TEXTS, Config
from accel_ckpt.training.log import WarnOnce, logger

_warn_once = WarnOnce()
_announced: set[str] = set()


def announce(config: Config, accelerator: Any) -> None:
    shown = ", ".join(f"{name}={value}" for name, value in config.given().items() if name in TEXTS)
    if accelerator.is_main_process and shown not in _announced:
        _announced.add(shown)
        logger.info(without_secrets(f"Active: checkpoints go through accel_ckpt{f', with {shown}' * bool(shown)}."))


def warn(accelerator: Any, message: str) -> None:
    if accelerator.is_main_process:
        _warn_once(message)


def warn_of_stock(accelerator: Any, error: Exception) -> None:
    warn(accelerator, f"This job saves and loads as it would without accel_ckpt. {error}")
