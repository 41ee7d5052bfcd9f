"""Local scratch space for files on their way to or from a server. It lies in the cache folder, as /tmp may be RAM."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from accel_ckpt.location import LocalPath
from accel_ckpt.store import disk
from accel_ckpt.store.lease import Busy
from accel_ckpt.store.locks import WriterLock
from accel_ckpt.store.remote.addresses import local_path


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "accel_ckpt")
    return local_path(os.environ.get("ACCEL_CKPT_CACHE") or default).absolute()


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """An empty folder for the length of the block. Those of commands that were killed are cleared away first."""
    top = cache_folder() / "scratch"
    disk.make_folder(top)
    for name in LocalPath(top).names():
        with suppress(Busy, FileNotFoundError, PermissionError):  # It is in use, gone, or another user's.
            WriterLock(top / name).delete_folder()
    lock = None
    while lock is None:
        folder = top / uuid.uuid4().hex
        folder.mkdir()
        with suppress(Busy, FileNotFoundError):  # Another command took it for a leftover.
            lock = WriterLock(folder)
    try:
        (folder / "files").mkdir()
        yield folder / "files"
    finally:
        lock.delete_folder()
