"""The loadable copy of a model that is made from a committed checkpoint's own files."""

import json
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from accel_ckpt.checkpoint.companions import combined
from accel_ckpt.checkpoint.configs import companions_of
from accel_ckpt.checkpoint.saved import SavedCheckpoint, SavedModel, open_folder
from accel_ckpt.errors import CheckpointError, UnsupportedError
from accel_ckpt.export.hf import save_rules
from accel_ckpt.export.hf.side_files import tolerating_side_files
from accel_ckpt.export.hf.tokenizer_files import TokenizerFiles
from accel_ckpt.export.plan import ExportPlan, Layout
from accel_ckpt.export.share import Written, prove, write_share
from accel_ckpt.location import LocalPath, Location, relative_to
from accel_ckpt.progress import ProgressCallback
from accel_ckpt.store import disk, unsharded_copy
from accel_ckpt.store.abilities import abilities_of
from accel_ckpt.store.checksums import Part, record_of_shares
from accel_ckpt.store.folder import MODEL_INFO, STAGING, UNSHARDED, read_manifest
from accel_ckpt.store.model_info import PARAMETERS, STORED_PLAN
from accel_ckpt.store.transaction import Transaction, begin
from accel_ckpt.training.backends.live_model import LiveModel, index_on_all_ranks
from accel_ckpt.training.cluster.nodes import Nodes
from accel_ckpt.training.cluster.peers import reading_across
from accel_ckpt.training.cluster.ranks import Cluster, own_rank
from accel_ckpt.training.cluster.watchdog import StallError
from accel_ckpt.training.config import Config
from accel_ckpt.training.log import WarnOnce, logger
from accel_ckpt.training.staging.writer import Writer
from accel_ckpt.view import LazyTensor, ModelView, clean_names

_CANCEL_SECONDS = 0.2
_RANKS_THAT_ASK = 64
"""More writers than this ask less often whether the job is being terminated, to spare the store."""


class Export(NamedTuple):
    """A copy that is to be made. It refers to nothing live, so it can be written while training goes on."""

    model: str
    folder: str
    plan: ExportPlan


class _Traced(NamedTuple):
    """The outcome of tracing one model's `save_pretrained`."""

    made_for: object
    plan: ExportPlan | None
    content: bytes = b""
    """The plan as JSON."""
    failure: str = ""


class UnshardedExporter:
    """Rank 0 makes the plans. Nothing that goes wrong here costs a checkpoint: it warns and goes on."""

    def __init__(self, config: Config) -> None:
        self._config, self._warn_once = config, WarnOnce()
        self._traced: dict[str, _Traced] = {}
        self.tokenizer_files = TokenizerFiles()
        self.has_tried_side_files = False

    def tolerating_side_files(self, tokenizers: list[Any], arguments: Any = None) -> AbstractContextManager[None]:
        return tolerating_side_files(self._warn_once, tokenizers, arguments)

    def try_side_files(self, models: list[LiveModel]) -> None:
        """Makes the configs and tokenizer files once, so that a failure shows before the first step."""
        self.has_tried_side_files = bool(models)
        if own_rank() == 0:
            for model in models:
                self._files_beside_weights(model)

    def describe(self, models: list[LiveModel], writer: Writer) -> None:
        """Saves what the command line needs to convert each model later, when there may be no copy to take it from."""
        for model in _on_first_rank(models, writer.rank):
            files = {PARAMETERS: json.dumps({"ties": model.index.ties, "groups": model.group_names()}).encode()}
            if (beside := self._files_beside_weights(model)) is not None:
                files |= beside
                if stored_plan := self._trace(model).content:
                    files[STORED_PLAN] = stored_plan
            for name, content in files.items():
                writer.save_bytes(f"{MODEL_INFO}/{model.name}/{name}", content)

    def exports(self, models: list[LiveModel]) -> list[Export]:
        wanted = _on_first_rank([model for model in models if self._config.wants_copy(model)], own_rank())
        return [Export(m.name, f"{UNSHARDED}/{m.name}", plan) for m in wanted if (plan := self.plan(m))]

    def plan(self, model: LiveModel) -> ExportPlan | None:
        if (beside := self._files_beside_weights(model)) is None:
            return None
        traced = self._trace(model)
        if traced.plan is None:
            self._no_copy(model.name, traced.failure)
            return None
        files = {name: content for name, content in beside.items() if not name.startswith("base/")}
        return traced.plan.with_files(files, self._config.copy_dtype(model))

    def _trace(self, model: LiveModel) -> _Traced:
        """Traces again only if the model has changed. A failure is kept, and logged if a copy is wanted."""
        made_for = _what_a_plan_depends_on(model)
        if model.name not in self._traced or self._traced[model.name].made_for != made_for:
            try:
                plan = save_rules.plan_of(model.bare, model.index)
                self._traced[model.name] = _Traced(made_for, plan, plan.to_json())
            except Exception as error:
                self._traced[model.name] = _Traced(made_for, None, failure=_reason(error))
        return self._traced[model.name]

    def _files_beside_weights(self, model: LiveModel) -> dict[str, bytes] | None:
        tokenizer = self._config.tokenizer
        try:
            with self.tolerating_side_files([tokenizer]):
                if tokenizer is None or not (model.trained or self._config.wants_copy(model)):
                    return model.config_files
                return self.tokenizer_files.of(tokenizer) | model.config_files
        except Exception as error:
            self._no_copy(model.name, _reason(error))
            return None

    def convert(self, folder: Path, at: Path, exports: list[Export], nodes: Nodes, threads: int) -> None:
        """A collective, in which rank 0's `exports` count. The files of the checkpoint `folder` lie in `at` for now."""
        cluster = nodes.cluster
        # The copy must lie whole in one folder, so only the ranks that share rank 0's can write it.
        writers = nodes.groups[0] if self._config.convert_on == "all" else [0]
        readers = nodes
        if len(writers) > 1:  # Each of them reads the other nodes' files, as a node's leader does.
            readers = Nodes(cluster, [*([rank] for rank in writers), *nodes.groups[1:]])
        try:
            with ExitStack() as stack:
                whole: Location = LocalPath(at)
                if nodes.is_split:
                    whole, _ = stack.enter_context(reading_across("save_state", readers, at))
                copy = _CopyWriter(folder, at, whole, cluster, writers)
                possible, may_share = cluster.on_first("save_state", partial(copy.begin, exports, stack, self._no_copy))
                if possible:
                    cluster.agree("save_state", partial(copy.write, possible, may_share, threads), copy.commit)
        except StallError:
            raise
        except Exception as error:  # A meeting raises on all ranks. Closing the transaction does on rank 0 alone.
            if cluster.rank == 0:
                logger.warning(f"{folder} is saved and can be resumed, but has no unsharded copy. {_reason(error)}")

    def _no_copy(self, model: str, reason: str) -> None:
        self._warn_once(f"Checkpoints can be resumed, but have no unsharded copy of '{model}'. {reason}", topic=model)


class _CopyWriter:
    """One rank's part in writing a checkpoint's unsharded copies. Rank 0 begins and commits; the `writers` write."""

    def __init__(self, folder: Path, at: Path, whole: Location, cluster: Cluster, writers: list[int]) -> None:
        """`whole` shows the files of all nodes."""
        self._folder, self._at, self._whole = folder, at, whole
        self._cluster, self._writers = cluster, writers
        self._staging = at / STAGING
        self._layout = Layout()
        self._advance = _until_terminated(cluster, _CANCEL_SECONDS * max(len(writers) / _RANKS_THAT_ASK, 1))
        self._transaction: Transaction | None = None

    def begin(
        self, exports: list[Export], stack: ExitStack, on_unsupported: Callable[[str, str], None]
    ) -> tuple[list[Export], bool]:
        """Returns the exports that can be made, and whether several ranks may write into one file."""
        if not exports or self._cluster.is_terminating():
            return [], False
        checkpoint, possible = open_folder(self._whole), []
        for export in exports:
            try:
                self._layout.add(export.folder, _layout_of(checkpoint, _with_companions(checkpoint, export)))
                possible.append(export._replace(plan=replace(export.plan, files={})))
            except UnsupportedError as error:
                on_unsupported(export.model, _reason(error))
        if not possible:
            return [], False
        disk.require_space(self._folder, sum(file.size for file in self._layout.weights.values()))
        self._transaction = stack.enter_context(begin(self._at, timeout=self._cluster.timeout, is_checkpoint=False))
        abilities = abilities_of(self._staging)
        self._layout.write_others(self._staging)
        # A bucket mount takes a write at any offset, but then uploads that machine's whole file.
        return possible, abilities.writes_anywhere and abilities.renames_folders

    def write(self, exports: list[Export], may_share_files: bool, threads: int) -> Written | None:
        rank, writers, layout = self._cluster.rank, self._writers, self._layout
        if rank not in writers:
            return None
        if len(writers) == 1 and any(tensor.count_fragments() for tensor in layout.tensors):
            # A share would hold a tally for each fragment of each rank.
            layout.write_weights(self._staging, self._advance)
            return None
        if rank != 0:
            disk.reveal(self._staging)
            checkpoint = open_folder(self._whole)
            for export in exports:
                layout.add(export.folder, _layout_of(checkpoint, export))
        share = layout.share(writers.index(rank), len(writers), may_share_files)
        return write_share(share, self._staging, self._whole, self._advance, threads)

    def commit(self, reports: list[Written | None]) -> None:
        assert self._transaction
        shares = [report for report in reports if report]
        if shares:
            prove(self._layout.tensors, self._whole, shares)
        parts = defaultdict[str, list[Part]](list)
        for share in shares:
            for name, own in share.parts.items():
                parts[name] += own
        known = {name: record_of_shares(LocalPath(self._staging / name), parts[name]) for name in parts}
        unsharded_copy.publish(self._transaction, read_manifest(self._whole), known)


def _until_terminated(cluster: Cluster, seconds: float) -> ProgressCallback:
    """A callback that cancels the work after SIGTERM, since the job is soon killed. The next resume makes the copy."""
    asked = time.monotonic()

    def advance(_: int) -> None:
        nonlocal asked
        if time.monotonic() - asked > seconds:
            asked = time.monotonic()
            if cluster.is_terminating():
                raise CheckpointError("The job is being terminated; the copy is made when it resumes.")

    return advance


def _what_a_plan_depends_on(model: LiveModel) -> object:
    """A run may unfreeze a module, switch adapters, or prune them as AdaLoRA does."""
    trained = [tensor.requires_grad for tensor in model.tensors.values()]
    return model.index, trained, repr(getattr(model.bare, "peft_config", None))


def _on_first_rank(models: list[LiveModel], rank: int) -> list[LiveModel]:
    index_on_all_ranks(*models)
    return [] if rank else models


def _with_companions(checkpoint: SavedCheckpoint, export: Export) -> Export:
    """Adds the side files that this save wrote, as by a hook. An export to the top of the folder has them already."""
    if not (export.folder and checkpoint.manifest and export.model in checkpoint.models):
        return export
    found = companions_of(checkpoint, checkpoint.models[export.model]).files
    saved = {
        name: file for name, file in found.items() if relative_to(checkpoint.folder, file) in checkpoint.manifest.files
    }
    return export._replace(plan=replace(export.plan, files=combined(export.plan.files, saved)))


def _layout_of(checkpoint: SavedCheckpoint, export: Export) -> Layout:
    if export.model not in checkpoint.models:
        raise UnsupportedError("A save hook removed this model from `weights`, so the hook has to save and load it.")
    return export.plan.lay_out(view_to_copy(checkpoint.models[export.model], export.plan.dtype), checkpoint.folder)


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
