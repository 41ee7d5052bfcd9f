"""Every hook into Trainer, which has no public ones for saving and loading."""

import copy
import dis
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import transformers
from transformers import trainer as trainer_module

from accel_ckpt import versions
from accel_ckpt.errors import CheckpointError
from accel_ckpt.hooks.attributes import intercepted, is_set_by_others, patched
from accel_ckpt.training.code_names import names_in

_METHODS = {
    "_save_checkpoint": ["model", "trial"],
    "add_callback": ["callback"],
    "_get_output_dir": ["trial"],
    "save_model": ["output_dir", "_internal_call"],
    "_save": ["output_dir", "state_dict"],
    "_save_optimizer_and_scheduler": ["output_dir"],
    "_save_scaler": ["output_dir"],
    "_save_rng_state": ["output_dir"],
    "_push_from_checkpoint": ["checkpoint_folder"],
    "_load_from_checkpoint": ["resume_from_checkpoint", "model"],
    "_load_optimizer_and_scheduler": ["checkpoint"],
    "_load_scaler": ["checkpoint"],
    "_load_rng_state": ["checkpoint"],
    "_load_best_model": [],
    "_maybe_log_save_evaluate": ["tr_loss"],
    "_evaluate": ["trial"],
    "_determine_best_metric": ["metrics", "trial"],
    "get_batch_samples": ["epoch_iterator", "num_batches"],
    "set_initial_training_values": ["args", "dataloader"],
}


def require_hooks() -> None:
    lacking = [] if hasattr(trainer_module, "deepspeed_load_checkpoint") else ["deepspeed_load_checkpoint"]
    for name, parameters in _METHODS.items():
        method = getattr(transformers.Trainer, name, None)
        if method is None or list(inspect.signature(method).parameters)[1 : 1 + len(parameters)] != parameters:
            lacking.append(f"Trainer.{name}({', '.join(parameters)})")
    if lacking:
        raise CheckpointError(
            f"transformers {transformers.__version__} lacks {', '.join(lacking)}, which CheckpointCallback hooks. "
            "Upgrade accel_ckpt, or install a version of transformers that its docs list."
        )


def owner_of(kind: type, method: str) -> type:
    """The class whose code runs."""
    return next(each for each in kind.__mro__ if method in vars(each))


def is_overridden(trainer: Any, method: str) -> bool:
    is_in_a_subclass = owner_of(type(trainer), method) is not owner_of(transformers.Trainer, method)
    return is_in_a_subclass or is_set_by_others(trainer, method)


def class_that_does(kind: type, method: str) -> type:
    """The first whose method does the work itself. Those before it pass the call on, and so run around our hook."""
    for owner in kind.__mro__:
        if method in vars(owner) and (method != "train" or takes_a_checkpoint(owner)):
            names = names_in(getattr(owner, method))
            ways_up = {"super", *(base.__name__ for base in owner.__mro__[1:])}
            if owner is transformers.Trainer or method not in names or ways_up.isdisjoint(names):
                return owner
    return owner_of(transformers.Trainer, method)


def takes_a_checkpoint(owner: type) -> bool:
    """Whether its `train` begins with Trainer's arguments."""
    first = list(inspect.signature(vars(owner)["train"]).parameters.values())[1:2]
    return any(each.name == "resume_from_checkpoint" or each.kind is each.VAR_POSITIONAL for each in first)


def writes_checkpoints_itself(trainer: Any) -> bool:
    return class_that_does(type(trainer), "_save_checkpoint") is not owner_of(transformers.Trainer, "_save_checkpoint")


def keeps_own_files(trainer: Any) -> bool:
    """Whether a checkpoint may need more than Trainer's own `_save_checkpoint` writes."""
    loads_itself = any(
        is_overridden(trainer, name) for name in _METHODS if name.startswith("_load_") and "best" not in name
    )
    return writes_checkpoints_itself(trainer) or (loads_itself and is_overridden(trainer, "_save_checkpoint"))


def save_unnoticed(trainer: Any) -> None:
    """Trainer's own save of all its state, without a subclass's additions, such as an upload or a model card."""
    with (
        patched(trainer.args, save_only_model=False),
        patched(trainer.state, stateful_callbacks=copy.deepcopy(trainer.state.stateful_callbacks)),
    ):
        transformers.Trainer._save_checkpoint(trainer, trainer.model_wrapped, None)


@cache
def stock_attributes() -> frozenset[str]:
    """Those that Trainer itself sets, but for a loss function, which may be a module of the user's."""
    methods = (inspect.unwrap(each) for each in vars(transformers.Trainer).values() if inspect.isfunction(each))
    codes = [method.__code__ for method in methods]
    stores = (each for code in codes for each in dis.get_instructions(code) if each.opname == "STORE_ATTR")
    return frozenset(each.argval for each in stores) - {"compute_loss_func"}


def as_it_is(trainer: Any, method: str) -> Callable[..., Any]:
    """The method that the trainer has now, whatever is later set on it. Its class is asked anew at each call."""
    return vars(trainer).get(method) or (
        lambda *given, **named: getattr(type(trainer), method)(trainer, *given, **named)
    )


@contextmanager
def beneath_overrides(trainer: Any, **hooks: Callable[..., Any]) -> Iterator[None]:
    """Stands in for Trainer's own methods, so that a subclass's still run. Each hook is given the one it replaces."""

    def handle(hook: Callable[..., Any], caller: Any, stock: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
        if caller is trainer:
            return hook(stock, *given, **named)
        return stock(*given, **named)

    with ExitStack() as stack:
        for name, hook in hooks.items():
            stack.enter_context(intercepted(owner_of(transformers.Trainer, name), name, partial(handle, hook)))
        yield


def is_held_by_engine(scheduler: Any) -> bool:
    return type(scheduler).__name__ == "DeepSpeedSchedulerWrapper"


def gathers_weights(trainer: Any) -> bool:
    """Whether DeepSpeed is set to give `save_model` the whole weights."""
    engine = trainer.is_deepspeed_enabled and trainer.model_wrapped
    return bool(engine) and (engine.zero_optimization_stage() < 3 or engine.zero_gather_16bit_weights_on_model_save())


@contextmanager
def with_gathering(trainer: Any, state_dict: Callable[[], Any] | None = None) -> Iterator[None]:
    """Lets `save_model` get the whole weights, whatever the config says: by the library's gather, or `state_dict`."""
    if trainer.is_deepspeed_enabled:
        own = {"_zero3_consolidated_16bit_state_dict": lambda **_: state_dict()} if state_dict else {}
        with patched(trainer.deepspeed, zero_gather_16bit_weights_on_model_save=lambda: True, **own):
            yield
    else:
        plugin = trainer.accelerator.state.fsdp_plugin
        with patched(plugin, state_dict_type=type(plugin.state_dict_type).FULL_STATE_DICT):
            yield


@contextmanager
def without_gathering(trainer: Any) -> Iterator[None]:
    """Lets `save_model` write all but the weights, which it takes for an empty state dict."""
    with ExitStack() as stack:
        stack.enter_context(patched(trainer.accelerator, get_state_dict=lambda *_, **__: {}))
        if trainer.is_deepspeed_enabled:
            stack.enter_context(patched(trainer.deepspeed, _zero3_consolidated_16bit_state_dict=lambda **_: {}))
        yield


@contextmanager
def without_loading_engine(trainer: Any) -> Iterator[None]:
    """Leaves the trained model's engine to us."""
    stock = trainer_module.deepspeed_load_checkpoint

    def unless_ours(engine: Any, *arguments: Any, **options: Any) -> None:
        if engine is not trainer.model_wrapped:
            stock(engine, *arguments, **options)

    with patched(trainer_module, deepspeed_load_checkpoint=unless_ours):
        yield


@contextmanager
def without_closing_deletion(trainer: Any) -> Iterator[None]:
    owner, name = versions.checkpoint_lister(trainer)
    with patched(owner, **{name: lambda *_, **__: []}):
        yield


@contextmanager
def saving_also_if(trainer: Any, is_due: Callable[[], bool]) -> Iterator[None]:
    """With `save_strategy="best"`, an evaluation that is not the best cancels whatever save was asked for."""
    stock = as_it_is(trainer, "_determine_best_metric")

    def should_save(*given: Any, **named: Any) -> Any:
        return stock(*given, **named) or (trainer.args.save_strategy == "best" and is_due())

    with patched(trainer, _determine_best_metric=should_save):
        yield


def after(target: Any, method: str, then: Callable[[], None]) -> AbstractContextManager[None]:
    stock = as_it_is(target, method)

    def call(*given: Any, **named: Any) -> Any:
        result = stock(*given, **named)
        then()
        return result

    return patched(target, **{method: call})


@contextmanager
def around_evaluations(
    trainer: Any, before: Callable[[], None], on_error: Callable[[BaseException, Any], None]
) -> Iterator[None]:
    """For those of the training loop. `before` runs once one is decided on, ahead of the script's own callbacks.

    `on_error` is also given the trial, and runs where Trainer would have gone on to save.
    """
    stock = as_it_is(trainer, "_evaluate")

    def evaluate(trial: Any = None, *rest: Any, **named: Any) -> Any:
        try:
            return stock(trial, *rest, **named)
        except BaseException as error:
            on_error(error, trial)
            raise

    def if_decided() -> None:
        if trainer.control.should_evaluate:
            before()

    with ExitStack() as stack:
        stack.enter_context(patched(trainer, _evaluate=evaluate))
        for flow in trainer.callback_handler.callbacks[:1]:
            if isinstance(flow, transformers.DefaultFlowCallback):
                stack.enter_context(after(flow, "on_step_end", if_decided))
                stack.enter_context(after(flow, "on_epoch_end", if_decided))
        yield


def completing_state(trainer: Any) -> AbstractContextManager[None]:
    """For a resume from a trainer_state.json that has only the step. The rest is as at the start of a run."""

    def complete() -> None:
        stateful = [
            each for each in (*trainer.callback_handler.callbacks, trainer.control) if hasattr(each, "from_state")
        ]
        trainer.state.stateful_callbacks = type(trainer.state)(stateful_callbacks=stateful).stateful_callbacks
        trainer.state.compute_steps(trainer.args, trainer.state.max_steps)

    return after(trainer.callback_handler, "on_train_begin", complete)


@contextmanager
def with_each_loader(trainer: Any, take: Callable[[Any], None]) -> Iterator[None]:
    """Hands over each loader that is prepared, such as an evaluation's, before it starts its workers."""
    stock = trainer.accelerator.prepare_data_loader

    def prepare(*given: Any, **named: Any) -> Any:
        take(loader := stock(*given, **named))
        return loader

    with patched(trainer.accelerator, prepare_data_loader=prepare):
        yield


@contextmanager
def deferring_sigterm_save(trainer: Any) -> Iterator[Callable[[], bool] | None]:
    """Yields a way to ask whether Trainer's own SIGTERM save is due, or None if that is switched off.

    Left to itself it strikes whenever one rank's timer says so, even before a step that DeepSpeed has already taken
    is counted. We make it at the step's end, on all ranks.
    """
    callback = next((c for c in trainer.callback_handler.callbacks if getattr(c, "jit_manager", None)), None)
    if callback is None:
        yield None
        return
    events = ("on_pre_optimizer_step", "on_step_begin", "on_step_end", "on_epoch_end")
    with patched(callback, **dict.fromkeys(events, lambda *_, **__: None)):
        yield lambda: bool(callback.jit_manager.is_checkpoint_requested)
    callback.jit_manager.is_checkpoint_requested = False


@contextmanager
def uploading_without(patterns: list[str]) -> Iterator[None]:
    """Keeps these files out of whatever Trainer pushes to the Hub."""

    def upload_folder(stock: Callable[..., Any], **options: Any) -> Any:
        return stock(**options | {"ignore_patterns": [*(options.get("ignore_patterns") or ()), *patterns]})

    owner = trainer_module.hf_api() if hasattr(trainer_module, "hf_api") else trainer_module  # As in transformers 4.
    same_client = {} if owner is trainer_module else {"hf_api": lambda: owner}
    with (
        patched(trainer_module, **same_client),
        patched(owner, upload_folder=partial(upload_folder, owner.upload_folder)),
    ):
        yield
