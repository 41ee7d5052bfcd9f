"""Trainer's own steps of saving and loading, sent into the staging folder and through the backends."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from pathlib import Path
from typing import Any

import torch

from accel_ckpt.errors import CheckpointError
from accel_ckpt.export.hf.save_rules import has_adapters
from accel_ckpt.formats.names import TRAINER_STATE
from accel_ckpt.formats.text import read_json
from accel_ckpt.location import LocalPath, Location
from accel_ckpt.store.folder import State
from accel_ckpt.store.manifest import PartRecord
from accel_ckpt.store.run_folder import RunEntry
from accel_ckpt.training.backends.base import LiveModel
from accel_ckpt.training.backends.registry import find_models
from accel_ckpt.training.backends.wrappers import unwrap
from accel_ckpt.training.config import Config
from accel_ckpt.training.frontends.base import Frontend
from accel_ckpt.training.frontends.trainer import internals
from accel_ckpt.training.frontends.trainer.internals import patched
from accel_ckpt.training.frontends.trainer.weights import TopLevelWeights
from accel_ckpt.training.load.apply import load_model
from accel_ckpt.training.load.plan import LoadOptions, LoadPlan
from accel_ckpt.training.load.verify import VerifiedCheckpoint
from accel_ckpt.training.log import logger
from accel_ckpt.training.run import StockLimit
from accel_ckpt.training.save.parts import SavedParts, record_models
from accel_ckpt.training.save.unsharded import Export
from accel_ckpt.training.staging.writer import Writer
from accel_ckpt.training.state import schedules


class TrainerFrontend(Frontend):
    def __init__(self, config: Config, trainer: Any) -> None:
        super().__init__(config, trainer.accelerator)
        self.trainer, self._stock_save_model = trainer, trainer.save_model

    def models(self) -> list[LiveModel]:
        """The one being trained, then those in `models=`. Trainer's Accelerator forgets its models at each `train`."""
        trainer = self.trainer
        is_wrapped = trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled
        optimizers = [trainer.optimizer] if trainer.optimizer and not trainer.is_deepspeed_enabled else []
        held = trainer.model_wrapped if is_wrapped else unwrap(trainer.model)
        models = find_models(trainer.accelerator, [held], optimizers, self.config.models)
        self.config.check_names(models)
        return models

    def global_batch(self, models: list[LiveModel]) -> int:
        args = self.trainer.args
        return int(args.train_batch_size * args.gradient_accumulation_steps * self.cluster.topology.data_world)

    def stock_limit(self) -> StockLimit | None:
        return self._beyond_total_limit if self.trainer.args.save_total_limit or self.config.retention.is_set else None

    def _beyond_total_limit(self, entries: list[RunEntry]) -> list[RunEntry]:
        """As Trainer counts: the best and the newest are kept, within the limit if it allows."""
        if (limit := self.trainer.args.save_total_limit or 0) <= 0:
            return []
        entries = [entry for entry in entries if entry.state is not State.INCOMPLETE]
        best = best_in(entries[-1].folder)
        return [entry for entry in entries[:-1] if entry.folder.name != best][: max(len(entries) - limit, 0)]

    def weights(self, model: LiveModel) -> TopLevelWeights:
        return TopLevelWeights(self.trainer, model, self.cluster, self.exporter, self._stock_save_model)

    def exports(self, models: list[LiveModel], weights: TopLevelWeights | None = None) -> list[Export]:
        model, is_resumable = models[0], not self.trainer.args.save_only_model
        is_due = model.backend.exports_from_shards and is_resumable and self.config.wants_copy(model)
        own = (weights or self.weights(model)).plan if is_due else None
        return ([Export(model.name, "", own)] if own else []) + super().exports(models[1:])

    def _skips_frozen(self, model: LiveModel) -> bool:
        is_wanted = has_adapters(model.bare) or (self.config.skips(model) and model.backend.holds_optimizer)
        return is_wanted and model.backend.can_skip_frozen and bool(model.frozen_names())

    def write(
        self, models: list[LiveModel], save_checkpoint: Callable[[], None], extra: dict[str, Any], writer: Writer
    ) -> SavedParts:
        trainer, (model, *others), staging = self.trainer, models, str(writer.staging)
        weights, without_frozen = self.weights(model), self._skips_frozen(model)
        paths: dict[str, str] = {}
        optimizers: list[PartRecord] = []

        def in_staging(step: Callable[[str], None]) -> Callable[..., None]:
            return writer.guard()(lambda *_, **__: step(staging))

        def write_model(_: str) -> None:
            if path := weights.write(writer, without_frozen):
                paths[model.name] = path

        def write_optimizer(stock: Callable[[str], None], _: str) -> None:
            if internals.is_overridden(trainer, "_save_optimizer_and_scheduler"):
                stock(staging)
                for name in LocalPath(staging).names():
                    if name.startswith(("global_step", "pytorch_model_fsdp")):
                        paths[model.name] = name
            else:
                self._write_optimizer(model, writer, without_frozen, paths, optimizers)

        def save_state(_: str) -> None:
            # The last step before Trainer prunes, and after its arguments were pickled.
            stack.enter_context(patched(trainer.args, save_total_limit=None))
            with writer.guard(TRAINER_STATE):
                type(trainer.state).save_to_json(trainer.state, f"{staging}/{TRAINER_STATE}")

        steps = {
            "save_model": in_staging(write_model),
            "_save_optimizer_and_scheduler": in_staging(
                partial(write_optimizer, trainer._save_optimizer_and_scheduler)
            ),
            "_save_scaler": in_staging(trainer._save_scaler),
            "_save_rng_state": in_staging(trainer._save_rng_state),
            "_push_from_checkpoint": lambda *_: None,
        }
        with writer.guard(), ExitStack() as stack:
            stack.enter_context(patched(trainer, **steps))
            stack.enter_context(patched(trainer.state, save_to_json=save_state))
            save_checkpoint()
        for name, state in extra.items():
            writer.save(name, state)
        skipped = {other.name for other in others if not other.trained and self.config.skips(other)}
        paths |= {other.name: other.backend.save(writer) for other in others if other.name not in skipped}
        records = record_models(
            models, paths, skipped | ({model.name} if without_frozen else set()), writer, self.exporter
        )
        return SavedParts(records, optimizers, exports=self.exports(models, weights))

    def _write_optimizer(
        self, model: LiveModel, writer: Writer, without_frozen: bool, paths: dict[str, str], records: list[PartRecord]
    ) -> None:
        """With the model's own files, if it is sharded."""
        trainer, backend = self.trainer, model.backend
        if backend.holds_optimizer:
            paths[model.name] = backend.save(writer, without_frozen, tag=f"global_step{backend.optimizer_steps()}")
            if writer.rank == 0:
                writer.save_bytes("latest", paths[model.name].encode())
        else:
            if not backend.is_replicated:
                paths[model.name] = backend.save(writer, without_frozen, adapter_only=has_adapters(model.bare))
            path = backend.save_optimizer(writer, trainer.optimizer, 0, "optimizer.pt")
            records.append(PartRecord(path=path, model=model.name))
        if not _is_held_by_engine(trainer.lr_scheduler):
            writer.save_once("scheduler.pt", trainer.lr_scheduler)

    def require_finished(self, checkpoint: VerifiedCheckpoint) -> None:
        """A plain Trainer's folder shows by what it lacks that its save did not finish."""
        names = [TRAINER_STATE]
        if not (checkpoint.manifest or self.trainer.args.save_only_model):
            names.append("rng_state_0.pth" if checkpoint.world > 1 else "rng_state.pth")
            names += [] if _has_optimizer(checkpoint) else ["optimizer.pt"]
        checkpoint.require(names)

    def load_options(self, checkpoint: VerifiedCheckpoint, arguments: dict[str, Any]) -> LoadOptions:
        backend = self.models()[0].backend
        with_optimizer = backend.holds_optimizer if arguments.get("best") else _has_optimizer(checkpoint)
        if not (with_optimizer or arguments.get("best")):
            if backend.needs_all_ranks:
                raise CheckpointError(
                    f"{checkpoint.folder} holds only weights, as `save_only_model` leaves it, and a sharded job cannot "
                    "resume from that. Start a new run from it with from_pretrained."
                )
            logger.warning(f"{checkpoint.folder} holds only weights: the optimizer and the schedule start again.")
        return LoadOptions(with_optimizer=with_optimizer, frozen_is_optional=True, accepts_exported=True)

    @contextmanager
    def resuming(self, resume: Callable[[], None]) -> Iterator[None]:
        """Trainer's own loading waits until its optimizer is prepared. Then `resume` is called, and leads to `read`."""
        trainer = self.trainer
        self._stock_load_model = internals.as_it_is(trainer, "_load_from_checkpoint")
        self._stock_load_optimizer = internals.as_it_is(trainer, "_load_optimizer_and_scheduler")
        with (
            internals.without_loading_models(trainer),
            patched(trainer, _load_optimizer_and_scheduler=lambda _: resume()),
        ):
            yield

    def read(self, plan: LoadPlan) -> None:
        trainer, (model, *others), folder = self.trainer, plan.models, str(plan.checkpoint.folder)
        for other in others:
            if other.name in plan.sources:
                load_model(other, plan)
        with internals.beneath_overrides(
            trainer,
            _load_from_checkpoint=partial(self._read_model, plan),
            _load_optimizer_and_scheduler=partial(self._read_optimizer, plan),
        ):
            if trainer.is_deepspeed_enabled:
                load_model(model, plan)
            else:
                self._stock_load_model(folder, *([model.held] if trainer.is_fsdp_enabled else []))
            self._stock_load_optimizer(folder)

    def read_best(self, plan: LoadPlan, stock: Callable[[], None]) -> None:
        load = partial(type(self.trainer)._load_from_checkpoint, self.trainer, str(plan.checkpoint.folder))
        with internals.beneath_overrides(self.trainer, _load_best_model=lambda _: self._read_model(plan, load)):
            stock()

    def _read_model(self, plan: LoadPlan, stock: Callable[..., None], *arguments: Any, **options: Any) -> None:
        model = plan.models[0]
        backend, source, is_adapter = model.backend, plan.sources[model.name], has_adapters(model.bare)
        if source.change or backend.holds_optimizer or (backend.has_fsdp_files and not source.is_exported):
            load_model(model, plan, **({"adapter_only": is_adapter} if backend.has_fsdp_files else {}))
        elif source.is_exported and not is_adapter and getattr(model.bare, "hf_quantizer", None) is None:
            # Trainer would load these by their names on disk, and silently miss every fused expert.
            dtypes = {tensor.dtype for tensor in model.tensors().values() if tensor.is_floating_point()}
            widest = reduce(torch.promote_types, dtypes)  # It casts all to one type, which must round none.
            model.bare.load_state_dict(
                type(model.bare).from_pretrained(plan.checkpoint.folder, dtype=widest).state_dict()
            )
        else:
            stock(*arguments, **options)

    def _read_optimizer(self, plan: LoadPlan, stock: Callable[[str], None], folder: str) -> None:
        checkpoint, model, scheduler = plan.checkpoint, plan.models[0], self.trainer.lr_scheduler
        if not (model.backend.holds_optimizer or plan.sources[model.name].change):
            stock(folder)
        elif _is_held_by_engine(scheduler):
            return
        elif "scheduler.pt" in checkpoint.names:
            scheduler.load_state_dict(torch.load(checkpoint.folder / "scheduler.pt"))
        else:
            schedules.fast_forward(scheduler, saved_step(checkpoint))


def _is_held_by_engine(scheduler: Any) -> bool:
    return type(scheduler).__name__ == "DeepSpeedSchedulerWrapper"


def _has_optimizer(checkpoint: VerifiedCheckpoint) -> bool:
    return any(name.startswith(("optimizer", "global_step")) for name in checkpoint.names)


def saved_step(checkpoint: VerifiedCheckpoint) -> int:
    """Transformers 4 reads its own state only after the optimizer's."""
    return int(read_json(LocalPath(checkpoint.folder / TRAINER_STATE))["global_step"])


def best_in(folder: Location) -> str:
    """As the newest checkpoint records it: the live Trainer may have moved on, if this runs in the background."""
    return Path(read_json(folder / TRAINER_STATE).get("best_model_checkpoint") or "").name
