"""A job that has called `deepspeed.initialize` itself. Its checkpoints have the layout of Accelerate's."""

from functools import cached_property, partial
from pathlib import Path
from typing import Any

from accel_ckpt.formats.names import LATEST
from accel_ckpt.training.backends.deepspeed.internals import checks, training
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.config import Config
from accel_ckpt.training.frontends.loop import random_states
from accel_ckpt.training.frontends.loop.frontend import LoopFrontend
from accel_ckpt.training.load.apply import load_model
from accel_ckpt.training.load.plan import LoadPlan
from accel_ckpt.training.runtime import Runtime
from accel_ckpt.training.save.parts import SavedParts, SaveInfo, record_models
from accel_ckpt.training.save.request import SaveRequest
from accel_ckpt.training.staging.writer import Writer


class EngineFrontend(LoopFrontend):
    def __init__(self, config: Config, engine: Any) -> None:
        checks.require_engine(engine)
        self.engine = engine
        self._loaders: dict[Any, Any] = {}
        super().__init__(config)

    @cached_property
    def runtime(self) -> Runtime:
        return Runtime(training.topology_of(self.engine), self.engine.device, uses_deepspeed=True)

    @property
    def accumulation(self) -> int:
        return int(self.engine.gradient_accumulation_steps())

    @property
    def is_between_steps(self) -> bool:
        return training.is_between_steps(self.engine)

    def held(self) -> list[Any]:
        return [self.engine]

    def schedulers(self, models: list[LiveModel]) -> list[tuple[str, Any]]:
        return [(model.name, model.backend.scheduler) for model in models if model.backend.scheduler is not None]

    def as_loader(self, given: Any) -> Any:
        if not training.wraps_a_loader(given):
            return given
        return self._loaders.setdefault(given, training.loader_in(given))

    def request(self, folder: Path, models: list[LiveModel], info: SaveInfo, options: dict[str, Any]) -> SaveRequest:
        options = {name: value for name, value in options.items() if name != "safe_serialization"}
        return SaveRequest(folder, models, partial(self._write, models, options), info)

    def _write(self, models: list[LiveModel], options: dict[str, Any], writer: Writer) -> SavedParts:
        skipped = self.skipped(models, options)
        paths = self.write_shards(models, skipped, options, writer)
        if paths and writer.rank == 0 and options.get("save_latest", True):
            writer.save_bytes(LATEST, next(iter(paths.values())).encode())
        self.write_loop(models, writer)
        records = record_models(models, paths, skipped, writer, self.exporter)
        return SavedParts(records, partial(self.take_stock, models, {}), exports=self.exports(models))

    def write_loop(self, models: list[LiveModel], writer: Writer) -> None:
        """What the script's loop needs beside the engines."""
        self.warn_of_lost_schedules(models, "Pass it to deepspeed.initialize as `lr_scheduler`.")
        random_states.write(self, writer)

    def read(self, plan: LoadPlan) -> None:
        options = {name: value for name, value in plan.options.arguments.items() if name != "load_kwargs"}
        for model in plan.models:
            if model.name in plan.sources:
                load_model(model, plan, **options)
        self.read_loop(plan)

    def read_loop(self, plan: LoadPlan) -> None:
        # Without an Accelerator, the data tracker takes each batch for a step.
        random_states.read(self, plan, plan.checkpoint.skip_steps * self.accumulation)
