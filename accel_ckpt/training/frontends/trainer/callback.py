"""CheckpointCallback: the manager's guarantees for Hugging Face Trainer, through the same `Checkpointer`."""

import os
import signal
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial, wraps
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from accel_ckpt.catalog.catalog import Catalog
from accel_ckpt.catalog.entry import Entry
from accel_ckpt.catalog.listing import read_entry
from accel_ckpt.catalog.rules import Best, Retention
from accel_ckpt.checkpoint.trainer_state import read_trainer_state
from accel_ckpt.errors import DamageError, Kind, UsageError
from accel_ckpt.formats.names import TRAINER_STATE
from accel_ckpt.location import LocalPath
from accel_ckpt.store.folder import RUN_STATE
from accel_ckpt.store.remote.addresses import Address, local_path
from accel_ckpt.store.run_folder import DAMAGED, SAVE_FILE, base_name
from accel_ckpt.training import loader_workers, script_handlers
from accel_ckpt.training.checkpointer import Checkpointer
from accel_ckpt.training.cluster.ranks import Storage, nothing
from accel_ckpt.training.config import (
    BackgroundMode,
    Config,
    ConvertOn,
    Frozen,
    Hyperparameters,
    Unsharded,
    require_hyperparameters,
)
from accel_ckpt.training.frontends.trainer import internals
from accel_ckpt.training.frontends.trainer.files import TrainerFrontend, saved_step
from accel_ckpt.training.frontends.trainer.position import TrainerPosition
from accel_ckpt.training.load.verify import VerifiedCheckpoint
from accel_ckpt.training.log import WarnOnce, logger
from accel_ckpt.training.resume import candidates, named_on_the_line, newest_intact
from accel_ckpt.training.run import Run
from accel_ckpt.training.save.parts import SaveInfo
from accel_ckpt.training.save.request import SaveRequest

_NOT_FOR_THE_HUB = ["*.accel_ckpt*", f"{DAMAGED}/*", SAVE_FILE]
_REPLACED = ("train", "_save_checkpoint", "save_model", "_load_best_model")
_OF_SAVE_MODEL = ("output_dir", "_internal_call")
_UPLOADING = ("_push_from_checkpoint", "push_to_hub")


class CheckpointCallback(TrainerCallback):  # type: ignore[misc]
    """Makes a Trainer's checkpoints whole or absent, checks them before a resume, and saves on SIGTERM and SIGUSR1.

    `checkpoint-N` keeps Trainer's layout, and `from_pretrained` loads it under ZeRO-3 and FSDP too. Trainer's own
    arguments, such as `save_steps` and `save_total_limit`, keep their meaning.

    Args:
        trainer: Needed with `trainer.add_callback`, but not in `Trainer(callbacks=...)`.
        models: Further models to save by name, such as a reference model or an EMA.
        frozen: "save", or "skip" to leave frozen models and parameters out; or a mapping of these by model name.
        unsharded: Whether to write the loadable weights of a sharded model, or their dtype; or a mapping by name.
        keep_last: Keep the newest so many and Trainer's best, in place of `save_total_limit`. Your own files stay.
        keep_every: Spare the checkpoints whose step is a multiple of this from either limit.
        keep_best: Spare the best by a metric of the evaluation at the same step, as in `Best("eval_loss")`.
        keep_resumable: Of the checkpoints that are kept, cut all but the newest so many down to their weights.
        every_minutes: Also save after this many minutes.
        background: Go on training once the state is copied to host memory, and write it meanwhile.
            "overlap" copies the optimizer state and any master weights beside the next forward and backward pass.
        convert_on: Who writes the loadable copy: "rank0", or "all" for a share on each rank.
        mirror: A second folder or a bucket's URL that receives each checkpoint.
        storage: "shared" if all machines see one folder, "local" if each has its own. By default a probe tells.
        timeout: Seconds without progress on any rank, after which a save or a load fails.
        hyperparameters: "script" resumes with the script's learning rates, group options and schedule.

    Example:
        >>> trainer = Trainer(model, arguments, train_dataset=dataset, callbacks=[CheckpointCallback()])
        >>> trainer.train(resume_from_checkpoint=True)  # Starts afresh if there is nothing to resume.
    """

    _gives_way = False
    """Whether a callback that is added later takes its place."""

    def __init__(
        self,
        trainer: Any = None,
        *,
        models: Mapping[str, Any] | None = None,
        frozen: Frozen = "save",
        unsharded: Unsharded = True,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: Best | None = None,
        keep_resumable: int | None = None,
        every_minutes: float | None = None,
        background: BackgroundMode = False,
        convert_on: ConvertOn = "rank0",
        mirror: Address | None = None,
        storage: Storage = None,
        timeout: float = 1800,
        hyperparameters: Hyperparameters = "checkpoint",
    ) -> None:
        require_hyperparameters(hyperparameters)
        self._hyperparameters = hyperparameters
        internals.require_hooks()
        self._config = Config(
            models={} if models is None else models,
            frozen=frozen,
            unsharded=unsharded,
            retention=Retention(keep_last, keep_every, keep_best, keep_resumable),
            every_minutes=every_minutes,
            background=background,
            convert_on=convert_on,
            mirror=mirror,
            storage=storage,
            timeout=timeout,
        )
        self._trainer: Any = None
        self._position: TrainerPosition | None = None
        self._is_own_sigterm_due: Callable[[], bool] | None = None
        self._is_preempted, self._warn_once = False, WarnOnce()
        self._runs: dict[Path, Run] = {}
        self._own_run: Run | None = None
        """The one that this call of `train` saves to."""
        self._is_save_due = self._is_last_step = False
        self._evaluation: tuple[int, dict[str, float]] = (-1, {})
        if trainer is not None:
            self._attach(trainer)

    def wait(self) -> None:
        """Returns when a background save has ended, and raises its failure. Call it before reading the folder."""
        if self._trainer is not None:
            self._core.saver.wait()

    def _attach(self, trainer: Any) -> None:
        for other in list(trainer.callback_handler.callbacks):
            if isinstance(other, CheckpointCallback) and other._gives_way:
                other._give_way()
        if self._trainer is not None or "_save_checkpoint" in vars(trainer):
            raise UsageError("A Trainer takes one CheckpointCallback, and a CheckpointCallback serves one Trainer.")
        if self._config.background and trainer.args.push_to_hub:
            raise UsageError(
                "`background` cannot go with `push_to_hub`, which reads the folder as soon as a save returns."
            )
        self._trainer, self._frontend = trainer, TrainerFrontend(self._config, trainer)
        self._core, self._cluster = Checkpointer(self._frontend), self._frontend.cluster
        self._found = {name: vars(trainer).get(name) for name in (*_REPLACED, *_UPLOADING)}
        for name in _REPLACED:
            hook = internals.standing_in(trainer, name, getattr(self, f"_{name.lstrip('_')}"))
            setattr(trainer, name, wraps(getattr(trainer, name))(hook))
        for name in _UPLOADING:
            setattr(trainer, name, internals.uploading_without(_NOT_FOR_THE_HUB)(getattr(trainer, name)))

    def _give_way(self) -> None:
        self._trainer.remove_callback(self)
        for name, found in self._found.items():
            setattr(self._trainer, name, found) if found else delattr(self._trainer, name)

    # Trainer's events.

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._trainer is None or self._trainer.args is not args:
            self._attach(internals.trainer_on_the_stack(args))

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._trainer is None:
            raise UsageError("With add_callback, pass the trainer: trainer.add_callback(CheckpointCallback(trainer)).")
        if args.save_only_model:
            self._frontend.models()  # What is wrong with them must not wait for the first save.
        else:
            self._core.require_savable()
        if not state.global_step:
            self._core.note_untrained(self._frontend.models())
        self._is_preempted = self._is_save_due = self._is_last_step = False
        self._follow_moved_best(args, state)
        self._core.warm()
        self._core.triggers.restart(state.global_step)
        loader_workers.shield(given.get("train_dataloader"))

    def _follow_moved_best(self, args: Any, state: Any) -> None:
        """Trainer knows its best by path, and forgets it if the run's folder has been renamed."""
        if state.best_global_step and not os.path.isdir(state.best_model_checkpoint or ""):
            moved = os.path.join(args.output_dir, f"checkpoint-{state.best_global_step}")
            state.best_model_checkpoint = moved if os.path.isdir(moved) else state.best_model_checkpoint

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._is_last_step = state.global_step >= state.max_steps
        self._is_save_due = self._core.is_due(state.global_step, self._run_in(args.output_dir))
        if self._is_own_sigterm_due and self._cluster.any(self._is_own_sigterm_due()):
            self._is_preempted = self._is_save_due = control.should_training_stop = True
        control.should_save |= self._is_save_due

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any = None, **_: Any) -> None:
        numbers = {name: value for name, value in (metrics or {}).items() if isinstance(value, int | float)}
        step, of_other_sets = self._evaluation
        self._evaluation = state.global_step, (of_other_sets if step == state.global_step else {}) | numbers

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """With a limit of one, Trainer ends by deleting all but the best. A preempted run still needs its newest."""
        self._core.saver.wait()
        if args.save_total_limit == 1 and state.best_model_checkpoint and not self._config.retention.keep_last:
            best, is_preempted = (
                local_path(state.best_model_checkpoint),
                self._is_preempted or self._cluster.any(self._core.preemption.has_had_sigterm),
            )
            if not is_preempted and (run := self._own_run) and run is self._run_in(best.parent):
                run.prune(run.nodes("train", self._cluster), partial(_all_but, best.name))

    # Trainer's methods, each given the one that it stands in for.

    def _train(self, stock: Callable[..., Any], resume_from_checkpoint: Any = None, *rest: Any, **options: Any) -> Any:
        trainer, run = self._trainer, self._run_in(self._trainer.args.output_dir)
        self._own_run = run
        with ExitStack() as stack:
            stack.push(lambda kind, *_: self._core.close(is_failing=kind is not None))
            stack.callback(setattr, self, "_position", None)
            found, damaged = None, None
            if resume_from_checkpoint is True:
                found, damaged = newest_intact(run, self._cluster, self._verify)
                if found and self._config.mirror:
                    self._fetch_best(run, found)
            elif resume_from_checkpoint:
                found = self._verify(local_path(self._core.selected(resume_from_checkpoint)).absolute())
            folder, world, step = (found.folder, found.world, saved_step(found)) if found else (None, 0, 0)
            skip = found.skip_steps if found else 0
            has_position = found is not None and RUN_STATE in found.names
            topology = self._frontend.runtime.topology
            self._position = TrainerPosition(trainer, topology, folder, world, step, stack, skip, has_position)
            if found:
                plan_weights = partial(self._core.plan, found, {"weights": True})
                stack.enter_context(self._frontend.resuming(plan_weights, partial(self._resume, found, run, damaged)))
            self._is_own_sigterm_due = stack.enter_context(internals.deferring_sigterm_save(trainer))
            signals = [signal.SIGUSR1, *([] if self._is_own_sigterm_due else [signal.SIGTERM])]
            script_stops_itself = self._gives_way and script_handlers.of_script(signal.SIGTERM)
            self._core.preemption.watch(signals, ends_job=not script_stops_itself)
            stack.enter_context(internals.without_closing_deletion(trainer))
            stack.enter_context(internals.saving_also_if(trainer, lambda: self._is_save_due))
            stack.enter_context(internals.with_each_loader(trainer, loader_workers.shield))
            if self._config.background:
                stack.enter_context(internals.before_on_save_finds_the_folder(trainer, self._wait_for_a_callback))
            output = stock(folder and str(folder), *rest, **options)
            self._core.exit_if_terminated()
            self._core.saver.finish(self._cluster)
            return output

    def _wait_for_a_callback(self) -> None:
        if self._cluster.rank == 0:
            self._warn_once("Training waits for each save, because a callback's `on_save` reads `args.output_dir`.")
        self._core.saver.wait_for_writing()

    def _fetch_best(self, run: Run, resumed: VerifiedCheckpoint) -> None:
        """Trainer forgets a best checkpoint whose folder is not there."""
        if (best := read_trainer_state(LocalPath(resumed.folder)).best) not in ("", base_name(resumed.folder.name)):
            try:
                named_on_the_line(run, self._cluster, best, nothing)
            except DamageError as error:
                if self._cluster.rank == 0:
                    logger.warning(f"Going on without {best}, which is damaged on the mirror:\n{error}")

    def _verify(self, folder: Path) -> VerifiedCheckpoint:
        checkpoint = self._core.verify(folder)
        checkpoint.require([TRAINER_STATE])  # A plain Trainer writes it last.
        return checkpoint

    def _resume(self, checkpoint: VerifiedCheckpoint, run: Run, damaged: list[Path] | None) -> None:
        if self._frontend.needs_weights_by_name(checkpoint):
            plan = self._frontend.read_weights_by_name(checkpoint)
            self._core.saver.ancestry.note_load(checkpoint.folder, checkpoint.manifest)
        else:
            self._core.apply(plan := self._core.plan(checkpoint, {}), hyperparameters=self._hyperparameters)
        self._core.finish_resume(plan, saved_step(checkpoint), run, damaged)

    def _save_checkpoint(
        self, stock: Callable[..., None], model: Any, trial: Any = None, *rest: Any, **named: Any
    ) -> None:
        trainer, frontend, step = self._trainer, self._frontend, self._trainer.state.global_step
        cost = self._core.begin_save()
        run, models = self._run_in(trainer._get_output_dir(trial=trial)), frontend.models()
        self._own_run, self._is_save_due = run, False
        extra = self._position.files() if self._position else {}
        info = SaveInfo(
            layout="trainer",
            step=step,
            optimizer_steps=step,
            world_size=self._cluster.world,
            global_batch=frontend.global_batch(models),
            metrics=self._evaluation[1] if self._evaluation[0] == step else {},
        )
        folder = run.folder / f"checkpoint-{step}"
        write = partial(frontend.write, models, lambda: stock(model, trial, *rest, **named), extra)
        if trainer.state.best_global_step == step:  # Trainer looks for the folder, which has no name yet.
            trainer.state.best_model_checkpoint = os.path.join(trainer._get_output_dir(trial=trial), folder.name)
        may_hide = not internals.is_overridden(trainer, "_save_checkpoint")
        request = SaveRequest(folder, models, write, info, run, None, trainer.args.save_only_model, may_hide)
        with script_handlers.held():
            self._core.save(request, cost)
        if trainer.control.should_training_stop:  # The trackers are closed before our `on_train_end`.
            self._core.saver.wait_for_writing()
        if trainer.args.push_to_hub:
            trainer._push_from_checkpoint(str(folder))
        if not self._is_last_step:  # A resumed run would take no step, and so miss the closing evaluation.
            self._core.exit_if_terminated(
                lambda: trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)
            )

    def _save_model(self, stock: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
        self._core.saver.wait_for_writing()
        call = dict(zip(_OF_SAVE_MODEL, given, strict=False)) | named
        if len(given) > len(_OF_SAVE_MODEL) or call.keys() - _OF_SAVE_MODEL:  # Only the subclass knows what they mean.
            return stock(*given, **named)
        trainer, weights = self._trainer, self._frontend.weights(self._frontend.models()[0])
        folder = trainer.args.output_dir if call.get("output_dir") is None else call["output_dir"]
        if weights.is_left_to_trainer():
            result = stock(*given, **named)
            weights.add_what_trains_beside_adapter(Path(folder))
            return result
        weights.export(local_path(folder))
        if trainer.args.push_to_hub and not call.get("_internal_call"):
            trainer.push_to_hub(commit_message="Model save", revision=trainer.args.hub_revision)
        return None

    def _load_best_model(self, stock: Callable[[], None]) -> None:
        self._core.saver.wait()
        state = self._trainer.state
        name, is_others = self._cluster.on_first("load_state", self._find_best)
        state.best_model_checkpoint = os.path.join(os.path.dirname(state.best_model_checkpoint), name)
        best = local_path(state.best_model_checkpoint)
        if is_others or not (self._cluster.any(best.is_dir()) or self._is_on_the_mirror(best.name)):
            if self._cluster.rank == 0:
                logger.warning(f"The best checkpoint, {best}, is gone, so the model keeps the last step's weights.")
        elif checkpoint := self._if_whole(best):
            plan = self._core.plan(checkpoint, {"best": True})
            self._core.apply(replace(plan, models=plan.models[:1]), partial(self._frontend.read_best, stock))
        else:
            self._frontend.read_best_by_name(stock, best)

    def _find_best(self) -> tuple[str, bool]:
        """Another Trainer's save may have taken its name. Also returns whether that is all that is left."""
        given, run = os.path.basename(self._trainer.state.best_model_checkpoint), self._own_run
        if not (run and run.keeps_to_its_trainer):
            return given, False
        catalog, name = run.catalog_of(run.entries()), base_name(given)
        if own := [entry for entry in catalog.on_line if entry.base_name == name]:
            return own[-1].name, False
        return given, any(entry.name == name for entry in catalog.strangers)

    def _is_on_the_mirror(self, name: str) -> bool:
        run = self._own_run
        found = candidates("load_state", run, self._cluster, is_resume=True) if run and run.uploads else []
        return any(base_name(candidate.name) == name for candidate in found)

    def _if_whole(self, best: Path) -> VerifiedCheckpoint | None:
        """None if it may hold no more than its weights, which are all that is needed."""
        if self._cluster.on_first("load_state", partial(_is_cut_down, best)):
            return None
        try:
            if (run := self._run_in(best.parent)) is self._own_run:
                return named_on_the_line(run, self._cluster, best.name, self._verify)
            return self._verify(best.absolute())
        except DamageError as error:
            if any(problem.kind is not Kind.MISSING for problem in error.problems):
                raise
            if self._cluster.rank == 0:
                logger.warning(f"Loading only the weights of {best}: {error.summary}.")
            return None

    def _run_in(self, folder: Address) -> Run:
        """A relative folder stays where it was at first, though the script may change its working directory."""
        if (given := local_path(folder)) not in self._runs:
            self._runs[given] = self._core.run_in(given.absolute())
        return self._runs[given]


def _is_cut_down(folder: Path) -> bool:
    return bool((entry := read_entry(LocalPath(folder))) and entry.is_weights_only)


def _all_but(name: str, _: Catalog, entries: list[Entry]) -> list[Entry]:
    """Nothing, unless that one is there and can be resumed."""
    others = [entry for entry in entries if entry.base_name != base_name(name) or entry.is_weights_only]
    return others if len(others) < len(entries) else []
