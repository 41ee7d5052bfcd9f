"""Work that must end before the process does, and failures that must show in its exit status."""

import atexit
import logging
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import NoReturn

from accel_ckpt.hooks.forks import in_each_child

CAN_START_THREADS = not (3, 12) <= sys.version_info < (3, 12, 3)
"""Whether work that outlives the script may start threads."""
_callbacks: list[Callable[[], None]] = []
_has_ended = threading.Event()


def is_ending() -> bool:
    """Whether the script's last line has run. Its other threads and its `atexit` functions come after that."""
    return bool(threading._SHUTTING_DOWN)  # type: ignore[attr-defined]


def has_raised() -> bool:
    """Whether an uncaught exception has reached the top of the script."""
    return hasattr(sys, "last_value")


def before_exit(callback: Callable[[], None], first: bool = False) -> None:
    """Calls it once when the script ends, while thread pools still work. If it raises, the exit status is 1."""
    if callback not in _callbacks:
        _callbacks.insert(0 if first else len(_callbacks), callback)
    is_registered = _register.cache_info().currsize > 0
    is_too_late = _has_ended.is_set() or (is_ending() and not is_registered)
    if is_too_late or multiprocessing.current_process().daemon:  # A pool terminates its processes.
        _run_callbacks()
    else:
        _register()


def cancel(callback: Callable[[], None]) -> None:
    with suppress(ValueError):  # It is running, or has run.
        _callbacks.remove(callback)


def last_of_all(callback: Callable[[], None]) -> None:
    """Calls it once the script's own threads have ended."""
    atexit.register(callback)


def at_once(status: int) -> NoReturn:
    """For a process whose main thread cannot end it."""
    os._exit(status)


@cache
def _register() -> None:
    import_module("concurrent.futures.thread")  # Its exit hook is registered before ours, and so runs after it.
    threading._register_atexit(_at_the_scripts_end)  # type: ignore[attr-defined]
    in_each_child(_callbacks.clear)


def _at_the_scripts_end() -> None:
    _run_callbacks()
    _has_ended.set()
    _run_callbacks()  # Another thread may have added one just before that.


def _run_callbacks() -> None:
    has_failed = False
    while _callbacks:
        try:
            _callbacks.pop(0)()
        except Exception as error:
            logging.getLogger("accel_ckpt").error(str(error))
            has_failed = True
    if has_failed and multiprocessing.parent_process() and is_ending():  # Such a process runs no `atexit` function.
        _exit_with_failure()
    elif has_failed:
        atexit.register(_run_the_others_and_fail)


def _run_the_others_and_fail() -> None:
    """Registered last, so `atexit` runs it first. It has to exit by itself: raising would leave the status at 0."""
    atexit.unregister(_run_the_others_and_fail)
    atexit._run_exitfuncs()
    _exit_with_failure()


def _exit_with_failure() -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):  # A closed stream must not cost the status.
            stream.flush()
    at_once(1)
