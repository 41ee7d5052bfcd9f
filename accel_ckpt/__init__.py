"""Safe, fast and usable checkpoints for Accelerate and DeepSpeed training."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import CheckpointError

if TYPE_CHECKING:
    from .operations.convert import convert
    from .operations.copy import copy
    from .operations.diff import diff
    from .operations.inspect import inspect
    from .operations.ls import ls
    from .operations.reading import open_checkpoint
    from .operations.recovery.recover import recover
    from .operations.verify import verify
    from .store.retention import Best
    from .training.callback import CheckpointCallback
    from .training.manager import CheckpointManager, Progress

__all__ = [
    "Best",
    "CheckpointCallback",
    "CheckpointError",
    "CheckpointManager",
    "Progress",
    "convert",
    "copy",
    "diff",
    "inspect",
    "ls",
    "open_checkpoint",
    "recover",
    "verify",
]

# Imported on first use: the command line must not pay the seconds that torch takes to import.
_HOMES = {
    "CheckpointManager": "training.manager",
    "CheckpointCallback": "training.callback",
    "Best": "store.retention",
    "Progress": "training.manager",
    "ls": "operations.ls",
    "convert": "operations.convert",
    "copy": "operations.copy",
    "diff": "operations.diff",
    "inspect": "operations.inspect",
    "open_checkpoint": "operations.reading",
    "recover": "operations.recovery.recover",
    "verify": "operations.verify",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return list(__all__)
