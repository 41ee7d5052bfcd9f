"""Trainer's own steps of saving and loading, sent into the staging folder and through the backends."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from accel_ckpt.catalog.catalog import Catalog
from accel_ckpt.catalog.entry import Entry
from accel_ckpt.catalog.retention import StockLimit
from accel_ckpt.checkpoint.saved import suffix
from accel_ckpt.checkpoint.trainer_state import read_trainer_state
from accel_ckpt.errors import CheckpointError
from accel_ckpt.export.hf.save_rules import has_adapters
from accel_ckpt.formats.names import TRAINER_STATE
from accel_ckpt.hooks.attributes import patched
from accel_ckpt.location import LocalPath
from accel_ckpt.store.manifest import PartRecord
from accel_ckpt.training.backends.base import load_optimizer_file
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.backends.registry import find_models
from accel_ckpt.training.backends.wrappers import unwrap
from accel_ckpt.training.cluster.ranks import nothing
from accel_ckpt.training.cluster.rounds import Wording
from accel_ckpt.training.config import Config
from accel_ckpt.training.frontends.accelerators import runtime_of
from accel_ckpt.training.frontends.base import Frontend, Root
from accel_ckpt.training.frontends.trainer import internals
from accel_ckpt.training.frontends.trainer.beside import saving_beside_the_checkpoints
from accel_ckpt.training.frontends.trainer.library_save import LibrarySave
from accel_ckpt.training.frontends.trainer.weights import TopLevelWeights
from accel_ckpt.training.load.apply import load_model
from accel_ckpt.training.load.from_copy import load_by_from_pretrained
from accel_ckpt.training.load.plan import LoadOptions, LoadPlan
from accel_ckpt.training.load.verify import VerifiedCheckpoint
from accel_ckpt.training.load.weights import WEIGHTS_ALONE, load_weights
from accel_ckpt.training.log import logger
from accel_ckpt.training.passes import reading
from accel_ckpt.training.runtime import Runtime
from accel_ckpt.training.save.costs import takes_any_figures
from accel_ckpt.training.save.parts import SavedParts, record_models
from accel_ckpt.training.save.unsharded import Export
from accel_ckpt.training.staging.writer import Writer
from accel_ckpt.training.state import schedules
from accel_ckpt.training.state.pickles import load_for

_SAVE_OPTIMIZER = "_save_optimizer_and_scheduler"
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


class SavedElsewhere(CheckpointError):
    """A subclass's `_save_checkpoint` has taken none of Trainer's steps for the checkpoint's folder."""


class TrainerFrontend(Frontend):
    def __init__(self, config: Config, trainer: Any) -> None:
        super().__init__(config)
        self.cluster.wording = _WORDING
        self.trainer, self._stock_save_model = trainer, saving_beside_the_checkpoints(trainer)
        self._library = LibrarySave(trainer, self.cluster, self._stock_save_model)
        self._has_weights = False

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

    def _skips_frozen(self, model: LiveModel) -> bool:
        is_wanted = has_adapters(model.bare) or (self.config.skips(model) and model.backend.holds_optimizer)
        return is_wanted and bool(model.frozen_names())

    def write(
        self,
        models: list[LiveModel],
        weights: TopLevelWeights,
        save_checkpoint: Callable[[], None],
        folder: Path,
        extra: dict[str, Any],
        writer: Writer,
    ) -> SavedParts:
        """Only the steps that name the checkpoint's `folder` are ours. A subclass may save elsewhere too."""
        trainer, (model, *others), staging = self.trainer, models, str(writer.staging)
        without_frozen = self._skips_frozen(model)
        is_untraced = bool(weights.untraced)  # Asked now, while no rank can have failed in a subclass's code.
        paths: dict[str, str] = {}
        written: list[list[PartRecord]] = []

        taken: list[str] = []
        is_gathered = model.backend.needs_all_ranks and not model.backend.exports_from_shards
        is_subclassed = internals.writes_checkpoints_itself(trainer) or internals.is_overridden(
            trainer, _SAVE_OPTIMIZER
        )

        def is_ours(path: Any) -> bool:
            return path is not None and os.path.realpath(path) in (os.path.realpath(folder), os.path.realpath(staging))

        def in_staging(name: str, step: Callable[[str], None] | None = None) -> Callable[..., Any]:
            stock = internals.as_it_is(trainer, name)

            def redirected(*given: Any, **named: Any) -> Any:
                if not is_ours(given[0] if given else named.get("output_dir")):
                    return stock(*given, **named)
                taken.append(name)
                with writer.guard():
                    (step or stock)(staging)
                if name == "save_model" and is_gathered and writer.copies_state:  # Rank 0 has written it all the same.
                    self.cluster.agree("save_state")
                return None

            return redirected

        def write_model(_: str) -> None:
            if path := weights.write(writer, without_frozen):
                paths[model.name] = path

        def write_optimizer(stock: Callable[[str], None], output_dir: str) -> None:
            if output_dir != staging:
                return stock(output_dir)
            with writer.at_once() if internals.is_overridden(trainer, _SAVE_OPTIMIZER) else nullcontext():
                return written.append(self._write_optimizer(model, writer, without_frozen, paths))

        def save_state(json_path: str) -> None:
            if not is_ours(os.path.dirname(json_path)):
                type(trainer.state).save_to_json(trainer.state, json_path)
                return
            # The last step before Trainer prunes, and after its arguments were pickled.
            stack.enter_context(patched(trainer.args, save_total_limit=None))
            with writer.guard(TRAINER_STATE):
                type(trainer.state).save_to_json(trainer.state, f"{staging}/{TRAINER_STATE}")

        steps = {
            "save_model": in_staging("save_model", write_model),
            **{name: in_staging(name) for name in (_SAVE_OPTIMIZER, "_save_scaler", "_save_rng_state")},
            "_push_from_checkpoint": lambda *_: None,
        }
        is_empty = False
        with writer.guard(), ExitStack() as stack:
            stack.enter_context(patched(trainer, **steps))
            stack.enter_context(internals.beneath_overrides(trainer, **{_SAVE_OPTIMIZER: write_optimizer}))
            stack.enter_context(patched(trainer.state, save_to_json=save_state))
            self.cluster.run_foreign(
                "Trainer's save", save_checkpoint, is_subclassed or is_untraced or not writer.copies_state
            )
            is_empty = internals.writes_checkpoints_itself(trainer) and not self.cluster.any("save_state", bool(taken))
        if is_empty:
            raise SavedElsewhere(f"{type(trainer).__name__} saves in a way of its own, and so without accel_ckpt.")
        is_resumable = not trainer.args.save_only_model
        if is_resumable and internals.is_overridden(trainer, _SAVE_OPTIMIZER) and not model.backend.is_replicated:
            if shards := self.cluster.on_first("save_state", lambda: _shards_in(writer.staging)):
                paths[model.name] = shards
            elif model.backend.exports_from_shards:
                paths[model.name] = weights.write_without_optimizer(writer)
        in_files: dict[str, Collection[str]] = {}
        if model.backend.is_replicated and writer.rank == 0:
            with writer.guard():
                in_files[model.name] = weights.given_back(
                    writer.staging / paths[model.name] if model.name in paths else None
                )
        for name, state in extra.items():
            writer.save(name, state)
        skipped = {other.name for other in others if not other.trained and self.config.skips(other)}
        paths |= {other.name: other.backend.save(writer) for other in others if other.name not in skipped}
        records = record_models(
            models, paths, skipped | ({model.name} if without_frozen else set()), writer, self.exporter
        )
        return SavedParts(
            records,
            partial(self.take_stock, models, {}),
            [record for records in written[-1:] for record in records],
            exports=self.exports(models, weights),
            in_files=in_files,
            has_optimizer=is_resumable,
            optimizer_is_hooks=is_resumable and not written,
        )

    def _write_optimizer(
        self, model: LiveModel, writer: Writer, without_frozen: bool, paths: dict[str, str]
    ) -> list[PartRecord]:
        """With the model's own files, if it is sharded."""
        trainer = self.trainer
        model_path, optimizer_path = model.backend.save_for_trainer(writer, trainer.optimizer, without_frozen)
        if model_path:
            paths[model.name] = model_path
        if not _is_held_by_engine(trainer.lr_scheduler):
            writer.save_once("scheduler.pt", trainer.lr_scheduler)
        return [PartRecord(path=optimizer_path, model=model.name)] if optimizer_path else []

    def load_options(self, checkpoint: VerifiedCheckpoint, arguments: dict[str, Any]) -> LoadOptions:
        backend, is_best = self.models()[0].backend, "best" in arguments
        has_hooks = internals.is_overridden(self.trainer, "_load_best_model" if is_best else "_load_from_checkpoint")
        with_optimizer = backend.holds_optimizer and not has_hooks if arguments else _has_optimizer(checkpoint)
        if not (with_optimizer or arguments):
            _warn_of_weights_alone(checkpoint)
        return LoadOptions(
            has_hooks=has_hooks,
            has_optimizer_hooks=internals.is_overridden(self.trainer, "_load_optimizer_and_scheduler"),
            with_optimizer=with_optimizer,
            with_schedule=with_optimizer and not is_best,
            frozen_is_optional=True,
            compares_base=bool(arguments) or not self._has_weights,
            requires_base=not is_best,
            accepts_exported=True,
        )

    def needs_weights_by_name(self, checkpoint: VerifiedCheckpoint) -> bool:
        """Whether `save_only_model` wrote it, in a form that this job's own loader cannot take."""
        is_sharded = self.models()[0].backend.needs_all_ranks or "pytorch_model_fsdp.bin" in checkpoint.names
        return is_sharded and not _has_optimizer(checkpoint)

    def read_weights_by_name(self, checkpoint: VerifiedCheckpoint) -> LoadPlan:
        """A collective. Returns a plan that says what was loaded."""
        _warn_of_weights_alone(checkpoint)
        models, options = self.models(), replace(WEIGHTS_ALONE, frozen_is_optional=True, requires_base=True)
        load_weights(checkpoint.folder, models, self.cluster, self.config, options)
        return LoadPlan(checkpoint, models, LoadOptions(with_optimizer=False, with_schedule=False))

    @contextmanager
    def resuming(self, plan_weights: Callable[[], LoadPlan], resume: Callable[[], None]) -> Iterator[None]:
        """Trainer's own loading waits until its optimizer is prepared. Then `resume` is called, and leads to `read`.

        A subclass's `_load_from_checkpoint` does not wait: it may change which parameters there are to optimize.
        """
        trainer = self.trainer
        self._stock_load_model = internals.as_it_is(trainer, "_load_from_checkpoint")
        self._stock_load_optimizer = internals.as_it_is(trainer, "_load_optimizer_and_scheduler")
        self._has_weights = False

        def load_model_early(*_: Any, **__: Any) -> None:
            if internals.is_overridden(trainer, "_load_from_checkpoint") and not trainer.is_fsdp_enabled:
                self.cluster.agree("load_state", partial(self._run_model_loader, plan_weights()))
                self._has_weights = True

        hooks = {"_load_from_checkpoint": load_model_early, "_load_optimizer_and_scheduler": lambda _: resume()}
        with internals.without_loading_engine(trainer), patched(trainer, **hooks):
            yield

    def read(self, plan: LoadPlan) -> None:
        trainer, model, folder = self.trainer, plan.models[0], str(plan.checkpoint.folder)
        for each in plan.models:
            if each.name in plan.sources and (
                each is not model or trainer.is_deepspeed_enabled or plan.is_resharded(each.name)
            ):
                load_model(each, plan)
        if not (trainer.is_deepspeed_enabled or self._has_weights):
            self._run_model_loader(plan)
        with internals.beneath_overrides(trainer, _load_optimizer_and_scheduler=partial(self._read_optimizer, plan)):
            self._stock_load_optimizer(folder)
        trainer._load_scaler(folder)

    def _run_model_loader(self, plan: LoadPlan) -> None:
        with internals.beneath_overrides(self.trainer, _load_from_checkpoint=partial(self._read_model, plan)):
            self._stock_load_model(str(plan.checkpoint.folder), *[plan.models[0].held] * self.trainer.is_fsdp_enabled)

    def read_best(self, stock: Callable[[], None], plan: LoadPlan) -> None:
        model, folder = plan.models[0], str(plan.checkpoint.folder)

        def read(_: Callable[[], None]) -> None:
            if self.trainer.is_deepspeed_enabled or plan.is_resharded(model.name):
                load_model(model, plan)
            else:
                self._read_model(plan, partial(type(self.trainer)._load_from_checkpoint, self.trainer), folder)

        if is_early := plan.options.has_hooks and model.backend.holds_optimizer:  # Few overrides can load an engine.
            read(stock)
        with internals.beneath_overrides(self.trainer, _load_best_model=nothing if is_early else read):
            stock()

    def read_best_by_name(self, stock: Callable[[], None], folder: Path) -> None:
        """A collective. Few overrides can load a sharded model."""
        model = self.models()[0]

        def read(_: Callable[[], None]) -> None:
            load_weights(folder, [model], self.cluster, self.config)

        if model.backend.needs_all_ranks:
            return read(stock)
        with internals.beneath_overrides(self.trainer, _load_best_model=read):
            return stock()

    def _read_model(self, plan: LoadPlan, stock: Callable[..., None], *arguments: Any, **options: Any) -> None:
        """In place of Trainer's own loader, for a model that is no engine."""
        model, folder = plan.models[0], plan.checkpoint.folder
        source, is_adapter = plan.sources.get(model.name), has_adapters(model.bare)
        if plan.is_resharded(model.name):
            return
        if model.backend.is_replicated:
            if plan.names_in_rest(model.name) and (is_adapter or not source):
                return  # All of it is in the rest.
        elif source and not source.is_exported:
            load_model(model, plan)
            return
        with reading.through_the_engine():
            stock(*arguments, **options)
        if source and source.is_exported and not is_adapter and getattr(model.bare, "hf_quantizer", None) is None:
            # Trainer has gone by the names on disk, and so has silently missed every fused expert.
            load_by_from_pretrained(model, folder)

    def _read_optimizer(self, plan: LoadPlan, stock: Callable[[str], None], folder: str) -> None:
        checkpoint, model, scheduler = plan.checkpoint, plan.models[0], self.trainer.lr_scheduler
        if not plan.is_resharded(model.name):
            if model.backend.is_replicated:
                if not (checkpoint.remains or checkpoint.names >= {"optimizer.pt", "scheduler.pt"}):
                    return stock(folder)  # It loads neither of these files unless it has both.
                if "optimizer.pt" in checkpoint.names:
                    file = checkpoint.folder / "optimizer.pt"
                    load_optimizer_file(self.trainer.optimizer, file, plan.classes, map_location="cpu")
            for name in checkpoint.names & {"optimizer_0", "optimizer.bin"}:  # An engine has loaded its own.
                model.backend.load_optimizer(self.trainer.optimizer, checkpoint.folder / name)
        if not _is_held_by_engine(scheduler):
            saved = None
            if "scheduler.pt" in checkpoint.names:
                saved = load_for(scheduler, checkpoint.folder / "scheduler.pt", plan.classes, map_location="cpu")
            schedules.load_or_place(scheduler, saved, saved_step(checkpoint))
        return None


def _warn_of_weights_alone(checkpoint: VerifiedCheckpoint) -> None:
    logger.warning(f"{checkpoint.folder} holds only weights: the optimizer and the schedule start again.")


def _shards_in(staging: Path) -> str | None:
    return next((n for n in LocalPath(staging).names() if n.startswith(("global_step", "pytorch_model_fsdp"))), None)


def _is_held_by_engine(scheduler: Any) -> bool:
    return type(scheduler).__name__ == "DeepSpeedSchedulerWrapper"


def _has_optimizer(checkpoint: VerifiedCheckpoint) -> bool:
    """One that `recover` found nothing left of counts: the job goes on with its schedule all the same."""
    return bool(checkpoint.remains) or any(name.startswith(("optimizer", "global_step")) for name in checkpoint.names)


def saved_step(checkpoint: VerifiedCheckpoint) -> int:
    """Transformers 4 reads its own state only after the optimizer's."""
    return read_trainer_state(LocalPath(checkpoint.folder)).step
