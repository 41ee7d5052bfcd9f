"""Writes a `FilePlan`. Each thread takes a range of the file, and fills, hashes and writes it chunk by chunk."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from queue import SimpleQueue

import numpy as np

from accel_ckpt import meter
from accel_ckpt.dtypes import Array
from accel_ckpt.formats.file_plan import CHUNK, Chunk, FilePlan, Piece, Stretch
from accel_ckpt.store import disk
from accel_ckpt.store.abilities import kind_of_mount
from accel_ckpt.store.checksums import Part, RecordingHash, record_of_parts
from accel_ckpt.store.manifest import FileRecord
from accel_ckpt.threads import in_threads


class Contents(ABC):
    """Supplies the tensor bytes for a plan's slots."""

    def new_buffer(self, size: int) -> Array:
        """A buffer of `size` bytes. It is called on the thread that runs the plan."""
        return np.empty(size, np.uint8)

    @abstractmethod
    def fill(self, pieces: list[Piece], buffer: Array) -> None:
        """Called once for each byte of each slot, by several threads."""

    def gap(self, plan: FilePlan, number: int) -> bytes | bytearray:
        """The file's own bytes before a slot. Contents that go into a zip override this, to put in the CRCs."""
        assert not plan.crc_fields[number]
        return plan.gaps[number]


def write_file(path: Path, plan: FilePlan, contents: Contents, threads: int) -> FileRecord:
    """Writes a new file, and flushes it."""
    return record_of_parts(write_range(path, plan, contents, threads, 0, plan.size))


def write_range(path: Path, plan: FilePlan, contents: Contents, threads: int, start: int, stop: int) -> list[Part]:
    """Writes the bytes from `start` to `stop`. Other processes write the rest of the file."""
    stretches = plan.stretches(start, stop)
    if len(stretches) > 1 and kind_of_mount(path.parent).startswith("fuse"):  # A bucket mount uploads in order.
        threads = 1
    with disk.DurableFile(path, is_shared=stop - start < plan.size) as file:
        return _run(plan, contents, stretches, threads, file.write_at)


def record_unwritten(plan: FilePlan, contents: Contents, threads: int) -> FileRecord:
    """The record that `write_file` would return, computed without writing anything."""
    return record_of_parts(_run(plan, contents, plan.stretches(0, plan.size), threads, lambda *_: None))


def scan(plan: FilePlan, contents: Contents, threads: int) -> None:
    """Fills every slot without writing or hashing, so that `contents` can compute its own digests."""
    threads = min(threads, plan.size // CHUNK + 1)
    ring = _Ring(plan, contents, threads)

    def fill(chunk: Chunk) -> None:
        with ring.buffer() as buffer:
            contents.fill(chunk.slots, buffer)
        meter.advance()

    in_threads(fill, plan.chunks(0, plan.size), threads)


class _Ring:
    """A buffer for each thread."""

    def __init__(self, plan: FilePlan, contents: Contents, threads: int) -> None:
        self._free: SimpleQueue[Array] = SimpleQueue()
        for _ in range(threads):
            self._free.put(contents.new_buffer(min(plan.size, CHUNK)))

    @contextmanager
    def buffer(self) -> Iterator[Array]:
        buffer = self._free.get()
        try:
            yield buffer
        finally:
            self._free.put(buffer)


def _run(
    plan: FilePlan, contents: Contents, stretches: list[Stretch], threads: int, put: Callable[[int, memoryview], None]
) -> list[Part]:
    threads = min(threads, len(stretches))
    ring, parts = _Ring(plan, contents, threads), list[Part]()

    def run(stretch: Stretch) -> None:
        digest = RecordingHash()
        number = -1
        gap: bytes | bytearray = b""  # The last gap is kept, since a zip's directory may take many chunks.
        with ring.buffer() as buffer:
            view = buffer.data
            for chunk in plan.chunks(stretch.start, stretch.stop):
                contents.fill(chunk.slots, buffer)
                for wanted, start, size, at in chunk.gaps:
                    if wanted != number:
                        number, gap = wanted, contents.gap(plan, wanted)
                    view[at : at + size] = gap[start : start + size]
                content = view[chunk.offset % CHUNK :][: chunk.size]
                digest.update(content)
                put(chunk.offset, content)
                meter.advance()
        parts.append(digest.part(stretch.start))

    if threads > 1:
        in_threads(run, [stretch for stretch in stretches if not stretch.is_late], threads)
        stretches = [stretch for stretch in stretches if stretch.is_late]
    for stretch in stretches:
        run(stretch)
    return parts
