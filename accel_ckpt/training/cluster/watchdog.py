"""Tells slow work from stuck work. A thread counts as making progress while its work advances its `Meter`.

Time is added up in short ticks, so the time for which a job was suspended does not count as a stall.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import PurePath
from types import FrameType

from accel_ckpt import meter
from accel_ckpt.errors import CheckpointError
from accel_ckpt.hooks import collector, exit
from accel_ckpt.hooks.forks import in_each_child
from accel_ckpt.training.log import logger

TICK = 0.1
_LEAST_BYTES = 1 << 20
_MOST_UNSHARED_SECONDS = 4.0
GRACE_SECONDS = 3.0
"""How long a process whose main thread has stalled lives on, so that its peers can raise with the cause."""


class StallError(CheckpointError):
    """A wait was given up. Other ranks may be anywhere, so no meeting can follow to clear up."""


class WatchedThread(threading.Thread):
    """For work that another thread may wait for. A daemon, so that a stuck one cannot keep the process alive."""

    def __init__(self, name: str, work: Callable[[], None]) -> None:
        super().__init__(name=f"accel_ckpt {name}", daemon=True)
        self._work, self.meter = [work], meter.Meter()

    def run(self) -> None:
        with meter.reporting_to(self.meter):
            self._work.pop()()  # What the work refers to must be free to go once it has ended.

    def wait(self, timeout: float) -> None:
        """Returns when it has ended. Raises StallError once it has made no progress for `timeout` seconds."""
        quiet, progress = 0.0, _ThreadProgress(self, self.meter)
        while self.is_alive():
            quiet += _timed(self.join)
            if watch := _watches.get(self):  # It knows whether the thread waits for a rank that is at work.
                quiet = 0.0 if watch.is_waiting else watch.quiet
            elif progress.has_moved():
                quiet = 0.0
            if quiet > timeout and self.is_alive():
                raise StallError(f"The thread `{self.name}` {_no_progress(self, timeout)}")
            meter.stand_by()


class _ThreadProgress:
    """A library's own save or load reports nothing, so the bytes that its thread reads and writes count too."""

    def __init__(self, thread: threading.Thread, of_thread: meter.Meter) -> None:
        self._thread, self._meter = thread, of_thread
        self._count = of_thread.count
        self._bytes: int | None = None

    def has_moved(self) -> bool:
        before, self._count = self._count, self._meter.count
        if before != self._count or self._meter.is_in_users_code:
            self._bytes = None
            return before != self._count
        now = _bytes_moved_by(self._thread)
        if self._bytes is None:
            self._bytes = now
        if now - self._bytes < _LEAST_BYTES:
            return False
        self._bytes = now
        return True


def _bytes_moved_by(thread: threading.Thread) -> int:
    is_main = thread is threading.main_thread()  # After a plain fork, Python still has the parent's id for it.
    try:
        with open(f"/proc/self/task/{os.getpid() if is_main else thread.native_id}/io") as counters:
            return sum(int(line.split()[1]) for line in counters if line.startswith(("rchar", "wchar")))
    except OSError:  # The thread has ended, or this kernel does not count.
        return 0


class Watch:
    """The watchdog's record of one thread, for the length of one operation."""

    def __init__(self, timeout: float, rank: int, share: Callable[["Watch"], None] | None) -> None:
        """The monitor calls `share` now and then, to exchange news with other ranks. It must not block."""
        self.thread, self.timeout, self.rank, self._share = threading.current_thread(), timeout, rank, share
        self._progress = _ThreadProgress(self.thread, meter.current())
        self.is_waiting = False
        self.has_news = True
        """Whether the thread has made progress that the other ranks have not heard of."""
        self.idle = 0.0
        """Seconds since this thread made progress."""
        self.quiet = 0.0
        """Seconds since any rank made progress."""
        self._unshared = 0.0
        """Seconds since `share` was called."""
        self._has_warned = False

    @property
    def has_stalled(self) -> bool:
        return self.quiet > self.timeout

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """The block must end by itself once `has_stalled`."""
        self.is_waiting, self.idle, self.quiet = True, 0.0, 0.0
        try:
            yield
        finally:
            self.idle = self.quiet = 0.0
            self.is_waiting = False

    def tick(self, seconds: float) -> None:
        if self._progress.has_moved():
            self.idle = self.quiet = 0.0
            self.has_news, self._has_warned = True, False
        else:
            self.idle += seconds
            self.quiet += seconds
        self._unshared += seconds
        if self._share and self._unshared >= min(self.timeout / 10, _MOST_UNSHARED_SECONDS):
            self._unshared = 0.0
            self._share(self)
        if self.has_stalled and not self.is_waiting:
            self._report_stall()

    def _report_stall(self) -> None:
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
    """Waits for one tick, and returns the seconds that count. A much longer wait means that the job was suspended."""
    started = time.monotonic()
    wait(TICK)
    return min(time.monotonic() - started, 3 * TICK)


def _no_progress(thread: threading.Thread, timeout: float) -> str:
    return (
        f"has made no progress for {timeout:g} s. It is stuck {whereabouts(thread)}. "
        "Check the GPU, the disk and the network. If that call is only slow, raise `timeout`."
    )


def whereabouts(thread: threading.Thread) -> str:
    """Its innermost calls, and the file that they work on. Reads no source, as that disk may have stalled too."""
    frames = _innermost_frames(thread, 6)
    calls = [f"{f.f_code.co_name} ({os.path.basename(f.f_code.co_filename)}:{f.f_lineno})" for f in frames[:4]]
    paths = (value for frame in frames for value in list(frame.f_locals.values()) if issubclass(type(value), PurePath))
    text, path = f"in {' < '.join(calls)}", next(paths, None)
    return f"{text}, at {path}" if path else text


def _innermost_frames(thread: threading.Thread, count: int) -> list[FrameType]:
    """The collector is paused: on Python 3.11 a collection in here lets the thread run on, and the process crashes."""
    frames: list[FrameType] = []
    with collector.paused():
        frame = sys._current_frames().get(thread.ident or 0)
        while frame and len(frames) < count:
            frames.append(frame)
            frame = frame.f_back
    return frames
