"""The loadable copy of a model that rank 0 makes from a committed checkpoint's own files."""

import json
import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from accel_ckpt.checkpoint.saved import PARAMETERS, SavedCheckpoint, SavedModel, open_folder
from accel_ckpt.errors import CheckpointError, UnsupportedError
from accel_ckpt.export.hf import save_rules
from accel_ckpt.export.plan import ExportPlan
from accel_ckpt.location import LocalPath, Location
from accel_ckpt.progress import ProgressCallback
from accel_ckpt.store import disk
from accel_ckpt.store.folder import CONVERTING, MODEL_INFO, UNSHARDED
from accel_ckpt.store.sidecar import UNSHARDED_COPY
from accel_ckpt.training.backends.base import LiveModel
from accel_ckpt.training.cluster.nodes import Nodes
from accel_ckpt.training.cluster.peers import with_whole_folder
from accel_ckpt.training.cluster.ranks import own_rank
from accel_ckpt.training.config import Config
from accel_ckpt.training.log import WarnOnce, logger
from accel_ckpt.training.staging.writer import Writer
from accel_ckpt.view import LazyTensor, ModelView, clean_names

_CANCEL_SECONDS = 0.2


class Export(NamedTuple):
    """It holds nothing of the live model, so it can be carried out while training goes on."""

    model: str
    folder: str
    plan: ExportPlan


class UnshardedExporter:
    """Works on rank 0. Nothing that goes wrong here costs a checkpoint: it warns and goes on."""

    def __init__(self, config: Config) -> None:
        self._config, self._warn_once = config, WarnOnce()
        self._plans: dict[str, tuple[object, ExportPlan]] = {}
        """Each with what it was made for."""
        self._tokenizer_files: dict[str, bytes] | None = None
        """Made once for each save: tokens may have been added since the last."""

    def describe(self, models: list[LiveModel], writer: Writer) -> None:
        """Saves what the command line needs to convert each model later, when there may be no copy to take it from."""
        self._tokenizer_files = None
        for model in _on_first_rank(models, writer.rank):
            listing = json.dumps({"ties": model.index.ties, "groups": model.group_names()}).encode()
            for name, content in {PARAMETERS: listing, **(self._files_beside_weights(model) or {})}.items():
                writer.save_bytes(f"{MODEL_INFO}/{model.name}/{name}", content)

    def exports(self, models: list[LiveModel]) -> list[Export]:
        wanted = _on_first_rank([model for model in models if self._config.wants_copy(model)], own_rank())
        return [Export(m.name, f"{UNSHARDED}/{m.name}", plan) for m in wanted if (plan := self.plan(m))]

    def plan(self, model: LiveModel) -> ExportPlan | None:
        if (beside := self._files_beside_weights(model)) is None:
            return None
        try:
            made_for = _what_a_plan_depends_on(model)
            if model.name not in self._plans or self._plans[model.name][0] != made_for:
                self._plans[model.name] = made_for, save_rules.plan_of(model.bare, model.index)
        except Exception as error:
            self._no_copy(model.name, error)
            return None
        files = {name: content for name, content in beside.items() if not name.startswith("base/")}
        return self._plans[model.name][1].with_files(files, self._config.copy_dtype(model))

    def _files_beside_weights(self, model: LiveModel) -> dict[str, bytes] | None:
        tokenizer = self._config.tokenizer
        try:
            if tokenizer is None or not (model.trained or self._config.wants_copy(model)):
                return model.config_files
            self._tokenizer_files = self._tokenizer_files or save_rules.files_written_by(tokenizer.save_pretrained)
            return self._tokenizer_files | model.config_files
        except Exception as error:
            self._no_copy(model.name, error)
            return None

    def convert(self, folder: Path, exports: list[Export], nodes: Nodes) -> None:
        """A collective."""
        convert = partial(self._convert, folder, exports, nodes.cluster.is_terminating)
        with_whole_folder("save_state", nodes, folder, convert)

    def _convert(
        self, folder: Path, exports: list[Export], is_terminating: Callable[[], bool], whole: Location
    ) -> None:
        """A launcher kills the job soon after SIGTERM, so that cancels the work. The next resume makes up for it."""
        if not exports or is_terminating():
            return
        asked = time.monotonic()

        def advance(_: int) -> None:
            nonlocal asked
            if time.monotonic() - asked > _CANCEL_SECONDS:
                asked = time.monotonic()
                if is_terminating():
                    raise CheckpointError("The job is being terminated; the copy is made when it resumes.")

        try:
            checkpoint = open_folder(whole)
            assert checkpoint.manifest
            staging = UNSHARDED_COPY.stage(folder)
            for export in exports:
                try:
                    write_copy(checkpoint, export, staging, advance)
                except UnsupportedError as error:
                    self._no_copy(export.model, error)
                    disk.remove_files(staging, [n for n in LocalPath(staging).files() if n.startswith(export.folder)])
            UNSHARDED_COPY.commit(folder, checkpoint.manifest)
        except Exception as error:
            logger.warning(f"{folder} is saved and can be resumed, but has no unsharded copy. {_reason(error)}")
            shutil.rmtree(folder / CONVERTING, ignore_errors=True)  # What stays is cleared by the next save.

    def _no_copy(self, model: str, error: Exception) -> None:
        message = f"Checkpoints can be resumed, but have no unsharded copy of '{model}'. {_reason(error)}"
        self._warn_once(message, topic=model)


def _what_a_plan_depends_on(model: LiveModel) -> object:
    """A run may unfreeze a module, switch adapters, or prune them as AdaLoRA does."""
    trained = [tensor.requires_grad for tensor in model.tensors.values()]
    return model.index, trained, repr(getattr(model.bare, "peft_config", None))


def _on_first_rank(models: list[LiveModel], rank: int) -> list[LiveModel]:
    for model in models:
        _ = model.index  # That may take a collective, which rank 0 could not run alone.
    return [] if rank else models


def write_copy(checkpoint: SavedCheckpoint, export: Export, staging: Path, advance: ProgressCallback) -> None:
    if export.model not in checkpoint.models:
        raise UnsupportedError("A save hook took its weights.")
    view = view_to_copy(checkpoint.models[export.model], export.plan.dtype)
    export.plan.write(view, staging / export.folder, advance, checkpoint.folder)


def view_to_copy(saved: SavedModel, dtype: str | None) -> ModelView:
    """Below stage 3 the files have the weights that the model ran with, which need not be its masters rounded.

    A schedule-free optimizer's `eval()`, for one, moves the masters alone.
    """
    view, files = saved.view(), saved.zero_shards
    held = (files and not files.is_partitioned and files.model_state["module"]) or {}
    for name, clean in clean_names(held).items():
        is_whole = isinstance(held[name], LazyTensor) and clean in view.weights
        if is_whole and held[name].shape == view.weights[clean].shape and dtype in (None, held[name].dtype.name):
            view.weights[clean] = held[name]
    return view


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, CheckpointError) else f"{type(error).__name__}: {error}"
