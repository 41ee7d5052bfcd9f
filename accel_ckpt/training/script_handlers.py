"""A script's own signal handlers, which often save and then end the process."""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial, wraps
from types import FrameType
from typing import Any

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT, signal.SIGHUP)
_put_off: dict[int, dict[int, Any]] = {}
"""By process, while it saves: the handler of each signal that has come."""
_replaced: set[object] = set()


def of_script(number: int) -> Any:
    """The handler that the script, or one of its libraries, has set. Else None."""
    handler = signal.getsignal(number)
    is_ours = str(getattr(handler, "__module__", "")).startswith("accel_ckpt.")
    return handler if callable(handler) and handler is not signal.default_int_handler and not is_ours else None


def is_running() -> bool:
    """Whether a handler has made this call."""
    codes = _replaced | {_code_of(handler) for handler in (run, *map(of_script, signal.valid_signals()))}
    is_ignoring = signal.SIG_IGN in map(signal.getsignal, (signal.SIGTERM, signal.SIGUSR1))  # As a handler may set.
    return is_ignoring or any(frame.f_code in codes for frame, _ in traceback.walk_stack(sys._getframe()))


@cache
def remember_replaced() -> None:
    """For `is_running`: many a handler first takes itself off, so as not to be entered twice."""

    @wraps(stock := signal.signal)
    def replace(*given: Any, **named: Any) -> Any:
        _replaced.add(_code_of(handler := stock(*given, **named)))
        return handler

    signal.signal = replace


def _code_of(handler: Any) -> object:
    function = handler.func if isinstance(handler, partial) else handler
    method = type(function).__call__ if callable(function) else None
    return getattr(function, "__code__", None) or getattr(method, "__code__", None)


def run(handler: Any, number: int, frame: FrameType | None) -> None:
    """Now, or after the save that is going on."""
    if (waiting := _put_off.get(os.getpid())) is None:
        handler(number, frame)
    else:
        waiting[number] = handler


@contextmanager
def held() -> Iterator[None]:
    """Handlers wait for the block, since a save inside a save would mix up the ranks' messages."""
    if threading.current_thread() is not threading.main_thread() or os.getpid() in _put_off:
        yield
        return
    handlers: dict[int, Any] = {number: handler for number in _SIGNALS if (handler := of_script(number))}

    def put_off(number: int, frame: FrameType | None) -> None:
        run(handlers[number], number, frame)

    try:
        _put_off[os.getpid()] = {}
        for number in handlers:
            signal.signal(number, put_off)
        yield
    finally:
        for number, handler in handlers.items():
            if signal.getsignal(number) is put_off:
                signal.signal(number, handler)
        with ExitStack() as stack:  # Each gets its turn, even if another raises.
            for number, handler in _put_off.pop(os.getpid()).items():
                stack.callback(run, handler, number, sys._getframe())
