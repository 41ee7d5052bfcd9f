"""Which ranks see the same folder. A probe finds that out, unless the option `storage` says."""

import os
import re
import time
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from accel_ckpt import meter
from accel_ckpt.errors import CheckpointError, first_few
from accel_ckpt.location import LocalPath
from accel_ckpt.store import disk
from accel_ckpt.store.lease import machine
from accel_ckpt.store.remote import transfer
from accel_ckpt.training.cluster.ranks import Cluster, nothing
from accel_ckpt.training.log import logger

T = TypeVar("T")
R = TypeVar("R")
PATIENCE_SECONDS = 15.0
"""How long a network file system may take to show another machine's new file."""

_Identity = tuple[str, int, str]
"""A folder's machine, device and path. Ranks for which it is equal share the folder."""
Site = tuple[_Identity, str]
"""The identity of the folder above a checkpoint, as one rank finds it, and the checkpoint's name."""
_probed: dict[tuple[_Identity, ...], list[list[int]]] = {}


@dataclass(frozen=True)
class Nodes:
    """A node is the ranks that share a folder. Its first rank, the leader, does what is done once for that folder."""

    cluster: Cluster
    groups: list[list[int]]

    @cached_property
    def own(self) -> list[int]:
        return next(group for group in self.groups if self.cluster.rank in group)

    @cached_property
    def leaders(self) -> list[int]:
        return [group[0] for group in self.groups]

    @property
    def is_leader(self) -> bool:
        return self.cluster.rank == self.own[0]

    @property
    def is_split(self) -> bool:
        return len(self.groups) > 1

    def each(
        self, action: str, work: Callable[[], T], decide: Callable[[list[T]], R] = nothing, tell_all: bool = True
    ) -> R:
        """As `Cluster.agree`, but only the leaders work. Without `tell_all`, only they get the decision."""

        def from_leaders(reports: list[Any]) -> R:
            return decide([reports[leader] for leader in self.leaders])

        return self.cluster.agree(
            action, work if self.is_leader else nothing, from_leaders, None if tell_all else self.leaders
        )

    def union(self, action: str, work: Callable[[], Iterable[str]]) -> set[str]:
        return self.each(action, lambda: set(work()), lambda found: {item for items in found for item in items})

    def require_visible(self, paths: Iterable[Path]) -> None:
        """With storage="shared", waits until this rank sees what others have written, and raises if it does not."""
        if self.cluster.storage != "shared":
            return
        deadline = time.monotonic() + PATIENCE_SECONDS
        while paths := [path for path in paths if not disk.reveal(path)]:
            if time.monotonic() > deadline:
                raise CheckpointError(
                    f'storage="shared" was given, but rank {self.cluster.rank} does not see what another rank wrote: '
                    f'{first_few(map(str, paths), 2)}. Check the mounts, or pass storage="local".'
                )
            meter.sleep(0.1)


class NodeSearch:
    """The steps of `find_nodes`, for a caller that folds them into a meeting of its own."""

    def __init__(self, folder: Path, cluster: Cluster, is_run: bool = False) -> None:
        self._folder, self._cluster = folder, cluster
        self._checkpoint = folder / "checkpoint" if is_run else folder
        self._identities: tuple[_Identity, ...] = ()

    def own_site(self) -> Site:
        return _identity(self._checkpoint), self._checkpoint.resolve().name

    def plan(self, sites: list[Site]) -> tuple[list[list[int]], str | None]:
        """On rank 0. Returns the groups, and the name for a probe if several of them may yet share the folder."""
        is_one_name = len({name for _, name in sites}) == 1
        self._identities = tuple(
            (host, disk, at if is_one_name else f"{at}/{name}") for (host, disk, at), name in sites
        )
        by_identity: dict[_Identity, list[int]] = {}
        for rank, identity in enumerate(self._identities):
            by_identity.setdefault(identity, []).append(rank)
        groups = list(by_identity.values())
        storage = None if _is_download(self._folder) else self._cluster.storage
        if storage == "shared":
            return [list(range(len(sites)))], None
        if storage == "local" or len(groups) == 1:
            return groups, None
        if self._identities in _probed:
            return _probed[self._identities], None
        return groups, f".accel_ckpt.probe.{uuid.uuid4().hex}"

    def nodes(self, action: str, groups: list[list[int]], probe: str | None) -> Nodes:
        """A collective, if there is a probe."""
        if probe:
            groups, is_sure = _probe(action, self._folder, Nodes(self._cluster, groups), probe)
            if is_sure and self._cluster.rank == 0:
                _probed[self._identities] = groups
            if len(groups) > 1 and self._cluster.rank == 0:
                logger.info(
                    f"The ranks do not share {self._folder}: each of {len(groups)} nodes keeps its own ranks' files."
                )
        return Nodes(self._cluster, groups)


def find_nodes(action: str, folder: Path, cluster: Cluster, is_run: bool = False) -> Nodes:
    """A collective. Ranks on one machine need no probe, and the answer is kept for all of a run's checkpoints."""
    search = NodeSearch(folder, cluster, is_run)
    return search.nodes(action, *cluster.agree(action, search.own_site, search.plan))


def here() -> str:
    """Ranks that have this in common mean the same by a path."""
    return machine() + os.getcwd()


def differ_on_a_machine(places: Iterable[tuple[str, str]]) -> bool:
    """Given each rank's `here()` and path, whether two ranks of one machine name different paths.

    Such paths cannot stand for the nodes' own disks. More likely they have a time in them.
    """
    distinct = set(places)
    return len(distinct) > len({host for host, _ in distinct})


def _is_download(folder: Path) -> bool:
    """The cache is not where the user saves, so `storage` says nothing about it."""
    cache = transfer.folder_for("s3://any/checkpoint").absolute().parent
    return any(path.parent == cache and re.fullmatch("[0-9a-f]{16}", path.name) for path in (folder, *folder.parents))


def _identity(folder: Path) -> _Identity:
    resolved = folder.resolve()
    existing = next(path for path in (resolved, *resolved.parents) if path.exists())
    return machine(), os.stat(existing).st_dev, str(resolved.parent)


def _probe(action: str, folder: Path, sites: Nodes, token: str) -> tuple[list[list[int]], bool]:
    """Each machine leaves a file, and looks for the others'. Also returns whether all could write theirs."""
    own, is_new = folder / f"{token}.{sites.cluster.rank}", not folder.exists()

    def write_file() -> dict[int, str]:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            own.touch()
        except OSError:  # Read-only. The machine then counts as a node of its own, which is harmless for a load.
            return {}
        return {sites.cluster.rank: machine()}

    def look() -> frozenset[int]:
        deadline, own_host = time.monotonic() + PATIENCE_SECONDS, machine()
        elsewhere = {rank for rank, host in writers.items() if host != own_host}  # Its own files show at once.
        while True:
            # Listings and look-ups by name are cached apart, and either may be stale.
            seen = {int(name.rpartition(".")[2]) for name in LocalPath(folder).names() if name.startswith(token)}
            seen |= {rank for rank in writers.keys() - seen if os.path.exists(folder / f"{token}.{rank}")}
            if seen >= elsewhere or time.monotonic() > deadline:
                return frozenset({sites.cluster.rank, *seen})
            meter.sleep(0.1)

    def join(views: list[frozenset[int]]) -> list[list[int]]:
        if any(first != second and first & second for first in set(views) for second in set(views)):
            raise CheckpointError(f"The machines disagree about which of them share {folder}. Check its mounts.")
        groups: dict[frozenset[int], list[int]] = {}
        for view, site in zip(views, sites.groups, strict=True):
            groups.setdefault(view, []).extend(site)
        return [sorted(group) for group in groups.values()]

    writers = sites.each(
        action, write_file, lambda found: {rank: host for each in found for rank, host in each.items()}
    )
    groups = sites.each(action, look, join)

    def clear() -> None:
        with suppress(OSError):  # It may never have been written, and the folder may hold more.
            own.unlink()
            if is_new:
                folder.rmdir()

    sites.each(action, clear)
    return groups, len(writers) == len(sites.groups)
