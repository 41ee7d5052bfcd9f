"""A script takes a checkpoint for written once `save_state` returns, and then copies it or deletes an older one."""

import os
import shutil
import threading
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import Any

_last = threading.local()
"""By thread, so that a save's own clearing up does not wait for that save."""


def wait_before_housekeeping(folder: Path, wait: Callable[[], None]) -> None:
    """From now on, `shutil` calls `wait` before it works on this folder, or on one above or beside it."""
    _last.save = folder.resolve(), wait
    _patch_shutil()


@cache
def _patch_shutil() -> None:
    for name in ("rmtree", "move", "copytree", "copyfile"):  # `copy` and `copy2` call the last.
        setattr(shutil, name, _waiting_first(getattr(shutil, name)))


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
