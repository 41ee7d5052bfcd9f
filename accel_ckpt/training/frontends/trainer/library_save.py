"""Runs a library's or a subclass's own save of a sharded model, with the real weights, where we cannot trace it."""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from accel_ckpt.errors import CheckpointError, DamageError, UnsupportedError, first_few
from accel_ckpt.export.hf.save_rules import require_names_before_autoep
from accel_ckpt.formats.state_dict import read_state_dict
from accel_ckpt.hooks.attributes import patched
from accel_ckpt.location import LocalPath
from accel_ckpt.store import disk
from accel_ckpt.store.run_folder import DAMAGED
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.cluster.ranks import Cluster
from accel_ckpt.training.frontends.trainer import internals
from accel_ckpt.training.log import WarnOnce


class LibrarySave:
    """Every rank runs the library's code, which may hold collectives."""

    def __init__(self, trainer: Any, cluster: Cluster, save_model: Callable[..., None]) -> None:
        self._trainer, self._cluster, self._save_model = trainer, cluster, save_model
        self._warn_once, self._reads_the_model = WarnOnce(), False

    def write(self, model: LiveModel, folder: Path, reason: str, may_fail: bool, whole: dict[str, Any] | None) -> None:
        """A collective. With `may_fail`, for a staging folder, a failure only costs its weights and a warning.

        `whole` stands in for what the library would gather. Rank 0 alone has its entries.
        """
        if self._cluster.rank == 0:
            is_spread = model.backend.is_partitioned or model.backend.is_split or self._trainer.is_fsdp_enabled
            cost = " The whole model is gathered in rank 0's memory for that." if is_spread else ""
            self._warn_once(f"{reason}, so it is called for each save, and training waits until it has written.{cost}")
        try:
            if whole is None:
                self._write_whole(model, folder)
            else:
                self._write_given(model, folder, whole)
        except CheckpointError as error:
            if not may_fail:
                raise
            if self._cluster.rank == 0:
                self._warn_once(f"Checkpoints can be resumed, but hold no weights for from_pretrained. {error}")
            self._cluster.on_first("save_model", lambda: disk.remove_files(folder, _weights_files(folder)))

    def warn_of_parts(self, model: LiveModel) -> None:
        if model.backend.is_rank_specific and self._cluster.rank == 0:
            self._warn_once(
                "accel_ckpt does not know how this model is split over the ranks. Checkpoints can be resumed, but the "
                "weights for from_pretrained are Trainer's own, and may hold only rank 0's part of the model."
            )

    def _write_given(self, model: LiveModel, folder: Path, whole: dict[str, Any]) -> None:
        def save() -> None:
            require_names_before_autoep(model.bare, model.index)
            with (
                internals.with_gathering(self._trainer, whole.copy),
                patched(self._trainer.accelerator, get_state_dict=lambda *_, **__: whole.copy()),
            ):
                self._save_model(str(folder), _internal_call=True)

        self._cluster.agree("save_model", save)

    def _write_whole(self, model: LiveModel, folder: Path) -> None:
        """Trainer hands `_save` the gathered weights. Code that reads the model instead needs them in the model."""
        if not self._reads_the_model:
            try:
                return self._attempt(model, folder, nullcontext())
            except CheckpointError:
                if not model.backend.is_partitioned:
                    raise
            self._reads_the_model = True
            if self._cluster.rank == 0:
                self._warn_once("That code reads the model itself, so every rank holds the whole model while it saves.")
        return self._attempt(model, folder, model.backend.gathered())

    def _attempt(self, model: LiveModel, folder: Path, gathered: AbstractContextManager[None]) -> None:
        def save() -> None:
            with (
                internals.with_gathering(self._trainer, model.module.state_dict if self._reads_the_model else None),
                gathered,
            ):
                self._save_model(str(folder), _internal_call=True)

        has_empty = any(0 in shape for shape in model.index.shapes.values())
        self._cluster.agree("save_model", save, lambda _: None if has_empty else _refuse_empty_tensors(folder))


def _weights_files(folder: Path) -> list[str]:
    """An output folder also holds the run's checkpoints."""
    own = (name for name in LocalPath(folder).files() if not name.startswith(("checkpoint-", f"{DAMAGED}/")))
    return [name for name in own if re.search(r"(\.safetensors|model[^/]*\.bin)$", name)]


def _refuse_empty_tensors(folder: Path) -> None:
    """That is what a ZeRO-3 parameter looks like to code that has not gathered it."""
    for file in _weights_files(folder):
        try:
            weights = read_state_dict(LocalPath(folder / file)).weights
        except (UnsupportedError, DamageError):  # Only the code that wrote it can read it.
            continue
        if empty := [name for name, tensor in weights.items() if tensor.shape == (0,)]:
            raise CheckpointError(f"{folder / file} was written with empty tensors for {first_few(empty)}.")
