"""A script takes a checkpoint for written once `save_state` returns, and copies it, deletes others or exits."""

import os
import shutil
import signal
import threading
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import Any

_last = threading.local()
"""By thread, so that a save's own clearing up does not wait for that save."""


def wait_before_housekeeping(folder: Path, wait: Callable[[], None]) -> None:
    """From now on, `shutil` calls `wait` before it works on this folder, or on one above or beside it.

    So do the ways to end a process that skip its exit handlers.
    """
    _last.save = folder.resolve(), wait
    _patch()


@cache
def _patch() -> None:
    for name in ("rmtree", "move", "copytree", "copyfile"):  # `copy` and `copy2` call the last.
        setattr(shutil, name, _waiting_first(getattr(shutil, name)))
    for module, name in ((os, "_exit"), (os, "kill"), (os, "killpg"), (signal, "raise_signal")):
        setattr(module, name, _waiting_before_the_end(getattr(module, name)))
    os.register_at_fork(after_in_child=lambda: vars(_last).clear())


def _waiting_before_the_end(stock: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(stock)
    def function(*given: Any, **named: Any) -> Any:
        is_for_another = len(given) == 2 and (not given[1] or abs(given[0]) not in (0, os.getpid(), os.getpgrp()))
        if hasattr(_last, "save") and not is_for_another:
            _last.save[1]()
        return stock(*given, **named)

    return function


def _waiting_first(stock: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(stock)
    def function(*given: Any, **named: Any) -> Any:
        source = given[0] if given else named.get("path", named.get("src"))
        if hasattr(_last, "save") and isinstance(source, str | os.PathLike):
            (folder, wait), path = _last.save, Path(os.path.realpath(os.fsdecode(source)))
            is_beside = path.parent == folder.parent and path.is_dir()
            if is_beside or path.is_relative_to(folder) or folder.is_relative_to(path):
                wait()
        return stock(*given, **named)

    return function
