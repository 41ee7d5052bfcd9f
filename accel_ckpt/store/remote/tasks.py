"""Requests that run side by side. Unlike an executor's threads, these never hold up the end of the process."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class Task(Generic[T]):
    """Work that is done once, by whichever comes first: a thread of a crew, or one that needs the result."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._work, self._lock = work, threading.Lock()
        self._outcome: Future[T] | None = None

    def run(self) -> Future[T]:
        with self._lock:
            if self._outcome:
                return self._outcome
            outcome = self._outcome = Future[T]()
        try:
            outcome.set_result(self._work())
        except BaseException as error:
            outcome.set_exception(error)
        return outcome

    def result(self) -> T:
        """After a failure has been raised, the next call tries again."""
        if (outcome := self.run()).exception() and self._outcome is outcome:
            self._outcome = None
        return outcome.result()


class Crew:
    """Up to `size` threads, which end when no task is left."""

    def __init__(self, size: int) -> None:
        self._size, self._free, self._lock = size, size, threading.Lock()
        self._queue = deque[Task[Any]]()

    def start(self, task: Task[T]) -> Task[T]:
        with self._lock:
            self._queue.append(task)
            with suppress(RuntimeError):  # Some Pythons start no thread once the script has ended. `result` does it.
                if self._free:
                    # By this name, the watchdog takes its progress for that of the thread that waits for it.
                    threading.Thread(target=self._work, name="remote ThreadPoolExecutor", daemon=True).start()
                    self._free -= 1
        return task

    @property
    def is_idle(self) -> bool:
        return self._free == self._size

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


def side_by_side(work: Callable[[T], R], items: Iterable[T], width: int) -> list[R]:
    """Draws an item only when fewer than `width` are under way. Even if it raises, none is under way afterwards."""
    crew, room, tasks, failed = Crew(width), threading.Semaphore(width), list[Task[R]](), threading.Event()

    def do(box: list[T]) -> R:
        try:
            return work(box.pop())  # The task must not keep its item, which may be large.
        except BaseException:
            failed.set()
            raise
        finally:
            room.release()

    try:
        for item in items:
            room.acquire()
            if failed.is_set():
                break
            tasks.append(crew.start(Task(partial(do, [item]))))
            if crew.is_idle:  # No thread could be started.
                tasks[-1].run()
    finally:
        for task in tasks:
            task.run().exception()
    return [task.result() for task in tasks]
