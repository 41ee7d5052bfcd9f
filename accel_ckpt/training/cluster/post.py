"""A meeting's messages. Letters go up the tree, and are merged on the way; rank 0's answers come down it."""

import pickle
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from accel_ckpt.training.cluster.link import Parcel, ring
from accel_ckpt.training.cluster.rounds import Reopened, Round
from accel_ckpt.training.cluster.tcp import UnreachableError
from accel_ckpt.training.cluster.tree import children_of, path_to
from accel_ckpt.training.cluster.watchdog import StallError, Watch

_LAST_READ_SECONDS = 10
Judge = Callable[[Any], Sequence[Any]]
"""From the merged letter to an answer for each rank."""


class Post:
    """For one operation."""

    def __init__(self, round_: Round, watch: Watch) -> None:
        self.round, self._watch = round_, watch
        *above, self._subtree = path_to(round_.rank, round_.world)
        self._parent = above[-1] if above else None
        self._children = children_of(self._subtree)
        self._has_answered = False

    def exchange(
        self, action: str, letter: Any, merge: Callable[[Any, Any], Any], judge: Judge, when_slow: Callable[[], None]
    ) -> Any:
        """Returns this rank's answer. `merge` is given two neighbouring ranges' letters, in the ranks' order."""
        self._has_answered = False
        self._open(action, when_slow)
        addresses = []
        for address, parcel in self._collect(action, when_slow):
            addresses.append(address)
            letter = merge(letter, self._unpack(parcel))
        answer = self._pass_on(action, letter, judge, addresses, when_slow)
        self._has_answered = True
        return answer

    def _open(self, action: str, when_slow: Callable[[], None]) -> None:
        """A round begins with an empty meeting. Until then, its keys may be those of an earlier start of the job."""
        round_ = self.round
        while round_.link.rounds.get(round_.channel.name) != round_.token:
            with suppress(Reopened):
                addresses = [address for address, _ in self._collect(action, when_slow)]
                self._pass_on(action, None, lambda _: [None] * round_.world, addresses, when_slow)
                round_.link.rounds[round_.channel.name] = round_.token

    def _collect(self, action: str, when_slow: Callable[[], None]) -> Iterator[tuple[str, Parcel]]:
        """The children's addresses and letters."""
        round_ = self.round
        keys, token = [round_.letter_key(child.start) for child in self._children], round_.token

        def take(store: Any) -> list[bytes] | None:
            if not store.check(keys) or round_.present_token(store) != token:
                return None
            posted: list[bytes] = store.multi_get(keys)
            for key in keys:
                store.delete_key(key)
            return posted

        posted = round_.wait(action, take, self._watch, when_slow) if keys else []
        while posted:
            yield pickle.loads(posted.pop(0))

    def _pass_on(
        self, action: str, letter: Any, judge: Judge, addresses: list[str], when_slow: Callable[[], None]
    ) -> Any:
        answers = self._ask(action, letter, self._parent, when_slow) if self._parent else judge(letter)
        self._answer(addresses, answers)
        return answers[0]

    def _ask(self, action: str, letter: Any, parent: range, when_slow: Callable[[], None]) -> Sequence[Any]:
        round_, address = self.round, f"to/{uuid.uuid4().hex}"
        value = pickle.dumps((address, self._pack(letter, parent.start)))
        key, arrivals = round_.letter_key(round_.rank), round_.key(f"arrivals/{parent.start}")

        def send(store: Any) -> None:
            store.set(key, value)
            if store.add(arrivals, 1) % len(children_of(parent)) == 0:
                ring(store, [parent.start])

        def take(store: Any) -> bytes | None:
            if not store.check([address]):
                return None
            answer: bytes = store.get(address)
            store.delete_key(address)
            return answer

        round_.call(send)
        answers: Sequence[Any] = self._unpack(pickle.loads(round_.wait(action, take, self._watch, when_slow)))
        return answers

    def _answer(self, addresses: list[str], answers: Sequence[Any]) -> None:
        """Passes the children theirs, and counts this rank among those that no longer need the store."""
        round_, first = self.round, self._subtree.start
        readers, receipt = round_.key("readers"), round_.key("all have read")
        values = {} if self._parent else {readers: b"0", receipt: b""}
        for address, child in zip(addresses, self._children, strict=True):
            values[address] = pickle.dumps(self._pack(answers[child.start - first : child.stop - first], child.start))

        def send(store: Any) -> None:
            if values:
                ring(store, [child.start for child in self._children], values)
            if self._parent and store.add(readers, 1) == round_.world - 1:
                ring(store, [0], {receipt: b"yes"})

        round_.call(send)

    def _pack(self, message: object, reader: int) -> Parcel:
        return self.round.link.pack(message, self.round.channel.name, reader, self.round.timeout)

    def _unpack(self, parcel: Parcel) -> Any:
        try:
            return self.round.link.unpack(parcel, self.round.timeout)
        except UnreachableError as error:  # The store still answers, so the others need not wait.
            self.round.end(f"On rank {self.round.rank}: {error}")
            raise

    def await_readers(self) -> None:
        """Ends the operation. Rank 0 may host the store, and must not exit while another has yet to read from it."""
        if self._parent or not self._has_answered:
            return
        receipt, deadline = self.round.key("all have read"), time.monotonic() + _LAST_READ_SECONDS
        with self._watch.waiting(), self.round.link.listening() as sleep, suppress(StallError):  # Its work is done.
            while not self.round.call(lambda store: store.get(receipt)) and time.monotonic() < deadline:
                while not (sleep() or time.monotonic() > deadline):
                    pass
