"""A save, from top to bottom: stage, write, check coverage, commit, convert, prune."""

import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib import metadata
from pathlib import Path

from accel_ckpt.errors import CheckpointError, first_few, size_text
from accel_ckpt.location import LocalPath
from accel_ckpt.store import commit, disk
from accel_ckpt.store.checksums import check_file
from accel_ckpt.store.folder import STAGING
from accel_ckpt.store.linking import PreviousCheckpoint
from accel_ckpt.store.manifest import FileRecord, Manifest, now
from accel_ckpt.store.remote.mirror import Mirror
from accel_ckpt.store.run_folder import SaveOrder
from accel_ckpt.store.sidecar import UNSHARDED_COPY
from accel_ckpt.store.sinks import flush_and_hash
from accel_ckpt.training.backends.base import LiveModel
from accel_ckpt.training.cluster.nodes import Nodes, find_nodes
from accel_ckpt.training.cluster.peers import with_whole_folder
from accel_ckpt.training.cluster.ranks import Cluster
from accel_ckpt.training.config import Config
from accel_ckpt.training.load.repair import settle_commits
from accel_ckpt.training.load.verify import VerifiedCheckpoint
from accel_ckpt.training.log import WarnOnce, logger
from accel_ckpt.training.mirror import Uploads
from accel_ckpt.training.run import Run, StockLimit
from accel_ckpt.training.save.background import Background
from accel_ckpt.training.save.coverage import Coverage, Report
from accel_ckpt.training.save.parts import SavedParts, SaveInfo
from accel_ckpt.training.save.unsharded import Export, UnshardedExporter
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


class Saver:
    def __init__(self, config: Config, exporter: UnshardedExporter) -> None:
        self._config, self._exporter, self.pending = config, exporter, Background()
        self.uploads = None if config.mirror is None else Uploads(Mirror(config.mirror))
        self.previous: Path | None = None
        """The checkpoint last saved or loaded, whose frozen weights the next may link to."""
        self._snapshots, self._warn_once = Snapshots(), WarnOnce()

    def wait(self) -> None:
        self.pending.wait()
        if self.uploads:
            self.uploads.wait()

    def wait_together(self, cluster: Cluster) -> None:
        """Only leaders upload. The others must not run ahead of them into a collective with a watchdog."""
        self.pending.wait()
        if self.uploads:
            cluster.agree("waiting for the mirror", self.uploads.wait)

    def save(self, request: SaveRequest, cluster: Cluster, stock_limit: StockLimit | None) -> None:
        self.pending.wait()
        started = time.monotonic()
        snapshots = self._snapshots if self._config.background else None
        with cluster.heartbeat():
            if snapshots:
                snapshots.begin()
            nodes, order = _stage(request, cluster)
            writer = Writer(
                request.folder / STAGING,
                cluster,
                PreviousCheckpoint(self.previous) if self.previous else None,
                snapshots,
            )
            parts = request.write(writer)
            (coverage := Coverage(request.models, parts, writer)).take_stock(cluster)
            finish = partial(self._finish, request, writer, parts, coverage, order, stock_limit, started)
            if snapshots and cluster.agree("save_state", partial(_end_copying, snapshots, writer), self._can_go_on):
                self.pending.start(partial(finish, replace(nodes, cluster=cluster.in_background())))
            else:
                finish(nodes)

    def _can_go_on(self, had_room: list[bool]) -> bool:
        if not all(had_room):
            self._warn_once("Host memory cannot hold a copy of the state, so saves block until they are written.")
        return all(had_room)

    def _finish(
        self,
        request: SaveRequest,
        writer: Writer,
        parts: SavedParts,
        coverage: Coverage,
        order: SaveOrder,
        stock_limit: StockLimit | None,
        started: float,
        nodes: Nodes,
    ) -> None:
        """Touches no live state and no training group, so it can run beside training."""
        folder = request.folder
        with nodes.cluster.heartbeat():
            with _abandoning(folder, nodes):
                manifest = _prepare(request, writer, parts, coverage, order, nodes)
            # From here on nothing is undone: if one node has committed, the next job makes the others follow.
            nodes.each("save_state", lambda: commit.commit(folder))
            nodes.each("save_state", lambda: commit.finish_move(folder))
            self.previous = folder
            self._convert_and_mirror(folder, parts.exports, nodes)
            if request.run:
                request.run.prune(nodes, stock_limit, folder.name)
        if nodes.cluster.rank == 0:
            size = size_text(sum(record.size for record in manifest.files.values()))
            logger.info(f"Saved step {manifest.step}: {size} in {time.monotonic() - started:.1f} s, {folder}")

    def _convert_and_mirror(self, folder: Path, copies: list[Export], nodes: Nodes) -> None:
        convert = partial(self._exporter.convert, folder, copies, nodes.cluster.is_terminating)
        with_whole_folder("save_state", nodes, folder, convert)
        if self.uploads and nodes.is_leader:
            self.uploads.add((folder, nodes.own, nodes.cluster.world))

    def finish_sidecars(self, verified: VerifiedCheckpoint, plan: Callable[[], list[Export]]) -> None:
        """After a resume: makes the unsharded copy and the upload that a crash or a preemption left out."""
        if verified.manifest:
            has_copy = verified.nodes.each("resume", lambda: UNSHARDED_COPY.is_whole(verified.folder), any)
            self._convert_and_mirror(verified.folder, [] if has_copy else plan(), verified.nodes)


def _stage(request: SaveRequest, cluster: Cluster) -> tuple[Nodes, SaveOrder]:
    folder, run = request.folder, request.run

    def intent() -> tuple[str, int]:
        trained = [] if request.weights_only else [model for model in request.models if model.trained]
        return folder.name, sum(model.backend.least_bytes() for model in trained)

    def compare(intents: list[tuple[str, int]]) -> list[int]:
        if len(names := {name for name, _ in intents}) > 1 and (run or request.models):
            raise CheckpointError(
                f"The ranks want to save to different folders: {first_few(sorted(names))}. Each would get only a part "
                "of the job's state, so none could be resumed exactly. Give all ranks the same."
            )
        return [size for _, size in intents]

    def make_room() -> SaveOrder:
        order = run.begin_save(folder, request.info["step"]) if run else SaveOrder()
        if request.before:
            request.before()
        disk.require_space(folder, sum(sizes[rank] for rank in nodes.own))
        return order

    sizes = cluster.agree("save_state", intent, compare)
    nodes = run.claim("save_state", cluster) if run else find_nodes("save_state", folder, cluster)
    if nodes.is_split:
        settle_commits("save_state", nodes, [folder])
    order = max(nodes.each("save_state", make_room, sorted))
    with _abandoning(folder, nodes):
        nodes.each("save_state", lambda: commit.stage(folder))
    return nodes, order


def _end_copying(snapshots: Snapshots, writer: Writer) -> bool:
    with writer.guard():
        snapshots.end()
    return not writer.lacked_memory


def _prepare(
    request: SaveRequest, writer: Writer, parts: SavedParts, coverage: Coverage, order: SaveOrder, nodes: Nodes
) -> Manifest:
    """Returns the manifest to the leaders."""
    staging, rank = writer.staging, nodes.cluster.rank

    def collect(reports: list[tuple[dict[str, FileRecord], Report]]) -> dict[str, FileRecord]:
        coverage.record([measured for _, measured in reports])
        return {name: record for written, _ in reports for name, record in written.items()}

    def seal_the_rest() -> dict[str, FileRecord]:
        return {
            name: flush_and_hash(staging / name, rank)
            for name in LocalPath(staging).files(depth=32)
            if name not in files
        }

    def describe(rests: list[dict[str, FileRecord]]) -> Manifest:
        return Manifest(
            id=uuid.uuid4().hex,
            created=now(),
            sequence=order.sequence,
            follows=list(order.follows),
            nodes=nodes.groups if nodes.is_split else None,
            models=parts.models,
            optimizers=parts.optimizers,
            schedulers=parts.schedulers,
            versions=_versions(),
            files=dict(sorted((files | {name: r for rest in rests[::-1] for name, r in rest.items()}).items())),
            **request.info,
        )

    def prepare() -> None:
        for name in LocalPath(staging).files(depth=32) if nodes.is_split else ():
            # A file that every node wrote for itself must be the same on all, or only the first node's counts.
            if manifest.files[name].rank not in nodes.own and check_file(LocalPath(staging), name, manifest.files):
                (staging / name).unlink()
        commit.prepare(request.folder, manifest)

    files = nodes.cluster.agree(
        "save_state", lambda: (writer.finish(), coverage.measure()), collect, told=nodes.leaders
    )
    manifest = nodes.each("save_state", seal_the_rest, describe, tell_all=False)
    nodes.each("save_state", prepare)
    return manifest


@contextmanager
def _abandoning(folder: Path, nodes: Nodes) -> Iterator[None]:
    """The error of the block is the one to raise, so a second one while clearing up is only logged."""

    def abandon() -> None:
        try:
            if folder.is_dir():
                commit.abandon(folder)
        except OSError as error:
            logger.warning(f"The failed save in {folder} could not be cleared away: {error}")

    try:
        yield
    except CheckpointError:
        nodes.each("save_state", abandon)
        raise


@cache
def _versions() -> dict[str, str]:
    installed = {name: next(iter(metadata.distributions(name=name)), None) for name in _LIBRARIES}
    return {name: found.version for name, found in installed.items() if found}
