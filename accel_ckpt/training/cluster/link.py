"""This process's link to the other ranks: requests to the store, wake-ups that end a wait, and large messages."""

import os
import pickle
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from contextlib import closing, contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch.distributed as dist

from accel_ckpt.hooks import exit
from accel_ckpt.store.lease import machine
from accel_ckpt.training.cluster.store import EXIT_SECONDS, JobStore, SerialWorker
from accel_ckpt.training.cluster.tcp import Client, Server, Ticket
from accel_ckpt.training.cluster.watchdog import TICK, StallError
from accel_ckpt.training.log import logger

T = TypeVar("T")
Payload = bytes | tuple[Ticket, int]
"""A pickle, or where to fetch one of that size."""
PATIENCE_SECONDS = 20.0
"""A longer wait is logged."""
_LARGE = 256 << 10
"""A larger message goes from rank to rank. The store serves one request at a time, and NCCL needs it too."""
_HOST = "the host of torch's key-value store (rank 0, or its launcher)"
_LAST_VOTE_SECONDS = 60.0
"""This process may host the store, which a slower rank still needs."""
_LONGEST_LISTENING = timedelta(days=7)


def notify(store: Any, ranks: Iterable[int], values: dict[str, bytes] | None = None) -> None:
    """Sets the values and wakes these ranks, in one request."""
    every = (values or {}) | {_wake_key(rank): b"" for rank in ranks}
    store.multi_set(list(every), list(every.values()))


def _wake_key(rank: int) -> str:
    return f"wake/{rank}"


class Link:
    def __init__(self, store: JobStore, rank: int) -> None:
        self.rank, self._store = rank, store
        self.opened: set[str] = set()
        """On rank 0, the channels that this process has used."""
        self.rounds: dict[str, bytes] = {}
        """By channel, the token of the last round that all ranks were seen in."""
        self.is_handling_a_failure = False
        self._requests = SerialWorker("store")
        self._listener = SerialWorker("listener")
        self.voter = SerialWorker("votes")
        workers = self._requests, self._listener, self.voter
        self._connections: dict[str, Any] = {}
        self._sleepers: set[threading.Event] = set()
        self._sleep_lock = threading.RLock()
        self._is_listening = False
        self._is_ending = threading.Event()
        exit.last_of_all(partial(_shut_down, *workers, self._is_ending))
        for worker in workers:
            weakref.finalize(self, worker.stop).atexit = False
        self._servers: dict[bool, Server] = {}
        """By whether it listens on loopback only."""
        self._servers_lock = threading.Lock()
        self._unread: dict[tuple[str, int], tuple[Server, Ticket]] = {}
        """By channel and reader, the last large message. One that was never read goes when the next is sent."""
        self._network = _network()
        own = {f"network/{rank}": self._network}
        for work in ("training", "background"):  # What an earlier start of the job has left there is outdated.
            own[f"{work}/stuck/{rank}"] = b""
        self.submit(lambda store: store.multi_set(list(own), list(own.values())))
        # A connection can take seconds, where torch's look-up of its name is slow.
        self.submit(lambda _: self._listener.submit(partial(self._connection, "listener")))

    @property
    def has_script_failed(self) -> bool:
        """Whether an exception is ending the training, or has ended the script."""
        return self.is_handling_a_failure or (exit.is_ending() and exit.has_raised())

    def _connection(self, purpose: str) -> Any:
        """Each worker has its own, and only that worker may call this."""
        if purpose not in self._connections:
            self._connections[purpose] = self._store.connect()
        return self._connections[purpose]

    def submit(self, job: Callable[[Any], T]) -> futures.Future[T]:
        """Calls `job` with the store, on a worker thread. It never blocks, and is safe in a signal handler."""
        return self._requests.submit(lambda: job(self._connection("requests")))

    def call(self, job: Callable[[Any], T], timeout: float) -> T:
        """As `submit`, and waits for the result. Raises StallError if the store is lost or does not answer."""
        future = self.submit(job)
        for tick in range(int(timeout / TICK) + 1):
            try:
                return future.result(TICK)
            except futures.TimeoutError:
                if tick == int(PATIENCE_SECONDS / TICK):
                    logger.warning(f"Rank {self.rank} has waited {PATIENCE_SECONDS:g} s for {_HOST}.")
            except RuntimeError as error:
                raise StallError(f"Rank {self.rank} has lost {_HOST}. See that log. ({error})") from error
        raise StallError(
            f"Rank {self.rank} waited {timeout:g} s for {_HOST}, which does not answer. "
            "It may be stopped, or its machine may be down."
        )

    @contextmanager
    def listening(self) -> Iterator[Callable[[], bool]]:
        """Yields a function that sleeps for a tick or until this rank is notified, and returns whether it was.

        A notification only says when to look at the store, so a lost one costs time and nothing else. The link listens
        only while a thread waits, because torch prints a stack trace if the host exits under a waiting client.
        """
        woken = threading.Event()

        def sleep() -> bool:
            with self._sleep_lock:
                if not self._is_listening and not woken.is_set():
                    self._is_listening = True
                    self._listener.submit(self._listen)
            is_notified = woken.wait(TICK)
            if self._is_ending.is_set():
                raise StallError(f"Rank {self.rank} is ending.")
            if is_notified:
                woken.clear()
            return is_notified

        with self._sleep_lock:
            self._sleepers.add(woken)
        try:
            yield sleep
        finally:
            with self._sleep_lock:
                self._sleepers.remove(woken)
                if self._is_listening and not self._sleepers:
                    self.submit(lambda store: notify(store, [self.rank]))

    def _listen(self) -> None:
        """Blocks until this rank is notified. If the store is lost, each sleeper's next request reports that."""
        try:
            store = self._connection("listener")
            store.wait([_wake_key(self.rank)], _LONGEST_LISTENING)
            store.delete_key(_wake_key(self.rank))
        finally:
            with self._sleep_lock:
                self._is_listening = False
                for sleeper in self._sleepers:
                    sleeper.set()

    def server_for(self, readers: Iterable[int], timeout: float) -> Server:
        """It listens on loopback only, unless a reader is on another machine. The readers must have met us."""
        keys = [f"network/{rank}" for rank in readers]
        is_loopback = set(self.call(lambda store: store.multi_get(keys), timeout)) == {self._network}
        with self._servers_lock:
            if is_loopback not in self._servers:
                self._servers[is_loopback] = Server(self.rank, is_loopback, self._store.host)
            return self._servers[is_loopback]

    def client(self, ticket: Ticket, timeout: float) -> Client:
        return Client(ticket, self._store.host, timeout)

    def pack(self, message: object, channel: str, reader: int, timeout: float) -> Payload:
        """Pickles a message. A large one stays here, and the reader gets a ticket with which to fetch it over TCP."""

        def read_once(*_: object) -> bytes:
            server.withdraw(ticket)
            return unsent.pop()

        if (channel, reader) in self._unread:
            last_server, last_ticket = self._unread.pop((channel, reader))
            last_server.withdraw(last_ticket)
        unsent = [pickle.dumps(message)]  # In a list, so that the read frees it.
        if len(unsent[0]) <= _LARGE:
            return unsent[0]
        server, size = self.server_for([reader], timeout), len(unsent[0])
        ticket = server.offer(read_once, timeout)
        self._unread[channel, reader] = server, ticket
        return ticket, size

    def unpack(self, payload: Payload, timeout: float) -> Any:
        if isinstance(payload, bytes):
            return pickle.loads(payload)
        ticket, size = payload
        data = bytearray(size)
        with closing(self.client(ticket, timeout)) as client:
            client.read_into("a message", 0, memoryview(data))
        return pickle.loads(data)


def _network() -> bytes:
    """Equal for processes that have the same loopback interface."""
    namespace = "/proc/self/ns/net"
    return f"{machine()} {os.path.exists(namespace) and os.stat(namespace).st_ino}".encode()


def _shut_down(requests: SerialWorker, listener: SerialWorker, voter: SerialWorker, is_ending: threading.Event) -> None:
    """A thread that returns from torch while the interpreter shuts down aborts the process."""
    seconds = EXIT_SECONDS if exit.has_raised() else _LAST_VOTE_SECONDS
    if not voter.await_idle(seconds):  # Another rank has not come to its last vote.
        is_ending.set()
        voter.await_idle()
    if requests.await_idle():
        listener.await_idle()


_links: weakref.WeakKeyDictionary[Any, Link] = weakref.WeakKeyDictionary()


def link_of_job() -> Link:
    group = dist.group.WORLD
    if group not in _links:
        _links[group] = Link(JobStore(dist.distributed_c10d._get_default_store()), dist.get_rank())
    return _links[group]
