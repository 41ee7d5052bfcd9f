"""Work beside training whose failure is never lost: it is raised by `wait`, or ends the process with status 1."""

import atexit
import os
import sys
import threading
import weakref
from collections.abc import Callable

from accel_ckpt.training.log import logger

_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


class Background:
    """One piece of work at a time, in the whole process: two managers may share a folder."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    def start(self, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except BaseException as error:
                self._error = error

        # Not a daemon, so that a normal exit waits for it.
        self._thread = threading.Thread(target=run, name="accel_ckpt save", daemon=False)
        self._thread.start()
        _threads.add(self._thread)
        atexit.register(self._fail_at_exit, os.getpid())

    def wait(self) -> None:
        for thread in list(_threads):
            thread.join()
        if self._thread is not None:
            atexit.unregister(self._fail_at_exit)
            error, self._thread, self._error = self._error, None, None
            if error is not None:
                raise error

    def _fail_at_exit(self, owner: int) -> None:
        if self._error is not None and os.getpid() == owner:
            logger.error(f"The last save failed: {self._error}")
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(1)  # Raising here would leave the exit status at 0.
