"""Files that are hashed as they are written."""

from collections.abc import Callable
from pathlib import Path

from accel_ckpt import meter
from accel_ckpt.location import BLOCK, LocalPath
from accel_ckpt.store import disk
from accel_ckpt.store.checksums import Digest, record_file
from accel_ckpt.store.manifest import FileRecord

_SMALL = 1 << 16
"""torch writes each zip header in several pieces, which are gathered up to this size."""


class Sink:
    """A file object for torch.save. It keeps an I/O error to itself, which torch would turn into 'unexpected pos'."""

    def __init__(self, file: disk.DurableFile | None) -> None:
        """Without a file, it only hashes."""
        self._file, self.digest = file, Digest()
        self._small_writes = bytearray()
        self.error: OSError | None = None

    def write(self, data: bytes | memoryview) -> int:
        view = memoryview(data).cast("B") if len(data) else b""
        if len(self._small_writes) + len(view) > _SMALL:
            self.flush()
        if len(view) > _SMALL:
            for start in range(0, len(view), BLOCK):
                self._put(view[start : start + BLOCK])
        else:
            self._small_writes += view
        return len(view)

    def flush(self) -> None:
        self._put(bytes(self._small_writes))
        self._small_writes.clear()

    def _put(self, block: bytes | memoryview) -> None:
        try:
            if self._file and not self.error:
                self._file.write_at(self.digest.size, block)
            self.digest.update(block)
            meter.advance()
        except OSError as error:
            self.error = error


def write_recorded(path: Path, produce: Callable[[Sink], object]) -> FileRecord:
    with disk.DurableFile(path) as file:
        produce(sink := Sink(file))
        sink.flush()
        if sink.error:
            raise sink.error
    return sink.digest.record()


def flush_and_hash(path: Path, rank: int) -> FileRecord:
    """Flushes and hashes a file that other code wrote."""
    disk.flush(path)
    return record_file(LocalPath(path), rank)
