"""This process's link to torch's key-value store. Calls run on a worker, since a host that is stopped never answers."""

import pickle
import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

from accel_ckpt.training.cluster.watchdog import TICK, StallError
from accel_ckpt.training.log import logger

T = TypeVar("T")
PATIENCE_SECONDS = 20.0
"""A longer wait is logged."""
_PIECE = 4 << 20
"""The store takes at most 8 MiB a value."""
_HOST = "the host of torch's key-value store (rank 0, or its launcher)"
_Job = tuple[Callable[[Any], Any], Future[Any]]


class Link:
    def __init__(self) -> None:
        self.opened: set[str] = set()
        """The channels that this process has used."""
        self.votes: dict[str, tuple[str, int]] = {}
        """By channel, the round of the last vote, and how many that round has had."""
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        store = PrefixStore("accel_ckpt", dist.distributed_c10d._get_default_store())
        threading.Thread(target=_work, args=(store, self._jobs), name="accel_ckpt store", daemon=True).start()
        weakref.finalize(self, self._jobs.put, None).atexit = False

    def submit(self, job: Callable[[Any], T]) -> Future[T]:
        """Has `job` called with the store. It never blocks, and is safe in a signal handler."""
        future: Future[T] = Future()
        self._jobs.put((job, future))
        return future

    def call(self, job: Callable[[Any], T], timeout: float) -> T:
        future = self.submit(job)
        for tick in range(int(timeout / TICK) + 1):
            try:
                return future.result(TICK)
            except TimeoutError:
                if tick == int(PATIENCE_SECONDS / TICK):
                    logger.warning(f"Rank {dist.get_rank()} has waited {PATIENCE_SECONDS:g} s for {_HOST}.")
            except RuntimeError as error:
                raise StallError(f"Rank {dist.get_rank()} has lost {_HOST}. See that log. ({error})") from error
        raise StallError(
            f"Rank {dist.get_rank()} waited {timeout:g} s for {_HOST}, which does not answer. "
            "It may be stopped, or its machine may be down."
        )

    def put(self, key: str, message: object, timeout: float) -> None:
        """`key` appears once the whole message is there."""
        data = pickle.dumps(message)
        starts = range(_PIECE, len(data), _PIECE)
        for number, start in enumerate(starts):
            self.call(partial(_set, f"{key}/{number}", data[start : start + _PIECE]), timeout)
        self.call(partial(_set, key, len(starts).to_bytes(4) + data[:_PIECE]), timeout)

    def take(self, key: str, timeout: float) -> Any:
        """The message must be there. `key` is the last of it to go."""

        def read(store: Any) -> list[bytes]:
            first = store.get(key)
            rest = [f"{key}/{number}" for number in range(int.from_bytes(first[:4]))]
            pieces = [first[4:], *map(store.get, rest)]
            for name in (*rest, key):
                store.delete_key(name)
            return pieces

        return pickle.loads(b"".join(self.call(read, timeout)))


def _set(key: str, value: bytes, store: Any) -> None:
    store.set(key, value)


def _work(store: Any, jobs: "queue.SimpleQueue[_Job | None]") -> None:
    while item := jobs.get():
        try:
            item[1].set_result(item[0](store))
        except Exception as error:
            item[1].set_exception(error)
        del item  # It refers to the link, which must be free to go.


_links: weakref.WeakKeyDictionary[Any, Link] = weakref.WeakKeyDictionary()


def link_of_job() -> Link:
    if (group := dist.group.WORLD) not in _links:
        _links[group] = Link()
    return _links[group]
