"""CheckpointManager: `save_state` and `load_state` that lose nothing, and a run that looks after itself."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from typing_extensions import Self

from accel_ckpt.catalog.rules import Best
from accel_ckpt.errors import UsageError, require_positive
from accel_ckpt.store.remote.addresses import Address
from accel_ckpt.store.scores import as_numbers
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.backends.wrappers import is_engine
from accel_ckpt.training.checkpointer import Checkpointer
from accel_ckpt.training.cluster.ranks import Storage, world_size
from accel_ckpt.training.cluster.roll_call import Call, roll_call_of_job
from accel_ckpt.training.config import (
    BackgroundMode,
    Config,
    ConvertOn,
    Frozen,
    Hyperparameters,
    Unsharded,
    require_hyperparameters,
)
from accel_ckpt.training.frontends.accelerate.frontend import AccelerateFrontend
from accel_ckpt.training.frontends.deepspeed.frontend import EngineFrontend
from accel_ckpt.training.frontends.loop.batch_ends import BatchEnds
from accel_ckpt.training.frontends.loop.frontend import LoopFrontend
from accel_ckpt.training.frontends.loop.loads import Loads
from accel_ckpt.training.frontends.loop.progress import Progress
from accel_ckpt.training.frontends.loop.step_count import StepCount
from accel_ckpt.training.log import logger
from accel_ckpt.training.preemption import TERMINATED_STATUS
from accel_ckpt.training.run import Run
from accel_ckpt.training.save.costs import Cost
from accel_ckpt.training.save.parts import SaveInfo
from accel_ckpt.training.state.steps import steps_begun


class CheckpointManager:
    """Saves and loads all that an Accelerator has prepared, or a DeepSpeed engine. All ranks make the same calls.

    A save is whole or absent, a load is checked before it changes anything, and each checkpoint holds a model that
    its library loads, in `unsharded/<name>/`. `save_if_due` also saves on SIGTERM, on SIGUSR1, and when a file named
    `SAVE` appears in `root`. As a context manager it locks `root` at once, and ends by waiting for the last save.

    Args:
        accelerator: The job's `accelerate.Accelerator`, or in a script without one, its DeepSpeed engine.
        root: The run's folder, for `resume`, `save_if_due` and the `keep_*` options. Without it, the project's
            automatic checkpoint naming decides, if that is on.
        models: Names for the models, and further engines or modules.
            By default they are `model`, `model_1`, ... in the order of `prepare`.
        frozen: "save", or "skip" to leave frozen models and parameters out; or a mapping of these by model name.
        allow_other_base: Resume even if the frozen weights that the checkpoint leaves out are not this job's.
        unsharded: Whether to write the loadable copy of each trained model, or its dtype; or a mapping by model name.
        tokenizer: A tokenizer or processor, saved with the copy.
        keep_last: Keep the newest so many checkpoints. Without any `keep_*` option, all are kept.
        keep_every: Also keep those whose step is a multiple of this.
        keep_best: Also keep the best by a metric, as in `Best("eval_loss")`.
        keep_resumable: Of those that are kept, cut all but the newest so many down to their weights.
        every_steps: `save_if_due` saves after this many optimizer steps.
        every_minutes: `save_if_due` saves after this many minutes.
        autosave: A fast folder on each node, such as "/dev/shm", for extra saves that take 1% of the time.
        background: Return from a save once the state is copied to host memory, and write it beside training.
            "overlap" copies the optimizer state and any master weights beside the next forward and backward pass.
        convert_on: Who writes the loadable copy: "rank0", or "all" for a share on each rank.
        mirror: A second folder or a bucket's URL that receives each checkpoint.
        storage: "shared" if all machines see one folder, "local" if each has its own. By default a probe tells.
        timeout: Seconds without progress on any rank, after which a save or a load fails.

    Example:
        >>> with CheckpointManager(accelerator, "runs/tune", every_steps=500, keep_last=3) as checkpoints:
        ...     checkpoints.resume()
        ...     for batch in checkpoints.batches(loader, epochs=3):
        ...         accelerator.backward(model(**batch).loss)
        ...         optimizer.step()
        ...         optimizer.zero_grad()
        ...         checkpoints.save_if_due()
    """

    def __init__(
        self,
        accelerator: Any,
        root: Address | None = None,
        *,
        models: Mapping[str, Any] | None = None,
        frozen: Frozen = "save",
        allow_other_base: bool = False,
        unsharded: Unsharded = True,
        tokenizer: Any = None,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: Best | None = None,
        keep_resumable: int | None = None,
        every_steps: int | None = None,
        every_minutes: float | None = None,
        autosave: Address | None = None,
        background: BackgroundMode = False,
        convert_on: ConvertOn = "rank0",
        mirror: Address | None = None,
        storage: Storage = None,
        timeout: float = 1800,
    ) -> None:
        config = Config.among(locals())
        kind = EngineFrontend if is_engine(accelerator) else AccelerateFrontend
        self._set_up(kind(config, accelerator))
        self._core.found.note_as_built()
        if given := [name for name in config.given() if name.startswith(("keep_", "every_", "autosave"))]:
            self._folders.require_run(", ".join(f"`{name}`" for name in given))

    def _set_up(self, frontend: LoopFrontend) -> None:
        self._frontend = frontend
        self._core, self._cluster = Checkpointer(self._frontend), self._frontend.cluster
        self._core.follow(self._frontend.data)
        self._batch_ends = BatchEnds(self._core, self._frontend.data)
        self._due_metrics: Mapping[str, Any] | None = None
        self._earlier_crash = getattr(sys, "last_value", None)
        self._at_last_step: tuple[int, int] | None = None
        self._is_entered = False
        self._roll_call = roll_call_of_job(self._cluster.rank) if self._cluster.world > 1 else None
        self._steps = StepCount(self._frontend)
        with suppress(UsageError):  # The models may not all be prepared yet. A save raises what is still wrong then.
            self._core.saver.bases.note_start(self._frontend.models())
            self._core.restorer.note_untrained(self._frontend.models())
        self._core.warm()
        self._folders = frontend.folders(self._core)
        self._loads = Loads(frontend, self._core, self._folders, self._steps, self._batch_ends)

    def __enter__(self) -> Self:
        self._is_entered = True
        self._steps.begin()
        if self._folders.run:
            self._folders.run.claim("entering the manager", self._cluster)
            self._begin_record()
            self._core.preemption.watch()
            self._core.shield(*self._frontend.loaders())
        return self

    def _begin_record(self) -> None:
        if run := self._folders.run:
            self._core.recorder.begin(run, self._steps.last)

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        self._is_entered = False
        is_clean = kind is None or (isinstance(error, SystemExit) and not error.code)
        try:
            if kind is None:
                self._save_if_put_off()
                self._core.saver.finish(self._cluster)
            if is_clean:
                self._core.remove_autosaves()
            elif error and self._at_last_step == self._where_training_stands():
                self._core.last_save.after(error, self._save_at_the_end)
        finally:
            self._steps.end()
            self._core.close(not is_clean, sys.exc_info()[1] if kind is None else error)
        if kind is None and self._core.preemption.terminated:
            raise SystemExit(TERMINATED_STATUS)

    def _where_training_stands(self) -> tuple[int, int]:
        return self._frontend.data.fetches, steps_begun()

    def _save_at_the_end(self) -> None:
        self._save_as_due()
        self._core.wait_for_all()

    def save_state(
        self,
        output_dir: Address | None = None,
        safe_serialization: bool = True,
        *,
        step: int | None = None,
        metrics: Mapping[str, Any] | None = None,
        alone: bool = False,
        **save_model_func_kwargs: Any,
    ) -> Path:
        """Saves as `Accelerator.save_state` does. A crash at any instant leaves the last good checkpoint usable.

        Under plain DDP, rank 0 saves alone if the other ranks do not make the call within ten seconds.

        Args:
            output_dir: The checkpoint's folder. By default `root/checkpoint-<step>`.
            safe_serialization: Whether unsharded models are written as safetensors.
            step: The number to record. By default the optimizer steps taken.
            metrics: Numbers to record, for `keep_best` and `accel-ckpt ls`.
            alone: Says that this rank of a plain DDP job calls by itself, so it waits for no other.
            **save_model_func_kwargs: Passed to DeepSpeed's `save_checkpoint`.

        Returns:
            The checkpoint's folder.

        Raises:
            CheckpointError: On all ranks, if any could not write. Earlier checkpoints are untouched.

        Example:
            >>> checkpoints.save_state("out/step-100", metrics={"eval_loss": 1.9})
        """
        cost = self._core.begin_save()
        models = self._frontend.models()
        is_sharded = any(model.backend.needs_all_ranks for model in models)
        if alone and is_sharded:
            raise UsageError("Under DeepSpeed and FSDP each rank holds a part of the state: `alone=True` cannot work.")
        if step is not None and (isinstance(step, bool) or not hasattr(step, "__index__") or step < 0):
            raise UsageError(f"`step` must be a whole number from 0 up, not {step!r}.")
        options = {"safe_serialization": safe_serialization, **save_model_func_kwargs}
        save = partial(self._save, cost, models, output_dir, step, metrics, options)
        if alone or is_sharded or not self._roll_call:
            return save(alone)
        name = named.name if (named := self._folders.named_by_script(output_dir)) else ""
        own = Call(
            "save_state", name, self._steps.moment, self._steps.for_one_rank().now(models), self._folders.iteration
        )
        with self._roll_call.taken(self._cluster, own) as call:
            if self._folders.is_automatic and self._cluster.rank:
                self._folders.iteration = call.iteration
            if call.state != "done":
                return save(call.state == "alone")
        folder = self._folders.target(output_dir, call.steps if step is None else int(step))
        self._folders.iteration += 1
        return self._folders.as_given(folder, output_dir)

    def _save(
        self,
        cost: Cost,
        models: list[LiveModel],
        output_dir: Address | None,
        step: int | None,
        metrics: Mapping[str, Any] | None,
        options: dict[str, Any],
        alone: bool,
    ) -> Path:
        is_mid_step = not self._frontend.is_between_steps or any(model.backend.is_accumulating for model in models)
        if is_mid_step and (alone or self._cluster.rank == 0):
            logger.warning("Saving in mid-accumulation: the gradients gathered since the last step are lost on resume.")
        count = self._steps.for_one_rank() if alone else self._steps
        steps = count.now(models)
        step = steps if step is None else int(step)
        folder, numbers = self._folders.target(output_dir, step), as_numbers(metrics or {})
        if metrics is None and count.has_optimizer:
            numbers = self._core.metrics_of(folder, steps)
        self._begin_record()
        self._core.recorder.note_step(steps, is_told_each=False)
        self._core.recorder.note_loss(steps, numbers.get("loss"))
        info = self._info(count, models, step, steps, numbers)
        info["mid_accumulation"] = is_mid_step
        request = replace(self._frontend.request(folder, models, info, options), run=self._folders.run_holding(folder))
        as_given = self._folders.as_given(folder, output_dir)
        with self._core.saving():  # Not around the roll call: a rank that has yet to come may be in its handler.
            self._core.save(request, cost, alone)
            self._folders.iteration += 1
            self._frontend.after_save(self._core.saver)
            if not alone:
                self._core.exit_if_terminated(self._frontend.data.note_draws)
        return as_given

    def _info(
        self, count: StepCount, models: list[LiveModel], step: int, steps: int, metrics: dict[str, float]
    ) -> SaveInfo:
        position = self._frontend.data.snapshot()
        return SaveInfo(
            step=step,
            optimizer_steps=steps,
            counted_optimizer=count.followed,
            world_size=self._frontend.runtime.topology.world,
            accumulation=self._frontend.accumulation,
            global_batch=self._frontend.global_batch(models),
            metrics=metrics,
            epoch=position.epoch if position else None,
            samples=position.samples if position else None,
        )

    def save_if_due(self, metrics: Mapping[str, Any] | None = None) -> Path | None:
        """Saves if `every_steps`, `every_minutes` or a signal asks for it. Call it after each batch, on every rank.

        It saves only at an accumulation boundary, and only after the last of several steps on one batch of `batches`.
        After SIGTERM it saves and then exits with status 143. After Ctrl-C it saves and then raises KeyboardInterrupt.

        Args:
            metrics: Numbers to record, should it save.

        Returns:
            The checkpoint's folder, or None if it has not saved.
        """
        run = self._folders.require_run("save_if_due")
        self._core.recorder.begin(run, self._steps.last)
        self._core.preemption.watch_while_asked()
        if not self._frontend.is_between_steps:
            return None
        earlier, steps = self._core.triggers.steps, self._steps.now()
        if not self._steps.has_optimizer:
            raise UsageError("save_if_due counts optimizer steps, but no optimizer has been prepared.")
        self._due_metrics = metrics
        self._core.recorder.note_loss(steps, (metrics or {}).get("loss"))
        if not self._batch_ends.is_due(steps, run):
            self._core.warm()
            if self._batch_ends.is_autosave_due:
                self._autosave(run, steps)
            if self._is_entered and self._frontend.data.has_had_its_steps and steps != earlier:
                self._core.note_finished(steps)
                self._at_last_step = self._where_training_stands()
            return None
        return self._save_as_due()

    def _autosave(self, run: Run, steps: int) -> None:
        cost, models = self._core.begin_save(), self._frontend.models()
        info = self._info(self._steps, models, steps, steps, as_numbers(self._due_metrics or {}))
        request = self._frontend.request(run.folder / f"checkpoint-{steps}", models, info, {})
        with self._core.saving():
            self._core.autosave(replace(request, run=run, before=None), cost)
            self._frontend.after_save(self._core.saver)

    def _save_if_put_off(self) -> None:
        """The batch has had fewer or more steps than expected, so only the script's going on shows its end."""
        if self._frontend.is_between_steps and self._batch_ends.take_waiting():
            self._save_as_due()

    def _save_if_left_over(self) -> None:
        """Where no step may follow: a save that was put off, or that some rank asked for at the last step."""
        is_wanted = world_size() == self._cluster.world and self._core.triggers.take_vote()  # Not after `end_training`.
        if self._frontend.is_between_steps and (self._batch_ends.take_waiting() or is_wanted):
            self._save_as_due()

    def _save_as_due(self) -> Path:
        cost, models = self._core.begin_save(), self._frontend.models()
        may_have_saved_alone = not any(model.backend.needs_all_ranks for model in models)
        if self._folders.is_automatic and may_have_saved_alone:
            self._folders.iteration = self._cluster.on_first("save_state", lambda: self._folders.iteration)
        return self._save(cost, models, None, None, self._due_metrics, {}, alone=False)

    def load_state(
        self,
        input_dir: Address | None = None,
        load_kwargs: dict[str, Any] | None = None,
        *,
        only: Literal["weights"] | None = None,
        **load_model_func_kwargs: Any,
    ) -> None:
        """Loads as `Accelerator.load_state` does, also on another number of ranks or at another ZeRO stage.

        It never falls back to an older checkpoint; `resume` does. The libraries' loaders execute pickles, so load
        only what you trust.

        Args:
            input_dir: A checkpoint's folder or URL, or `RUN@400` or `RUN@best`. By default the run's newest.
            load_kwargs: Passed to `torch.load` for optimizers and schedulers.
            only: "weights" loads them alone, from any checkpoint, run, model folder or weights file. The optimizer,
                the step count, the schedule and the data position start afresh.
            **load_model_func_kwargs: Passed to `load_state_dict`, or to DeepSpeed's `load_checkpoint`.

        Raises:
            CheckpointError: On all ranks, if a file is damaged or the checkpoint is of other models.

        Example:
            >>> checkpoints.load_state("out/step-100")
        """
        self._loads.load_state(input_dir, load_kwargs, only, load_model_func_kwargs)

    def resume(
        self, *, init_from: Address | None = None, hyperparameters: Hyperparameters = "checkpoint"
    ) -> Progress | None:
        """Loads the newest intact, finite checkpoint of the run's current line, from `root` or the mirror.

        Damaged newer ones move to `root/damaged/`.

        Args:
            init_from: Weights to start from while the run has no checkpoint, as for `load_state(only="weights")`.
            hyperparameters: "script" keeps the script's learning rates, group options and schedule, at the saved step.

        Returns:
            Where the run stands, or None if it has no checkpoint yet.

        Raises:
            CheckpointError: If the run has checkpoints, but none is intact and finite.

        Example:
            >>> start = progress.step if (progress := checkpoints.resume()) else 0
        """
        self._core.saver.wait_for_writing()
        require_hyperparameters(hyperparameters)
        run = self._folders.require_run("resume")
        self._steps.begin()
        self._begin_record()
        self._core.warm()
        self._core.shield(*self._frontend.loaders())
        return self._loads.resume(run, init_from, hyperparameters)

    def batches(self, loader: Any, epochs: int | None = 1) -> Iterator[Any]:
        """Yields the training loader's batches from the next unseen one, in the order of an unbroken run.

        Args:
            loader: A DataLoader, prepared or not, or the one that `deepspeed.initialize` returns.
            epochs: For the whole run, not for this call. None has no end.

        Example:
            >>> for batch in checkpoints.batches(loader, epochs=3): ...
        """
        return self._loop(self._frontend.data.batches, loader, epochs)

    def epochs(self, loader: Any, count: int | None) -> Iterator[tuple[int, Iterator[Any]]]:
        """As `batches`, for a script with a loop over epochs: yields each epoch's number and its unseen batches.

        After a save at an epoch's last batch, a resumed run gets that epoch without batches, so that the code at its
        end runs. Leaving the inner loop early ends the epoch.

        Args:
            loader: A DataLoader, prepared or not, or the one that `deepspeed.initialize` returns.
            count: The epochs of the whole run. None has no end.

        Example:
            >>> for epoch, batches in checkpoints.epochs(loader, 3):
            ...     for batch in batches: ...
            ...     evaluate()
        """
        return self._loop(self._frontend.data.epochs, loader, count)

    def _loop(self, over: Callable[..., Iterator[Any]], loader: Any, epochs: int | None) -> Iterator[Any]:
        if epochs is not None:
            require_positive("epochs", epochs, int)
        loader = self._frontend.as_loader(loader)
        self._core.require_savable()
        self._core.require_picklable()
        self._steps.begin()
        self._begin_record()
        if self._folders.run:
            self._core.shield(*self._frontend.loaders(), loader)
        return self._to_its_end(over(loader, epochs, self._save_if_put_off))

    def _to_its_end(self, loop: Iterator[Any]) -> Iterator[Any]:
        try:
            yield from loop
        finally:
            self._core.last_save.release_models()
        self._save_if_left_over()

    def wait(self) -> None:
        """Returns when a background save, with its conversion, pruning and upload, has ended. Raises its failure."""
        self._core.saver.wait()

    def close(self) -> None:
        """Waits, gives the signals back and unlocks the run. The manager can still be used afterwards.

        Raises:
            CheckpointError: If a background save failed, or the last checkpoint did not reach the mirror.
        """
        try:
            has_crashed = getattr(sys, "last_value", None) is not self._earlier_crash  # As when `atexit` calls this.
            if sys.exc_info()[0] is None and not has_crashed:  # After an error, the other ranks may not come.
                self._save_if_left_over()
                self._core.remove_autosaves()
        finally:
            self._steps.end()
            self._core.close(error=sys.exc_info()[1])

    def _do_all_ranks_call(self, call: Call) -> bool:
        """For a load that a rank may also make by itself, as to evaluate or export the best weights."""
        if not self._roll_call:
            return True
        with self._roll_call.taken(self._cluster, call) as taken:
            return taken.state == "together"
