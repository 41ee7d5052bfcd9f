"""A Trainer as the `Checkpointer` sees it: its models, optimizer, callbacks and limit on checkpoints."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from accel_ckpt.catalog.catalog import Catalog
from accel_ckpt.catalog.entry import Entry
from accel_ckpt.catalog.retention import StockLimit
from accel_ckpt.checkpoint.saved import suffix
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.backends.registry import find_models
from accel_ckpt.training.backends.wrappers import unwrap
from accel_ckpt.training.cluster.rounds import Wording
from accel_ckpt.training.config import Config
from accel_ckpt.training.frontends.accelerators import runtime_of
from accel_ckpt.training.frontends.base import Frontend, Root
from accel_ckpt.training.frontends.trainer import internals
from accel_ckpt.training.frontends.trainer.beside import saving_beside_the_checkpoints
from accel_ckpt.training.frontends.trainer.library_save import LibrarySave
from accel_ckpt.training.frontends.trainer.reading import CheckpointReading
from accel_ckpt.training.frontends.trainer.weights import TopLevelWeights
from accel_ckpt.training.load.plan import LoadOptions, LoadPlan
from accel_ckpt.training.load.verify import VerifiedCheckpoint
from accel_ckpt.training.runtime import Runtime
from accel_ckpt.training.save.costs import takes_any_figures
from accel_ckpt.training.save.unsharded import Export

_WORDING = Wording(
    {
        "save_state": "Trainer's save",
        "load_state": "Trainer's load",
        "resume": "Trainer's resume",
        "save_if_due": "Trainer's step",
    },
    "Its own log may say more.",
)
_WITHOUT_STATE = ("accel_ckpt.", "transformers.")
"""Our own callback, and the trackers and progress bars."""


class TrainerFrontend(Frontend):
    def __init__(self, config: Config, trainer: Any) -> None:
        super().__init__(config)
        self.cluster.wording = _WORDING
        self.trainer, self._stock_save_model = trainer, saving_beside_the_checkpoints(trainer)
        self._library = LibrarySave(trainer, self.cluster, self._stock_save_model)
        self.reading = CheckpointReading(self, trainer)

    @property
    def runtime(self) -> Runtime:
        return runtime_of(self.trainer.accelerator)

    def models(self) -> list[LiveModel]:
        """The one being trained, then those in `models=`. Trainer's Accelerator forgets its models at each `train`."""
        trainer = self.trainer
        is_wrapped = trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled
        held = trainer.model_wrapped if is_wrapped else unwrap(trainer.model)
        models = find_models(self.runtime, [held], self.optimizers(), self.config.models or {})
        if not models[0].trained and any(p.requires_grad for p in held.parameters()):  # Its layers may step themselves.
            models[0] = replace(models[0], trained=True)
        self.config.check_names(models)
        return models

    def optimizers(self) -> list[Any]:
        return [self.trainer.optimizer] if self.trainer.optimizer and not self.trainer.is_deepspeed_enabled else []

    def schedulers(self, models: list[LiveModel]) -> list[tuple[str, Any]]:
        return [(models[0].name, self.trainer.lr_scheduler)]

    def roots(self) -> list[Root]:
        roots, counts = [Root("", self.trainer, internals.stock_attributes())], Counter[str]()
        for callback in self.trainer.callback_handler.callbacks:
            name = type(callback).__name__
            if hasattr(callback, "__dict__") and not type(callback).__module__.startswith(_WITHOUT_STATE):
                roots.append(Root(f"{name}{suffix(counts[name])}", callback))
                counts[name] += 1
        return roots

    def modules_as_built(self) -> list[Any]:
        return [each for each in (self.trainer.model, *(self.config.models or {}).values()) if each is not None]

    def batching(self, arguments: Iterable[str]) -> list[object]:
        return [self.cluster.world, *(getattr(self.trainer.args, name, None) for name in arguments)]

    def track(self, figures: dict[str, float], step: int) -> None:
        """Not by `trainer.log`, which subclasses make a collective, and whose history scripts read."""
        trainer = self.trainer
        for callback in trainer.callback_handler.callbacks if trainer.is_in_train else ():
            if takes_any_figures(callback):
                callback.on_log(trainer.args, trainer.state, trainer.control, logs=dict(figures), model=trainer.model)

    def saves_on_each_node(self) -> bool:
        return bool(self.trainer.args.save_on_each_node)

    def global_batch(self, models: list[LiveModel]) -> int:
        args, topology = self.trainer.args, self.runtime.topology
        return int(args.train_batch_size * args.gradient_accumulation_steps * topology.data_world // topology.pieces)

    def stock_limit(self) -> StockLimit | None:
        """`keep_last` takes its place. The other rules only spare checkpoints from it."""
        rules = self.config.retention
        if rules.keep_last or not (self.trainer.args.save_total_limit or rules.is_set):
            return None
        return self._beyond_total_limit

    def _beyond_total_limit(self, catalog: Catalog, entries: list[Entry]) -> list[Entry]:
        """As Trainer counts: the best and the newest are kept, within the limit if it allows."""
        if (limit := self.trainer.args.save_total_limit or 0) <= 0:
            return []
        best = catalog.trainers_best  # Not the live Trainer's, which moves on beside a background save.
        return [entry for entry in entries[:-1] if entry is not best][: max(len(entries) - limit, 0)]

    def weights(self, model: LiveModel) -> TopLevelWeights:
        is_wanted = self.config.wants_copy(model)
        return TopLevelWeights(
            self.trainer, model, self.cluster, self.exporter, self._stock_save_model, self._library, is_wanted
        )

    def try_side_files(self) -> None:
        super().try_side_files()
        self.weights(self.models()[0]).try_side_files()

    def exports(self, models: list[LiveModel], weights: TopLevelWeights | None = None) -> list[Export]:
        model, weights = models[0], weights or self.weights(models[0])
        own = weights.plan if weights.is_made_after_commit else None
        return ([Export(model.name, "", own)] if own else []) + super().exports(models[1:])

    def load_options(self, checkpoint: VerifiedCheckpoint, arguments: dict[str, Any]) -> LoadOptions:
        return self.reading.load_options(checkpoint, arguments)

    def read(self, plan: LoadPlan) -> None:
        self.reading.read(plan)
