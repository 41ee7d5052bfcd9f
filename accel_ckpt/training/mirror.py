"""Mirroring beside training. A failed upload is reported and tried again later; it never stops the job."""

import threading
from collections.abc import Collection
from pathlib import Path

from accel_ckpt.location import LocalPath
from accel_ckpt.store.folder import State, state_of
from accel_ckpt.store.remote.base import without_secrets
from accel_ckpt.store.remote.mirror import Mirror
from accel_ckpt.training.log import logger

_HELD = 3
"""The one that is uploading, and the two newest."""
_Upload = tuple[Path, Collection[int], int]


class Uploads:
    """One thread on each node's first rank."""

    def __init__(self, mirror: Mirror) -> None:
        self.mirror = mirror
        self._queue: list[_Upload] = []
        self._failed: list[_Upload] = []
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def holds(self, folder: Path) -> bool:
        """Whether retention must leave it. A failed one is not held, or an outage would fill the disk."""
        with self._lock:
            return any(upload[0] == folder for upload in self._queue)

    def add(self, *uploads: _Upload) -> None:
        with self._lock:
            self._queue, self._failed = [*self._queue, *self._failed, *uploads], []
            # A link that is slower than the saves must not fill the disk: older ones wait, and may be pruned.
            while uploads and len(self._queue) > _HELD:
                self._failed.append(self._queue.pop(1))
            if self._queue and self._thread is None:
                self._thread = threading.Thread(target=self._drain, name="accel_ckpt upload", daemon=False)
                self._thread.start()

    def wait(self) -> None:
        """Gives those that failed before one more try."""
        self.add()
        if (thread := self._thread) is not None:
            thread.join()

    def _drain(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    self._thread = None
                    return
                folder, ranks, world = upload = self._queue[0]
            failed = []
            try:
                if state_of(LocalPath(folder)) is State.COMPLETE:  # One that failed may have been pruned since.
                    self.mirror.upload(LocalPath(folder), ranks, world)
            except Exception as error:
                logger.warning(f"{folder} is not mirrored yet; the next save tries again. {without_secrets(error)}")
                failed.append(upload)
            with self._lock:
                self._queue.pop(0)
                self._failed += failed
