"""Stand-ins for the methods of DeepSpeed's engine. Each is given the options, and the method that it replaces."""

import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from accel_ckpt import vitals
from accel_ckpt.errors import CheckpointError, UnsupportedError
from accel_ckpt.hooks.attributes import patched
from accel_ckpt.launch import adoption
from accel_ckpt.launch.tag_manager import TagManager
from accel_ckpt.training.backends.deepspeed.internals.optimizers import COUNTERS
from accel_ckpt.training.cluster import ranks
from accel_ckpt.training.config import Config
from accel_ckpt.training.found.modules import note_prepared
from accel_ckpt.training.frontends.attachment import attach, attached_to

Stock = Callable[..., Any]
trainers = weakref.WeakSet[Any]()
"""Their engines are saved and loaded by the callback."""
_is_left_alone = ContextVar("accel_ckpt leaves engines alone", default=False)


@contextmanager
def left_alone() -> Iterator[None]:
    """Around a save or a load that Accelerate makes as it would without us."""
    token = _is_left_alone.set(True)
    try:
        yield
    finally:
        _is_left_alone.reset(token)


def init(config: Config, stock: Stock, engine: Any, /, *arguments: Any, **named: Any) -> None:
    stock(*arguments, **named)
    adoption.begin(config)
    note_prepared(engine)


def save_checkpoint(config: Config, stock: Stock, engine: Any, /, *arguments: Any, **named: Any) -> Any:
    if manager := _manager(config, engine):
        adoption.warn_if_starting_over()
        with patched(engine, save_checkpoint=stock):  # A subclass's method is running already.
            return _save(manager, engine, *arguments, **named)
    return stock(*arguments, **named)


def _save(
    manager: TagManager,
    engine: Any,
    /,
    save_dir: Any,
    tag: Any = None,
    client_state: Any = None,
    save_latest: bool = True,
    exclude_frozen_parameters: bool = False,
    **options: Any,
) -> Any:
    name = f"global_step{engine.global_steps}" if tag is None else str(tag)
    client_state = client_state or {}
    options |= {"client_state": client_state, "save_latest": save_latest}
    options |= {"exclude_frozen_parameters": exclude_frozen_parameters}
    if not (save_dir and _is_a_folders_name(name)):
        adoption.warn(f"The tag '{name}' is not the name of a folder in `save_dir`, so DeepSpeed saves it by itself.")
        return engine.save_checkpoint(save_dir, tag, **options)
    for counter in client_state.keys() & set(COUNTERS):
        if client_state[counter] != getattr(engine, counter):  # No load could be proved.
            adoption.warn(f"`client_state` replaces the engine's `{counter}`, so DeepSpeed saves it. Rename that key.")
            return engine.save_checkpoint(save_dir, tag, **options)
    manager.save_tag(save_dir, name, options)
    return True


def load_checkpoint(config: Config, stock: Stock, engine: Any, /, *arguments: Any, **named: Any) -> Any:
    if manager := _manager(config, engine):
        vitals.tell(has_loaded=True)
        with patched(engine, load_checkpoint=stock):
            if loaded := _load(manager, engine, *arguments, **named):
                return loaded
    return stock(*arguments, **named)


def _load(
    manager: TagManager,
    engine: Any,
    /,
    load_dir: Any,
    tag: Any = None,
    load_module_strict: bool = True,
    load_optimizer_states: bool = True,
    load_lr_scheduler_states: bool = True,
    load_module_only: bool = False,
    custom_load_fn: Any = None,
    **options: Any,
) -> tuple[str, dict[str, Any]] | None:
    """None where DeepSpeed is to load it, or to say that there is nothing to load."""
    manager.wait_for_writing()
    name = None if tag is None else str(tag)
    if custom_load_fn or engine.load_universal_checkpoint() or not (name is None or _is_a_folders_name(name)):
        return None
    options |= {"load_module_strict": load_module_strict, "load_optimizer_states": load_optimizer_states}
    options |= {"load_lr_scheduler_states": load_lr_scheduler_states, "load_module_only": load_module_only}
    try:
        plan = manager.plan_tag(load_dir, name, options)
    except UnsupportedError as error:
        adoption.warn(f"DeepSpeed loads {load_dir} by itself, without accel_ckpt's checks. {error}")
        return None
    return manager.load_tag(plan, load_dir) if plan else None


def _is_a_folders_name(tag: str) -> bool:
    return tag not in ("", ".", "..") and os.sep not in tag


def _manager(config: Config, engine: Any) -> TagManager | None:
    """None for a call that is part of another save or load, and where accel_ckpt cannot serve the job."""
    if ranks.is_in_a_meeting():  # A manager or the callback is saving or loading it.
        return None
    if _is_left_alone.get() or any(trainer.model_wrapped is engine for trainer in trainers):
        return None
    if attached_to(engine) is None:
        try:
            attach(engine, TagManager(engine, adoption.for_own_saves(config)))
        except CheckpointError as error:
            adoption.warn_of_stock(error)
    manager: TagManager | None = attached_to(engine)
    return manager
