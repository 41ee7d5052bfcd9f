"""Runs a save beside training. Its failure is never lost: `wait` raises it, or it ends the process with status 1."""

import threading
import time
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path

from accel_ckpt.errors import CheckpointError
from accel_ckpt.hooks import calls, exit
from accel_ckpt.hooks.lifetime import Hook
from accel_ckpt.training.cluster import watchdog
from accel_ckpt.training.log import logger
from accel_ckpt.training.save.gate import Gate, hooks_of_gates
from accel_ckpt.training.staging import guard

_threads: weakref.WeakSet[watchdog.WatchedThread] = weakref.WeakSet()


class Background:
    """One save at a time, in the whole process: two managers may share a folder."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._has_logged_a_wait = False
        self._has_raised = False
        """Whether the gate has raised the present save's failure."""
        self._error: BaseException | None = None
        self._gate: Gate | None = None
        self.hooks: set[Hook] = set()
        """They are kept from the first background save until the job is closed."""
        self._lock = threading.Lock()
        self._queue: list[Callable[[], None]] = []
        """The work for the thread. The first item is running."""

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    @property
    def is_idle(self) -> bool:
        return not self._queue

    def start(
        self, folder: Path, work: Callable[[], None], on_stall: Callable[[float], None], is_gated: bool = True
    ) -> None:
        """Call `shut_the_gate` next. `on_stall` gets the seconds for which the script waits at the gate."""
        if is_gated:
            self.hooks.update(hooks_of_gates())
        self.hooks.add(guard.before_each_step())
        self._queue, self._has_raised = [work], False
        self._gate = gate = Gate(folder, partial(self._wait_at_the_gate, on_stall))
        if not is_gated:
            self._open_the_gate()
        thread = watchdog.WatchedThread("save", partial(self._run, gate))
        exit.before_exit(self._wait_at_exit, first=True)
        thread.start()
        _threads.add(thread)

    def shut_the_gate(self) -> None:
        """Call it just before the save's call returns to the script."""
        if self._gate:
            self._gate.shut()

    def then(self, work: Callable[[], None]) -> None:
        """Does the work after the save, or now if that has ended."""
        with self._lock:
            if self._queue:
                self._queue.append(work)
                return
        work()

    def _run(self, gate: Gate) -> None:
        try:
            has_more = True
            while has_more:
                self._queue[0]()
                with self._lock:
                    del self._queue[0]
                    has_more = bool(self._queue)
        except BaseException as error:
            self._error, self._queue = error, []
            gate.open_to_children()
        else:
            exit.cancel(self._wait_at_exit)
            gate.open()

    def wait(self) -> None:
        calls.stop_auditing_builtins()
        self._join()
        self._open_the_gate()
        exit.cancel(self._wait_at_exit)
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _join(self) -> None:
        for thread in list(_threads):
            thread.wait(self._timeout)

    def _open_the_gate(self) -> None:
        gate, self._gate = self._gate, None
        if gate:
            gate.open()

    def _wait_at_the_gate(self, on_stall: Callable[[float], None], reason: str, is_final: bool) -> None:
        """A failure is also kept for `wait`, since the other ranks may not have come to the gate."""
        if threading.current_thread() is not threading.main_thread():
            self._join()
            return
        started = time.monotonic()
        try:
            self._join()
        except watchdog.StallError:
            self._open_the_gate()
            raise
        on_stall(time.monotonic() - started)
        if self._error is None:
            self._open_the_gate()
            if not self._has_logged_a_wait:
                self._has_logged_a_wait = True
                logger.info(f"The script has waited for a background save, since {reason}.")
        elif is_final or not self._has_raised:  # Only once, or the script could not even report the failure.
            self._has_raised = True
            raise self._error

    def _wait_at_exit(self) -> None:
        try:
            self.wait()
        except BaseException as error:
            raise CheckpointError(f"The last save failed: {error}") from error
