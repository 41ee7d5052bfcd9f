"""CheckpointCallback: the manager's guarantees for Hugging Face Trainer.

It holds options and hooks, and no Trainer. The hooks are on the classes, and find the callback among those of the
Trainer that calls, so a copy or a pickle of a Trainer works by itself.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from transformers import Trainer, TrainerCallback

from accel_ckpt.catalog.rules import Best
from accel_ckpt.errors import UsageError
from accel_ckpt.hooks.attributes import intercepted
from accel_ckpt.hooks.lifetime import Hook, shared
from accel_ckpt.store.remote.addresses import Address
from accel_ckpt.training.cluster.ranks import Storage
from accel_ckpt.training.config import BackgroundMode, Config, ConvertOn, Frozen, Hyperparameters, Unsharded
from accel_ckpt.training.frontends.attachment import attach, attached_to
from accel_ckpt.training.frontends.trainer import internals
from accel_ckpt.training.frontends.trainer.checkpoints import TrainerCheckpoints
from accel_ckpt.training.frontends.trainer.side_files import save_model_tolerantly
from accel_ckpt.usage import note_use

_AROUND_SUBCLASSES = {
    "save_model": "save_model",
    "_load_best_model": "load_best_model",
    "_push_from_checkpoint": "upload",
    "push_to_hub": "upload",
}
_BENEATH_SUBCLASSES = {"train": "train", "_save_checkpoint": "save_checkpoint"}
"""So a subclass may choose what to resume, and finds the files after `super()._save_checkpoint`."""


class CheckpointCallback(TrainerCallback):  # type: ignore[misc]
    """Makes a Trainer's checkpoints whole or absent, checks them before a resume, and saves on SIGTERM and SIGUSR1.

    `checkpoint-N` keeps Trainer's layout, and `from_pretrained` loads it under ZeRO-3 and FSDP too. Trainer's own
    arguments, such as `save_steps` and `save_total_limit`, keep their meaning. Several Trainers may share one callback.

    Args:
        trainer: A Trainer that it is about to be added to. It finds that by itself too.
        models: Further models to save by name, such as a reference model or an EMA.
        frozen: "save", or "skip" to leave frozen models and parameters out; or a mapping of these by model name.
        allow_other_base: Resume even if the frozen weights that the checkpoint leaves out are not this job's.
        unsharded: Whether to write the loadable weights of a sharded model, or their dtype; or a mapping by name.
        keep_last: Keep the newest so many and Trainer's best, in place of `save_total_limit`. Your own files stay.
        keep_every: Spare the checkpoints whose step is a multiple of this from either limit.
        keep_best: Spare the best by a metric of the evaluation at the same step, as in `Best("eval_loss")`.
        keep_resumable: Of the checkpoints that are kept, cut all but the newest so many down to their weights.
        every_minutes: Also save after this many minutes.
        autosave: A fast folder on each node, such as "/dev/shm", for extra saves that take 1% of the time.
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
    _kind = TrainerCheckpoints

    def __init__(
        self,
        trainer: Any = None,
        *,
        models: Mapping[str, Any] | None = None,
        frozen: Frozen = "save",
        allow_other_base: bool = False,
        unsharded: Unsharded = True,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: Best | None = None,
        keep_resumable: int | None = None,
        every_minutes: float | None = None,
        autosave: Address | None = None,
        background: BackgroundMode = False,
        convert_on: ConvertOn = "rank0",
        mirror: Address | None = None,
        storage: Storage = None,
        timeout: float = 1800,
        hyperparameters: Hyperparameters = "checkpoint",
    ) -> None:
        self._set_up(Config.among(locals()))
        if trainer is not None:
            self._hook(type(trainer))

    def _set_up(self, config: Config) -> None:
        internals.require_hooks()
        self._config = config
        self._classes: set[type] = set()
        self._hooks: set[Hook] = set()
        self._served = weakref.WeakSet[TrainerCheckpoints]()
        self._hook(Trainer)

    def _hook(self, kind: type) -> None:
        self._classes.add(kind)
        self._hooks.add(shared(intercepted, internals.owner_of(Trainer, "add_callback"), "add_callback", _add_callback))
        for method in _AROUND_SUBCLASSES:
            self._hooks.add(shared(_hooked, internals.owner_of(kind, method), method))
        for method in _BENEATH_SUBCLASSES:
            self._hooks.add(shared(_hooked, internals.class_that_does(kind, method), method))
        if internals.takes_a_checkpoint(outermost := internals.owner_of(kind, "train")):
            self._hooks.add(shared(_hooked, outermost, "train"))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_hooks", "_served")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _hooks=set(), _served=weakref.WeakSet())
        for kind in list(self._classes):
            self._hook(kind)

    def wait(self) -> None:
        """Returns when a background save, with its pruning and upload, has ended. Raises its failure."""
        for checkpoints in list(self._served):
            checkpoints.wait()

    def _of(self, state: Any) -> Iterator[TrainerCheckpoints]:
        """An event names no Trainer, but comes with its state. A copy has the original's until it trains."""
        found = [each for each in self._served if each.trainer.state is state and attached_to(each.trainer) is each]
        yield from sorted(found, key=lambda each: "train" not in each.inside)[:1]

    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any = None, **_: Any) -> None:
        for checkpoints in self._of(state):
            checkpoints.on_train_begin(args, state, train_dataloader)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        for checkpoints in self._of(state):
            checkpoints.on_step_end(args, state, control)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        for checkpoints in self._of(state):
            checkpoints.on_log(state, logs)

    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        for checkpoints in self._of(state):
            checkpoints.on_prediction_step()

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any = None, **_: Any) -> None:
        for checkpoints in self._of(state):
            checkpoints.on_evaluate(state, metrics)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        for checkpoints in self._of(state):
            checkpoints.on_train_end(args, state)


def _callback_of(trainer: Any) -> CheckpointCallback | None:
    callbacks = getattr(getattr(trainer, "callback_handler", None), "callbacks", ())
    ours = [each for each in callbacks if isinstance(each, CheckpointCallback)]
    own = [each for each in ours if not each._gives_way]
    if len(own) > 1:
        raise UsageError("A Trainer takes one CheckpointCallback. Give all options to that one.")
    return next(iter(own or ours), None)


def _add_callback(trainer: Any, stock: Callable[..., None], /, *given: Any, **named: Any) -> None:
    """Trainer's constructor calls it too, once it has the callbacks that it was given."""
    stock(*given, **named)
    if callback := _callback_of(trainer):
        callback._hook(type(trainer))
        note_use()


def _hooked(kind: type, method: str) -> AbstractContextManager[None]:
    name = (_AROUND_SUBCLASSES | _BENEATH_SUBCLASSES)[method]
    if method == "train" and internals.class_that_does(kind, method) is not kind:
        name = "train_of_a_subclass"
    return intercepted(kind, method, partial(_stand_in, name))


def _stand_in(name: str, trainer: Any, stock: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
    callback = _callback_of(trainer)
    if callback is None:
        return stock(*given, **named)
    checkpoints = attached_to(trainer)
    if checkpoints not in callback._served:
        callback._hook(type(trainer))
        checkpoints = callback._kind(trainer, callback._config)
        callback._served.add(checkpoints)
        attach(trainer, checkpoints)
    before = checkpoints.inside
    if name in before:
        return stock(*given, **named)
    # A checkpoint's weights are written by the `save_model` beneath ours.
    checkpoints.inside = before | {name, "save_model"} if name == "save_checkpoint" else before | {name}
    if name == "save_model":
        stock = partial(save_model_tolerantly, trainer, stock)
    try:
        return getattr(checkpoints, name)(stock, *given, **named)
    finally:
        checkpoints.inside = before
