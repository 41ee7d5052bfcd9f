"""Carries a meeting's messages through the store: up the tree of ranks, merged on the way, and the replies down."""

import pickle
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from accel_ckpt.training.cluster.link import Payload, notify
from accel_ckpt.training.cluster.rounds import Reopened, Round
from accel_ckpt.training.cluster.tcp import UnreachableError
from accel_ckpt.training.cluster.tree import children_of, path_to
from accel_ckpt.training.cluster.watchdog import StallError, Watch

_LAST_READ_SECONDS = 10
Decide = Callable[[Any], Sequence[Any]]
"""Given the merged message of all ranks, returns a reply for each rank."""


class Exchange:
    """This rank's place in the tree, for all the meetings of one operation."""

    def __init__(self, round_: Round, watch: Watch) -> None:
        self.round, self._watch = round_, watch
        *above, self._subtree = path_to(round_.rank, round_.world)
        self._parent = above[-1] if above else None
        self._children = children_of(self._subtree)
        self._has_replied = False

    def run(
        self, action: str, message: Any, merge: Callable[[Any, Any], Any], decide: Decide, when_slow: Callable[[], None]
    ) -> Any:
        """Returns this rank's reply. `merge` is given the messages of two neighbouring ranges, in the ranks' order."""
        self._has_replied = False
        self._open(action, when_slow)
        addresses = []
        for address, payload in self._collect(action, when_slow):
            addresses.append(address)
            message = merge(message, self._unpack(payload))
        reply = self._pass_on(action, message, decide, addresses, when_slow)
        self._has_replied = True
        return reply

    def _open(self, action: str, when_slow: Callable[[], None]) -> None:
        """A round begins with an empty meeting. Until then, its keys may be those of an earlier start of the job."""
        round_ = self.round
        while round_.link.rounds.get(round_.channel.name) != round_.token:
            with suppress(Reopened):
                addresses = [address for address, _ in self._collect(action, when_slow)]
                self._pass_on(action, None, lambda _: [None] * round_.world, addresses, when_slow)
                round_.link.rounds[round_.channel.name] = round_.token

    def _collect(self, action: str, when_slow: Callable[[], None]) -> Iterator[tuple[str, Payload]]:
        """Waits for the children. Yields for each the key at which it expects its reply, and its message."""
        round_ = self.round
        keys, token = [round_.message_key(child.start) for child in self._children], round_.token

        def take(store: Any) -> list[bytes] | None:
            if not store.check(keys) or round_.current_token(store) != token:
                return None
            arrived: list[bytes] = store.multi_get(keys)
            for key in keys:
                store.delete_key(key)
            return arrived

        if not keys:
            return
        arrived = round_.wait(action, take, self._watch, when_slow)
        while arrived:
            yield pickle.loads(arrived.pop(0))

    def _pass_on(
        self, action: str, message: Any, decide: Decide, addresses: list[str], when_slow: Callable[[], None]
    ) -> Any:
        """Returns this rank's reply, once it has passed on those of its subtree."""
        replies = self._ask_parent(action, message, self._parent, when_slow) if self._parent else decide(message)
        self._reply(addresses, replies)
        return replies[0]

    def _ask_parent(self, action: str, message: Any, parent: range, when_slow: Callable[[], None]) -> Sequence[Any]:
        round_, address = self.round, f"to/{uuid.uuid4().hex}"
        value = pickle.dumps((address, self._pack(message, parent.start)))
        key, arrivals = round_.message_key(round_.rank), round_.key(f"arrivals/{parent.start}")

        def send(store: Any) -> None:
            store.set(key, value)
            if store.add(arrivals, 1) % len(children_of(parent)) == 0:  # The last child wakes the parent.
                notify(store, [parent.start])

        def take(store: Any) -> bytes | None:
            if not store.check([address]):
                return None
            reply: bytes = store.get(address)
            store.delete_key(address)
            return reply

        round_.call(send)
        replies: Sequence[Any] = self._unpack(pickle.loads(round_.wait(action, take, self._watch, when_slow)))
        return replies

    def _reply(self, addresses: list[str], replies: Sequence[Any]) -> None:
        """Sends the children their replies, and counts this rank among those that no longer need the store."""
        round_, first = self.round, self._subtree.start
        readers, receipt = round_.key("readers"), round_.key("all have read")
        values = {} if self._parent else {readers: b"0", receipt: b""}
        for address, child in zip(addresses, self._children, strict=True):
            values[address] = pickle.dumps(self._pack(replies[child.start - first : child.stop - first], child.start))

        def send(store: Any) -> None:
            if values:
                notify(store, [child.start for child in self._children], values)
            if self._parent and store.add(readers, 1) == round_.world - 1:
                notify(store, [0], {receipt: b"yes"})

        round_.call(send)

    def _pack(self, message: object, reader: int) -> Payload:
        return self.round.link.pack(message, self.round.channel.name, reader, self.round.timeout)

    def _unpack(self, payload: Payload) -> Any:
        try:
            return self.round.link.unpack(payload, self.round.timeout)
        except UnreachableError as error:  # The store still answers, so the others need not wait.
            self.round.end(f"On rank {self.round.rank}: {error}")
            raise

    def await_readers(self) -> None:
        """Ends the operation. Rank 0 may host the store, so it waits until all ranks have read their replies."""
        if self._parent or not self._has_replied:
            return
        receipt, deadline = self.round.key("all have read"), time.monotonic() + _LAST_READ_SECONDS
        # The operation has succeeded, so a store that is lost now is no error.
        with self._watch.waiting(), self.round.link.listening() as sleep, suppress(StallError):
            while not self.round.call(lambda store: store.get(receipt)) and time.monotonic() < deadline:
                while not (sleep() or time.monotonic() > deadline):
                    pass
