"""What a reader needs of a file or folder. The store adds locations that are not plain local paths."""

import errno
import io
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from typing_extensions import Self

from accel_ckpt import meter
from accel_ckpt.errors import (
    COPY_AGAIN,
    CheckpointError,
    DamageError,
    Kind,
    UnsupportedError,
    damaged,
    describe_os_error,
    escape,
    reporting_os_errors,
)
from accel_ckpt.threads import in_threads

_FILES_AT_ONCE = 32
_MAX_DEPTH = 32
BLOCK = 1 << 20
"""Bytes read at a time: small enough to be checksummed and written while still in the CPU's cache."""


class Span(NamedTuple):
    """A range of a file that is about to be read, so that a remote location can prefetch it."""

    file: "Location"
    start: int
    stop: int
    data: int
    """How many of its bytes are data. The rest are headers and padding."""
    first: float
    last: float
    """When its start and its end will be needed, on any scale that the spans of one plan share."""


class Planner(ABC):
    """Prefetches from the files of one server."""

    @abstractmethod
    def expecting(self, spans: Iterable[Span]) -> AbstractContextManager[None]: ...


@contextmanager
def expecting(spans: Iterable[Span]) -> Iterator[None]:
    """Announces what the block will read. It is only a hint: any read gives the same bytes without it."""
    planned: dict[Planner, list[Span]] = {}
    for span in spans:
        if planner := span.file.planner:
            planned.setdefault(planner, []).append(span)
    with ExitStack() as stack:
        while planned:
            planner = next(iter(planned))
            stack.enter_context(planner.expecting(planned.pop(planner)))
        yield


def read_ahead(read: Callable[["Location"], object], places: Sequence["Location"]) -> None:
    """Warms the cache before a loop that will `read` each place, by asking a server for all of them in parallel."""

    def attempt(place: Location) -> None:
        with suppress(DamageError, UnsupportedError):  # The caller's loop gets the same error, and handles it.
            read(place)

    if len(places) > 1 and places[0].planner:
        in_threads(attempt, places, min(len(places), _FILES_AT_ONCE))


class Location(ABC):
    """A read-only path. It holds no open file, so a checkpoint may have more shards than a process may open."""

    @property
    def planner(self) -> Planner | None:
        """None for a local file, where a read costs no round trip."""
        return None

    def fresh(self) -> Self:
        """The same location, without cached listings or contents."""
        return self

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def parent(self) -> "Location": ...

    @abstractmethod
    def __truediv__(self, relative: str) -> "Location": ...

    @abstractmethod
    def is_file(self) -> bool: ...

    @abstractmethod
    def is_dir(self) -> bool: ...

    @abstractmethod
    def names(self) -> list[str]:
        """The folder's entries, sorted; none if this is not a folder."""

    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fills the whole buffer, or raises."""

    def read(self, offset: int, count: int) -> bytes:
        buffer = bytearray(count)
        self.read_into(offset, memoryview(buffer))
        return bytes(buffer)

    def blocks(self, start: int = 0, stop: int | None = None) -> Iterator[memoryview]:
        """Streams a range through one buffer, which the next block overwrites."""
        stop = self.size() if stop is None else stop
        buffer = memoryview(bytearray(min(BLOCK, max(stop - start, 0))))
        for offset in range(start, stop, BLOCK):
            block = buffer[: stop - offset]
            self.read_into(offset, block)
            yield block

    def _ends_before(self, stop: int) -> CheckpointError:
        return damaged(self, f"is cut short: it ends before byte {stop:,}", COPY_AGAIN, Kind.CUT_SHORT)

    def stream(self) -> io.BufferedReader:
        return io.BufferedReader(_Stream(self), 1 << 16)

    def files(self, depth: int | None = None) -> Iterator[str]:
        """The relative names of the files below, or with `depth` of those at most so many folders down.

        Links are followed, except one that leads back to a folder that it lies in.
        """
        return self._files_below("", depth)

    def _files_below(self, prefix: str, depth: int | None) -> Iterator[str]:
        level = prefix.count("/")
        if level > _MAX_DEPTH and self.is_dir():
            raise CheckpointError(
                f"{escape(self)} lies more than {_MAX_DEPTH} folders deep, as in a loop of links. "
                "Remove the link, or move the folder out of the checkpoint."
            )
        for name in self.names():
            entry = self / name
            if entry.is_file():
                yield prefix + name
            elif level != depth and not entry._is_loop():
                yield from entry._files_below(f"{prefix}{name}/", depth)

    def _is_loop(self) -> bool:
        """Whether this is a link to a folder that it lies in. A server does not show its links."""
        return False


class LocalPath(Location):
    """A local path that prints as it was typed, and keeps its meaning when the working directory changes."""

    def __init__(self, path: str | os.PathLike[str], start: str = "") -> None:
        self._typed = Path(path)
        self._start = start or ("" if self._typed.is_absolute() else os.getcwd())
        self.path = Path(self._start, self._typed) if self._start else self._typed
        self._text = str(self.path)

    def __str__(self) -> str:
        return str(self._typed)

    @property
    def name(self) -> str:
        return os.path.basename(os.path.abspath(self._text))

    @property
    def parent(self) -> "LocalPath":
        is_unnamed = self._typed.name in ("", "..")
        return LocalPath(self.path.resolve().parent if is_unnamed else self._typed.parent, self._start)

    def __truediv__(self, relative: str) -> "LocalPath":
        return LocalPath(self._typed / relative, self._start)

    def is_file(self) -> bool:
        with reporting_os_errors("read", self):
            return self.path.is_file()

    def is_dir(self) -> bool:
        with reporting_os_errors("read", self):
            return self.path.is_dir()

    def names(self) -> list[str]:
        try:
            return sorted(os.listdir(self._text))
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            if error.errno == errno.ELOOP:  # A link to itself is no folder.
                return []
            raise self._unreadable(error) from error

    def size(self) -> int:
        try:
            return os.stat(self._text).st_size
        except OSError as error:
            raise self._unreadable(error) from error

    def read_into(self, offset: int, buffer: memoryview) -> None:
        try:
            descriptor = os.open(self._text, os.O_RDONLY | os.O_NONBLOCK)  # A named pipe must not block us.
            try:
                while len(buffer) and (count := os.preadv(descriptor, [buffer], offset)):
                    buffer, offset = buffer[count:], offset + count
                    meter.advance()
            finally:
                os.close(descriptor)
        except OSError as error:
            raise self._unreadable(error) from error
        if len(buffer):
            raise self._ends_before(offset + len(buffer))

    def _is_loop(self) -> bool:
        if not os.path.islink(self._text):
            return False
        return os.path.realpath(self._text) in map(os.path.realpath, Path(os.path.abspath(self._text)).parents)

    def _unreadable(self, error: OSError) -> CheckpointError:
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            cause = "is a link to a file that is missing" if self.path.is_symlink() else "is missing"
            return damaged(self, cause, kind=Kind.MISSING)
        return CheckpointError(describe_os_error("read", self, error))


def is_closed(folder: Location) -> bool:
    """Whether it is a folder that we have no permission to list, such as someone's private one in a checkpoint."""
    return (
        isinstance(folder, LocalPath) and os.path.isdir(folder.path) and not os.access(folder.path, os.R_OK | os.X_OK)
    )


def stays_inside(relative: str) -> bool:
    """Whether a name taken from a checkpoint's own files points below the checkpoint's folder."""
    path = PurePosixPath(relative.replace("\\", "/"))
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts and "\0" not in relative


def relative_to(folder: Location, path: object) -> str:
    """The name below `folder` of a location in it; '' for the folder itself."""
    base, text = str(folder), str(path)
    return "" if text == base else text.removeprefix(f"{base.rstrip('/')}/")


def inside(folder: Location, relative: str, named_by: object) -> Location:
    """`folder / relative`, for a name that the file `named_by` gives. Raises if the name leads out of the folder."""
    if not stays_inside(relative):
        advice = "No tool writes such a path. Do not trust this checkpoint."
        raise damaged(named_by, f"names a file outside its folder: {relative[:200]}", advice)
    return folder / relative


class _Stream(io.RawIOBase):
    def __init__(self, file: Location) -> None:
        self._file, self._size, self._position = file, file.size(), 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        wanted = memoryview(buffer)[: self._size - self._position]
        self._file.read_into(self._position, wanted)
        self._position += len(wanted)
        return len(wanted)
