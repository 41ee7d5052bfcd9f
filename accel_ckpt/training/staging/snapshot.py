"""Copies of training state in host memory, for a save that goes on while training changes the original."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from accel_ckpt.training.passes import device
from accel_ckpt.training.passes.sources import Place, Source, devices_of
from accel_ckpt.training.staging.buffers import Buffers
from accel_ckpt.training.staging.copies import Copy, make_all
from accel_ckpt.training.staging.memory import Need
from accel_ckpt.training.staging.overlap import Overlap


class Late(NamedTuple):
    """What may be copied after the save has returned."""

    storages: set[object]
    tensors: list[torch.Tensor]
    """All the known ways to reach that memory."""


class Snapshots:
    """One at a time."""

    def __init__(self) -> None:
        self.buffers = Buffers()
        self._copies: dict[Place, Source] = {}
        self._from_start: dict[object, Source] = {}
        """By storage, the copy of its first bytes. That is mostly all of it, and so has its views too."""
        self._devices: set[torch.device] = set()
        self._late: set[object] = set()
        self.overlap = Overlap([])
        self._last_size = 0

    def need(self, least: int) -> Need:
        """`least` is what the backends are sure to save. The last snapshot tells what comes on top."""
        return Need.here(max(least, self._last_size), self.buffers.held())

    def begin(self, allowance: int, late: Late | None = None) -> None:
        """It may allocate so many more bytes. The last save must have ended."""
        self.buffers.take_back(allowance)
        self._forget()  # An interrupt may have kept the last save from its `end`.
        self._last_size = 0
        self._late, self.overlap = (late.storages, Overlap(late.tensors)) if late else (set(), Overlap([]))

    def free(self) -> None:
        """Memory that is too short for a snapshot is better left to training."""
        self._forget()
        self.buffers.free()

    def end(self) -> None:
        """Returns once all but the late copies have arrived."""
        self._forget()
        self.buffers.free_unused()

    def _forget(self) -> None:
        device.fence(self._devices)
        self._copies, self._from_start, self._devices = {}, {}, set()

    def take(self, sources: Sequence[Source]) -> list[Source]:
        """Sources with the bytes that these have now. Raises NoRoom, and then has copied none."""
        taken = [source if source.storage is None or not source.size else self.copy_of(source) for source in sources]
        new = {source.place: source for source, copy in zip(sources, taken, strict=True) if copy is None}
        sizes, devices = [source.size for source in new.values()], devices_of(new.values())
        self._last_size += sum(sizes)
        self._devices |= devices
        at_once: list[Copy] = []
        for (place, source), (block, at) in zip(new.items(), self.buffers.take(sizes, devices), strict=True):
            self._copies[place] = Source(*place, block.address + at, block)
            if not source.start:
                self._from_start[source.storage] = self._copies[place]
            copies = self.overlap.copies if source.storage in self._late else at_once
            copies.append(Copy(source, block, at))
        make_all(at_once)
        return [copy or self._copies[source.place] for source, copy in zip(sources, taken, strict=True)]

    def copy_of(self, source: Source) -> Source | None:
        place = source.place
        if copy := self._copies.get(place):
            return copy
        whole = self._from_start.get(source.storage)
        if whole and source.start + source.size <= whole.size:
            return Source(*place, whole.address + source.start, whole.holder)
        return None
