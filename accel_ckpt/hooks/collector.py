"""Pauses Python's garbage collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from accel_ckpt.hooks.forks import in_each_child

_pauses: list[None] = []


@contextmanager
def paused() -> Iterator[None]:
    """For a block that makes a few objects for each tensor, and drops them again.

    Their number alone would start full collections, each of which walks all that torch and the libraries have made.
    """
    if not gc.isenabled():  # The script has switched it off, or another block will switch it on again.
        yield
        return
    in_each_child(_resume)
    _pauses.append(None)
    gc.disable()
    try:
        yield
    finally:
        _resume()


def _resume() -> None:
    if _pauses:
        _pauses.clear()
        gc.enable()
