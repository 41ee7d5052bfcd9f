"""What is computed from live bytes on their way to a file: their CRC-32, that of their rounded values, and health."""

import threading
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import pairwise
from operator import attrgetter

import torch
from zlib_ng.zlib_ng import crc32, crc32_combine

from accel_ckpt.dtypes import Array
from accel_ckpt.formats.file_plan import FilePlan, Piece
from accel_ckpt.store import engine
from accel_ckpt.store.manifest import Health, worst
from accel_ckpt.training.passes import device
from accel_ckpt.training.passes.finite import BITS, health_of
from accel_ckpt.training.passes.sources import Source, SourceKey, devices_of

_ALIGNMENT = 16
_stop_of = attrgetter("stop")
Rounding = torch.dtype | None
"""The type to which a master weight is rounded for a second CRC, which is then that of the model's own weight."""


class RangeTally:
    """The results for one range of one source. A CRC is a sum over its pieces, so threads may add in any order."""

    __slots__ = ("crc", "health", "rounded_crc", "rounding", "start", "stop")

    def __init__(self, start: int, stop: int, rounding: Rounding = None) -> None:
        self.start, self.stop, self.rounding = start, stop, rounding
        self.crc = self.rounded_crc = 0
        self.health: Health = "finite"


class LiveContents(engine.Contents):
    """Fills the engine's buffers from sources, and updates their tallies. Those of a source cover it end to end."""

    def __init__(self, sources: Sequence[Source], tallies: Sequence[Sequence[RangeTally]]) -> None:
        self.sources = [source.refreshed() for source in sources]  # A save hook may have moved a live tensor.
        self.tallies = tallies
        self._devices, self._lock = devices_of(sources), threading.Lock()
        device.fence(self._devices)  # The engine's threads have other streams than this one.

    def new_buffer(self, size: int) -> Array:
        return device.new_buffer(size, self._devices)

    def fill(self, pieces: list[Piece], buffer: Array) -> None:
        address, sources = buffer.ctypes.data, self.sources
        if len(pieces) > 1:  # What an earlier chunk left between them might look like NaN.
            buffer.fill(0)
        for slot, start, size, at in pieces:
            sources[slot].copy_to(buffer, address, at, start, size)
        device.fence(self._devices)
        not_finite, view = self._types_not_finite(pieces, buffer), buffer.data
        for slot, start, size, at in pieces:
            tallies, dtype, stop = self.tallies[slot], sources[slot].dtype, start + size
            index = bisect_right(tallies, start, key=_stop_of) if start else 0
            while start < stop:
                tally = tallies[index]
                size = min(tally.stop, stop) - start
                after = tally.stop - start - size
                crc = crc32(view[at : at + size])
                with self._lock:
                    tally.crc ^= crc32_combine(crc, 0, after) if after else crc
                if tally.rounding or dtype in not_finite:
                    self._add_health_and_rounding(tally, buffer[at : at + size], dtype, after, dtype in not_finite)
                index, start, at = index + 1, start + size, at + size

    def _types_not_finite(self, pieces: list[Piece], buffer: Array) -> set[torch.dtype]:
        """Scans the buffer once for each dtype, from its first piece to its last, and returns those with NaN or Inf."""
        extents: dict[torch.dtype, list[int]] = {}
        for slot, _, size, at in pieces:
            extents.setdefault(self.sources[slot].dtype, [at, 0])[1] = at + size
        floats = ((dtype, buffer[start:stop]) for dtype, (start, stop) in extents.items() if dtype in BITS)
        return {dtype for dtype, content in floats if health_of(content, dtype) != "finite"}

    def _add_health_and_rounding(
        self, tally: RangeTally, content: Array, dtype: torch.dtype, after: int, may_be_not_finite: bool
    ) -> None:
        health = health_of(content, dtype) if may_be_not_finite else "finite"
        crc = 0
        if tally.rounding:
            rounded = torch.from_numpy(content).view(dtype).to(tally.rounding).view(torch.uint8)
            crc = crc32_combine(crc32(rounded.numpy().data), 0, after // dtype.itemsize * tally.rounding.itemsize)
        with self._lock:
            tally.rounded_crc ^= crc
            tally.health = worst([tally.health, health])

    def gap(self, plan: FilePlan, number: int) -> bytearray:
        return plan.gap_with(number, self._crc_of)

    def _crc_of(self, slot: int) -> int:
        crc = 0
        for tally in self.tallies[slot]:
            crc = crc32_combine(crc, tally.crc, tally.stop - tally.start) if crc else tally.crc
        return crc


class Ledger:
    """The tallies of one save or one proof. Bytes that have passed on their way to a file are not read again."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._cuts: defaultdict[tuple[object, torch.dtype], set[int]] = defaultdict(set)
        self._roundings: dict[SourceKey, torch.dtype] = {}
        self._known: dict[SourceKey, RangeTally] = {}

    def expect(self, source: Source, rounding: Rounding) -> None:
        """Announces a source whose tally will be wanted, in case it is written as a part of a larger one."""
        self._cuts[source.storage, source.dtype].update((source.start, source.start + source.size))
        if rounding:
            self._roundings[source.key] = rounding

    def contents_of(self, sources: Sequence[Source]) -> LiveContents:
        return LiveContents(sources, [self._new_tallies(source) for source in sources])

    def _new_tallies(self, source: Source) -> list[RangeTally]:
        storage, start, size, dtype = source.key
        cuts = self._cuts.get((storage, dtype))
        if cuts is None:
            return [RangeTally(0, size)]
        edges = [0, *sorted(cut - start for cut in cuts if start < cut < start + size), size]
        return [
            RangeTally(low, high, self._roundings.get((storage, start + low, high - low, dtype)))
            for low, high in pairwise(edges)
        ]

    def keep(self, contents: LiveContents) -> None:
        """Records the tallies, once all the bytes have passed."""
        for (storage, start, _, dtype, _, _), tallies in zip(contents.sources, contents.tallies, strict=True):
            for tally in tallies:
                self._known[storage, start + tally.start, tally.stop - tally.start, dtype] = tally

    def tallies_of(self, wanted: Sequence[tuple[Source, Rounding]]) -> list[RangeTally]:
        """Reads the sources that have not passed yet. Each may be wanted as it is, and with one rounding."""
        lacking: dict[SourceKey, tuple[Source, Rounding]] = {}
        keys = [source.key for source, _ in wanted]
        for key, (source, rounding) in zip(keys, wanted, strict=True):
            known = self._known.get(key)
            if rounding and (known is None or known.rounding != rounding):
                lacking[key] = source, rounding
            elif known is None:
                lacking.setdefault(key, (source, None))
        if lacking:
            self._scan(lacking.values())
        return [self._known[key] for key in keys]

    def _scan(self, wanted: Collection[tuple[Source, Rounding]]) -> None:
        sources = [source for source, _ in wanted]
        contents = LiveContents(sources, [[RangeTally(0, source.size, rounding)] for source, rounding in wanted])
        engine.scan(FilePlan.end_to_end([source.size for source in sources], b"", _ALIGNMENT), contents, self.threads)
        self.keep(contents)
