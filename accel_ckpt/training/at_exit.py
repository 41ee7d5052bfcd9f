"""Work that must end before the process does, and failures that must show in its exit status."""

import atexit
import concurrent.futures.thread  # noqa: F401  Its exit hook is registered before ours, and so runs after it.
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from accel_ckpt.training.log import logger

CAN_START_THREADS = not (3, 12) <= sys.version_info < (3, 12, 3)
"""Whether work that outlives the script may start threads."""
_callbacks: list[Callable[[], None]] = []
_failed, _has_ended = threading.Event(), threading.Event()


def before_exit(callback: Callable[[], None], first: bool = False) -> None:
    """Calls it once when this process ends, while thread pools still work. If it raises, the exit status is 1."""
    if callback not in _callbacks:
        _callbacks.insert(0 if first else len(_callbacks), callback)
    if _has_ended.is_set():  # Training goes on in a thread that has outlived the script, so nobody would wait.
        _run_callbacks()


def fail_at_exit(message: str) -> None:
    """Logs the message now, and makes the exit status 1."""
    logger.error(message)
    _failed.set()


def _run_callbacks() -> None:
    while _callbacks:
        try:
            _callbacks.pop(0)()
        except Exception as error:
            fail_at_exit(str(error))


def _set_status() -> None:
    if _failed.is_set():
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):  # A closed stream must not cost the status.
                stream.flush()
        os._exit(1)  # Raising here would leave the exit status at 0.


def _at_the_scripts_end() -> None:
    _run_callbacks()
    _has_ended.set()
    _run_callbacks()


threading._register_atexit(_at_the_scripts_end)  # type: ignore[attr-defined]
atexit.register(_set_status)
os.register_at_fork(after_in_child=_callbacks.clear)
os.register_at_fork(after_in_child=_failed.clear)
