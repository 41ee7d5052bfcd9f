"""CheckpointCallback: the manager's guarantees for Hugging Face Trainer, through the same save and the same checks."""

import signal
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial, wraps
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from accel_ckpt.errors import UsageError
from accel_ckpt.formats.text import read_json
from accel_ckpt.location import LocalPath, Location
from accel_ckpt.store.folder import State
from accel_ckpt.store.remote.addresses import Address, local_path
from accel_ckpt.store.retention import Best, Retention
from accel_ckpt.store.run_folder import RunEntry
from accel_ckpt.training.backends.models import LiveModel, find_models, unwrap
from accel_ckpt.training.cluster.ranks import Cluster
from accel_ckpt.training.config import Frozen, Options, Unsharded
from accel_ckpt.training.frontends.accelerate.internals import prepared_by
from accel_ckpt.training.frontends.trainer import position as trainer_position
from accel_ckpt.training.frontends.trainer.internals import (
    deferring_sigterm_save,
    patched,
    require_hooks,
    trainer_on_the_stack,
    without_closing_deletion,
    without_loading_models,
)
from accel_ckpt.training.frontends.trainer.loading import (
    TrainerReading,
    global_batch,
    load_random_states,
    require_trainer_files,
    saved_step,
)
from accel_ckpt.training.frontends.trainer.position import Place, TrainerPosition
from accel_ckpt.training.frontends.trainer.saving import TrainerWriting
from accel_ckpt.training.load.verify import VerifiedCheckpoint, check_files
from accel_ckpt.training.log import logger
from accel_ckpt.training.preemption import TERMINATED_STATUS
from accel_ckpt.training.run import Run
from accel_ckpt.training.save.pipeline import Saver, SaveRequest
from accel_ckpt.training.state.data_position import from_saved
from accel_ckpt.training.triggers import Triggers


class CheckpointCallback(TrainerCallback):  # type: ignore[misc]
    """Give it to `Trainer(callbacks=...)`, or with the trainer to `add_callback`. See docs/trainer.md."""

    def __init__(
        self,
        trainer: Any = None,
        *,
        models: Mapping[str, Any] | None = None,
        frozen: Frozen = "save",
        unsharded: Unsharded = True,
        keep_every: int | None = None,
        keep_best: Best | None = None,
        every_minutes: float | None = None,
        background: bool = False,
        mirror: Address | None = None,
        timeout: float = 1800,
    ) -> None:
        require_hooks()
        self._options = Options({} if models is None else models, frozen, unsharded, None, timeout, background, mirror)
        self._retention, self._every_minutes = Retention(None, keep_every, keep_best), every_minutes
        self._triggers = Triggers(Cluster(timeout, alone=True), None, every_minutes)
        self._saver = Saver(self._options)
        self._trainer: Any = None
        self._runs: dict[Path, Run] = {}
        self._position: TrainerPosition | None = None
        self._is_own_sigterm_due: Callable[[], bool] | None = None
        self._is_preempted = False
        self._evaluation: tuple[int, dict[str, float]] = (-1, {})
        if trainer is not None:
            self._attach(trainer)

    def wait(self) -> None:
        """Returns when a background save has ended, and raises its failure. Call it before reading the folder."""
        self._saver.wait()

    def _attach(self, trainer: Any) -> None:
        if self._trainer is not None or "_save_checkpoint" in vars(trainer):
            raise UsageError("A Trainer takes one CheckpointCallback, and a CheckpointCallback serves one Trainer.")
        if self._options.background and trainer.args.push_to_hub:
            raise UsageError(
                "`background` cannot go with `push_to_hub`, which reads the folder as soon as a save returns."
            )
        self._trainer, self._ranks = trainer, Cluster(self._options.timeout)
        self._triggers = Triggers(self._ranks, None, self._every_minutes)
        self._stock_save_model = trainer.save_model
        hooks: dict[str, Callable[..., Any]] = {
            "train": self._train,
            "_save_checkpoint": self._save_checkpoint,
            "save_model": self._save_model,
            "_load_best_model": self._load_best_model,
        }
        for name, hook in hooks.items():
            stock = getattr(trainer, name)
            setattr(trainer, name, wraps(stock)(partial(hook, stock)))

    # Trainer's events.

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._trainer is None or self._trainer.args is not args:
            self._attach(trainer_on_the_stack(args))

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._trainer is None:
            raise UsageError("With add_callback, pass the trainer: trainer.add_callback(CheckpointCallback(trainer)).")
        self._is_preempted = False
        self._triggers.restart(state.global_step)
        self._triggers.preemption.shield(given.get("train_dataloader"))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        has_failed = self._saver.pending.has_failed if self._options.background else None
        control.should_save |= self._triggers.is_due(state.global_step, local_path(args.output_dir), has_failed)
        if self._is_own_sigterm_due and self._ranks.any(self._is_own_sigterm_due()):
            self._is_preempted = control.should_save = control.should_training_stop = True

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any = None, **_: Any) -> None:
        numbers = {name: value for name, value in (metrics or {}).items() if isinstance(value, int | float)}
        step, of_other_sets = self._evaluation
        self._evaluation = state.global_step, (of_other_sets if step == state.global_step else {}) | numbers

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """With a limit of one, Trainer ends by deleting all but the best. A preempted run still needs its newest."""
        self._saver.wait_together(self._ranks)
        if args.save_total_limit == 1 and state.best_model_checkpoint and not self._is_preempted:
            best = local_path(state.best_model_checkpoint)
            if run := self._runs.get(best.parent):
                run.prune(run.nodes("train", self._ranks), partial(_all_but, best.name))

    # Trainer's methods, each given the one that it stands in for.

    def _train(
        self, stock: Callable[..., Any], resume_from_checkpoint: Any = None, *arguments: Any, **options: Any
    ) -> Any:
        trainer, ranks, preemption = self._trainer, self._ranks, self._triggers.preemption
        run = self._run_in(local_path(trainer.args.output_dir))
        with ExitStack() as stack:
            stack.callback(self._close)
            if resume_from_checkpoint is True:
                verified, damaged = run.newest_intact(ranks, self._check)
                if verified and self._saver.uploads and (best := _best_in(LocalPath(verified.folder))):
                    run.fetch_from_mirror(ranks, best)
            else:
                verified, damaged = (
                    self._check(local_path(resume_from_checkpoint)) if resume_from_checkpoint else None,
                    [],
                )
            self._position = TrainerPosition(trainer, *_place_in(verified), stack)
            if verified:
                self._resume_from(
                    verified, partial(run.quarantine, ranks, damaged) if resume_from_checkpoint is True else None, stack
                )
            self._is_own_sigterm_due = stack.enter_context(deferring_sigterm_save(trainer))
            preemption.watch([signal.SIGUSR1] if self._is_own_sigterm_due else [signal.SIGUSR1, signal.SIGTERM])
            stack.enter_context(without_closing_deletion(trainer))
            return stock(str(verified.folder) if verified else None, *arguments, **options)

    def _check(self, folder: Path) -> VerifiedCheckpoint:
        verified = check_files(folder, self._models()[1:], self._ranks)
        require_trainer_files(verified, self._trainer.args)
        return verified

    def _resume_from(self, verified: VerifiedCheckpoint, settle: Callable[[], None] | None, stack: ExitStack) -> None:
        trainer, ranks = self._trainer, self._ranks
        stock_load, stock_random = trainer._load_optimizer_and_scheduler, trainer._load_rng_state

        def load(_: str) -> None:
            models = self._models()
            TrainerReading(trainer, models, self._options, ranks).resume(verified, stock_load)
            self._saver.previous = verified.folder
            if settle:
                settle()
                writing, exporter = self._writing(models), self._saver.exporter
                self._saver.finish_sidecars(
                    verified, lambda: writing.copies(exporter, writing.top_level_plan(exporter))
                )
            if verified.lease:
                verified.lease.release()
            if ranks.rank == 0:
                logger.info(f"Resumed at step {saved_step(verified)} from {verified.folder}")

        hooks = {"_load_rng_state": lambda _: load_random_states(trainer, verified, stock_random)}
        stack.enter_context(without_loading_models(trainer))
        stack.enter_context(patched(trainer, _load_optimizer_and_scheduler=load, **hooks))

    def _save_checkpoint(self, stock: Callable[..., None], model: Any, trial: Any = None, **options: Any) -> None:
        trainer, ranks, step = self._trainer, self._ranks, self._trainer.state.global_step
        run = self._run_in(local_path(trainer._get_output_dir(trial=trial)))
        models, folder = self._models(), run.folder / f"checkpoint-{step}"
        place = self._position.place() if self._position else None
        extra = {trainer_position.FILE: asdict(place)} if place else {}
        request = SaveRequest(
            folder=folder,
            models=models,
            write=partial(self._writing(models).write, lambda: stock(model, trial, **options), extra),
            facts={
                "layout": "trainer",
                "step": step,
                "optimizer_steps": step,
                "world_size": ranks.world,
                "global_batch": global_batch(trainer),
                "metrics": self._evaluation[1] if self._evaluation[0] == step else {},
            },
            run=run,
            stock_limit=self._beyond_total_limit if trainer.args.save_total_limit or self._retention.is_set else None,
            weights_only=trainer.args.save_only_model,
        )
        self._saver.save(request, ranks)
        self._triggers.restart(step)
        preemption = self._triggers.preemption
        is_terminated = preemption.watching and ranks.any(preemption.terminated)
        if trainer.args.push_to_hub:
            trainer._push_from_checkpoint(str(folder))
        if is_terminated:
            self._saver.wait_together(ranks)
            trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)
            raise SystemExit(TERMINATED_STATUS)

    def _beyond_total_limit(self, entries: list[RunEntry]) -> list[RunEntry]:
        """As Trainer counts: the best and the newest are kept, within the limit if it allows."""
        if (self._trainer.args.save_total_limit or 0) <= 0:
            return []
        entries = [entry for entry in entries if entry.state is not State.INCOMPLETE]
        best = _best_in(entries[-1].folder)
        older = [entry for entry in entries[:-1] if entry.folder.name != best]
        return older[: max(len(entries) - self._trainer.args.save_total_limit, 0)]

    def _save_model(self, stock: Callable[..., None], output_dir: Any = None, _internal_call: bool = False) -> None:
        trainer = self._trainer
        self._saver.pending.wait()
        writing = self._writing(self._models())
        engine = writing.models[0].engine
        gathers = engine and (engine.zero_optimization_stage() < 3 or engine.zero_gather_16bit_weights_on_model_save())
        if gathers or not writing.is_sharded:
            stock(output_dir, _internal_call=_internal_call)
            return
        writing.export(local_path(trainer.args.output_dir if output_dir is None else output_dir), self._saver.exporter)
        if trainer.args.push_to_hub and not _internal_call:
            trainer.push_to_hub(commit_message="Model save", revision=trainer.args.hub_revision)

    def _load_best_model(self, _: Callable[[], None]) -> None:
        self._saver.pending.wait()
        verified = self._check(local_path(self._trainer.state.best_model_checkpoint))
        TrainerReading(self._trainer, self._models(), self._options, self._ranks).load_best(verified)

    def _close(self) -> None:
        try:
            self.wait()
        finally:
            self._triggers.preemption.stop()
            self._position = None
            for run in self._runs.values():
                run.release()

    def _run_in(self, folder: Path) -> Run:
        return self._runs.setdefault(folder, Run(folder, self._retention, self._saver.uploads))

    def _writing(self, models: list[LiveModel]) -> TrainerWriting:
        return TrainerWriting(self._trainer, models, self._options, self._ranks, self._stock_save_model)

    def _models(self) -> list[LiveModel]:
        """The one being trained, then those in `models=`. Trainer's Accelerator forgets its models at each `train`."""
        trainer = self._trainer
        prepared = prepared_by(trainer.accelerator)
        held = (
            trainer.model_wrapped if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled else unwrap(trainer.model)
        )
        optimizers = [trainer.optimizer] if trainer.optimizer and not prepared.uses_deepspeed else []
        models = find_models(replace(prepared, models=[held], optimizers=optimizers), self._options.models)
        self._options.check_names(models)
        return models


def _place_in(verified: VerifiedCheckpoint | None) -> tuple[Place | None, int]:
    if verified is None or verified.manifest is None or not (file := verified.folder / trainer_position.FILE).is_file():
        return None, 0
    return from_saved(Place, torch.load(file, weights_only=False)), verified.manifest.step


def _all_but(name: str, entries: list[RunEntry]) -> list[RunEntry]:
    others = [entry for entry in entries if entry.folder.name != name]
    return others if len(others) < len(entries) else []


def _best_in(folder: Location) -> str:
    """As the newest checkpoint records it: the live Trainer may have moved on, if this runs in the background."""
    return Path(read_json(folder / "trainer_state.json").get("best_model_checkpoint") or "").name
