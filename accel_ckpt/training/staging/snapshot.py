"""Copies of training state in host memory, for a save that goes on while training changes the original."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from accel_ckpt.training.passes import device
from accel_ckpt.training.passes.sources import Source, SourceKey, devices_of
from accel_ckpt.training.staging.buffers import Buffers
from accel_ckpt.training.staging.copies import Copy, make_all
from accel_ckpt.training.staging.memory import Need
from accel_ckpt.training.staging.overlap import Overlap


class LateCopies(NamedTuple):
    """The memory that may be copied after the save's call has returned."""

    storages: set[object]
    tensors: list[torch.Tensor]
    """All the known ways to reach that memory."""


class Snapshots:
    """Takes one snapshot at a time, in buffers that are kept for the next."""

    def __init__(self) -> None:
        self.buffers = Buffers()
        self._copies: dict[SourceKey, Source] = {}
        self._from_start: dict[object, Source] = {}
        """By storage, the copy that starts at its first byte. That is mostly all of it, so views need no copy."""
        self._devices: set[torch.device] = set()
        self._late: set[object] = set()
        self.overlap = Overlap([])
        self._last_size = 0

    def need(self, least: int) -> Need:
        """`least` is what the backends are sure to save. The last snapshot shows how much comes on top of that."""
        return Need.here(max(least, self._last_size), self.buffers.held())

    def begin(self, allowance: int, late: LateCopies | None = None) -> None:
        """Starts a snapshot that may allocate `allowance` more bytes. The last save must have ended."""
        self.buffers.reset(allowance)
        self._forget()  # An interrupt may have kept the last save from its `end`.
        self._last_size = 0
        late = late or LateCopies(set(), [])
        self._late, self.overlap = late.storages, Overlap(late.tensors)

    def free(self) -> None:
        """Gives the buffers back. If memory is too short for a snapshot, training has better use for it."""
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
        """Copies the sources, and returns the copies. If it raises OutOfHostMemory, it has copied none."""
        # Plain bytes cannot change, and so stand for their own copy.
        taken = [source if source.storage is None or not source.size else self.copy_of(source) for source in sources]
        new = {source.key: source for source, copy in zip(sources, taken, strict=True) if copy is None}
        sizes, devices = [source.size for source in new.values()], devices_of(new.values())
        self._last_size += sum(sizes)
        self._devices |= devices
        at_once: list[Copy] = []
        for (key, source), (block, at) in zip(new.items(), self.buffers.take(sizes, devices), strict=True):
            self._copies[key] = Source(*key, block.address + at, block)
            if not source.start:
                self._from_start[source.storage] = self._copies[key]
            copies = self.overlap.copies if source.storage in self._late else at_once
            copies.append(Copy(source, block, at))
        make_all(at_once)
        return [copy or self._copies[source.key] for source, copy in zip(sources, taken, strict=True)]

    def copy_of(self, source: Source) -> Source | None:
        key = source.key
        if copy := self._copies.get(key):
            return copy
        whole = self._from_start.get(source.storage)
        if whole and source.start + source.size <= whole.size:
            assert whole.address is not None
            return Source(*key, whole.address + source.start, whole.holder)
        return None
