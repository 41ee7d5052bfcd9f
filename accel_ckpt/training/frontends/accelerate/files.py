"""The files of `Accelerator.save_state`, under its names, written and read as it does."""

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from accelerate import utils as accelerate_utils

from accel_ckpt.catalog.retention import StockLimit
from accel_ckpt.checkpoint.saved import suffix
from accel_ckpt.errors import CheckpointError, UsageError, first_few
from accel_ckpt.formats.names import TRAINER_STATE
from accel_ckpt.store.manifest import PartRecord
from accel_ckpt.store.remote.addresses import Address
from accel_ckpt.training.backends.base import load_optimizer_file
from accel_ckpt.training.backends.inventory import REGISTERED, Key
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.backends.registry import find_models
from accel_ckpt.training.cluster.ranks import catch_up
from accel_ckpt.training.config import Config
from accel_ckpt.training.frontends.accelerate.hooks import SaveHooks, run_load_hooks, run_save_hooks
from accel_ckpt.training.frontends.accelerate.internals import Prepared, has_saved_sampler, prepared_by
from accel_ckpt.training.frontends.accelerators import runtime_of
from accel_ckpt.training.frontends.base import Frontend
from accel_ckpt.training.load.apply import load_model, steps_taken
from accel_ckpt.training.load.plan import LoadOptions, LoadPlan
from accel_ckpt.training.load.verify import VerifiedCheckpoint
from accel_ckpt.training.load.weights import WEIGHTS_ALONE, load_weights
from accel_ckpt.training.log import WarnOnce, logger
from accel_ckpt.training.runtime import Runtime
from accel_ckpt.training.save.costs import takes_any_figures
from accel_ckpt.training.save.parts import SavedParts, record_models
from accel_ckpt.training.staging.writer import Writer
from accel_ckpt.training.state import rng, schedules, steps
from accel_ckpt.training.state.data_position import DataTracker
from accel_ckpt.training.state.loaders import Loader
from accel_ckpt.training.state.pickles import load_for

_CUSTOM = re.compile(r"custom_checkpoint_\d+\.pkl")


class AccelerateFrontend(Frontend):
    def __init__(self, config: Config, accelerator: Any, total_limit_applies: Callable[[], bool]) -> None:
        super().__init__(config)
        self.accelerator = accelerator
        self._total_limit_applies = total_limit_applies
        self._warn_once = WarnOnce()
        self.data = DataTracker(self.runtime.topology, self.runtime.device)

    @property
    def runtime(self) -> Runtime:
        return runtime_of(self.accelerator)

    @property
    def prepared(self) -> Prepared:
        return prepared_by(self.accelerator)

    def models(self) -> list[LiveModel]:
        models = find_models(self.runtime, self.prepared.models, self.prepared.optimizers, self.config.models or {})
        self.config.check_names(models)
        return models

    def optimizers(self) -> list[Any]:
        return self.prepared.optimizers

    def schedulers(self, models: list[LiveModel]) -> list[tuple[str, Any]]:
        return [(_owners_name(each.optimizers[0], models) or "", each) for each in self.prepared.all_schedulers]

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
        for loader in self.prepared.loaders[:1]:
            if isinstance(loader, torch.utils.data.DataLoader):
                stride = Loader(loader, self.runtime.topology).stride
                return int(stride * self.accelerator.gradient_accumulation_steps // self.runtime.topology.pieces)
        return next(filter(None, (model.backend.global_batch for model in models)), None)

    def stock_limit(self) -> StockLimit | None:
        limit = self._total_limit_applies() and self.accelerator.project_configuration.total_limit
        return (lambda _, entries: entries[:-limit]) if limit else None

    def write(
        self,
        models: list[LiveModel],
        hooks: SaveHooks,
        safe_serialization: bool,
        engine_options: dict[str, Any],
        writer: Writer,
    ) -> SavedParts:
        options = dict(engine_options)
        excludes = options.pop("exclude_frozen_parameters", False)
        skips = [m for m in models if self.config.skips(m) or (excludes and m.backend.holds_optimizer)]
        skipped = {m.name for m in skips if not m.trained or m.frozen_names()}
        saved = {model.name for model in models if model.trained or model.name not in skipped}
        paths = {
            m.name: m.backend.save(writer, m.name in skipped, **options)
            for m in models
            if m.name in saved and not m.backend.is_replicated
        }
        optimizers = [_write_optimizer(writer, models, *numbered) for numbered in enumerate(self.prepared.optimizers)]
        taken: dict[str, Collection[str]] = {}
        with writer.guard():
            left = run_save_hooks(hooks.own, self.prepared, models, writer, taken, self._warn_once)
            for position, (model, state) in enumerate(left):
                if model.name in saved:
                    given = {"state": state, "position": position, "safe_serialization": safe_serialization}
                    paths[model.name] = model.backend.save(writer, model.name in skipped, **given)
        writer.is_after_a_hook = bool(hooks.own)
        self._write_rest(writer)
        registered = {}
        for index, custom in enumerate(self.registered()):
            writer.catch_up()  # Its `state_dict` may be a collective.
            registered[index] = writer.save_once(f"custom_checkpoint_{index}.pkl", custom)
        self._warn_of_lost_schedules(models)
        engines = [model.tag for model in models if model.backend.holds_optimizer]
        if engines and writer.rank == 0 and options.get("save_latest", True):
            writer.save_bytes("latest", engines[0].encode())
        records = record_models(models, paths, skipped, writer, self.exporter)
        schedulers = [self._record_scheduler(models, *numbered) for numbered in enumerate(self.prepared.schedulers)]
        return SavedParts(
            records,
            partial(self.take_stock, models, registered),
            optimizers,
            schedulers,
            self.exports(models),
            taken_by_hooks=taken,
        )

    def _record_scheduler(self, models: list[LiveModel], index: int, scheduler: Any) -> PartRecord:
        world, owner = self.accelerator.num_processes, _owners_name(scheduler.optimizers[0], models)
        ticks, points = schedules.ticks_per_step(scheduler, world), schedules.points_of(scheduler, world)
        return PartRecord(path=f"scheduler{suffix(index)}.bin", model=owner, ticks=ticks, points=points)

    def _warn_of_lost_schedules(self, models: list[LiveModel]) -> None:
        """A scheduler shows by the `initial_lr` that it leaves in its optimizer's groups."""
        scheduled = {owner for owner, _ in self.schedulers(models)}
        if self.cluster.rank or any(
            hasattr(each, "optimizer") or hasattr(each, "scheduler") for each in self.registered()
        ):
            return
        for model in (model for model in models if model.has_optimizer and model.name not in scheduled):
            if model.backend.scheduler is None and any(
                "initial_lr" in g for g in model.backend.torch_optimizer.param_groups
            ):
                self._warn_once(
                    f"The optimizer of '{model.name}' has a learning-rate scheduler that is not saved, so a resumed "
                    "run starts its schedule again. Pass it to accelerator.prepare or register_for_checkpointing."
                )

    def _write_rest(self, writer: Writer) -> None:
        for index, scheduler in enumerate(self.prepared.schedulers):
            writer.save_once(f"scheduler{suffix(index)}.bin", scheduler)
        for name, loader in self._sampler_files().items() if writer.rank == 0 else ():
            writer.save(name, loader.get_sampler())
        for index, loader in self._stateful_loaders():
            writer.save_once(f"dl_state_dict{suffix(index)}.bin", loader)
            with writer.guard():  # Stock has every rank overwrite that one file.
                writer.save(_own_loader_state(index, writer.rank), loader.state_dict())
        if self.accelerator.scaler is not None:
            writer.save_once("scaler.pt", self.accelerator.scaler)
        states = {"step": self.accelerator.step, **rng.capture(self.runtime.device)}
        if self.data.snapshot() is None and (shufflers := self._shufflers_between_epochs()):
            states["shufflers"] = {index: generator.get_state() for index, generator in shufflers.items()}
        writer.save(f"random_states_{writer.rank}.pkl", states)
        for name, state in self.data.files().items():
            writer.save(name, state)

    def _shufflers_between_epochs(self) -> dict[int, torch.Generator]:
        """On several ranks `prepare` gives a sampler a generator of its own, which stock starts again at a resume."""
        running = self.accelerator.gradient_state.dataloader_references
        return {
            index: generator
            for index, loader in enumerate(self.prepared.loaders)
            if loader not in running and (generator := getattr(loader, "synchronized_generator", None)) is not None
        }

    def _sampler_files(self) -> dict[str, Any]:
        loaders = enumerate(self.prepared.loaders)
        return {f"sampler{suffix(index)}.bin": loader for index, loader in loaders if has_saved_sampler(loader)}

    def _stateful_loaders(self) -> list[tuple[int, Any]]:
        return [pair for pair in enumerate(self.prepared.loaders) if getattr(pair[1], "use_stateful_dataloader", False)]

    def load_options(self, checkpoint: VerifiedCheckpoint, arguments: dict[str, Any]) -> LoadOptions:
        return LoadOptions(
            strict=_is_strict(arguments),
            device=self._map_location(arguments),
            has_hooks=bool(self.prepared.load_hooks),
            has_schedulers=bool(self.prepared.schedulers),
            with_optimizer=arguments.get("load_optimizer_states", True) and not arguments.get("load_module_only"),
            with_schedule=arguments.get("load_lr_scheduler_states", True) and not arguments.get("load_module_only"),
            frozen_is_optional=TRAINER_STATE in checkpoint.names,  # DeepSpeed's part of it is ours to load too.
            arguments=arguments,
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
        checkpoint, registered = plan.checkpoint, len(self.prepared.custom_objects)
        lost = checkpoint.remains.lost_files if checkpoint.remains else []
        found = len([name for name in (*checkpoint.names, *lost) if _CUSTOM.fullmatch(name)])
        if found > registered or (checkpoint.manifest and found != registered):
            raise CheckpointError(
                f"{checkpoint.folder} holds {found} registered objects, but this job has {registered}. "
                "Call register_for_checkpointing with the same objects, in the same order, as the job that saved it."
            )
        names = [part.path for _, part in (*self._optimizer_parts(plan), *self._scheduler_parts(plan))]
        names += [f"custom_checkpoint_{index}.pkl" for index in range(registered)]
        by_deepspeed_alone = any(source.path.startswith("global_step") for source in plan.sources.values())
        if not by_deepspeed_alone:
            names.append("random_states_0.pkl")
        checkpoint.require([name for name in names if not checkpoint.has_lost(name)])

    def _optimizer_parts(self, plan: LoadPlan) -> Iterable[tuple[Any, PartRecord]]:
        """Without those that come with a model that is read by name."""
        checkpoint, by_name = plan.checkpoint, {name for name, source in plan.sources.items() if source.change}
        live = {i: o for i, o in enumerate(self.prepared.optimizers) if _owners_name(o, plan.models) not in by_name}
        if checkpoint.manifest:
            parts = _by_owner(plan, "optimizer", checkpoint.manifest.optimizers, live.values())
        else:
            names = (
                f"optimizer_{i}" if f"optimizer_{i}" in checkpoint.names else f"optimizer{suffix(i)}.bin" for i in live
            )
            parts = [PartRecord(path=name, model=None) for name in names]
        pairs = zip(live.values(), parts, strict=True)
        return [(optimizer, part) for optimizer, part in pairs if not checkpoint.has_lost(part.path)]

    def _scheduler_parts(self, plan: LoadPlan) -> Iterable[tuple[Any, PartRecord]]:
        """Without the schedulers that the checkpoint has no file for, which go to their step by themselves."""
        live = [scheduler for scheduler in self.prepared.schedulers if not self._was_in_engine(scheduler, plan)]
        if manifest := plan.checkpoint.manifest:
            parts = _by_owner(plan, "scheduler", manifest.schedulers, (scheduler.optimizers[0] for scheduler in live))
        else:
            parts = [PartRecord(path=f"scheduler{suffix(index)}.bin", model=None) for index in range(len(live))]
        return [pair for pair in zip(live, parts, strict=True) if not plan.checkpoint.has_lost(pair[1].path)]

    def _was_in_engine(self, scheduler: Any, plan: LoadPlan) -> bool:
        """Whether the saved job's schedule was DeepSpeed's own, which only an engine can load."""
        source = plan.sources.get(_owners_name(scheduler.optimizers[0], plan.models) or "")
        has_files = any(name.startswith("scheduler") for name in plan.checkpoint.names)
        return bool(source and source.change and source.has_schedule and not has_files)

    def read(self, plan: LoadPlan) -> None:
        checkpoint, options = plan.checkpoint, dict(plan.options.arguments)
        load_kwargs = options.pop("load_kwargs", None) or {}
        options.pop("map_location", None)
        self._read_models(plan, options)
        for optimizer, part in self._optimizer_parts(plan):
            owner = _owner(optimizer, plan.models)
            load = owner.backend.load_optimizer if owner else load_optimizer_file
            load(
                optimizer,
                checkpoint.folder / part.path,
                classes=plan.classes,
                map_location=plan.options.device,
                **load_kwargs,
            )
        for model in (model for model in plan.models if model.optimizer):
            steps.restart(model.backend.torch_optimizer, steps_taken(checkpoint, model.backend.torch_optimizer))
        self._read_rest(plan, load_kwargs)
        self._read_random_states(plan)
        self.data.restore(checkpoint.folder if "run_state" in checkpoint.names else None, checkpoint.world)
        self.data.skip(checkpoint.skip_steps)

    def start_from(self, source: Address, arguments: dict[str, Any]) -> None:
        """A collective. Loads the weights alone, and leaves all else as it is before a run's first step."""
        models, cluster = self.models(), self.cluster
        options = replace(
            WEIGHTS_ALONE,
            strict=_is_strict(arguments),
            has_hooks=bool(self.prepared.load_hooks),
            device=self._map_location(arguments),
        )
        plan = load_weights(source, models, cluster, self.config, options, self.lone_parameters(models))
        cluster.agree("load_state", partial(self._offer_to_hooks, plan))
        cluster.agree("load_state", partial(self.course(models).start_afresh, cluster.world))
        self.accelerator.step = 0
        self.data.go_on_from(None)

    def _offer_to_hooks(self, plan: LoadPlan) -> None:
        """After weights alone: the models whose weights a save hook had taken."""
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

    def means_weights_alone(self, only: object, arguments: dict[str, Any]) -> bool:
        """Only DeepSpeed's own loader can place the weights of a model that differs by rank."""
        if only not in (None, "weights"):
            raise UsageError(f'`only` is "weights" or None, not {only!r}.')
        return bool(only) or (
            bool(arguments.get("load_module_only")) and not any(m.backend.is_rank_specific for m in self.models())
        )

    def _read_models(self, plan: LoadPlan, options: dict[str, Any]) -> None:
        """Runs the load hooks, which may take plain models out of the list to load them in their own way."""
        plain, folder = [], plan.checkpoint.folder
        for model in plan.models:
            source = plan.sources.get(model.name)
            if source and (source.change or not model.backend.is_replicated):
                load_model(model, plan, **options)
            elif model.backend.is_replicated and (source or plan.options.has_hooks):
                plain.append(model)
        for model in run_load_hooks(self.prepared, plan.models, plain, folder, self.cluster):
            if model.name in plan.sources:
                load_model(model, plan, map_location=plan.options.device, **options)
            elif model.trained:
                raise CheckpointError(
                    f"{folder} has no weights for '{model.name}': a save hook removed it from `weights`, "
                    "so a load hook has to load it and remove it from `models`."
                )

    def _read_rest(self, plan: LoadPlan, load_kwargs: dict[str, Any]) -> None:
        accelerator, checkpoint, folder = self.accelerator, plan.checkpoint, plan.checkpoint.folder
        rank, world = self.cluster.rank, self.cluster.world
        parts = dict(self._scheduler_parts(plan))
        for scheduler in (each for each in self.prepared.schedulers if each not in parts):
            owner = _owner(scheduler.optimizers[0], plan.models)
            if owner:
                count = owner.backend.optimizer_steps(recount=True)
            else:
                count = steps_taken(checkpoint, scheduler.optimizers[0]) or 0
            schedules.fast_forward(scheduler.scheduler, count * schedules.ticks_per_step(scheduler, world))
        for scheduler, part in parts.items():
            saved = load_for(scheduler, folder / part.path, plan.classes, **load_kwargs)
            if plan.is_resharded(_owners_name(scheduler.optimizers[0], plan.models) or ""):
                schedules.load_or_place(scheduler.scheduler, saved)
            else:
                scheduler.load_state_dict(saved)
            ticks = part.ticks or (1 if scheduler.split_batches else checkpoint.world)
            schedules.rescale_schedule(scheduler, ticks, part.points, world, rank == 0)
        for name, loader in self._sampler_files().items():
            if name in checkpoint.names:  # The first release wrote none.
                loader.set_sampler(accelerate_utils.load(folder / name, weights_only=False))
        for index, loader in self._stateful_loaders() if checkpoint.world == world else ():
            names = (_own_loader_state(index, rank), f"dl_state_dict{suffix(index)}.bin")
            present = (name for name in names if name.partition("/")[0] in checkpoint.names)
            if file := next((folder / name for name in present if (folder / name).is_file()), None):
                state = accelerate_utils.load(file, **{"weights_only": False, **load_kwargs})
                loader.load_state_dict(state)
                loader.dl_state_dict = state  # Or a save before the next batch would record the epoch's start.
        if accelerator.scaler is not None and "scaler.pt" in checkpoint.names:
            accelerator.scaler.load_state_dict(accelerate_utils.load(folder / "scaler.pt"))
        for index, custom in enumerate(self.prepared.custom_objects):
            file, own = folder / f"custom_checkpoint_{index}.pkl", Key("", REGISTERED, str(index))
            if own not in plan.rest and checkpoint.has_lost(file.name):
                catch_up()  # Another rank may have a state of its own.
                continue
            state = plan.rest[own] if own in plan.rest else torch.load(file, "cpu", weights_only=False)
            catch_up()  # Its `load_state_dict` may be a collective.
            custom.load_state_dict(state)

    def _read_random_states(self, plan: LoadPlan) -> None:
        checkpoint, topology = plan.checkpoint, self.runtime.topology
        accelerator, rank, names = self.accelerator, self.cluster.rank, checkpoint.names
        if "random_states_0.pkl" not in names:
            logger.warning(f"{checkpoint.folder} holds no random states.")
            return
        # Ranks that share a batch must draw alike, which those of another layout had no reason to do.
        is_regrouped = topology.shares_batches and (
            checkpoint.world != plan.world or any(map(plan.is_resharded, plan.sources))
        )
        is_own = f"random_states_{rank}.pkl" in names and not is_regrouped
        with torch.serialization.safe_globals(rng.ARRAY_MAKERS):
            states = accelerate_utils.load(checkpoint.folder / f"random_states_{rank if is_own else 0}.pkl")
        if is_own:
            rng.restore(states, accelerator.device)
        else:
            rng.branch_off(states, topology.data_rank)
        for index, generator in self._shufflers_between_epochs().items():
            if (state := states.get("shufflers", {}).get(index)) is not None:
                generator.set_state(state)
        saved = checkpoint.manifest.accumulation if checkpoint.manifest else None
        is_alike = saved == accelerator.gradient_accumulation_steps if saved else checkpoint.world == self.cluster.world
        # The count of batches must not put the next boundary in the wrong place.
        accelerator.step = states.get("step", accelerator.step) if is_alike else 0
        if rank == 0 and checkpoint.world > 1 and "random_states_1.pkl" not in names:
            logger.warning(f"{checkpoint.folder} holds only rank 0's random state. The other ranks get new streams.")


def _is_strict(arguments: dict[str, Any]) -> bool:
    """By torch's option or DeepSpeed's."""
    return bool(arguments.get("strict", True) and arguments.get("load_module_strict", True))


def _write_optimizer(writer: Writer, models: list[LiveModel], position: int, optimizer: Any) -> PartRecord:
    path = f"optimizer{suffix(position)}.bin"
    if owner := _owner(optimizer, models):
        return PartRecord(path=owner.backend.save_optimizer(writer, optimizer, position, path), model=owner.name)
    writer.save_once(path, optimizer)
    return PartRecord(path=path, model=None)


def _owner(optimizer: Any, models: list[LiveModel]) -> LiveModel | None:
    return next((model for model in models if model.backend.is_served_by(optimizer)), None)


def _owners_name(optimizer: Any, models: list[LiveModel]) -> str | None:
    return owner.name if (owner := _owner(optimizer, models)) else None


def _own_loader_state(index: int, rank: int) -> str:
    return f"run_state/loader_{index}_rank_{rank}.pt"


def _by_owner(plan: LoadPlan, kind: str, saved: list[PartRecord], optimizers: Iterable[Any]) -> list[PartRecord]:
    """Each live optimizer's or scheduler's record, found by its model, so that the order of `prepare` is free."""
    remaining, parts = list(saved), []
    for owner in (_owners_name(optimizer, plan.models) for optimizer in optimizers):
        saved_name = plan.names.get(owner, owner) if owner else None
        if (part := next((part for part in remaining if part.model == saved_name), None)) is None:
            raise CheckpointError(
                f"{plan.checkpoint.folder} has no state for this job's {kind} of '{owner}'. "
                "Prepare the same objects as the job that saved it."
            )
        remaining.remove(part)
        parts.append(part)
    return parts
