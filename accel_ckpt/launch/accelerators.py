"""Stand-ins for Accelerator's methods. Each is given the options, and the method that it replaces."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from accel_ckpt.errors import CheckpointError, DifferentFoldersError, first_few
from accel_ckpt.launch.adoption import RETENTION, Options, announce, only, warn, warn_of_stock
from accel_ckpt.launch.housekeeping import wait_before_housekeeping
from accel_ckpt.location import LocalPath
from accel_ckpt.store.folder import Form, form_of
from accel_ckpt.store.remote.addresses import is_url, local_path
from accel_ckpt.store.run_folder import NAMED_AUTOMATICALLY
from accel_ckpt.training import script_handlers
from accel_ckpt.training.cluster.nodes import differ_on_a_machine, here
from accel_ckpt.training.cluster.roll_call import Call
from accel_ckpt.training.frontends.accelerate.manager import CheckpointManager
from accel_ckpt.training.load.repair import clear_half_written

_FOR_TRAINER = ("every_steps", "every_minutes", "keep_best", "resume", "hyperparameters")
_MANAGER = "_accel_ckpt_manager"


def init(options: Options, stock: Callable[..., None], accelerator: Any, /, *arguments: Any, **named: Any) -> None:
    stock(accelerator, *arguments, **named)
    announce(options, accelerator)
    if options.get("background"):
        script_handlers.remember_replaced()
    run = options.get("root") or accelerator.project_dir
    if run and accelerator.is_local_main_process:  # Before the script looks for its highest `checkpoint-N`.
        clear_half_written(local_path(run))


def save_state(
    options: Options, stock: Callable[..., Any], accelerator: Any, /, output_dir: Any = None, *rest: Any, **named: Any
) -> Any:
    if (manager := _manager(options, accelerator, output_dir)) is None:
        return stock(accelerator, output_dir, *rest, **named)
    folder = _save(options, manager, accelerator, output_dir, *rest, **named)
    if options.get("background"):
        wait_before_housekeeping(folder, manager._core.saver.wait_for_writing)
        if script_handlers.is_running():  # Its next step may be to have the job requeued.
            manager._core.saver.wait_for_writing()
    return folder


def _save(
    options: Options, manager: CheckpointManager, accelerator: Any, output_dir: Any, /, *rest: Any, **named: Any
) -> Path:
    try:
        return manager.save_state(output_dir, *rest, **named)
    except DifferentFoldersError as error:
        folder = error.folders[0]
    warn(accelerator, "The ranks save to different folders, so each checkpoint goes, whole, into rank 0's.")
    if manager._folders.is_automatic:
        accelerator.project_configuration.project_dir = str(Path(folder).parents[1])
    elif accelerator.is_main_process or local_path(output_dir).absolute() != Path(folder):
        local_path(output_dir).mkdir(parents=True, exist_ok=True)  # The script may put files of its own there.
    _count_for_retention(options, manager, folder)
    return manager.save_state(folder, *rest, **named)


def load_state(
    options: Options, stock: Callable[..., Any], accelerator: Any, /, input_dir: Any = None, *rest: Any, **named: Any
) -> Any:
    if (manager := _manager(options, accelerator, None)) is None:
        return stock(accelerator, input_dir, *rest, **named)
    manager._core.saver.wait_for_writing()
    if _do_all_load(manager) and (source := _common_source(manager, input_dir)):
        return manager.load_state(*source, *rest, **named)
    warn(accelerator, "The ranks do not all load one checkpoint, so Accelerate loads it, without accel_ckpt's checks.")
    return stock(accelerator, input_dir, *rest, **named)


def _do_all_load(manager: CheckpointManager) -> bool:
    """Under DDP, rank 0 may load by itself, to export the best one, or before the others."""
    is_sharded = any(model.backend.needs_all_ranks for model in manager._frontend.models())
    if is_sharded or not manager._roll_call:
        return True
    with manager._roll_call.taken(manager._cluster, Call("load_state", manager._steps.moment), "load_state") as call:
        return call.state == "together"


def _common_source(manager: CheckpointManager, input_dir: Any) -> list[Any]:
    """What this rank is to load, or nothing if each has named a checkpoint of its own."""
    if input_dir is None or is_url(input_dir):
        return [input_dir]
    own = local_path(input_dir).absolute()

    def look() -> tuple[tuple[str, str], bool]:
        return (here(), str(own.resolve())), form_of(LocalPath(own)) in (Form.COMPLETE, Form.STOCK)

    places, exist = zip(*manager._cluster.agree("load_state", look, list), strict=True)
    has_one_name = len({Path(folder).name for _, folder in places}) == 1
    if all(exist):
        return [input_dir] if has_one_name and not differ_on_a_machine(places) else []
    if has_one_name and not (exist[0] and differ_on_a_machine(places)):
        return [input_dir]
    absent = first_few(folder for (_, folder), is_there in zip(places, exist, strict=True) if not is_there)
    warn(manager._accelerator, f"There is no checkpoint in {absent}, so all ranks load rank 0's {places[0][1]}.")
    return [places[0][1]]


def _manager(options: Options, accelerator: Any, saving_to: Any) -> CheckpointManager | None:
    """None where accel_ckpt cannot serve the job."""
    if _MANAGER not in vars(accelerator):
        setattr(accelerator, _MANAGER, _new_manager(options, accelerator))
    manager: CheckpointManager | None = getattr(accelerator, _MANAGER)
    if manager and saving_to is not None:
        _count_for_retention(options, manager, saving_to)
    return manager


def _count_for_retention(options: Options, manager: CheckpointManager, saving_to: Any) -> None:
    if only(options, RETENTION) and not manager._folders.is_automatic:
        if NAMED_AUTOMATICALLY.fullmatch((folder := local_path(saving_to)).name):
            manager._folders.take_as_run(folder.parent)
        else:
            message = "No checkpoint is deleted: the `keep_*` options count only folders named checkpoint-N."
            warn(manager._accelerator, message)


def _new_manager(options: Options, accelerator: Any) -> CheckpointManager | None:
    if unused := only(options, _FOR_TRAINER):
        message = "This script decides itself when to save and what to load, and gives no metrics, so {} had no effect."
        warn(accelerator, message.format(first_few(f"`{name}`" for name in unused)))
    own = only(options, inspect.signature(CheckpointManager).parameters.keys() - {"root", *_FOR_TRAINER})
    try:
        manager = _ForAnyFolder(accelerator, **own)
        manager._core.require_savable()
        manager._core.saver.needs_one_path = True
    except CheckpointError as error:
        warn_of_stock(accelerator, error)
        return None
    return manager


class _ForAnyFolder(CheckpointManager):
    """Its run is the folder that the script's checkpoints turn out to go into."""

    _needs_a_run_at_once = False

    def __reduce__(self) -> tuple[Any, ...]:
        """An Accelerator can be pickled. Its copy gets no manager."""
        return type(None), ()
