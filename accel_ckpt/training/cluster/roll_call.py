"""Finds out whether a save under DDP is called by all ranks, or as `if accelerator.is_main_process: save_state()`.

Rank 0 posts its recent calls on a board, and alone decides about each. Another rank signs the call that matches its
own, and follows the decision, however late it comes. No key is shared with meetings, so absent ranks stay in step.
"""

import inspect
import json
import os
import time
import uuid
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from traceback import walk_stack
from typing import Any, Literal

from accel_ckpt.errors import CheckpointError
from accel_ckpt.training.cluster.link import Link, link_of_job
from accel_ckpt.training.cluster.ranks import Cluster
from accel_ckpt.training.cluster.rounds import pause
from accel_ckpt.training.log import WarnOnce

LONG_SECONDS = 10.0
SHORT_SECONDS = 0.5
_SLOW_SECONDS = 120.0
"""Well short of the ten minutes after which NCCL ends ranks that wait in the next step."""
_BOARD = "roll_call"
_REMEMBERED = 32
_SAVE = "save_state"


@dataclass
class Call:
    name: str
    """Of the folder, if the script gave one."""
    moment: int
    """Where in the job it was made, by which a rank that comes late knows it."""
    steps: int = 0
    iteration: int = 0
    """Accelerate's count of saves, in which ranks that were absent fall behind."""
    site: int = 0
    """Stands for the lines of the script that led here."""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    state: Literal["open", "together", "alone", "done"] = "open"
    error: str = ""

    @property
    def key(self) -> str:
        return f"{_BOARD}/{self.id}"


class RollCall:
    """One for the whole job, whichever manager saves."""

    def __init__(self, link: Link, rank: int) -> None:
        self._link, self._warn_once = weakref.proxy(link), WarnOnce()
        self._board: list[Call] = []
        self._signed: set[str] = set()
        self._is_alone_at: dict[int, bool] = {}
        """By site, what its last call showed."""
        self._was_alone = False
        self._unanswered: list[Call] = []
        if rank == 0:  # A launcher's store outlives its workers.
            link.submit(lambda store: store.delete_key(_BOARD))

    @contextmanager
    def taken(self, cluster: Cluster, own: Call, action: str = _SAVE) -> Iterator[Call]:
        """Gives rank 0's call: to act "together", for rank 0 to act "alone" in the block, or "done" by it."""
        own.site = _site()
        if cluster.rank:
            yield self._answer(cluster, own, action)
            return
        try:
            with cluster.heartbeat():
                self._hold(cluster, own, action)
            yield own
        except BaseException as error:
            own.error = str(error) or type(error).__name__
            raise
        finally:
            if own.state != "together":
                own.state = "done"
                self._post(cluster)

    def _hold(self, cluster: Cluster, call: Call, action: str) -> None:
        for earlier in [earlier for earlier in self._unanswered if self._is_full(cluster, earlier)]:
            self._unanswered.remove(earlier)
            self._is_alone_at[earlier.site] = self._was_alone = False
        is_expected_alone = self._is_alone_at.get(call.site, self._was_alone and action == _SAVE)
        seconds = min(SHORT_SECONDS if is_expected_alone else LONG_SECONDS, cluster.timeout)
        if self._is_alone_at.get(call.site) is False or (action != _SAVE and not call.moment):
            # All have come to this line before, or the job is starting, so one may be slow.
            seconds = min(_SLOW_SECONDS, cluster.timeout)
        self._board.append(call)
        if len(self._board) > _REMEMBERED:
            forgotten = self._board.pop(0)
            self._unanswered = [earlier for earlier in self._unanswered if earlier is not forgotten]
            self._link.submit(lambda store: store.delete_key(forgotten.key))
        self._post(cluster)
        started = time.monotonic()
        while not (is_full := self._is_full(cluster, call)) and time.monotonic() - started < seconds:
            pause(started)
        call.state = "together" if is_full else "alone"
        self._is_alone_at[call.site] = self._was_alone = not is_full
        self._post(cluster)
        if not is_full:
            self._unanswered.append(call)
        if not is_full and action == _SAVE:
            self._warn_once(
                f"Not all ranks called save_state within {seconds:g} s, so rank 0 saves alone. Such a checkpoint lacks "
                "the other ranks' random states. Call it on every rank to keep them, or pass alone=True not to wait.",
                topic="alone",
            )

    def _is_full(self, cluster: Cluster, call: Call) -> bool:
        return bool(self._link.call(lambda store: store.add(call.key, 0), cluster.timeout) >= cluster.world - 1)

    def _post(self, cluster: Cluster) -> None:
        board = json.dumps([asdict(call) for call in self._board])
        self._link.call(lambda store: store.set(_BOARD, board), cluster.timeout)

    def _answer(self, cluster: Cluster, own: Call, action: str) -> Call:
        call: Call | None = None
        started = time.monotonic()

        def is_decided(store: Any) -> bool:
            nonlocal call
            board = {each["id"]: Call(**each) for each in json.loads(store.compare_set(_BOARD, "", "") or "[]")}
            self._signed &= board.keys()
            call = board.get(call.id) if call else None
            # A save that rank 0 has made from another line may be followed at once by the one that this rank means.
            is_late = time.monotonic() - started > min(LONG_SECONDS, cluster.timeout / 2)
            unsigned = (each for each in board.values() if each.id not in self._signed)
            meant = [each for each in unsigned if is_late or each.state == "open" or each.site == own.site]
            if not call and (call := _match(own, meant)):
                self._signed.add(call.id)
                store.add(call.key, 1)
            return bool(call and call.state in ("together", "done"))

        cluster.wait_until(action, is_decided)
        assert call
        if call.error and call.state == "done":
            raise CheckpointError(f"Rank 0 saved alone, and failed: {call.error}")
        return call


def _match(own: Call, calls: list[Call]) -> Call | None:
    """Ranks that give different folders on one line are in the same save, which then tells them so."""
    calls = [call for call in calls if call.state == "open" or (call.state != "together" and call.moment == own.moment)]
    same_name = [call for call in calls if call.name == own.name]
    same_site = [call for call in calls if call.site == own.site]
    ranked = [call for call in same_name if call in same_site] or same_name[::-1] or same_site[::-1]
    return next(iter(ranked), None)


def _site() -> int:
    """The same on all machines, wherever the script lies."""
    frames = walk_stack(inspect.currentframe())
    return zlib.crc32(ascii([(os.path.basename(frame.f_code.co_filename), line) for frame, line in frames]).encode())


_roll_calls: weakref.WeakKeyDictionary[Link, RollCall] = weakref.WeakKeyDictionary()


def roll_call_of_job(rank: int) -> RollCall:
    if (link := link_of_job()) not in _roll_calls:
        _roll_calls[link] = RollCall(link, rank)
    return _roll_calls[link]
