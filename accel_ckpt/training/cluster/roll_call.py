"""Finds out whether a call under DDP is made by all ranks, or as `if accelerator.is_main_process: save_state()`.

Rank 0 publishes its recent calls in the store. It waits for the other ranks to join a call, for longer if they came to
the last such call, and then decides whether to act with them or alone. Another rank joins the call that matches its
own, and follows the decision, however late it comes. Meetings use other keys, so absent ranks stay in step.
"""

import json
import re
import time
import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from accel_ckpt import meter
from accel_ckpt.errors import CheckpointError
from accel_ckpt.training.cluster.link import Link, link_of_job, notify
from accel_ckpt.training.cluster.ranks import Cluster
from accel_ckpt.training.log import WarnOnce

PATIENCE = {True: 120.0, None: 10.0, False: 0.5}
"""Seconds to wait, by whether the others are expected (None: unknown). The longest is well under NCCL's ten minutes."""
_CALLS_KEY = "roll_call"
_REMEMBERED = 32
_SAVE = "save_state"


@dataclass
class Call:
    action: str
    name: str
    """Of the folder, if the script gave one."""
    moment: int
    """How far the job had come when it was made. A rank that comes late recognises the call by this."""
    steps: int = 0
    iteration: int = 0
    """Accelerate's count of saves, in which ranks that were absent fall behind."""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    state: Literal["open", "together", "alone", "done"] = "open"
    error: str = ""

    @property
    def key(self) -> str:
        return f"{_CALLS_KEY}/{self.id}"

    @property
    def series(self) -> tuple[str, str]:
        """The same for `checkpoint-100` and `checkpoint-200`."""
        return self.action, re.sub(r"\d+", "0", self.name)


class RollCall:
    """One for the whole job, whichever manager saves."""

    def __init__(self, link: Link, rank: int) -> None:
        self._link, self._warn_once = weakref.proxy(link), WarnOnce()
        self._calls: list[Call] = []
        self._joined: set[str] = set()
        if rank == 0:  # A launcher's store outlives its workers.
            link.submit(lambda store: store.delete_key(_CALLS_KEY))

    @contextmanager
    def taken(self, cluster: Cluster, own: Call) -> Iterator[Call]:
        """Yields rank 0's call, whose `state` says what to do.

        "together": all ranks act. "alone": rank 0 acts in the block. "done": rank 0 has acted without this rank.
        """
        if cluster.rank:
            yield self._follow(cluster, own)
            return
        try:
            with cluster.heartbeat():
                self._lead(cluster, own)
            yield own
        except BaseException as error:
            own.error = str(error) or type(error).__name__
            raise
        finally:
            if own.state != "together":
                own.state = "done"
                self._publish(cluster)

    def _lead(self, cluster: Cluster, call: Call) -> None:
        seconds = min(PATIENCE[self._expects_all(cluster, call)], cluster.timeout)
        self._calls.append(call)
        if len(self._calls) > _REMEMBERED:
            forgotten = self._calls.pop(0)
            self._link.submit(lambda store: store.delete_key(forgotten.key))
        self._publish(cluster)
        deadline = time.monotonic() + seconds
        with self._link.listening() as sleep:
            while not (is_together := self._have_all_joined(cluster, call)) and time.monotonic() < deadline:
                while not (sleep() or time.monotonic() > deadline):
                    meter.advance()
        call.state = "together" if is_together else "alone"
        self._publish(cluster)
        if not is_together and call.action == _SAVE:
            self._warn_once(
                f"Not all ranks called save_state within {seconds:g} s, so rank 0 saves alone. Such a checkpoint lacks "
                "the other ranks' random states. Call it on every rank to keep them, or pass alone=True not to wait.",
                topic="alone",
            )

    def _expects_all(self, cluster: Cluster, call: Call) -> bool | None:
        """Whether all came to the last such call, even if late. A new name is expected to go as the last call did."""
        if _is_first_load(call):
            return True
        earlier = [each for each in self._calls if each.action == call.action and not _is_first_load(each)]
        alike = [each for each in earlier if each.series == call.series]
        if not earlier:
            return None
        last = (alike or earlier)[-1]
        if last.state != "together" and not self._have_all_joined(cluster, last):
            return False
        return True if alike else None

    def _have_all_joined(self, cluster: Cluster, call: Call) -> bool:
        return bool(self._link.call(lambda store: store.add(call.key, 0), cluster.timeout) >= cluster.world - 1)

    def _publish(self, cluster: Cluster) -> None:
        published = json.dumps([asdict(call) for call in self._calls]).encode()
        self._link.call(lambda store: notify(store, range(1, cluster.world), {_CALLS_KEY: published}), cluster.timeout)

    def _follow(self, cluster: Cluster, own: Call) -> Call:
        call: Call | None = None
        started = time.monotonic()

        def is_decided(store: Any) -> bool:
            nonlocal call
            published = {each["id"]: Call(**each) for each in json.loads(store.compare_set(_CALLS_KEY, "", "") or "[]")}
            self._joined &= published.keys()
            call = published.get(call.id) if call else None
            waited = time.monotonic() - started
            if not call:
                not_joined = [each for each in published.values() if each.id not in self._joined]
                call = _match(own, not_joined, is_late=waited > min(PATIENCE[None], cluster.timeout / 2))
                if call:
                    self._joined.add(call.id)
                    if store.add(call.key, 1) == cluster.world - 1:
                        notify(store, [0])
            if call:
                return call.state in ("together", "done")
            patience = PATIENCE[True] if _is_first_load(own) else PATIENCE[None]
            return own.action != _SAVE and waited > min(patience, cluster.timeout / 2)  # It can load by itself.

        cluster.wait_until(own.action, is_decided)
        if call and call.error and call.state == "done":
            raise CheckpointError(f"Rank 0 saved alone, and failed: {call.error}")
        return call or own


def _is_first_load(call: Call) -> bool:
    """Ranks come to their first load minutes apart."""
    return call.action != _SAVE and not call.moment


def _match(own: Call, calls: list[Call], is_late: bool) -> Call | None:
    """The call of rank 0's that this rank means. Ranks that give different folders match too: the save then says so."""
    calls = [call for call in calls if call.action == own.action and call.state != "together"]
    open_ones = [call for call in calls if call.state == "open"]
    missed = [call for call in reversed(calls) if call.moment == own.moment]
    ranked = [call for call in open_ones if call.name == own.name]
    ranked += [call for call in missed if call.name == own.name and (call.name or is_late)]
    ranked += [call for call in open_ones if call.series == own.series]
    if is_late:  # Until then, rank 0 may be in a call of its own, which the one that this rank means will follow.
        ranked += missed
    return next(iter(ranked), None)


_roll_calls: weakref.WeakKeyDictionary[Link, RollCall] = weakref.WeakKeyDictionary()


def roll_call_of_job(rank: int) -> RollCall:
    link = link_of_job()
    if link not in _roll_calls:
        _roll_calls[link] = RollCall(link, rank)
    return _roll_calls[link]
