"""Safe, fast and usable checkpoints for Accelerate and DeepSpeed training."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from accel_ckpt.errors import CheckpointError

if TYPE_CHECKING:
    from accel_ckpt.catalog.rules import Best
    from accel_ckpt.checkup.command import doctor
    from accel_ckpt.commands.convert import convert
    from accel_ckpt.commands.copy import copy
    from accel_ckpt.commands.diff import diff
    from accel_ckpt.commands.inspect import inspect
    from accel_ckpt.commands.ls import ls
    from accel_ckpt.commands.open_checkpoint import open_checkpoint
    from accel_ckpt.commands.prune.command import prune
    from accel_ckpt.commands.recover.command import recover
    from accel_ckpt.commands.rollback import rollback
    from accel_ckpt.commands.save import save
    from accel_ckpt.commands.score import score
    from accel_ckpt.commands.status import status
    from accel_ckpt.commands.verify import verify
    from accel_ckpt.commands.watch.command import watch
    from accel_ckpt.launch.install import install
    from accel_ckpt.rehearsal.command import rehearse
    from accel_ckpt.training.frontends.loop.progress import Progress
    from accel_ckpt.training.frontends.manager import CheckpointManager
    from accel_ckpt.training.frontends.trainer.callback import CheckpointCallback

__all__ = [
    "Best",
    "CheckpointCallback",
    "CheckpointError",
    "CheckpointManager",
    "Progress",
    "convert",
    "copy",
    "diff",
    "doctor",
    "inspect",
    "install",
    "ls",
    "open_checkpoint",
    "prune",
    "recover",
    "rehearse",
    "rollback",
    "save",
    "score",
    "status",
    "verify",
    "watch",
]

# Imported on first use: the command line must not pay the seconds that torch takes to import.
_HOMES = {
    "CheckpointManager": "training.frontends.manager",
    "CheckpointCallback": "training.frontends.trainer.callback",
    "Best": "catalog.rules",
    "Progress": "training.frontends.loop.progress",
    "install": "launch.install",
    "doctor": "checkup.command",
    "rehearse": "rehearsal.command",
    "prune": "commands.prune.command",
    "recover": "commands.recover.command",
    "watch": "commands.watch.command",
}
"""Any other name is a command, in the module of that name."""


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("." + _HOMES.get(name, f"commands.{name}"), __name__), name)


def __dir__() -> list[str]:
    return list(__all__)
