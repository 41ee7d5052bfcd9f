"""Host memory for snapshots: how much there is, and buffers that suit a training process."""

import mmap
import socket
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from accel_ckpt.dtypes import Array

_HEADROOM = 0.9
_HUGE_PAGES, _WIPE_ON_FORK = 14, 18
"""Linux's numbers. `mmap` has only those that Python was built with, and conda's Python may have neither."""


class Need(NamedTuple):
    """What one rank's snapshot needs, what it has already, and what its machine has free, in bytes."""

    machine: str
    wanted: int
    held: int
    available: int

    @classmethod
    def here(cls, wanted: int, held: int) -> "Need":
        return cls(socket.gethostname(), wanted, held, available_memory())


def share_out(needs: list[Need]) -> list[int] | None:
    """What each rank may newly allocate: what it lacks, and a share of its machine's rest. None if one is short."""
    lacking = [max(need.wanted - need.held, 0) for need in needs]
    ranks = Counter(need.machine for need in needs)
    spare: dict[str, int] = {}
    for need in needs:
        usable = int(_HEADROOM * need.available)
        spare[need.machine] = min(usable, spare.get(need.machine, usable))
    for need, own in zip(needs, lacking, strict=True):
        spare[need.machine] -= own
    if any(size < 0 for size in spare.values()):
        return None
    return [own + spare[need.machine] // ranks[need.machine] for need, own in zip(needs, lacking, strict=True)]


def available_memory() -> int:
    """The machine's, or less under a container's or a scheduler's limit."""
    available: int = psutil.virtual_memory().available
    membership = Path("/proc/self/cgroup")
    for line in _text(membership).splitlines():
        controllers, _, name = line.partition(":")[2].partition(":")
        group = Path("/sys/fs/cgroup", controllers, name.lstrip("/"))
        is_cgroup_v1 = "memory" in controllers
        for folder in (group, *group.parents[:-3]):  # Up to /sys/fs/cgroup.
            limit = _text(folder / ("memory.limit_in_bytes" if is_cgroup_v1 else "memory.max")).strip()
            if limit.isdigit():
                available = min(available, int(limit) - _in_use(folder, is_cgroup_v1))
    return available


def _in_use(group: Path, is_cgroup_v1: bool) -> int:
    """A cgroup's memory, but for the page cache, which can be reclaimed. A sandbox may show only the total."""
    usage = dict(row.partition(" ")[::2] for row in _text(group / "memory.stat").splitlines())
    total = _text(group / ("memory.usage_in_bytes" if is_cgroup_v1 else "memory.current"))
    found = usage.get("total_rss" if is_cgroup_v1 else "anon", total).strip()
    shared = usage.get("total_shmem" if is_cgroup_v1 else "shmem", "0")  # As in /dev/shm, which cannot be reclaimed.
    return int(found) + int(shared) if found.isdigit() else psutil.Process().memory_info().rss


def _text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:  # Then there is no limit to be learnt from it.
        return ""


def new_block(size: int) -> Array:
    """Memory that a fork does not inherit. Else each loader worker would keep the old pages when it is filled again."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    for advice in (_WIPE_ON_FORK, _HUGE_PAGES):
        with suppress(OSError):  # A kernel without it costs memory or speed, and nothing else.
            pages.madvise(advice)
    return np.frombuffer(pages, np.uint8)
