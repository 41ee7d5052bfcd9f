"""Listens for signals without taking them from the script, and defers the script's own handlers during a save."""

import ctypes
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from types import FrameType
from typing import Any

_OFTEN_HANDLED = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT, signal.SIGHUP)
_deferred: dict[int, list[tuple[Any, int, FrameType | None]]] = {}
"""By process, while it saves: the calls of the script's handlers that are waiting for the save's end."""
_forking = threading.local()


class _Handler:
    """Calls the listener, and then the handler that was installed before, unless the listener has returned True."""

    def __init__(self, number: int, listener: Callable[[int], bool | None] | None) -> None:
        self.listener, self.is_active, self._process = listener, True, os.getpid()
        self.earlier = signal.getsignal(number) or signal.SIG_DFL
        self.action_in_c = _action_in_c(number)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.listener and self.is_active and os.getpid() == self._process:
            if self.listener(number):
                return
        elif not callable(self.earlier):
            self.uninstall(number)
            signal.raise_signal(number)
        if isinstance(self.earlier, _Handler):
            self.earlier(number, frame)
        elif callable(self.earlier):
            _call_or_defer(self.earlier, number, frame)

    def uninstall(self, number: int) -> None:
        signal.signal(number, self.earlier)
        if self.action_in_c:
            ctypes.CDLL(None).sigaction(number, self.action_in_c, None)


def _action_in_c(number: int) -> ctypes.Array[ctypes.c_void_p] | None:
    """The `struct sigaction` of a handler that Python does not know of, such as `faulthandler`'s. Else None."""
    action = (ctypes.c_void_p * 32)()
    ctypes.CDLL(None).sigaction(number, None, action)
    has_handler = (action[0] or 0) > signal.SIG_IGN  # The struct begins with the handler's address.
    return action if has_handler and not callable(signal.getsignal(number)) else None


def _call_or_defer(handler: Any, number: int, frame: FrameType | None) -> None:
    waiting = _deferred.get(os.getpid())
    if waiting is None:
        handler(number, frame)
    elif all(number != other for _, other, _ in waiting):
        waiting.append((handler, number, frame))


def can_listen() -> bool:
    """Python gives signals to the main thread alone."""
    return threading.current_thread() is threading.main_thread()


def of_script(number: int) -> Any:
    """What the script, or one of its libraries, has set: a handler, SIG_IGN or SIG_DFL."""
    handler = signal.getsignal(number)
    while isinstance(handler, _Handler):
        handler = handler.earlier
    return handler


@contextmanager
def listening(number: int, listener: Callable[[int], bool | None] | None) -> Iterator[None]:
    """The script's own handler still runs, and a signal that it ignores stays ignored.

    We cannot pass a signal on to a handler in C, so we take only SIGTERM from one, as the job is then ending.
    """
    if of_script(number) is signal.SIG_IGN or (number != signal.SIGTERM and _action_in_c(number)):
        yield
        return
    _guard_forks()
    handler = _Handler(number, listener)
    signal.signal(number, handler)
    try:
        yield
    finally:
        handler.is_active = False
        if can_listen():  # Else, as under a handler that the script has set since, ours only passes signals on.
            _uninstall_while(number, lambda each: not each.is_active)


def _uninstall_while(number: int, condition: Callable[[_Handler], bool]) -> None:
    while isinstance(handler := signal.getsignal(number), _Handler) and condition(handler):
        handler.uninstall(number)


@contextmanager
def held() -> Iterator[None]:
    """Defers the script's handlers until the block ends. A save inside a save would mix up the ranks' messages."""
    if not can_listen() or os.getpid() in _deferred:
        yield
        return
    try:
        _deferred[os.getpid()] = []
        with ExitStack() as stack:
            for number in _OFTEN_HANDLED:
                handler = of_script(number)
                if callable(handler) and handler is not signal.default_int_handler:
                    stack.enter_context(listening(number, None))
            yield
    finally:
        with ExitStack() as stack:  # Each gets its turn, even if another raises.
            for call in _deferred.pop(os.getpid()):
                stack.callback(_call_or_defer, *call)


def interrupt_main_thread() -> None:
    """As Ctrl-C does."""
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)


def overlook_dead_workers() -> None:
    """For a process that is about to end. torch raises from its handler when a loader's worker has been killed."""
    is_torchs = getattr(signal.getsignal(signal.SIGCHLD), "__module__", "").startswith("torch.")
    if is_torchs and can_listen():
        signal.signal(signal.SIGCHLD, lambda *_: None)


def outlive_sigterm(must_end: Callable[[], bool]) -> None:
    """In a loader's worker. Blocking the signal would not do: the worker's own subprocesses would inherit that."""

    def exit_if_due(*_: object) -> None:
        if must_end():
            os._exit(0)

    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    numbers = [signal.SIGTERM]
    if of_script(signal.SIGINT) is signal.default_int_handler:  # A terminal sends Ctrl-C to the workers too.
        numbers.append(signal.SIGINT)
    for number in numbers:
        signal.signal(number, exit_if_due)
        signal.siginterrupt(number, False)


@cache
def _guard_forks() -> None:
    os.register_at_fork(before=_block_for_fork, after_in_parent=_unblock, after_in_child=_restore_in_child)


def _block_for_fork() -> None:
    """Blocks SIGTERM for the length of a fork, since Python forgets a signal that reaches a child just after it."""
    is_ours = isinstance(signal.getsignal(signal.SIGTERM), _Handler)
    _forking.has_blocked = False
    if is_ours:
        blocked_before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        _forking.has_blocked = signal.SIGTERM not in blocked_before


def _unblock() -> None:
    if getattr(_forking, "has_blocked", False):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def _restore_in_child() -> None:
    """A handler runs only between bytecodes, so with ours a pool's process could outlive its `terminate()`."""
    _uninstall_while(signal.SIGTERM, lambda _: True)
    _unblock()
