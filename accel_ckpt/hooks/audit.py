"""Python's audit events. This imports no library, so a process can listen before its script begins."""

import sys
from collections.abc import Callable
from typing import Any

Listener = Callable[[str, tuple[Any, ...]], None]


def on_each_event(listener: Listener) -> None:
    """Python cannot undo this, so the listener must be cheap while we are idle."""
    sys.addaudithook(listener)
