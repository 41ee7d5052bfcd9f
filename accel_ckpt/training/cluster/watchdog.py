"""Tells slow work from stuck work. A thread makes progress while it uses the CPU, however little.

Time is counted in short ticks, so a job that was suspended has not stalled for that long.
"""

import gc
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import PurePath
from types import FrameType

import psutil

from accel_ckpt.errors import CheckpointError
from accel_ckpt.hooks import exit
from accel_ckpt.hooks.forks import in_each_child
from accel_ckpt.threads import HELPER, is_ours
from accel_ckpt.training.log import logger

TICK = 0.1
_UNSEEN = (-1.0, 0.0)
GRACE_SECONDS = 3.0
"""From a stall to the end of a process whose main thread is stuck. Its peers raise in that time."""


class StallError(CheckpointError):
    """A wait was given up. Other ranks may be anywhere, so no meeting can follow to clear up."""


class Watch:
    """One thread, for the length of one operation."""

    def __init__(self, timeout: float, rank: int, share: Callable[["Watch"], None] | None) -> None:
        """The monitor calls `share` now and then, to exchange news with other ranks. It must not block."""
        self.thread, self.timeout, self.rank, self._share = threading.current_thread(), timeout, rank, share
        self._helpers = _Helpers()
        self.is_waiting = False
        self.has_news = True
        """Whether the thread has made progress that the other ranks have not heard of."""
        self.idle = self.quiet = 0.0
        """Seconds without progress in this thread, and on any rank."""
        self._unshared, self._used, self._has_warned = 0.0, _UNSEEN, False

    @property
    def has_stalled(self) -> bool:
        return self.quiet > self.timeout

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Polling is no progress. The block must end by itself once `has_stalled`."""
        self.is_waiting, self.idle, self.quiet = True, 0.0, 0.0
        try:
            yield
        finally:
            self.idle = self.quiet = 0.0
            self.is_waiting = False

    def tick(self, seconds: float) -> None:
        used = self._used if self.is_waiting else _cpu_used(self.thread, self._helpers, self._used)
        if used != self._used:
            self.idle, self.quiet, self.has_news, self._has_warned = 0.0, 0.0, True, False
        else:
            self.idle += seconds
            self.quiet += seconds
        self._used = used
        self._unshared += seconds
        if self._share and self._unshared >= min(self.timeout / 10, 1):
            self._unshared = 0.0
            self._share(self)
        if self.has_stalled and not self.is_waiting:
            self._sound_alarm()

    def _sound_alarm(self) -> None:
        is_main = self.thread is threading.main_thread()
        if not self._has_warned:
            self._has_warned = True
            message = f"Rank {self.rank} {_no_progress(self.thread, self.timeout)}"
            if is_main:
                message += " The call cannot be interrupted, so the process ends with status 1."
            # The log may lie on the very disk that has stalled.
            threading.Thread(target=logger.error, args=(message,), daemon=True).start()
        if is_main and self.quiet > self.timeout + GRACE_SECONDS:
            exit.at_once(1)


_watches: dict[threading.Thread, Watch] = {}
_monitors: dict[int, threading.Thread] = {}
"""By process, since a fork takes no thread along."""


@contextmanager
def watching(timeout: float, rank: int, share: Callable[[Watch], None] | None = None) -> Iterator[Watch]:
    """Puts the calling thread under watch. If it is the main thread and stalls, the process ends."""
    if os.getpid() not in _monitors:
        monitor = threading.Thread(target=_monitor, name="accel_ckpt watchdog", daemon=True)
        if _monitors.setdefault(os.getpid(), monitor) is monitor:
            monitor.start()
        in_each_child(_watches.clear)
    watch = Watch(timeout, rank, share)
    outer, _watches[watch.thread] = _watches.get(watch.thread), watch
    try:
        yield watch
    finally:
        if outer:
            _watches[watch.thread] = outer
        else:
            _watches.pop(watch.thread, None)


def _monitor() -> None:
    while True:
        seconds = _timed(time.sleep)
        for watch in list(_watches.values()):
            watch.tick(seconds)


def _timed(wait: Callable[[float], object]) -> float:
    started = time.monotonic()
    wait(TICK)
    return min(time.monotonic() - started, 3 * TICK)


def join(thread: threading.Thread, timeout: float) -> None:
    """Returns when the thread has ended. Raises StallError once it has made no progress for `timeout` seconds."""
    quiet, used, helpers = 0.0, _UNSEEN, _Helpers()
    while thread.is_alive():
        seconds, before, used = _timed(thread.join), used, _cpu_used(thread, helpers, used)
        quiet = quiet + seconds if used == before else 0.0
        if watch := _watches.get(thread):  # It knows whether the thread waits for a rank that is at work.
            quiet = 0.0 if watch.is_waiting else watch.quiet
        if quiet > timeout and thread.is_alive():
            raise StallError(f"The thread `{thread.name}` {_no_progress(thread, timeout)}")


def _no_progress(thread: threading.Thread, timeout: float) -> str:
    return (
        f"has made no progress for {timeout:g} s. It is stuck {whereabouts(thread)}. "
        "Check the disk and the network; if they are only slow, raise `timeout`."
    )


def whereabouts(thread: threading.Thread) -> str:
    """Its innermost calls, and the file that they work on. Reads no source, as that disk may have stalled too."""
    frames = _innermost_frames(thread, 6)
    calls = [f"{f.f_code.co_name} ({os.path.basename(f.f_code.co_filename)}:{f.f_lineno})" for f in frames[:4]]
    paths = (value for frame in frames for value in list(frame.f_locals.values()) if issubclass(type(value), PurePath))
    return f"in {' < '.join(calls)}" + (f", at {path}" if (path := next(paths, None)) else "")


def _innermost_frames(thread: threading.Thread, count: int) -> list[FrameType]:
    """For a thread that stands still. On Python 3.11 a collection in here lets it run on, and the process crashes."""
    frames, collects = list[FrameType](), gc.isenabled()
    if collects:  # Else another thread may be about to switch it on again.
        gc.disable()
    try:
        frame = sys._current_frames().get(thread.ident or 0)
        while frame and len(frames) < count:
            frames.append(frame)
            frame = frame.f_back
    finally:
        if collects:
            gc.enable()
    return frames


def cpu_seconds(thread: threading.Thread) -> float:
    # Linux's clock of a thread. pthread_getcpuclockid gives the same, but may crash if the thread has just ended.
    return time.clock_gettime(~_native_id(thread) << 3 | 6)


class _Helpers:
    """The threads and processes that may be working for a thread: those of pools, and all that start from now on."""

    def __init__(self) -> None:
        self._earlier, self._since = threading.enumerate(), time.time()

    def cpu_seconds(self) -> float:
        seconds = 0.0
        for thread in threading.enumerate():
            is_pooled = thread.name == HELPER or "ThreadPoolExecutor" in thread.name
            if is_pooled or not (thread in self._earlier or is_ours(thread)):
                seconds += cpu_seconds(thread)
        for child in psutil.Process().children(recursive=True):
            if child.create_time() > self._since - 1:  # Its birth is known to a second.
                seconds += sum(child.cpu_times()[:2])
        return seconds


def _cpu_used(thread: threading.Thread, helpers: _Helpers, before: tuple[float, float]) -> tuple[float, float]:
    """Its own seconds, and if it stands still its helpers' too."""
    try:
        own = cpu_seconds(thread)
        return own, helpers.cpu_seconds() if own == before[0] else 0.0
    except (OSError, psutil.Error):  # One has ended, which is progress.
        return time.monotonic(), 0.0


def _native_id(thread: threading.Thread) -> int:
    """After a plain fork, Python still has the parent's for the main thread."""
    return os.getpid() if thread is threading.main_thread() else thread.native_id or 0
