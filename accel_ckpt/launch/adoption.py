"""What all unedited scripts have in common, and what they are told."""

import os
from dataclasses import replace

from accel_ckpt import vitals
from accel_ckpt.errors import first_few
from accel_ckpt.store.remote.base import without_secrets
from accel_ckpt.training.cluster.ranks import own_rank
from accel_ckpt.training.config import OPTIONS, TEXTS, Config
from accel_ckpt.training.log import WarnOnce, logger

_warn_once = WarnOnce()
_announced: set[str] = set()


def begin(config: Config) -> None:
    """The script has made an Accelerator or an engine."""
    shown = ", ".join(f"{name}={value}" for name, value in config.given().items() if name in TEXTS)
    if own_rank() == 0 and shown not in _announced:
        _announced.add(shown)
        logger.info(without_secrets(f"Active: checkpoints go through accel_ckpt{f', with {shown}' * bool(shown)}."))
    if vitals.FOLDER in os.environ:
        from accel_ckpt.launch import pulse  # It needs Linux.

        pulse.begin()


def for_own_saves(config: Config) -> Config:
    """The options that hold for a script which makes its own calls to save and to load."""
    unused = [name for name in config.given() if OPTIONS[name]["needs_a_loop"]]
    asked = [name for name in unused if name != "resume" or vitals.FOLDER not in os.environ]  # `--restarts` implies it.
    if asked:
        names = first_few(f"`{name}`" for name in asked)
        warn(
            f"This script decides itself when to save and what to load, and gives no metrics, so {names} had no effect."
        )
    return replace(config, **{name: getattr(Config, name) for name in ("root", *unused)})


def warn_if_starting_over() -> None:
    """Call it at a save that the script makes itself."""
    if vitals.is_starting_over():
        warn(
            "This restart has loaded no checkpoint, so it trains from the beginning and saves over those of the last "
            "attempt. A script that saves by itself must also load its newest checkpoint by itself."
        )


def warn(message: str) -> None:
    if own_rank() == 0:
        _warn_once(message)


def warn_of_stock(error: Exception) -> None:
    warn(f"This job saves and loads as it would without accel_ckpt. {error}")
