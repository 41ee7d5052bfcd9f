"""Signals that ask for a save: SIGUSR1, and SIGTERM, which also ends the job."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from accel_ckpt.training.log import logger

TERMINATED_STATUS = 128 + signal.SIGTERM
_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
_LEAST_PATIENCE_SECONDS = 10.0
_forking = threading.local()


class Preemption:
    def __init__(self, on_terminate: Callable[[], None]) -> None:
        self.save_requested = self.terminated = self.watching = False
        self._on_terminate = on_terminate
        self._earlier: dict[int, Any] = {}
        self._owner = os.getpid()
        self._asked: float | None = None
        """When `watch_while_asked` was last called."""
        self._longest_gap, self._save_lock = 0.0, threading.RLock()
        self._before_exit: Callable[[], object] = lambda: None

    def watch(self, signals: Iterable[int] = _SIGNALS) -> None:
        self.watching, self._asked = True, None
        if threading.current_thread() is not threading.main_thread():
            logger.warning("Python gives signals only to the main thread, so SIGTERM and SIGUSR1 will not save.")
        else:
            self._earlier |= {n: signal.signal(n, self._handle) for n in signals if n not in self._earlier}

    def watch_while_asked(self, before_exit: Callable[[], object]) -> None:
        """For a job that does not say when its loop ends. It leaves a signal to the script's own handler, if any.

        SIGTERM still ends the process if no save follows it, after `before_exit`.
        """
        if self._asked is not None:
            self._longest_gap = max(self._longest_gap, time.monotonic() - self._asked)
        elif self.watching:
            return
        else:
            self.watch(number for number in _SIGNALS if signal.getsignal(number) == signal.SIG_DFL)
        self._asked, self._before_exit = time.monotonic(), before_exit

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Keeps `watch_while_asked` from ending the process in the block."""
        with self._save_lock:
            yield

    def _exit_unless_saved(self) -> None:
        time.sleep(seconds := max(_LEAST_PATIENCE_SECONDS, 3 * self._longest_gap))
        with self._save_lock:
            if self._asked is not None:  # Else a save has come, and the job is ending by itself.
                try:
                    logger.warning(f"Exiting: SIGTERM came {seconds:.0f} s ago, and save_if_due has not saved since.")
                    self._before_exit()
                finally:
                    os._exit(TERMINATED_STATUS)

    def stop(self) -> None:
        self.watching, self._asked = False, None
        for number, handler in self._earlier.items():
            if signal.getsignal(number) == self._handle:  # Or the user has since installed one of their own.
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
        self._earlier = {}

    def _handle(self, number: int, frame: FrameType | None) -> None:
        earlier = self._earlier.get(number)
        if os.getpid() == self._owner:
            self.save_requested = True
            if number == signal.SIGTERM:
                self.terminated = True
                self._on_terminate()
                if self._asked is not None:
                    threading.Thread(target=self._exit_unless_saved, daemon=True).start()
        elif number == signal.SIGTERM and not callable(earlier):  # In a forked child, from the script's handler.
            os._exit(TERMINATED_STATUS)
        if callable(earlier):
            earlier(number, frame)


def _block_for_fork() -> None:
    """Python forgets a signal that reaches a child just after the fork."""
    is_ours = _owner_of(signal.getsignal(signal.SIGTERM)) is not None
    _forking.has_blocked = is_ours and signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _unblock() -> None:
    if getattr(_forking, "has_blocked", False):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def _restore_in_child() -> None:
    """A handler runs only between bytecodes, so with ours a pool's process could outlive its `terminate()`."""
    while owner := _owner_of(signal.getsignal(signal.SIGTERM)):
        signal.signal(signal.SIGTERM, owner._earlier.pop(signal.SIGTERM, None) or signal.SIG_DFL)
    _unblock()


def _owner_of(handler: object) -> Preemption | None:
    return owner if isinstance(owner := getattr(handler, "__self__", None), Preemption) else None


os.register_at_fork(before=_block_for_fork, after_in_parent=_unblock, after_in_child=_restore_in_child)
