"""The files of `Accelerator.save_state`, under its names, written and read as it does."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from accelerate import utils as accelerate_utils

from ..errors import CheckpointError
from ..operations.saved import suffix
from ..store.manifest import ModelRecord, PartRecord
from ..view import clean_names
from . import engines, fsdp, randomness
from .accelerate_internals import Prepared, prepared_by
from .loading import Checked, LoadRequest
from .models import LiveModel, owner_of
from .options import Options
from .position import Position
from .saving import Contents
from .writer import Writer

_CUSTOM = re.compile(r"custom_checkpoint_\d+\.pkl")


@dataclass
class AccelerateLayout:
    accelerator: Any
    models: list[LiveModel]
    options: Options
    prepared: Prepared = field(init=False)

    def __post_init__(self) -> None:
        self.prepared = prepared_by(self.accelerator)

    def _is_plain(self, model: LiveModel) -> bool:
        return model.is_prepared and self.accelerator.distributed_type not in ("DEEPSPEED", "FSDP")

    def _is_fsdp(self, model: LiveModel) -> bool:
        return model.is_prepared and self.accelerator.distributed_type == "FSDP"

    def _owner(self, optimizer: Any) -> str | None:
        return owner.name if (owner := owner_of(optimizer, self.models)) else None

    def write(
        self, position: Position | None, safe_serialization: bool, engine_options: dict[str, Any], writer: Writer
    ) -> Contents:
        skipped = {model.name for model in self.models if not model.trained and self.options.skips(model)}
        paths = {
            model.name: self._write_sharded(model, writer, engine_options)
            for model in self.models
            if model.name not in skipped and not self._is_plain(model)
        }
        optimizers = [self._write_optimizer(writer, *numbered) for numbered in enumerate(self.prepared.optimizers)]
        paths |= self._write_plain(writer, skipped, safe_serialization)
        self._write_rest(writer)
        if position:
            writer.save(_position_file(writer.rank), vars(position))
        trained = [model.tag for model in self.models if model.engine and model.trained]
        if trained and writer.rank == 0 and engine_options.get("save_latest", True):
            writer.save_bytes("latest", trained[0].encode())
        models = [
            ModelRecord(
                name=model.name, trained=model.trained, path=paths.get(model.name), skipped=model.name in skipped
            )
            for model in self.models
        ]
        schedulers = [
            PartRecord(path=f"scheduler{suffix(index)}.bin", model=self._owner(scheduler.optimizers[0]))
            for index, scheduler in enumerate(self.prepared.schedulers)
        ]
        return Contents(models, optimizers, schedulers)

    def _write_sharded(self, model: LiveModel, writer: Writer, engine_options: dict[str, Any]) -> str:
        if self._is_fsdp(model):
            return fsdp.save_model(self.accelerator, model, writer)
        if model.engine and model.trained:
            engines.save_trained(model, writer, model.tag, **engine_options)
        else:
            engines.save_frozen(model, writer)
        return model.tag

    def _write_optimizer(self, writer: Writer, index: int, optimizer: Any) -> PartRecord:
        owner = owner_of(optimizer, self.models)
        if owner and self._is_fsdp(owner):
            return PartRecord(
                path=fsdp.save_optimizer(self.accelerator, optimizer, owner, index, writer), model=owner.name
            )
        name = f"optimizer{suffix(index)}.bin"
        _save_once(writer, name, optimizer)
        return PartRecord(path=name, model=self._owner(optimizer))

    def _write_plain(self, writer: Writer, skipped: set[str], safe_serialization: bool) -> dict[str, str]:
        """Runs the save hooks, which may take state dicts out of the list to save them in their own way."""
        plain = [model for model in self.models if self._is_plain(model)]
        paths: dict[str, str] = {}
        with writer.guard():
            weights = [model.held.state_dict() for model in plain]
            originals = list(weights)
            for hook in self.prepared.save_hooks:
                hook(list(self.prepared.models), weights, str(writer.staging))
            owners = {id(state): model.name for state, model in zip(originals, plain, strict=True)}
            for index, state in enumerate(weights):
                name = owners.get(id(state), plain[index].name if len(weights) == len(plain) else "")
                if name in skipped:
                    continue
                file = (
                    f"model{suffix(index)}.safetensors" if safe_serialization else f"pytorch_model{suffix(index)}.bin"
                )
                paths[name] = file
                if writer.rank == 0:
                    (writer.save_tensors if safe_serialization else writer.save)(file, state)
        return paths

    def _write_rest(self, writer: Writer) -> None:
        for index, scheduler in enumerate(self.prepared.schedulers):
            _save_once(writer, f"scheduler{suffix(index)}.bin", scheduler)
        for index, loader in self._stateful_loaders():
            _save_once(writer, f"dl_state_dict{suffix(index)}.bin", loader)
            with writer.guard():  # Stock has every rank overwrite that one file.
                writer.save(_own_loader_state(index, writer.rank), loader.state_dict())
        if self.accelerator.scaler is not None:
            _save_once(writer, "scaler.pt", self.accelerator.scaler)
        for index, custom in enumerate(self.prepared.custom_objects):
            _save_once(writer, f"custom_checkpoint_{index}.pkl", custom)
        states = {"step": self.accelerator.step, **randomness.capture(self.accelerator.device)}
        writer.save(f"random_states_{writer.rank}.pkl", states)

    def _stateful_loaders(self) -> list[tuple[int, Any]]:
        return [pair for pair in enumerate(self.prepared.loaders) if getattr(pair[1], "use_stateful_dataloader", False)]

    def load_request(self, model_options: dict[str, Any]) -> LoadRequest:
        strict = model_options.get("strict", True) and model_options.get("load_module_strict", True)
        return LoadRequest(self.models, self.options, self._needs, strict, bool(self.prepared.load_hooks))

    def _needs(self, checked: Checked) -> list[str]:
        """The files that `read` opens besides the models'. Raises if the checkpoint is of a differently built job."""
        found = len([name for name in checked.names if _CUSTOM.fullmatch(name)])
        if found > (registered := len(self.prepared.custom_objects)) or (checked.manifest and found != registered):
            raise CheckpointError(
                f"{checked.folder} holds {found} registered objects, but this job has {registered}. "
                "Call register_for_checkpointing with the same objects, in the same order, as the job that saved it."
            )
        names = [*self._optimizer_files(checked), *self._scheduler_files(checked), "random_states_0.pkl"]
        return names + [f"custom_checkpoint_{index}.pkl" for index in range(registered)]

    def _optimizer_files(self, checked: Checked) -> list[str]:
        owners = [self._owner(optimizer) for optimizer in self.prepared.optimizers]
        if checked.manifest:
            return _by_owner(checked, "optimizer", checked.manifest.optimizers, owners)
        sharded = [f"optimizer_{index}" for index in range(len(owners))]
        return [name if name in checked.names else f"optimizer{suffix(i)}.bin" for i, name in enumerate(sharded)]

    def _scheduler_files(self, checked: Checked) -> list[str]:
        owners = [self._owner(scheduler.optimizers[0]) for scheduler in self.prepared.schedulers]
        if checked.manifest:
            return _by_owner(checked, "scheduler", checked.manifest.schedulers, owners)
        return [f"scheduler{suffix(index)}.bin" for index in range(len(owners))]

    def read(self, checked: Checked, load_kwargs: dict[str, Any], model_options: dict[str, Any]) -> Position | None:
        accelerator, folder = self.accelerator, checked.folder
        options = dict(model_options)
        on_device = options.pop("map_location", None) == "on_device"
        device = accelerator.device if on_device else "cpu"
        saved = [model for model in self.models if model.name in checked.paths]
        for model in saved:
            if not self._is_plain(model):
                self._read_sharded(model, checked, options)
        plain = [model.held for model in self.models if self._is_plain(model) and model.name not in checked.skipped]
        for hook in self.prepared.load_hooks:
            hook(plain, str(folder))
        for model in self.models:
            if any(model.held is held for held in plain):
                _read_plain(model, checked, options)
        for optimizer, name in zip(self.prepared.optimizers, self._optimizer_files(checked), strict=True):
            if (owner := owner_of(optimizer, self.models)) and self._is_fsdp(owner):
                fsdp.load_optimizer(accelerator, optimizer, owner, folder, name)
            else:
                optimizer.load_state_dict(accelerate_utils.load(folder / name, map_location=device, **load_kwargs))
        self._read_rest(checked, load_kwargs)
        return _read_position(checked, accelerator.process_index, accelerator.num_processes)

    def _read_sharded(self, model: LiveModel, checked: Checked, options: dict[str, Any]) -> None:
        path = checked.paths[model.name]
        if self._is_fsdp(model):
            fsdp.load_model(self.accelerator, model, checked.folder, path)
        elif model.engine and model.trained:
            engines.load_trained(model, checked.folder, path, **options)
        else:
            engines.load_frozen(model, checked.folder / path)

    def _read_rest(self, checked: Checked, load_kwargs: dict[str, Any]) -> None:
        accelerator, folder, rank = self.accelerator, checked.folder, self.accelerator.process_index
        for scheduler, name in zip(self.prepared.schedulers, self._scheduler_files(checked), strict=True):
            scheduler.load_state_dict(accelerate_utils.load(folder / name, **load_kwargs))
        for index, loader in self._stateful_loaders():
            names = (_own_loader_state(index, rank), f"dl_state_dict{suffix(index)}.bin")
            if file := next((folder / name for name in names if (folder / name).is_file()), None):
                state = accelerate_utils.load(file, **{"weights_only": False, **load_kwargs})
                loader.load_state_dict(state)
                loader.dl_state_dict = state  # Or a save before the next batch would record the epoch's start.
        if accelerator.scaler is not None and "scaler.pt" in checked.names:
            accelerator.scaler.load_state_dict(accelerate_utils.load(folder / "scaler.pt"))
        for index, custom in enumerate(self.prepared.custom_objects):
            file = folder / f"custom_checkpoint_{index}.pkl"
            custom.load_state_dict(torch.load(file, map_location="cpu", weights_only=False))
        own = f"random_states_{rank}.pkl"
        states = accelerate_utils.load(folder / (own if own in checked.names else "random_states_0.pkl"))
        accelerator.step = states.get("step", accelerator.step)
        if own in checked.names:
            randomness.restore(states, accelerator.device)


def _own_loader_state(index: int, rank: int) -> str:
    return f"run_state/loader_{index}_rank_{rank}.pt"


def _position_file(rank: int) -> str:
    return f"run_state/position_{rank}.pt"


def _read_position(checked: Checked, rank: int, world: int) -> Position | None:
    if checked.manifest is None or checked.manifest.epoch is None:
        return None
    is_own = checked.world == world and (checked.folder / _position_file(rank)).is_file()
    position = Position(**torch.load(checked.folder / _position_file(rank if is_own else 0), weights_only=False))
    return position if is_own else position.for_another_rank()


def _save_once(writer: Writer, name: str, stateful: Any) -> None:
    """Every rank asks for the state, which may be a collective; rank 0 writes it."""
    with writer.guard(name):
        state = stateful.state_dict()
        if writer.rank == 0:
            writer.save(name, state)


def _by_owner(checked: Checked, kind: str, saved: list[PartRecord], owners: list[str | None]) -> list[str]:
    """Each live optimizer's or scheduler's file, found by its model, so that the order of `prepare` is free."""
    remaining, files = list(saved), []
    for owner in owners:
        if (part := next((part for part in remaining if part.model == owner), None)) is None:
            raise CheckpointError(
                f"{checked.folder} has no state for this job's {kind} of '{owner}'. "
                "Prepare the same objects as the job that saved it."
            )
        remaining.remove(part)
        files.append(part.path)
    return files


def _read_plain(model: LiveModel, checked: Checked, options: dict[str, Any]) -> None:
    if model.name not in checked.paths:
        raise CheckpointError(
            f"{checked.folder} has no weights for '{model.name}': a save hook took them. "
            "Register the load hook that goes with it."
        )
    file: Path = checked.folder / checked.paths[model.name]
    state = safetensors.torch.load_file(file) if file.suffix == ".safetensors" else accelerate_utils.load(file, "cpu")
    saved = {clean: state[name] for name, clean in clean_names(state).items()}
    live = model.held.state_dict(keep_vars=True)
    clean = clean_names(live)
    by_tensor = {id(live[name]): saved[clean[name]] for name in live if clean[name] in saved}  # Tied names share one.
    model.held.load_state_dict({name: by_tensor[id(t)] for name, t in live.items() if id(t) in by_tensor}, **options)
