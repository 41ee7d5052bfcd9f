"""Reports the script's calls into the operating system before they take effect, through Python's audit events.

Python raises no event for a few calls, so we raise our own. For two libraries we do so from wrappers. For built-in
functions we do so from a profile function, which is installed only outside the training steps.
"""

import _posixsubprocess
import os
import posix
import signal
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache
from types import FrameType
from typing import Any

import safetensors
import torch

from accel_ckpt.hooks.attributes import replaced_everywhere
from accel_ckpt.hooks.audit import Listener, on_each_event
from accel_ckpt.hooks.forks import in_each_child

ENDS_OR_STARTS = "accel_ckpt.process"
"""The event for a call that ends this process or starts another."""
UNKNOWN_PATH = "accel_ckpt.unknown_path"
"""The event for a look at a path, as by `os.path.exists`. A profile function cannot see which path."""
TRAINS = "accel_ckpt.forward"
"""The event for a forward pass with gradients, or a backward pass."""
_BEGINS_A_MODULE = torch._C._get_tracing_state
"""The first built-in function that a call of any module runs. `len(tensor)` runs it too."""
_CALL_OF_A_MODULE = torch.nn.Module._call_impl.__code__
_UNAUDITED: dict[Any, str] = {
    **dict.fromkeys((os._exit, os.abort, signal.raise_signal, _posixsubprocess.fork_exec), ENDS_OR_STARTS),
    **dict.fromkeys((posix.stat, posix.lstat, posix.access), UNKNOWN_PATH),
    _BEGINS_A_MODULE: TRAINS,
    torch.autograd.Variable._execution_engine.run_backward: TRAINS,
}
_listeners: dict[str, Listener] = {}
_has_profiled = [False]


@contextmanager
def listening(events: Collection[str], listener: Listener) -> Iterator[None]:
    """One listener at a time. What it raises is raised by the call."""
    _add_audit_hook()
    _listeners.update(dict.fromkeys(events, listener))
    try:
        yield
    finally:
        for event in events:
            if _listeners.get(event) == listener:
                del _listeners[event]


@cache
def _add_audit_hook() -> None:
    from torch._dynamo.eval_frame import skip_code

    for function in (_on_event, _on_call):  # Else torch.compile would trace them as a part of the model.
        skip_code(function.__code__)
    on_each_event(_on_event)
    in_each_child(stop_auditing_builtins)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    listener = _listeners.get(event)
    if listener:
        listener(event, arguments)


@contextmanager
def auditing_libraries() -> Iterator[None]:
    stock_open, stock_destroy = safetensors.safe_open, torch.distributed.destroy_process_group

    def safe_open(filename: Any, *given: Any, **named: Any) -> Any:
        _on_event("open", (filename, "r", os.O_RDONLY))
        return stock_open(filename, *given, **named)

    def destroy_process_group(*given: Any, **named: Any) -> Any:
        _on_event(ENDS_OR_STARTS, ("destroy_process_group",))
        return stock_destroy(*given, **named)

    with (
        replaced_everywhere("safe_open", stock_open, safe_open),
        replaced_everywhere("destroy_process_group", stock_destroy, destroy_process_group),
    ):
        yield


def audit_builtins() -> bool:
    """Reports this thread's calls of built-in functions until it trains again. False if it cannot: under a profiler."""
    if sys.getprofile() not in (None, _on_call):
        return False
    sys.setprofile(_on_call)
    _has_profiled[0] = False
    os.getpid()  # A test call. Nothing is profiled in a signal handler that has interrupted an audit or profile hook.
    return _has_profiled[0]


def stop_auditing_builtins() -> None:
    if sys.getprofile() is _on_call:
        sys.setprofile(None)


def _on_call(caller: FrameType, kind: str, function: Any) -> None:
    if kind != "c_call":
        return
    _has_profiled[0] = True
    event = _UNAUDITED.get(function)
    if function is _BEGINS_A_MODULE and not (caller.f_code is _CALL_OF_A_MODULE and torch.is_grad_enabled()):
        event = None
    if event:
        _on_event(event, (function.__name__,))
    if event == TRAINS or not _listeners:
        sys.setprofile(None)
