"""This process's link to torch's key-value store. Calls run on a worker, since a host that is stopped never answers."""

import os
import pickle
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from concurrent import futures
from contextlib import closing
from functools import partial
from typing import Any, TypeVar

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, TCPStore

from accel_ckpt.hooks import exit
from accel_ckpt.store.lease import machine
from accel_ckpt.training.cluster.tcp import Client, Server, Ticket
from accel_ckpt.training.cluster.watchdog import TICK, StallError
from accel_ckpt.training.log import logger

T = TypeVar("T")
PATIENCE_SECONDS = 20.0
"""A longer wait is logged."""
_EXIT_SECONDS = 3.0
_LARGE = 256 << 10
"""A larger message goes from rank to rank. The store serves one request at a time, and NCCL needs it too."""
_HOST = "the host of torch's key-value store (rank 0, or its launcher)"
_Job = tuple[Callable[[Any], Any], futures.Future[Any]]


class Link:
    def __init__(self) -> None:
        self.opened: set[str] = set()
        """The channels that this process has used."""
        self.votes: dict[str, tuple[str, int]] = {}
        """By channel, the round of the last vote, and how many that round has had."""
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        store = PrefixStore("accel_ckpt", dist.distributed_c10d._get_default_store())
        worker = threading.Thread(target=_work, args=(store, self._jobs), name="accel_ckpt store", daemon=True)
        worker.start()
        exit.last_of_all(partial(_await_idle, worker, self._jobs))
        weakref.finalize(self, self._jobs.put, None).atexit = False
        self._rank, self._store_host = dist.get_rank(), _host_of(store)
        self._servers: dict[bool, Server] = {}
        self._servers_lock = threading.Lock()
        self._unread: dict[tuple[str, int], tuple[Server, Ticket]] = {}
        """By channel and reader, the last large message. One that was never read goes when the next is sent."""
        key, network = f"network/{self._rank}", _network()
        self._network = network
        self.submit(lambda store: store.set(key, network))

    def submit(self, job: Callable[[Any], T]) -> futures.Future[T]:
        """Has `job` called with the store. It never blocks, and is safe in a signal handler."""
        future: futures.Future[T] = futures.Future()
        self._jobs.put((job, future))
        return future

    def call(self, job: Callable[[Any], T], timeout: float) -> T:
        future = self.submit(job)
        for tick in range(int(timeout / TICK) + 1):
            try:
                return future.result(TICK)
            except futures.TimeoutError:
                if tick == int(PATIENCE_SECONDS / TICK):
                    logger.warning(f"Rank {self._rank} has waited {PATIENCE_SECONDS:g} s for {_HOST}.")
            except RuntimeError as error:
                raise StallError(f"Rank {self._rank} has lost {_HOST}. See that log. ({error})") from error
        raise StallError(
            f"Rank {self._rank} waited {timeout:g} s for {_HOST}, which does not answer. "
            "It may be stopped, or its machine may be down."
        )

    def server_for(self, readers: Iterable[int], timeout: float) -> Server:
        """It listens on loopback only, unless a reader is on another machine."""
        keys = [f"network/{rank}" for rank in readers]
        # If rank 0 has yet to say where it is, it has yet to open its round, and is then sent the message again.
        networks = self.call(lambda store: {store.compare_set(key, "", "") for key in keys}, timeout)
        is_loopback = networks <= {self._network, b""}
        with self._servers_lock:
            if is_loopback not in self._servers:
                self._servers[is_loopback] = Server(self._rank, is_loopback, self._store_host)
            return self._servers[is_loopback]

    def client(self, ticket: Ticket, timeout: float) -> Client:
        return Client(ticket, self._store_host, timeout)

    def put(self, key: str, message: object, channel: str, reader: int, timeout: float) -> None:
        def read_once(*_: object) -> bytes:
            server.withdraw(ticket)
            return data

        if earlier := self._unread.pop((channel, reader), None):
            earlier[0].withdraw(earlier[1])
        data = pickle.dumps(message)
        if len(data) > _LARGE:
            server = self.server_for([reader], timeout)
            ticket = server.offer(read_once, timeout)
            self._unread[channel, reader] = server, ticket
        value = pickle.dumps((ticket, len(data)) if len(data) > _LARGE else data)
        self.call(lambda store: store.set(key, value), timeout)

    def take(self, key: str, timeout: float) -> Any:
        """The message must be there. `key` goes once all of it has arrived."""
        data = pickle.loads(self.call(lambda store: store.get(key), timeout))
        if isinstance(data, tuple):
            ticket, data = data[0], bytearray(data[1])
            with closing(self.client(ticket, timeout)) as client:
                client.read_into("a message", 0, memoryview(data))
        self.call(lambda store: store.delete_key(key), timeout)
        return pickle.loads(data)


def _host_of(store: Any) -> str | None:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, TCPStore) else None


def _network() -> bytes:
    """Equal for processes that have the same loopback interface."""
    namespace = "/proc/self/ns/net"
    return f"{machine()} {os.path.exists(namespace) and os.stat(namespace).st_ino}".encode()


def _work(store: Any, jobs: "queue.SimpleQueue[_Job | None]") -> None:
    while item := jobs.get():
        try:
            item[1].set_result(item[0](store))
        except Exception as error:
            item[1].set_exception(error)
        del item  # It refers to the link, which must be free to go.


def _await_idle(worker: threading.Thread, jobs: "queue.SimpleQueue[_Job | None]") -> None:
    """A thread that returns from torch while the interpreter shuts down aborts the process."""
    last: futures.Future[None] = futures.Future()
    jobs.put((lambda _: None, last))
    deadline = time.monotonic() + _EXIT_SECONDS
    while worker.is_alive() and not last.done() and time.monotonic() < deadline:
        worker.join(0.001)


_links: weakref.WeakKeyDictionary[Any, Link] = weakref.WeakKeyDictionary()


def link_of_job() -> Link:
    if (group := dist.group.WORLD) not in _links:
        _links[group] = Link()
    return _links[group]
