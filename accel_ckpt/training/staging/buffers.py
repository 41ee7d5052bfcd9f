"""The host buffers of snapshots. They are kept between saves: filling new memory takes five times as long as a copy."""

import mmap
import threading
from collections import defaultdict
from collections.abc import Iterable
from functools import partial

import torch

from accel_ckpt.hooks.exit import before_exit
from accel_ckpt.training.cluster.topology import local_ranks
from accel_ckpt.training.log import logger
from accel_ckpt.training.staging.memory import available_memory, new_buffer, pin

_WARM_SHARE = 0.4
"""Of the free memory. The ranks have not agreed on it, and the job may not have allocated all its own yet."""
_Kind = tuple[int, bool]


class NoRoom(Exception):
    pass


class Buffers:
    def __init__(self) -> None:
        self._spare: dict[_Kind, list[torch.Tensor]] = defaultdict(list)
        self.taken: list[tuple[_Kind, torch.Tensor]] = []
        self._allowance = 0
        self._to_warm: list[int] = []
        self._warming: threading.Thread | None = None

    def warm(self, sizes: Iterable[int]) -> None:
        """Starts to allocate and touch the buffers that the first save is expected to ask for, if there is room."""
        wanted = list(sizes)
        if sum(wanted) * local_ranks() < _WARM_SHARE * available_memory():
            self._to_warm = wanted
            self._warming = threading.Thread(target=self._warm, name="accel_ckpt buffers", daemon=True)
            self._warming.start()
            before_exit(partial(_stop, wanted, self._warming))  # A method would keep the buffers until the exit.

    def _warm(self) -> None:
        """It leaves pinning to the save: a CUDA call from another thread would break the capture of a graph."""
        try:
            for size in self._to_warm:
                buffer = new_buffer(size)
                buffer[:: mmap.PAGESIZE].zero_()
                self._spare[size, False].append(buffer)
        except (OSError, RuntimeError) as error:
            logger.info(f"The first background save will have to allocate its buffers itself: {error}")

    def _stop_warming(self) -> None:
        if self._warming:
            _stop(self._to_warm, self._warming)

    def held(self) -> int:
        """In bytes."""
        self._stop_warming()
        spare = sum(size * len(buffers) for (size, _), buffers in self._spare.items())
        return spare + sum(size for (size, _), _ in self.taken)

    def take_back(self, allowance: int) -> None:
        """For a new snapshot, which may allocate so many more bytes."""
        for kind, buffer in self.taken:
            self._spare[kind].append(buffer)
        self.taken, self._allowance = [], allowance

    def take(self, size: int, device: torch.device) -> torch.Tensor:
        kind = (size, device.type == "cuda")
        buffer = self._spare[kind].pop() if self._spare[kind] else self._allocate(size, device)
        self.taken.append((kind, buffer))
        return buffer

    def _allocate(self, size: int, device: torch.device) -> torch.Tensor:
        if warm := self._spare[size, False]:
            buffer = warm.pop()
        elif (left := self._allowance - size) < 0:
            raise NoRoom
        else:
            try:
                buffer, self._allowance = new_buffer(size), left
            except OSError as error:  # Such as a limit on the address space.
                raise NoRoom from error
        if device.type == "cuda":
            pin(buffer, device)
        return buffer

    def free_spare(self) -> None:
        self._spare.clear()

    def free(self) -> None:
        self._stop_warming()
        self.taken = []
        self._spare.clear()


def _stop(to_warm: list[int], warming: threading.Thread) -> None:
    to_warm.clear()
    warming.join()
