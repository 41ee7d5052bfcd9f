"""Work beside training whose failure is never lost: it is raised by `wait`, or ends the process with status 1."""

import threading
import weakref
from collections.abc import Callable

import torch

from accel_ckpt.training.at_exit import before_exit, fail_at_exit
from accel_ckpt.training.cluster import watchdog

_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


class Background:
    """One piece of work at a time, in the whole process: two managers may share a folder."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._error: BaseException | None = None

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    def start(self, work: Callable[[], None]) -> None:
        device = torch.cuda.current_device() if torch.cuda.is_initialized() else None

        def run() -> None:
            try:
                if device is not None:  # A new thread's is GPU 0, where any call would open a context.
                    torch.cuda.set_device(device)
                work()
            except BaseException as error:
                self._error = error

        # A daemon, so that one that is stuck cannot keep the process alive.
        thread = threading.Thread(target=run, name="accel_ckpt save", daemon=True)
        thread.start()
        _threads.add(thread)
        before_exit(self._wait_at_exit, first=True)

    def wait(self) -> None:
        for thread in list(_threads):
            watchdog.join(thread, self._timeout)
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _wait_at_exit(self) -> None:
        try:
            self.wait()
        except BaseException as error:
            fail_at_exit(f"The last save failed: {error}")
