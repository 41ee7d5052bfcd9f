"""The steps of a load, for every frontend: find the checkpoint, verify it, plan, apply and prove."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from accel_ckpt.catalog.selector import may_select, selected
from accel_ckpt.checkpoint.finite import ADVICE
from accel_ckpt.cores import own_cores
from accel_ckpt.errors import UsageError, first_few
from accel_ckpt.hooks import collector
from accel_ckpt.store.remote import transfer
from accel_ckpt.store.remote.addresses import Address, is_url, locate
from accel_ckpt.training.autosave.autosaves import Autosaves
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.cluster.nodes import find_nodes
from accel_ckpt.training.config import Hyperparameters
from accel_ckpt.training.found.state import FoundState
from accel_ckpt.training.frontends.base import Frontend
from accel_ckpt.training.last_save import LastSave
from accel_ckpt.training.load import prove
from accel_ckpt.training.load.apply import load_rest, report_changes
from accel_ckpt.training.load.compare import plan_load
from accel_ckpt.training.load.health import weights_not_finite
from accel_ckpt.training.load.plan import LoadPlan
from accel_ckpt.training.load.repair import download
from accel_ckpt.training.load.verify import VerifiedCheckpoint, verify
from accel_ckpt.training.log import logger
from accel_ckpt.training.passes.tallies import Ledger
from accel_ckpt.training.resume import candidates, newest_intact
from accel_ckpt.training.run import Run
from accel_ckpt.training.save.pipeline import Saver, StoredState
from accel_ckpt.training.state.references import keeping_references

T = TypeVar("T")


class Restorer:
    """Carries out all of a job's loads, and tells the saver what its next save goes on from."""

    def __init__(
        self, frontend: Frontend, saver: Saver, found: FoundState, last_save: LastSave, autosaves: Autosaves | None
    ) -> None:
        self._frontend, self._cluster = frontend, frontend.cluster
        self._saver, self._found, self._last_save, self._autosaves = saver, found, last_save, autosaves

    def selected(self, address: Address) -> Address:
        """Rank 0 reads `RUN@best` and the like for all, since a score may arrive at any time."""
        return self._cluster.on_first("load_state", partial(selected, address)) if may_select(address) else address

    def fetch(self, address: Address) -> Path:
        """Where the checkpoint lies on this machine. One at a URL is downloaded."""
        folder = transfer.folder_for(address).absolute()
        if is_url(address):
            download(partial(locate, address), folder, find_nodes("load_state", folder, self._cluster))
        return folder

    def newest(self, run: Run) -> Path:
        """Of the run's current line, intact or not."""
        found = candidates("load_state", run, self._cluster)
        if not found:
            raise UsageError(f"{run.folder} holds no checkpoint. resume() allows a first run without one.")
        return run.folder / found[0].name

    def newest_intact(self, run: Run, check: Callable[[Path], T]) -> tuple[T | None, list[Path]]:
        """What a resume goes on from, which may be an autosave; and the damaged checkpoints that are newer."""
        if self._autosaves is None:
            return newest_intact(run, self._cluster, check)
        self._autosaves.look(run)
        return newest_intact(run, self._cluster, check, partial(self._autosaves.after, check=check))

    def is_autosave(self, folder: Path) -> bool:
        return bool(self._autosaves and self._autosaves.holds(folder))

    def note_untrained(self, models: list[LiveModel]) -> None:
        """What is not finite before the first step was built so, and does not make a checkpoint a diverged one."""
        if not any(model.has_optimizer and model.backend.optimizer_steps() for model in models):
            self._saver.never_finite = weights_not_finite(models)
        self._found.note_modules(models)

    def note_fresh_start(self) -> None:
        """After a load of weights alone."""
        self._saver.ancestry.note_fresh_start()
        self._saver.stored = None

    def verify(self, folder: Path) -> VerifiedCheckpoint:
        self._saver.wait_for_writing()
        return verify(folder, self._frontend.models(), self._cluster)

    @collector.paused()
    def plan(self, checkpoint: VerifiedCheckpoint, arguments: dict[str, Any]) -> LoadPlan:
        frontend = self._frontend
        with checkpoint.unchanged():
            options = frontend.load_options(checkpoint, arguments)
            plan = plan_load(checkpoint, frontend.models(), options, frontend.config)
            self._cluster.on_first("load_state", lambda: frontend.require_files(plan))
        return plan

    @collector.paused()
    def apply(
        self,
        plan: LoadPlan,
        read: Callable[[LoadPlan], None] | None = None,
        hyperparameters: Hyperparameters = "checkpoint",
    ) -> None:
        """Changes the live state, with the frontend's `read` or this one, and proves that it is the saved one."""
        frontend, batch = self._frontend, self._frontend.global_batch(plan.models)
        self._last_save.forget()
        self._last_save.release_models()
        settings, is_scripts = frontend.script_settings(plan.models), hyperparameters == "script"
        if is_scripts:
            plan = replace(plan, options=replace(plan.options, with_schedule=False))

        is_finite = bool(plan.checkpoint.manifest and plan.checkpoint.manifest.health == "finite")
        if not is_finite:
            self.note_untrained(plan.models)

        def measure() -> prove.Report:
            loaded = plan.with_models_afresh()
            load_rest(loaded, frontend.lone_parameters(loaded.models))
            ledger = Ledger(own_cores())
            found = weights_not_finite(loaded.models, ledger)
            self._saver.never_finite = found if is_finite else found & self._saver.never_finite
            if diverged := sorted(key.name for key in found - self._saver.never_finite):
                logger.warning(f"{plan.checkpoint.folder} holds NaN or Inf in {first_few(diverged)}.\n{ADVICE}")
            return prove.measure(loaded, frontend.take_stock(loaded.models, frontend.registered_states(), True), ledger)

        def load() -> None:
            lacks_optimizer = read is None and plan.lacks_an_optimizer
            if lacks_optimizer:
                settings.forget_optimizers()
            statefuls = [*settings.schedulers, *frontend.registered()]
            with keeping_references(statefuls, self._found.identities_of_saved(plan.models)):
                (read or frontend.read)(plan)
            if lacks_optimizer:
                settings.take_rates_from_schedules()

        unchanged = plan.checkpoint.unchanged
        with settings.loading_only_positions() if is_scripts else nullcontext():
            self._cluster.agree("load_state", unchanged()(load), lambda _: report_changes(plan, batch))
        prove.on_all_ranks(plan, unchanged()(measure))
        if is_scripts:
            self._cluster.agree("load_state", partial(settings.restore, self._cluster.world))
        elif self._cluster.rank == 0:
            settings.warn_if_overridden(plan.checkpoint.folder)
        if not self.is_autosave(plan.checkpoint.folder):
            self._saver.note_recent(plan.checkpoint.folder)
        if read is None:
            folder, manifest = plan.checkpoint.folder, plan.checkpoint.manifest
            self._saver.ancestry.note_load(folder, manifest)
            self._saver.stored = StoredState(folder, manifest.optimizer_steps, manifest.metrics) if manifest else None

    def finish_resume(self, plan: LoadPlan, step: int, run: Run, damaged: list[Path] | None) -> None:
        """Does what the last job had left undone. `damaged` is None if the user named the checkpoint."""
        if damaged is not None:
            run.quarantine(self._cluster, damaged)
        if self._autosaves and self.is_autosave(plan.checkpoint.folder):
            self._autosaves.note_resume(plan.checkpoint.folder)
        elif damaged is not None and plan.sources:
            is_named_alike = all(live == saved for live, saved in plan.names.items())  # A copy has its model's name.
            self._saver.finish_sidecars(
                plan.checkpoint, lambda: self._frontend.exports(plan.models) if is_named_alike else []
            )
        if plan.checkpoint.handle:
            plan.checkpoint.handle.release()
        if self._cluster.rank == 0:
            logger.info(f"Resumed at step {step} from {plan.checkpoint.folder}")
