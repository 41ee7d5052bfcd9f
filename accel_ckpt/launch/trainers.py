"""The stand-in for `Trainer.__init__`, and the callback that it adds."""

import inspect
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from transformers.trainer_utils import get_last_checkpoint

from accel_ckpt.errors import CheckpointError
from accel_ckpt.launch.adoption import Options, only, warn, warn_of_stock
from accel_ckpt.store.remote.addresses import local_path
from accel_ckpt.training.cluster.nodes import differ_on_a_machine, here
from accel_ckpt.training.frontends.trainer.callback import CheckpointCallback

_trained: set[Path] = set()
"""The runs of this process so far. A script may train several, as for folds or stages."""
_SHARED_FOLDER = (
    "An earlier Trainer of this script has used {}, so this one starts from step 0. Give each its own `output_dir`: "
    "after a crash, --resume would give the first one the checkpoints of the last."
)


def init(options: Options, stock: Callable[..., None], trainer: Any, /, *arguments: Any, **named: Any) -> None:
    stock(trainer, *arguments, **named)
    if any(isinstance(callback, CheckpointCallback) for callback in trainer.callback_handler.callbacks):
        return
    try:
        if trainer.accelerator.distributed_type in ("MEGATRON_LM", "XLA"):
            raise CheckpointError(f"It does not support {trainer.accelerator.distributed_type}.")
        trainer.add_callback(InstalledCallback(trainer, options))
    except CheckpointError as error:
        warn_of_stock(trainer.accelerator, error)


class InstalledCallback(CheckpointCallback):
    """It does what the script would have to be edited for, and gives way to a callback that the script adds."""

    _gives_way = True

    def __init__(self, trainer: Any, options: Options) -> None:
        own = only(options, inspect.signature(CheckpointCallback).parameters.keys() - {"keep_last"})
        if trainer.args.push_to_hub and own.pop("background", False):
            warn(trainer.accelerator, "Saves block, because `push_to_hub` reads each folder as soon as it is saved.")
        super().__init__(**own)
        self._config = replace(self._config, every_steps=options.get("every_steps"))
        self._options, self._has_trained = dict(options), False
        self._attach(trainer)

    def _train(self, stock: Callable[..., Any], resume_from_checkpoint: Any = None, *rest: Any, **options: Any) -> Any:
        args, is_first, self._has_trained = self._trainer.args, not self._has_trained, True
        args.save_total_limit = self._options.get("keep_last") or args.save_total_limit
        is_trial = any(rest[:1]) or options.get("trial") is not None
        self._take_first_folder()
        run = local_path(args.output_dir).resolve()
        is_new = run not in _trained
        if uploads := self._core.saver.uploads:
            uploads.mirror.other_runs = _trained - {run}
        _trained.add(run)
        if is_first and not is_trial:
            means_the_newest = partial(self._means_the_newest, resume_from_checkpoint, is_new)
            resume_from_checkpoint = self._cluster.on_first("train", means_the_newest) or resume_from_checkpoint
        return super()._train(stock, resume_from_checkpoint, *rest, **options)

    def _take_first_folder(self) -> None:
        args = self._trainer.args
        places = self._cluster.agree("train", lambda: (here(), str(args.output_dir)), list)
        if differ_on_a_machine(places):
            warn(self._trainer.accelerator, "The ranks have different values of `output_dir`, so all take rank 0's.")
            args.output_dir = places[0][1]

    def _means_the_newest(self, given: Any, is_new: bool) -> bool:
        """Frameworks pass the highest `checkpoint-N`, though it may be half-written, diverged or abandoned."""
        run = local_path(self._trainer.args.output_dir)
        highest = get_last_checkpoint(run) if run.is_dir() else None
        if not (given or is_new):
            if self._options.get("resume"):
                warn(self._trainer.accelerator, _SHARED_FOLDER.format(run))
            return False
        if not given:
            if highest and not self._options.get("resume"):
                message = f"The script starts from step 0, though {run} has checkpoints. Pass --resume to go on."
                warn(self._trainer.accelerator, message)
            return bool(self._options.get("resume"))
        if given is True or (str(given).lower() == "true" and not os.path.exists(given)):
            return True
        return highest is not None and local_path(given).resolve() == local_path(highest).resolve()
