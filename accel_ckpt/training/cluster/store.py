"""Connections of our own to torch's key-value store. torch's client is locked while NCCL waits on it."""

import queue
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from functools import cached_property
from typing import Any, TypeVar

from torch._C._distributed_c10d import PrefixStore, TCPStore

T = TypeVar("T")
EXIT_SECONDS = 3.0
_CONNECT = timedelta(minutes=5)
_Job = tuple[Callable[[], Any], Future[Any]]


class JobStore:
    """The store that the job's ranks were started with."""

    def __init__(self, shared: Any) -> None:
        self._shared = inner = shared
        while isinstance(inner, PrefixStore):
            inner = inner.underlying_store
        self._server = inner if isinstance(inner, TCPStore) else None
        self.host: str | None = self._server.host if self._server else None

    @cached_property
    def _prefix(self) -> str:
        """Keeps the jobs on one store apart. torch's own prefix does so too, but cannot be read."""
        return f"accel_ckpt {self._shared.compare_set('accel_ckpt', '', uuid.uuid4().hex[:12]).decode()}"

    def connect(self) -> Any:
        """A store that is not a TCPStore, such as a file, holds no lock while it waits, and so can be shared."""
        if self._server is None:
            return PrefixStore(self._prefix, self._shared)
        return PrefixStore(self._prefix, TCPStore(self._server.host, self._server.port, timeout=_CONNECT))


class SerialWorker:
    """A thread that does jobs in order. A call to a stopped host never returns, but a wait for its future can end."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name=f"accel_ckpt {name}", daemon=True)
        self._thread.start()

    def submit(self, job: Callable[[], T]) -> Future[T]:
        """It never blocks, and is safe in a signal handler."""
        future: Future[T] = Future()
        self._jobs.put((job, future))
        return future

    def stop(self) -> None:
        self._jobs.put(None)

    def await_idle(self, seconds: float = EXIT_SECONDS) -> bool:
        """Returns whether it has nothing left to do."""
        last = self.submit(lambda: None)
        deadline = time.monotonic() + seconds
        while self._thread.is_alive() and not last.done():
            if time.monotonic() > deadline:
                return False
            self._thread.join(0.001)
        return True

    def _work(self) -> None:
        while item := self._jobs.get():
            job, future = item
            try:
                future.set_result(job())
            except Exception as error:
                future.set_exception(error)
            del item, job, future  # They may refer to the worker's owner, which must be free to be collected.
