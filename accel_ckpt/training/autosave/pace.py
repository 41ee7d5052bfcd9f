"""How long to wait between autosaves, so that they take a fixed share of the time."""

import time
from collections.abc import Callable

_SHARE = 0.01
_LEAST_SECONDS = 0.03
_BYTES_A_SECOND = 1e9
"""These two forecast a cost until one has been measured."""


class Pace:
    """Every rank has one, and rank 0's decides."""

    def __init__(self, size: Callable[[], int]) -> None:
        self._size = size
        self._cost: float | None = None
        self._ended, self._is_first, self._failures = 0.0, True, 0

    def is_due(self, last_save: float) -> bool:
        """`last_save` is when the job last saved into the run, or loaded."""
        if self._cost is None:
            self._cost = _LEAST_SECONDS + self._size() / _BYTES_A_SECOND
        pause: float = self._cost / _SHARE * 2**self._failures
        return time.monotonic() - max(last_save, self._ended) >= pause

    def note_success(self, seconds: float) -> None:
        """The first autosave's time is ignored: it includes one-time work, such as tracing the model."""
        if not self._is_first:
            self._cost = seconds
        self._ended, self._is_first, self._failures = time.monotonic(), False, 0

    def note_failure(self) -> None:
        self._ended, self._failures = time.monotonic(), self._failures + 1
