"""A wait for other ranks, which ends when they come, when one of them gives up, or when none makes progress.

A round is a generation of meetings: all their keys lie under the round's token. A rank that gives up starts a new
round, whose token is followed by its reason. Ranks that are still in the old round raise that reason, so a late rank
never takes part in the meeting of a later operation.
"""

import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from accel_ckpt.errors import first_few
from accel_ckpt.training.cluster.link import PATIENCE_SECONDS, Link, notify
from accel_ckpt.training.cluster.tree import children_of
from accel_ckpt.training.cluster.watchdog import StallError, Watch, whereabouts
from accel_ckpt.training.log import logger

T = TypeVar("T")
UPLOADING = "uploading"
"""A counter of the nodes that are uploading to the mirror."""
TERMINATING = "terminating"
_AT_WORK = "background/at work"
_TOKEN_LENGTH = 32
_LINGER_SECONDS = 0.3
_MOST_NAMED = 8


class Channel(NamedTuple):
    """The meetings of one thread on each rank."""

    name: str
    work: str
    """The thread whose progress, on any rank, keeps this channel's waits from timing out."""


TRAINING = Channel("training", "training")
VOTES = Channel("votes", "training")
BACKGROUND = Channel("background", "background")


@dataclass(frozen=True)
class Wording:
    """What messages call the meetings, in the terms of the user's script, and what they advise if a rank is absent."""

    names: dict[str, str] = field(default_factory=dict)
    advice: str = "Make the call on every rank, not on rank 0 alone: remove any `if accelerator.is_main_process`."

    def of(self, action: str) -> str:
        return self.names.get(action, action)


class Reopened(Exception):
    """The round was one of an earlier start of the job, and rank 0 has only now begun a new one. Try again."""


class Round:
    """The round that one operation of this rank is in, on one channel."""

    def __init__(self, link: Link, channel: Channel, world: int, timeout: float, wording: Wording) -> None:
        self.link, self.channel, self.rank, self.world, self.timeout = link, channel, link.rank, world, timeout
        self._wording = wording
        self.token = b""
        self._exchange: Future[None] | None = None
        self._progress: int | None = None
        self._stuck_at = ""
        self._signs_of_work = 0
        self._last_sign_of_work = 0.0
        """When any rank was last known to be at its part of a background save, even without progress."""

    def call(self, job: Callable[[Any], T]) -> T:
        return self.link.call(job, self.timeout)

    def key(self, name: str) -> str:
        return f"{self.channel.name}/{self.token[:_TOKEN_LENGTH].decode()}/{name}"

    def message_key(self, rank: int) -> str:
        return self.key(f"from/{rank}")

    def current_token(self, store: Any) -> bytes:
        return store.compare_set(self.channel.name, "", "0" * _TOKEN_LENGTH)  # type: ignore[no-any-return]

    def enter(self) -> None:
        """Before the work for a meeting. The operation stays in the round that its first meeting finds."""
        link, name = self.link, self.channel.name
        if self.rank == 0 and name not in link.opened:  # A launcher's store outlives its workers.
            if not link.opened:
                self.call(lambda store: [store.delete_key(key) for key in (TERMINATING, UPLOADING)])
            link.opened.add(name)
            self.call(lambda store: notify(store, range(1, self.world), {name: uuid.uuid4().hex.encode()}))
        self.token = self.token or self.call(self.current_token)

    def wait(self, action: str, look: Callable[[Any], T | None], watch: Watch, when_slow: Callable[[], None]) -> T:
        """Returns what `look` finds in the store. Whoever puts it there must `notify` this rank."""
        waiting_key, logger_key = self.key(f"waits/{self.rank}"), self.key("logger")
        started, is_overdue = time.monotonic(), False
        self._last_sign_of_work = started
        own_keys: list[str] = []
        interval = min(1, self.timeout / 4)
        try:
            with watch.waiting(), self.link.listening() as sleep:
                while (found := self._look(look)) is None:
                    waited = time.monotonic() - started
                    if not own_keys and waited > interval:  # So that the others do not take this rank for absent.
                        own_keys.append(waiting_key)
                        self.call(lambda store: store.set(waiting_key, action))
                        when_slow()
                    if watch.has_stalled:
                        raise self._give_up(self._describe_stall(action))
                    if self._is_deserted():
                        raise self._give_up(self._describe_death(action))
                    if waited > PATIENCE_SECONDS and not is_overdue:
                        is_overdue = True
                        if self.call(lambda store: store.add(logger_key, 1)) == 1:  # Only the first rank logs it.
                            own_keys.append(logger_key)
                            self._log_wait(action, is_moving=watch.quiet < PATIENCE_SECONDS / 2)
                    next_look = time.monotonic() + min(interval + waited, 5 * interval)  # If no notification comes.
                    while not (sleep() or watch.has_stalled or time.monotonic() > next_look):
                        pass
                return found
        finally:
            if own_keys:
                self.link.submit(lambda store: [store.delete_key(key) for key in own_keys])

    def _look(self, look: Callable[[Any], T | None]) -> T | None:
        """Calls `look` once. If it finds nothing because a new round has begun, raises."""

        def find(store: Any) -> tuple[T | None, bytes]:
            found = look(store)
            if found is None:
                return None, self.current_token(store)
            return found, self.token

        found, token = self.call(find)
        if token == self.token:
            return found
        self.token = token
        if reason := token[_TOKEN_LENGTH:].decode():
            raise StallError(reason)
        raise Reopened

    def _log_wait(self, action: str, is_moving: bool) -> None:
        ranks, details = self._absent(action)
        said = f"{self._wording.of(action)} has waited {PATIENCE_SECONDS:g} s for rank {ranks}"
        if is_moving:
            logger.info(f"{said}, where work goes on.")
        else:
            logger.warning(f"{said}, and gives up after {self.timeout:g} s without progress. {details}")

    def _describe_stall(self, action: str) -> str:
        ranks, details = self._absent(action)
        return (
            f"{self._wording.of(action)} waited {self.timeout:g} s for rank {ranks}, which did not join it and made "
            f"no progress. {details} If the rank is only slow, raise `timeout`."
        )

    def _is_deserted(self) -> bool:
        """A script often fails because another rank has died. That rank will never finish its part of the save."""
        if self.channel is not BACKGROUND or not self.link.has_script_failed:
            return False
        return time.monotonic() - self._last_sign_of_work > PATIENCE_SECONDS

    def _describe_death(self, action: str) -> str:
        ranks, _ = self._absent(action)
        return (
            f"The background save is given up: the script has failed, and rank {ranks} has shown no sign of life for "
            f"{PATIENCE_SECONDS:g} s. See that rank's log. Earlier checkpoints are untouched."
        )

    def _give_up(self, reason: str) -> StallError:
        self.end(reason)
        return StallError(reason)

    def end(self, reason: str) -> None:
        """Starts a new round, so that every rank that waits in this one raises `reason`."""

        def replace_token(store: Any) -> None:
            new = (uuid.uuid4().hex + reason).encode()
            if store.compare_set(self.channel.name, self.token, new) == new:
                notify(store, range(self.world))

        logger.error(reason)
        self.call(replace_token)
        time.sleep(_LINGER_SECONDS)  # This process may host the store, from which the others read the reason.

    def _absent(self, action: str) -> tuple[str, str]:
        """The ranks that hold up the meeting, and what is known of them. Follows the missing messages down the tree."""

        def read(store: Any, key: str) -> str:
            return store.compare_set(key, "", "").decode()  # type: ignore[no-any-return]

        def look(store: Any) -> tuple[str, str]:
            absent: dict[int, str] = {}
            to_ask = [range(self.world)]
            while to_ask and len(absent) < _MOST_NAMED:
                subtree = to_ask.pop()
                waits_in = action if subtree.start == self.rank else read(store, self.key(f"waits/{subtree.start}"))
                if waits_in == action:
                    to_ask += [c for c in children_of(subtree)[::-1] if not store.check([self.message_key(c.start)])]
                else:
                    absent[subtree.start] = waits_in
            absent = absent or {0: ""}
            stuck_at = {rank: read(store, f"{self.channel.work}/stuck/{rank}") for rank in absent}
            known = [f"Rank {rank} is stuck {place}." for rank, place in stuck_at.items() if place]
            others = [f"Rank {rank} is in {self._wording.of(other)}." for rank, other in absent.items() if other]
            unknown = [*others[:3], "It may be stopped, or wait for its GPU.", self._wording.advice]
            return first_few(absent), " ".join(known[:3] or unknown)

        return self.call(look)

    def share(self, watch: Watch) -> None:
        """For the watchdog: publishes this rank's progress, or where it is stuck, and reads the others' progress."""

        def exchange(store: Any) -> None:
            news, watch.has_news = int(watch.has_news), False
            before, self._progress = self._progress, store.add(f"{self.channel.work}/progress", news)
            if before is not None and self._progress - news != before:  # Another rank has added to the counter.
                watch.quiet = 0.0
            if self.channel is BACKGROUND:
                before, self._signs_of_work = self._signs_of_work, store.add(_AT_WORK, int(not watch.is_waiting))
                if self._signs_of_work != before:
                    self._last_sign_of_work = time.monotonic()
            is_stuck = not watch.is_waiting and watch.idle > min(PATIENCE_SECONDS / 2, self.timeout / 4)
            self._report(store, whereabouts(watch.thread) if is_stuck else "")

        if self._exchange is None or self._exchange.done():
            self._exchange = self.link.submit(exchange)

    def _report(self, store: Any, stuck_at: str) -> None:
        if stuck_at != self._stuck_at:
            store.set(f"{self.channel.work}/stuck/{self.rank}", stuck_at.encode(errors="replace"))
            self._stuck_at = stuck_at

    def leave(self) -> None:
        if self._exchange:
            self.link.submit(lambda store: self._report(store, ""))
