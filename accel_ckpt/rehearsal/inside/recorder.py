"""Follows the first Trainer or manager that trains: notes each step, asks for the save, and halts after the last."""

from __future__ import annotations

import fcntl
import os
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from accel_ckpt.hooks.attributes import patched
from accel_ckpt.hooks.exit import at_once
from accel_ckpt.hooks.optimizers import around_steps
from accel_ckpt.rehearsal.inside.folders import MANAGER
from accel_ckpt.rehearsal.inside.patches import keep, stand_in
from accel_ckpt.rehearsal.inside.shadow import Shadow
from accel_ckpt.rehearsal.records import Plan

if TYPE_CHECKING:
    from accel_ckpt.training.checkpointer import Checkpointer
    from accel_ckpt.training.save.costs import Cost

_CORE = "accel_ckpt.training.checkpointer:Checkpointer"
_OF_TRAINER = "accel_ckpt.training.frontends.trainer.checkpoints:TrainerCheckpoints"
_UNASKED_STEPS = 10
"""Times the plan's steps: after so many without `save_if_due`, the script is taken to have none."""
Stock = Callable[..., Any]


class Recorder:
    def __init__(self, plan: Plan, shadow: Shadow) -> None:
        self._plan, self._shadow = plan, shadow
        self._core: Checkpointer | None = None
        self._trainer: Any = None
        self._first_step = self._step = 0
        self._saved_step = plan.saved_step
        self._is_save_due = False
        self._cost: Cost | None = None
        self._load_seconds = 0.0
        self._unasked = Counter[int]()
        self._inputs: dict[int, Any] = {}
        """Of each prepared model's last forward pass. They count as a batch if a backward pass follows."""
        self._first_variables: dict[str, Any] = {}
        self._begin_step()

    def hook(self) -> None:
        keep(around_steps(self._note_rates, None))
        stand_in("torch:Tensor.backward", self._backward)
        stand_in("accelerate.accelerator:Accelerator.prepare", self._prepare)
        stand_in("deepspeed.runtime.engine:DeepSpeedEngine.__init__", self._make_engine)
        stand_in(f"{_CORE}.is_due", self._is_due)
        stand_in(f"{_CORE}.save", self._save)
        for method in ("verify", "plan", "apply"):
            stand_in(f"accel_ckpt.training.restorer:Restorer.{method}", self._load)
        stand_in(f"{MANAGER}.load_state", self._load_state)
        stand_in(f"{_OF_TRAINER}._choose", self._choose)
        stand_in("accel_ckpt.launch.trainers:_OfAnUneditedScript.train", self._train_unedited)
        stand_in("accel_ckpt.launch.trainers:_OfAnUneditedScript._how_to_resume", _leave_it_to_the_plan)
        stand_in(f"{_OF_TRAINER}.train_of_a_subclass", self._train_of_a_subclass)
        stand_in("transformers.trainer_callback:CallbackHandler.on_train_end", self._end_training)

    # What a step does.

    def _begin_step(self) -> None:
        self._batches: list[Any] = []
        self._losses: list[float] = []
        self._rates: list[float] = []
        self._variables: dict[str, Any] = {}
        self._unasked.clear()

    def _prepare(self, _: object, stock: Stock, /, *given: Any, **named: Any) -> Any:
        prepared = stock(*given, **named)
        if self._trainer is None:
            for each in prepared if isinstance(prepared, tuple) else [prepared]:
                if isinstance(each, torch.nn.Module):
                    each.register_forward_pre_hook(_Inputs(self._inputs), with_kwargs=True)
        return prepared

    def _make_engine(self, engine: Any, stock: Stock, /, *given: Any, **named: Any) -> None:
        stock(*given, **named)
        if self._trainer is None:
            engine.register_forward_pre_hook(_Inputs(self._inputs), with_kwargs=True)

    def _training_step(self, model: Any, inputs: Any, *rest: Any, **named: Any) -> Any:
        self._note_batch(inputs)
        return type(self._trainer).training_step(self._trainer, model, inputs, *rest, **named)

    def _note_batch(self, batch: Any) -> None:
        self._batches.append(vars(_measures().of_batches([batch])))

    def _backward(self, loss: torch.Tensor, stock: Stock, /, *given: Any, **named: Any) -> Any:
        self._shadow.has_trained = True
        if self._inputs and self._trainer is None:
            self._note_batch(list(self._inputs.values()))
        self._inputs.clear()
        if not self._losses and (self._core is None or self._step == self._saved_step):
            self._variables = import_module("accel_ckpt.rehearsal.inside.variables").of_the_script()
            self._first_variables = self._first_variables or self._variables
        if loss.numel() == 1:
            self._losses.append(loss.item())
        return stock(*given, **named)

    def _note_rates(self, optimizer: Any) -> None:
        for group in optimizer.param_groups:
            if group.get("lr") is not None and float(group["lr"]) not in self._rates:
                self._rates.append(float(group["lr"]))
        self._unasked[id(optimizer)] += 1
        if self._trainer is None and self._unasked[id(optimizer)] > _UNASKED_STEPS * self._plan.steps:
            self._fail(
                f"The script took {_UNASKED_STEPS * self._plan.steps} steps without a Trainer or a call of "
                "`save_if_due`. A rehearsal needs one of the two. If the script calls it seldom, raise --steps."
            )

    # The core, under a Trainer and a manager alike.

    def _is_due(self, core: Checkpointer, stock: Stock, steps: int, /, *given: Any, **named: Any) -> bool:
        stock(steps, *given, **named)
        if self._core is None and steps > 0:
            self._follow(core, steps)
        if core is not self._core or steps == self._step:
            return False
        self._step = steps
        self._note_step(core)
        if self._saved_step and steps >= self._saved_step + self._plan.steps:
            self._finish(is_early=False)
        self._is_save_due = not self._saved_step and steps >= self._first_step + self._plan.steps - 1
        return self._is_save_due

    def _follow(self, core: Checkpointer, steps: int) -> None:
        self._core, self._first_step = core, steps
        try:
            os.mkdir(os.path.join(self._plan.folder, f"rank-{core.cluster.rank}"))
        except FileExistsError:  # An earlier process of the command has trained, and has ended.
            self._finish(is_early=True)
        name = "CheckpointManager"
        if self._trainer is not None:
            name = type(self._trainer).__name__
        self._plan.tell("subject", name=name, ranks=core.cluster.world)
        if self._plan.checkpoint and not (self._load_seconds and steps > self._plan.saved_step):
            self._fail(
                f"Started again, the script began at step {steps}. It must call `resume()` before its loop, "
                "with the same `root` at each start."
            )

    def _note_step(self, core: Checkpointer) -> None:
        facts: dict[str, Any] = {"step": self._step, "rank": core.cluster.rank, "load_seconds": self._load_seconds}
        facts["stall_seconds"] = self._cost.stalled if self._cost else 0.0
        if self._saved_step:
            measures, batches = _measures(), _measures().Measure()
            for number, batch in enumerate(self._batches):
                for kind, values in batch.items():
                    vars(batches)[kind] |= {f"{number}.{name}": value for name, value in values.items()}
            batches.equal["count"] = len(self._batches)
            rates, losses = sorted(self._rates), self._losses
            facts["batches"] = vars(batches)
            facts["learning rates"] = vars(measures.Measure({"all": str(rates)}, {}, {"all": rates}))
            facts["losses"] = vars(measures.Measure({"count": len(losses)}, {"all": str(losses)}, {"all": losses}))
            facts["weights"] = vars(measures.of_weights(core.frontend))
            facts["generators"] = measures.of_generators(core.frontend.runtime.device)
            facts["variables"], facts["first variables"] = self._variables, self._first_variables
        self._plan.tell("step", **facts)
        self._begin_step()

    def _save(self, _: object, stock: Stock, request: Any, cost: Cost, /, *given: Any, **named: Any) -> Any:
        result = stock(request, cost, *given, **named)
        if self._is_save_due:
            self._is_save_due, self._saved_step, self._cost = False, self._step, cost
            self._plan.tell("saved", step=self._step, folder=str(request.folder))
        elif self._saved_step:
            self._plan.tell("later save", folder=str(request.folder))
        return result

    def _load(self, _: object, stock: Stock, /, *given: Any, **named: Any) -> Any:
        began = time.monotonic()
        result = stock(*given, **named)
        if self._core is None:
            self._load_seconds += time.monotonic() - began
            self._begin_step()
        return result

    def _load_state(self, _: object, stock: Stock, /, input_dir: Any = None, *rest: Any, **named: Any) -> None:
        """Before the loop, it is the script's way to resume."""
        if self._core or named.get("only"):
            stock(self._shadow.for_reading(input_dir), *rest, **named)
        elif source := self._plan.checkpoint or self._shadow.for_reading(input_dir):
            stock(source, *rest, **named)

    # Trainer.

    def _choose(self, checkpoints: Any, stock: Stock, asked: Any, /, *given: Any, **named: Any) -> Any:
        trainer = checkpoints.trainer
        if self._trainer is None and self._core is None:
            self._trainer = trainer
            trainer.args.save_strategy = type(trainer.args.save_strategy)("no")
            trainer.args.save_total_limit = None
            keep(patched(trainer, training_step=self._training_step))
            self._begin_step()
        if trainer is not self._trainer:
            return stock(None, *given, **named)
        return stock(self._plan.checkpoint, *given, **named)

    def _train_unedited(self, _: object, stock: Stock, /, *given: Any, **named: Any) -> Any:
        text = "The Trainer has no CheckpointCallback, so this holds for the script under `accel-ckpt run --resume`."
        self._plan.tell("note", text=text)
        return stock(*given, **named)

    def _train_of_a_subclass(self, _: object, stock: Stock, train: Stock, /, *given: Any, **named: Any) -> Any:
        """Its own `train` must see the checkpoint too."""
        if given:
            return stock(train, True, *given[1:], **named)
        return stock(train, **named | {"resume_from_checkpoint": True})

    def _end_training(self, handler: Any, stock: Stock, /, *given: Any, **named: Any) -> Any:
        if self._core and self._trainer and handler is self._trainer.callback_handler:
            self._finish(is_early=True)
        return stock(*given, **named)

    # The end.

    def _finish(self, is_early: bool) -> NoReturn:
        assert self._core
        self._core.saver.wait()
        self._plan.tell("done", ranks=self._core.cluster.world, is_early=is_early)
        self._halt()

    def _fail(self, reason: str) -> NoReturn:
        self._plan.tell("failed", reason=reason)
        self._halt()

    def _halt(self) -> NoReturn:
        """Waits to be killed. The lock is free only if the rehearsal is over, or has died."""
        try:
            with self._plan.file.open() as file:
                fcntl.flock(file, fcntl.LOCK_SH)
        finally:
            at_once(1)


def _leave_it_to_the_plan(*_: object) -> tuple[bool, bool]:
    """Otherwise a resumed start would be warned that it begins at step 0."""
    return False, False


class _Inputs:
    """A forward hook. A copy or a pickle of the model gets one that notes nothing."""

    def __init__(self, inputs: dict[int, Any]) -> None:
        self._inputs = inputs

    def __call__(self, module: torch.nn.Module, given: Any, named: Any) -> None:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            self._inputs[id(module)] = (given, named)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Inputs, ({},)


_measures = partial(import_module, "accel_ckpt.rehearsal.inside.measures")
"""It needs Accelerate, which may be in the middle of its own import when it imports torch."""
