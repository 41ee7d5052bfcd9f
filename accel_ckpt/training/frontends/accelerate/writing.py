"""The files of `Accelerator.save_state`, under its names and in its order."""

from collections.abc import Collection
from functools import partial
from typing import Any

from accel_ckpt.checkpoint.saved import suffix
from accel_ckpt.formats.names import LATEST
from accel_ckpt.store.manifest import PartRecord
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.frontends.accelerate import parts
from accel_ckpt.training.frontends.accelerate.hooks import SaveHooks, run_save_hooks
from accel_ckpt.training.frontends.accelerate.internals import prepared_by
from accel_ckpt.training.frontends.loop import random_states
from accel_ckpt.training.frontends.loop.frontend import LoopFrontend
from accel_ckpt.training.save.parts import SavedParts, record_models
from accel_ckpt.training.staging.writer import Writer
from accel_ckpt.training.state import schedules


class Writing:
    """One save."""

    def __init__(
        self,
        frontend: LoopFrontend,
        accelerator: Any,
        models: list[LiveModel],
        hooks: SaveHooks,
        options: dict[str, Any],
    ) -> None:
        self._frontend, self._accelerator, self._prepared = frontend, accelerator, prepared_by(accelerator)
        self._models, self._hooks, self._options = models, hooks, dict(options)
        self._is_safe = self._options.pop("safe_serialization", True)

    def write(self, writer: Writer) -> SavedParts:
        frontend, prepared, models = self._frontend, self._prepared, self._models
        skipped = frontend.skipped(models, self._options)
        paths = frontend.write_shards(models, skipped, self._options, writer)
        optimizers = [self._write_optimizer(writer, *numbered) for numbered in enumerate(prepared.optimizers)]
        taken: dict[str, Collection[str]] = {}
        with writer.guard():
            left = run_save_hooks(self._hooks.own, prepared, models, writer, taken, frontend.warn_once)
            for position, (model, state) in enumerate(left):
                if model.trained or model.name not in skipped:
                    paths[model.name] = model.backend.save(
                        writer, model.name in skipped, state=state, position=position, safe_serialization=self._is_safe
                    )
        schedulers = [self._write_scheduler(writer, *numbered) for numbered in enumerate(prepared.schedulers)]
        self._write_loaders(writer)
        if self._accelerator.scaler is not None:
            writer.save_once("scaler.pt", self._accelerator.scaler)
        self._write_random_states(writer)
        registered = {}
        for index, custom in enumerate(prepared.custom_objects):
            writer.catch_up()  # Its `state_dict` may be a collective.
            registered[index] = writer.save_once(f"custom_checkpoint_{index}.pkl", custom)
        frontend.warn_of_lost_schedules(models, "Pass it to accelerator.prepare or register_for_checkpointing.")
        engines = [model.tag for model in models if model.backend.holds_optimizer]
        if engines and writer.rank == 0 and self._options.get("save_latest", True):
            writer.save_bytes(LATEST, engines[0].encode())
        return SavedParts(
            record_models(models, paths, skipped, writer, frontend.exporter),
            partial(frontend.take_stock, models, registered),
            optimizers,
            schedulers,
            frontend.exports(models),
            taken_by_hooks=taken,
        )

    def _write_optimizer(self, writer: Writer, position: int, optimizer: Any) -> PartRecord:
        path = f"optimizer{suffix(position)}.bin"
        if owner := parts.owner_of(optimizer, self._models):
            return PartRecord(path=owner.backend.save_optimizer(writer, optimizer, position, path), model=owner.name)
        writer.save_once(path, optimizer)
        return PartRecord(path=path, model=None)

    def _write_scheduler(self, writer: Writer, position: int, scheduler: Any) -> PartRecord:
        path, world = f"scheduler{suffix(position)}.bin", self._accelerator.num_processes
        writer.save_once(path, scheduler)
        return PartRecord(
            path=path,
            model=parts.owners_name(scheduler.optimizers[0], self._models),
            ticks=schedules.ticks_per_step(scheduler, world),
            points=schedules.points_of(scheduler, world),
        )

    def _write_loaders(self, writer: Writer) -> None:
        if writer.rank == 0:
            for name, loader in parts.sampler_files(self._prepared).items():
                writer.save(name, loader.get_sampler())
        for index, loader in parts.stateful_loaders(self._prepared):
            writer.save_once(f"dl_state_dict{suffix(index)}.bin", loader)
            with writer.guard():  # Stock has every rank overwrite that one file.
                writer.save(parts.own_loader_state(index, writer.rank), loader.state_dict())

    def _write_random_states(self, writer: Writer) -> None:
        further = {"step": self._accelerator.step}
        shufflers = parts.shufflers_between_epochs(self._accelerator)
        if shufflers and self._frontend.data.snapshot() is None:
            further["shufflers"] = {index: generator.get_state() for index, generator in shufflers.items()}
        random_states.write(self._frontend, writer, **further)
