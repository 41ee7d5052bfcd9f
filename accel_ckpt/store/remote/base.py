"""Retries for requests, and errors that never show a credential."""

import logging
import re
import time
from collections.abc import Callable
from typing import TypeVar

from accel_ckpt import meter
from accel_ckpt.errors import CheckpointError, escape, without_login

T = TypeVar("T")
PAUSES = (0.5, 2.0, 8.0)
"""Seconds before each further attempt."""
_LONGEST_WAIT = 600
"""The most seconds that we wait when a server asks us to. The Hub's rate-limit windows last five minutes."""


class TransferError(CheckpointError):
    """The connection or the server failed. That says nothing about the file."""


class Transient(Exception):
    """A failure that is worth retrying."""

    def __init__(self, reason: str, retry_after: float = 0) -> None:
        super().__init__(reason)
        self.retry_after = retry_after


def without_secrets(text: object) -> str:
    """Drops the password and the query, which may be a signature, from each URL or URL path in a text."""
    return re.sub(r"(/[^\s?]*)\?\S+", r"\1", without_login(str(text)))


def retrying(location: object, attempt: Callable[[], T]) -> T:
    for pause in (*PAUSES, None):
        try:
            meter.advance()  # A request has a time limit of its own.
            return attempt()
        except Transient as error:
            reason, asked = escape(without_secrets(error)), error.retry_after
        if asked > _LONGEST_WAIT:
            raise TransferError(f"The server answers {reason} for {location}, and asks for a long wait. Try later.")
        if pause is not None:
            if asked > max(PAUSES):
                logging.getLogger("accel_ckpt").warning(f"{location}: {reason}. Waiting {asked:.0f} s, as it asks.")
            time.sleep(max(pause, asked))
    # Not chained: the client library's own error may quote a signed address.
    raise TransferError(
        f"The transfer of {location} broke, {len(PAUSES) + 1} times: {reason}. "
        "The file on the server may well be sound. Check the connection, and run this again to go on."
    )


def replaced(location: object) -> TransferError:
    return TransferError(f"{location} was replaced on the server while it was being read. Run this again.")


def refusal(location: object, reason: object) -> TransferError:
    said = escape(without_secrets(reason))
    return TransferError(f"The server refuses access to {location}: {said}. Check your credentials.")
