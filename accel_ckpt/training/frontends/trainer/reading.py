"""Trainer's own steps of loading a checkpoint, sent through the backends."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from accel_ckpt.checkpoint.trainer_state import read_trainer_state
from accel_ckpt.export.hf.save_rules import has_adapters
from accel_ckpt.hooks.attributes import patched
from accel_ckpt.location import LocalPath
from accel_ckpt.training.backends.base import load_optimizer_file
from accel_ckpt.training.cluster.ranks import nothing
from accel_ckpt.training.frontends.base import Frontend
from accel_ckpt.training.frontends.trainer import internals
from accel_ckpt.training.load.apply import load_model
from accel_ckpt.training.load.from_copy import load_by_from_pretrained
from accel_ckpt.training.load.plan import LoadOptions, LoadPlan
from accel_ckpt.training.load.verify import VerifiedCheckpoint
from accel_ckpt.training.load.weights import WEIGHTS_ALONE, load_weights
from accel_ckpt.training.log import logger
from accel_ckpt.training.passes import reading
from accel_ckpt.training.state import schedules
from accel_ckpt.training.state.pickles import load_for


class CheckpointReading:
    def __init__(self, frontend: Frontend, trainer: Any) -> None:
        self._frontend, self._trainer = frontend, trainer
        self._has_weights = False
        """Whether a subclass's own loader has run before the resume."""

    def load_options(self, checkpoint: VerifiedCheckpoint, arguments: dict[str, Any]) -> LoadOptions:
        backend, is_best = self._frontend.models()[0].backend, "best" in arguments
        has_hooks = internals.is_overridden(self._trainer, "_load_best_model" if is_best else "_load_from_checkpoint")
        if arguments:  # Only the weights are wanted, but an engine loads its optimizer with them.
            with_optimizer = backend.holds_optimizer and not has_hooks
        else:
            with_optimizer = _has_optimizer(checkpoint)
            if not with_optimizer:
                _warn_of_weights_alone(checkpoint)
        return LoadOptions(
            has_hooks=has_hooks,
            has_optimizer_hooks=internals.is_overridden(self._trainer, "_load_optimizer_and_scheduler"),
            with_optimizer=with_optimizer,
            with_schedule=with_optimizer and not is_best,
            frozen_is_optional=True,
            compares_base=bool(arguments) or not self._has_weights,
            requires_base=not is_best,
            accepts_exported=True,
        )

    def needs_weights_by_name(self, checkpoint: VerifiedCheckpoint) -> bool:
        """Whether `save_only_model` wrote it, in a form that this job's own loader cannot take."""
        is_sharded = self._frontend.models()[0].backend.needs_all_ranks or "pytorch_model_fsdp.bin" in checkpoint.names
        return is_sharded and not _has_optimizer(checkpoint)

    def read_weights_by_name(self, checkpoint: VerifiedCheckpoint) -> LoadPlan:
        """A collective. Returns a plan that says what was loaded."""
        _warn_of_weights_alone(checkpoint)
        models, options = self._frontend.models(), replace(WEIGHTS_ALONE, frozen_is_optional=True, requires_base=True)
        load_weights(checkpoint.folder, models, self._frontend.cluster, self._frontend.config, options)
        return LoadPlan(checkpoint, models, LoadOptions(with_optimizer=False, with_schedule=False))

    @contextmanager
    def resuming(self, plan_weights: Callable[[], LoadPlan], resume: Callable[[], None]) -> Iterator[None]:
        """Trainer's own loading waits until its optimizer is prepared. Then `resume` is called, and leads to `read`.

        A subclass's `_load_from_checkpoint` does not wait: it may change which parameters there are to optimize.
        """
        trainer = self._trainer
        self._stock_load_model = internals.as_it_is(trainer, "_load_from_checkpoint")
        self._stock_load_optimizer = internals.as_it_is(trainer, "_load_optimizer_and_scheduler")
        self._has_weights = False

        def load_model_early(*_: Any, **__: Any) -> None:
            if internals.is_overridden(trainer, "_load_from_checkpoint") and not trainer.is_fsdp_enabled:
                self._frontend.cluster.agree("load_state", partial(self._run_model_loader, plan_weights()))
                self._has_weights = True

        hooks = {"_load_from_checkpoint": load_model_early, "_load_optimizer_and_scheduler": lambda _: resume()}
        with internals.without_loading_engine(trainer), patched(trainer, **hooks):
            yield

    def read(self, plan: LoadPlan) -> None:
        trainer, model, folder = self._trainer, plan.models[0], str(plan.checkpoint.folder)
        for each in plan.models:
            is_left_to_trainer = each is model and not (trainer.is_deepspeed_enabled or plan.is_resharded(each.name))
            if each.name in plan.sources and not is_left_to_trainer:
                load_model(each, plan)
        if not (trainer.is_deepspeed_enabled or self._has_weights):
            self._run_model_loader(plan)
        with internals.beneath_overrides(trainer, _load_optimizer_and_scheduler=partial(self._read_optimizer, plan)):
            self._stock_load_optimizer(folder)
        trainer._load_scaler(folder)

    def _run_model_loader(self, plan: LoadPlan) -> None:
        wrapped = [plan.models[0].held] if self._trainer.is_fsdp_enabled else []  # As Trainer calls it.
        with internals.beneath_overrides(self._trainer, _load_from_checkpoint=partial(self._read_model, plan)):
            self._stock_load_model(str(plan.checkpoint.folder), *wrapped)

    def read_best(self, stock: Callable[[], None], plan: LoadPlan) -> None:
        model, folder = plan.models[0], str(plan.checkpoint.folder)

        def read(_: Callable[[], None]) -> None:
            if self._trainer.is_deepspeed_enabled or plan.is_resharded(model.name):
                load_model(model, plan)
            else:
                self._read_model(plan, partial(type(self._trainer)._load_from_checkpoint, self._trainer), folder)

        is_early = plan.options.has_hooks and model.backend.holds_optimizer  # Few overrides can load an engine.
        if is_early:
            read(stock)
        with internals.beneath_overrides(self._trainer, _load_best_model=nothing if is_early else read):
            stock()

    def read_best_by_name(self, stock: Callable[[], None], folder: Path) -> None:
        """A collective. Few overrides can load a sharded model."""
        model = self._frontend.models()[0]

        def read(_: Callable[[], None]) -> None:
            load_weights(folder, [model], self._frontend.cluster, self._frontend.config)

        if model.backend.needs_all_ranks:
            return read(stock)
        with internals.beneath_overrides(self._trainer, _load_best_model=read):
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
        checkpoint, model, scheduler = plan.checkpoint, plan.models[0], self._trainer.lr_scheduler
        if not plan.is_resharded(model.name):
            if model.backend.is_replicated:
                if not (checkpoint.remains or checkpoint.names >= {"optimizer.pt", "scheduler.pt"}):
                    return stock(folder)  # It loads neither of these files unless it has both.
                if "optimizer.pt" in checkpoint.names:
                    file = checkpoint.folder / "optimizer.pt"
                    load_optimizer_file(self._trainer.optimizer, file, plan.classes, map_location="cpu")
            for name in checkpoint.names & {"optimizer_0", "optimizer.bin"}:  # An engine has loaded its own.
                model.backend.load_optimizer(self._trainer.optimizer, checkpoint.folder / name)
        if not internals.is_held_by_engine(scheduler):
            saved = None
            if "scheduler.pt" in checkpoint.names:
                saved = load_for(scheduler, checkpoint.folder / "scheduler.pt", plan.classes, map_location="cpu")
            schedules.load_or_place(scheduler, saved, saved_step(checkpoint))
        return None


def _warn_of_weights_alone(checkpoint: VerifiedCheckpoint) -> None:
    logger.warning(f"{checkpoint.folder} holds only weights: the optimizer and the schedule start again.")


def _has_optimizer(checkpoint: VerifiedCheckpoint) -> bool:
    """One that `recover` found nothing left of counts: the job goes on with its schedule all the same."""
    return bool(checkpoint.remains) or any(name.startswith(("optimizer", "global_step")) for name in checkpoint.names)


def saved_step(checkpoint: VerifiedCheckpoint) -> int:
    """Transformers 4 reads its own state only after the optimizer's."""
    return read_trainer_state(LocalPath(checkpoint.folder)).step
