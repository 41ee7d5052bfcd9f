"""The folder that a job saves into again and again: its lock, its current line and its retention."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from accel_ckpt.errors import CheckpointError, first_few
from accel_ckpt.location import LocalPath
from accel_ckpt.store import commit, disk, draft, lineage
from accel_ckpt.store.folder import STAGING, State
from accel_ckpt.store.lineage import Line
from accel_ckpt.store.locks import Lock, is_being_read, lock_run
from accel_ckpt.store.manifest import Manifest, severity
from accel_ckpt.store.retention import Retention, best_of, last_healthy
from accel_ckpt.store.run_folder import (
    NAMED_AUTOMATICALLY,
    RunEntry,
    folders_in,
    in_order,
    list_run,
    move_aside,
)
from accel_ckpt.training.cluster.nodes import Nodes, find_nodes
from accel_ckpt.training.cluster.ranks import Cluster
from accel_ckpt.training.load.repair import settle_commits
from accel_ckpt.training.log import WarnOnce, logger
from accel_ckpt.training.mirror import Uploads

StockLimit = Callable[[list[RunEntry]], list[RunEntry]]
"""Picks what a stock setting would delete, which takes whole folders."""
_Survey = tuple[list[RunEntry], list[Line], set[str]]


class Run:
    """Methods that take `nodes` or `cluster` are collectives. The others are for a node's leader."""

    def __init__(
        self, folder: Path, retention: Retention, uploads: Uploads | None = None, bookkeeping: Path | None = None
    ) -> None:
        """`bookkeeping` is for a folder in which stock tools would trip on any name that is not a checkpoint's."""
        self.folder, self._retention, self.uploads = folder, retention, uploads
        self.bookkeeping = bookkeeping or folder
        self._lock: Lock | None = None
        self._warn_once = WarnOnce()

    def nodes(self, action: str, cluster: Cluster) -> Nodes:
        return find_nodes(action, self.folder, cluster, is_run=True)

    def claim(self, action: str, cluster: Cluster) -> Nodes:
        """Takes the lock, and completes whatever save the last job had committed on any node."""
        nodes = self.nodes(action, cluster)

        def lock() -> bool:
            if self._lock:
                self.require_lock()
                return False
            disk.make_folder(self.folder)
            self._lock = lock_run(self.bookkeeping, self.folder)
            return True

        if nodes.each(action, lock, any):
            staged = nodes.union(action, lambda: (f.name for f in self._folders() if (f / STAGING).is_dir()))
            settle_commits(action, nodes, [self.folder / name for name in sorted(staged)])
        return nodes

    def require_lock(self) -> None:
        if self._lock:
            self._lock.require_held()

    def release(self) -> None:
        self._lock = None

    def _folders(self) -> list[Path]:
        return [self.folder / name for name in folders_in(LocalPath(self.folder))]

    def entries(self) -> list[RunEntry]:
        return list(map(brief, list_run(LocalPath(self.folder))))

    def records(self) -> list[Line]:
        return lineage.read_records(LocalPath(self.bookkeeping))

    def record(self, line: Line) -> None:
        """Keeps the line current, should its own checkpoints be damaged or deleted."""
        if line not in self.records():
            lineage.write_record(LocalPath(self.bookkeeping), line)
        if self.uploads:
            self.uploads.add_record(line)

    def note_first_save(self, manifest: Manifest, is_first_rank: bool) -> None:
        """After the commit that begins a stretch."""
        line, entries = Line.ending_in(manifest), self.entries()
        abandoned = [entry.folder.name for entry in entries if not line.holds(entry)]
        if abandoned or self.records():
            self.record(line)
        if abandoned and is_first_rank:
            self._warn_once(
                f"The run has left {first_few(abandoned)} behind. Abandoned checkpoints are not resumed, counted or "
                f"deleted. `accel-ckpt ls {self.folder}` marks them; delete their folders once you do not need them."
            )

    def next_number(self, cluster: Cluster) -> int:
        """For automatic naming, which must not reuse the name of an abandoned checkpoint either."""

        def after_own() -> int:
            return max((entry.number + 1 for entry in self.entries() if entry.state is not State.INCOMPLETE), default=0)

        return self.nodes("load_state", cluster).each("load_state", after_own, sorted)[-1]

    def clear_leftovers(self) -> None:
        draft.clear_hidden(self.bookkeeping)
        for folder in (folder for folder in self._folders() if not folder.is_symlink()):
            if commit.is_untidy(folder) or (NAMED_AUTOMATICALLY.fullmatch(folder.name) and not any(folder.iterdir())):
                draft.clear_if_idle(folder)

    def must_keep(self, old: RunEntry, new: Manifest) -> bool:
        """Whether the `new` save may not take the place of the `old` one, which has its name."""
        entries, line, rule = self.entries(), Line.ending_in(new), self._retention.keep_best
        healthy = last_healthy([*filter(line.holds, entries), RunEntry(old.folder, old.state, new)])
        if healthy.key == old.key if healthy else severity(old.health) < severity(new.health):
            return True
        if old.manifest is None:
            return False
        is_same_state = line.holds(old) and old.manifest.optimizer_steps == new.optimizer_steps
        if rule is None or is_same_state or not NAMED_AUTOMATICALLY.fullmatch(old.folder.name):
            return False
        history = [*(entry.manifest for entry in entries if entry.manifest), new]
        return any(history[index].id == old.key for index in best_of(history, rule))

    def prune(self, nodes: Nodes, stock_limit: StockLimit | None, committed: str | None = None) -> None:
        """Rank 0 decides for all nodes. What was just `committed` is the newest, whatever else lies there."""
        if not (self._retention.is_set or stock_limit):
            return

        def survey() -> _Survey:
            entries = self.entries()
            return entries, self.records(), {e.folder.name for e in entries if self._is_in_use(e.folder.name)}

        def choose(surveys: list[_Survey]) -> list[str]:
            in_use = {name for *_, names in surveys for name in names}
            entries = in_order({entry.folder.name: entry for found, *_ in surveys[::-1] for entry in found}.values())
            entries.sort(key=lambda entry: entry.folder.name == committed)
            line = Line.of(entries, [record for _, records, _ in surveys for record in records])
            doomed = self._doomed(list(filter(line.holds, entries)), stock_limit)
            return [entry.folder.name for entry in doomed if entry.folder.name not in in_use]

        def remove() -> None:
            for name in filter(lambda name: (self.folder / name).is_dir(), doomed):
                commit.remove(self.folder / name, everything=stock_limit is not None)

        try:
            doomed = nodes.each("save_state", survey, choose)
            nodes.each("save_state", remove)
        except CheckpointError as error:  # Too many checkpoints are no reason to end a job.
            if nodes.cluster.rank == 0:
                logger.warning(f"Checkpoints that {self.folder} need not keep could not be removed: {error}")

    def _is_in_use(self, name: str) -> bool:
        """A link leads to another run's checkpoint, or to one that the user has moved away to keep."""
        folder = self.folder / name
        return folder.is_symlink() or is_being_read(folder) or bool(self.uploads and self.uploads.holds(folder))

    def _doomed(self, on_the_line: list[RunEntry], stock_limit: StockLimit | None) -> list[RunEntry]:
        entries = [entry for entry in on_the_line if NAMED_AUTOMATICALLY.fullmatch(entry.folder.name)]
        ours = [(entry, entry.manifest) for entry in entries if entry.manifest]
        kept = self._retention.keep([manifest for _, manifest in ours])
        rule = self._retention.keep_best
        if rule and not any(rule.metric in manifest.metrics for _, manifest in ours):
            self._warn_once(f"No checkpoint has the metric '{rule.metric}' of `keep_best` yet, so none is removed.")
        if stock_limit is None:
            doomed = [entry for index, (entry, _) in enumerate(ours) if index not in kept]
        else:
            spared = {entry.key for index, (entry, _) in enumerate(ours) if index in kept and self._retention.is_set}
            doomed = [entry for entry in stock_limit(entries) if not entry.error and entry.key not in spared]
        healthy = last_healthy(on_the_line)
        return [entry for entry in doomed if entry is not healthy]

    def set_aside(self, folder: Path) -> None:
        if folder.is_dir():
            target = move_aside(folder, self.bookkeeping)
            logger.warning(f"The damaged {folder.name} was moved to {target}. Nothing was deleted.")

    def quarantine(self, cluster: Cluster, damaged: list[Path]) -> None:
        """Once an older checkpoint has loaded, or none was found."""

        def set_aside() -> None:
            for folder in damaged:
                self.set_aside(folder)
            self.clear_leftovers()

        self.nodes("resume", cluster).each("resume", set_aside)


def brief(entry: RunEntry) -> RunEntry:
    """Without the list of files, which would be most of what ranks exchange."""
    return replace(entry, manifest=entry.manifest and entry.manifest.model_copy(update={"files": {}}))
