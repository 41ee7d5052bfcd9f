"""How a request fails: bounded retries, and errors that never show a credential."""

import re
import time
from collections.abc import Callable
from typing import TypeVar

from accel_ckpt.errors import CheckpointError, escape

T = TypeVar("T")
PAUSES = (0.5, 2.0, 8.0)
"""Seconds before each further attempt."""


class TransferError(CheckpointError):
    """The connection or the server failed. That says nothing about the file."""


class Transient(Exception):
    """A failure that may pass."""


def without_secrets(text: object) -> str:
    """Drops the password and the query, which may be a signature, from each URL or URL path in a text."""
    return re.sub(r"(/[^\s?]*)\?\S+", r"\1", re.sub(r"(?<=://)[^/\s]*@", "", str(text)))


def retrying(location: object, attempt: Callable[[], T]) -> T:
    for pause in (*PAUSES, None):
        try:
            return attempt()
        except Transient as error:
            reason = escape(without_secrets(error))
            if pause is not None:
                time.sleep(pause)
    # Not chained: the client library's own error may quote a signed address.
    raise TransferError(
        f"The transfer of {location} broke, {len(PAUSES) + 1} times: {reason}. "
        "The file on the server may well be sound. Check the connection, and run this again to go on."
    )


def refusal(location: object, reason: object) -> TransferError:
    said = escape(without_secrets(reason))
    return TransferError(f"The server refuses access to {location}: {said}. Check your credentials.")
