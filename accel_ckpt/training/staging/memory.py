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
    """One rank's, in bytes."""

    machine: str
    wanted: int
    held: int
    available: int

    @classmethod
    def here(cls, wanted: int, held: int) -> "Need":
        return cls(socket.gethostname(), wanted, held, available_memory())


def share_out(needs: list[Need]) -> list[int] | None:
    """What each rank may newly allocate: what it lacks, and a share of its machine's rest. None if one is short."""
    lacking, ranks, free = Counter[str](), Counter[str](), dict[str, int]()
    for need in needs:
        lacking[need.machine] += max(need.wanted - need.held, 0)
        ranks[need.machine] += 1
        free[need.machine] = min(int(_HEADROOM * need.available), free.get(need.machine, need.available))
    if any(lacking[machine] > free[machine] for machine in free):
        return None
    return [max(n.wanted - n.held, 0) + (free[n.machine] - lacking[n.machine]) // ranks[n.machine] for n in needs]


def available_memory() -> int:
    """The machine's, or less under a container's or a scheduler's limit."""
    available: int = psutil.virtual_memory().available
    membership = Path("/proc/self/cgroup")
    for line in _text(membership).splitlines():
        controllers, _, name = line.partition(":")[2].partition(":")
        group = Path("/sys/fs/cgroup", controllers, name.lstrip("/"))
        is_old = "memory" in controllers
        for folder in (group, *group.parents[:-3]):
            if (limit := _text(folder / ("memory.limit_in_bytes" if is_old else "memory.max")).strip()).isdigit():
                available = min(available, int(limit) - _in_use(folder, is_old))
    return available


def _in_use(group: Path, is_old: bool) -> int:
    """Without the page cache, which gives way. A sandbox may have only the total, or nothing."""
    usage = dict(row.partition(" ")[::2] for row in _text(group / "memory.stat").splitlines())
    total = _text(group / ("memory.usage_in_bytes" if is_old else "memory.current"))
    found = usage.get("total_rss" if is_old else "anon", total).strip()
    shared = usage.get("total_shmem" if is_old else "shmem", "0")  # As in /dev/shm, which does not give way.
    return int(found) + int(shared) if found.isdigit() else psutil.Process().memory_info().rss


def _text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:  # Then there is no limit to be learnt from it.
        return ""


def new_block(size: int) -> Array:
    """A forked loader worker would keep the old pages of memory that is filled again, so it gets none of them."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    for advice in (_WIPE_ON_FORK, _HUGE_PAGES):
        with suppress(OSError):  # A kernel without it costs memory or speed, and nothing else.
            pages.madvise(advice)
    return np.frombuffer(pages, np.uint8)
