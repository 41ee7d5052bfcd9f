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

    def tensors_in(self, start: int, stop: int) -> Iterator[LazyTensor]:
        """The tensors that have bytes in this range of the file."""
        for name, offset in self._offsets.items():
            tensor = self.tensors[name]
            if max(start, offset) < min(stop, offset + tensor.nbytes):
                yield tensor

    def fill(self, pieces: list[Piece], buffer: Array) -> None:
        """For the engine, which writes and hashes the file in its own order."""
        for slot, start, size, at in pieces:
            tensor = self.tensors[self._order[slot]]
            tensor.fill(start // tensor.dtype.itemsize, buffer[at : at + size].view(tensor.dtype))

    def write(self, path: Destination, advance: ProgressCallback) -> None:
        """Writes the file for a command, to a disk or a bucket. Call it inside `checking_the_rest`.

        Unlike the engine, it takes no checksum of the output. So it is free to follow the model's order and not the
        file's, which reads each shard once from start to end.
        """

        def copy(task: tuple[str, int, int]) -> None:
            name, start, stop = task
            elements = self.tensors[name].read(start, stop)
            file.write_at(self._offsets[name] + start * elements.itemsize, bytes_of(elements))
            advance(elements.nbytes)

        writes_anywhere = destination.writes_anywhere(path)
        with destination.create(path, self.size) as file:
            file.write_at(0, self.plan.gaps[0])
            for names, fragmented in self._batches(self.tensors if writes_anywhere else self._order):
                tasks = ((name, *span) for name in names for span in self.tensors[name].ranges())
                with checking(fragmented):
                    in_threads(copy, tasks, CPU_THREADS if writes_anywhere else 1)

    def _batches(self, order: Iterable[str]) -> Iterator[tuple[list[str], list[LazyTensor]]]:
        """The names in batches, each with its tensors that are made of ZeRO-3's fragments of frozen parameters.

        There may be a million fragments, too many to keep a record of each, so their CRCs are checked by the batch.
        """
        names: list[str] = []
        fragmented: list[LazyTensor] = []
        records = 0
        for name in order:
            names.append(name)
            if count := self.tensors[name].count_fragments():
                fragmented.append(self.tensors[name])
                records += count
            if records >= _RECORDS_AT_ONCE:
                yield names, fragmented
                names, fragmented, records = [], [], 0
        yield names, fragmented


def checking_the_rest(tensors: Iterable[LazyTensor]) -> AbstractContextManager[None]:
    """Checks the CRCs that `WeightsFile.write` does not. It spans all files, since a record may feed several."""
    return checking([tensor for tensor in tensors if not tensor.count_fragments()])


def json_bytes(value: object) -> bytes:
    """As transformers formats its files."""
    return json.dumps(value, indent=2, sort_keys=True).encode() + b"\n"
