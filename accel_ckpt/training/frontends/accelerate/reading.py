"""The files of `Accelerator.save_state`, read as `load_state` reads them."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from accelerate import utils as accelerate_utils

from accel_ckpt.checkpoint.saved import suffix
from accel_ckpt.errors import CheckpointError
from accel_ckpt.store.manifest import PartRecord
from accel_ckpt.training.backends.base import load_optimizer_file
from accel_ckpt.training.backends.inventory import REGISTERED, Key
from accel_ckpt.training.cluster.ranks import catch_up
from accel_ckpt.training.frontends.accelerate import parts
from accel_ckpt.training.frontends.accelerate.hooks import run_load_hooks
from accel_ckpt.training.frontends.accelerate.internals import prepared_by
from accel_ckpt.training.frontends.loop import random_states
from accel_ckpt.training.frontends.loop.frontend import LoopFrontend
from accel_ckpt.training.load.apply import load_model, steps_taken
from accel_ckpt.training.load.plan import LoadPlan
from accel_ckpt.training.state import schedules, steps
from accel_ckpt.training.state.pickles import load_for

_CUSTOM = re.compile(r"custom_checkpoint_\d+\.pkl")
_BY_DEEPSPEED_ALONE = re.compile(r"global_step.*|checkpoint|\.")
"""The paths of a model that no Accelerator has saved."""


class Reading:
    """One load."""

    def __init__(self, frontend: LoopFrontend, accelerator: Any, plan: LoadPlan) -> None:
        self._frontend, self._accelerator, self._prepared = frontend, accelerator, prepared_by(accelerator)
        self._plan, self._checkpoint, self._cluster = plan, plan.checkpoint, frontend.cluster
        self._options = dict(plan.options.arguments)
        self._load_kwargs = self._options.pop("load_kwargs", None) or {}
        self._options.pop("map_location", None)

    def require_files(self) -> None:
        checkpoint, registered = self._checkpoint, len(self._prepared.custom_objects)
        lost = checkpoint.remains.lost_files if checkpoint.remains else []
        found = len([name for name in (*checkpoint.names, *lost) if _CUSTOM.fullmatch(name)])
        if found > registered or (checkpoint.manifest and found != registered):
            raise CheckpointError(
                f"{checkpoint.folder} holds {found} registered objects, but this job has {registered}. "
                "Call register_for_checkpointing with the same objects, in the same order, as the job that saved it."
            )
        names = [part.path for _, part in (*self._optimizer_parts(), *self._scheduler_parts())]
        names += [f"custom_checkpoint_{index}.pkl" for index in range(registered)]
        if not any(_BY_DEEPSPEED_ALONE.fullmatch(source.path) for source in self._plan.sources.values()):
            names.append(random_states.file_of(0))
        checkpoint.require([name for name in names if not checkpoint.has_lost(name)])

    def read(self) -> None:
        self._read_models()
        self._read_optimizers()
        self._read_schedulers()
        self._read_loaders()
        if self._accelerator.scaler is not None and "scaler.pt" in self._checkpoint.names:
            self._accelerator.scaler.load_state_dict(accelerate_utils.load(self._checkpoint.folder / "scaler.pt"))
        self._read_registered()
        self._read_random_states()

    # Which file is whose.

    def _owners_name(self, optimizer: Any) -> str:
        return parts.owners_name(optimizer, self._plan.models) or ""

    def _optimizer_parts(self) -> list[tuple[Any, PartRecord]]:
        """Without those that come with a model that is read by name."""
        checkpoint, numbered = self._checkpoint, enumerate(self._prepared.optimizers)
        live = {index: each for index, each in numbered if not self._plan.is_resharded(self._owners_name(each))}
        if checkpoint.manifest:
            records = self._by_owner("optimizer", checkpoint.manifest.optimizers, live.values())
        else:
            records = [PartRecord(path=self._stock_optimizer(index), model=None) for index in live]
        return [pair for pair in zip(live.values(), records, strict=True) if not checkpoint.has_lost(pair[1].path)]

    def _stock_optimizer(self, index: int) -> str:
        of_fsdp = f"optimizer_{index}"
        return of_fsdp if of_fsdp in self._checkpoint.names else f"optimizer{suffix(index)}.bin"

    def _scheduler_parts(self) -> list[tuple[Any, PartRecord]]:
        """Without the schedulers that the checkpoint has no file for, which go to their step by themselves."""
        checkpoint = self._checkpoint
        live = [scheduler for scheduler in self._prepared.schedulers if not self._was_in_engine(scheduler)]
        if checkpoint.manifest:
            optimizers = (scheduler.optimizers[0] for scheduler in live)
            records = self._by_owner("scheduler", checkpoint.manifest.schedulers, optimizers)
        else:
            records = [PartRecord(path=f"scheduler{suffix(index)}.bin", model=None) for index in range(len(live))]
        return [pair for pair in zip(live, records, strict=True) if not checkpoint.has_lost(pair[1].path)]

    def _was_in_engine(self, scheduler: Any) -> bool:
        """Whether the saved job's schedule was DeepSpeed's own, which only an engine can load."""
        source = self._plan.sources.get(self._owners_name(scheduler.optimizers[0]))
        has_files = any(name.startswith("scheduler") for name in self._checkpoint.names)
        return bool(source and source.change and source.has_schedule and not has_files)

    def _by_owner(self, kind: str, saved: list[PartRecord], optimizers: Iterable[Any]) -> list[PartRecord]:
        """Each live optimizer's or scheduler's record, found by its model, so that the order of `prepare` is free."""
        remaining, records = list(saved), []
        for optimizer in optimizers:
            owner = parts.owners_name(optimizer, self._plan.models)
            saved_name = self._plan.names.get(owner, owner) if owner else None
            record = next((record for record in remaining if record.model == saved_name), None)
            if record is None:
                raise CheckpointError(
                    f"{self._checkpoint.folder} has no state for this job's {kind} of '{owner}'. "
                    "Prepare the same objects as the job that saved it."
                )
            remaining.remove(record)
            records.append(record)
        return records

    # The files.

    def _read_models(self) -> None:
        """Runs the load hooks, which may take plain models out of the list to load them in their own way."""
        plan, plain, folder = self._plan, [], self._checkpoint.folder
        for model in plan.models:
            source = plan.sources.get(model.name)
            if source and (source.change or not model.backend.is_replicated):
                load_model(model, plan, **self._options)
            elif model.backend.is_replicated and (source or plan.options.has_hooks):
                plain.append(model)
        for model in run_load_hooks(self._prepared, plan.models, plain, folder, self._cluster):
            if model.name in plan.sources:
                load_model(model, plan, map_location=plan.options.device, **self._options)
            elif model.trained:
                raise CheckpointError(
                    f"{folder} has no weights for '{model.name}': a save hook removed it from `weights`, "
                    "so a load hook has to load it and remove it from `models`."
                )

    def _read_optimizers(self) -> None:
        plan, checkpoint = self._plan, self._checkpoint
        for optimizer, part in self._optimizer_parts():
            owner, path = parts.owner_of(optimizer, plan.models), checkpoint.folder / part.path
            load = owner.backend.load_optimizer if owner else load_optimizer_file
            load(optimizer, path, classes=plan.classes, map_location=plan.options.device, **self._load_kwargs)
        for model in plan.models:
            if model.optimizer:
                steps.restart(model.backend.torch_optimizer, steps_taken(checkpoint, model.backend.torch_optimizer))

    def _read_schedulers(self) -> None:
        plan, checkpoint, world = self._plan, self._checkpoint, self._cluster.world
        with_files = dict(self._scheduler_parts())
        for scheduler in self._prepared.schedulers:
            if scheduler not in with_files:
                self._fast_forward(scheduler)
        for scheduler, part in with_files.items():
            saved = load_for(scheduler, checkpoint.folder / part.path, plan.classes, **self._load_kwargs)
            if plan.is_resharded(self._owners_name(scheduler.optimizers[0])):
                schedules.load_or_place(scheduler.scheduler, saved)
            else:
                scheduler.load_state_dict(saved)
            ticks = part.ticks or (1 if scheduler.split_batches else checkpoint.world)
            schedules.rescale_schedule(scheduler, ticks, part.points, world, self._cluster.rank == 0)

    def _fast_forward(self, scheduler: Any) -> None:
        if owner := parts.owner_of(scheduler.optimizers[0], self._plan.models):
            count = owner.backend.optimizer_steps(recount=True)
        else:
            count = steps_taken(self._checkpoint, scheduler.optimizers[0]) or 0
        schedules.fast_forward(scheduler.scheduler, count * schedules.ticks_per_step(scheduler, self._cluster.world))

    def _read_loaders(self) -> None:
        checkpoint, folder = self._checkpoint, self._checkpoint.folder
        for name, loader in parts.sampler_files(self._prepared).items():
            if name in checkpoint.names:  # The first release wrote none.
                loader.set_sampler(accelerate_utils.load(folder / name, weights_only=False))
        if checkpoint.world != self._cluster.world:
            return
        for index, loader in parts.stateful_loaders(self._prepared):
            names = (parts.own_loader_state(index, self._cluster.rank), f"dl_state_dict{suffix(index)}.bin")
            present = (name for name in names if name.partition("/")[0] in checkpoint.names)
            if file := next((folder / name for name in present if (folder / name).is_file()), None):
                state = accelerate_utils.load(file, **{"weights_only": False, **self._load_kwargs})
                loader.load_state_dict(state)
                loader.dl_state_dict = state  # Or a save before the next batch would record the epoch's start.

    def _read_registered(self) -> None:
        checkpoint, rest = self._checkpoint, self._plan.rest
        for index, custom in enumerate(self._prepared.custom_objects):
            file, own = checkpoint.folder / f"custom_checkpoint_{index}.pkl", Key("", REGISTERED, str(index))
            if own not in rest and checkpoint.has_lost(file.name):
                catch_up()  # Another rank may have a state of its own.
                continue
            state = rest[own] if own in rest else torch.load(file, "cpu", weights_only=False)
            catch_up()  # Its `load_state_dict` may be a collective.
            custom.load_state_dict(state)

    def _read_random_states(self) -> None:
        accelerator, checkpoint = self._accelerator, self._checkpoint
        states = random_states.read(self._frontend, self._plan, checkpoint.skip_steps)
        if states is None:
            return
        for index, generator in parts.shufflers_between_epochs(accelerator).items():
            if (state := states.get("shufflers", {}).get(index)) is not None:
                generator.set_state(state)
        if checkpoint.manifest and checkpoint.manifest.accumulation:
            is_alike = checkpoint.manifest.accumulation == self._frontend.accumulation
        else:
            is_alike = checkpoint.world == self._cluster.world
        # The count of batches must not put the next boundary in the wrong place.
        accelerator.step = states.get("step", accelerator.step) if is_alike else 0
