"""The stand-in for `Trainer.__init__`, and the callback that it adds."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from accel_ckpt.errors import CheckpointError
from accel_ckpt.launch import engines
from accel_ckpt.launch.adoption import warn, warn_of_stock
from accel_ckpt.launch.folds import number_of, setup_of
from accel_ckpt.launch.last_checkpoint import is_last_checkpoint
from accel_ckpt.store.remote.addresses import local_path
from accel_ckpt.training.cluster.nodes import differ_on_a_machine, here
from accel_ckpt.training.config import Config
from accel_ckpt.training.frontends.accelerators import require_supported
from accel_ckpt.training.frontends.trainer.callback import CheckpointCallback
from accel_ckpt.training.frontends.trainer.checkpoints import TrainerCheckpoints
from accel_ckpt.training.run import Run


class _Use(NamedTuple):
    number: int
    setup: str
    has_returned: bool


_trained: dict[Path, _Use] = {}
"""The last Trainer of this process that has used each folder. A script may train several, as for folds or stages."""


def init(config: Config, stock: Callable[..., None], trainer: Any, /, *arguments: Any, **named: Any) -> None:
    stock(*arguments, **named)
    engines.trainers.add(trainer)
    if any(isinstance(callback, CheckpointCallback) for callback in trainer.callback_handler.callbacks):
        return
    try:
        require_supported(trainer.accelerator)
        trainer.add_callback(InstalledCallback(replace(config, tokenizer=None)))
    except CheckpointError as error:
        warn_of_stock(error)


class _OfAnUneditedScript(TrainerCheckpoints):
    """It does what the script would have to be edited for."""

    _yields_sigterm = True
    _has_trained = False

    def _choose(self, asked: Any, is_trial: bool) -> Any:
        args, is_first, self._has_trained = self.trainer.args, not self._has_trained, True
        self._take_first_folder()
        run, folder = self._run_in(args.output_dir), local_path(args.output_dir).resolve()
        if uploads := self._core.saver.uploads:
            uploads.other_runs = _trained.keys() - {folder}
        if is_first:
            run.trainer, run.setup = self._cluster.on_first("train", lambda: self._identify(run, _trained.get(folder)))
        if is_first and not is_trial:
            decide = partial(self._how_to_resume, asked, run)
            means_the_newest, run.keeps_to_its_trainer = self._cluster.on_first("train", decide)
            asked = means_the_newest or asked
        _trained[folder] = _Use(run.trainer, run.setup, has_returned=False)
        return super()._choose(asked, is_trial)

    def train(self, stock: Callable[..., Any], *given: Any, **named: Any) -> Any:
        result = super().train(stock, *given, **named)
        folder, run = local_path(self.trainer.args.output_dir).resolve(), self._run_in(self.trainer.args.output_dir)
        _trained[folder] = _Use(run.trainer, run.setup, has_returned=True)
        return result

    def _identify(self, run: Run, last: _Use | None) -> tuple[int, str]:
        setup = setup_of(self.trainer)
        if last and last.setup == setup and not last.has_returned:  # The script tries again.
            return last.number, setup
        due = last.number + 1 if last else 0
        return number_of(run.catalog_of(run.entries()), setup, due, self.trainer.args), setup

    def _take_first_folder(self) -> None:
        args = self.trainer.args
        places = self._cluster.agree("train", lambda: (here(), str(args.output_dir)), list)
        if differ_on_a_machine(places):
            warn("The ranks have different values of `output_dir`, so all take rank 0's.")
            args.output_dir = places[0][1]

    def _how_to_resume(self, given: Any, run: Run) -> tuple[bool, bool]:
        """Whether to take the newest good checkpoint, and whether only among those that this Trainer has saved."""
        is_forced, catalog = bool(self.config.resume), run.catalog_of(run.entries())
        if not given:
            if catalog.on_line and not (is_forced or run.trainer):
                message = f"The script starts from step 0, though {run.folder} has checkpoints. Pass --resume to go on."
                warn(message)
            return is_forced, is_forced
        is_true = given is True or (str(given).lower() == "true" and not os.path.exists(given))
        if not (is_true or (is_last_checkpoint(given) and local_path(given).parent.resolve() == run.folder.resolve())):
            return False, False
        # A later stage of the script goes on from an earlier one, until it has saved for itself.
        lineages = (entry.manifest.lineage for entry in catalog.own if entry.manifest)
        return True, is_forced and any(lineage and lineage.trainer == run.trainer for lineage in lineages)


class InstalledCallback(CheckpointCallback):
    """It gives way to a callback that the script adds."""

    _gives_way = True
    _kind = _OfAnUneditedScript

    def __init__(self, config: Config) -> None:
        self._set_up(config)
