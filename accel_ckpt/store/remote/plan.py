"""Prefetching: the ranges that are about to be read are merged into few requests, which run ahead of the reader."""

import threading
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

from accel_ckpt.location import Span
from accel_ckpt.store.remote.spool import Reader, Spool
from accel_ckpt.threads import Pool, Task

_GAP = 1 << 16
"""Fetching this many unwanted bytes is cheaper than another request."""
_HEADERS = 1024
"""Slack in a request's count of wanted bytes, since a span's headers shift its data by an unknown amount."""


@dataclass(eq=False, slots=True)
class Piece:
    """One request."""

    path: str
    start: int
    stop: int
    task: Task[Reader] | None = None
    turn: float = float("inf")
    wanted: float = -_HEADERS
    served: int = 0
    was_started: bool = False


def pieces_of(path: str, spans: Iterable[Span], size: int, length: int) -> Iterator[Piece]:
    """Merges the spans of one file into requests of at most `length` bytes, in the file's order."""
    piece = None
    for span in sorted(spans, key=lambda span: span.start):
        position = max(span.start, piece.stop if piece else 0)
        stop, whole = min(span.stop, size), span.stop - span.start
        while position < stop:
            if piece is None or position - piece.stop > _GAP or position >= piece.start + length:
                yield from [piece] if piece else []
                piece = Piece(path, position, position)
            piece.stop = min(stop, piece.start + length)
            piece.turn = min(piece.turn, span.first + (span.last - span.first) * (position - span.start) / whole)
            piece.wanted += (piece.stop - position) * span.data / whole
            position = piece.stop
    yield from [piece] if piece else []


@dataclass(eq=False)
class Plan:
    """Keeps each request's data until as many bytes have been read from it as were announced, in any order."""

    pieces: Mapping[str, list[Piece]]
    fetch: Callable[[Spool, Piece], Reader]
    width: int
    _spool: Spool = field(default_factory=Spool)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def __post_init__(self) -> None:
        self._order = sorted((piece for own in self.pieces.values() for piece in own), key=lambda piece: piece.turn)
        self._unread = {piece: index for index, piece in enumerate(self._order)}
        self._spent: dict[str, Piece] = {}
        """Each file's last, which stays a little longer because the count of its bytes is not exact."""
        self._pool = Pool(self.width)

    def piece_at(self, path: str, offset: int) -> Piece | None:
        own = self.pieces.get(path, [])
        index = bisect_right(own, offset, key=lambda piece: piece.start) - 1
        return own[index] if index >= 0 and offset < own[index].stop else None

    def read_into(self, piece: Piece, offset: int, buffer: memoryview) -> None:
        with self._lock:
            task = self._task_of(piece)
            if (index := self._unread.pop(piece, None)) is not None:
                for later in self._order[index + 1 : index + 1 + self.width]:
                    if not later.was_started:
                        self._pool.start(self._task_of(later))
            was_short, piece.served = piece.served <= max(piece.wanted, 0), piece.served + len(buffer)
            if was_short and piece.served > piece.wanted:
                if (spent := self._spent.get(piece.path, piece)) is not piece:
                    spent.task, spent.served = None, 0
                self._spent[piece.path] = piece
        task.result()(offset - piece.start, buffer)

    def _task_of(self, piece: Piece) -> Task[Reader]:
        piece.task, piece.was_started = piece.task or Task(partial(self.fetch, self._spool, piece)), True
        return piece.task

    def close(self) -> None:
        self._pool.drop_queue()
        for piece in self._order:
            piece.task = None
