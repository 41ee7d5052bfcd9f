"""Trainer's own steps of saving a checkpoint, sent into the staging folder and through the backends."""

import os
from collections.abc import Callable, Collection
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from accel_ckpt.errors import CheckpointError
from accel_ckpt.export.hf.save_rules import has_adapters
from accel_ckpt.formats.names import TRAINER_STATE
from accel_ckpt.hooks.attributes import patched
from accel_ckpt.location import LocalPath
from accel_ckpt.store.manifest import PartRecord
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.frontends.trainer import internals
from accel_ckpt.training.frontends.trainer.frontend import TrainerFrontend
from accel_ckpt.training.frontends.trainer.weights import TopLevelWeights
from accel_ckpt.training.save.parts import SavedParts, record_models
from accel_ckpt.training.staging.writer import Writer

_SAVE_OPTIMIZER = "_save_optimizer_and_scheduler"


class SavedElsewhere(CheckpointError):
    """A subclass's `_save_checkpoint` has taken none of Trainer's steps for the checkpoint's folder."""


class CheckpointWriting:
    """One save. Only the steps that name the checkpoint's `folder` are ours. A subclass may save elsewhere too."""

    _writer: Writer

    def __init__(
        self, frontend: TrainerFrontend, models: list[LiveModel], weights: TopLevelWeights, folder: Path
    ) -> None:
        self._frontend, self._trainer, self._cluster = frontend, frontend.trainer, frontend.cluster
        self._models, self._weights, self._folder = models, weights, folder
        self._paths: dict[str, str] = {}
        """Of each model's file or folder."""
        self._optimizers: list[PartRecord] | None = None
        """None until Trainer's own step for the optimizer has run."""
        self._has_taken_a_step = self._without_frozen = False

    def run(self, save_checkpoint: Callable[[], None], extra: dict[str, Any], writer: Writer) -> SavedParts:
        """`extra` are further files for `torch.save`, by name."""
        frontend, (model, *others) = self._frontend, self._models
        self._writer, self._without_frozen = writer, self._skips_frozen(model)
        self._run_trainers_steps(save_checkpoint)
        is_resumable = not self._trainer.args.save_only_model
        if is_resumable and self._saves_optimizer_itself and not model.backend.is_replicated:
            self._find_shards(model)
        in_files: dict[str, Collection[str]] = {}
        if model.backend.is_replicated and writer.rank == 0:
            file = writer.staging / self._paths[model.name] if model.name in self._paths else None
            with writer.guard():
                in_files[model.name] = self._weights.given_back(file)
        for name, state in extra.items():
            writer.save(name, state)
        skipped = {model.name} if self._without_frozen else set()
        for other in others:
            if not other.trained and frontend.config.skips(other):
                skipped.add(other.name)
            else:
                self._paths[other.name] = other.backend.save(writer)
        return SavedParts(
            record_models(self._models, self._paths, skipped, writer, frontend.exporter),
            partial(frontend.take_stock, self._models, {}),
            self._optimizers or [],
            exports=frontend.exports(self._models, self._weights),
            in_files=in_files,
            has_optimizer=is_resumable,
            optimizer_is_hooks=is_resumable and self._optimizers is None,
        )

    @property
    def _saves_optimizer_itself(self) -> bool:
        return internals.is_overridden(self._trainer, _SAVE_OPTIMIZER)

    def _skips_frozen(self, model: LiveModel) -> bool:
        is_asked_for = self._frontend.config.skips(model) and model.backend.holds_optimizer
        return (has_adapters(model.bare) or is_asked_for) and bool(model.frozen_names())

    def _run_trainers_steps(self, save_checkpoint: Callable[[], None]) -> None:
        trainer, writer = self._trainer, self._writer
        is_untraced = bool(self._weights.untraced)  # Asked now, while no rank can have failed in a subclass's code.
        writes_itself = internals.writes_checkpoints_itself(trainer)
        meets_after = writes_itself or self._saves_optimizer_itself or is_untraced or not writer.copies_state
        steps = {name: self._in_staging(name) for name in (_SAVE_OPTIMIZER, "_save_scaler", "_save_rng_state")}
        steps["save_model"] = self._in_staging("save_model", self._write_model)
        is_empty = False
        with writer.guard(), ExitStack() as stack:
            stack.enter_context(patched(trainer, **steps, _push_from_checkpoint=lambda *_: None))
            stack.enter_context(internals.beneath_overrides(trainer, **{_SAVE_OPTIMIZER: self._write_optimizer}))
            stack.enter_context(patched(trainer.state, save_to_json=partial(self._write_state, stack)))
            self._cluster.run_foreign("Trainer's save", save_checkpoint, meets_after)
            is_empty = writes_itself and not self._cluster.any("save_state", self._has_taken_a_step)
        if is_empty:
            raise SavedElsewhere(f"{type(trainer).__name__} saves in a way of its own, and so without accel_ckpt.")

    def _is_ours(self, path: Any) -> bool:
        ours = (os.path.realpath(self._folder), os.path.realpath(self._writer.staging))
        return path is not None and os.path.realpath(path) in ours

    def _in_staging(self, name: str, step: Callable[[str], None] | None = None) -> Callable[..., Any]:
        """Stands in for Trainer's method of this name. `step` takes its place for the checkpoint's folder."""
        stock, writer, backend = internals.as_it_is(self._trainer, name), self._writer, self._models[0].backend

        def redirected(*given: Any, **named: Any) -> Any:
            if not self._is_ours(given[0] if given else named.get("output_dir")):
                return stock(*given, **named)
            self._has_taken_a_step = True
            with writer.guard():
                (step or stock)(str(writer.staging))
            is_gathered = backend.needs_all_ranks and not backend.exports_from_shards
            if name == "save_model" and is_gathered and writer.copies_state:  # Rank 0 has written it all the same.
                self._cluster.agree("save_state")
            return None

        return redirected

    def _write_model(self, _: str) -> None:
        if path := self._weights.write(self._writer, self._without_frozen):
            self._paths[self._models[0].name] = path

    def _write_optimizer(self, stock: Callable[[str], None], output_dir: str) -> None:
        """With the model's own files, if it is sharded."""
        trainer, writer, model = self._trainer, self._writer, self._models[0]
        if output_dir != str(writer.staging):
            stock(output_dir)
            return
        with writer.at_once() if self._saves_optimizer_itself else nullcontext():
            model_path, path = model.backend.save_for_trainer(writer, trainer.optimizer, self._without_frozen)
            if model_path:
                self._paths[model.name] = model_path
            if not internals.is_held_by_engine(trainer.lr_scheduler):
                writer.save_once("scheduler.pt", trainer.lr_scheduler)
        self._optimizers = [PartRecord(path=path, model=model.name)] if path else []

    def _write_state(self, until_the_end: ExitStack, json_path: str) -> None:
        trainer, stock = self._trainer, type(self._trainer.state).save_to_json
        if not self._is_ours(os.path.dirname(json_path)):
            stock(trainer.state, json_path)
            return
        # The last step before Trainer prunes, and after its arguments were pickled.
        until_the_end.enter_context(patched(trainer.args, save_total_limit=None))
        with self._writer.guard(TRAINER_STATE):
            stock(trainer.state, f"{self._writer.staging}/{TRAINER_STATE}")

    def _find_shards(self, model: LiveModel) -> None:
        """A subclass's step for the optimizer may have written a sharded model's files itself, or none."""
        shards = self._cluster.on_first("save_state", lambda: _shards_in(self._writer.staging))
        if shards:
            self._paths[model.name] = shards
        elif model.backend.exports_from_shards:
            self._paths[model.name] = self._weights.write_without_optimizer(self._writer)


def _shards_in(staging: Path) -> str | None:
    return next((n for n in LocalPath(staging).names() if n.startswith(("global_step", "pytorch_model_fsdp"))), None)
