"""CheckpointManager: `save_state` and `load_state` that lose nothing, and a run that looks after itself."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

from accel_ckpt.errors import UsageError, require_positive
from accel_ckpt.location import LocalPath
from accel_ckpt.store.folder import State, state_of
from accel_ckpt.store.remote import transfer
from accel_ckpt.store.remote.addresses import Address, is_url, local_path, locate
from accel_ckpt.store.retention import Best, Retention
from accel_ckpt.store.run_folder import RunEntry, number_in
from accel_ckpt.training.backends.models import LiveModel, find_models
from accel_ckpt.training.cluster.nodes import find_nodes
from accel_ckpt.training.cluster.ranks import Cluster
from accel_ckpt.training.config import Frozen, Options, Unsharded, as_metrics
from accel_ckpt.training.frontends.accelerate.files import AccelerateLayout
from accel_ckpt.training.frontends.accelerate.internals import prepared_by
from accel_ckpt.training.load.apply import report_changes, warn_of_divergence
from accel_ckpt.training.load.download import download
from accel_ckpt.training.load.plan import ModelLoadPlan, match
from accel_ckpt.training.load.verify import VerifiedCheckpoint, check_files
from accel_ckpt.training.log import logger
from accel_ckpt.training.preemption import TERMINATED_STATUS
from accel_ckpt.training.run import Run
from accel_ckpt.training.save.pipeline import Saver, SaveRequest
from accel_ckpt.training.state.data_position import DataPosition
from accel_ckpt.training.state.loaders import Loader, global_batch
from accel_ckpt.training.state.steps import StepCounter
from accel_ckpt.training.triggers import Triggers


@dataclass(frozen=True)
class Progress:
    """Where a resumed run stands. `epoch` and `samples` are None if the checkpoint has no data position."""

    path: Path
    step: int
    epoch: int | None
    samples: int | None
    metrics: Mapping[str, float]


class CheckpointManager:
    """Saves and loads everything that an Accelerator has prepared. Every rank must make the same calls.

    docs/reference.md describes the options.
    """

    def __init__(
        self,
        accelerator: Any,
        root: Address | None = None,
        *,
        models: Mapping[str, Any] | None = None,
        frozen: Frozen = "save",
        unsharded: Unsharded = True,
        tokenizer: Any = None,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: Best | None = None,
        every_steps: int | None = None,
        every_minutes: float | None = None,
        background: bool = False,
        mirror: Address | None = None,
        timeout: float = 1800,
    ) -> None:
        if accelerator.distributed_type in ("MEGATRON_LM", "XLA"):
            raise UsageError(f"accel_ckpt does not support {accelerator.distributed_type}. Use accelerator.save_state.")
        self._accelerator, self._project = accelerator, accelerator.project_configuration
        self._options = Options(
            {} if models is None else models, frozen, unsharded, tokenizer, timeout, background, mirror
        )
        self._ranks = Cluster(timeout)
        self._triggers = Triggers(self._ranks, every_steps, every_minutes)
        self._saver = Saver(self._options)
        self._position = DataPosition(accelerator.num_processes, accelerator.device)
        self._counter: StepCounter | None = None
        self._measured: tuple[Path, int, dict[str, float]] | None = None
        """The folder last saved or loaded, its optimizer steps and its metrics."""
        if background:  # A save in flight may still need the process groups, which this call destroys.
            accelerator.end_training = partial(_after, self._saver.pending.wait, accelerator.end_training)
        retention = Retention(keep_last, keep_every, keep_best)
        self._is_automatic = root is None and self._project.automatic_checkpoint_naming
        self._run: Run | None = None
        if root is not None:
            self._run = Run(local_path(root), retention, self._saver.uploads)
        elif self._is_automatic:
            if self._project.project_dir is None:
                raise UsageError("Automatic checkpoint naming needs a `project_dir`.")
            project = local_path(self._project.project_dir)
            self._run = Run(project / "checkpoints", retention, self._saver.uploads, bookkeeping=project)
        elif retention.is_set or every_steps or every_minutes:
            self._require_run("`keep_last`, `keep_every`, `keep_best`, `every_steps` and `every_minutes`")

    def __enter__(self) -> Self:
        if self._run:
            self._run.claim("entering the manager", self._run.nodes("entering the manager", self._ranks))
            self._triggers.preemption.watch()
            self._shield_loaders()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                self._saver.wait_together(self._ranks)
        finally:
            self.close()
        if kind is None and self._triggers.preemption.terminated:
            raise SystemExit(TERMINATED_STATUS)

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
        """As `Accelerator.save_state`. With `alone`, one rank of a plain DDP job may call it by itself."""
        self._saver.pending.wait()
        accelerator, models = self._accelerator, self._models()
        if alone and (accelerator.distributed_type == "FSDP" or any(model.engine for model in models)):
            raise UsageError("Under DeepSpeed and FSDP each rank holds a part of the state: `alone=True` cannot work.")
        if step is not None and (isinstance(step, bool) or not hasattr(step, "__index__") or step < 0):
            raise UsageError(f"`step` must be a whole number from 0 up, not {step!r}.")
        ranks = Cluster(self._options.timeout, alone=True) if alone else self._ranks
        if not accelerator.sync_gradients and ranks.rank == 0:
            logger.warning("Saving in mid-accumulation: the gradients gathered since the last step are lost on resume.")
        steps = self._steps(models)
        step = steps if step is None else int(step)
        folder = self._target(output_dir, step)
        numbers = as_metrics(metrics)
        if metrics is None and self._counter and self._measured and self._measured[:2] == (folder, steps):
            numbers = self._measured[2]  # The same state again must not lose its claim to be the best.
        position = self._position.snapshot()
        layout = AccelerateLayout(accelerator, models, self._options)
        request = SaveRequest(
            folder=folder,
            models=models,
            write=partial(layout.write, position, safe_serialization, save_model_func_kwargs),
            facts={
                "step": step,
                "optimizer_steps": steps,
                "world_size": accelerator.num_processes,
                "accumulation": accelerator.gradient_accumulation_steps,
                "global_batch": global_batch(accelerator, models),
                "metrics": numbers,
                **({"epoch": position.epoch, "samples": position.samples} if position else {}),
            },
            run=self._run if self._run and folder.parent.resolve() == self._run.folder.resolve() else None,
            before=partial(_refuse_taken, folder) if self._is_automatic else None,
            stock_limit=self._beyond_total_limit if self._is_automatic and self._project.total_limit else None,
        )
        self._saver.save(request, ranks)
        self._project.iteration += 1
        if request.run:
            self._measured = folder, steps, numbers
            if not alone:  # All ranks must go on asking the triggers at the same steps.
                self._triggers.restart(steps)
        preemption = self._triggers.preemption
        if preemption.watching and not alone and ranks.any(preemption.terminated):
            self._saver.wait_together(ranks)  # Once one rank has left, the launcher kills those that still upload.
            self.close()
            raise SystemExit(TERMINATED_STATUS)
        return folder

    def save_if_due(self, metrics: Mapping[str, Any] | None = None) -> Path | None:
        """Call after each batch, as the loop's last statement. Returns the folder if it saved."""
        run = self._require_run("save_if_due")
        if not self._accelerator.sync_gradients:
            return None
        steps = self._steps()
        if self._counter is None:
            raise UsageError("save_if_due counts optimizer steps, but no optimizer has been prepared.")
        has_failed = self._saver.pending.has_failed if self._options.background else None
        return self.save_state(metrics=metrics) if self._triggers.is_due(steps, run.folder, has_failed) else None

    def load_state(
        self,
        input_dir: Address | None = None,
        load_kwargs: dict[str, Any] | None = None,
        **load_model_func_kwargs: Any,
    ) -> None:
        """As `Accelerator.load_state`. It loads the checkpoint named, or else the newest, and never falls back."""
        self._saver.pending.wait()
        if input_dir is not None:
            folder = transfer.folder_for(input_dir)
            if is_url(input_dir):
                download(partial(locate, input_dir), folder, find_nodes("load_state", folder, self._ranks))
        else:
            run = self._require_run("load_state without a folder")
            if not (candidates := run.candidates("load_state", run.nodes("load_state", self._ranks))):
                raise UsageError(f"{run.folder} holds no checkpoint. resume() allows a first run without one.")
            folder = run.folder / candidates[0].name
        layout = AccelerateLayout(self._accelerator, self._models(), self._options)
        self._restore(
            *self._check(layout, load_model_func_kwargs, folder), layout, load_kwargs or {}, load_model_func_kwargs
        )

    def resume(self) -> Progress | None:
        """Loads the newest intact checkpoint. Returns None if the run has none yet."""
        self._saver.pending.wait()
        run, ranks = self._require_run("resume"), self._ranks
        layout = AccelerateLayout(self._accelerator, self._models(), self._options)
        found, damaged = run.newest_intact(ranks, partial(self._check, layout, {}))
        if found:
            self._restore(*found, layout, {}, {})
        run.quarantine(ranks, damaged)
        if found is None:
            return None
        folder, manifest, position = found[0].folder, found[0].manifest, self._position.snapshot()
        self._saver.finish_sidecars(found[0], lambda: self._saver.exporter.plans(layout.models, ranks.rank))
        step = manifest.step if manifest else self._steps()
        if ranks.rank == 0:
            logger.info(f"Resumed at step {step} from {folder}")
            if position is None:
                logger.warning(f"No data position was recorded in {folder}: batches() starts at the first batch.")
        epoch, samples = (position.epoch, position.samples) if position else (None, None)
        return Progress(folder, step, epoch, samples, dict(manifest.metrics) if manifest else {})

    def batches(self, loader: Any, epochs: int | None = 1) -> Iterator[Any]:
        """The loader's batches from the next unseen one, until the whole run has had `epochs` (None: no end)."""
        if epochs is not None:
            require_positive("epochs", epochs, int)
        self._shield_loaders(loader)
        return self._position.batches(Loader(loader, self._accelerator.num_processes), epochs)

    def wait(self) -> None:
        """Returns when a background save, with its conversion, pruning and upload, has ended. Raises its failure."""
        self._saver.wait()

    def close(self) -> None:
        """Waits, gives the signals back and unlocks the run. The manager can still be used afterwards."""
        try:
            self.wait()
        finally:
            self._triggers.preemption.stop()
            if self._run:
                self._run.release()

    def _check(
        self, layout: AccelerateLayout, options: dict[str, Any], folder: Path
    ) -> tuple[VerifiedCheckpoint, dict[str, ModelLoadPlan]]:
        verified = check_files(folder, layout.models, self._ranks)
        sources = match(verified, layout.expectations(options), self._ranks)
        self._ranks.on_first("load_state", lambda: layout.require_files(verified, sources))
        return verified, sources

    def _restore(
        self,
        verified: VerifiedCheckpoint,
        sources: dict[str, ModelLoadPlan],
        layout: AccelerateLayout,
        load_kwargs: dict[str, Any],
        options: dict[str, Any],
    ) -> None:
        def restore() -> None:
            self._position.restore(layout.read(verified, sources, load_kwargs, options))
            recorded = verified.manifest.optimizer_steps if verified.manifest else None
            self._counter = StepCounter.after_load(layout.models, recorded)
            warn_of_divergence(layout.models, verified)

        batch = global_batch(self._accelerator, layout.models)
        self._ranks.agree("load_state", restore, lambda _: report_changes(verified, sources, layout.models, batch))
        if self._run and self._is_automatic:
            taken = self._run.candidates("load_state", self._run.nodes("load_state", self._ranks))
            self._project.iteration = max([self._project.iteration, *(number_in(other.name) + 1 for other in taken)])
        self._saver.previous = verified.folder
        manifest = verified.manifest
        self._measured = (verified.folder, manifest.optimizer_steps, manifest.metrics) if manifest else None
        self._triggers.restart(self._steps())

    def _models(self) -> list[LiveModel]:
        models = find_models(prepared_by(self._accelerator), self._options.models)
        self._options.check_names(models)
        return models

    def _steps(self, models: list[LiveModel] | None = None) -> int:
        if self._counter is None or models:
            self._counter = StepCounter.of(models or self._models())
        return self._counter.steps if self._counter else 0

    def _require_run(self, what: str) -> Run:
        if self._run is None:
            raise UsageError(f"{what}: the manager needs a `root`, or a project with automatic checkpoint naming.")
        return self._run

    def _target(self, output_dir: Address | None, step: int) -> Path:
        if output_dir is not None and not self._is_automatic:
            return local_path(output_dir)
        name = f"checkpoint_{self._project.iteration}" if self._is_automatic else f"checkpoint-{step}"
        return self._require_run("save_state without a folder").folder / name

    def _beyond_total_limit(self, entries: list[RunEntry]) -> list[RunEntry]:
        return entries[: -self._project.total_limit]

    def _shield_loaders(self, *others: Any) -> None:
        for loader in (*prepared_by(self._accelerator).loaders, *others):
            self._triggers.preemption.shield(loader)


def _after(first: Callable[[], None], then: Callable[[], None]) -> None:
    first()
    then()


def _refuse_taken(folder: Path) -> None:
    if state_of(LocalPath(folder)) in (State.COMPLETE, State.STOCK):
        raise UsageError(
            f"Checkpoint directory {folder} already exists. Call load_state() or resume() to go on from it."
        )
