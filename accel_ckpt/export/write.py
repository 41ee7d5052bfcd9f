"""Streams tensors into safetensors files, in memory that does not depend on their size."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager

from accel_ckpt.dtypes import Array, bytes_of
from accel_ckpt.formats.file_plan import Piece
from accel_ckpt.formats.records import checking
from accel_ckpt.formats.safetensors import plan_of
from accel_ckpt.progress import ProgressCallback
from accel_ckpt.store import destination
from accel_ckpt.store.destination import Destination
from accel_ckpt.threads import CPU_THREADS, in_threads
from accel_ckpt.view import LazyTensor

_RECORDS_AT_ONCE = 16_384


class WeightsFile:
    """A safetensors file that is yet to be written."""

    def __init__(self, tensors: Mapping[str, LazyTensor], metadata: Mapping[str, str] | None = None) -> None:
        self.tensors = tensors
        self.plan, self._order = plan_of(tensors, metadata)
        self.size = self.plan.size
        self._offsets = {name: self.plan.offset_of(slot) for slot, name in enumerate(self._order)}

    def tensors_in(self, start: int, stop: int) -> Iterator[tuple[LazyTensor, int, int]]:
        """Those that have a part in a range of the file's bytes, each with the range of its own bytes."""
        for name, offset in self._offsets.items():
            if (first := max(start - offset, 0)) < (last := min(stop - offset, self.tensors[name].nbytes)):
                yield self.tensors[name], first, last

    def fill(self, pieces: list[Piece], buffer: Array) -> None:
        """For the engine, which writes and hashes the file in its own order."""
        for slot, start, size, at in pieces:
            tensor = self.tensors[self._order[slot]]
            tensor.fill(start // tensor.dtype.itemsize, buffer[at : at + size].view(tensor.dtype))

    def write(self, path: Destination, advance: ProgressCallback) -> None:
        """It proves frozen parameters' fragments by itself, a few at a time. `checking_the_rest` proves the others."""

        def copy(task: tuple[str, int, int]) -> None:
            name, start, stop = task
            elements = self.tensors[name].read(start, stop)
            file.write_at(self._offsets[name] + start * elements.itemsize, bytes_of(elements))
            advance(elements.nbytes)

        writes_anywhere = destination.writes_anywhere(path)
        with destination.create(path, self.size) as file:
            file.write_at(0, self.plan.gaps[0])
            # Where it can, in the model's order, not the file's: that is how the shards hold them.
            for names, fragmented in self._batches(self.tensors if writes_anywhere else self._offsets):
                tasks = ((name, *span) for name in names for span in self.tensors[name].ranges())
                with checking(fragmented):
                    in_threads(copy, tasks, CPU_THREADS if writes_anywhere else 1)

    def _batches(self, order: Iterable[str]) -> Iterator[tuple[list[str], list[LazyTensor]]]:
        names, fragmented, records = list[str](), list[LazyTensor](), 0
        for name in order:
            names.append(name)
            if count := self.tensors[name].count_fragments():
                fragmented.append(self.tensors[name])
            if (records := records + count) >= _RECORDS_AT_ONCE:
                yield names, fragmented
                names, fragmented, records = [], [], 0
        yield names, fragmented


def checking_the_rest(tensors: Iterable[LazyTensor]) -> AbstractContextManager[None]:
    """Around `WeightsFile.write`: one record may hold the weights of several files."""
    return checking([tensor for tensor in tensors if not tensor.count_fragments()])


def json_bytes(value: object) -> bytes:
    """As transformers formats its files."""
    return json.dumps(value, indent=2, sort_keys=True).encode() + b"\n"
