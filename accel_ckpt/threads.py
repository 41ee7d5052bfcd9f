"""A thread pool of daemon threads. Unlike an executor's, they never hold up the end of the process."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from itertools import islice
from typing import Any, Generic, TypeVar

from accel_ckpt import meter

T = TypeVar("T")
CPU_THREADS = min(os.cpu_count() or 1, 4)


def is_ours(thread: threading.Thread) -> bool:
    return thread.name.startswith("accel_ckpt")


class Task(Generic[T]):
    """Work that is done once, by whichever comes first: a thread of a pool, or one that needs the result."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._work, self._lock, self._meter = work, threading.Lock(), meter.current()
        self._outcome: Future[T] | None = None

    def run(self) -> Future[T]:
        with self._lock:
            if self._outcome:
                return self._outcome
            outcome = self._outcome = Future[T]()
        try:
            with meter.reporting_to(self._meter):
                outcome.set_result(self._work())
        except BaseException as error:
            outcome.set_exception(error)
        return outcome

    def result(self) -> T:
        """Runs the work if no thread has begun it, and else waits. After it has raised, the next call runs it again."""
        outcome = self.run()
        if outcome.exception() and self._outcome is outcome:
            self._outcome = None
        return outcome.result()


class Pool:
    """Up to `size` threads, which end when no task is left."""

    def __init__(self, size: int) -> None:
        self._free, self._lock = size, threading.Lock()
        self._queue = deque[Task[Any]]()

    def start(self, task: Task[T]) -> Task[T]:
        with self._lock:
            self._queue.append(task)
            # Some Pythons start no thread once the script has ended. `Task.result` then does the work.
            with suppress(RuntimeError):
                if self._free:
                    threading.Thread(target=self._work, name="accel_ckpt helper", daemon=True).start()
                    self._free -= 1
        return task

    def drop_queue(self) -> None:
        with self._lock:
            self._queue.clear()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    self._free += 1
                    return
                task = self._queue.popleft()
            task.run()


def in_threads(work: Callable[[T], object], items: Iterable[T], threads: int = CPU_THREADS) -> None:
    """Calls `work` on each item. Unlike an executor's `map`, it takes an item only when a thread is free for it.

    The calling thread is one of the `threads`. The first failure stops them all, and is raised once they are idle.
    """
    remaining = iter(items)
    lock = threading.Lock()
    errors: list[BaseException] = []

    def drain() -> None:
        try:
            while not errors:
                with lock:
                    drawn = list(islice(remaining, 1))
                if not drawn:
                    return
                work(drawn.pop())
        except BaseException as error:
            errors.append(error)

    pool = Pool(threads - 1)
    try:
        helpers = [pool.start(Task(drain)) for _ in range(threads - 1)]
        drain()
        for helper in helpers:
            helper.result()
    except BaseException as interrupt:
        errors.append(interrupt)  # The helpers draw no further item.
        raise
    if errors:
        raise errors[0]
