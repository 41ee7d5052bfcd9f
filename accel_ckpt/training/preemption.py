"""Signals that ask for a save: SIGUSR1, and SIGTERM, which also ends the job."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

import psutil

from accel_ckpt.training import loader_workers, script_handlers
from accel_ckpt.training.cluster import watchdog
from accel_ckpt.training.log import logger

TERMINATED_STATUS = 128 + signal.SIGTERM
_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
_LEAST_PATIENCE_SECONDS = 10.0
_SLOW_CALL_SECONDS = 60.0
"""Giving up on a call that is only slow would cost the save."""
_forking = threading.local()


class Preemption:
    def __init__(self, on_terminate: Callable[[], None], before_exit: Callable[[], object]) -> None:
        """`before_exit` runs on another thread, if the main thread does not end the process after SIGTERM."""
        self.save_requested = self.has_had_sigterm = self.watching = False
        self._ends_job = True
        self._on_terminate, self._before_exit = on_terminate, before_exit
        self._earlier: dict[int, Any] = {}
        self._owner = os.getpid()
        self._asked: float | None = None
        """When `watch_while_asked` was last called."""
        self._longest_gap, self._save_lock = 0.0, threading.RLock()

    @property
    def terminated(self) -> bool:
        return self.has_had_sigterm and self._ends_job

    def watch(self, signals: Iterable[int] = _SIGNALS, ends_job: bool = True) -> None:
        """Unless it `ends_job`, SIGTERM only asks for a save."""
        self.watching, self._asked, self._ends_job = True, None, ends_job
        if threading.current_thread() is not threading.main_thread():
            logger.warning("Python gives signals only to the main thread, so SIGTERM and SIGUSR1 will not save.")
        else:
            self._earlier |= {n: signal.signal(n, self._handle) for n in signals if n not in self._earlier}

    def watch_while_asked(self) -> None:
        """For a job that does not say when its loop ends. It leaves a signal to the script's own handler, if any.

        SIGTERM still ends the process if no save follows it.
        """
        if self._asked is not None:
            self._longest_gap = max(self._longest_gap, time.monotonic() - self._asked)
        elif self.watching:
            return
        else:
            self.watch(number for number in _SIGNALS if signal.getsignal(number) == signal.SIG_DFL)
        self._asked = time.monotonic()

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Keeps `watch_while_asked` from ending the process in the block."""
        with self._save_lock:
            yield

    def _exit_unless_saved(self) -> None:
        time.sleep(seconds := max(_LEAST_PATIENCE_SECONDS, 3 * self._longest_gap))
        with self._save_lock:
            if self._asked is not None:  # Else a save has come, and the job is ending by itself.
                self._exit(f"SIGTERM came {seconds:.0f} s ago, and save_if_due has not saved since.")

    def _exit_if_stuck(self) -> None:
        """A pool or a queue waits for ever for a process that SIGTERM has ended, in a step or at exit."""
        used, since, signalled = -1.0, time.monotonic(), time.time()
        while True:
            time.sleep(0.5)
            before, used = used, watchdog.cpu_seconds(threading.main_thread())
            if used - before > 0.01:  # A signal's handler takes less.
                since = time.monotonic()
            if (seconds := time.monotonic() - since) > _LEAST_PATIENCE_SECONDS and (call := _multiprocessing_call()):
                is_closing_a_pool = call.f_code.co_name == "_help_stuff_finish"  # It waits for a dead worker's lock.
                is_overdue = self.watching and seconds > _SLOW_CALL_SECONDS
                if is_closing_a_pool or (is_overdue and _has_lost_a_child(signalled)):
                    self._exit(f"the script has waited {seconds:.0f} s for a process that SIGTERM may have ended.")

    def _exit(self, reason: str) -> None:
        try:
            logger.warning(f"Exiting: {reason}")
            self._before_exit()
            for child in (child for child in multiprocessing.active_children() if child.daemon):
                child.terminate()  # As an orderly exit does.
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
            self.has_had_sigterm |= number == signal.SIGTERM
            if number == signal.SIGTERM and self._ends_job:
                loader_workers.overlook_deaths()
                self._on_terminate()
                threading.Thread(target=self._exit_if_stuck, daemon=True).start()
                if self._asked is not None:
                    threading.Thread(target=self._exit_unless_saved, daemon=True).start()
        elif number == signal.SIGTERM and not callable(earlier):  # In a forked child, from the script's handler.
            os._exit(TERMINATED_STATUS)
        if callable(earlier):
            script_handlers.run(earlier, number, frame)


def _multiprocessing_call() -> FrameType | None:
    """The call in which the main thread is waiting, if it is multiprocessing's, or that of the copy in `datasets`."""
    frames = watchdog.innermost_frames(threading.main_thread(), 6)
    frame = next((each for each in frames if _package_of(each) not in ("threading", "selectors", "queue")), None)
    return frame if frame and _package_of(frame) in ("multiprocessing", "multiprocess") else None


def _has_lost_a_child(since: float) -> bool:
    """It is still a zombie, or a pool has replaced it. A process's time of birth is known to a second."""
    with suppress(psutil.NoSuchProcess):
        children = psutil.Process().children()
        return any(child.status() == psutil.STATUS_ZOMBIE or child.create_time() > since - 2 for child in children)
    return True


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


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
