"""The files of `Accelerator.save_state`, under its names, written and read as it does."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from accelerate import utils as accelerate_utils

from accel_ckpt.checkpoint.saved import suffix
from accel_ckpt.errors import CheckpointError
from accel_ckpt.store.manifest import ModelRecord, PartRecord
from accel_ckpt.training.backends import fsdp
from accel_ckpt.training.backends.deepspeed import engines
from accel_ckpt.training.backends.models import LiveModel, is_fsdp1, owner_of
from accel_ckpt.training.config import Options
from accel_ckpt.training.frontends.accelerate.internals import Prepared, prepared_by
from accel_ckpt.training.load.apply import restore_model, wants_optimizer
from accel_ckpt.training.load.plan import LoadOptions, ModelLoadPlan
from accel_ckpt.training.load.verify import VerifiedCheckpoint
from accel_ckpt.training.log import logger
from accel_ckpt.training.save.pipeline import SavedParts
from accel_ckpt.training.save.unsharded import UnshardedExporter
from accel_ckpt.training.staging.writer import Writer
from accel_ckpt.training.state import rng, schedules
from accel_ckpt.training.state.data_position import Position, position_file, read_position
from accel_ckpt.view import clean_names

_CUSTOM = re.compile(r"custom_checkpoint_\d+\.pkl")


@dataclass
class AccelerateLayout:
    accelerator: Any
    models: list[LiveModel]
    options: Options
    prepared: Prepared = field(init=False)

    def __post_init__(self) -> None:
        self.prepared = prepared_by(self.accelerator)

    def _owner(self, optimizer: Any) -> str | None:
        return owner.name if (owner := owner_of(optimizer, self.models)) else None

    def write(
        self,
        position: Position | None,
        safe_serialization: bool,
        engine_options: dict[str, Any],
        writer: Writer,
        exporter: UnshardedExporter,
    ) -> SavedParts:
        options = dict(engine_options)
        excludes = options.pop("exclude_frozen_parameters", False)
        skips = [m for m in self.models if self.options.skips(m) or (excludes and m.engine and m.trained)]
        skipped = {model.name for model in skips if not model.trained or (model.frozen_names() and not is_fsdp1(model))}
        paths = {
            model.name: write_sharded(self.accelerator, model, writer, model.name in skipped, options)
            for model in self.models
            if not _is_plain(model) and (model.trained or model.name not in skipped)
        }
        optimizers = [self._write_optimizer(writer, *numbered) for numbered in enumerate(self.prepared.optimizers)]
        paths |= self._write_plain(writer, skipped, safe_serialization)
        self._write_rest(writer)
        if position:
            writer.save(position_file(writer.rank), vars(position))
        trained = [model.tag for model in self.models if model.engine and model.trained]
        if trained and writer.rank == 0 and options.get("save_latest", True):
            writer.save_bytes("latest", trained[0].encode())
        models = record_models(self.models, paths, skipped, writer, exporter)
        schedulers = [self._record_scheduler(*numbered) for numbered in enumerate(self.prepared.schedulers)]
        return SavedParts(models, optimizers, schedulers, exporter.plans(self.models, writer.rank))

    def _record_scheduler(self, index: int, scheduler: Any) -> PartRecord:
        world, owner = self.accelerator.num_processes, self._owner(scheduler.optimizers[0])
        ticks, points = schedules.ticks_per_step(scheduler, world), schedules.points_of(scheduler, world)
        return PartRecord(path=f"scheduler{suffix(index)}.bin", model=owner, ticks=ticks, points=points)

    def _write_optimizer(self, writer: Writer, index: int, optimizer: Any) -> PartRecord:
        name, owner = f"optimizer{suffix(index)}.bin", owner_of(optimizer, self.models)
        if owner and owner.is_fsdp:
            name = fsdp.save_optimizer(self.accelerator, optimizer, owner, index, writer)
        else:
            save_once(writer, name, optimizer)
        return PartRecord(path=name, model=self._owner(optimizer))

    def _write_plain(self, writer: Writer, skipped: set[str], safe_serialization: bool) -> dict[str, str]:
        """Runs the save hooks, which may take state dicts out of the list to save them in their own way."""
        plain = [model for model in self.models if _is_plain(model)]
        paths: dict[str, str] = {}
        with writer.guard():
            weights = [model.held.state_dict() for model in plain]
            owners = {id(state): (model, state) for state, model in zip(weights, plain, strict=True)}
            for hook in self.prepared.save_hooks:
                try:
                    hook(list(self.prepared.models), weights, str(writer.staging))
                except Exception as error:  # Peers may be stuck in the hook's own barrier, which puts off the raising.
                    logger.error(f"Rank {writer.rank}: a save hook failed: {type(error).__name__}: {error}")
                    raise
            for index, state in enumerate(weights[: len(plain)]):
                model = owners[id(state)][0] if id(state) in owners else plain[index]
                if model.name in skipped and not model.trained:
                    continue
                file = (
                    f"model{suffix(index)}.safetensors" if safe_serialization else f"pytorch_model{suffix(index)}.bin"
                )
                paths[model.name] = file
                if writer.rank == 0:
                    save = writer.save_tensors if safe_serialization else writer.save
                    save(file, model.without_frozen(state) if model.name in skipped else state, not model.trained)
        return paths

    def _write_rest(self, writer: Writer) -> None:
        for index, scheduler in enumerate(self.prepared.schedulers):
            save_once(writer, f"scheduler{suffix(index)}.bin", scheduler)
        for index, loader in self._stateful_loaders():
            save_once(writer, f"dl_state_dict{suffix(index)}.bin", loader)
            with writer.guard():  # Stock has every rank overwrite that one file.
                writer.save(_own_loader_state(index, writer.rank), loader.state_dict())
        if self.accelerator.scaler is not None:
            save_once(writer, "scaler.pt", self.accelerator.scaler)
        for index, custom in enumerate(self.prepared.custom_objects):
            save_once(writer, f"custom_checkpoint_{index}.pkl", custom)
        states = {"step": self.accelerator.step, **rng.capture(self.accelerator.device)}
        writer.save(f"random_states_{writer.rank}.pkl", states)

    def _stateful_loaders(self) -> list[tuple[int, Any]]:
        return [pair for pair in enumerate(self.prepared.loaders) if getattr(pair[1], "use_stateful_dataloader", False)]

    def expectations(self, options: dict[str, Any]) -> LoadOptions:
        strict = options.get("strict", True) and options.get("load_module_strict", True)
        return LoadOptions(self.models, self.options, strict, bool(self.prepared.load_hooks), wants_optimizer(options))

    def require_files(self, verified: VerifiedCheckpoint, sources: dict[str, ModelLoadPlan]) -> None:
        """Those that `read` opens besides the models'."""
        found = len([name for name in verified.names if _CUSTOM.fullmatch(name)])
        if found > (registered := len(self.prepared.custom_objects)) or (verified.manifest and found != registered):
            raise CheckpointError(
                f"{verified.folder} holds {found} registered objects, but this job has {registered}. "
                "Call register_for_checkpointing with the same objects, in the same order, as the job that saved it."
            )
        names = [part.path for _, part in (*self._optimizer_parts(verified, sources), *self._scheduler_parts(verified))]
        names += [f"custom_checkpoint_{index}.pkl" for index in range(registered)]
        by_deepspeed_alone = any(source.path.startswith("global_step") for source in sources.values())
        verified.require(names if by_deepspeed_alone else [*names, "random_states_0.pkl"])

    def _optimizer_parts(
        self, verified: VerifiedCheckpoint, sources: dict[str, ModelLoadPlan]
    ) -> list[tuple[Any, PartRecord]]:
        """Without those that come with a model that is read by name."""
        by_name = {name for name, source in sources.items() if source.change}
        numbered = [(i, o) for i, o in enumerate(self.prepared.optimizers) if self._owner(o) not in by_name]
        live = [optimizer for _, optimizer in numbered]
        if verified.manifest:
            return list(
                zip(
                    live,
                    _by_owner(verified, "optimizer", verified.manifest.optimizers, map(self._owner, live)),
                    strict=True,
                )
            )
        names = (
            f"optimizer_{i}" if f"optimizer_{i}" in verified.names else f"optimizer{suffix(i)}.bin" for i, _ in numbered
        )
        return [(optimizer, PartRecord(path=name, model=None)) for optimizer, name in zip(live, names, strict=True)]

    def _scheduler_parts(self, verified: VerifiedCheckpoint) -> list[tuple[Any, PartRecord]]:
        live = self.prepared.schedulers
        if verified.manifest:
            owners = (self._owner(scheduler.optimizers[0]) for scheduler in live)
            return list(zip(live, _by_owner(verified, "scheduler", verified.manifest.schedulers, owners), strict=True))
        return [(s, PartRecord(path=f"scheduler{suffix(index)}.bin", model=None)) for index, s in enumerate(live)]

    def read(
        self,
        verified: VerifiedCheckpoint,
        sources: dict[str, ModelLoadPlan],
        load_kwargs: dict[str, Any],
        model_options: dict[str, Any],
    ) -> Position | None:
        accelerator, folder, options = self.accelerator, verified.folder, dict(model_options)
        device = accelerator.device if options.pop("map_location", None) == "on_device" else "cpu"
        plain = []
        for model in self.models:
            source = sources.get(model.name)
            if source and model.is_fsdp:
                fsdp.load_model(
                    accelerator, model, folder, source.path, model.without_frozen if source.lacks_frozen else dict
                )
            elif source and (source.change or model.is_stored_as_engine):
                restore_model(model, verified, source, accelerator.scaler, **options)
            elif _is_plain(model) and (source or self.prepared.load_hooks):
                plain.append(model.held)
        for hook in self.prepared.load_hooks:
            hook(plain, str(folder))
        for model in self.models:
            if any(model.held is held for held in plain) and (model.trained or model.name in sources):
                _read_plain(model, folder, sources.get(model.name), options)
        for optimizer, part in self._optimizer_parts(verified, sources):
            if (owner := owner_of(optimizer, self.models)) and owner.is_fsdp:
                fsdp.load_optimizer(accelerator, optimizer, owner, folder, part.path)
            else:
                optimizer.load_state_dict(accelerate_utils.load(folder / part.path, map_location=device, **load_kwargs))
        self._read_rest(verified, load_kwargs)
        self._read_random_states(verified)
        return read_position(verified, accelerator.process_index, accelerator.num_processes)

    def _read_rest(self, verified: VerifiedCheckpoint, load_kwargs: dict[str, Any]) -> None:
        accelerator, folder = self.accelerator, verified.folder
        rank, world = accelerator.process_index, accelerator.num_processes
        for scheduler, part in self._scheduler_parts(verified):
            scheduler.load_state_dict(accelerate_utils.load(folder / part.path, **load_kwargs))
            ticks = part.ticks or (1 if scheduler.split_batches else verified.world)
            schedules.rescale_schedule(scheduler, ticks, part.points, world, rank == 0)
        for index, loader in self._stateful_loaders() if verified.world == world else ():
            names = (_own_loader_state(index, rank), f"dl_state_dict{suffix(index)}.bin")
            if file := next((folder / name for name in names if (folder / name).is_file()), None):
                state = accelerate_utils.load(file, **{"weights_only": False, **load_kwargs})
                loader.load_state_dict(state)
                loader.dl_state_dict = state  # Or a save before the next batch would record the epoch's start.
        if accelerator.scaler is not None and "scaler.pt" in verified.names:
            accelerator.scaler.load_state_dict(accelerate_utils.load(folder / "scaler.pt"))
        for index, custom in enumerate(self.prepared.custom_objects):
            file = folder / f"custom_checkpoint_{index}.pkl"
            custom.load_state_dict(torch.load(file, map_location="cpu", weights_only=False))

    def _read_random_states(self, verified: VerifiedCheckpoint) -> None:
        accelerator, own = self.accelerator, f"random_states_{self.accelerator.process_index}.pkl"
        if "random_states_0.pkl" not in verified.names:
            logger.warning(f"{verified.folder} holds no random states.")
            return
        states = accelerate_utils.load(verified.folder / (own if own in verified.names else "random_states_0.pkl"))
        if own in verified.names:
            rng.restore(states, accelerator.device)
        else:
            rng.branch_off(states, accelerator.process_index)
        accelerator.step = states.get("step", accelerator.step)
        saved = verified.manifest.accumulation if verified.manifest else None
        is_other = (
            saved != accelerator.gradient_accumulation_steps if saved else verified.world != accelerator.num_processes
        )
        if is_other:  # The count of batches must not put the next boundary in the wrong place.
            accelerator.step = 0
        if accelerator.process_index == 0 and verified.world > 1 and "random_states_1.pkl" not in verified.names:
            logger.warning(f"{verified.folder} holds only rank 0's random state. The other ranks get new streams.")


def _is_plain(model: LiveModel) -> bool:
    return not (model.is_stored_as_engine or model.is_fsdp)


def write_sharded(
    accelerator: Any, model: LiveModel, writer: Writer, without_frozen: bool, options: dict[str, Any]
) -> str:
    if model.is_fsdp:
        return fsdp.save_model(accelerator, model, writer, model.without_frozen if without_frozen else dict)
    if model.engine and model.trained:
        engines.save_trained(model, writer, model.tag, without_frozen, **options)
    else:
        engines.save_frozen(model, writer)
    return model.tag


def record_models(
    models: list[LiveModel], paths: dict[str, str], skipped: set[str], writer: Writer, exporter: UnshardedExporter
) -> list[ModelRecord]:
    """Saves what we keep about each model beside its state, and returns its entry in the manifest."""
    for model in models:
        is_readable = not (engines.is_rank_specific(model) or is_fsdp1(model))
        if is_readable and (model.name in skipped or not (model.trained or model.is_fsdp)):
            writer.fingerprint(model, is_saved=model.name not in skipped)
    exporter.describe([model for model in models if model.name in paths], writer)
    return [
        ModelRecord(name=m.name, trained=m.trained, path=paths.get(m.name), skipped=m.name in skipped) for m in models
    ]


def _own_loader_state(index: int, rank: int) -> str:
    return f"run_state/loader_{index}_rank_{rank}.pt"


def save_once(writer: Writer, name: str, stateful: Any) -> None:
    """Every rank asks for the state, which may be a collective; rank 0 writes it."""
    with writer.guard(name):
        state = stateful.state_dict()
        if writer.rank == 0:
            writer.save(name, state)


def _by_owner(
    verified: VerifiedCheckpoint, kind: str, saved: list[PartRecord], owners: Iterable[str | None]
) -> list[PartRecord]:
    """Each live optimizer's or scheduler's record, found by its model, so that the order of `prepare` is free."""
    remaining, parts = list(saved), []
    for owner in owners:
        if (part := next((part for part in remaining if part.model == owner), None)) is None:
            raise CheckpointError(
                f"{verified.folder} has no state for this job's {kind} of '{owner}'. "
                "Prepare the same objects as the job that saved it."
            )
        remaining.remove(part)
        parts.append(part)
    return parts


def _read_plain(model: LiveModel, folder: Path, source: ModelLoadPlan | None, options: dict[str, Any]) -> None:
    if source is None:
        raise CheckpointError(f"{folder} has no weights for '{model.name}', and no load hook took it from the list.")
    file = folder / source.path
    state = safetensors.torch.load_file(file) if file.suffix == ".safetensors" else accelerate_utils.load(file, "cpu")
    saved = {clean: state[name] for name, clean in clean_names(state).items()}
    live = model.held.state_dict(keep_vars=True)
    clean = clean_names(live)
    by_tensor = {id(live[name]): saved[clean[name]] for name in live if clean[name] in saved}  # Tied names share one.
    named = {name: by_tensor[id(tensor)] for name, tensor in live.items() if id(tensor) in by_tensor}
    model.held.load_state_dict(named, **{**options, "strict": False})  # The names were compared beforehand.
