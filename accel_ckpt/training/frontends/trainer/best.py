"""Trainer's best checkpoint, which it knows only by a path: keeping that path right, and loading it at the end."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from transformers import EarlyStoppingCallback

from accel_ckpt.catalog.catalog import Catalog
from accel_ckpt.catalog.entry import Entry
from accel_ckpt.catalog.listing import read_entry
from accel_ckpt.checkpoint.trainer_state import read_trainer_state
from accel_ckpt.errors import DamageError, Kind
from accel_ckpt.location import LocalPath
from accel_ckpt.store.remote.addresses import local_path
from accel_ckpt.store.run_folder import base_name
from accel_ckpt.training.checkpointer import Checkpointer
from accel_ckpt.training.cluster.ranks import Cluster, nothing
from accel_ckpt.training.frontends.trainer import internals
from accel_ckpt.training.frontends.trainer.reading import CheckpointReading
from accel_ckpt.training.frontends.trainer.runs import TrainerRuns
from accel_ckpt.training.load.verify import VerifiedCheckpoint
from accel_ckpt.training.log import logger
from accel_ckpt.training.resume import candidates, named_on_the_line
from accel_ckpt.training.run import Run


def follow_a_move(args: Any, state: Any) -> None:
    """Trainer forgets its best if the run's folder has been renamed."""
    if state.best_global_step and not os.path.isdir(state.best_model_checkpoint or ""):
        moved = os.path.join(args.output_dir, f"checkpoint-{state.best_global_step}")
        if os.path.isdir(moved):
            state.best_model_checkpoint = moved


def restore_patience(trainer: Any) -> None:
    """Trainer restores the best metric, but not for how many evaluations early stopping has waited for a better one.

    Without that count, each restart would put the stop off. With `eval_on_start`, each would bring it nearer.
    """
    if trainer.args.eval_on_start:
        return
    for callback in trainer.callback_handler.callbacks:
        saved = trainer.state.stateful_callbacks.get(type(callback).__name__)
        if isinstance(callback, EarlyStoppingCallback) and isinstance(saved, dict):
            waited = saved.get("attributes", {}).get("early_stopping_patience_counter")
            if waited is not None:
                callback.early_stopping_patience_counter = waited


def fetch_from_mirror(run: Run, cluster: Cluster, resumed: VerifiedCheckpoint) -> None:
    """Trainer forgets a best checkpoint whose folder is not there."""
    best = read_trainer_state(LocalPath(resumed.folder)).best
    if best in ("", base_name(resumed.folder.name)):
        return
    try:
        named_on_the_line(run, cluster, best, nothing)
    except DamageError as error:
        if cluster.rank == 0:
            logger.warning(f"Going on without {best}, which is damaged on the mirror:\n{error}")


def delete_the_others(runs: TrainerRuns, cluster: Cluster, best: Path) -> None:
    """Nothing, unless the best is in the Trainer's own run and can be resumed."""

    def choose(_: Catalog, entries: list[Entry]) -> list[Entry]:
        others = [entry for entry in entries if entry.base_name != base_name(best.name) or entry.is_weights_only]
        return others if len(others) < len(entries) else []

    if runs.own and runs.own is runs.in_folder(best.parent):
        runs.own.prune(runs.own.nodes("train", cluster), choose)


def load(trainer: Any, core: Checkpointer, runs: TrainerRuns, reading: CheckpointReading) -> None:
    """In place of Trainer's `_load_best_model`."""
    stock = internals.as_it_is(trainer, "_load_best_model")  # With whatever we put beneath it later.
    cluster, given = core.cluster, trainer.state.best_model_checkpoint
    core.saver.wait()
    name, is_others = cluster.on_first("load_state", partial(_own_name, runs.own, os.path.basename(given)))
    trainer.state.best_model_checkpoint = os.path.join(os.path.dirname(given), name)
    best = local_path(trainer.state.best_model_checkpoint)
    if is_others or not (cluster.any("load_state", best.is_dir()) or _is_on_the_mirror(runs.own, cluster, best.name)):
        if cluster.rank == 0:
            logger.warning(f"The best checkpoint, {best}, is gone, so the model keeps the last step's weights.")
    elif checkpoint := _if_whole(runs, cluster, best):
        plan = core.restorer.plan(checkpoint, {"best": True})
        core.restorer.apply(replace(plan, models=plan.models[:1]), partial(reading.read_best, stock))
    else:
        reading.read_best_by_name(stock, best)


def _own_name(run: Run | None, given: str) -> tuple[str, bool]:
    """Another Trainer's save may have taken the given name. Also returns whether that one is all that is left."""
    if not (run and run.keeps_to_its_trainer):
        return given, False
    catalog, name = run.catalog_of(run.entries()), base_name(given)
    if own := [entry for entry in catalog.on_line if entry.base_name == name]:
        return own[-1].name, False
    return given, any(entry.name == name for entry in catalog.strangers)


def _is_on_the_mirror(run: Run | None, cluster: Cluster, name: str) -> bool:
    if not (run and run.uploads):
        return False
    return any(base_name(each.name) == name for each in candidates("load_state", run, cluster, is_resume=True))


def _if_whole(runs: TrainerRuns, cluster: Cluster, best: Path) -> VerifiedCheckpoint | None:
    """None if it may hold no more than its weights, which are all that is needed."""
    if cluster.on_first("load_state", partial(_is_cut_down, best)):
        return None
    run = runs.in_folder(best.parent)
    try:
        if run is runs.own:
            return named_on_the_line(run, cluster, best.name, runs.verify)
        return runs.verify(best.absolute())
    except DamageError as error:
        if any(problem.kind is not Kind.MISSING for problem in error.problems):
            raise
        if cluster.rank == 0:
            logger.warning(f"Loading only the weights of {best}: {error.summary}.")
        return None


def _is_cut_down(folder: Path) -> bool:
    entry = read_entry(LocalPath(folder))
    return entry is not None and entry.is_weights_only
