"""A save, from top to bottom: stage, write, check coverage, commit, convert, prune."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib import metadata
from pathlib import Path

from accel_ckpt.errors import CheckpointError, first_few, size_text
from accel_ckpt.location import LocalPath
from accel_ckpt.store import commit, disk
from accel_ckpt.store.checksums import check_file
from accel_ckpt.store.draft import BOOKKEEPING, Draft, Mode, clear_hidden, keep_a_copy, require_written
from accel_ckpt.store.folder import State
from accel_ckpt.store.linking import PreviousCheckpoint
from accel_ckpt.store.manifest import FileRecord, Health, Manifest, now, severity
from accel_ckpt.store.remote.mirror import Mirror
from accel_ckpt.store.run_folder import entry_of
from accel_ckpt.store.sidecar import UNSHARDED_COPY
from accel_ckpt.store.sinks import flush_and_hash
from accel_ckpt.training.backends.base import LiveModel
from accel_ckpt.training.backends.inventory import Key
from accel_ckpt.training.cluster.nodes import Nodes, find_nodes
from accel_ckpt.training.cluster.peers import with_whole_folder
from accel_ckpt.training.cluster.ranks import Cluster
from accel_ckpt.training.cluster.watchdog import StallError
from accel_ckpt.training.config import Config
from accel_ckpt.training.load.repair import settle_commits
from accel_ckpt.training.load.verify import VerifiedCheckpoint
from accel_ckpt.training.log import WarnOnce, logger
from accel_ckpt.training.mirror import Upload, Uploads
from accel_ckpt.training.run import Run, StockLimit
from accel_ckpt.training.save.ancestry import Ancestry, Place
from accel_ckpt.training.save.background import Background
from accel_ckpt.training.save.coverage import Coverage, Report
from accel_ckpt.training.save.parts import SavedParts, SaveInfo
from accel_ckpt.training.save.unsharded import Export, UnshardedExporter
from accel_ckpt.training.staging.memory import Need, share_out
from accel_ckpt.training.staging.snapshot import Snapshots
from accel_ckpt.training.staging.writer import Writer

_LIBRARIES = ("accel-ckpt", "torch", "accelerate", "deepspeed", "transformers", "peft")


@dataclass(frozen=True)
class SaveRequest:
    folder: Path
    models: list[LiveModel]
    write: Callable[[Writer], SavedParts]
    """Runs on every rank's training thread, so it may use collectives."""
    info: SaveInfo
    run: Run | None = None
    """Given if the checkpoint lies in a run's folder."""
    before: Callable[[], None] | None = None
    """On each node, before anything is written. It may refuse the save."""
    weights_only: bool = False
    may_hide: bool = True
    """False if the user's code expects the folder to be there while it is written."""


@dataclass(frozen=True)
class _Staged:
    """A save that has a folder to write into. Only leaders use the draft."""

    request: SaveRequest
    nodes: Nodes
    draft: Draft
    staging: Path
    place: Place
    started: float


class Saver:
    def __init__(self, config: Config, exporter: UnshardedExporter, cluster: Cluster) -> None:
        self._config, self._exporter, self.pending = config, exporter, Background(config.timeout)
        self.uploads = None if config.mirror is None else Uploads(Mirror(config.mirror), cluster)
        self.ancestry = Ancestry()
        self.never_finite: set[Key] = set()
        """What held NaN or Inf before this job trained it, and so is no sign of a divergence."""
        self.previous: Path | None = None
        """The checkpoint last saved or loaded, whose frozen weights the next may link to."""
        self._snapshots, self._warn_once = Snapshots(), WarnOnce()

    def wait(self) -> None:
        self.pending.wait()
        if self.uploads:
            self.uploads.wait()

    def finish(self, cluster: Cluster | None = None) -> None:
        """As `wait`, and raises if the last checkpoint is not on the mirror: with a `cluster`, on all its ranks."""
        self.pending.wait()
        if self.uploads and cluster:
            self.uploads.wait()
            cluster.agree("waiting for the mirror", self.uploads.require_arrival)
        elif self.uploads:
            self.uploads.finish()

    def save(self, request: SaveRequest, cluster: Cluster, stock_limit: StockLimit | None) -> None:
        self.pending.wait()
        with cluster.heartbeat():
            snapshots = self._begin_snapshot(request, cluster) if self._config.background else None
            staged = self._stage(request, cluster)
            with _abandoning(staged.draft, staged.nodes):
                earlier = PreviousCheckpoint(self.previous) if self.previous else None
                writer = Writer(staged.staging, cluster, earlier, snapshots)
                parts = cluster.together("save_state", partial(request.write, writer))
                (coverage := Coverage(request.models, parts, writer, self.never_finite)).take_stock(cluster)
                end_copying = partial(_end_copying, self._snapshots, writer)
                goes_on = snapshots and cluster.agree("save_state", end_copying, self._can_go_on)
            if goes_on:
                staged = replace(staged, nodes=replace(staged.nodes, cluster=cluster.in_background()))
            finish = partial(self._finish, staged, writer, parts, coverage, stock_limit)
            if goes_on:
                self.pending.start(finish)
                return
            self._snapshots.free()
            finish()

    def _begin_snapshot(self, request: SaveRequest, cluster: Cluster) -> Snapshots | None:
        """None if it would not fit on every machine."""

        def need() -> Need:
            return self._snapshots.need(_intent(request)[1])

        def share(needs: list[Need]) -> list[int | None]:
            allowances = share_out(needs)
            return [*allowances] if self._can_go_on([allowances is not None]) and allowances else [None] * len(needs)

        if (allowance := cluster.deal("save_state", need, share)) is None:
            return None
        self._snapshots.begin(allowance)
        return self._snapshots

    def _stage(self, request: SaveRequest, cluster: Cluster) -> _Staged:
        folder, run, started = request.folder, request.run, time.monotonic()
        sizes = cluster.agree("save_state", partial(_intent, request), partial(self._compare, request))
        nodes = run.claim("save_state", cluster) if run else find_nodes("save_state", folder, cluster)
        if nodes.is_split:
            settle_commits("save_state", nodes, [folder])
        # A script may write into the folder as soon as a background save returns, so that must have its name.
        may_hide = request.may_hide and not (self._config.background or nodes.is_split)
        draft = Draft(folder, (run.bookkeeping if run else folder.parent) if may_hide else None)

        def begin() -> tuple[Place, Mode]:
            run.clear_leftovers() if run else clear_hidden(folder.parent, like=folder.name)
            if request.before:
                request.before()
            disk.require_space(folder, sum(sizes[rank] for rank in nodes.own))
            draft.begin(cluster.timeout)
            return self.ancestry.place(folder, request.info["optimizer_steps"], run), draft.mode

        with _abandoning(draft, nodes):
            place, mode = nodes.each("save_state", begin, _best_informed)
            if cluster.storage == "shared":
                cluster.agree("save_state", lambda: nodes.require_visible([draft.staging(mode)]))
        return _Staged(request, nodes, draft, draft.staging(mode), place, started)

    def _compare(self, request: SaveRequest, intents: list[tuple[str, int]]) -> list[int]:
        folders = sorted({folder for folder, _ in intents})
        if len(names := {Path(folder).name for folder in folders}) > 1 and (request.run or request.models):
            raise CheckpointError(
                f"The ranks want to save to different folders: {first_few(sorted(names))}. Each would get only a part "
                "of the job's state, so none could be resumed exactly. Give all ranks the same."
            )
        if len(folders) > 1:
            self._warn_once(
                f"The ranks save to different paths: {first_few(folders, 2)}. Unless those lead to one folder, each "
                "gets only its ranks' files, and a load needs them all. If the path has a time in it, take rank 0's.",
                topic="paths",
            )
        return [size for _, size in intents]

    def _can_go_on(self, had_room: list[bool]) -> bool:
        if not all(had_room):
            self._warn_once("Host memory cannot hold a copy of the state, so saves block until they are written.")
        return all(had_room)

    def _finish(
        self, staged: _Staged, writer: Writer, parts: SavedParts, coverage: Coverage, stock_limit: StockLimit | None
    ) -> None:
        """Touches no live state and no training group, so it can run beside training."""
        request, nodes, draft, folder = staged.request, staged.nodes, staged.draft, staged.request.folder

        def after_commit() -> None:
            commit.finish_move(folder)
            if request.run and staged.place.begins_stretch:
                request.run.note_first_save(manifest, nodes.cluster.rank == 0)

        with nodes.cluster.heartbeat(), ExitStack() as stack:
            stack.callback(draft.release)
            with _abandoning(draft, nodes):
                manifest = _prepare(staged, writer, parts, coverage)
            # From here on nothing is undone: if one node has committed, the next job makes the others follow.
            nodes.each("save_state", draft.commit)
            self.previous = folder
            self.ancestry.note_save(folder, staged.place)
            nodes.each("save_state", after_commit)
            self._convert_and_mirror(folder, parts.exports, nodes)
            if request.run:
                request.run.prune(nodes, stock_limit, folder.name)
        if nodes.cluster.rank == 0:
            size = size_text(sum(record.size for record in manifest.files.values()))
            logger.info(f"Saved step {manifest.step}: {size} in {time.monotonic() - staged.started:.1f} s, {folder}")

    def _convert_and_mirror(self, folder: Path, copies: list[Export], nodes: Nodes) -> None:
        convert = partial(self._exporter.convert, folder, copies, nodes.cluster.is_terminating)
        with_whole_folder("save_state", nodes, folder, convert)
        if uploads := self.uploads:
            nodes.each("save_state", lambda: uploads.add(Upload(folder, nodes.own, nodes.cluster.world)))

    def finish_sidecars(self, verified: VerifiedCheckpoint, plan: Callable[[], list[Export]]) -> None:
        """After a resume: makes the unsharded copy and the upload that a crash or a preemption left out."""
        if verified.manifest:
            has_copy = verified.nodes.each("resume", lambda: UNSHARDED_COPY.is_whole(verified.folder), any)
            self._convert_and_mirror(verified.folder, [] if has_copy else plan(), verified.nodes)


def _intent(request: SaveRequest) -> tuple[str, int]:
    trained = [] if request.weights_only else [model for model in request.models if model.trained]
    return str(request.folder), sum(model.backend.least_bytes() for model in trained)


def _best_informed(found: list[tuple[Place, Mode]]) -> tuple[Place, Mode]:
    """A node that is new to the job knows nothing of the run's past."""
    place, mode = max(found, key=lambda pair: len(pair[0].lineage.ancestors))
    return place._replace(sequence=max(other.sequence for other, _ in found)), mode


def _end_copying(snapshots: Snapshots, writer: Writer) -> bool:
    with writer.guard():
        snapshots.end()
    return not writer.lacked_memory


def _prepare(staged: _Staged, writer: Writer, parts: SavedParts, coverage: Coverage) -> Manifest:
    """Returns the manifest to the leaders."""
    request, nodes, staging, rank = staged.request, staged.nodes, writer.staging, staged.nodes.cluster.rank
    own: dict[str, FileRecord] = {}

    def write() -> tuple[dict[str, FileRecord], Report]:
        own.update(writer.finish(nodes.cluster))
        return own, coverage.measure()

    def collect(reports: list[tuple[dict[str, FileRecord], Report]]) -> tuple[dict[str, FileRecord], Health]:
        health = coverage.record([measured for _, measured in reports], request.folder)
        return {name: record for written, _ in reports for name, record in written.items()}, health

    def seal_the_rest() -> dict[str, FileRecord]:
        names = (name for name in LocalPath(staging).files(depth=32) if name not in files and name not in BOOKKEEPING)
        own.update(rest := {name: flush_and_hash(staging / name, rank) for name in names})
        return rest

    def describe(rests: list[dict[str, FileRecord]]) -> Manifest:
        return Manifest(
            id=staged.place.id,
            created=now(),
            sequence=staged.place.sequence,
            follows=staged.place.follows,
            lineage=staged.place.lineage,
            health=health,
            nodes=nodes.groups if nodes.is_split else None,
            models=parts.models,
            optimizers=parts.optimizers,
            schedulers=parts.schedulers,
            versions=_versions(),
            files=dict(sorted((files | {name: r for rest in rests[::-1] for name, r in rest.items()}).items())),
            **request.info,
        )

    def prepare() -> None:
        require_written(staging, own)
        if not nodes.is_leader:
            return
        for name in own.keys() & manifest.files.keys() if nodes.is_split else ():
            # A file that every node wrote for itself must be the same on all, or only the first node's counts.
            if manifest.files[name].rank not in nodes.own and check_file(LocalPath(staging), name, manifest.files):
                (staging / name).unlink()
        nodes.require_visible(staging / name for name in manifest.files)
        if request.run:
            request.run.require_lock()
        _spare_the_old(request, manifest)
        staged.draft.prepare(manifest)

    files, health = nodes.cluster.agree("save_state", write, collect, told=nodes.leaders) or ({}, "finite")
    manifest = nodes.each("save_state", seal_the_rest, describe, tell_all=False)
    nodes.cluster.agree("save_state", prepare)
    return manifest


def _spare_the_old(request: SaveRequest, new: Manifest) -> None:
    """The best checkpoint, and the last from before a divergence, outlive a save under their name."""
    entry = entry_of(LocalPath(request.folder))
    if entry is None or entry.state is State.INCOMPLETE or entry.error:
        return
    is_healthier = severity(entry.health) < severity(new.health)
    if request.run.must_keep(entry, new) if request.run else is_healthier:
        kept = keep_a_copy(request.folder, entry.manifest)
        what = "a checkpoint from before the run diverged" if is_healthier else "one of the best checkpoints"
        logger.warning(f"{request.folder} held {what}, which is now kept as {kept.name}.")


@contextmanager
def _abandoning(draft: Draft, nodes: Nodes) -> Iterator[None]:
    """The error of the block is the one to raise, so a second one while clearing up is only logged."""

    def abandon() -> None:
        try:
            draft.abandon()
        except OSError as error:
            logger.warning(f"The failed save in {draft.folder} could not be cleared away: {error}")

    try:
        yield
    except BaseException as error:
        if isinstance(error, CheckpointError) and not isinstance(error, StallError):
            nodes.each("save_state", abandon)
        draft.release()
        raise


@cache
def _versions() -> dict[str, str]:
    installed = {name: next(iter(metadata.distributions(name=name)), None) for name in _LIBRARIES}
    return {name: found.version for name, found in installed.items() if found}
