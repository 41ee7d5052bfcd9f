"""A save, from top to bottom: stage, write, check coverage, commit, convert, prune."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from accel_ckpt import vitals
from accel_ckpt.catalog.lineage import Line
from accel_ckpt.catalog.retention import StockLimit
from accel_ckpt.cores import own_cores
from accel_ckpt.errors import CheckpointError, first_few, size_text
from accel_ckpt.store import disk, unsharded_copy
from accel_ckpt.store.linking import link_source
from accel_ckpt.store.manifest import Manifest
from accel_ckpt.store.remote.mirror import Mirror
from accel_ckpt.store.transaction import Transaction
from accel_ckpt.training import later_draws
from accel_ckpt.training.backends.inventory import Key
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.cluster.nodes import Nodes
from accel_ckpt.training.cluster.ranks import Cluster
from accel_ckpt.training.cluster.watchdog import StallError
from accel_ckpt.training.config import Config
from accel_ckpt.training.load.repair import gather
from accel_ckpt.training.load.verify import VerifiedCheckpoint
from accel_ckpt.training.log import WarnOnce, logger
from accel_ckpt.training.mirror import Uploads
from accel_ckpt.training.save import forecast, own_values
from accel_ckpt.training.save.ancestry import Ancestry, RunPosition
from accel_ckpt.training.save.background import Background
from accel_ckpt.training.save.bases import Bases
from accel_ckpt.training.save.costs import Cost, Costs
from accel_ckpt.training.save.coverage import Coverage
from accel_ckpt.training.save.frozen import FrozenDigests
from accel_ckpt.training.save.opening import NO_ROOM, Opener, close_after_a_failure
from accel_ckpt.training.save.own_values import Alike
from accel_ckpt.training.save.parts import SavedParts
from accel_ckpt.training.save.prepare import CapturedSave, prepare_commit
from accel_ckpt.training.save.request import AutosaveMode, SaveRequest, StagedSave
from accel_ckpt.training.save.unsharded import Export, UnshardedExporter
from accel_ckpt.training.staging import guard
from accel_ckpt.training.staging.snapshot import Snapshots
from accel_ckpt.training.staging.writer import Writer

_numbers = count()


class _Captured(NamedTuple):
    """What one rank, or a range of ranks, brings to a save's second meeting."""

    groups: list[Alike]
    lacked_memory: bool

    def merge(self, later: "_Captured") -> "_Captured":
        return _Captured(own_values.merge(self.groups, later.groups), self.lacked_memory or later.lacked_memory)


class StoredState(NamedTuple):
    """A state of the job that is in a checkpoint."""

    folder: Path
    steps: int
    metrics: dict[str, float]


class Saver:
    """Carries out all of a job's saves, and keeps what one save hands on to the next."""

    def __init__(self, config: Config, exporter: UnshardedExporter, cluster: Cluster, costs: Costs) -> None:
        self._config, self._exporter, self._costs = config, exporter, costs
        self.pending = Background(config.timeout)
        self.uploads = None if config.mirror is None else Uploads(Mirror(config.mirror), cluster)
        self.ancestry = Ancestry()
        self.stored: StoredState | None = None
        """What was last saved into a run, or loaded."""
        self.never_finite: set[Key] = set()
        """What held NaN or Inf before this job trained it, and so is no sign of a divergence."""
        self._recent: list[Path] = []
        """The last two checkpoints that were saved or loaded, which decide what the next may link to."""
        self._rank = cluster.rank
        self._saver_id = str(next(_numbers))
        """Tells apart the managers of a script with several stages. It is the same at each start of the script."""
        self._last_saves = deque[tuple[Path, str, Uploads | None]](maxlen=16)
        """The folders, ids and mirrors of the last saves."""
        self._snapshots, self._frozen, self._warn_once = Snapshots(), FrozenDigests(), WarnOnce()
        self.bases = Bases()
        self.opener = Opener(self._snapshots if config.background else None, self._warn_once, cluster.world)
        self.is_cold = bool(config.background)
        """Whether a first snapshot would find no buffers."""

    def warm(self, models: list[LiveModel]) -> None:
        """Allocates the first snapshot's buffers ahead of time."""
        if any(model.has_optimizer for model in models):
            self.is_cold = False
            self._snapshots.buffers.warm(*forecast.first_snapshot(models))

    def note_recent(self, folder: Path) -> None:
        others = [other for other in self._recent if other != folder]
        self._recent = [*others[-1:], folder]

    def note_draws(self, states: dict[str, Any], saves: int) -> None:
        """Adds this rank's random states to each of the last `saves` checkpoints."""

        def write() -> None:
            for folder, save, uploads in list(self._last_saves)[-saves:]:
                later_draws.write(folder, save, self._rank, states, uploads)

        self.pending.then(write)

    def expect_draws(self, folder: Path, save: str) -> None:
        """Call it for every autosave, even a failed one. Else its random states would go to the save before it."""
        self._last_saves.append((folder, save, None))

    def wait_for_writing(self) -> None:
        """Returns once no save is being written, and raises the failure of one that was."""
        guard.lift()
        self.pending.wait()
        self._costs.report()

    def wait(self) -> None:
        self.wait_for_writing()
        if self.uploads:
            self.uploads.wait()

    def finish(self, cluster: Cluster | None = None) -> None:
        """As `wait`, and raises if the last checkpoint is not on the mirror. With a `cluster`, all its ranks raise."""
        self.wait_for_writing()
        if self.uploads and cluster:
            self.uploads.wait()
            cluster.agree("waiting for the mirror", self.uploads.require_arrival)
        elif self.uploads:
            self.uploads.finish()

    def save(self, request: SaveRequest, cluster: Cluster, stock_limit: StockLimit | None, cost: Cost) -> None:
        """A background save has two meetings on this thread: one before the ranks copy their state, and one after."""
        self.is_cold = False
        opener, autosave = self.opener, request.autosave
        if autosave:
            snapshots = self._snapshots if autosave.takes_snapshot else None
            opener = replace(opener, snapshots=snapshots, needs_one_path=False)
        with cluster.heartbeat():
            staged, allowance = opener.open(request, cluster, cost)
            with _abandoning(staged.transaction, cluster):
                snapshots = None if allowance is None else self._begin_snapshot(request, allowance)
                earlier = autosave.earlier if autosave else link_source(request.folder, self._recent)
                writer = Writer(staged.transaction.staging, cluster, earlier, snapshots)
                parts, coverage, in_background = self._capture(staged, writer)
            if autosave and not snapshots:  # The files are written, and the rest of the save reads nothing live.
                in_background = True
            if in_background:
                staged = replace(staged, nodes=replace(staged.nodes, cluster=cluster.in_background()))
            captured = CapturedSave(staged, writer, parts, coverage)
            if autosave:
                finish = partial(autosave.finish, staged, partial(self._finish_autosave, captured, autosave))
            else:
                finish = partial(self._finish, captured, stock_limit)
            if in_background:
                if snapshots:
                    snapshots.overlap.start(cost.add_stall)
                self.pending.start(request.folder, finish, cost.add_stall, is_gated=not autosave)
            else:
                if snapshots:  # Some rank's did not fit.
                    snapshots.free()
                finish()
        cost.add_stall(time.monotonic() - cost.asked)
        self._costs.report()

    def _begin_snapshot(self, request: SaveRequest, allowance: int) -> Snapshots:
        overlaps = self._config.background == "overlap" and not request.weights_only
        self._snapshots.begin(allowance, forecast.changed_only_by_steps(request.models) if overlaps else None)
        return self._snapshots

    def _capture(self, staged: StagedSave, writer: Writer) -> tuple[SavedParts, Coverage, bool]:
        """The second meeting. Also returns whether all ranks have a snapshot, so that training can go on."""
        request, transaction, cluster = staged.request, staged.transaction, staged.nodes.cluster
        parts: SavedParts
        coverage: Coverage

        def capture() -> _Captured:
            nonlocal parts, coverage
            with writer.guard():
                disk.reveal(transaction.staging)
                staged.nodes.require_visible([transaction.staging])
                if not writer.copies_state:
                    forecast.expect_digests(request.models, writer.ledger)
            parts = request.write(writer)
            coverage = Coverage(request.models, parts, writer, self.never_finite, self._frozen, self.bases)
            own_digests = coverage.take_stock(request.found)
            if writer.copies_state and transaction.is_open:
                transaction.note_contents()
            writer.raise_failure()
            return _Captured([Alike([cluster.rank], own_digests)], writer.lacked_memory)

        def decide(of_all: _Captured) -> list[tuple[list[Key], bool]]:
            if of_all.lacked_memory:
                self._warn_once(NO_ROOM)
            differing = coverage.compare_ranks(of_all.groups)
            have_snapshots = writer.copies_state and not of_all.lacked_memory
            return [(differing.get(rank, []), have_snapshots) for rank in range(cluster.world)]

        own_keys, in_background = cluster.meet("save_state", capture, _Captured.merge, decide)
        if in_background:
            writer.go_on_training()
        coverage.save_own(own_keys)
        if writer.copies_state:
            with writer.guard():
                self._snapshots.end()
        return parts, coverage, in_background

    def _finish(self, save: CapturedSave, stock_limit: StockLimit | None) -> None:
        """Touches no live state and no training group, so it can run beside training."""
        staged, request, nodes = save.staged, save.staged.request, save.staged.nodes
        folder, run, transaction = request.folder, request.run, staged.transaction
        next_position = partial(self.ancestry.next_position, folder, request.info["optimizer_steps"], run)

        def close() -> None:
            if later := transaction.close():
                logger.warning(f"{first_few(later)} in {folder} was written after the save's call, and so is kept.")

        def announce(is_closed: bool) -> None:
            """As soon as the files are in place, so that a kill during the unsharded copy does not hide the save."""
            needs_closing = transaction.committed != transaction.folder
            if request.once_in_place and is_closed == needs_closing:
                request.once_in_place()

        with _committed(save, next_position) as (position, manifest):
            self.note_recent(folder)
            self._last_saves.append((folder, position.id, self.uploads))
            staged.cost.written = time.monotonic() - staged.started
            self.ancestry.note_save(folder, position)
            if run and position.is_first_save:
                is_first_rank = nodes.cluster.rank == 0
                nodes.each("save_state", lambda: run.note_first_save(Line.ending_in(manifest), is_first_rank))
            if request.once_in_place:
                nodes.each("save_state", partial(announce, is_closed=False))
            # Before `close` moves the files into place, where the script may write over those that the copy needs.
            self._exporter.convert(folder, transaction.committed, save.parts.exports, nodes, save.writer.ledger.threads)
            nodes.each("save_state", close)
            if request.once_in_place:
                nodes.each("save_state", partial(announce, is_closed=True))
            self._tell_supervisor(save)
            if request.on_each_node:
                _copy_to_each_node(nodes, folder)
            if self.uploads:
                self.uploads.send(folder, nodes)
            if run:
                run.note_change(folder.name)
            if run and not request.follows_error:
                run.prune(nodes, stock_limit, may_cut=not request.weights_only, quickly=True)
        if nodes.cluster.rank == 0:
            self._report(staged, manifest)

    def _finish_autosave(self, save: CapturedSave, mode: AutosaveMode) -> Manifest:
        """An autosave has no unsharded copy, no mirror and no retention."""
        with _committed(save, mode.position) as (_, manifest):
            save.staged.nodes.each("save_state", save.staged.transaction.close)
        self._tell_supervisor(save)
        return manifest

    def _report(self, staged: StagedSave, manifest: Manifest) -> None:
        folder, cost, seconds = staged.request.folder, staged.cost, time.monotonic() - staged.started
        cost.step, cost.size = manifest.step, sum(record.size for record in manifest.files.values())
        self._costs.ended.append(cost)
        self._costs.recorder.note("save", step=manifest.optimizer_steps, checkpoint=folder.name, bytes=cost.size)
        logger.info(f"Saved step {manifest.step}: {size_text(cost.size)} in {seconds:.1f} s, {folder}")

    def _tell_supervisor(self, save: CapturedSave) -> None:
        """Only once the checkpoint is whole, since `run --restarts` ends the job if it has diverged."""
        request = save.staged.request
        if save.coverage.health != "finite":
            vitals.tell(diverged=str(request.folder))
        elif not request.follows_error:
            steps = request.info["optimizer_steps"]
            vitals.tell(saved_by=self._saver_id, saved_in=str(request.folder.parent), saved_step=steps)

    def finish_sidecars(self, verified: VerifiedCheckpoint, plan: Callable[[], list[Export]]) -> None:
        """After a resume: makes the unsharded copy and the upload that a crash or a preemption left out."""
        folder, nodes = verified.folder, verified.nodes
        if verified.manifest:
            has_copy = nodes.each("resume", lambda: unsharded_copy.is_whole(folder), any)
            self._exporter.convert(folder, folder, [] if has_copy else plan(), nodes, own_cores())
            if self.uploads:
                self.uploads.send(folder, nodes)


@contextmanager
def _committed(
    save: CapturedSave, next_position: Callable[[Nodes], RunPosition]
) -> Iterator[tuple[RunPosition, Manifest]]:
    """Writes and commits the save. The block runs with the transaction still open, and should close it."""
    nodes, transaction = save.staged.nodes, save.staged.transaction
    with nodes.cluster.heartbeat(), ExitStack() as stack:
        stack.callback(transaction.release)
        with _abandoning(transaction, nodes.cluster):
            position = next_position(nodes)
            manifest = prepare_commit(save, position)
        # From here on nothing is undone: if one node has committed, the next job makes the others follow.
        nodes.each("save_state", transaction.commit)
        stack.callback(close_after_a_failure, transaction)
        yield position, manifest


def _copy_to_each_node(nodes: Nodes, folder: Path) -> None:
    try:
        gather(nodes, folder, everything=True)
    except StallError:
        raise
    except CheckpointError as error:
        if nodes.cluster.rank == 0:
            logger.warning(f"{folder} is saved, but not every node has all of it. {error}")


@contextmanager
def _abandoning(transaction: Transaction, cluster: Cluster) -> Iterator[None]:
    """If the block fails on all ranks alike, they clear the staged files away. Else that is left to the next save."""
    try:
        yield
    except BaseException as error:
        try:
            if isinstance(error, CheckpointError) and not isinstance(error, StallError):
                cluster.agree("save_state", partial(close_after_a_failure, transaction))
        finally:
            transaction.release()
        raise
