"""The checkpoints that wait for `watch`'s command: finding them, keeping them from pruning, and recording success."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from accel_ckpt.catalog.catalog import Catalog
from accel_ckpt.catalog.entry import Entry
from accel_ckpt.catalog.watchers import WATCHED, Presence, key_of
from accel_ckpt.errors import CheckpointError, escape
from accel_ckpt.location import LocalPath, Location, relative_to
from accel_ckpt.store import disk
from accel_ckpt.store.lease import Busy
from accel_ckpt.store.locks import WriterLock
from accel_ckpt.store.reading import ReadHandle
from accel_ckpt.store.remote import transfer
from accel_ckpt.store.remote.addresses import Address, address_below, locate
from accel_ckpt.store.remote.base import TransferError
from accel_ckpt.store.remote.buckets import is_bucket
from accel_ckpt.store.remote.scratch import cache_folder, scratch_folder
from accel_ckpt.store.transaction import is_being_written

_POLL_SECONDS = 0.5
_SERVER_POLL_SECONDS = 15.0
_MOST_HANDLES = 200
"""How many waiting checkpoints are kept from pruning. Each takes an open file."""


class WatchQueue(ABC):
    """`digest` identifies the command. Its locks are released by `stack`."""

    def __init__(self, run: Address, digest: str, stack: ExitStack) -> None:
        self._address, self._digest, self._stack = run, digest, stack
        self._top = locate(run)
        self._successes: Location | None = None
        """A folder with an empty file for each checkpoint on which the command has succeeded."""
        self._done: set[str] = set()
        """The keys of those checkpoints, and of any on which it has failed since this start."""
        self.pause = _POLL_SECONDS
        """The seconds until the next poll."""

    @abstractmethod
    def poll(self) -> list[Entry]:
        """The waiting checkpoints, oldest first. They are kept from pruning until they are finished."""

    @abstractmethod
    def scratch(self) -> AbstractContextManager[Path]:
        """A place for a converted model, which is deleted when the block ends."""

    @abstractmethod
    def _open(self, home: Location) -> None:
        """Locks out a second `watch` of this command, and reads its earlier successes. `home` is `Catalog.home`."""

    def is_ready(self, entry: Entry) -> bool:
        return True

    def while_running(self) -> None:
        """Called every `pause` while the command runs."""
        return

    def address_of(self, entry: Entry) -> Address:
        return address_below(self._address, relative_to(self._top, entry.folder))

    def finish(self, entry: Entry, has_succeeded: bool) -> None:
        assert self._successes
        if has_succeeded:
            transfer.put_bytes(self._successes / key_of(entry), b"")
        self._done.add(key_of(entry))

    def _waiting(self) -> list[Entry]:
        top = self._top.fresh()
        if not (top.is_dir() or top.is_file()):
            return []
        catalog = Catalog.read(top)
        line = [entry for entry in catalog.on_line if catalog.is_finished(entry) and not entry.error]
        if line and not self._successes:
            self._open(catalog.home)
        waiting = [entry for entry in line if key_of(entry) not in self._done]
        if waiting and waiting[-1] is line[-1] and line[-1].is_plain_stock and line[-1].problems:
            waiting.pop()  # Other ranks may still be writing it.
        return waiting

    def _lock(self, folder: Path) -> None:
        disk.make_folder(folder)
        try:
            self._writer_lock = WriterLock(folder)  # Dropping it would release it.
        except Busy:
            raise CheckpointError(f"Another `watch` runs this command on {escape(self._top)}. Stop it first.") from None
        self._stack.callback(self._writer_lock.release)


class LocalQueue(WatchQueue):
    def __init__(self, run: Address, digest: str, stack: ExitStack) -> None:
        super().__init__(run, digest, stack)
        self._handles: dict[str, ReadHandle] = {}
        stack.callback(self._handles.clear)

    def poll(self) -> list[Entry]:
        started = time.monotonic()
        waiting = {key_of(entry): entry for entry in self._waiting()}
        # A save or a cut replaces the file that a handle locks, so each is taken again before the old one is dropped.
        self._handles.update({key: ReadHandle(waiting[key].folder) for key in list(waiting)[:_MOST_HANDLES]})
        for key in self._handles.keys() - waiting.keys():
            del self._handles[key]
        self.pause = max(_POLL_SECONDS, 4 * (time.monotonic() - started))
        return list(waiting.values())

    def is_ready(self, entry: Entry) -> bool:
        return not is_being_written(entry.path)

    def while_running(self) -> None:
        self.poll()  # New checkpoints must be held before the job's next save prunes them.

    def _open(self, home: Location) -> None:
        self._successes = home / f"{WATCHED}{self._digest}"
        self._lock(Path(str(self._successes)))
        self._done = set(self._successes.names())

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        folder = Path(str(self._successes), "model")
        disk.remove_tree(folder)  # Left by a `watch` that was killed.
        try:
            yield folder
        finally:
            disk.remove_tree(folder)


class RemoteQueue(WatchQueue):
    """It records successes in the bucket, so that another machine can continue; for other servers, in the cache."""

    def __init__(self, run: Address, digest: str, stack: ExitStack, once: bool) -> None:
        super().__init__(run, digest, stack)
        self._once = once
        self._presence: Presence | None = None

    def poll(self) -> list[Entry]:
        while True:
            started = time.monotonic()
            try:
                waiting = self._waiting()
            except TransferError as error:
                if self._once or not self._successes:  # The address or the credentials may be wrong.
                    raise
                logging.getLogger("accel_ckpt").warning(f"{error} Still watching.")
                time.sleep(self.pause)
            else:
                self.pause = max(_SERVER_POLL_SECONDS, 4 * (time.monotonic() - started))
                return waiting

    def finish(self, entry: Entry, has_succeeded: bool) -> None:
        super().finish(entry, has_succeeded)
        if self._presence:
            self._presence.update(self._done)

    def _open(self, home: Location) -> None:
        name = f"{WATCHED}{self._digest}"
        cached = cache_folder() / "watch" / transfer.folder_for(self._address).name / name
        self._lock(cached)
        successes = home.fresh() / name if is_bucket(home) else LocalPath(cached)
        self._done = set(successes.names())
        if is_bucket(home):
            self._presence = Presence(home, self._digest, self._done)
            self._stack.callback(self._presence.end)
        self._successes = successes

    def scratch(self) -> AbstractContextManager[Path]:
        return scratch_folder()
