"""Mirroring beside training. A failed upload is reported and tried again later; it never stops the job."""

import threading
import time
import uuid
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from accel_ckpt import meter
from accel_ckpt.catalog.lineage import Line, record_of
from accel_ckpt.errors import CheckpointError
from accel_ckpt.hooks import exit
from accel_ckpt.location import LocalPath
from accel_ckpt.store import disk
from accel_ckpt.store.folder import Form, form_of
from accel_ckpt.store.lease import machine
from accel_ckpt.store.reading import SavedAgain
from accel_ckpt.store.remote.addresses import is_url
from accel_ckpt.store.remote.base import without_secrets
from accel_ckpt.store.remote.mirror import Mirror, Share
from accel_ckpt.training.cluster import watchdog
from accel_ckpt.training.cluster.nodes import PATIENCE_SECONDS, Nodes
from accel_ckpt.training.cluster.ranks import Cluster, nothing
from accel_ckpt.training.cluster.rounds import UPLOADING
from accel_ckpt.training.log import logger

_MOST_HELD = 2
"""How many of the newest queued checkpoints retention spares. More would let a slow network fill the disk."""
_PROGRESS = "uploaded"
"""A shared counter that grows while any rank uploads."""
_SCATTERED = "scattered "
"""Begins the name of a shared counter that is set if an upload's shares did not end up in one folder."""
_NEWS_SECONDS = 0.2


class _QueuedUpload(NamedTuple):
    folder: Path
    share: Share
    is_leader: bool
    """Whether this rank committed it, and so sees it at once."""
    counter: str
    """The name of the shared counter of the ranks that have sent their share."""


class _Backlog(NamedTuple):
    """The state of one rank's queue at a save, or of all ranks' queues."""

    held: set[str]
    is_behind: bool
    """Whether the joint upload has yet to end."""
    job: str
    destinations: set[str]
    """Where the ranks would write. The same path on another machine may be another folder."""
    counter: str = ""


class _Superseded(CheckpointError):
    """Ends an upload in favour of a newer checkpoint, since the job is being terminated and has little time left."""


class Uploads:
    """Each rank uploads its own files, on one thread. The newest checkpoint goes first.

    Over a slow network, each rank would skip other checkpoints, and none would ever be complete. So the ranks agree on
    one checkpoint at a time, the joint upload, which no rank skips.
    """

    def __init__(self, mirror: Mirror, cluster: Cluster) -> None:
        self.mirror, self._cluster = mirror, cluster
        self.other_runs: Collection[Path] = ()
        """Folders whose checkpoints on the mirror are known not to be this run's."""
        self._destination = "" if is_url(str(mirror)) else f"{machine()} {mirror}"
        self._waiting: list[_QueuedUpload] = []
        self._failed: dict[Path, tuple[_QueuedUpload, str]] = {}
        self._current: _QueuedUpload | None = None
        self._last: _QueuedUpload | None = None
        """The newest checkpoint, until it has arrived or its failure has been raised."""
        self._joint: _QueuedUpload | None = None
        self._unconfirmed: _QueuedUpload | None = None
        """On rank 0: the newest checkpoint, until it has been checked that its shares went into one folder."""
        self._held_by_others: set[str] = set()
        self._arrival_numbers: dict[str, int] = {}
        """By an upload's counter: this rank's number among those that have sent their share. A retry keeps it."""
        self._job = uuid.uuid4().hex[:12]
        self._line: Line | None = None
        """A rollback's record that has yet to be sent."""
        self._added: list[tuple[Path, str]] = []
        self._lock = threading.Lock()
        self._thread: watchdog.WatchedThread | None = None
        self._is_superseded = False
        self._news_at = 0.0
        """When the other ranks were last told of progress."""
        self._is_used = False
        self._is_leader = True

    def holds(self, folder: Path) -> bool:
        """Whether retention must keep the folder. A failed upload does not count, or an outage would fill the disk."""
        return folder.name in self._held_by_others or folder in self._held()

    def _held(self, coming: Path | None = None) -> set[Path]:
        """The folders that this rank's uploads need. `coming` is about to be queued, and takes one of the slots."""
        with self._lock:
            waiting = [upload for upload in self._waiting if upload.folder != coming]
            slots = _MOST_HELD - 1 if coming else _MOST_HELD
            return {upload.folder for upload in (self._current, self._joint, *waiting[-slots:]) if upload}

    def send(self, folder: Path, nodes: Nodes) -> None:
        """A collective, which returns once the upload has started on all ranks."""

        def own() -> _Backlog:
            return _Backlog(
                {held.name for held in self._held(folder)}, bool(self._joint), self._job, {self._destination}
            )

        def merge(backlogs: list[_Backlog]) -> _Backlog:
            held = {name for backlog in backlogs[1:] for name in backlog.held}
            destinations = {destination for backlog in backlogs for destination in backlog.destinations}
            return _Backlog(
                held, any(each.is_behind for each in backlogs), backlogs[0].job, destinations, uuid.uuid4().hex
            )

        cluster = nodes.cluster
        if scattered := self._scattered_message():
            logger.warning(scattered)
        backlog = cluster.agree("save_state", own, merge)
        if cluster.world == self._cluster.world:
            self._held_by_others, self._is_leader = backlog.held, nodes.is_leader
        senders = cluster.world if nodes.is_split or len(backlog.destinations) == 1 else 1
        upload = _QueuedUpload(folder, Share(cluster.rank, senders, backlog.job), nodes.is_leader, backlog.counter)
        self._unconfirmed = upload if cluster.rank == 0 and senders > 1 else None
        add = partial(self._add, upload, is_joint=not backlog.is_behind)
        cluster.agree("save_state", add if cluster.rank < senders else nothing)

    def _add(self, upload: _QueuedUpload, is_joint: bool) -> None:
        with self._lock:
            self._failed.pop(upload.folder, None)
            self._waiting = [*(other for other in self._waiting if other.folder != upload.folder), upload]
            self._last = upload
            if is_joint or (self._joint and self._joint.folder == upload.folder):
                self._joint = upload
        self._start()
        exit.before_exit(self.finish)

    def add_file(self, folder: Path, name: str) -> None:
        """Queues a file that this rank has added to a checkpoint after its commit."""
        self._added.append((folder, name))
        self._start()
        exit.before_exit(self.finish)

    def add_record(self, line: Line) -> None:
        """Queues a rollback's record, so that a job that has only the mirror does not resume what was abandoned."""
        if self._cluster.rank == 0:
            self._line = line
            self._start()
            exit.before_exit(self.finish)

    def _start(self) -> None:
        """Queues the failed uploads again, and starts the thread if there is work for it."""
        with self._lock:
            self._waiting = [*(upload for upload, _ in self._failed.values()), *self._waiting]
            self._waiting.sort(key=lambda upload: upload is self._last)
            self._failed = {}
            if (self._waiting or self._line or self._added) and self._thread is None:
                self._is_used = True
                self._cluster.increment(UPLOADING)
                self._thread = watchdog.WatchedThread("upload", self._drain)
                self._thread.start()

    def wait(self) -> None:
        """Also waits for other ranks' uploads. Else this rank would run ahead into a collective, and time out."""
        if self._wait_for_own():
            with suppress(watchdog.StallError):  # Rank 0 has left, which it does only once nobody uploads.
                self._wait_for_other_ranks()
            self._held_by_others = set()

    def _wait_for_own(self) -> bool:
        """Returns False if the upload has stalled."""
        self._start()
        if thread := self._thread:
            try:
                thread.wait(self._cluster.timeout)
            except CheckpointError as error:
                logger.warning(f"Not waiting any longer for the mirror. {error}")
                return False
        return True

    def _wait_for_other_ranks(self) -> None:
        progress, since = None, time.monotonic()
        while self._cluster.read_counter(UPLOADING) and time.monotonic() - since < self._cluster.timeout:
            before, progress = progress, self._cluster.read_counter(_PROGRESS)
            if progress != before:
                since = time.monotonic()
            meter.sleep(_NEWS_SECONDS / 4)

    def finish(self) -> None:
        exit.cancel(self.finish)
        if self._is_used and self._is_leader:
            self.wait()
        elif self._is_used:
            self._wait_for_own()
        self.require_arrival()

    def require_arrival(self) -> None:
        """Raises, once, if this rank's part of the last checkpoint is not on the mirror."""
        last, self._last = self._last, None
        if last:
            reason = self._failed[last.folder][1] if last.folder in self._failed else "The upload has stalled."
            raise CheckpointError(
                f"{last.folder} is saved, but did not reach the mirror {self.mirror}. {reason}\n"
                "Keep this disk until it has: the next resume uploads it, and so does `accel-ckpt copy`."
            )
        if scattered := self._scattered_message():
            raise CheckpointError(scattered)

    def _scattered_message(self) -> str | None:
        """A message, given once, if all ranks have sent their shares and the last did not find the others'."""
        upload, self._unconfirmed = self._unconfirmed, None
        if upload is None or not self._cluster.read_counter(_SCATTERED + upload.counter):
            return None
        return (
            f"{upload.folder} is saved, but is incomplete on the mirror {self.mirror}: the ranks do not see each "
            "other's files there. Give all ranks the same `mirror`, a bucket or a folder that all machines share."
        )

    def _drain(self) -> None:
        while True:
            self._send_line()
            self._send_added_files()
            with self._lock:
                if not self._waiting and self._added:
                    continue
                if not self._waiting:
                    self._current = self._thread = None
                    self._cluster.increment(UPLOADING, -1)
                    return
                upload = self._waiting[-1]
                if self._joint and self._joint in self._waiting and not self._is_superseded:
                    upload = self._joint
                self._current = upload
                self._waiting.remove(upload)
            try:
                self._send_share(upload)
            except Exception as error:
                self._note_failure(upload, error)
            with self._lock:
                if self._joint is upload:
                    self._joint = None

    def _send_share(self, upload: _QueuedUpload) -> None:
        patience = PATIENCE_SECONDS if upload is self._last and not upload.is_leader else 0
        is_complete = _becomes_complete(upload.folder, patience)
        if is_complete or upload is self._last:  # One that had to wait may have been pruned since.
            is_last = partial(self._is_last, upload)
            is_scattered = self.mirror.upload(LocalPath(upload.folder), upload.share, self._advance, is_last)
            if is_scattered:
                self._cluster.increment(_SCATTERED + upload.counter)
        self._arrival_numbers.pop(upload.counter, None)
        with self._lock:
            if self._last is upload:
                self._last = None

    def _note_failure(self, upload: _QueuedUpload, error: Exception) -> None:
        reason = without_secrets(error)
        with self._lock:
            self._failed[upload.folder] = upload, reason
        if isinstance(error, SavedAgain):
            logger.warning(
                f"{upload.folder} was replaced before its upload ended. If that happens at each save, none "
                "reaches the mirror until the job ends: save to numbered folders, or less often."
            )
        elif not isinstance(error, _Superseded):
            logger.warning(f"{upload.folder} is not mirrored yet; the next save tries again. {reason}")

    def _is_last(self, upload: _QueuedUpload) -> bool:
        """Whether this rank is the last to have sent its share, and so commits the checkpoint on the mirror."""
        if upload.share.world == 1:
            return True
        if upload.counter not in self._arrival_numbers:
            try:
                self._arrival_numbers[upload.counter] = self._cluster.take_number(upload.counter, upload.share.world)
            except watchdog.StallError:  # SIGTERM has ended the store. Any rank that finds all shares then commits.
                return True
        return self._arrival_numbers[upload.counter] == upload.share.world

    def _send_line(self) -> None:
        if line := self._line:
            try:
                self.mirror.record(*record_of(line))
            except Exception as error:
                logger.warning(
                    f"The rollback is not on the mirror yet; the next save tries again. {without_secrets(error)}"
                )
            else:
                if self._line is line:
                    self._line = None

    def _send_added_files(self) -> None:
        """Those of a checkpoint that is still queued wait for its upload, which makes its folder on the mirror."""
        for folder, name in list(self._added):
            if any(upload.folder == folder for upload in self._waiting):
                continue
            self._added.remove((folder, name))
            try:
                self.mirror.add(LocalPath(folder), name)
            except Exception as error:
                logger.warning(f"{folder / name} did not reach the mirror. {without_secrets(error)}")

    def _advance(self, _: int) -> None:
        meter.advance()
        if time.monotonic() - self._news_at > _NEWS_SECONDS:
            self._news_at = time.monotonic()
            self._cluster.increment(_PROGRESS)
            if self._last in self._waiting and self._cluster.is_terminating():
                self._is_superseded = True
        if self._is_superseded and self._last in self._waiting:
            raise _Superseded


def _becomes_complete(folder: Path, seconds: float) -> bool:
    """Waits so many seconds for the checkpoint to be complete. Another machine's commit may take time to show."""
    deadline = time.monotonic() + seconds
    while not (disk.reveal(folder) and form_of(LocalPath(folder)) is Form.COMPLETE):
        if time.monotonic() >= deadline:
            return False
        meter.sleep(_NEWS_SECONDS)
    return True
