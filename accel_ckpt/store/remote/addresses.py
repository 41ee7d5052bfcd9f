"""From what people type to a location. Above the store, nothing knows that one can be remote."""

import os
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

from accel_ckpt.errors import UsageError, escape
from accel_ckpt.location import LocalPath, Location
from accel_ckpt.store.remote.base import without_secrets

Address = str | os.PathLike[str]


def is_url(address: Address) -> bool:
    return isinstance(address, str) and bool(re.match(r"(?!file:)[a-zA-Z][\w+]+://", address))


def local_path(address: Address) -> Path:
    text = os.fspath(address)
    if is_url(text):
        shown = escape(without_secrets(text))
        raise UsageError(f"{shown} must be a local path. `mirror=` and `accel-ckpt copy` upload.")
    if not text or "\0" in text:
        raise UsageError(f"{text!r} is not a path.")
    return Path(unquote(urlsplit(text).path) if text.startswith("file://") else os.path.expanduser(text))


def locate(address: Address) -> Location:
    if not is_url(address):
        return LocalPath(local_path(address))
    if re.match(r"https?://", url := os.fspath(address), re.IGNORECASE):
        from accel_ckpt.store.remote.web import WebPath

        (location := WebPath(url)).require_access()
        return location
    from accel_ckpt.store.remote.buckets import BucketPath

    return BucketPath(url)
