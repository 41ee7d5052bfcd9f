"""A save, from top to bottom: stage, write, check coverage, commit, convert, prune."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from accel_ckpt.catalog.lineage import Line
from accel_ckpt.catalog.retention import StockLimit
from accel_ckpt.errors import CheckpointError, DifferentFoldersError, first_few, size_text
from accel_ckpt.store import disk, unsharded_copy
from accel_ckpt.store.leftovers import hidden_in
from accel_ckpt.store.linking import link_source
from accel_ckpt.store.remote.mirror import Mirror
from accel_ckpt.store.transaction import Transaction, begin
from accel_ckpt.training import later_draws
from accel_ckpt.training.backends.inventory import Key
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.cluster.nodes import Nodes, differ_on_a_machine, find_nodes, here
from accel_ckpt.training.cluster.ranks import Cluster
from accel_ckpt.training.cluster.watchdog import StallError
from accel_ckpt.training.config import Config
from accel_ckpt.training.load.repair import gather, settle_commits
from accel_ckpt.training.load.verify import VerifiedCheckpoint
from accel_ckpt.training.log import WarnOnce, logger
from accel_ckpt.training.mirror import Uploads
from accel_ckpt.training.run import clear_away
from accel_ckpt.training.save import forecast, gate
from accel_ckpt.training.save.ancestry import Ancestry
from accel_ckpt.training.save.background import Background
from accel_ckpt.training.save.bases import Bases
from accel_ckpt.training.save.costs import Cost, Costs
from accel_ckpt.training.save.coverage import Coverage
from accel_ckpt.training.save.frozen import FrozenDigests
from accel_ckpt.training.save.parts import SavedParts
from accel_ckpt.training.save.prepare import prepare_commit
from accel_ckpt.training.save.request import SaveRequest, StagedSave
from accel_ckpt.training.save.unsharded import Export, UnshardedExporter
from accel_ckpt.training.staging import guard
from accel_ckpt.training.staging.memory import Need, share_out
from accel_ckpt.training.staging.snapshot import Snapshots
from accel_ckpt.training.staging.writer import Writer


class Saver:
    def __init__(self, config: Config, exporter: UnshardedExporter, cluster: Cluster, costs: Costs) -> None:
        self._config, self._exporter, self._costs = config, exporter, costs
        self.pending = Background(config.timeout)
        self.uploads = None if config.mirror is None else Uploads(Mirror(config.mirror), cluster)
        self.ancestry = Ancestry()
        self.never_finite: set[Key] = set()
        """What held NaN or Inf before this job trained it, and so is no sign of a divergence."""
        self.needs_one_path = False
        """Whether to refuse a save for which ranks of one machine give different paths."""
        self._recent: list[Path] = []
        """The last two checkpoints that were saved or loaded, which decide what the next may link to."""
        self._rank, self._world = cluster.rank, cluster.world
        self._committed = deque[tuple[Path, str]](maxlen=16)
        """The folders and ids of the last saves."""
        self._snapshots, self._frozen, self._warn_once = Snapshots(), FrozenDigests(), WarnOnce()
        self.bases = Bases()
        self.is_cold = bool(config.background)
        """Whether a first snapshot would find no buffers."""

    def warm(self, models: list[LiveModel]) -> None:
        if any(model.has_optimizer for model in models):
            self.is_cold = False
            self._snapshots.buffers.warm(forecast.buffer_sizes(models))

    def note_recent(self, folder: Path) -> None:
        others = [other for other in self._recent if other != folder]
        self._recent = [*others[-1:], folder]

    def note_draws(self, states: dict[str, Any], saves: int) -> None:
        """Adds this rank's generators to the last so many saves."""

        def write() -> None:
            for folder, save in list(self._committed)[-saves:]:
                later_draws.write(folder, save, self._rank, states, self.uploads)

        self.pending.then(write)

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
        """As `wait`, and raises if the last checkpoint is not on the mirror: with a `cluster`, on all its ranks."""
        self.wait_for_writing()
        if self.uploads and cluster:
            self.uploads.wait()
            cluster.agree("waiting for the mirror", self.uploads.require_arrival)
        elif self.uploads:
            self.uploads.finish()

    def save(self, request: SaveRequest, cluster: Cluster, stock_limit: StockLimit | None, cost: Cost) -> None:
        self.is_cold = False
        with cluster.heartbeat():
            snapshots = self._begin_snapshot(request, cluster) if self._config.background else None
            staged = self._stage(request, cluster, cost)
            with _abandoning([staged.transaction], staged.nodes):
                earlier = link_source(request.folder, self._recent)
                writer = Writer(staged.transaction.staging, cluster, earlier, snapshots)
                parts = cluster.together("save_state", partial(request.write, writer))
                coverage = Coverage(request.models, parts, writer, self.never_finite, self._frozen, self.bases)
                coverage.take_stock(cluster, request.found)
                end_copying = partial(_end_copying, self._snapshots, writer, staged.transaction)
                goes_on = snapshots and cluster.agree("save_state", end_copying, self._can_go_on)
            if goes_on:
                staged = replace(staged, nodes=replace(staged.nodes, cluster=cluster.in_background()))
            finish = partial(self._finish, staged, writer, parts, coverage, stock_limit)
            if goes_on:
                self._snapshots.overlap.start(cost.add_stall)
                self.pending.start(request.folder, finish, cost.add_stall)
            else:
                if snapshots:
                    self._snapshots.free()
                finish()
        cost.add_stall(time.monotonic() - cost.asked)
        self._costs.report()

    def _begin_snapshot(self, request: SaveRequest, cluster: Cluster) -> Snapshots | None:
        """None if the save must block, as when the snapshot would not fit on every machine."""

        def need() -> tuple[Need, str | None]:
            return self._snapshots.need(_intent(request)[1]), gate.why_unguarded(self._world, cluster.world)

        def share(answers: list[tuple[Need, str | None]]) -> list[tuple[int | None, bool]]:
            if reason := next((reason for _, reason in answers if reason), None):
                self._warn_once(f"This save blocks until it is written, because {reason}.")
                return [(None, True)] * len(answers)
            allowances = share_out([need for need, _ in answers])
            if not (self._can_go_on([allowances is not None]) and allowances):
                return [(None, False)] * len(answers)
            return [(allowance, True) for allowance in allowances]

        allowance, has_room = cluster.deal("save_state", need, share)
        if not has_room:
            self._snapshots.free()
        if allowance is None:
            return None
        overlaps = self._config.background == "overlap" and not request.weights_only
        self._snapshots.begin(allowance, forecast.changed_only_by_steps(request.models) if overlaps else None)
        return self._snapshots

    def _stage(self, request: SaveRequest, cluster: Cluster, cost: Cost) -> StagedSave:
        folder, run, started = request.folder, request.run, time.monotonic()
        sizes = cluster.agree("save_state", partial(_intent, request), partial(self._compare, request))
        nodes = run.claim("save_state", cluster) if run else find_nodes("save_state", folder, cluster)
        if nodes.is_split:
            settle_commits("save_state", nodes, [folder])
        # A script may write into the folder as soon as a background save returns, so that must have its name.
        may_hide = request.may_hide and not (self._config.background or nodes.is_split)
        hide_in = (run.bookkeeping if run else folder.parent) if may_hide else None
        begun: list[Transaction] = []

        def begin_on_node() -> type[Transaction]:
            clear_away(run.leftovers() if run else hidden_in(folder.parent, like=folder.name), self._warn_once)
            if request.before:
                request.before()
            disk.require_space(folder, sum(sizes[rank] for rank in nodes.own))
            begun.append(begin(folder, hide_in, cluster.timeout))
            return type(begun[0])

        with _abandoning(begun, nodes):
            kind = nodes.each("save_state", begin_on_node, lambda kinds: kinds[0])
            transaction = begun[0] if begun else kind(folder, hide_in)
            disk.reveal(transaction.staging)
            if cluster.storage == "shared":
                cluster.agree("save_state", lambda: nodes.require_visible([transaction.staging]))
        return StagedSave(request, nodes, transaction, started, cost)

    def _compare(self, request: SaveRequest, intents: list[tuple[tuple[str, str], int]]) -> list[int]:
        places = [place for place, _ in intents]
        folders = sorted({folder for _, folder in places})
        is_scattered = self.needs_one_path and not request.on_each_node and differ_on_a_machine(places)
        if (is_scattered or len({Path(folder).name for folder in folders}) > 1) and (request.run or request.models):
            raise DifferentFoldersError(*(folder for _, folder in places))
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
        self, staged: StagedSave, writer: Writer, parts: SavedParts, coverage: Coverage, stock_limit: StockLimit | None
    ) -> None:
        """Touches no live state and no training group, so it can run beside training."""
        request, nodes, transaction, folder = staged.request, staged.nodes, staged.transaction, staged.request.folder

        def note_first_save() -> None:
            assert request.run
            request.run.note_first_save(Line.ending_in(manifest), nodes.cluster.rank == 0)

        def close() -> None:
            if later := transaction.close():
                logger.warning(f"{first_few(later)} in {folder} was written after the save's call, and so is kept.")

        with nodes.cluster.heartbeat(), ExitStack() as stack:
            stack.callback(transaction.release)
            with _abandoning([transaction], nodes):
                place = self.ancestry.place(folder, request.info["optimizer_steps"], request.run, nodes)
                manifest = prepare_commit(staged, place, writer, parts, coverage)
            # From here on nothing is undone: if one node has committed, the next job makes the others follow.
            nodes.each("save_state", transaction.commit)
            stack.callback(_close_after_a_failure, transaction)
            self.note_recent(folder)
            self._committed.append((folder, place.id))
            staged.cost.written = time.monotonic() - staged.started
            self.ancestry.note_save(folder, place)
            if request.run and place.begins_stretch:
                nodes.each("save_state", note_first_save)
            # Before the files move up, where the script may write over those that the copy is made from.
            self._exporter.convert(folder, transaction.committed, parts.exports, nodes)
            nodes.each("save_state", close)
            if request.on_each_node:
                _copy_to_each_node(nodes, folder)
            if self.uploads:
                self.uploads.send(folder, nodes)
            if request.run:
                request.run.note_change(folder.name)
                request.run.prune(nodes, stock_limit, may_cut=not request.weights_only, quickly=True)
        if nodes.cluster.rank == 0:
            cost, seconds = staged.cost, time.monotonic() - staged.started
            cost.step, cost.size = manifest.step, sum(record.size for record in manifest.files.values())
            self._costs.ended.append(cost)
            logger.info(f"Saved step {manifest.step}: {size_text(cost.size)} in {seconds:.1f} s, {folder}")

    def finish_sidecars(self, verified: VerifiedCheckpoint, plan: Callable[[], list[Export]]) -> None:
        """After a resume: makes the unsharded copy and the upload that a crash or a preemption left out."""
        folder, nodes = verified.folder, verified.nodes
        if verified.manifest:
            has_copy = nodes.each("resume", lambda: unsharded_copy.is_whole(folder), any)
            self._exporter.convert(folder, folder, [] if has_copy else plan(), nodes)
            if self.uploads:
                self.uploads.send(folder, nodes)


def _intent(request: SaveRequest) -> tuple[tuple[str, str], int]:
    trained = [] if request.weights_only else [model for model in request.models if model.trained]
    return (here(), str(request.folder)), sum(model.backend.least_bytes() for model in trained)


def _copy_to_each_node(nodes: Nodes, folder: Path) -> None:
    try:
        gather(nodes, folder, everything=True)
    except StallError:
        raise
    except CheckpointError as error:
        if nodes.cluster.rank == 0:
            logger.warning(f"{folder} is saved, but not every node has all of it. {error}")


def _end_copying(snapshots: Snapshots, writer: Writer, transaction: Transaction) -> bool:
    with writer.guard():
        snapshots.end()
        if transaction.is_open:
            transaction.note_contents()
    return not writer.lacked_memory


def _close_after_a_failure(transaction: Transaction) -> None:
    """That failure is the one to raise, on all ranks, so a second one while clearing up is only logged."""
    try:
        transaction.close()
    except OSError as error:
        logger.warning(f"The save in {transaction.folder} could not be tidied up. The next one does that: {error}")


@contextmanager
def _abandoning(begun: list[Transaction], nodes: Nodes) -> Iterator[None]:
    def abandon() -> None:
        for transaction in begun:
            _close_after_a_failure(transaction)

    try:
        yield
    except BaseException as error:
        if isinstance(error, CheckpointError) and not isinstance(error, StallError):
            nodes.each("save_state", abandon)
        for transaction in begun:
            transaction.release()
        raise
