"""Trainer's place in its data. It goes by the step count, which misleads once the global batch has changed."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import EarlyStoppingCallback, Trainer
from transformers.trainer_utils import has_length

from accel_ckpt import versions
from accel_ckpt.errors import CheckpointError
from accel_ckpt.formats.names import TRAINER_STATE
from accel_ckpt.formats.text import read_json
from accel_ckpt.hooks.attributes import patched
from accel_ckpt.location import LocalPath
from accel_ckpt.store.folder import RUN_STATE
from accel_ckpt.training import later_draws
from accel_ckpt.training.cluster.ranks import Cluster
from accel_ckpt.training.cluster.topology import Topology
from accel_ckpt.training.frontends.trainer.internals import is_overridden
from accel_ckpt.training.frontends.trainer.reading import saved_step
from accel_ckpt.training.load.verify import VerifiedCheckpoint
from accel_ckpt.training.log import logger
from accel_ckpt.training.state import rng
from accel_ckpt.training.state.data_position import DataTracker
from accel_ckpt.training.state.loaders import Loader
from accel_ckpt.training.state.position_file import TRAINER_FILE, DataPosition, read_position


class TrainerPosition:
    """Feeds Trainer's loop from a DataTracker, for one call of `train`. `resumed` is the checkpoint to go on from.

    After a rollback, the data of some steps may be skipped. The run keeps its number of steps, and so reads further.
    """

    def __init__(self, trainer: Any, topology: Topology, stack: ExitStack, resumed: VerifiedCheckpoint | None) -> None:
        self._trainer, self._topology, self._stack = trainer, topology, stack
        self._folder: Path | None = None
        self._saved_world = self._step = self._skip_steps = self._skipped_samples = 0
        self._has_position = False
        self._later_draws: dict[str, Any] | None = None
        if resumed:
            self._folder, self._saved_world, self._step = resumed.folder, resumed.world, saved_step(resumed)
            self._skip_steps, self._has_position = resumed.skip_steps, RUN_STATE in resumed.names
            self._later_draws = later_draws.read(resumed)
        self.tracker = DataTracker(topology, trainer.args.device)
        self._load_rng_state = trainer._load_rng_state
        self._is_fed = self._has_random_states = self._is_in_epoch = self._is_on_save_due = False
        self._train_mode: bool | None = None
        """The saved model's. Only a step sets it, and a Trainer may run the model while it takes its batches."""
        self._on_curve: Callable[[int], float] = float
        self._pieces = topology.pieces
        self._had_workers: set[str] = set()
        """The evaluation loaders whose persistent workers an earlier job of the run had started."""
        self._hook(trainer, set_initial_training_values=self._plan, _load_rng_state=self._load_random_states)

    def look_for_an_end_in_on_save(self, cluster: Cluster) -> None:
        """If `on_save` callbacks have drawn, but a rank has added no generators to this save, they did not finish.

        Only running them gives the generators that the unbroken run had. All ranks do, since they may meet there.
        """
        saved = self._saved_position(self._folder) if self._folder else None
        self._is_on_save_due = cluster.any("resume", bool(saved and saved.draws_after_saves and not self._later_draws))
        if self._is_on_save_due:
            self._later_draws = None

    def files(self) -> dict[str, dict[str, Any]]:
        """What this rank must `torch.save`, by name."""
        if self._is_in_epoch and self._trainer.control.should_epoch_stop:
            self.tracker.note_last_batch()
        position = self.tracker.snapshot()
        if position is None or not (self._is_fed or self._trainer.state.global_step == self._step):
            return {}
        whole = {
            "epoch": position.epoch,
            "offset": position.seen,
            "start": position.start,
            "shuffle": position.shuffle,
            "curve_epoch": self._curve_epoch,
            "curve_position": self._on_curve(self._trainer.state.global_step),
            "skipped_samples": self._skipped_samples,
            "epoch_end_due": self._is_in_epoch and not position.has_begun,
            "train_mode": self._trainer.model.training,
            "eval_workers": sorted(self._had_workers | self._with_workers()),
        }
        return self.tracker.files() | ({TRAINER_FILE: whole} if self._topology.rank == 0 else {})

    def _eval_loaders(self) -> dict[str, Any]:
        """torch's, of those that Trainer keeps for their persistent workers."""
        kept = getattr(self._trainer, "_eval_dataloaders", {})
        return {name: getattr(loader, "base_dataloader", loader) for name, loader in kept.items()}

    def _with_workers(self) -> set[str]:
        return {name for name, loader in self._eval_loaders().items() if getattr(loader, "_iterator", None) is not None}

    def _get_eval_loader(self, stock: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Starting workers draws their seed from the global generator, which the unbroken run does only once."""
        given = stock(*arguments, **options)
        for name, loader in self._eval_loaders().items():
            if name in self._had_workers and loader.generator is None:
                loader.generator = torch.Generator(torch.get_default_device()).manual_seed(
                    self._trainer.args.seed + self._topology.rank
                )
        return given

    def _hook(self, target: Any, **hooks: Callable[..., Any]) -> None:
        """Each hook is given the method that it stands in for."""
        bound = {name: partial(hook, getattr(target, name)) for name, hook in hooks.items()}
        self._stack.enter_context(patched(target, **bound))

    def _plan(self, stock: Callable[..., tuple[Any, ...]], args: Any, dataloader: Any, *more: Any) -> tuple[Any, ...]:
        """Trainer's values are the number of epochs, the steps in one, and at the end the number of steps."""
        epochs, per_epoch, *rest, steps = stock(args, dataloader, *more)
        if self._skip_steps and (obstacle := self._obstacle_to_skipping(dataloader)):
            raise CheckpointError(
                f"The data of {self._skip_steps} steps cannot be skipped after {self._folder}: {obstacle}. "
                "Roll back without --skip-steps, and take that data out of the dataset."
            )
        if self._can_feed(dataloader):
            self._loader, self._curve_epoch = Loader(dataloader, self._topology), per_epoch
            self._batches: Iterator[Any] | None = None
            self._saved: DataPosition | None = None
            self._is_epoch_end_due = False
            self._hook(self._trainer, get_batch_samples=self._take_batches)
            events = {"on_epoch_begin": self._begin_epoch, "on_epoch_end": self._end_epoch, "on_save": self._on_save}
            self._hook(self._trainer.callback_handler, **events)
            if self._pieces > 1:
                self._hook(self._trainer.accelerator, deepspeed_ulysses_dl_adapter=self._adapt)
                self._hook(self._trainer, get_resumed_dataloader=lambda _, loader, *__: loader)
            if self._folder:
                epochs, steps = self._find_place(self._folder, epochs, per_epoch, steps)
                self._skip(per_epoch)
                epochs += math.ceil(self._skipped_samples / self._per_step / per_epoch)
        if self._folder and (remedy := self._how_to_extend(self._folder, steps)):
            epochs = 0  # Trainer looks at its limits only after a step.
            if self._topology.rank == 0:
                logger.info(f"The run ended at step {self._step}, so no step is taken. To train on, raise {remedy}.")
        return (epochs, per_epoch, *rest, steps)

    def _adapt(self, stock: Callable[..., Any], *arguments: Any) -> Any:
        self._loader.adapter = stock(*arguments)
        return self._loader.adapter

    @property
    def _per_step(self) -> int:
        return int(self._loader.stride * self._trainer.args.gradient_accumulation_steps // self._pieces)

    def _steps_into(self, position: DataPosition) -> int:
        return (position.seen + position.pieces * self._loader.stride // self._pieces) // self._per_step

    def _obstacle_to_skipping(self, dataloader: Any) -> str | None:
        if not self._can_feed(dataloader):
            return "the loader is stateful, or is not Trainer's own"
        if has_length(dataloader) and not versions.can_place_trainer(self._trainer):
            return "this Trainer has no hook for setting the position in the data"
        return None

    def _skip(self, per_epoch: int) -> None:
        if not (self._skip_steps and (saved := self._saved)):
            return
        self._is_epoch_end_due = False
        if not has_length(self._loader.outer):
            saved.steps_to_skip = self._skip_steps
            self._place_in_stream(saved)
            return
        accumulation, taken = self._trainer.args.gradient_accumulation_steps, self._steps_into(saved)
        left = math.ceil((self._loader.samples - saved.seen) / self._per_step) if saved.offset else per_epoch - taken
        if self._skip_steps < left:
            batches, pieces = divmod(saved.pieces + self._skip_steps * accumulation, self._pieces)
            saved = replace(saved, batches=saved.batches + batches, pieces=pieces, fetch=None)
        else:
            epochs, taken = divmod(self._skip_steps - left, per_epoch)
            batches, pieces = divmod(taken * accumulation, self._pieces)
            saved = replace(saved.next_epoch(), epoch=saved.epoch + 1 + epochs, batches=batches, pieces=pieces)
        self._skipped_samples += self._skip_steps * self._per_step
        self._saved = saved
        self._place(saved.epoch, self._steps_into(saved))

    def _how_to_extend(self, folder: Path, steps: int) -> str | None:
        """The limit that the run has reached, if any. Its saved order to stop is no guide: SIGTERM gives that too."""
        if self._step >= steps:
            return "`max_steps`" if self._trainer.args.max_steps > 0 else "`num_train_epochs`"
        states = read_json(LocalPath(folder / TRAINER_STATE)).get("stateful_callbacks") or {}
        for callback in self._trainer.callback_handler.callbacks:
            state = states.get(type(callback).__name__)
            if isinstance(callback, EarlyStoppingCallback) and isinstance(state, dict):
                waited = state["attributes"].get("early_stopping_patience_counter", 0)
                if waited >= max(callback.early_stopping_patience, 1):
                    return "`early_stopping_patience`"
        return None

    def _can_feed(self, dataloader: Any) -> bool:
        """Only a prepared loader does nothing until its first batch is asked for."""
        is_plain = hasattr(dataloader, "base_dataloader") and not dataloader.use_stateful_dataloader
        method = "get_resumed_dataloader"
        skips_itself = hasattr(Trainer, method) and is_overridden(self._trainer, method)
        return is_plain and not skips_itself

    def _find_place(self, folder: Path, epochs: int, per_epoch: int, steps: int) -> tuple[int, int]:
        """Decides where the data goes on, and returns the numbers of epochs and steps that follow from that."""
        args, loader, topology = self._trainer.args, self._loader, self._topology
        starts_anew = args.ignore_data_skip and not self._skip_steps
        saved = None if starts_anew else self._saved_position(folder)
        whole = torch.load(folder / TRAINER_FILE, weights_only=False) if saved else {}
        self._skipped_samples, self._train_mode = whole.get("skipped_samples", 0), whole.get("train_mode")
        self._had_workers = set(whole.get("eval_workers", ()))
        if self._had_workers:
            self._hook(self._trainer, get_eval_dataloader=self._get_eval_loader)
        epoch, taken = divmod(self._step + self._skipped_samples // self._per_step, per_epoch)
        batches, pieces = divmod(0 if starts_anew else taken * args.gradient_accumulation_steps, self._pieces)
        self._saved = replace(saved or DataPosition(), epoch=epoch, offset=0, batches=batches, stride=loader.stride)
        self._saved.world, self._saved.data_world, self._saved.pieces = topology.world, loader.world, pieces
        if saved is None:
            return epochs, steps
        if not saved.data_world and self._saved_world == topology.world:  # It counted ranks that share a batch.
            saved.offset = saved.offset * loader.world // topology.world
        can_place = versions.can_place_trainer(self._trainer)
        if not has_length(loader.outer):  # Trainer takes all steps to have been in the first pass.
            self._saved = saved
            self._place_in_stream(saved)
        elif (saved.epoch, saved.seen, whole["curve_position"]) == (epoch, self._saved.seen, self._step):
            if (saved.stride, saved.offset) != (loader.stride, 0):
                self._saved = self._saved.for_another_rank()
            if self._skipped_samples and can_place:
                self._place(epoch, taken)
        elif loader.samples and can_place:
            self._saved = saved
            pace = (saved.stride, saved.offset, whole["curve_epoch"], whole["curve_position"], self._skipped_samples)
            if pace == (loader.stride, 0, per_epoch, self._step, 0):  # Only a callback has ended epochs early.
                self._place(saved.epoch, self._steps_into(saved))
            else:
                epochs, steps = self._go_by_samples(saved, whole, per_epoch, steps)
        else:
            logger.warning("This Trainer resumes its data by steps, not samples, so some may be repeated or skipped.")
            self._saved = self._saved.for_another_rank()
            return epochs, steps
        if whole.get("epoch_end_due") and can_place:  # Its callbacks and its evaluation came after the save.
            self._is_epoch_end_due = True
            self._place(saved.epoch - 1, per_epoch)
        return epochs, steps

    def _go_by_samples(self, saved: DataPosition, curve: dict[str, Any], per_epoch: int, steps: int) -> tuple[int, int]:
        args, per_step = self._trainer.args, self._per_step
        self._place(saved.epoch, self._steps_into(saved))
        left_in_epoch = math.ceil((self._loader.samples - saved.seen) / per_step)
        if args.max_steps >= 0:
            return saved.epoch + 1 + math.ceil(max(steps - self._step - left_in_epoch, 0) / per_epoch), steps
        steps = self._step + left_in_epoch + steps + self._skipped_samples // per_step - (saved.epoch + 1) * per_epoch
        self._curve_epoch, reached = curve["curve_epoch"], curve["curve_position"]
        curve_steps = math.ceil(args.num_train_epochs * self._curve_epoch)  # The run may have been extended.
        pace = (curve_steps - reached) / max(steps - self._step, 1)
        self._on_curve = lambda step: reached + (step - self._step) * pace

        def create_scheduler(stock: Callable[..., Any], num_training_steps: int, *more: Any, **options: Any) -> Any:
            """The saved curve, with what is left of it spread over the steps that are left."""
            scheduler = stock(curve_steps, *more, **options)
            if hasattr(scheduler, "lr_lambdas") and not getattr(scheduler.lr_lambdas[0], "is_spread", False):
                scheduler.lr_lambdas = [_spread(curve, self._on_curve) for curve in scheduler.lr_lambdas]
            return scheduler

        self._hook(self._trainer, create_scheduler=create_scheduler)
        return math.ceil(args.num_train_epochs), steps

    def _place(self, epoch: int, taken: int) -> None:
        """Has Trainer count on from `taken` steps into `epoch`."""

        def init_state(stock: Callable[..., Any], *arguments: Any) -> tuple[int, int]:
            stock(*arguments)
            return epoch, taken * self._trainer.args.gradient_accumulation_steps

        self._hook(self._trainer, _init_training_state=init_state)

    def _place_in_stream(self, saved: DataPosition) -> None:
        """Trainer ends a pass after `max_steps` steps, among which those that were skipped must not count."""
        if versions.can_place_trainer(self._trainer):
            self._place(saved.epoch, min(self._steps_into(saved), self._step))

    def _begin_epoch(self, stock: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """What callbacks draw here counts only in an epoch that had not begun before."""
        if self._is_epoch_end_due:
            control = stock(*arguments, **options)
            control.should_save = False  # `restore_callback_states_from_checkpoint` brings it back.
            self._follow()
            return control
        if self._batches is None:
            self._follow()
        self._batches = self.tracker.after_skipping(self._trainer.args.gradient_accumulation_steps)
        self._is_in_epoch = True
        return stock(*arguments, **options)

    def _follow(self) -> None:
        if self._train_mode is True:
            self._trainer.model.train()
        elif self._train_mode is False:
            self._trainer.model.eval()
        states = rng.capture_host()  # As in Trainer, these draw an order whose start was not saved.
        self._load_random_states(self._load_rng_state, self._folder)
        if self._is_on_save_due and self._saved:
            self._run_on_save(self._saved)
        self.tracker.go_on_from(self._saved)
        rng.restore_host(states)
        self._stack.enter_context(self.tracker.following(self._loader))
        self._batches, self._has_random_states = iter(()), not (self._saved and self._saved.has_begun)

    def _run_on_save(self, saved: DataPosition) -> None:
        trainer, generators = self._trainer, self._loader.generators
        if self._topology.rank == 0:
            logger.info(f"The job that saved {self._folder} ended in its `on_save` callbacks, so they run again.")
        generators.restore(rng.capture_host() | {"private": saved.private})
        trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)
        saved.private = generators.private_states()

    def _take_batches(self, stock: Callable[..., Any], _: Iterator[Any], *arguments: Any, **options: Any) -> Any:
        self._is_fed = self._has_random_states = True
        return stock(self._batches, *arguments, **options)

    def _end_epoch(self, stock: Callable[..., Any], args: Any, state: Any, control: Any, **options: Any) -> Any:
        if self._is_in_epoch and not control.should_training_stop:  # A stop in mid-epoch comes here too.
            self.tracker.end_epoch()
        self._is_in_epoch = self._is_epoch_end_due = False
        self._batches = iter(())  # Lets the loader's workers go.
        return stock(args, state, control, **options)

    def _on_save(self, stock: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        control = stock(*arguments, **options)
        self.tracker.note_draws()
        return control

    def _load_random_states(self, stock: Callable[[str], None], folder: Path | str | None) -> None:
        """Trainer names these files by the number of ranks, and leaves a new rank with the seed that all share."""
        rank, world, saved_world = self._topology.rank, self._topology.world, self._saved_world
        if folder is None or self._has_random_states:
            return
        is_regrouped = self._topology.shares_batches and self._had_other_groups(Path(folder))
        if not is_regrouped and (saved_world == world or (min(saved_world, world) > 1 and rank < saved_world)):
            stock(str(folder))
            self._load_device_state(Path(folder))
            if self._later_draws:
                rng.restore(self._later_draws, self._trainer.args.device)
        elif (first := Path(folder, "rng_state_0.pth" if saved_world > 1 else "rng_state.pth")).is_file():
            saved = torch.load(first, map_location="cpu", weights_only=False)
            keys = {"random_state": "python", "numpy_random_seed": "numpy", "torch_manual_seed": "cpu"}
            states = {ours: saved[theirs] for ours, theirs in keys.items()}
            rng.branch_off(states, self._topology.data_rank)
            if self._topology.data_rank == 0:
                rng.restore_host(states)

    def _load_device_state(self, folder: Path) -> None:
        """Trainer gives each GPU the state that was saved for its index, which may have been another rank's."""
        device, file = self._trainer.args.device, folder / f"rng_state_{self._topology.rank}.pth"
        if device.type == "cpu" or not file.is_file():
            return
        states, position = torch.load(file, map_location="cpu", weights_only=False), self._saved_position(folder)
        if isinstance(states.get(device.type), list):
            rng.restore_devices(states[device.type], position.device_index if position else None, device)

    def _saved_position(self, folder: Path) -> DataPosition | None:
        saved = read_position(folder, self._saved_world, self._topology) if self._has_position else None
        if saved and self._later_draws:
            saved.private = self._later_draws["private"]
        return saved

    def _had_other_groups(self, folder: Path) -> bool:
        """Ranks that share a batch must draw alike, which those of another layout had no reason to do."""
        saved = self._saved_position(folder)
        was = saved.data_world if saved and saved.data_world else self._topology.data_world
        return (self._saved_world, was) != (self._topology.world, self._topology.data_world)


def _spread(curve: Callable[[float], float], on_curve: Callable[[int], float]) -> Callable[[int], float]:
    def spread(step: int) -> float:
        return curve(max(on_curve(step), 0))

    vars(spread)["is_spread"] = True
    return spread
