"""The one core under the manager and the callback: it owns the parts, decides on saves, and ends the job."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from accel_ckpt import vitals
from accel_ckpt.errors import CheckpointError, UsageError
from accel_ckpt.export.hf.save_rules import has_adapters
from accel_ckpt.hooks import collector, signals
from accel_ckpt.hooks.lifetime import Hook
from accel_ckpt.store.remote.addresses import local_path
from accel_ckpt.training import loader_workers
from accel_ckpt.training.autosave.autosaves import Autosaves
from accel_ckpt.training.backends.base import innermost
from accel_ckpt.training.backends.live_model import LiveModel, index_on_all_ranks
from accel_ckpt.training.cluster.ranks import Question, nothing
from accel_ckpt.training.found.state import FoundState
from accel_ckpt.training.frontends.base import Frontend
from accel_ckpt.training.last_save import LastSave
from accel_ckpt.training.log import logger
from accel_ckpt.training.preemption import TERMINATED_STATUS, Preemption
from accel_ckpt.training.recorder import Recorder
from accel_ckpt.training.restorer import Restorer
from accel_ckpt.training.run import Run
from accel_ckpt.training.save import gate
from accel_ckpt.training.save.costs import Cost, Costs
from accel_ckpt.training.save.pipeline import Saver, StoredState
from accel_ckpt.training.save.request import SaveRequest
from accel_ckpt.training.state.data_position import DataTracker
from accel_ckpt.training.state.pickles import require_picklable
from accel_ckpt.training.triggers import Triggers
from accel_ckpt.usage import note_use


class Checkpointer:
    """Every rank must make the same calls."""

    def __init__(self, frontend: Frontend) -> None:
        self.frontend, self.config, self.cluster = frontend, frontend.config, frontend.cluster
        self.recorder = Recorder(self.cluster.rank, self.cluster.world)
        self._costs = Costs(frontend.track, self.recorder)
        self.saver = Saver(self.config, frontend.exporter, self.cluster, self._costs)
        self.preemption = Preemption(self.cluster.announce_termination, self.saver.pending.wait)
        self.autosaves: Autosaves | None = None
        if self.config.autosave is not None:
            fast = local_path(self.config.autosave).absolute()
            self.autosaves = Autosaves(fast, frontend, self.saver, self.recorder.note_autosave)
        wants_autosave = self.autosaves.is_due if self.autosaves else None
        self.triggers = Triggers(self.cluster, self.preemption, self.config, wants_autosave)
        self.found = FoundState(frontend)
        self.last_save = LastSave(self.cluster, frontend.models)
        self.restorer = Restorer(frontend, self.saver, self.found, self.last_save, self.autosaves)
        self._has_heard_of_ctrl_c = False
        self.runs: dict[Path, Run] = {}
        self._hooks: list[Hook] = []
        note_use()

    def run_in(self, folder: Path, bookkeeping: Path | None = None) -> Run:
        return self.runs.setdefault(folder, Run(folder, self.config.retention, self.saver.uploads, bookkeeping))

    def shield(self, *loaders: Any) -> None:
        """Until `close`, their workers outlive SIGTERM."""
        self._hooks += loader_workers.shield(*loaders)

    def follow(self, tracker: DataTracker) -> None:
        """Hears from the loop over the data when it goes on after a save."""
        tracker.on_draws, tracker.on_batch = self.saver.note_draws, gate.training_goes_on

    def is_due(self, steps: int, run: Run, is_wanted: bool = False) -> bool:
        """`is_wanted` says that this rank has a reason of its own."""
        gate.training_goes_on()
        vitals.tell(run=str(run.bookkeeping))
        self._costs.report()
        self.recorder.note_step(steps)
        is_wanted |= self.saver.pending.has_failed  # The next save raises that on all ranks.
        return self.triggers.is_due(steps, run.folder, is_wanted)

    def note_finished(self, steps: int) -> None:
        """Until training goes on, an exception may be answered with a save of this step."""
        stored = self.saver.stored
        if not (stored and stored.steps == steps):
            self.last_save.note_finished(steps)

    def require_savable(self) -> None:
        """What is wrong with the models, or with their library, must not wait for the first save."""
        for model in self.frontend.models():
            model.backend.require_savable()

    def require_picklable(self) -> None:
        """A scheduler that holds a lambda would fail the first save, which may be hours away."""
        for _, scheduler in self.frontend.schedulers(self.frontend.models()):
            inner = getattr(scheduler, "scheduler", scheduler)
            if hasattr(inner, "state_dict"):
                require_picklable(inner, inner.state_dict())
        for optimizer in map(innermost, self.frontend.optimizers()):
            require_picklable(optimizer, [group | {"params": []} for group in optimizer.param_groups])

    def warm(self) -> None:
        """Tries the first save's side files, and readies its buffers if it will be in the background."""
        with suppress(UsageError):  # The models may not all be prepared yet.
            if not self.frontend.exporter.has_tried_side_files:
                self.frontend.try_side_files()
            if self.saver.is_cold:
                self.saver.warm(self.frontend.models())

    def begin_save(self) -> Cost:
        """Waits for the last save, which counts as a stall of the new one."""
        cost = Cost(on_stall=self.recorder.note_work)
        self.saver.wait_for_writing()
        return cost

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Around `save`, up to where the script goes on. No signal's handler runs inside it."""
        with signals.held(), self.preemption.saving(), collector.paused():
            yield
            self.saver.pending.shut_the_gate()

    def metrics_of(self, folder: Path, steps: int) -> dict[str, float]:
        """The same state, saved again without metrics, must not lose its claim to be the best."""
        stored = self.saver.stored
        if stored and (stored.folder, stored.steps) == (folder, steps):
            return stored.metrics
        return {}

    def save(self, request: SaveRequest, cost: Cost, alone: bool = False) -> None:
        """With `alone`, this rank saves as if it were the only one."""
        cluster = self.cluster.alone() if alone else self.cluster
        for model in () if request.weights_only else request.models:
            model.backend.require_savable()
        adapted = [model for model in request.models if has_adapters(model.bare) and model.trained]
        if any(model.backend.is_split for model in adapted):
            cluster.agree("save_state")  # A rank that is alone must wait here, where it is told so.
            index_on_all_ranks(*adapted)
        request = replace(request, questions=[*request.questions, *map(self._keeping_what_adapter_needs, adapted)])
        if not (alone or request.autosave):
            ctrl_c = Question(lambda: self.preemption.is_interrupted, any, self._hear_of_ctrl_c)
            request = replace(request, questions=[*request.questions, ctrl_c])
        if self.frontend.saves_on_each_node() and not any(m.backend.needs_all_ranks for m in request.models):
            request = replace(request, on_each_node=True)  # Stock gives no node another's shards either.
        if self.frontend.saves_found_state and not request.weights_only:
            request = replace(request, found=partial(self.found.entries, request.models))
        request = replace(request, follows_error=self.last_save.is_under_way)
        self.saver.save(request, cluster, self.frontend.stock_limit(), cost)
        if request.run:
            self.saver.stored = StoredState(request.folder, request.info["optimizer_steps"], request.info["metrics"])
        if request.run and not alone:  # All ranks must go on asking the triggers at the same steps.
            self.triggers.restart(request.info["optimizer_steps"])
            self.last_save.forget()

    def _hear_of_ctrl_c(self, has_any_rank: bool) -> None:
        self._has_heard_of_ctrl_c = has_any_rank

    def autosave(self, request: SaveRequest, cost: Cost) -> None:
        """In place of `save`, with the same request."""
        assert self.autosaves
        self.triggers.is_autosave_due = False
        self.autosaves.save(request, cost, self.save)

    def _keeping_what_adapter_needs(self, model: LiveModel) -> Question:
        def needed(_: object) -> set[str]:
            plan = self.frontend.exporter.plan(model)
            return {name for source in plan.sources for name in model.names_of(source)} if plan else set()

        return Question(nothing, needed, model.kept.update)

    def is_terminated(self) -> bool:
        """A collective. Whether any rank has had SIGTERM."""
        return self.preemption.watching and self.cluster.any("save_if_due", self.preemption.terminated)

    def exit_if_terminated(self, last_words: Callable[[], object] = nothing) -> None:
        """After a save, or another meeting: ends the job if any rank had had SIGTERM or Ctrl-C by then."""
        is_terminated = self.preemption.watching and self.cluster.has_heard_of_termination
        if (is_terminated or self._has_heard_of_ctrl_c) and not self.last_save.is_under_way:
            self.wait_for_all()
            vitals.tell(stopped=time.time())
            last_words()
            end = SystemExit(TERMINATED_STATUS) if is_terminated else KeyboardInterrupt()
            self.close(is_failing=True, error=end)
            raise end

    def wait_for_all(self) -> None:
        """After the job's last save. Once one rank has left, the launcher kills the others."""
        self.saver.wait()
        self.cluster.agree("waiting for the mirror")

    def remove_autosaves(self) -> None:
        """At a clean end. After SIGTERM or Ctrl-C the run is to go on."""
        if self.autosaves and not (self.preemption.has_had_sigterm or self.preemption.is_interrupted):
            self.saver.wait_for_writing()
            self.autosaves.remove()

    def close(self, is_failing: bool = False, error: BaseException | None = None) -> None:
        """If the job `is_failing` already, a checkpoint that has not reached the mirror is only logged.

        `error` is what ends it, for the journal.
        """
        owes_ctrl_c = error is None and (self.preemption.is_interrupted or self._has_heard_of_ctrl_c)
        self.preemption.stop_taking_ctrl_c()
        if owes_ctrl_c:
            error = KeyboardInterrupt()
        elif error is None and self.preemption.has_had_sigterm:
            error = SystemExit(TERMINATED_STATUS)
        try:
            with nullcontext() if error is None else self.cluster.handling_a_failure():
                self.saver.wait_for_writing()  # Its failure is raised in any case.
            try:
                self.saver.finish()
            except CheckpointError as failure:
                if not is_failing:
                    raise
                logger.error(str(failure))
        except BaseException as failure:
            error = failure
            raise
        finally:
            vitals.tell(is_watched=False)
            self.preemption.stop()
            self.saver.pending.hooks.clear()
            self._hooks = []
            if self.autosaves and self.saver.pending.is_idle:
                self.autosaves.release()
            self._has_heard_of_ctrl_c = False
            self.last_save.forget()
            self.last_save.release_models()
            self.recorder.end(error)
            for run in self.runs.values():
                run.release()
        if owes_ctrl_c:  # It came too late for a step.
            raise KeyboardInterrupt
