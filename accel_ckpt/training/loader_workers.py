"""Keeps loader workers alive for the save after SIGTERM.

Schedulers signal every process of a job, and torch raises in the rank if one of its workers dies. So a worker ignores
SIGTERM, and its own rank follows that signal with SIGKILL. Blocking the signal would not do: the worker's subprocesses
would inherit that.
"""

import multiprocessing
import multiprocessing.util
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from multiprocessing.popen_fork import Popen
from typing import Any

import psutil
import torch.multiprocessing
from torch.utils.data._utils.worker import ManagerWatchdog

_NAME = "pt_data_worker+"
"""Of a process that ignores SIGTERM. The rank has no other way to tell it from its other children."""


def shield(*loaders: Any) -> None:
    for base in (getattr(loader, "base_dataloader", loader) for loader in loaders):
        if getattr(base, "num_workers", 0) and not isinstance(getattr(base, "worker_init_fn", None), _Shielded):
            _let_terminate_end_workers()
            base.worker_init_fn = _Shielded(getattr(base, "worker_init_fn", None))


def overlook_deaths() -> None:
    """After SIGTERM, for workers that started unshielded. A loader that is asked for a batch still notices."""
    if getattr(signal.getsignal(signal.SIGCHLD), "__module__", "").startswith("torch."):
        signal.signal(signal.SIGCHLD, lambda *_: None)


class _Shielded:
    """A `worker_init_fn`."""

    def __init__(self, initialize: Callable[[int], None] | None) -> None:
        self._initialize, self._rank = initialize, os.getpid()

    def __call__(self, worker: int) -> None:
        pid, parent = os.getpid(), multiprocessing.parent_process()

        def on_sigterm(*_: object) -> None:
            if os.getpid() != pid or not _is_shielded(pid) or not psutil.pid_exists(self._rank):
                os._exit(0)  # Forked, renamed or orphaned since, so no SIGKILL would follow.

        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        if parent and parent.pid == self._rank:
            getattr(torch.multiprocessing, "_set_thread_name", str)(_NAME)
            if os.getppid() != self._rank:  # torch would leave with the fork server, which SIGTERM ends.
                setattr(ManagerWatchdog, "is_alive", staticmethod(parent.is_alive))  # noqa: B010
        if _is_shielded(pid):
            signal.signal(signal.SIGTERM, on_sigterm)
            signal.siginterrupt(signal.SIGTERM, False)
        if self._initialize:
            self._initialize(worker)


def _is_shielded(pid: int) -> bool:
    with suppress(psutil.Error):  # It has ended.
        return bool(psutil.Process(pid).name() == _NAME)
    return False


@cache
def _let_terminate_end_workers() -> None:
    """torch terminates a slow worker. At exit, multiprocessing terminates them all and then waits without a limit."""
    send_sigterm = Popen.terminate

    def terminate(child: Popen) -> None:
        send_sigterm(child)
        if _is_shielded(child.pid):
            if multiprocessing.util.is_exiting():
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's handler would report the worker's death.
            child.kill()

    Popen.terminate = terminate  # type: ignore[assignment,method-assign]
