"""Progress counters for the watchdog. Work advances them by the block, file or meeting, so a stall shows."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class Meter:
    """The progress of one thread, and of the tasks that it has started."""

    def __init__(self) -> None:
        self.count = self.waits = 0
        self.is_in_users_code = False

    @property
    def work(self) -> int:
        return self.count - self.waits


_current: ContextVar[Meter | None] = ContextVar("accel_ckpt meter", default=None)


def current() -> Meter:
    meter = _current.get()
    if meter is None:
        meter = Meter()
        _current.set(meter)
    return meter


def advance() -> None:
    current().count += 1


def stand_by() -> None:
    """Reports a wait for a thread that has its own meter. That is not a stall, but does not count as work either."""
    meter = current()
    meter.count += 1
    meter.waits += 1


def sleep(seconds: float) -> None:
    """For a wait that has its own time limit, and so must not count as a stall."""
    time.sleep(seconds)
    advance()


@contextmanager
def reporting_to(meter: Meter) -> Iterator[None]:
    token = _current.set(meter)
    try:
        yield
    finally:
        _current.reset(token)


@contextmanager
def in_users_code() -> Iterator[None]:
    """Around a call of the user's code. Only its start and its end count as progress, whatever it reads or writes."""
    meter = current()
    meter.count += 1
    was = meter.is_in_users_code
    meter.is_in_users_code = True
    try:
        with reporting_to(Meter()):
            yield
    finally:
        meter.is_in_users_code = was
        meter.count += 1
