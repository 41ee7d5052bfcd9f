"""Stand-ins for Accelerator's methods. Each is given the options, and the method that it replaces."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from accel_ckpt import vitals
from accel_ckpt.catalog.rules import Retention
from accel_ckpt.errors import CheckpointError, first_few
from accel_ckpt.launch import adoption, engines
from accel_ckpt.launch.adoption import warn
from accel_ckpt.launch.installed_manager import InstalledManager
from accel_ckpt.location import LocalPath
from accel_ckpt.store.folder import Form, form_of
from accel_ckpt.store.remote.addresses import is_url, local_path
from accel_ckpt.store.run_folder import NAMED_AUTOMATICALLY
from accel_ckpt.training.cluster.nodes import differ_on_a_machine, here
from accel_ckpt.training.cluster.roll_call import Call
from accel_ckpt.training.config import Config
from accel_ckpt.training.found.modules import note_prepared
from accel_ckpt.training.frontends.accelerate.frontend import AccelerateFrontend
from accel_ckpt.training.frontends.attachment import attach, attached_to
from accel_ckpt.training.load.repair import clear_half_written
from accel_ckpt.training.state import steps


def init(config: Config, stock: Callable[..., None], accelerator: Any, /, *arguments: Any, **named: Any) -> None:
    stock(*arguments, **named)
    adoption.begin(config)
    attach(accelerator, steps.counting())  # Its manager is made at the first save, which needs the count.
    run = config.root or accelerator.project_dir
    if run and accelerator.is_local_main_process:  # Before the script looks for its highest `checkpoint-N`.
        clear_half_written(local_path(run))


def prepare(config: Config, stock: Callable[..., Any], accelerator: Any, /, *objects: Any, **named: Any) -> Any:
    prepared = stock(*objects, **named)
    for each in prepared if isinstance(prepared, tuple) else [prepared]:
        if isinstance(each, torch.nn.Module):
            note_prepared(each)
    return prepared


def save_state(
    config: Config, stock: Callable[..., Any], accelerator: Any, /, output_dir: Any = None, *rest: Any, **named: Any
) -> Any:
    adoption.warn_if_starting_over()
    manager = _manager(config, accelerator)
    if manager is None:
        with engines.left_alone():
            return stock(output_dir, *rest, **named)
    return manager.save_anywhere(output_dir, *rest, **named)


def load_state(
    config: Config, stock: Callable[..., Any], accelerator: Any, /, input_dir: Any = None, *rest: Any, **named: Any
) -> Any:
    vitals.tell(has_loaded=True)
    manager = _manager(config, accelerator)
    if manager:
        if source := manager.common_source(input_dir):
            return manager.load_state(*source, *rest, **named)
        warn("The ranks do not all load one checkpoint, so Accelerate loads it, without accel_ckpt's checks.")
    with engines.left_alone():
        return stock(input_dir, *rest, **named)


def _manager(config: Config, accelerator: Any) -> "_AcceleratorManager | None":
    """None where accel_ckpt cannot serve the job."""
    if isinstance(found := attached_to(accelerator), _AcceleratorManager):
        return found
    try:
        manager = _AcceleratorManager(accelerator, adoption.for_own_saves(config))
    except CheckpointError as error:
        adoption.warn_of_stock(error)
        return None
    attach(accelerator, manager)
    return manager


class _AcceleratorManager(InstalledManager[Any]):
    """Its run is the folder that the script's checkpoints turn out to go into."""

    def __init__(self, accelerator: Any, config: Config) -> None:
        self._accelerator = accelerator
        super().__init__(AccelerateFrontend(config, accelerator))

    def _save_to(self, output_dir: Any, /, *rest: Any, **named: Any) -> Path:
        self._count_for_retention(output_dir)
        return self.save_state(output_dir, *rest, **named)

    def _join_rank_0(self, output_dir: Any, folder: Path, /) -> Path:
        accelerator = self._accelerator
        if self._folders.is_automatic:
            accelerator.project_configuration.project_dir = str(folder.parents[1])
        elif accelerator.is_main_process or local_path(output_dir).absolute() != folder:
            local_path(output_dir).mkdir(parents=True, exist_ok=True)
        return folder

    def _count_for_retention(self, output_dir: Any) -> None:
        if output_dir is None or self._folders.is_automatic or self._core.config.retention == Retention():
            return
        folder = local_path(output_dir)
        if NAMED_AUTOMATICALLY.fullmatch(folder.name):
            self._folders.take_as_run(folder.parent)
        else:
            message = "No checkpoint is deleted: the `keep_*` options count only folders named checkpoint-N."
            warn(message)

    def common_source(self, input_dir: Any) -> list[Any]:
        """What this rank is to load. Nothing if not all ranks load now, or if each has named its own checkpoint."""
        self.wait_for_writing()
        if not self._do_all_load():
            return []
        if input_dir is None or is_url(input_dir):
            return [input_dir]
        own = local_path(input_dir).absolute()

        def look() -> tuple[tuple[str, str], bool]:
            return (here(), str(own.resolve())), form_of(LocalPath(own)) in (Form.COMPLETE, Form.STOCK)

        places, exist = zip(*self._cluster.agree("load_state", look, list), strict=True)
        has_one_name = len({Path(folder).name for _, folder in places}) == 1
        if all(exist):
            return [input_dir] if has_one_name and not differ_on_a_machine(places) else []
        if has_one_name and not (exist[0] and differ_on_a_machine(places)):
            return [input_dir]
        absent = first_few(folder for (_, folder), is_there in zip(places, exist, strict=True) if not is_there)
        warn(f"There is no checkpoint in {absent}, so all ranks load rank 0's {places[0][1]}.")
        return [places[0][1]]

    def _do_all_load(self) -> bool:
        """Under DDP, a rank may load by itself, to export the best one, or before the others."""
        is_sharded = any(model.backend.needs_all_ranks for model in self._frontend.models())
        return is_sharded or self._do_all_ranks_call(Call("load_state", "", self._steps.moment))
