"""Keeps loader workers alive for the save after SIGTERM or Ctrl-C.

Schedulers signal every process of a job, and torch raises in the rank if one of its workers dies. So a worker outlives
SIGTERM, and its own rank ends it with SIGKILL.
"""

import multiprocessing
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from typing import Any

import psutil
from torch.utils.data._utils.worker import ManagerWatchdog

from accel_ckpt.hooks import signals
from accel_ckpt.hooks.lifetime import Hook


def shield(*loaders: Any) -> list[Hook]:
    hooks = []
    for loader in loaders:
        base = getattr(loader, "base_dataloader", loader)
        if getattr(base, "num_workers", 0) and not isinstance(base.worker_init_fn, _Shielded):
            hooks.append(Hook(_shielded(weakref.ref(base))))
    return hooks


@contextmanager
def _shielded(find: Callable[[], Any]) -> Iterator[None]:
    """It does not keep the loader, which would keep its workers."""
    initialize, context = find().worker_init_fn, find().multiprocessing_context
    find().worker_init_fn, find().multiprocessing_context = _Shielded(initialize), _Context(context)
    try:
        yield
    finally:
        loader = find()
        if loader is not None and isinstance(loader.worker_init_fn, _Shielded):
            loader.worker_init_fn = initialize
        if loader is not None and isinstance(loader.multiprocessing_context, _Context):
            loader.multiprocessing_context = context


class _Context(BaseContext):
    """The loader's own, with workers that their rank can end."""

    def __init__(self, own: BaseContext | None) -> None:
        self._own = own

    def get_context(self, method: Any = None) -> Any:
        return self._own or multiprocessing.get_context()

    def get_start_method(self, allow_none: bool = False) -> Any:
        return self.get_context().get_start_method()

    def Process(self, **options: Any) -> BaseProcess:
        worker = _Worker(**options)
        worker._start_method = self.get_start_method()
        return worker


class _Worker(BaseProcess):
    _start_method: str

    @staticmethod
    def _Popen(worker: "_Worker") -> Any:
        context: Any = multiprocessing.get_context(worker._start_method)
        child = context.Process._Popen(worker)
        child.terminate = partial(_kill, weakref.proxy(child))  # At exit, multiprocessing calls this and then waits.
        return child


def _kill(child: Any) -> None:
    if multiprocessing.util.is_exiting():
        signals.overlook_dead_workers()
    child.kill()


class _Shielded:
    """A `worker_init_fn`. torch sets its own handler for SIGTERM just before it calls that."""

    def __init__(self, initialize: Callable[[int], None] | None) -> None:
        self._initialize = initialize

    def __call__(self, worker: int) -> None:
        process, rank = os.getpid(), multiprocessing.parent_process()
        if rank and isinstance(multiprocessing.current_process(), _Worker):
            # Once it has forked, or lost its rank, no SIGKILL would follow.
            signals.outlive_sigterm(lambda: os.getpid() != process or not psutil.pid_exists(rank.pid))
            if os.getppid() != rank.pid:  # torch would leave with the fork server, which SIGTERM ends.
                ManagerWatchdog.is_alive = staticmethod(rank.is_alive)  # type: ignore[assignment,method-assign]
        if self._initialize:
            self._initialize(worker)
