"""One Trainer's checkpoints: its events, and what stands in for its methods, on the same core as the manager's."""

import os
import signal
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from accel_ckpt.formats.names import TRAINER_STATE
from accel_ckpt.hooks import signals
from accel_ckpt.hooks.attributes import patched
from accel_ckpt.store.remote.addresses import Address, local_path
from accel_ckpt.store.run_folder import DAMAGED, SAVE_FILE
from accel_ckpt.training.autosave.origin import TOKEN
from accel_ckpt.training.checkpointer import Checkpointer
from accel_ckpt.training.config import Config
from accel_ckpt.training.frontends.trainer import best, internals
from accel_ckpt.training.frontends.trainer.frontend import TrainerFrontend
from accel_ckpt.training.frontends.trainer.position import TrainerPosition
from accel_ckpt.training.frontends.trainer.reading import saved_step
from accel_ckpt.training.frontends.trainer.runs import TrainerRuns
from accel_ckpt.training.frontends.trainer.writing import CheckpointWriting, SavedElsewhere
from accel_ckpt.training.load.plan import LoadPlan
from accel_ckpt.training.load.verify import VerifiedCheckpoint
from accel_ckpt.training.log import WarnOnce
from accel_ckpt.training.preemption import TERMINATED_STATUS
from accel_ckpt.training.run import Run
from accel_ckpt.training.save import gate
from accel_ckpt.training.save.parts import SaveInfo
from accel_ckpt.training.save.request import SaveRequest
from accel_ckpt.training.state import steps

_NOT_FOR_THE_HUB = ["*.accel_ckpt*", f"{TOKEN}*", f"{DAMAGED}/*", SAVE_FILE]
_OF_SAVE_MODEL = ("output_dir", "_internal_call")
_RESUME = "resume_from_checkpoint"


class _Choice(NamedTuple):
    found: VerifiedCheckpoint | None
    damaged: list[Path] | None
    """The newer ones that were passed over. None if the user has named the checkpoint."""

    @property
    def path(self) -> str | None:
        return str(self.found.folder) if self.found else None


class TrainerCheckpoints:
    _yields_sigterm = False
    """Whether a script that handles SIGTERM also decides when to stop."""

    def __init__(self, trainer: Any, config: Config) -> None:
        self.trainer, self.config = trainer, config
        self.inside: set[str] = set()
        """Our stand-ins that are running. A further call of the same Trainer's method is passed on."""
        self._frontend = TrainerFrontend(config, trainer)
        self._core, self._cluster = Checkpointer(self._frontend), self._frontend.cluster
        self._position: TrainerPosition | None = None
        self._is_own_sigterm_due: Callable[[], bool] | None = None
        self._chosen: _Choice | None = None
        self._resumed: LoadPlan | None = None
        self._is_preempted, self._warn_once = False, WarnOnce()
        self._runs = TrainerRuns(self._core)
        self._is_save_due = self._is_last_step = False
        self._is_autosaving = False
        self._evaluation: tuple[int, dict[str, float]] = (-1, {})

    def wait(self) -> None:
        self._core.saver.wait()

    # Trainer's events.

    def on_train_begin(self, args: Any, state: Any, loader: Any) -> None:
        if args.save_only_model:
            self._frontend.models()  # What is wrong with them must not wait for the first save.
        else:
            self._core.require_savable()
            if args.save_strategy != "no":
                self._core.require_picklable()
        self._core.saver.bases.note_start(self._frontend.models())
        if not state.global_step:
            self._core.restorer.note_untrained(self._frontend.models())
        self._is_preempted = self._is_save_due = self._is_last_step = False
        best.follow_a_move(args, state)
        self._core.warm()
        self._core.triggers.restart(state.global_step)
        self._core.shield(loader)
        self._core.recorder.note_ready(state.global_step, state.max_steps)

    def _after_train_begin(self) -> None:
        """Callbacks make their state there, from the loaded weights, so that comes back only now."""
        plan, self._resumed = self._resumed, None
        self._core.found.note_start()
        if plan:
            best.restore_patience(self.trainer)
            self._core.found.restore(plan, self.config.hyperparameters)

    def on_step_end(self, args: Any, state: Any, control: Any) -> None:
        self._is_last_step = state.global_step >= state.max_steps
        has_own_sigterm = bool(self._is_own_sigterm_due and self._is_own_sigterm_due())
        self._is_save_due = self._core.is_due(state.global_step, self._run_in(args.output_dir), has_own_sigterm)
        if self._is_last_step:
            self._is_save_due |= self._core.triggers.take_vote()
        is_last_chance = self._is_save_due or self._is_last_step
        if self._is_own_sigterm_due and is_last_chance and self._cluster.any("save_if_due", has_own_sigterm):
            self._is_preempted = self._is_save_due = control.should_training_stop = True
        control.should_save |= self._is_save_due

    def on_log(self, state: Any, logs: Any) -> None:
        self._core.recorder.note_loss(state.global_step, (logs or {}).get("loss"))

    def on_prediction_step(self) -> None:
        self._core.recorder.note_work()

    def on_evaluate(self, state: Any, metrics: Any) -> None:
        numbers = {name: value for name, value in (metrics or {}).items() if isinstance(value, int | float)}
        step, of_other_sets = self._evaluation
        self._evaluation = state.global_step, (of_other_sets if step == state.global_step else {}) | numbers

    def on_train_end(self, args: Any, state: Any) -> None:
        """With a limit of one, Trainer ends by deleting all but the best. A preempted run still needs its newest."""
        self._core.saver.wait()
        if args.save_total_limit != 1 or not state.best_model_checkpoint or self.config.retention.keep_last:
            return
        if not (self._is_preempted or self._cluster.any("train", self._core.preemption.has_had_sigterm)):
            best.delete_the_others(self._runs, self._cluster, local_path(state.best_model_checkpoint))

    # Trainer's methods, each given the one that it stands in for.

    def train_of_a_subclass(self, stock: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
        """One that goes on to `super().train`. It is given the folder to resume from, and may choose another."""
        asked = given[0] if given else named.get(_RESUME)
        if not (asked or self.config.resume):
            return stock(*given, **named)
        with ExitStack() as stack:
            stack.push(self._close)
            stack.callback(setattr, self, "_chosen", None)
            self._chosen = self._choose(asked, is_trial=any(given[1:2]) or named.get("trial") is not None)
            if given:
                return stock(self._chosen.path, *given[1:], **named)
            return stock(**named | {_RESUME: self._chosen.path})

    def _close(self, _: object, error: BaseException | None, __: object) -> None:
        is_failing = error is not None
        if self._is_preempted and not is_failing:  # By Trainer's own handler of SIGTERM.
            error = SystemExit(TERMINATED_STATUS)
        self._core.close(is_failing, error)

    def _choose(self, asked: Any, is_trial: bool) -> _Choice:
        run = self._run_in(self.trainer.args.output_dir)
        self._core.recorder.begin(run)
        if asked is True:
            found, damaged = self._core.restorer.newest_intact(run, self._runs.verify)
            if found and self.config.mirror:
                best.fetch_from_mirror(run, self._cluster, found)
            return _Choice(found, damaged)
        if not asked:
            return _Choice(None, None)
        return _Choice(self._runs.verify(local_path(self._core.restorer.selected(asked)).absolute()), None)

    def train(self, stock: Callable[..., Any], resume_from_checkpoint: Any = None, *rest: Any, **options: Any) -> Any:
        is_trial = any(rest[:1]) or options.get("trial") is not None
        with ExitStack() as stack:
            stack.push(self._close)
            for name in ("_position", "_counting", "_resumed"):
                stack.callback(setattr, self, name, None)
            self._counting = steps.counting()
            self._core.found.note_as_built()
            choice, self._chosen = self._chosen, None
            if choice is None or choice.path != resume_from_checkpoint:
                choice = self._choose(resume_from_checkpoint, is_trial)
            self._hook_the_start(stack, choice)
            self._watch_signals(stack)
            self._hook_the_loop(stack, is_trial)
            output = stock(choice.path, *rest, **options)
            if self._core.is_terminated():
                self._core.exit_if_terminated()
            self._core.saver.finish(self._cluster)
            self._core.remove_autosaves()
            return output

    def _hook_the_start(self, stack: ExitStack, choice: _Choice) -> None:
        trainer, (found, damaged) = self.trainer, choice
        self._runs.own = run = self._run_in(trainer.args.output_dir)
        self._position = TrainerPosition(trainer, self._frontend.runtime.topology, stack, found)
        self._core.follow(self._position.tracker)
        if found is None:
            return
        if not self._core.restorer.is_autosave(found.folder):
            self._position.look_for_an_end_in_on_save(self._cluster)
        plan_weights = partial(self._core.restorer.plan, found, {"weights": True})
        stack.enter_context(self._frontend.reading.resuming(plan_weights, partial(self._resume, found, run, damaged)))
        if found.has_lost(TRAINER_STATE):
            stack.enter_context(internals.completing_state(trainer))

    def _watch_signals(self, stack: ExitStack) -> None:
        self._is_own_sigterm_due = stack.enter_context(internals.deferring_sigterm_save(self.trainer))
        numbers = [signal.SIGUSR1]
        if self._is_own_sigterm_due is None:
            numbers.append(signal.SIGTERM)
        script_stops_itself = self._yields_sigterm and callable(signals.of_script(signal.SIGTERM))
        self._core.preemption.watch(numbers, ends_job=not script_stops_itself)

    def _hook_the_loop(self, stack: ExitStack, is_trial: bool) -> None:
        trainer = self.trainer
        stack.enter_context(internals.after(trainer.callback_handler, "on_train_begin", self._after_train_begin))
        stack.enter_context(internals.without_closing_deletion(trainer))
        stack.enter_context(internals.saving_also_if(trainer, lambda: self._is_save_due))
        stack.enter_context(internals.with_each_loader(trainer, self._core.shield))
        stack.enter_context(internals.after(trainer, "_save_checkpoint", self._exit_if_terminated))
        stack.enter_context(internals.after(trainer.callback_handler, "on_save", gate.training_goes_on))
        if self._core.autosaves and not is_trial:
            stack.enter_context(internals.after(trainer, "_maybe_log_save_evaluate", self._autosave_if_due))
        stack.enter_context(internals.around_evaluations(trainer, self._before_evaluation, self._save_after_error))

    def _autosave_if_due(self) -> None:
        """Where Trainer's own save would be: after the step's log and evaluation."""
        trainer = self.trainer
        if not self._core.triggers.is_autosave_due or trainer.control.should_training_stop:
            return
        if internals.keeps_own_files(trainer):
            if self._cluster.rank == 0:
                self._warn_once(f"{type(trainer).__name__} saves and loads files of its own, so it gets no autosaves.")
            return
        with patched(self, _is_autosaving=True):
            internals.save_unnoticed(trainer)
        if self._position:
            self._position.tracker.note_draws()

    def _before_evaluation(self) -> None:
        self._core.note_finished(self.trainer.state.global_step)
        self._core.last_save.release_models()

    def _save_after_error(self, error: BaseException, trial: Any) -> None:
        """A search prunes a trial by an exception. After the last step, a resumed run would skip the evaluation."""
        trainer, last_save = self.trainer, self._core.last_save

        def save() -> None:
            trainer._save_checkpoint(trainer.model_wrapped, None)
            self._core.wait_for_all()
            self._call_on_save()

        if trial is None and not self._is_last_step and last_save.step == trainer.state.global_step:
            last_save.after(error, save)

    def _call_on_save(self) -> None:
        trainer = self.trainer
        trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)

    def _exit_if_terminated(self) -> None:
        if not self._is_last_step:  # A resumed run would take no step, and so miss the closing evaluation.
            self._core.exit_if_terminated(self._call_on_save)

    def upload(self, stock: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
        self._core.saver.wait_for_writing()
        with internals.uploading_without(_NOT_FOR_THE_HUB):
            return stock(*given, **named)

    def _resume(self, checkpoint: VerifiedCheckpoint, run: Run, damaged: list[Path] | None) -> None:
        if self._frontend.reading.needs_weights_by_name(checkpoint):
            plan = self._frontend.reading.read_weights_by_name(checkpoint)
            self._core.saver.ancestry.note_load(checkpoint.folder, checkpoint.manifest)
        else:
            plan = self._core.restorer.plan(checkpoint, {})
            self._core.restorer.apply(plan, hyperparameters=self.config.hyperparameters)
        self._core.restorer.finish_resume(plan, saved_step(checkpoint), run, damaged)
        self._core.recorder.note_ready(saved_step(checkpoint), loaded=checkpoint.folder)
        self._resumed = plan

    def save_checkpoint(
        self, stock: Callable[..., None], model: Any, trial: Any = None, *rest: Any, **named: Any
    ) -> None:
        trainer, frontend, step = self.trainer, self._frontend, self.trainer.state.global_step
        cost = self._core.begin_save()
        run, models = self._run_in(trainer._get_output_dir(trial=trial)), frontend.models()
        weights = frontend.weights(models[0])
        weights.is_wanted &= not self._is_autosaving
        questions = [weights.asking_for_the_plan()]
        if not trainer.args.save_only_model:
            questions.append(self._core.found.adding_changed(models))
        self._runs.own, self._is_save_due = run, False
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
        writing = CheckpointWriting(frontend, models, weights, folder)
        write = partial(writing.run, lambda: stock(model, trial, *rest, **named), extra)
        may_hide = not internals.writes_checkpoints_itself(trainer)
        request = SaveRequest(
            folder,
            models,
            write,
            info,
            run,
            weights_only=trainer.args.save_only_model,
            may_hide=may_hide,
            questions=questions,
        )
        if self._is_autosaving:
            with self._core.saving():
                self._core.autosave(request, cost)
            return
        if trainer.state.best_global_step == step:  # Trainer looks for the folder, which has no name yet.
            trainer.state.best_model_checkpoint = os.path.join(trainer._get_output_dir(trial=trial), folder.name)
        with self._core.saving():
            try:
                self._core.save(request, cost)
            except SavedElsewhere as notice:
                if self._cluster.rank == 0:
                    self._warn_once(str(notice))
                return
            if trainer.control.should_training_stop:  # The trackers are closed before our `on_train_end`.
                self._core.saver.wait_for_writing()
        if trainer.args.push_to_hub:
            trainer._push_from_checkpoint(str(folder))

    def save_model(self, stock: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
        self._core.saver.wait_for_writing()
        call = dict(zip(_OF_SAVE_MODEL, given, strict=False)) | named
        if len(given) > len(_OF_SAVE_MODEL) or call.keys() - _OF_SAVE_MODEL:  # Only the subclass knows what they mean.
            return stock(*given, **named)
        trainer, weights = self.trainer, self._frontend.weights(self._frontend.models()[0])
        folder = trainer.args.output_dir if call.get("output_dir") is None else call["output_dir"]
        if weights.is_left_to_trainer():
            result = stock(*given, **named)
            weights.add_what_trains_beside_adapter(Path(folder))
            return result
        weights.export(local_path(folder))
        if trainer.args.push_to_hub and not call.get("_internal_call"):
            trainer.push_to_hub(commit_message="Model save", revision=trainer.args.hub_revision)
        return None

    def load_best_model(self, _: Callable[[], None]) -> None:
        best.load(self.trainer, self._core, self._runs, self._frontend.reading)

    def _run_in(self, folder: Address) -> Run:
        return self._runs.in_folder(folder)
