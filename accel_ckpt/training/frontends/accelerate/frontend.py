"""A job that runs on an Accelerator."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from accel_ckpt.catalog.retention import StockLimit
from accel_ckpt.errors import CheckpointError, first_few
from accel_ckpt.training.backends.base import innermost
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.checkpointer import Checkpointer
from accel_ckpt.training.config import Config
from accel_ckpt.training.frontends.accelerate.endings import wait_before_the_end
from accel_ckpt.training.frontends.accelerate.hooks import SaveHooks, run_load_hooks
from accel_ckpt.training.frontends.accelerate.internals import Prepared, prepared_by, require_libraries
from accel_ckpt.training.frontends.accelerate.parts import owners_name
from accel_ckpt.training.frontends.accelerate.project import ProjectFolders, names_automatically, refuse_if_taken
from accel_ckpt.training.frontends.accelerate.reading import Reading
from accel_ckpt.training.frontends.accelerate.writing import Writing
from accel_ckpt.training.frontends.accelerators import require_supported, runtime_of
from accel_ckpt.training.frontends.loop.frontend import LoopFrontend
from accel_ckpt.training.load.plan import LoadOptions, LoadPlan
from accel_ckpt.training.runtime import Runtime
from accel_ckpt.training.save.costs import takes_any_figures
from accel_ckpt.training.save.parts import SaveInfo
from accel_ckpt.training.save.pipeline import Saver
from accel_ckpt.training.save.request import SaveRequest
from accel_ckpt.training.state import schedules, steps
from accel_ckpt.training.state.loaders import Loader


class AccelerateFrontend(LoopFrontend):
    def __init__(self, config: Config, accelerator: Any) -> None:
        require_supported(accelerator)
        require_libraries(accelerator)
        self.accelerator, self._project = accelerator, accelerator.project_configuration
        super().__init__(config)

    @property
    def runtime(self) -> Runtime:
        return runtime_of(self.accelerator)

    @property
    def prepared(self) -> Prepared:
        return prepared_by(self.accelerator)

    @property
    def accumulation(self) -> int:
        return int(self.accelerator.gradient_accumulation_steps)

    @property
    def is_between_steps(self) -> bool:
        return bool(self.accelerator.sync_gradients)

    def held(self) -> list[Any]:
        return self.prepared.models

    def optimizers(self) -> list[Any]:
        return self.prepared.optimizers

    def schedulers(self, models: list[LiveModel]) -> list[tuple[str, Any]]:
        return [(owners_name(each.optimizers[0], models) or "", each) for each in self.prepared.all_schedulers]

    def loaders(self) -> list[Any]:
        return self.prepared.loaders

    def registered(self) -> list[Any]:
        return self.prepared.custom_objects

    def track(self, figures: dict[str, float], step: int) -> None:
        for tracker in filter(takes_any_figures, self.accelerator.trackers):
            if tracker.name == "wandb":  # It drops what is logged with a lower step, and the script's may be lower.
                tracker.log(figures, commit=False)
            else:
                tracker.log(figures, step=step)

    def saves_on_each_node(self) -> bool:
        return bool(self.accelerator.project_configuration.save_on_each_node)

    def global_batch(self, models: list[LiveModel]) -> int | None:
        """As far as the first prepared loader, or else an engine, tells."""
        loader = next(iter(self.loaders()), None)
        if not isinstance(loader, torch.utils.data.DataLoader):
            return super().global_batch(models)
        topology = self.runtime.topology
        return Loader(loader, topology).stride * self.accumulation // topology.pieces

    def folders(self, core: Checkpointer) -> ProjectFolders:
        return ProjectFolders(core, self.config.root, self._project)

    def stock_limit(self) -> StockLimit | None:
        limit = self.accelerator.project_configuration.total_limit
        if limit and names_automatically(self.config.root, self._project):
            return lambda _, entries: entries[:-limit]
        return None

    def note_earlier_steps(self) -> None:
        """Training may have begun, and SGD keeps no count. Each of these clues can only be too low."""
        prepared = self.prepared
        for optimizer in prepared.optimizers:
            if steps.taken_in_this_process(innermost(optimizer)):  # Somebody has been counting.
                continue
            shown = [0]
            if len(prepared.optimizers) == 1:  # `accumulate` counts batches, from the start of each epoch.
                shown.append(self.accelerator.step // self.accumulation)
            for scheduler in prepared.schedulers:
                if optimizer in scheduler.optimizers and scheduler.step_with_optimizer:
                    shown.append(self._steps_of(scheduler))
            steps.at_least(innermost(optimizer), max(shown))

    def steps_of_schedules(self) -> int:
        return max(map(self._steps_of, self.prepared.schedulers), default=0)

    def _steps_of(self, scheduler: Any) -> int:
        ticks: int = max(getattr(scheduler.scheduler, "last_epoch", 0), 0)
        return ticks // schedules.ticks_per_step(scheduler, self.accelerator.num_processes)

    def request(self, folder: Path, models: list[LiveModel], info: SaveInfo, options: dict[str, Any]) -> SaveRequest:
        hooks = SaveHooks(self.prepared)
        write = Writing(self, self.accelerator, models, hooks, options).write
        before = partial(refuse_if_taken, folder) if names_automatically(self.config.root, self._project) else None
        return SaveRequest(folder, models, write, info, before=before, questions=[hooks.question])

    def after_save(self, saver: Saver) -> None:
        wait_before_the_end(saver)

    def completed(self, options: LoadOptions, arguments: dict[str, Any]) -> LoadOptions:
        return replace(
            super().completed(options, arguments),
            device=self._map_location(arguments),
            has_hooks=bool(self.prepared.load_hooks),
            has_schedulers=bool(self.prepared.schedulers),
        )

    def _map_location(self, arguments: dict[str, Any]) -> torch.device | str:
        """As `Accelerator.load_state` chooses it. It leaves DeepSpeed and FSDP to their own loaders."""
        where, kind = arguments.get("map_location"), self.accelerator.distributed_type
        if where not in (None, "cpu", "on_device"):  # A TypeError, as stock's is.
            raise TypeError(f"Unsupported optimizer map location passed: {where!r}. Give None, 'cpu' or 'on_device'.")
        has_several_devices = kind.startswith("MULTI_") and kind not in ("MULTI_CPU", "MULTI_XPU")
        if where is None and has_several_devices and self.accelerator.num_processes > 1:
            where = "on_device"
        device: torch.device = self.accelerator.device
        return device if where == "on_device" and device.type != "cpu" else "cpu"  # torch cannot load to "cpu:0".

    def require_files(self, plan: LoadPlan) -> None:
        Reading(self, self.accelerator, plan).require_files()

    def read(self, plan: LoadPlan) -> None:
        Reading(self, self.accelerator, plan).read()

    def after_weights(self, plan: LoadPlan) -> None:
        self.cluster.agree("load_state", partial(self._offer_to_hooks, plan))
        self.accelerator.step = 0

    def _offer_to_hooks(self, plan: LoadPlan) -> None:
        """The models whose weights a save hook had taken."""
        manifest, folder = plan.checkpoint.manifest, plan.checkpoint.folder
        skipped = {record.name for record in manifest.models if record.skipped} if manifest else set()
        unread = {live for live, saved in plan.names.items() if live not in plan.sources and saved not in skipped}
        if offered := [model for model in plan.models if model.name in unread]:
            left = run_load_hooks(self.prepared, plan.models, offered, folder, self.cluster)
            if trained := [model.name for model in left if model.trained]:
                raise CheckpointError(
                    f"{folder} has no weights for {first_few(trained)}, and no load hook loaded that model. "
                    "Register the one that goes with the save hook."
                )
