"""What all remote locations share: bounded retries, and addresses that never show a credential."""

import posixpath
import re
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Self, TypeVar

from accel_ckpt.errors import CheckpointError, damaged, escape
from accel_ckpt.location import Location

T = TypeVar("T")
PAUSES = (0.5, 2.0, 8.0)
"""Seconds before each further attempt."""
_STREAM_BLOCK = 16 << 20


class TransferError(CheckpointError):
    """The connection or the server failed. That says nothing about the file."""


class Transient(Exception):
    """A failure that may pass."""


def without_secrets(text: object) -> str:
    """Drops the password and the query, which may be a signature, from each URL or URL path in a text."""
    return re.sub(r"(/[^\s?]*)\?\S+", r"\1", re.sub(r"(?<=://)[^/\s]*@", "", str(text)))


def retrying(location: object, attempt: Callable[[], T]) -> T:
    for pause in (*PAUSES, None):
        try:
            return attempt()
        except Transient as error:
            reason = escape(without_secrets(error))
            if pause is not None:
                time.sleep(pause)
    # Not chained: the client library's own error may quote a signed address.
    raise TransferError(
        f"The transfer of {location} broke, {len(PAUSES) + 1} times: {reason}. "
        "The file on the server may well be sound. Check the connection, and run this again to go on."
    )


def refusal(location: object, reason: object) -> TransferError:
    said = escape(without_secrets(reason))
    return TransferError(f"The server refuses access to {location}: {said}. Check your credentials.")


class Remote(Location):
    """Paths below one server. What is learnt about them is remembered, so make a new one to see changes."""

    def __init__(self, origin: str, path: str) -> None:
        self._origin, self._path = origin, path
        self._kinds: dict[str, int | None] = {}
        """A file's size, -1 for a folder, None for nothing."""
        self._listings: dict[str, list[str]] = {}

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

    def _kind(self) -> int | None:
        if self._path not in self._kinds:
            siblings = self._listings.get(self.parent._path) if self.parent._path != self._path else None
            self._kinds[self._path] = None if siblings and self.name not in siblings else retrying(self, self._look)
        return self._kinds[self._path]

    def is_file(self) -> bool:
        return self._kind() not in (None, -1)

    def is_dir(self) -> bool:
        return self._kind() == -1

    def size(self) -> int:
        if (size := self._kind()) is None or size < 0:
            raise damaged(self, "is missing", "Upload it again, or use another checkpoint.")
        return size

    def names(self) -> list[str]:
        if self._path not in self._listings:
            may_be_folder = self._kinds.get(self._path, -1) == -1
            self._listings[self._path] = sorted(retrying(self, self._list)) if may_be_folder else []
        return self._listings[self._path]

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if offset + len(buffer) > self.size():
            raise self._ends_before(offset + len(buffer))
        if len(buffer):
            retrying(self, lambda: self._fetch(offset, buffer))

    def blocks(self, start: int = 0, stop: int | None = None) -> Iterator[memoryview]:
        return self._blocks(start, stop, _STREAM_BLOCK)

    @abstractmethod
    def _look(self) -> int | None: ...

    @abstractmethod
    def _list(self) -> list[str]: ...

    @abstractmethod
    def _fetch(self, offset: int, buffer: memoryview) -> None: ...
