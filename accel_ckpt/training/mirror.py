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

_HELD = 2
"""Of those that wait, the newest are spared by retention. A link slower than the saves must not fill the disk."""
_PROGRESS, _SCATTERED = "uploaded", "scattered "
_NEWS_SECONDS = 0.2


class Upload(NamedTuple):
    folder: Path
    share: Share
    is_leader: bool
    """Whether this rank committed it, and so sees it at once."""
    tally: str
    """Counts the ranks that have sent their share."""


class _Backlog(NamedTuple):
    held: set[str]
    is_behind: bool
    """Whether the joint upload has yet to end."""
    job: str
    places: set[str]
    """Where the ranks would write. A folder on another machine may be another folder."""
    tally: str = ""


class _Overtaken(CheckpointError):
    """The job is being terminated, and has little time left for a newer checkpoint."""


class Uploads:
    """One thread on each rank, for that rank's files. The newest checkpoint goes first.

    Over a slow link, ranks would each skip other checkpoints and complete none. So one at a time is the joint upload,
    which no rank skips.
    """

    def __init__(self, mirror: Mirror, cluster: Cluster) -> None:
        self.mirror, self._cluster = mirror, cluster
        self.other_runs: Collection[Path] = ()
        """Folders whose checkpoints on the mirror are known not to be this run's."""
        self._place = "" if is_url(str(mirror)) else f"{machine()} {mirror}"
        self._waiting: list[Upload] = []
        self._failed: dict[Path, tuple[Upload, str]] = {}
        self._current: Upload | None = None
        self._last: Upload | None = None
        """Until it has arrived, or its failure has been raised."""
        self._joint: Upload | None = None
        self._unconfirmed: Upload | None = None
        """On rank 0, the last one, until it has been asked whether the shares met."""
        self._held_by_others: set[str] = set()
        self._places: dict[str, int] = {}
        """By an upload's tally: how many ranks had sent their share with this one. A further attempt keeps it."""
        self._job = uuid.uuid4().hex[:12]
        self._line: Line | None = None
        self._added: list[tuple[Path, str]] = []
        self._lock = threading.Lock()
        self._thread: watchdog.WatchedThread | None = None
        self._is_overtaken = False
        self._news_at, self._is_used, self._is_leader = 0.0, False, True

    def holds(self, folder: Path) -> bool:
        """Whether retention must leave it. A failed one is not held, or an outage would fill the disk."""
        return folder.name in self._held_by_others or folder in self._held()

    def _held(self, coming: Path | None = None) -> set[Path]:
        """One that is `coming` is about to take a place among those that wait."""
        with self._lock:
            waiting = [upload for upload in self._waiting if upload.folder != coming]
            places = _HELD - 1 if coming else _HELD
            return {upload.folder for upload in (self._current, self._joint, *waiting[-places:]) if upload}

    def send(self, folder: Path, nodes: Nodes) -> None:
        """A collective, which returns once the upload has started on all ranks."""

        def own() -> _Backlog:
            return _Backlog({held.name for held in self._held(folder)}, bool(self._joint), self._job, {self._place})

        def merge(all_: list[_Backlog]) -> _Backlog:
            held = {name for backlog in all_[1:] for name in backlog.held}
            places = {place for backlog in all_ for place in backlog.places}
            return _Backlog(held, any(each.is_behind for each in all_), all_[0].job, places, uuid.uuid4().hex)

        cluster = nodes.cluster
        if scattered := self._scattered():
            logger.warning(scattered)
        backlog = cluster.agree("save_state", own, merge)
        if cluster.world == self._cluster.world:
            self._held_by_others, self._is_leader = backlog.held, nodes.is_leader
        senders = cluster.world if nodes.is_split or len(backlog.places) == 1 else 1
        upload = Upload(folder, Share(cluster.rank, senders, backlog.job), nodes.is_leader, backlog.tally)
        self._unconfirmed = upload if cluster.rank == 0 and senders > 1 else None
        add = partial(self._add, upload, is_joint=not backlog.is_behind)
        cluster.agree("save_state", add if cluster.rank < senders else nothing)

    def _add(self, upload: Upload, is_joint: bool) -> None:
        with self._lock:
            self._failed.pop(upload.folder, None)
            self._waiting = [*(other for other in self._waiting if other.folder != upload.folder), upload]
            self._last = upload
            if is_joint or (self._joint and self._joint.folder == upload.folder):
                self._joint = upload
        self._start()
        exit.before_exit(self.finish)

    def add_file(self, folder: Path, name: str) -> None:
        """One that this rank has added to a checkpoint after its commit."""
        self._added.append((folder, name))
        self._start()
        exit.before_exit(self.finish)

    def add_record(self, line: Line) -> None:
        """A change of line, so that a job with only the mirror to go by does not resume what was abandoned."""
        if self._cluster.rank == 0:
            self._line = line
            self._start()
            exit.before_exit(self.finish)

    def _start(self) -> None:
        """Gives those that failed before another try."""
        with self._lock:
            self._waiting = [*(upload for upload, _ in self._failed.values()), *self._waiting]
            self._waiting.sort(key=lambda upload: upload is self._last)
            self._failed = {}
            if (self._waiting or self._line or self._added) and self._thread is None:
                self._is_used = True
                self._cluster.tally(UPLOADING, 1)
                self._thread = watchdog.WatchedThread("upload", self._drain)
                self._thread.start()

    def wait(self) -> None:
        """Also for other ranks' uploads, or this rank would run ahead into a collective with a watchdog."""
        if self._wait_for_own():
            with suppress(watchdog.StallError):  # Rank 0 has left, which it does only once nobody uploads.
                self._wait_for_other_ranks()
            self._held_by_others = set()

    def _wait_for_own(self) -> bool:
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
        while self._cluster.tally(UPLOADING) and time.monotonic() - since < self._cluster.timeout:
            before, progress = progress, self._cluster.tally(_PROGRESS)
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
        if scattered := self._scattered():
            raise CheckpointError(scattered)

    def _scattered(self) -> str | None:
        """What to say, once, if all ranks have sent their shares and not even the last of them found the others'."""
        upload, self._unconfirmed = self._unconfirmed, None
        if upload is None or not self._cluster.tally(_SCATTERED + upload.tally):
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
                    self._cluster.tally(UPLOADING, -1)
                    return
                joint = None if self._is_overtaken else self._joint
                self._current = upload = joint if joint and joint in self._waiting else self._waiting[-1]
                self._waiting.remove(upload)
            try:
                patience = PATIENCE_SECONDS if upload is self._last and not upload.is_leader else 0
                is_whole = _comes_whole(upload.folder, patience)
                if is_whole or upload is self._last:  # One that had to wait may have been pruned since.
                    is_last = partial(self._is_last, upload)
                    if self.mirror.upload(LocalPath(upload.folder), upload.share, self._advance, is_last):
                        self._cluster.tally(_SCATTERED + upload.tally, 1)
                self._places.pop(upload.tally, None)
                with self._lock:
                    self._last = None if self._last is upload else self._last
            except Exception as error:
                with self._lock:
                    self._failed[upload.folder] = upload, (reason := without_secrets(error))
                if isinstance(error, SavedAgain):
                    logger.warning(
                        f"{upload.folder} was replaced before its upload ended. If that happens at each save, none "
                        "reaches the mirror until the job ends: save to numbered folders, or less often."
                    )
                elif not isinstance(error, _Overtaken):
                    logger.warning(f"{upload.folder} is not mirrored yet; the next save tries again. {reason}")
            with self._lock:
                self._joint = None if self._joint is upload else self._joint

    def _is_last(self, upload: Upload) -> bool:
        if upload.share.world == 1:
            return True
        if upload.tally not in self._places:
            try:
                self._places[upload.tally] = self._cluster.next_place(upload.tally, upload.share.world)
            except watchdog.StallError:  # SIGTERM has ended the store. Any rank that finds all shares then commits.
                return True
        return self._places[upload.tally] == upload.share.world

    def _send_line(self) -> None:
        if line := self._line:
            try:
                self.mirror.record(*record_of(line))
            except Exception as error:
                logger.warning(
                    f"The rollback is not on the mirror yet; the next save tries again. {without_secrets(error)}"
                )
            else:
                self._line = None if self._line is line else self._line

    def _send_added_files(self) -> None:
        """A checkpoint's own upload has made its folder there, and one that is tried again takes them along."""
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
            self._cluster.tally(_PROGRESS, 1)
            if self._last in self._waiting and self._cluster.is_terminating():
                self._is_overtaken = True
        if self._is_overtaken and self._last in self._waiting:
            raise _Overtaken


def _comes_whole(folder: Path, seconds: float) -> bool:
    """Another machine's commit may take that long to show."""
    deadline = time.monotonic() + seconds
    while not (disk.reveal(folder) and form_of(LocalPath(folder)) is Form.COMPLETE):
        if time.monotonic() >= deadline:
            return False
        meter.sleep(_NEWS_SECONDS)
    return True
