"""From what people type to a location."""

import os
from pathlib import Path

from ..errors import UsageError
from ..location import LocalPath, Location

Address = str | os.PathLike[str]


def local_path(address: Address) -> Path:
    text = os.fspath(address)
    if not text or "\0" in text:
        raise UsageError(f"{text!r} is not a path.")
    return Path(os.path.expanduser(text))


def locate(address: Address) -> Location:
    return LocalPath(local_path(address))
