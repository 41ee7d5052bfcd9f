"""Work reports that it goes on: a block of bytes, a file, a meeting. A thread that reports nothing has stalled."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class Meter:
    """Counts the reports of one thread, and of the tasks that it has made."""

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
    """For a wait for a thread that has a meter of its own. It is no stall, and no work either."""
    meter = current()
    meter.count, meter.waits = meter.count + 1, meter.waits + 1


def sleep(seconds: float) -> None:
    """For a wait that has a limit of its own, and so is no stall."""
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
    """Only its start and its end are progress, whatever it reads or writes."""
    meter = current()
    meter.count += 1
    was, meter.is_in_users_code = meter.is_in_users_code, True
    try:
        with reporting_to(Meter()):
            yield
    finally:
        meter.is_in_users_code = was
        meter.count += 1
