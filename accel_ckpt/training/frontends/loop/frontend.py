"""What a `CheckpointManager` needs from the library under the script's loop."""

from abc import abstractmethod
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from accel_ckpt.errors import UsageError
from accel_ckpt.formats.names import TRAINER_STATE
from accel_ckpt.store.remote.addresses import Address
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.backends.registry import find_models
from accel_ckpt.training.checkpointer import Checkpointer
from accel_ckpt.training.config import Config
from accel_ckpt.training.frontends.base import Frontend
from accel_ckpt.training.frontends.loop.folders import Folders
from accel_ckpt.training.load.plan import LoadOptions, LoadPlan
from accel_ckpt.training.load.verify import VerifiedCheckpoint
from accel_ckpt.training.load.weights import WEIGHTS_ALONE, load_weights
from accel_ckpt.training.log import WarnOnce
from accel_ckpt.training.save.parts import SaveInfo
from accel_ckpt.training.save.pipeline import Saver
from accel_ckpt.training.save.request import SaveRequest
from accel_ckpt.training.staging.writer import Writer
from accel_ckpt.training.state.data_position import DataTracker


class LoopFrontend(Frontend):
    """In its methods, `options` and `arguments` are the user's further keywords for one save or load."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.warn_once = WarnOnce()
        self.data = DataTracker(self.runtime.topology, self.runtime.device)

    @abstractmethod
    def held(self) -> list[Any]:
        """The models that the library holds, in its order. It must be quick enough for every batch."""

    @property
    @abstractmethod
    def accumulation(self) -> int:
        """The batches of one optimizer step."""

    @property
    @abstractmethod
    def is_between_steps(self) -> bool:
        """False while gradients are being accumulated."""

    def models(self) -> list[LiveModel]:
        models = find_models(self.runtime, self.held(), self.optimizers(), self.config.models or {})
        self.config.check_names(models)
        return models

    def global_batch(self, models: list[LiveModel]) -> int | None:
        return next(filter(None, (model.backend.global_batch for model in models)), None)

    def folders(self, core: Checkpointer) -> Folders:
        return Folders(core, self.config.root)

    def loaders(self) -> list[Any]:
        """Those that the library holds."""
        return []

    def as_loader(self, given: Any) -> Any:
        """The DataLoader behind what the script has passed to `batches`."""
        return given

    def note_earlier_steps(self) -> None:
        """When the manager is made: tells the count of steps about those that nobody has counted."""
        return

    def steps_of_schedules(self) -> int:
        """How far the schedulers have come, for a checkpoint that records no step."""
        return 0

    # A save.

    @abstractmethod
    def request(self, folder: Path, models: list[LiveModel], info: SaveInfo, options: dict[str, Any]) -> SaveRequest:
        """The manager adds the run."""

    def after_save(self, saver: Saver) -> None:
        """The save may still be going on in the background."""
        return

    def skipped(self, models: list[LiveModel], options: dict[str, Any]) -> set[str]:
        """The names of the models whose frozen weights are left out."""
        names = set()
        for model in models:
            is_excluded = options.get("exclude_frozen_parameters") and model.backend.holds_optimizer
            if (is_excluded or self.config.skips(model)) and (not model.trained or model.frozen_names()):
                names.add(model.name)
        return names

    def write_shards(
        self, models: list[LiveModel], skipped: set[str], options: dict[str, Any], writer: Writer
    ) -> dict[str, str]:
        """Saves all but the plain models, and returns each one's path."""
        options = {name: value for name, value in options.items() if name != "exclude_frozen_parameters"}
        if options.get("tag") and len(models) > 1:
            raise UsageError("With one `tag`, the job's models would overwrite each other's files. Leave `tag` out.")
        paths = {}
        for model in models:
            if (model.trained or model.name not in skipped) and not model.backend.is_replicated:
                paths[model.name] = model.backend.save(writer, model.name in skipped, **options)
        return paths

    def warn_of_lost_schedules(self, models: list[LiveModel], advice: str) -> None:
        """A scheduler shows by the `initial_lr` that it leaves in its optimizer's groups."""
        may_be_registered = any(hasattr(each, "optimizer") or hasattr(each, "scheduler") for each in self.registered())
        if self.cluster.rank or may_be_registered:
            return
        scheduled = {owner for owner, _ in self.schedulers(models)}
        for model in models:
            if not model.has_optimizer or model.name in scheduled or model.backend.scheduler is not None:
                continue
            if any("initial_lr" in group for group in model.backend.torch_optimizer.param_groups):
                self.warn_once(
                    f"The optimizer of '{model.name}' has a learning-rate scheduler that is not saved, so a resumed "
                    f"run starts its schedule again. {advice}"
                )

    # A load.

    def load_options(self, checkpoint: VerifiedCheckpoint, arguments: dict[str, Any]) -> LoadOptions:
        is_whole = not arguments.get("load_module_only")
        options = LoadOptions(
            with_optimizer=is_whole and arguments.get("load_optimizer_states", True),
            with_schedule=is_whole and arguments.get("load_lr_scheduler_states", True),
            frozen_is_optional=TRAINER_STATE in checkpoint.names,  # DeepSpeed's part of it is ours to load too.
            arguments=arguments,
        )
        return self.completed(options, arguments)

    def completed(self, options: LoadOptions, arguments: dict[str, Any]) -> LoadOptions:
        """With what holds for a load of weights alone too."""
        return replace(
            options, strict=bool(arguments.get("strict", True) and arguments.get("load_module_strict", True))
        )

    def start_from(self, source: Address, arguments: dict[str, Any]) -> None:
        """A collective. Loads the weights alone, and leaves all else as it is before a run's first step."""
        models, cluster, options = self.models(), self.cluster, self.completed(WEIGHTS_ALONE, arguments)
        self.after_weights(load_weights(source, models, cluster, self.config, options, self.lone_parameters(models)))
        cluster.agree("load_state", partial(self.script_settings(models).start_afresh, cluster.world))
        self.data.go_on_from(None)

    def after_weights(self, plan: LoadPlan) -> None:
        """A collective, after a load of weights alone."""
        return
