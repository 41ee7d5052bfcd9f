"""A location on a server. To save requests, metadata and file headers are cached, and data is prefetched."""

import os
import posixpath
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar, TypeVar, cast

from typing_extensions import Self

from accel_ckpt.errors import Kind, damaged
from accel_ckpt.location import BLOCK, Location, Planner, Span
from accel_ckpt.store.remote.base import replaced, retrying, without_secrets
from accel_ckpt.store.remote.prefetch import Prefetch, Request, requests_for
from accel_ckpt.store.remote.spool import ReadAt, Spool
from accel_ckpt.threads import Task

T = TypeVar("T")
FOLDER = -1
"""Stands for a folder where a file's size would be."""
_STREAM_BLOCK = 8 << 20
"""The most that one request asks for."""
EDGE = 16 << 10
"""Formats keep their headers at a file's ends, so this much of an end is fetched at once."""
_SMALL = 1 << 20
"""If the ends of a file of this size do not hold all its headers, the rest of it is fetched."""
_MARGIN = 2 << 10
"""This much is fetched on both sides of a header in the middle of a file."""


class _Cache(Planner):
    """One process's cache for one server: metadata, file headers and the prefetches under way."""

    def __init__(self, width: int) -> None:
        self.process, self._width, self.spool = os.getpid(), width, Spool()
        self.answers: dict[tuple[str, str], Task[Any]] = {}
        self.headers: dict[str, list[Request]] = {}
        self.prefetches: list[Prefetch] = []

    @contextmanager
    def expecting(self, spans: Iterable[Span]) -> Iterator[None]:
        by_file: dict[str, list[Span]] = {}
        for span in spans:
            by_file.setdefault(cast(Remote, span.file)._path, []).append(span)
        files = {path: cast(Remote, own[0].file) for path, own in by_file.items()}
        # The spans are dropped here, or they would take memory for as long as the block runs.
        requests = {path: file._requests_for(by_file.pop(path)) for path, file in files.items()}
        del spans
        prefetch = Prefetch(requests, lambda spool, request: files[request.path]._store(spool, request), self._width)
        self.prefetches.append(prefetch)
        try:
            yield
        finally:
            self.prefetches.remove(prefetch)
            prefetch.close()


class Remote(Location):
    """A path on a server. Paths derived from it share its cache, so call `fresh` to see changes."""

    _WIDTH: ClassVar[int] = 16
    """How many requests for data run at once."""

    def __init__(self, origin: str, path: str) -> None:
        self._origin, self._path = origin, path
        self._new_cache()

    def _new_cache(self) -> None:
        self._kinds: dict[str, int | None] = {}
        """A file's size, `FOLDER`, or None for a path that does not exist."""
        self._listings: dict[str, list[str]] = {}
        self._versions: dict[str, dict[str, Any]] = {}
        """What the server first said of a file, such as its ETag."""
        self._shared = [_Cache(self._WIDTH)]

    def fresh(self) -> Self:
        other = self._at(self._path)
        other._new_cache()
        return other

    @property
    def planner(self) -> _Cache:
        if self._shared[0].process != os.getpid():  # A fork takes no thread along, and must not share the spool.
            self._shared[0] = _Cache(self._WIDTH)
        return self._shared[0]

    def _forget(self) -> None:
        for known in (self._kinds, self._listings, self._versions, self.planner.answers, self.planner.headers):
            known.clear()

    def _require_version(self, version: dict[str, Any]) -> None:
        """Raises if the file has changed between two of the requests that read it."""
        first = self._versions.setdefault(self._path, version)
        if any(first[key] != version[key] for key in first.keys() & version.keys()):
            raise replaced(self)

    def __str__(self) -> str:
        return without_secrets(self._origin) + self._path

    def _at(self, path: str) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self), _path=path)
        return other

    @property
    def name(self) -> str:
        return posixpath.basename(self._path)

    @property
    def parent(self) -> Self:
        return self._at(posixpath.dirname(self._path).rstrip("/") if "/" in self._path else self._path)

    def __truediv__(self, relative: str) -> Self:
        return self._at(f"{self._path}/{relative}".rstrip("/"))

    def _once(self, question: str, ask: Callable[[], T]) -> T:
        """Sends the request once for this path, also if several threads ask at the same time."""
        answer: T = self.planner.answers.setdefault((question, self._path), Task(lambda: retrying(self, ask))).result()
        return answer

    def _is_ruled_out(self) -> bool:
        """Whether the cached listing or type of a folder above it shows that this path does not exist."""
        parent = self.parent
        if parent._path == self._path:
            return False
        if siblings := self._listings.get(parent._path):
            return self.name not in siblings
        kind = self._kinds.get(parent._path)
        return parent._is_ruled_out() if kind is None else kind != FOLDER

    def _kind(self) -> int | None:
        if self._path not in self._kinds:
            self._kinds[self._path] = None if self._is_ruled_out() else self._once("kind", self._look)
        return self._kinds[self._path]

    def is_file(self) -> bool:
        return self._kind() not in (None, FOLDER)

    def is_dir(self) -> bool:
        return self._kind() == FOLDER

    def size(self) -> int:
        size = self._kind()
        if size is None or size == FOLDER:
            raise damaged(self, "is missing", "Upload it again, or use another checkpoint.", Kind.MISSING)
        return size

    def names(self) -> list[str]:
        if self._path not in self._listings:
            if self._kinds.get(self._path, FOLDER) != FOLDER or self._is_ruled_out():
                return []
            self._listings[self._path] = sorted(self._once("names", self._list))
        return self._listings[self._path]

    def read(self, offset: int, count: int) -> bytes:
        """For headers: it fetches a little more than is asked for, and caches it."""
        buffer = bytearray(count)
        self._fill(offset, memoryview(buffer), is_header=count <= _STREAM_BLOCK)
        return bytes(buffer)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self._fill(offset, buffer, is_header=False)

    def blocks(self, start: int = 0, stop: int | None = None) -> Iterator[memoryview]:
        stop = self.size() if stop is None else stop
        if start >= stop or self._planned_at(start):
            yield from super().blocks(start, stop)
            return
        with self.planner.expecting([Span(self, start, stop, stop - start, 0, 1)]):
            step = min(BLOCK, _STREAM_BLOCK, stop - start)
            buffer = memoryview(bytearray(step))
            for offset in range(start, stop, step):
                block = buffer[: stop - offset]
                self.read_into(offset, block)
                yield block

    def _fill(self, offset: int, buffer: memoryview, is_header: bool) -> None:
        stop = offset + len(buffer)
        if stop > self.size():
            raise self._ends_before(stop)
        while offset < stop:
            if count := self._read_cached(offset, buffer):
                offset, buffer = offset + count, buffer[count:]
            elif is_header or self.size() <= 2 * EDGE:
                self._fetch_header(offset, stop)
            elif len(buffer) > _STREAM_BLOCK:
                with self.planner.expecting([Span(self, offset, stop, len(buffer), 0, 1)]):
                    self.read_into(offset, buffer)
                return
            else:
                retrying(self, partial(self._fetch_into, offset, buffer))
                return

    def _read_cached(self, offset: int, buffer: memoryview) -> int:
        """Fills the buffer's start from a prefetch or a cached header, and returns the number of bytes, or 0."""
        if planned := self._planned_at(offset):
            prefetch, request = planned
            part = buffer[: request.stop - offset]
            prefetch.read_into(request, offset, part)
            return len(part)
        header = self._header_at(offset)
        if header is None or header.task is None:
            return 0
        part, read = buffer[: header.stop - offset], header.task.result()
        read(offset - header.start, part)
        return len(part)

    def _fetch_into(self, offset: int, buffer: memoryview) -> None:
        for chunk in self._fetch(offset, len(buffer)):
            buffer[: len(chunk)] = chunk
            buffer = buffer[len(chunk) :]

    def _planned_at(self, offset: int) -> tuple[Prefetch, Request] | None:
        for prefetch in tuple(self.planner.prefetches):
            if request := prefetch.request_at(self._path, offset):
                return prefetch, request
        return None

    def _requests_for(self, spans: Iterable[Span]) -> list[Request]:
        requests = requests_for(self._path, spans, self.size(), _STREAM_BLOCK)
        return [request for request in requests if self._first_lacking(request.start) < request.stop]

    def _store(self, spool: Spool, request: Request) -> ReadAt:
        count = request.stop - request.start
        return retrying(self, lambda: spool.store(count, self._fetch(request.start, count)))

    def _header_at(self, offset: int) -> Request | None:
        held = reversed(self.planner.headers.get(self._path, ()))
        return next((request for request in held if request.start <= offset < request.stop), None)

    def _first_lacking(self, offset: int) -> int:
        """The first offset from this one on that is not in the header cache."""
        while request := self._header_at(offset):
            offset = request.stop
        return offset

    def _fetch_header(self, start: int, stop: int) -> None:
        size = self.size()
        held = self.planner.headers.get(self._path, [])
        if size <= 2 * EDGE or (size <= _SMALL and len(held) > 1):
            start, stop = 0, size
        elif start < EDGE:
            start, stop = 0, max(stop + _MARGIN, EDGE)
        elif stop > size - EDGE:  # A larger archive may have a longer directory.
            start, stop = min(start - _MARGIN, size - max(EDGE, min(size // 64, 4 * EDGE))), size
        else:
            start, stop = start - _MARGIN, stop + _MARGIN
        stop = min(stop, size)
        if (known := self._header_at(stop - 1)) and known.stop == size:
            stop = known.start
        request = Request(self._path, self._first_lacking(max(start, 0)), stop)
        if request.start < stop:
            request.task = Task(partial(self._store, self.planner.spool, request))
            self.planner.headers.setdefault(self._path, []).append(request)
            request.task.run()

    def _keep_start(self, content: bytes) -> None:
        """Caches the file's first bytes, which came with the response to another request."""
        reader = self.planner.spool.store(len(content), [content])
        self.planner.headers.setdefault(self._path, []).append(
            Request(self._path, 0, len(content), Task(lambda: reader))
        )

    @abstractmethod
    def _look(self) -> int | None:
        """One request for the file's size. `FOLDER` for a folder, None if nothing is there."""

    @abstractmethod
    def _list(self) -> list[str]:
        """One request for the names in the folder."""

    @abstractmethod
    def _fetch(self, offset: int, count: int) -> Iterator[bytes]:
        """One request, for exactly these bytes."""
