"""The folder that a job saves into again and again: its lock, its retention, and what to resume from."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count, filterfalse
from pathlib import Path
from typing import TypeVar

from accel_ckpt.errors import CheckpointError, DamageError
from accel_ckpt.location import LocalPath
from accel_ckpt.store import commit, disk
from accel_ckpt.store.folder import STAGING, State, state_of
from accel_ckpt.store.locks import FolderLock, RunLock, is_being_read, lock_run
from accel_ckpt.store.retention import Retention
from accel_ckpt.store.run_folder import (
    DAMAGED,
    NAMED_AUTOMATICALLY,
    RunEntry,
    SaveOrder,
    find_run,
    in_order,
    list_run,
    names_in,
    next_order,
)
from accel_ckpt.training.cluster.nodes import Nodes, find_nodes
from accel_ckpt.training.cluster.ranks import Cluster
from accel_ckpt.training.load.repair import download, settle_commits
from accel_ckpt.training.log import WarnOnce, logger
from accel_ckpt.training.mirror import Uploads

T = TypeVar("T")
StockLimit = Callable[[list[RunEntry]], list[RunEntry]]
"""Picks what a stock setting would delete, which takes whole folders."""


@dataclass(frozen=True)
class Candidate:
    name: str
    """Relative to the run's folder, which may have another path on each node."""
    in_mirror: str | None = None


class Run:
    """Methods that take `nodes` or `cluster` are collectives. The others are for a node's leader."""

    def __init__(
        self, folder: Path, retention: Retention, uploads: Uploads | None = None, bookkeeping: Path | None = None
    ) -> None:
        """`bookkeeping` is for a folder in which stock tools would trip on any name that is not a checkpoint's."""
        self.folder, self._retention, self._uploads = folder, retention, uploads
        self._bookkeeping = bookkeeping or folder
        self._lock: RunLock | FolderLock | None = None
        self._warn_once = WarnOnce()

    def nodes(self, action: str, cluster: Cluster) -> Nodes:
        return find_nodes(action, self.folder, cluster, is_run=True)

    def claim(self, action: str, cluster: Cluster) -> Nodes:
        """Takes the lock, and completes whatever save the last job had committed on any node."""
        nodes = self.nodes(action, cluster)

        def lock() -> bool:
            is_new = self._lock is None
            if is_new:
                disk.make_folder(self.folder)
                self._lock = lock_run(self._bookkeeping, self.folder)
            return is_new

        if nodes.each(action, lock, any):
            staged = nodes.union(action, lambda: (f.name for f in self._folders() if (f / STAGING).is_dir()))
            settle_commits(action, nodes, [self.folder / name for name in sorted(staged)])
        return nodes

    def release(self) -> None:
        self._lock = None

    def _folders(self) -> list[Path]:
        return [self.folder / name for name in names_in(LocalPath(self.folder))]

    def begin_save(self, folder: Path, step: int) -> SaveOrder:
        self.clear_leftovers()
        entries = list_run(LocalPath(self.folder))
        order = next_order(entries, LocalPath(folder))
        if further := [*order.follows, *(e.folder.name for e in entries if e.manifest and e.manifest.step > step)]:
            message = f"Saving step {step}, though {self.folder} holds {further[-1]}. From now on, resume() takes ours."
            self._warn_once(message, topic="behind")
        return order

    def clear_leftovers(self) -> None:
        for folder in filterfalse(Path.is_symlink, self._folders()):
            if commit.is_untidy(folder):
                commit.abandon(folder)
            elif NAMED_AUTOMATICALLY.fullmatch(folder.name):
                disk.remove_if_empty(folder)

    def prune(self, nodes: Nodes, stock_limit: StockLimit | None, committed: str | None = None) -> None:
        """Rank 0 decides for all nodes. What was just `committed` is the newest, whatever else lies there."""
        if not (self._retention.is_set or stock_limit):
            return

        def survey() -> list[tuple[RunEntry, bool]]:
            entries = [e for e in list_run(LocalPath(self.folder)) if NAMED_AUTOMATICALLY.fullmatch(e.folder.name)]
            return [(_brief(entry), self._is_in_use(self.folder / entry.folder.name)) for entry in entries]

        def choose(surveys: list[list[tuple[RunEntry, bool]]]) -> list[str]:
            in_use = {entry.folder.name for found in surveys for entry, used in found if used}
            entries = in_order({entry.folder.name: entry for found in surveys[::-1] for entry, _ in found}.values())
            entries.sort(key=lambda entry: entry.folder.name == committed)
            return [
                entry.folder.name for entry in self._doomed(entries, stock_limit) if entry.folder.name not in in_use
            ]

        def remove() -> None:
            for name in filter(lambda name: (self.folder / name).is_dir(), doomed):
                commit.remove(self.folder / name, everything=stock_limit is not None)

        try:
            doomed = nodes.each("save_state", survey, choose)
            nodes.each("save_state", remove)
        except CheckpointError as error:  # Too many checkpoints are no reason to end a job.
            if nodes.cluster.rank == 0:
                logger.warning(f"Checkpoints that {self.folder} need not keep could not be removed: {error}")

    def _is_in_use(self, folder: Path) -> bool:
        """A link leads to another run's checkpoint, or to one that the user has moved away to keep."""
        return folder.is_symlink() or is_being_read(folder) or bool(self._uploads and self._uploads.holds(folder))

    def _doomed(self, entries: list[RunEntry], stock_limit: StockLimit | None) -> list[RunEntry]:
        ours = [(entry, entry.manifest) for entry in entries if entry.manifest]
        kept = self._retention.keep([manifest for _, manifest in ours])
        rule = self._retention.keep_best
        if rule and not any(rule.metric in manifest.metrics for _, manifest in ours):
            self._warn_once(f"No checkpoint has the metric '{rule.metric}' of `keep_best` yet, so none is removed.")
        if stock_limit is None:
            return [entry for index, (entry, _) in enumerate(ours) if index not in kept]
        spared = [entry for index, (entry, _) in enumerate(ours) if index in kept and self._retention.is_set]
        return [entry for entry in stock_limit(entries) if not entry.error and entry not in spared]

    def candidates(self, action: str, cluster: Cluster, with_mirror: bool = False) -> list[Candidate]:
        """What could be resumed from, newest first; the mirror's copy of a checkpoint comes after the local one."""

        def survey() -> dict[str, RunEntry]:
            entries = [entry for entry in find_run(LocalPath(self.folder)) if entry.state is not State.INCOMPLETE]
            return {os.path.relpath(str(entry.folder), self.folder): _brief(entry) for entry in entries}

        def merge(surveys: list[dict[str, RunEntry]]) -> list[Candidate]:
            local = {name: entry for found in surveys[::-1] for name, entry in found.items()}
            pairs = [(entry, Candidate(name)) for name, entry in local.items()]
            for entry in self._mirrored(bool(local)) if with_mirror else ():
                name = entry.folder.name
                pairs.insert(0, (entry, Candidate(f"{name}.mirror" if name in local else name, in_mirror=name)))
            candidates = {id(entry): candidate for entry, candidate in pairs}
            return [candidates[id(entry)] for entry in reversed(in_order(entry for entry, _ in pairs))]

        return self.nodes(action, cluster).each(action, survey, merge)

    def _mirrored(self, can_do_without: bool) -> list[RunEntry]:
        try:
            return self._uploads.mirror.entries() if self._uploads else []
        except CheckpointError as error:
            if not can_do_without:  # Or an outage would start the run from zero.
                raise
            logger.warning(f"The mirror could not be listed, so only {self.folder} is considered. {error}")
            return []

    def newest_intact(self, cluster: Cluster, check: Callable[[Path], T]) -> tuple[T | None, list[Path]]:
        """Returns what `check` made of it, and the damaged ones that are newer. Only damage is a reason to go back."""
        nodes = self.claim("resume", cluster)
        damaged: dict[Path, DamageError] = {}
        for candidate in self.candidates("resume", cluster, with_mirror=True):
            folder = self.folder / candidate.name
            try:
                if self._uploads and (name := candidate.in_mirror):
                    download(lambda name=name: self._uploads.mirror.location() / name, folder, nodes)  # type: ignore[misc]
                return check(folder), list(damaged)
            except DamageError as error:
                damaged[folder] = error
                if cluster.rank == 0:
                    logger.warning(f"PASSING OVER {candidate.in_mirror or folder}, WHICH IS DAMAGED:\n{error}")
        if damaged:
            raise CheckpointError(
                f"None of the {len(damaged)} checkpoints of {self.folder} is intact, so nothing was loaded or moved.\n"
                f"{next(iter(damaged.values()))}\n`accel-ckpt recover` may save the weights. "
                "To start from zero, move the checkpoints away."
            )
        if cluster.rank == 0:
            logger.info(f"{self.folder} holds no checkpoint yet: starting from step 0.")
        return None, []

    def fetch_from_mirror(self, cluster: Cluster, name: str) -> None:
        """Downloads a checkpoint that only the mirror has."""
        uploads, nodes, folder = self._uploads, self.nodes("resume", cluster), self.folder / name

        def newest_copy() -> str | None:
            names = [entry.folder.name for entry in self._mirrored(can_do_without=True)]
            return next((found for found in reversed(names) if found.partition(".")[0] == name), None)

        def is_here() -> bool:
            return state_of(LocalPath(folder)) in (State.COMPLETE, State.STOCK)

        if uploads and not nodes.each("resume", is_here, any) and (found := cluster.on_first("resume", newest_copy)):
            try:
                download(lambda: uploads.mirror.location() / found, folder, nodes)
            except DamageError as error:
                if cluster.rank == 0:
                    logger.warning(f"Going on without {name}, which is damaged on the mirror:\n{error}")

    def quarantine(self, cluster: Cluster, damaged: list[Path]) -> None:
        """Once an older checkpoint has loaded, or none was found."""

        def set_aside() -> None:
            for folder in filter(Path.is_dir, damaged):
                disk.make_folder(aside := self._bookkeeping / DAMAGED)
                names = (folder.name + (f".{number}" if number else "") for number in count())
                target = next(aside / name for name in names if not (aside / name).exists())
                os.replace(folder, target)
                logger.warning(f"The damaged {folder.name} was moved to {target}. Nothing was deleted.")
            self.clear_leftovers()

        self.nodes("resume", cluster).each("resume", set_aside)


def _brief(entry: RunEntry) -> RunEntry:
    """Without the list of files, which would be most of what ranks exchange."""
    return replace(entry, manifest=entry.manifest and entry.manifest.model_copy(update={"files": {}}))
