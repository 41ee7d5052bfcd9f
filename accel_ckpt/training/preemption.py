"""Signals that ask for a save: SIGUSR1, and SIGTERM, which also ends the job."""

import os
import signal
import threading
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from accel_ckpt.training.log import logger

TERMINATED_STATUS = 128 + signal.SIGTERM


class Preemption:
    def __init__(self, on_terminate: Callable[[], None]) -> None:
        self.save_requested = self.terminated = self.watching = False
        self._on_terminate = on_terminate
        self._earlier: dict[int, Any] = {}
        self._owner = os.getpid()

    def watch(self, signals: Iterable[int] = (signal.SIGTERM, signal.SIGUSR1)) -> None:
        self.watching = True
        if threading.current_thread() is not threading.main_thread():
            logger.warning("Python gives signals only to the main thread, so SIGTERM and SIGUSR1 will not save.")
        elif not self._earlier:
            self._earlier = {number: signal.signal(number, self._handle) for number in signals}

    def stop(self) -> None:
        self.watching = False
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
        elif number == signal.SIGTERM and not callable(earlier):  # A forked child, which must stay stoppable.
            os._exit(TERMINATED_STATUS)
        if callable(earlier):
            earlier(number, frame)

    def shield(self, *loaders: Any) -> None:
        """Schedulers signal every process of a job, and torch raises in the rank if one of its workers dies."""
        for base in (getattr(loader, "base_dataloader", loader) for loader in loaders):
            if self.watching and hasattr(base, "worker_init_fn") and not isinstance(base.worker_init_fn, _Shielded):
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
