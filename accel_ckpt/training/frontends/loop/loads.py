"""The loads of a `CheckpointManager`. Each also puts the script's loop where the loaded state stands."""

from pathlib import Path
from typing import Any

from accel_ckpt.errors import UsageError
from accel_ckpt.store.remote.addresses import Address
from accel_ckpt.training import later_draws
from accel_ckpt.training.backends.base import innermost
from accel_ckpt.training.checkpointer import Checkpointer
from accel_ckpt.training.config import Hyperparameters
from accel_ckpt.training.frontends.loop.batch_ends import BatchEnds
from accel_ckpt.training.frontends.loop.folders import Folders
from accel_ckpt.training.frontends.loop.frontend import LoopFrontend
from accel_ckpt.training.frontends.loop.progress import Progress
from accel_ckpt.training.frontends.loop.step_count import StepCount
from accel_ckpt.training.load.plan import LoadPlan
from accel_ckpt.training.log import logger
from accel_ckpt.training.run import Run


class Loads:
    def __init__(
        self, frontend: LoopFrontend, core: Checkpointer, folders: Folders, steps: StepCount, batch_ends: BatchEnds
    ) -> None:
        self._frontend, self._core, self._restorer = frontend, core, core.restorer
        self._folders, self._steps, self._batch_ends = folders, steps, batch_ends

    def load_state(
        self, input_dir: Address | None, load_kwargs: dict[str, Any] | None, only: object, arguments: dict[str, Any]
    ) -> None:
        self._core.saver.wait_for_writing()
        is_weights_alone = self._means_weights_alone(only, arguments)
        if input_dir is None:
            source: Address = self._restorer.newest(self._folders.require_run("load_state without a folder"))
        else:
            source = self._restorer.selected(input_dir)
        if is_weights_alone:
            self._start_from(source, arguments)
        else:
            self.apply(self.plan(self._restorer.fetch(source), load_kwargs=load_kwargs, **arguments))

    def _means_weights_alone(self, only: object, arguments: dict[str, Any]) -> bool:
        """Only DeepSpeed's own loader can place the weights of a model that differs by rank."""
        if only not in (None, "weights"):
            raise UsageError(f'`only` is "weights" or None, not {only!r}.')
        if only or not arguments.get("load_module_only"):
            return bool(only)
        return not any(model.backend.is_rank_specific for model in self._frontend.models())

    def resume(self, run: Run, init_from: Address | None, hyperparameters: Hyperparameters) -> Progress | None:
        plan, damaged = self._restorer.newest_intact(run, self.plan)
        if plan is None:
            run.quarantine(self._core.cluster, damaged)
            if init_from is not None:
                self._start_from(init_from, {})
            self._restorer.note_untrained(self._frontend.models())
            self._core.require_picklable()
            self._core.recorder.note_ready(self._steps.last)
            return None
        self.apply(plan, hyperparameters)
        folder, manifest, position = plan.checkpoint.folder, plan.checkpoint.manifest, self._frontend.data.snapshot()
        step = manifest.step if manifest else self._steps.now()
        self._restorer.finish_resume(plan, step, run, damaged)
        if position is None and self._core.cluster.rank == 0:
            logger.warning(f"No data position was recorded in {folder}: batches() starts at the first batch.")
        epoch, samples = (position.epoch, position.samples) if position else (None, None)
        metrics = dict(manifest.metrics) if manifest else {}
        return Progress(self._folders.as_given(folder), step, epoch, samples, metrics)

    def plan(self, folder: Path, /, **arguments: Any) -> LoadPlan:
        return self._restorer.plan(self._restorer.verify(folder), arguments)

    def _start_from(self, source: Address, arguments: dict[str, Any]) -> None:
        self._frontend.start_from(source, arguments)
        self._restorer.note_fresh_start()
        self._batch_ends.restart(self._steps.restart(self._frontend.models(), None))

    def apply(self, plan: LoadPlan, hyperparameters: Hyperparameters = "checkpoint") -> None:
        optimizers = (innermost(each) for model in plan.models for each in model.backend.torch_optimizers)
        in_train_mode = list(filter(_is_in_train_mode, optimizers))
        self._restorer.apply(plan, hyperparameters=hyperparameters)
        self._core.found.restore(plan, hyperparameters)
        for optimizer in in_train_mode:  # It changes the weights, so it comes after the proof.
            optimizer.train()
        if self._folders.run and self._folders.is_automatic:
            self._folders.iteration = max(self._folders.iteration, self._folders.run.next_number(self._core.cluster))
        if states := later_draws.read(plan.checkpoint):
            self._frontend.data.take_later_draws(states)
        self._batch_ends.restart(self._steps.restart(plan.models, plan.checkpoint.manifest))
        self._core.recorder.note_ready(self._steps.last, loaded=plan.checkpoint.folder)


def _is_in_train_mode(optimizer: Any) -> bool:
    """A schedule-free optimizer is saved in eval mode, and a load would undo the script's earlier `train()`."""
    return hasattr(optimizer, "train") and any(group.get("train_mode") for group in optimizer.param_groups)
