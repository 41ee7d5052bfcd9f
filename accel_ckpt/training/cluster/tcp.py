"""Bytes from rank to rank over plain TCP, for what is too large for the key-value store.

A rank offers something to read, and passes the ticket through the store. Both ends of a connection prove that they
know the ticket's secret before anything else is sent.
"""

import hmac
import ipaddress
import pickle
import secrets
import socket
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain

import psutil

from accel_ckpt import meter
from accel_ckpt.errors import CheckpointError, first_few
from accel_ckpt.training.cluster.watchdog import StallError

Read = Callable[[str, int, int], bytes | bytearray]
"""Given a name, an offset and a count, returns that many bytes."""
_HANDSHAKE_SECONDS = 10.0
_TOKEN = 32
_REQUEST = struct.Struct("!QQH")
"""The offset, the count, and the length of the name that follows."""
_REPLY = struct.Struct("!I")
"""The length of the error that follows, or 0 before the bytes."""


class UnreachableError(StallError):
    """Another rank's server does not answer."""


@dataclass(frozen=True)
class Ticket:
    rank: int
    hosts: tuple[str | None, ...]
    """To be tried in this order. None is the store's host, by the name that the reader has for it."""
    port: int
    name: bytes
    secret: bytes = field(repr=False)


class Server:
    def __init__(self, rank: int, is_loopback: bool, store_host: str | None) -> None:
        self._rank, self._hosts = rank, ("127.0.0.1",) if is_loopback else _own_hosts(store_host)
        self._offers: dict[bytes, tuple[bytes, Read, float]] = {}
        is_dual = not is_loopback and socket.has_dualstack_ipv6()
        self._listener = socket.create_server(
            ("127.0.0.1" if is_loopback else "", 0),
            family=socket.AF_INET6 if is_dual else socket.AF_INET,
            backlog=socket.SOMAXCONN,
            dualstack_ipv6=is_dual,
        )
        self._listener.settimeout(None)  # The script may have set a default.
        threading.Thread(target=self._accept, name="accel_ckpt server", daemon=True).start()

    def offer(self, read: Read, timeout: float) -> Ticket:
        name, secret = secrets.token_bytes(_TOKEN), secrets.token_bytes(_TOKEN)
        self._offers[name] = secret, read, timeout
        return Ticket(self._rank, self._hosts, self._listener.getsockname()[1], name, secret)

    def withdraw(self, ticket: Ticket) -> None:
        self._offers.pop(ticket.name, None)

    def _accept(self) -> None:
        while True:
            try:
                connection, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(connection,), name="accel_ckpt peer", daemon=True).start()
            except (OSError, RuntimeError):  # Out of descriptors or threads for now. A reader reports what it misses.
                time.sleep(0.1)

    def _serve(self, connection: socket.socket) -> None:
        with connection, suppress(OSError):  # The reader is done, or reports the broken connection itself.
            connection.settimeout(_HANDSHAKE_SECONDS)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            name, their_nonce = _receive(connection, _TOKEN), _receive(connection, _TOKEN)
            offer = self._offers.get(name)
            if offer is None:
                return
            secret, read, timeout = offer
            nonce = secrets.token_bytes(_TOKEN)
            connection.sendall(nonce + _proof(secret, b"server", their_nonce))
            if not hmac.compare_digest(_receive(connection, _TOKEN), _proof(secret, b"reader", nonce)):
                return
            connection.settimeout(timeout)
            while name in self._offers:
                try:
                    connection.recv(1, socket.MSG_PEEK)
                except TimeoutError:  # The reader is busy with other ranks' files.
                    continue
                offset, count, length = _REQUEST.unpack(_receive(connection, _REQUEST.size))
                wanted = _receive(connection, length).decode(errors="surrogateescape")
                if name in self._offers:
                    _reply(connection, read, wanted, offset, count)


def _reply(connection: socket.socket, read: Read, name: str, offset: int, count: int) -> None:
    try:
        data, failure = read(name, offset, count), b""
    except CheckpointError as error:
        data, failure = b"", pickle.dumps(error)
    connection.sendall(_REPLY.pack(len(failure)) + failure)
    connection.sendall(data)


class Client:
    """Connects at its first read. Threads may share it."""

    def __init__(self, ticket: Ticket, store_host: str | None, timeout: float) -> None:
        self._ticket, self._timeout, self._lock = ticket, timeout, threading.Lock()
        self._hosts = [known for host in ticket.hosts if (known := host or store_host)]
        self._connection: socket.socket | None = None

    def read_into(self, name: str, offset: int, buffer: memoryview) -> None:
        encoded = name.encode(errors="surrogateescape")
        with self._lock:
            if self._connection is None:
                self._connection = self._connect()
            connection = self._connection
            try:
                connection.sendall(_REQUEST.pack(offset, len(buffer), len(encoded)) + encoded)
                if length := _REPLY.unpack(_receive(connection, _REPLY.size))[0]:
                    raise pickle.loads(_receive(connection, length))
                _fill(connection, buffer)
            except OSError as error:
                self.close()
                raise UnreachableError(
                    f"Rank {self._ticket.rank} stopped sending {name}: {error}. See its log, and check the network."
                ) from error

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def _connect(self) -> socket.socket:
        failures = []
        for host in self._hosts:
            try:
                return self._handshake(host)
            except OSError as error:
                failures.append(f"{host} ({error})")
        raise UnreachableError(
            f"Rank {self._ticket.rank} cannot be reached on port {self._ticket.port} of {first_few(failures)}. "
            "Check that it is running, and that the job's machines may open TCP connections to each other on any port."
        )

    def _handshake(self, host: str) -> socket.socket:
        ticket, nonce = self._ticket, secrets.token_bytes(_TOKEN)
        # A dead address must leave time for the next one before the watchdog steps in.
        seconds = min(_HANDSHAKE_SECONDS, self._timeout / min(len(self._hosts), 4))
        connection = socket.create_connection((host, ticket.port), seconds)
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.sendall(ticket.name + nonce)
            their_nonce = _receive(connection, _TOKEN)
            if not hmac.compare_digest(_receive(connection, _TOKEN), _proof(ticket.secret, b"server", nonce)):
                raise ConnectionError("it does not know the secret")
            connection.sendall(_proof(ticket.secret, b"reader", their_nonce))
        except OSError:
            connection.close()
            raise
        connection.settimeout(self._timeout)
        return connection


def _proof(secret: bytes, role: bytes, nonce: bytes) -> bytes:
    return hmac.digest(secret, role + nonce, "sha256")


def _receive(connection: socket.socket, count: int) -> bytes:
    buffer = bytearray(count)
    _fill(connection, memoryview(buffer))
    return bytes(buffer)


def _fill(connection: socket.socket, buffer: memoryview) -> None:
    while buffer:
        count = connection.recv_into(buffer)
        if not count:
            raise ConnectionError("the connection was closed")
        buffer = buffer[count:]
        meter.advance()


def _own_hosts(store_host: str | None) -> tuple[str | None, ...]:
    """A machine's name often resolves to loopback, so the route to the store says how others reach it."""
    hosts: list[str | None] = []
    of_store = socket.getaddrinfo(store_host, 1, type=socket.SOCK_DGRAM) if store_host else []
    for family, kind, _, _, address in of_store:
        with suppress(OSError), socket.socket(family, kind) as route:  # A name may have addresses without a route.
            route.connect(address)  # This sends nothing.
            source = route.getsockname()[0]
            hosts.append(None if ipaddress.ip_address(source).is_loopback else source)
    for interface in chain.from_iterable(psutil.net_if_addrs().values()):
        if interface.family in (socket.AF_INET, socket.AF_INET6):
            own = ipaddress.ip_address(interface.address)
            if not (own.is_loopback or own.is_link_local):
                hosts.append(interface.address)
    return tuple(dict.fromkeys(hosts))
