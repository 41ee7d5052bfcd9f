"""Host memory for snapshots: how much there is, and buffers that suit a training process."""

import ctypes
import mmap
import socket
import weakref
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from accel_ckpt import meter
from accel_ckpt.training.log import WarnOnce

_HEADROOM = 0.9
_MAPPED_FROM = 1 << 18
"""Smaller buffers come from the heap: a process may have only so many mappings."""
_HUGE_PAGES, _WIPE_ON_FORK = 14, 18
"""Linux's numbers. `mmap` has only those that Python was built with, and conda's Python may have neither."""
_warn_once = WarnOnce()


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


def new_buffer(size: int) -> torch.Tensor:
    """A forked loader worker would keep the old pages of each buffer that is filled again."""
    if size < _MAPPED_FROM:
        buffer = torch.empty(size, dtype=torch.uint8, device="cpu")
    else:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        for advice in (_WIPE_ON_FORK, _HUGE_PAGES):
            with suppress(OSError):  # A kernel without it costs memory or speed, and nothing else.
                pages.madvise(advice)
        buffer = torch.frombuffer(pages, dtype=torch.uint8)
    return buffer


def copy_bytes(source: torch.Tensor, buffer: torch.Tensor, non_blocking: bool = False) -> None:
    """Launchers give torch one thread, and then the C library copies a third faster."""
    if source.is_cpu and torch.get_num_threads() == 1:
        ctypes.memmove(buffer.data_ptr(), source.data_ptr(), len(source))
    else:
        with torch.inference_mode():  # A buffer that a save made in this mode can be filled in no other.
            buffer.copy_(source, non_blocking=non_blocking)
    meter.advance()


def pin(buffer: torch.Tensor, device: torch.device) -> None:
    """In place: torch's allocator of pinned memory rounds each size up to a power of two."""
    runtime = torch.cuda.cudart()
    with torch.cuda.device(device):
        if not int(status := runtime.cudaHostRegister(buffer.data_ptr(), len(buffer), 0)):
            weakref.finalize(buffer, _unpin, buffer.data_ptr(), device).atexit = False
            return
        with suppress(RuntimeError):  # CUDA reports the error once more, at the next launch.
            torch.ones(1, device=device)
    _warn_once(f"Host memory cannot be pinned ({status}), so background saves copy more slowly. Check `ulimit -l`.")


def _unpin(address: int, device: torch.device) -> None:
    with torch.cuda.device(device):
        torch.cuda.cudart().cudaHostUnregister(address)
