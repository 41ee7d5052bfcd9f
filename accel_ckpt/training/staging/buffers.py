"""The host memory of snapshots. It is kept between saves: a copy into new memory takes five times as long."""

import mmap
import threading
from collections.abc import Collection
from functools import partial

import torch

from accel_ckpt.cores import local_ranks
from accel_ckpt.hooks.exit import before_exit
from accel_ckpt.training.log import logger
from accel_ckpt.training.passes import device
from accel_ckpt.training.staging.memory import available_memory, new_block

_WARM_SHARE = 0.4
"""The share of the free memory that may be taken ahead of a first save. The job may yet need much of the rest."""
_ALIGNMENT = 64
_SPARE = 4 << 20
"""Added to a block, for small state that is to follow."""
_FAULTED_IN_AT_ONCE = 64 << 20


class OutOfHostMemory(Exception):
    """The snapshot has outgrown its allowance, so the save has to block."""


class Block:
    def __init__(self, size: int) -> None:
        self.array = new_block(size)
        self.address: int = self.array.ctypes.data
        self.size, self.used = size, 0
        self._is_pinned = False

    def pin_for(self, devices: Collection[torch.device]) -> None:
        for each in devices:
            if not self._is_pinned and each.type != "cpu":
                self._is_pinned = True
                device.pin(self.array, each)


class Buffers:
    """A bump allocator over one block, or over several if the state has outgrown the first."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self._allowance = 0
        self._warming: threading.Thread | None = None
        self._is_needed = threading.Event()

    def warm(self, sizes: list[int], devices: Collection[torch.device]) -> None:
        """Allocates a block of the size that the first save is expected to need, and faults it in on a thread."""
        size = sum(map(_aligned, sizes)) + _SPARE
        if not sizes or size * local_ranks() > _WARM_SHARE * available_memory():
            return
        try:
            block = Block(size)
        except OSError as error:
            logger.info(f"The first background save will have to allocate its memory itself: {error}")
            return
        self.blocks.append(block)
        block.pin_for(devices)  # On this thread: a CUDA call from another would break the capture of a graph.
        self._warming = threading.Thread(
            target=_fault_in, args=(block, self._is_needed), name="accel_ckpt buffers", daemon=True
        )
        self._warming.start()
        before_exit(partial(_stop, self._is_needed, self._warming))  # A method would keep the block until the exit.

    def held(self) -> int:
        """In bytes."""
        return sum(block.size for block in self.blocks)

    def reset(self, allowance: int) -> None:
        """Empties the blocks for a new snapshot, which may allocate `allowance` more bytes."""
        self._stop_warming()
        for block in self.blocks:
            block.used = 0
        self._allowance = allowance

    def take(self, sizes: list[int], devices: Collection[torch.device]) -> list[tuple[Block, int]]:
        """Returns a block and an offset for each size. The blocks are pinned for copies from these devices."""
        sizes, places = list(map(_aligned, sizes)), []
        for index, size in enumerate(sizes):
            for block in self.blocks:
                if block.used + size <= block.size:
                    break
            else:
                block = self._allocate(sum(sizes[index:]))
            places.append((block, block.used))
            block.used += size
        for block in {block for block, _ in places}:
            block.pin_for(devices)
        return places

    def _allocate(self, least: int) -> Block:
        if least > self._allowance:
            raise OutOfHostMemory
        try:
            block = Block(min(least + _SPARE, self._allowance))
        except OSError as error:  # Such as a limit on the address space.
            raise OutOfHostMemory from error
        self._allowance -= block.size
        self.blocks.append(block)
        return block

    def free_unused(self) -> None:
        self.blocks = [block for block in self.blocks if block.used]

    def free(self) -> None:
        self._stop_warming()
        self.blocks = []

    def _stop_warming(self) -> None:
        if self._warming:
            _stop(self._is_needed, self._warming)


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def _fault_in(block: Block, is_needed: threading.Event) -> None:
    for start in range(0, block.size, _FAULTED_IN_AT_ONCE):
        if is_needed.is_set():
            return
        block.array[start : start + _FAULTED_IN_AT_ONCE : mmap.PAGESIZE] = 0


def _stop(is_needed: threading.Event, warming: threading.Thread) -> None:
    is_needed.set()
    warming.join()
