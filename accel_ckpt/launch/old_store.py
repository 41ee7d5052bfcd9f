"""Tells a node when the last attempt's key-value store has gone, which another node may host.

A launcher that came back sooner would take the old store's keys for a rendezvous, and never meet the new job.
A port says nothing, since the new store takes the same. A connection that was made in time does.
"""

import os
import select
import socket
from contextlib import suppress

_CONNECT_SECONDS = 5.0
_KEEPALIVE = {socket.TCP_KEEPIDLE: 10, socket.TCP_KEEPINTVL: 5, socket.TCP_KEEPCNT: 4}
"""A machine that is down closes nothing."""


def address_to_outwait() -> str:
    """In a rank. A launcher that restarts by itself keeps its store, and expects the others there."""
    if os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0" or not os.environ.get("MASTER_PORT", "").isdecimal():
        return ""
    return f"{os.environ.get('MASTER_ADDR', 'localhost')}:{os.environ['MASTER_PORT']}"


class OldStore:
    def __init__(self, address: str) -> None:
        self.address = address
        self._connection: socket.socket | None = None
        host, _, port = address.rpartition(":")
        with suppress(OSError):  # It has gone already.
            self._connection = socket.create_connection((host, int(port)), _CONNECT_SECONDS)
            self._connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in _KEEPALIVE.items():
                self._connection.setsockopt(socket.IPPROTO_TCP, option, value)

    def is_gone(self) -> bool:
        """It is asked nothing, and so sends nothing but its end."""
        return self._connection is None or bool(select.select([self._connection], [], [], 0)[0])

    def close(self) -> None:
        if self._connection:
            self._connection.close()
