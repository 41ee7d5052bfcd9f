"""Prefetching: the ranges that are about to be read are merged into few requests, which run ahead of the reader."""

import threading
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain

from accel_ckpt.location import Span
from accel_ckpt.store.remote.spool import ReadAt, Spool
from accel_ckpt.threads import Pool, Task

_GAP = 1 << 16
"""Fetching this many unwanted bytes is cheaper than another request."""
_HEADERS = 1024
"""Slack in a request's count of wanted bytes, since a span's headers shift its data by an unknown amount."""


@dataclass(eq=False, slots=True)
class Request:
    """One range request, and its data once `task` has run."""

    path: str
    start: int
    stop: int
    task: Task[ReadAt] | None = None
    needed_at: float = float("inf")
    """When its first byte will be read, on the scale of `Span.first`."""
    wanted: float = -_HEADERS
    """How many of its bytes will be read."""
    served: int = 0
    was_started: bool = False


def requests_for(path: str, spans: Iterable[Span], size: int, length: int) -> list[Request]:
    """Merges the spans of one file into requests of at most `length` bytes, in the file's order."""
    requests: list[Request] = []
    for span in sorted(spans, key=lambda span: span.start):
        position = max(span.start, requests[-1].stop if requests else 0)
        stop, span_size = min(span.stop, size), span.stop - span.start
        while position < stop:
            if not requests or position - requests[-1].stop > _GAP or position >= requests[-1].start + length:
                requests.append(Request(path, position, position))
            request = requests[-1]
            request.stop = min(stop, request.start + length)
            needed_at = span.first + (span.last - span.first) * (position - span.start) / span_size
            request.needed_at = min(request.needed_at, needed_at)
            request.wanted += (request.stop - position) * span.data / span_size
            position = request.stop
    return requests


class Prefetch:
    """Runs `width` requests ahead of the reader, and keeps each one's data until its wanted bytes have been read."""

    def __init__(
        self, by_file: Mapping[str, list[Request]], fetch: Callable[[Spool, Request], ReadAt], width: int
    ) -> None:
        self._by_file, self._fetch, self._width = by_file, fetch, width
        self._order = sorted(chain.from_iterable(by_file.values()), key=lambda request: request.needed_at)
        self._unread = {request: index for index, request in enumerate(self._order)}
        self._used_up: dict[str, Request] = {}
        """Each file's last used-up request. It is kept until the next one, because `wanted` is not exact."""
        self._spool, self._pool, self._lock = Spool(), Pool(width), threading.Lock()

    def request_at(self, path: str, offset: int) -> Request | None:
        requests = self._by_file.get(path, [])
        index = bisect_right(requests, offset, key=lambda request: request.start) - 1
        return requests[index] if index >= 0 and offset < requests[index].stop else None

    def read_into(self, request: Request, offset: int, buffer: memoryview) -> None:
        with self._lock:
            task = self._task_of(request)
            self._start_those_after(request)
            self._count_as_read(request, len(buffer))
        read = task.result()
        read(offset - request.start, buffer)

    def _task_of(self, request: Request) -> Task[ReadAt]:
        if request.task is None:
            request.task = Task(partial(self._fetch, self._spool, request))
        request.was_started = True
        return request.task

    def _start_those_after(self, request: Request) -> None:
        index = self._unread.pop(request, None)
        if index is None:
            return
        for later in self._order[index + 1 : index + 1 + self._width]:
            if not later.was_started:
                self._pool.start(self._task_of(later))

    def _count_as_read(self, request: Request, count: int) -> None:
        was_wanted = request.served <= max(request.wanted, 0)
        request.served += count
        if was_wanted and request.served > request.wanted:
            previous = self._used_up.get(request.path)
            if previous is not None and previous is not request:
                previous.task, previous.served = None, 0
            self._used_up[request.path] = request

    def close(self) -> None:
        self._pool.drop_queue()
        for request in self._order:
            request.task = None
