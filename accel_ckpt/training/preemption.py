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
        elif number == signal.SIGTERM and not callable(earlier):  # A forked child, which must stay stoppable.
            os._exit(TERMINATED_STATUS)
        if callable(earlier):
            earlier(number, frame)

    def shield(self, *loaders: Any) -> None:
        """Schedulers signal every process of a job, and torch raises in the rank if one of its workers dies."""
        for base in (getattr(loader, "base_dataloader", loader) for loader in loaders):
            if hasattr(base, "worker_init_fn") and not isinstance(base.worker_init_fn, _Shielded):
                base.worker_init_fn = _Shielded(base.worker_init_fn)


class _Shielded:
    """Starts a loader worker that heeds SIGTERM only from its own rank."""

    def __init__(self, initialize: Callable[[int], None] | None) -> None:
        self._initialize = initialize

    def __call__(self, worker: int) -> None:
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        if hasattr(signal, "sigwaitinfo"):
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            signal.signal(signal.SIGTERM, lambda *_: None)  # For threads that already run, and do not block it.
            threading.Thread(target=_exit_when_told_by, args=(os.getppid(),), daemon=True).start()
        if self._initialize:
            self._initialize(worker)


def _exit_when_told_by(parent: int) -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
        continue
    os._exit(0)
