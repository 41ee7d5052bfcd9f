"""Stand-ins for Accelerator's methods. Each is given the options, and the method that it replaces."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from accel_ckpt.errors import CheckpointError, DifferentFoldersError, first_few
from accel_ckpt.launch.adoption import RETENTION, Options, announce, only, warn, warn_of_stock
from accel_ckpt.launch.housekeeping import wait_before_housekeeping
from accel_ckpt.store.remote.addresses import is_url, local_path
from accel_ckpt.store.run_folder import NAMED_AUTOMATICALLY
from accel_ckpt.training.frontends.accelerate.manager import CheckpointManager
from accel_ckpt.training.load.repair import clear_half_written

_FOR_TRAINER = ("every_steps", "every_minutes", "keep_best", "resume", "hyperparameters")
_MANAGER = "_accel_ckpt_manager"


def init(options: Options, stock: Callable[..., None], accelerator: Any, /, *arguments: Any, **named: Any) -> None:
    stock(accelerator, *arguments, **named)
    announce(options, accelerator)
    run = options.get("root") or accelerator.project_dir
    if run and accelerator.is_local_main_process:  # Before the script looks for its highest `checkpoint-N`.
        clear_half_written(local_path(run))


def save_state(
    options: Options, stock: Callable[..., Any], accelerator: Any, /, output_dir: Any = None, *rest: Any, **named: Any
) -> Any:
    if (manager := _manager(options, accelerator, output_dir)) is None:
        return stock(accelerator, output_dir, *rest, **named)
    folder = _save(manager, accelerator, output_dir, *rest, **named)
    if options.get("background"):
        wait_before_housekeeping(folder, manager._core.saver.wait_for_writing)
    return folder


def _save(manager: CheckpointManager, accelerator: Any, output_dir: Any, /, *rest: Any, **named: Any) -> Path:
    try:
        return manager.save_state(output_dir, *rest, **named)
    except DifferentFoldersError as error:
        folder = error.folders[0]
    warn(accelerator, "The ranks save to different folders, so each checkpoint goes, whole, into rank 0's.")
    if accelerator.is_main_process or local_path(output_dir).name != Path(folder).name:
        local_path(output_dir).mkdir(parents=True, exist_ok=True)  # The script may put files of its own there.
    return manager.save_state(folder, *rest, **named)


def load_state(
    options: Options, stock: Callable[..., Any], accelerator: Any, /, input_dir: Any = None, *rest: Any, **named: Any
) -> Any:
    if (manager := _manager(options, accelerator, None)) is None:
        return stock(accelerator, input_dir, *rest, **named)
    if input_dir is not None and not is_url(input_dir):
        own = local_path(input_dir).absolute()
        first = manager._cluster.on_first("load_state", lambda: own)
        input_dir = input_dir if first.name == own.name else first
    return manager.load_state(input_dir, *rest, **named)


def _manager(options: Options, accelerator: Any, saving_to: Any) -> CheckpointManager | None:
    """None where accel_ckpt cannot serve the job."""
    if _MANAGER not in vars(accelerator):
        setattr(accelerator, _MANAGER, _new_manager(options, accelerator))
    manager: CheckpointManager | None = getattr(accelerator, _MANAGER)
    if manager and saving_to is not None and only(options, RETENTION) and not manager._folders.is_automatic:
        folder = local_path(saving_to)
        if NAMED_AUTOMATICALLY.fullmatch(folder.name):
            manager._folders.take_as_run(folder.parent)
        else:
            warn(accelerator, "No checkpoint is deleted: the `keep_*` options count only folders named checkpoint-N.")
    return manager


def _new_manager(options: Options, accelerator: Any) -> CheckpointManager | None:
    if unused := only(options, _FOR_TRAINER):
        message = "This script decides itself when to save and what to load, and gives no metrics, so {} had no effect."
        warn(accelerator, message.format(first_few(f"`{name}`" for name in unused)))
    own = only(options, inspect.signature(CheckpointManager).parameters.keys() - {"root", *_FOR_TRAINER})
    try:
        manager = _ForAnyFolder(accelerator, **own)
        manager._core.require_savable()
    except CheckpointError as error:
        warn_of_stock(accelerator, error)
        return None
    return manager


class _ForAnyFolder(CheckpointManager):
    """Its run is the folder that the script's checkpoints turn out to go into."""

    _needs_a_run_at_once = False
