"""One operation's messages and waits on one channel.

All keys of a meeting lie under the token of the channel's present round. A rank that gives up sets a new token, with
its reason. Ranks in the old round raise that reason, so a late one never takes part in a later operation's meeting.
"""

import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from accel_ckpt.errors import first_few
from accel_ckpt.training.cluster.link import PATIENCE_SECONDS, Link
from accel_ckpt.training.cluster.tcp import UnreachableError
from accel_ckpt.training.cluster.watchdog import StallError, Watch, whereabouts
from accel_ckpt.training.log import logger

T = TypeVar("T")
UPLOADING = "uploading"
"""A counter of the nodes that are uploading to the mirror."""
_LONGEST_PAUSE = 0.1
_LAST_READ_SECONDS = 10
_YES = 1 << 32
"""A vote's counter holds the voters in its low half, and the ayes in its high half."""
ADVICE = "It must be called on every rank, not on rank 0 alone: remove any `if accelerator.is_main_process` around it."


class Reopened(Exception):
    """The round was left from an earlier start of the job, and rank 0 has only now begun its own."""


class Round:
    def __init__(self, link: Link, channel: str, rank: int, world: int, timeout: float) -> None:
        self._link, self._channel, self._rank, self._world, self._timeout = link, channel, rank, world, timeout
        self._token = b""
        self._exchange: Future[None] | None = None
        self._progress: int | None = None
        self._stands = ""

    def _call(self, job: Callable[[Any], T]) -> T:
        return self._link.call(job, self._timeout)

    def _key(self, name: str) -> str:
        return f"{self._channel}/{self._token[:32].decode()}/{name}"

    def _present_token(self, store: Any) -> bytes:
        return store.compare_set(self._channel, "", "0" * 32)  # type: ignore[no-any-return]

    def enter(self) -> None:
        """Before the work for a meeting. The operation stays in the round that its first meeting finds."""
        if self._rank == 0 and self._channel not in self._link.opened:  # A launcher's store outlives its workers.
            self._call(lambda store: store.set(self._channel, uuid.uuid4().hex))
            if not self._link.opened:
                self._call(lambda store: [store.delete_key(key) for key in ("terminating", UPLOADING)])
            self._link.opened.add(self._channel)
        self._token = self._token or self._call(self._present_token)

    def ask(self, action: str, letter: object, watch: Watch, when_slow: Callable[[], None]) -> Any:
        """Sends the letter to rank 0, and returns its answer."""
        reply = f"{self._channel}/to/{uuid.uuid4().hex}"
        while True:
            self._link.put(self._key(f"from/{self._rank}"), (reply, letter), self._channel, 0, self._timeout)
            try:
                self._wait(action, lambda store: store.check([reply]), watch, when_slow)
            except Reopened:
                continue
            return self._take(reply)

    def collect(self, action: str, watch: Watch, when_slow: Callable[[], None]) -> list[tuple[str, Any]]:
        """On rank 0: the others' addresses and letters."""
        keys, token = [self._key(f"from/{rank}") for rank in range(1, self._world)], self._token
        self._wait(action, lambda store: store.check(keys) and self._present_token(store) == token, watch, when_slow)
        return [self._take(key) for key in keys]

    def _take(self, key: str) -> Any:
        try:
            return self._link.take(key, self._timeout)
        except UnreachableError as error:  # The store still answers, so the others need not wait.
            self._end(f"On rank {self._rank}: {error}")
            raise

    def wait_until(self, action: str, is_over: Callable[[Any], bool], watch: Watch) -> None:
        """For something in the store that belongs to no round."""
        while True:
            with suppress(Reopened):
                return self._wait(action, is_over, watch, lambda: None)

    def answer(self, answers: dict[str, object]) -> None:
        for rank, (address, answer) in enumerate(answers.items(), 1):
            self._link.put(address, answer, self._channel, rank, self._timeout)
        # This process may host the store, and must not exit while a peer has yet to read from it.
        started, unread = time.monotonic(), list(answers)
        while unread and time.monotonic() - started < _LAST_READ_SECONDS:
            if self._call(lambda store: store.check(unread[-1:])):
                pause(started)
            else:
                unread.pop()

    def vote(self, action: str, vote: bool, watch: Watch, by_meeting: Callable[[], bool]) -> bool:
        """A round's first vote is a meeting, which proves that all ranks are in it."""
        key, number = self._link.votes.get(self._channel, ("", 0))
        if key != self._key("votes"):
            outcome = by_meeting()
            self._link.votes[self._channel] = self._key("votes"), 1
            return outcome
        self._link.votes[self._channel] = key, number + 1
        count: int = self._call(lambda store: store.add(f"{key}/{number}", 1 + _YES * vote))

        def is_complete(store: Any) -> bool:
            nonlocal count
            count = int(store.add(f"{key}/{number}", 0))
            return count % _YES == self._world

        if count % _YES == self._world:  # All have voted again, so all have read the last result.
            self._link.submit(lambda store: store.delete_key(f"{key}/{number - 1}"))
        else:
            self._wait(action, is_complete, watch, lambda: None)
        return count >= _YES

    def _wait(self, action: str, is_over: Callable[[Any], bool], watch: Watch, when_slow: Callable[[], None]) -> None:
        mark, speaker = self._key(f"waits/{self._rank}"), self._key("speaker")
        started, has_asked_to_speak = time.monotonic(), False
        own: list[str] = []
        try:
            with watch.waiting():
                while token := self._call(lambda store: b"" if is_over(store) else self._present_token(store)):
                    if token != self._token:
                        self._token = token
                        raise StallError(token[32:].decode()) if token[32:] else Reopened()
                    waited = time.monotonic() - started
                    if not own and waited > min(1, self._timeout / 4):
                        own.append(mark)
                        self._call(lambda store: store.set(mark, action))
                        when_slow()
                    if watch.has_stalled:
                        raise self._give_up(action)
                    if waited > PATIENCE_SECONDS and not has_asked_to_speak:
                        has_asked_to_speak = True
                        if self._call(lambda store: store.add(speaker, 1)) == 1:
                            own.append(speaker)
                            self._say_for_whom(action, is_moving=watch.quiet < PATIENCE_SECONDS / 2)
                    pause(started)
        finally:
            if own:
                self._link.submit(lambda store: [store.delete_key(key) for key in own])

    def _say_for_whom(self, action: str, is_moving: bool) -> None:
        ranks, details = self._absent(action)
        said = f"{action} has waited {PATIENCE_SECONDS:g} s for rank {ranks}"
        if is_moving:
            logger.info(f"{said}, where work goes on.")
        else:
            logger.warning(f"{said}, and gives up after {self._timeout:g} s without progress. {details}")

    def _give_up(self, action: str) -> StallError:
        ranks, details = self._absent(action)
        reason = (
            f"{action} waited {self._timeout:g} s for rank {ranks}, which did not join it and made no progress. "
            f"{details} If the rank is only slow, raise `timeout`."
        )
        self._end(reason)
        return StallError(reason)

    def _end(self, reason: str) -> None:
        logger.error(reason)
        self._call(lambda store: store.compare_set(self._channel, self._token, (uuid.uuid4().hex + reason).encode()))
        time.sleep(3 * _LONGEST_PAUSE)  # This process may host the store, from which the others read the reason.

    def _absent(self, action: str) -> tuple[str, str]:
        """The ranks that are not waiting here, and what they last reported."""

        def read(store: Any, key: str) -> str:
            return store.compare_set(key, "", "").decode()  # type: ignore[no-any-return]

        def look(store: Any) -> tuple[str, str]:
            waits = {rank: read(store, self._key(f"waits/{rank}")) for rank in range(self._world)}
            absent = [rank for rank in waits if waits[rank] != action and rank != self._rank] or [0]
            stands = {rank: read(store, f"{self._channel}/stands/{rank}") for rank in absent}
            known = [f"Rank {rank} is stuck {place}." for rank, place in stands.items() if place]
            others = [f"Rank {rank} is in {waits[rank]}." for rank in absent if waits[rank] not in ("", action)]
            return first_few(absent), " ".join(known[:3] or [*others[:3], "It may be stopped or busy.", ADVICE])

        return self._call(look)

    def share(self, watch: Watch) -> None:
        """For the watchdog: tells the others of this rank's progress, or where it stands, and hears of theirs."""

        def exchange(store: Any) -> None:
            news, watch.has_news = int(watch.has_news), False
            before, self._progress = self._progress, store.add(f"{self._channel}/progress", news)
            if before is not None and self._progress - news != before:
                watch.quiet = 0.0
            is_stuck = not watch.is_waiting and watch.idle > min(PATIENCE_SECONDS / 2, self._timeout / 4)
            self._report(store, whereabouts(watch.thread) if is_stuck else "")

        if self._exchange is None or self._exchange.done():
            self._exchange = self._link.submit(exchange)

    def _report(self, store: Any, stands: str) -> None:
        if stands != self._stands:
            store.set(f"{self._channel}/stands/{self._rank}", stands.encode(errors="replace"))
            self._stands = stands

    def leave(self) -> None:
        if self._exchange:
            self._link.submit(lambda store: self._report(store, ""))


def pause(started: float) -> None:
    """Short waits end promptly, and long ones spare the store. A blocking wait would lock out other threads."""
    time.sleep(min(max((time.monotonic() - started) / 20, 0.0001), _LONGEST_PAUSE))
