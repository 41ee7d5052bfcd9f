"""What is learnt of live bytes as they pass: their CRC-32, that of their rounded values, and NaN or Inf."""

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
from accel_ckpt.training.passes.sources import Place, Source, devices_of

_ALIGNMENT = 16
_stop_of = attrgetter("stop")
Rounding = torch.dtype | None


class Tally:
    """Of a range of one source. A CRC is a sum over its pieces, so threads may add those in any order."""

    __slots__ = ("crc", "health", "rounded_crc", "rounding", "start", "stop")

    def __init__(self, start: int, stop: int, rounding: Rounding = None) -> None:
        self.start, self.stop, self.rounding = start, stop, rounding
        self.crc = self.rounded_crc = 0
        self.health: Health = "finite"


class LiveContents(engine.Contents):
    """Each source has tallies that lie end to end."""

    def __init__(self, sources: Sequence[Source], tallies: Sequence[Sequence[Tally]]) -> None:
        self.sources, self.tallies = sources, tallies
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
        suspects, view = self._types_not_finite(pieces, buffer), buffer.data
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
                if tally.rounding or dtype in suspects:
                    self._look_closer(tally, buffer[at : at + size], dtype, after, dtype in suspects)
                index, start, at = index + 1, start + size, at + size

    def _types_not_finite(self, pieces: list[Piece], buffer: Array) -> set[torch.dtype]:
        """One look for each type, over all its pieces and whatever lies between them."""
        extents: dict[torch.dtype, list[int]] = {}
        for slot, _, size, at in pieces:
            extents.setdefault(self.sources[slot].dtype, [at, 0])[1] = at + size
        floats = ((dtype, buffer[start:stop]) for dtype, (start, stop) in extents.items() if dtype in BITS)
        return {dtype for dtype, content in floats if health_of(content, dtype) != "finite"}

    def _look_closer(self, tally: Tally, content: Array, dtype: torch.dtype, after: int, is_suspect: bool) -> None:
        health = health_of(content, dtype) if is_suspect else "finite"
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
        self._roundings: dict[Place, torch.dtype] = {}
        self._known: dict[Place, Tally] = {}

    def expect(self, source: Source, rounding: Rounding) -> None:
        """It will be asked for, and so gets a tally of its own if it passes as a part of a larger one."""
        self._cuts[source.storage, source.dtype].update((source.start, source.start + source.size))
        if rounding:
            self._roundings[source.place] = rounding

    def contents_of(self, sources: Sequence[Source]) -> LiveContents:
        return LiveContents(sources, [self._new_tallies(source) for source in sources])

    def _new_tallies(self, source: Source) -> list[Tally]:
        storage, start, size, dtype = source.place
        cuts = self._cuts.get((storage, dtype))
        if cuts is None:
            return [Tally(0, size)]
        edges = [0, *sorted(cut - start for cut in cuts if start < cut < start + size), size]
        return [
            Tally(low, high, self._roundings.get((storage, start + low, high - low, dtype)))
            for low, high in pairwise(edges)
        ]

    def keep(self, contents: LiveContents) -> None:
        """Once all its bytes have passed."""
        for (storage, start, _, dtype, _, _), tallies in zip(contents.sources, contents.tallies, strict=True):
            for tally in tallies:
                self._known[storage, start + tally.start, tally.stop - tally.start, dtype] = tally

    def tallies_of(self, wanted: Sequence[tuple[Source, Rounding]]) -> list[Tally]:
        """Reads those that have not passed yet. A source may be wanted as it is, and with one rounding."""
        lacking: dict[Place, tuple[Source, Rounding]] = {}
        places = [source.place for source, _ in wanted]
        for place, (source, rounding) in zip(places, wanted, strict=True):
            known = self._known.get(place)
            if rounding and (known is None or known.rounding != rounding):
                lacking[place] = source, rounding
            elif known is None:
                lacking.setdefault(place, (source, None))
        if lacking:
            self._scan(lacking.values())
        return [self._known[place] for place in places]

    def _scan(self, wanted: Collection[tuple[Source, Rounding]]) -> None:
        sources = [source for source, _ in wanted]
        contents = LiveContents(sources, [[Tally(0, source.size, rounding)] for source, rounding in wanted])
        engine.scan(FilePlan.end_to_end([source.size for source in sources], b"", _ALIGNMENT), contents, self.threads)
        self.keep(contents)
