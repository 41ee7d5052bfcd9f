"""Trainer's own `_save_checkpoint`, with each of its steps sent into the staging folder."""

import shutil
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from accel_ckpt.checkpoint.find import weights_file_in
from accel_ckpt.checkpoint.saved import SavedCheckpoint, SavedModel
from accel_ckpt.errors import CheckpointError
from accel_ckpt.export.hf import save_rules
from accel_ckpt.export.hf.trace_save import LiveTensor
from accel_ckpt.location import LocalPath, Location
from accel_ckpt.store import disk
from accel_ckpt.store.manifest import PartRecord
from accel_ckpt.store.output import staged_output, staging_of, weights_files_in
from accel_ckpt.training.backends import fsdp
from accel_ckpt.training.backends.deepspeed import engines
from accel_ckpt.training.backends.models import LiveModel, is_fsdp1, unwrap
from accel_ckpt.training.cluster.nodes import find_nodes
from accel_ckpt.training.cluster.peers import with_whole_folder
from accel_ckpt.training.cluster.ranks import Cluster
from accel_ckpt.training.config import Options
from accel_ckpt.training.frontends.accelerate.files import record_models, save_once, write_sharded
from accel_ckpt.training.frontends.trainer.internals import is_overridden, patched, without_gathering
from accel_ckpt.training.save.pipeline import SavedParts
from accel_ckpt.training.save.unsharded import CopyPlan, UnshardedExporter, write_copy
from accel_ckpt.training.staging.writer import Writer
from accel_ckpt.view import LazyTensor, ModelView, clean_names

_SCRATCH = ".accel_ckpt.shards"


@dataclass
class TrainerWriting:
    trainer: Any
    models: list[LiveModel]
    """The one being trained comes first."""
    options: Options
    ranks: Cluster
    save_model: Callable[..., None]
    """Trainer's own, or a subclass's."""

    @property
    def _model(self) -> LiveModel:
        return self.models[0]

    @property
    def is_sharded(self) -> bool:
        """Whether the weights come from shards, and not from Trainer's gathering them."""
        model = self._model
        if model.is_fsdp:
            return fsdp.is_sharded(self.trainer.accelerator) and not is_fsdp1(model)
        return bool(model.engine) and not engines.is_rank_specific(model)

    @property
    def _without_frozen(self) -> bool:
        model = self._model
        if is_fsdp1(model) or not model.frozen_names():
            return False
        return save_rules.has_adapters(unwrap(model.held)) or (self.options.skips(model) and bool(model.engine))

    def write(
        self, save_checkpoint: Callable[[], None], extra: dict[str, Any], writer: Writer, exporter: UnshardedExporter
    ) -> SavedParts:
        trainer, model, staging = self.trainer, self._model, str(writer.staging)
        paths: dict[str, str] = {}
        plan = self.top_level_plan(exporter) if self.is_sharded or writer.copies_state else None

        def guarded(step: Callable[[str], None]) -> Callable[..., None]:
            def in_staging(*_: Any, **__: Any) -> None:
                with writer.guard():
                    step(staging)

            return in_staging

        def save_state(_: str) -> None:
            # The last step before Trainer prunes, and after its arguments were pickled.
            stack.enter_context(patched(trainer.args, save_total_limit=None))
            with writer.guard("trainer_state.json"):
                type(trainer.state).save_to_json(trainer.state, f"{staging}/trainer_state.json")

        steps = {
            "save_model": guarded(lambda _: self._write_model(writer, plan, paths)),
            "_save_optimizer_and_scheduler": guarded(
                partial(self._write_optimizer, writer, paths, trainer._save_optimizer_and_scheduler)
            ),
            "_save_scaler": guarded(trainer._save_scaler),
            "_save_rng_state": guarded(trainer._save_rng_state),
            "_push_from_checkpoint": lambda *_: None,
        }
        with writer.guard(), ExitStack() as stack:
            stack.enter_context(patched(trainer, **steps))
            stack.enter_context(patched(trainer.state, save_to_json=save_state))
            save_checkpoint()
        for name, state in extra.items() if writer.rank == 0 else ():
            writer.save(name, state)
        skipped = {other.name for other in self.models[1:] if not other.trained and self.options.skips(other)}
        for other in self.models[1:]:
            if other.name not in skipped:
                paths[other.name] = write_sharded(trainer.accelerator, other, writer, False, {})
        records = record_models(
            self.models, paths, skipped | ({model.name} if self._without_frozen else set()), writer, exporter
        )
        optimizers = [PartRecord(path=paths[""], model=model.name)] if "" in paths else []
        return SavedParts(records, optimizers, copies=self.copies(exporter, plan))

    def top_level_plan(self, exporter: UnshardedExporter) -> CopyPlan | None:
        plan = exporter.plan(self._model) if self.ranks.rank == 0 else None
        return replace(plan, target="") if plan else None

    def copies(self, exporter: UnshardedExporter, plan: CopyPlan | None) -> list[CopyPlan]:
        """Those that are made after the commit."""
        after_commit = (
            self.is_sharded and not self.trainer.args.save_only_model and self.options.wants_copy(self._model)
        )
        return [*([plan] if plan and after_commit else []), *exporter.plans(self.models[1:], self.ranks.rank)]

    def _write_model(self, writer: Writer, plan: CopyPlan | None, paths: dict[str, str]) -> None:
        model = self._model
        if self.is_sharded:
            with writer.guard():
                self._write_all_but_weights(writer.staging, plan)
            if self.trainer.args.save_only_model:  # The copy is the checkpoint, so it precedes the commit.
                self._write_weights_from_shards(writer.staging, plan)
        elif plan and not (model.is_fsdp or model.engine) and len(plan.blueprint.recipes) == 1:
            self._write_all_but_weights(writer.staging, plan)
            paths[model.name] = self._write_weights_from_snapshot(writer, replace(plan, dtype=None))
        else:
            self.save_model(str(writer.staging), _internal_call=True)
        if file := weights_file_in(LocalPath(writer.staging)):
            paths.setdefault(model.name, file)

    def _write_all_but_weights(self, folder: Path, plan: CopyPlan | None) -> None:
        def save_configs(*_: Any, **__: Any) -> None:
            for name, content in plan.files.items() if plan else ():
                disk.write_new(folder / name, content)

        with without_gathering(self.trainer), patched(unwrap(self._model.held), save_pretrained=save_configs):
            if self._model.is_fsdp or not hasattr(type(unwrap(self._model.held)), "save_pretrained"):
                if self.trainer.args.should_save:
                    self.trainer._save(str(folder), state_dict={})
            else:
                self.save_model(str(folder), _internal_call=True)
        if self.ranks.rank == 0:
            (folder / "model.safetensors").unlink(missing_ok=True)  # Trainer's empty one, for a plain module.

    def _write_weights_from_snapshot(self, writer: Writer, plan: CopyPlan) -> str:
        state = self._model.module.state_dict()
        state = self._model.without_frozen(state) if self._without_frozen else state

        def export(saved: dict[str, Any]) -> None:
            weights: dict[str, LazyTensor] = {
                clean: LiveTensor(saved[n]) for n, clean in clean_names(saved).items() if torch.is_tensor(saved[n])
            }
            folders = plan.blueprint.arrange(ModelView("live", weights), None, "The model")
            replace(plan.blueprint, shard_bytes=1 << 62).write(writer.staging, folders, {}, lambda _: None)

        writer.submit(name := f"{plan.blueprint.stem}.safetensors", state, export)
        return name

    def _write_weights_from_shards(self, folder: Path, plan: CopyPlan | None) -> None:
        """A collective. Each rank writes its part of the weights, without the optimizer, for rank 0 to stream."""
        model, ranks, writer = self._model, self.ranks, Writer(folder / _SCRATCH, self.ranks)
        if model.is_fsdp:
            path = fsdp.save_model(self.trainer.accelerator, model, writer)
        else:
            engines.save_frozen(model, writer)
            path = model.tag

        def convert(shards: Location) -> None:
            if plan is None:
                raise CheckpointError(f"The weights for {folder} could not be put together; a warning said why.")
            saved = SavedCheckpoint(LocalPath(folder), {model.name: SavedModel(model.name, shards / path)})
            write_copy(saved, replace(plan, files={}), folder, lambda _: None)

        nodes = find_nodes("save_model", folder, ranks)
        try:
            ranks.agree("save_model", writer.finish)
            with_whole_folder("save_model", nodes, writer.staging, convert)
        finally:
            if nodes.is_leader:
                shutil.rmtree(writer.staging, ignore_errors=True)

    def _write_optimizer(
        self, writer: Writer, paths: dict[str, str], stock: Callable[[str], None], staging: str
    ) -> None:
        trainer, model = self.trainer, self._model
        is_custom = is_overridden(trainer, "_save_optimizer_and_scheduler") or is_fsdp1(model)
        if is_custom:
            stock(staging)
        if model.engine:
            paths[model.name] = tag = f"global_step{model.engine.global_steps}"
            if not is_custom:
                engines.save_trained(model, writer, tag, self._without_frozen)
                if writer.rank == 0:
                    writer.save_bytes("latest", tag.encode())
        elif is_custom:
            for name in LocalPath(staging).names():
                if name.startswith("pytorch_model_fsdp"):
                    paths[model.name] = name
        elif model.is_fsdp:
            select = fsdp_selection(trainer, model) if self._without_frozen else dict
            paths[model.name] = fsdp.save_model(trainer.accelerator, model, writer, select)
            paths[""] = fsdp.save_optimizer(trainer.accelerator, model.optimizer, model, 0, writer)
        else:
            save_once(writer, paths.setdefault("", "optimizer.pt"), trainer.optimizer)
        if not is_custom and type(trainer.lr_scheduler).__name__ != "DeepSpeedSchedulerWrapper":
            save_once(writer, "scheduler.pt", trainer.lr_scheduler)

    def export(self, folder: Path, exporter: UnshardedExporter) -> None:
        """The closing `save_model`, where Trainer's own would write no weights."""
        plan = self.top_level_plan(exporter)

        def outdated(target: Path) -> list[str]:
            return weights_files_in(target, plan.blueprint.stem) if plan else []

        with ExitStack() as stack:
            nodes = find_nodes("save_model", folder, self.ranks)
            nodes.each("save_model", lambda: stack.enter_context(staged_output(folder, outdated, True)))
            staging = staging_of(folder)
            self.ranks.agree("save_model", lambda: self._write_all_but_weights(staging, plan))
            self._write_weights_from_shards(staging, plan)
            nodes.each("save_model", stack.close)


def fsdp_selection(trainer: Any, model: LiveModel) -> fsdp.Select:
    """What Accelerate saves of a PEFT model: in shards, under the adapter's own names."""
    if not fsdp.is_sharded(trainer.accelerator):
        return model.without_frozen
    from peft import get_peft_model_state_dict

    peft_model: Any = unwrap(model.held)
    return lambda _: get_peft_model_state_dict(peft_model, adapter_name=peft_model.active_adapter)
