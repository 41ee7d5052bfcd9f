"""How `watch` keeps `prune` away from checkpoints in a bucket, which has no locks: it renews a marker file there."""

import json
import logging
import os
import threading
import time
from collections.abc import Iterable

import xxhash

from accel_ckpt.catalog.catalog import Catalog
from accel_ckpt.catalog.entry import Entry
from accel_ckpt.errors import CheckpointError
from accel_ckpt.store.folder import names_listed_in
from accel_ckpt.store.lease import machine
from accel_ckpt.store.remote.buckets import BucketPath

WATCHED = ".accel_ckpt.watched."
"""The prefix of a folder, one for each command, with an empty file for each checkpoint on which it has succeeded."""
_WATCHING = ".accel_ckpt.watching."
_RENEWAL_SECONDS = 60.0
_STALE_SECONDS = 600.0


def key_of(entry: Entry) -> str:
    """A file name that identifies a checkpoint. It survives cutting down, and changes if the folder is saved again."""
    if entry.manifest:
        return xxhash.xxh3_64_hexdigest(entry.key.encode(errors="surrogatepass"))
    return xxhash.xxh3_64_hexdigest(os.fsencode(f"{entry.name} {entry.created and int(entry.created.timestamp())}"))


class Presence:
    """The marker file of a live `watch`. It lists the checkpoints that are done, so it protects new ones unseen."""

    def __init__(self, home: BucketPath, digest: str, done: Iterable[str]) -> None:
        self._note = home.fresh() / f"{_WATCHING}{digest}.{xxhash.xxh3_64_hexdigest(machine().encode())}"
        self._done, self._has_ended = sorted(done), False
        self._has_news = threading.Event()
        self._write()
        self._thread = threading.Thread(target=self._renew, name="accel_ckpt watch", daemon=True)
        self._thread.start()

    def update(self, done: Iterable[str]) -> None:
        self._done = sorted(done)
        self._has_news.set()

    def end(self) -> None:
        self._has_ended = True
        self._has_news.set()
        self._thread.join()
        self._note.parent.remove([self._note.name])

    def _write(self) -> None:
        self._note.write_bytes(json.dumps({"over": self._done}).encode())

    def _renew(self) -> None:
        while True:
            self._has_news.wait(_RENEWAL_SECONDS)
            self._has_news.clear()
            if self._has_ended:
                return
            try:
                self._write()
            except CheckpointError as error:
                logging.getLogger("accel_ckpt").warning(f"`prune` may not learn that this `watch` is alive. {error}")


def awaited(catalog: Catalog) -> set[Entry]:
    """The checkpoints that a live `watch` has not finished with."""
    home = catalog.home.fresh()
    assert isinstance(home, BucketPath)
    found: set[Entry] = set()
    for name in home.names():
        if name.startswith(_WATCHING) and time.time() - (home / name).written_at() < _STALE_SECONDS:
            done = set(names_listed_in(home / name, "over"))
            found.update(entry for entry in catalog.on_line if key_of(entry) not in done)
    return found
