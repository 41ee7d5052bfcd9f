"""Which ranks see the same folder. Found by a probe: a setting would be wrong sooner or later."""

import os
import socket
import time
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from accel_ckpt.errors import CheckpointError
from accel_ckpt.location import LocalPath
from accel_ckpt.training.cluster.ranks import Cluster, nothing
from accel_ckpt.training.log import logger

T = TypeVar("T")
R = TypeVar("R")
PATIENCE_SECONDS = 15.0
"""How long a network file system may take to show another machine's new file."""

_Identity = tuple[str, int, str]
_probed: dict[tuple[_Identity, ...], list[list[int]]] = {}


@dataclass(frozen=True)
class Nodes:
    """A node is the ranks that share a folder. Its first rank, the leader, does what is done once for that folder."""

    cluster: Cluster
    groups: list[list[int]]

    @property
    def own(self) -> list[int]:
        return next(group for group in self.groups if self.cluster.rank in group)

    @property
    def leaders(self) -> list[int]:
        return [group[0] for group in self.groups]

    @property
    def is_leader(self) -> bool:
        return self.cluster.rank in self.leaders

    @property
    def is_split(self) -> bool:
        return len(self.groups) > 1

    def each(
        self, action: str, work: Callable[[], T], decide: Callable[[list[T]], R] = nothing, tell_all: bool = True
    ) -> R:
        """As `Cluster.agree`, with only the leaders working; and unless `tell_all`, with only them told."""

        def from_leaders(reports: list[Any]) -> R:
            return decide([reports[leader] for leader in self.leaders])

        return self.cluster.agree(
            action, work if self.is_leader else nothing, from_leaders, None if tell_all else self.leaders
        )

    def union(self, action: str, work: Callable[[], Iterable[str]]) -> set[str]:
        return self.each(action, lambda: set(work()), lambda found: {item for items in found for item in items})


def find_nodes(action: str, folder: Path, cluster: Cluster, is_run: bool = False) -> Nodes:
    """A collective. Ranks on one machine need no probe, and the answer is kept for all of a run's checkpoints."""

    def plan(reports: list[tuple[_Identity, str]]) -> tuple[list[list[int]], str | None]:
        is_one_name = len({name for _, name in reports}) == 1
        identities = [(host, disk, at if is_one_name else f"{at}/{name}") for (host, disk, at), name in reports]
        sites: dict[_Identity, list[int]] = {}
        for rank, identity in enumerate(identities):
            sites.setdefault(identity, []).append(rank)
        key[:] = identities
        if len(sites) == 1 or tuple(key) in _probed:
            return _probed.get(tuple(key), list(sites.values())), None
        return list(sites.values()), f".accel_ckpt.probe.{uuid.uuid4().hex}"

    key: list[_Identity] = []
    checkpoint = folder / "checkpoint" if is_run else folder
    groups, token = cluster.agree(action, lambda: (_identity(checkpoint), checkpoint.resolve().name), plan)
    if token:
        groups = _probe(action, folder, Nodes(cluster, groups), token)
        _probed[tuple(key)] = groups
        if len(groups) > 1 and cluster.rank == 0:
            logger.info(f"The ranks do not share {folder}: each of {len(groups)} nodes keeps its own ranks' files.")
    nodes = Nodes(cluster, groups)
    if nodes.is_split:
        cluster.file_group()  # Groups are made on the training thread.
    return nodes


def _identity(folder: Path) -> _Identity:
    boot = Path("/proc/sys/kernel/random/boot_id")
    resolved = folder.resolve()
    existing = next(path for path in (resolved, *resolved.parents) if path.exists())
    return (
        socket.gethostname() + (boot.read_text() if boot.exists() else ""),
        os.stat(existing).st_dev,
        str(resolved.parent),
    )


def _probe(action: str, folder: Path, sites: Nodes, token: str) -> list[list[int]]:
    """Each machine leaves a file, and looks for the others'."""
    own, is_new = folder / f"{token}.{sites.cluster.rank}", not folder.exists()

    def leave() -> bool:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            own.touch()
        except OSError:  # Read-only: the machine then stands alone, which does no harm where nothing is written.
            return False
        return True

    def look() -> frozenset[int]:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            seen = {int(name.rpartition(".")[2]) for name in LocalPath(folder).names() if name.startswith(token)}
            if len(seen) >= expected or time.monotonic() > deadline:
                return frozenset({sites.cluster.rank, *seen})
            time.sleep(0.1)

    def join(views: list[frozenset[int]]) -> list[list[int]]:
        if any(first != second and first & second for first in set(views) for second in set(views)):
            raise CheckpointError(f"The machines disagree about which of them share {folder}. Check its mounts.")
        groups: dict[frozenset[int], list[int]] = {}
        for view, site in zip(views, sites.groups, strict=True):
            groups.setdefault(view, []).extend(site)
        return [sorted(group) for group in groups.values()]

    expected = sites.each(action, leave, sum)
    groups = sites.each(action, look, join)

    def clear() -> None:
        with suppress(OSError):  # It may never have been written, and the folder may hold more.
            own.unlink()
            if is_new:
                folder.rmdir()

    sites.each(action, clear)
    return groups
