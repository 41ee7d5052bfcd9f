"""Signals that ask for a save: SIGUSR1, and SIGTERM and the first Ctrl-C, which also end the job."""

import multiprocessing
import signal
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import psutil
from torch.distributed import is_torchelastic_launched

from accel_ckpt.hooks import exit, output, signals
from accel_ckpt.hooks.lifetime import Hook
from accel_ckpt.training.cluster.ranks import own_rank
from accel_ckpt.training.log import logger

TERMINATED_STATUS = 128 + signal.SIGTERM
_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
_LEAST_PATIENCE_SECONDS = 10.0
_SLOW_CALL_SECONDS = 60.0
"""Giving up on a call that is only slow would cost the save."""


class Preemption:
    def __init__(self, on_terminate: Callable[[], None], before_exit: Callable[[], object]) -> None:
        """`before_exit` runs on another thread, if the main thread does not end the process after SIGTERM."""
        self.save_requested = self.has_had_sigterm = self.watching = False
        self.is_save_put_off = False
        """Set by each step that postpones the requested save. It renews the time that the job has for that save."""
        self.is_interrupted = False
        """Whether a KeyboardInterrupt is being held back for a save."""
        self._ends_job, self._takes_ctrl_c = True, False
        self._on_terminate, self._before_exit = on_terminate, before_exit
        self._hooks: dict[int, Hook] = {}
        self._exits_without_a_save = False
        """Whether a signal ends the process after a while even if no save follows. See `watch_while_asked`."""
        self._last_step = 0.0
        self._longest_gap = 0.0
        """The most seconds between two steps."""
        self._save_lock = threading.RLock()

    @property
    def terminated(self) -> bool:
        return self.has_had_sigterm and self._ends_job

    def watch(self, numbers: Iterable[int] = _SIGNALS, ends_job: bool = True) -> None:
        """Installs the handlers. Without `ends_job`, SIGTERM only asks for a save."""
        self.watching, self._exits_without_a_save, self._ends_job = True, False, ends_job
        if not signals.can_listen():
            logger.warning("Python gives signals only to the main thread, so SIGTERM and SIGUSR1 will not save.")
            return
        for number in set(numbers) - self._hooks.keys():
            self._hooks[number] = Hook(signals.listening(number, partial(Preemption._handle, weakref.proxy(self))))

    def watch_while_asked(self) -> None:
        """As `watch`, for a job that does not say when its loop ends. A signal that the script handles is left to it.

        The loop may have ended already, so SIGTERM still ends the process if no save follows it.
        """
        if not self.watching:
            self.watch(number for number in _SIGNALS if signals.of_script(number) is signal.SIG_DFL)
            self._exits_without_a_save, self._last_step = True, time.monotonic()

    def note_step(self) -> None:
        """Measures the time between steps. A save can only follow a step, so a signal is given the time of a few."""
        now = time.monotonic()
        if self._exits_without_a_save:
            self._longest_gap, self._last_step = max(self._longest_gap, now - self._last_step), now
        self._takes_ctrl_c = self.watching and not self.is_interrupted
        if self._takes_ctrl_c and signal.SIGINT not in self._hooks:
            self._watch_ctrl_c()

    def _watch_ctrl_c(self) -> None:
        """From the first step on, since there is nothing to save before. A script's own handler decides by itself."""
        if signals.can_listen() and signals.of_script(signal.SIGINT) is signal.default_int_handler:
            listener = partial(Preemption._handle_ctrl_c, weakref.proxy(self))
            self._hooks[signal.SIGINT] = Hook(signals.listening(signal.SIGINT, listener))

    def stop_taking_ctrl_c(self) -> None:
        if self.is_interrupted:
            self.save_requested = False
        self.is_interrupted = self._takes_ctrl_c = False

    def stop(self) -> None:
        self.watching, self._exits_without_a_save, self._hooks = False, False, {}

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Keeps `watch_while_asked` from ending the process in the block."""
        with self._save_lock:
            yield

    def _handle(self, number: int) -> None:
        # torchrun passes a second Ctrl-C on as SIGTERM. `deepspeed` sends that right after the first.
        if number == signal.SIGTERM and self.is_interrupted and is_torchelastic_launched():
            self.stop_taking_ctrl_c()
            raise KeyboardInterrupt
        self.save_requested = True
        if number != signal.SIGTERM:
            return
        self.has_had_sigterm = True
        if self._ends_job:
            signals.overlook_dead_workers()  # SIGTERM ends the loader workers that started before we shielded them.
            output.discard_if_unread()
            self._on_terminate()
            threading.Thread(target=self._exit_if_stuck, name="accel_ckpt exit", daemon=True).start()
            if self._exits_without_a_save:
                threading.Thread(target=self._exit_unless_saved, name="accel_ckpt exit", daemon=True).start()

    def _handle_ctrl_c(self, _: int) -> bool:
        """Returns whether the KeyboardInterrupt is held back for a save. Only the first one is."""
        is_first, self._takes_ctrl_c = self._takes_ctrl_c, False
        self.is_interrupted = self.save_requested = is_first
        if is_first:  # A handler must not log: it may have interrupted a write to the same stream.
            output.discard_if_unread()
            threading.Thread(target=self._interrupt_unless_saved, name="accel_ckpt exit", daemon=True).start()
        return is_first

    def _interrupt_unless_saved(self) -> None:
        if own_rank() == 0:
            logger.warning("Ctrl-C: saving after this step, and then stopping. Press it again to stop at once.")
        if self._exits_without_a_save:
            self._give_time_for_a_save()
            with self._save_lock:
                if self.is_interrupted:
                    signals.interrupt_main_thread()

    def _give_time_for_a_save(self) -> float:
        """Sleeps for the time of a few steps, and again if a step has postponed the save. Returns that time."""
        while True:
            seconds = max(_LEAST_PATIENCE_SECONDS, 3 * self._longest_gap)
            time.sleep(seconds)
            if not self.is_save_put_off:
                return seconds
            self.is_save_put_off = False

    def _exit_unless_saved(self) -> None:
        seconds = self._give_time_for_a_save()
        with self._save_lock:
            if self._exits_without_a_save:  # Else a save has come, and the job is ending by itself.
                self._exit(f"SIGTERM came {seconds:.0f} s ago or more, and save_if_due has not saved since.")

    def _exit_if_stuck(self) -> None:
        """Ends the process if it waits for a child that SIGTERM has ended. A pool or a queue would wait for ever."""
        used, since, signalled = -1.0, time.monotonic(), time.time()
        main_clock = time.pthread_getcpuclockid(threading.main_thread().ident or 0)  # Such a wait uses no CPU.
        while True:
            time.sleep(0.5)
            with self._save_lock:
                before, used = used, time.clock_gettime(main_clock)
            if used - before > 0.01:  # A signal's handler takes less.
                since = time.monotonic()
            seconds = time.monotonic() - since
            patience = _SLOW_CALL_SECONDS if self.watching else _LEAST_PATIENCE_SECONDS
            if seconds > patience and _has_lost_a_child(signalled):
                self._exit(f"the script has waited {seconds:.0f} s for a process that SIGTERM may have ended.")

    def _exit(self, reason: str) -> None:
        try:
            logger.warning(f"Exiting: {reason}")
            self._before_exit()
            for child in multiprocessing.active_children():
                if child.daemon:
                    child.terminate()  # As an orderly exit does.
        finally:
            exit.at_once(TERMINATED_STATUS)


def _has_lost_a_child(since: float) -> bool:
    """Whether a child is a zombie, or a pool has started one in its place. A start time is known only to a second."""
    with suppress(psutil.NoSuchProcess):
        children = psutil.Process().children()
        return any(child.status() == psutil.STATUS_ZOMBIE or child.create_time() > since - 2 for child in children)
    return True
