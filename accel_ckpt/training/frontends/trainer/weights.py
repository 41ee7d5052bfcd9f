"""The weights at the top of a Trainer's checkpoint or output folder, which `from_pretrained` loads."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from accel_ckpt.checkpoint.contents import weights_file_in
from accel_ckpt.checkpoint.saved import SavedModel
from accel_ckpt.dtypes import name_of
from accel_ckpt.errors import CheckpointError, DamageError, UnsupportedError
from accel_ckpt.export.hf.save_rules import has_adapters
from accel_ckpt.export.hf.tokenizer_files import is_stock
from accel_ckpt.export.hf.torch_tensors import LiveTensor, dtype_name, to_torch
from accel_ckpt.export.plan import ONE_FILE, ExportPlan, Layout
from accel_ckpt.formats.names import TRAINING_ARGUMENTS
from accel_ckpt.hooks.attributes import patched
from accel_ckpt.location import LocalPath, Location
from accel_ckpt.store.output import Outdated, output_on_disk, staging_of, weights_files_in
from accel_ckpt.training.backends.live_model import LiveModel, index_on_all_ranks
from accel_ckpt.training.cluster.nodes import find_nodes
from accel_ckpt.training.cluster.peers import with_whole_folder
from accel_ckpt.training.cluster.ranks import Cluster, Question, nothing
from accel_ckpt.training.frontends.trainer.internals import gathers_weights, is_overridden, without_gathering
from accel_ckpt.training.frontends.trainer.library_save import LibrarySave
from accel_ckpt.training.frontends.trainer.side_files import tokenizer_of
from accel_ckpt.training.save.unsharded import UnshardedExporter, view_to_copy
from accel_ckpt.training.staging.writer import Writer
from accel_ckpt.training.state.digests import is_plain
from accel_ckpt.view import LazyTensor, ModelView, clean_names, is_identical

_SCRATCH = ".accel_ckpt.shards"
_TRACED = ("PreTrainedModel", "PeftModel")


@dataclass
class TopLevelWeights:
    trainer: Any
    model: LiveModel
    cluster: Cluster
    exporter: UnshardedExporter
    save_model: Callable[..., None]
    """Trainer's own, or a subclass's."""
    library: LibrarySave
    is_wanted: bool
    """False with `unsharded=False`."""
    _is_planned: bool | None = None

    def asking_for_the_plan(self) -> Question:
        """Spares `untraced` a meeting of its own."""
        return Question(nothing, lambda _: self._has_plan(), partial(setattr, self, "_is_planned"))

    def _has_plan(self) -> bool:
        return not self.model.backend.exports_from_shards or bool(self.plan)

    @cached_property
    def plan(self) -> ExportPlan | None:
        """On rank 0."""
        return self.exporter.plan(self.model) if self.cluster.rank == 0 else None

    @cached_property
    def untraced(self) -> str | None:
        """A collective. Why the library's own code must write the weights, if it must."""
        trainer, model = self.trainer, self.model
        name, backend = type(trainer).__name__, model.backend
        if is_overridden(trainer, "_save"):
            return f"{name} has a `_save` of its own"
        if is_overridden(trainer, "save_model") and (backend.is_replicated or gathers_weights(trainer)):
            return f"{name} has a `save_model` of its own"
        owners = [kind.__name__ for kind in type(model.bare).__mro__ if "save_pretrained" in vars(kind)]
        if owners and owners[0] not in _TRACED and not set(owners).isdisjoint(_TRACED):
            return f"{owners[0]} has a `save_pretrained` of its own"
        if self._is_planned is None:
            self._is_planned = not backend.exports_from_shards or self.cluster.on_first("save_model", self._has_plan)
        return None if self._is_planned else f"What {type(model.bare).__name__}.save_pretrained does cannot be traced"

    @property
    def is_made_after_commit(self) -> bool:
        is_resumable = not self.trainer.args.save_only_model
        return self.model.backend.exports_from_shards and is_resumable and self.is_wanted and not self.untraced

    def _tolerating_side_files(self) -> AbstractContextManager[None]:
        return self.exporter.tolerating_side_files([tokenizer_of(self.trainer)], self.trainer.args)

    def try_side_files(self) -> None:
        """So that what cannot be saved is told before the first step. The user's own saving code is not run for it."""
        if self.cluster.rank == 0:
            with self._tolerating_side_files(), tempfile.TemporaryDirectory() as folder:
                torch.save(self.trainer.args, Path(folder, TRAINING_ARGUMENTS))
                if is_stock(tokenizer_of(self.trainer)):
                    self.exporter.tokenizer_files.of(tokenizer_of(self.trainer))

    def write(self, writer: Writer, without_frozen: bool) -> str:
        """Into a checkpoint. Returns the weights' file, or '' if they follow after the commit."""
        with self._tolerating_side_files():
            return self._write(writer, without_frozen)

    def _write(self, writer: Writer, without_frozen: bool) -> str:
        backend, is_all = self.model.backend, self.trainer.args.save_only_model
        if backend.exports_from_shards and self.untraced:
            is_trainers = gathers_weights(self.trainer) and not backend.is_split  # Then Trainer alone writes them too.
            if self.is_wanted or is_all or is_trainers:
                self._write_by_library(writer.staging, self.untraced, may_fail=not (is_all or is_trainers))
        elif backend.exports_from_shards:
            with writer.guard():
                self._write_all_but_weights(writer.staging)
            if is_all:  # The copy is the checkpoint, so it precedes the commit.
                self._write_from_shards(writer.staging)
        elif (
            writer.copies_state
            and backend.is_replicated
            and not self.untraced
            and self.plan
            and list(self.plan.outputs) == [""]
        ):
            self._write_all_but_weights(writer.staging)
            return self._write_from_snapshot(writer, self.plan, without_frozen)
        else:
            self.library.warn_of_parts(self.model)
            with _only_tensors(self.model), self._with_kept_tokenizer():
                self.save_model(str(writer.staging), _internal_call=True)
            if backend.is_replicated:
                self._write_outside(writer.staging, self.model.module.state_dict)
        return weights_file_in(LocalPath(writer.staging))

    def write_without_optimizer(self, writer: Writer) -> str:
        """A collective, for a checkpoint that turns out to have no shards to make the weights from."""
        if not self.untraced:
            self._write_from_shards(writer.staging)
        return weights_file_in(LocalPath(writer.staging))

    def given_back(self, file: Path | None) -> set[str]:
        """On rank 0: the tensors of an unsharded model that Trainer's loader gets back from `file`, bit for bit.

        An adapter's files do not count. PEFT renames and drops in a way of its own for each method.
        """
        model, trainer = self.model, self.trainer
        if file is None or has_adapters(model.bare):
            return set()
        is_custom = bool(self.untraced)
        loads_itself = is_custom and is_overridden(trainer, "_load_from_checkpoint")
        try:
            view = SavedModel(model.name, LocalPath(file)).view() if file.exists() else None
        except (UnsupportedError, DamageError):  # Only the code that wrote it can read it.
            return set()
        plan, names = self.plan, set[str]()
        if view:
            names = {name for name in model.tensors if self._is_held_by(view, name, loads_itself)}
        if len(names) == len(model.tensors) or not plan:
            return names
        # Without a view, the plan has yet to write the file from the snapshot.
        if not view or (not is_custom and plan.has_been_applied_to(view)):
            sources = set(plan.sources)
            names |= {name for name in model.state_names if not sources.isdisjoint(model.names_of(name))}
        return names

    def _is_held_by(self, view: ModelView, name: str, loads_itself: bool) -> bool:
        """A subclass that loads for itself may have saved an inner model, whose names are ours less a prefix."""
        candidates = [self.model.find(view, name) or name]
        if loads_itself:
            candidates += [name.split(".", cut)[-1] for cut in range(1, name.count(".") + 1)]
        held = (view.weights[each] for each in candidates if each in view.weights)
        return any(_equals(saved, self.model.tensors[name], by_value=bool(self.untraced)) for saved in held)

    def is_left_to_trainer(self) -> bool:
        """A collective. Whether Trainer's closing `save_model` writes the weights by itself."""
        backend = self.model.backend
        self.library.warn_of_parts(self.model)
        is_gathered = gathers_weights(self.trainer) and not (
            backend.is_split or (backend.is_partitioned and self.untraced)
        )
        return not backend.exports_from_shards or is_gathered

    def export(self, folder: Path) -> None:
        """The closing `save_model`, where Trainer's own would write no weights, or empty ones."""
        with self._tolerating_side_files():
            self._export(folder)

    def _export(self, folder: Path) -> None:
        if self.untraced:
            self._write_by_library(folder, self.untraced, may_fail=False)
            return

        def outdated(target: Location) -> list[str]:
            return weights_files_in(target, self.plan.stem) if self.plan else []

        with self._staged(folder, outdated) as staging:
            self.cluster.agree("save_model", lambda: self._write_all_but_weights(staging))
            self._write_from_shards(staging)

    def add_what_trains_beside_adapter(self, folder: Path) -> None:
        """After Trainer's own `save_model`, which drops it. A collective under ZeRO-3 and FSDP, as that is."""
        if not has_adapters(self.model.bare):
            return
        if (state := self.model.backend.whole_state()) is not None:
            self._write_outside(folder, lambda: state)
            return
        index_on_all_ranks(self.model)
        if self.cluster.on_first("save_model", lambda: bool(self.plan and self.plan.outside)):
            with self._staged(folder, lambda _: []) as staging:
                self._write_from_shards(staging, only_outside=True)

    def _write_outside(self, folder: Path, state: Callable[[], dict[str, Any]]) -> None:
        if self.plan and self.plan.outside:
            with output_on_disk(LocalPath(folder), lambda _: [], force=True) as staging:
                self.plan.only_outside().write(_view_of(state()), staging, lambda _: None, folder)

    @contextmanager
    def _staged(self, folder: Path, outdated: Outdated) -> Iterator[Path]:
        with ExitStack() as stack:
            nodes = find_nodes("save_model", folder, self.cluster)
            output = output_on_disk(LocalPath(folder), outdated, force=True)
            nodes.each("save_model", lambda: stack.enter_context(output))
            yield staging_of(folder)
            nodes.each("save_model", stack.close)

    def _write_all_but_weights(self, folder: Path) -> None:
        trainer, module, plan = self.trainer, self.model.bare, self.plan

        def save_configs(*_: Any, **__: Any) -> None:
            if plan:
                Layout.of(plan.files).write_others(folder)

        with without_gathering(trainer), patched(module, save_pretrained=save_configs), self._with_kept_tokenizer():
            if not trainer.is_fsdp_enabled and hasattr(type(module), "save_pretrained"):
                self.save_model(str(folder), _internal_call=True)
            elif trainer.args.should_save:
                trainer._save(str(folder), state_dict={})
        if self.cluster.rank == 0:
            (folder / "model.safetensors").unlink(missing_ok=True)  # Trainer's empty one, for a plain module.

    def _with_kept_tokenizer(self) -> AbstractContextManager[None]:
        """Trainer's own code only saves it. A subclass's might do more, and so gets the real one."""
        trainer, tokenizer = self.trainer, self.trainer.processing_class
        if not is_stock(tokenizer) or is_overridden(trainer, "_save") or is_overridden(trainer, "save_model"):
            return nullcontext()

        def save(folder: str) -> None:
            for name, content in self.exporter.tokenizer_files.of(tokenizer).items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(content)

        return patched(trainer, processing_class=SimpleNamespace(save_pretrained=save))

    def _write_from_snapshot(self, writer: Writer, plan: ExportPlan, without_frozen: bool) -> str:
        def lay_out(saved: dict[str, Any]) -> Layout:
            return replace(plan, shard_bytes=ONE_FILE, files={}, dtype=None).lay_out(_view_of(saved), "The model")

        state, name = self.model.module.state_dict(), f"{plan.stem}.safetensors"
        writer.save_export(name, self.model.without_frozen(state) if without_frozen else state, lay_out)
        return name

    def _write_by_library(self, folder: Path, reason: str, may_fail: bool) -> None:
        """A collective. DeepSpeed cannot gather experts, so a split model is put together from its shards."""
        whole: dict[str, torch.Tensor] | None = None
        if self.model.backend.is_split:
            whole = {}
            self._read_shards(folder, lambda saved: whole.update(_state_of(view_to_copy(saved, None))))
        self.library.write(self.model, folder, reason, may_fail, whole)

    def _write_from_shards(self, folder: Path, only_outside: bool = False) -> None:
        def convert(saved: SavedModel) -> None:
            if self.plan is None:
                raise CheckpointError(f"The weights for {folder} could not be put together; a warning said why.")
            plan = self.plan.only_outside() if only_outside else replace(self.plan, files={})
            plan.write(view_to_copy(saved, self.plan.dtype), folder, lambda _: None, folder)

        self._read_shards(folder, convert)

    def _read_shards(self, folder: Path, read: Callable[[SavedModel], None]) -> None:
        """A collective. Each rank writes its part of the weights, without the optimizer, for rank 0 to stream."""
        name, writer = self.model.name, Writer(folder / _SCRATCH, self.cluster)
        path = self.model.backend.save_weights(writer)
        nodes = find_nodes("save_model", folder, self.cluster)
        try:
            self.cluster.agree("save_model", writer.finish)
            with_whole_folder("save_model", nodes, writer.staging, lambda shards: read(SavedModel(name, shards / path)))
        finally:
            if nodes.is_leader:
                shutil.rmtree(writer.staging, ignore_errors=True)


def _state_of(view: ModelView) -> dict[str, torch.Tensor]:
    aliases = view.aliases()
    state = {name: to_torch(view.as_trained(name).numpy()) for name in view.weights if name not in aliases}
    return state | {alias: state[owner] for alias, owner in aliases.items()}


def _view_of(state: dict[str, Any]) -> ModelView:
    names = {name: clean for name, clean in clean_names(state).items() if torch.is_tensor(state[name])}
    return ModelView("live", {clean: LiveTensor(state[name]) for name, clean in names.items()})


def _only_tensors(model: LiveModel) -> AbstractContextManager[None]:
    """safetensors refuses a module's extra state that is no tensor. The coverage step keeps that."""
    state_dict = model.bare.state_dict

    def tensors_of(*arguments: Any, **options: Any) -> dict[str, Any]:
        state: dict[str, Any] = state_dict(*arguments, **options)
        for name in [name for name, value in state.items() if not torch.is_tensor(value)]:
            del state[name]
        return state

    is_needed = model.backend.is_replicated and model.modules_with_extra_state()
    return patched(model.bare, state_dict=tensors_of) if is_needed else nullcontext()


def _equals(saved: LazyTensor, live: torch.Tensor, by_value: bool) -> bool:
    if not is_plain(live) or saved.shape != live.shape or name_of(saved.dtype) != dtype_name(live.dtype):
        return False
    return not by_value or is_identical(saved, LiveTensor(live))
