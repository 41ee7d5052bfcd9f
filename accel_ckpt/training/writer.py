"""One rank's files for one save: written, hashed and flushed in a single pass."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.api import CheckpointException

from ..dtypes import bytes_of
from ..errors import CheckpointError, describe_os_error
from ..formats.safetensors import lay_out
from ..location import BLOCK, LocalPath
from ..operations.tracing import LiveTensor
from ..store import disk
from ..store.checksums import Digest, record_file
from ..store.manifest import FileRecord

_SMALL = 1 << 16
"""torch writes each zip header in several pieces, which are gathered up to this size."""


class Writer:
    """Its methods never raise. The first failure is kept for `finish`, so that this rank reaches every collective."""

    def __init__(self, staging: Path, rank: int) -> None:
        self.staging, self.rank = staging, rank
        self._records: dict[str, FileRecord] = {}
        self._failure: CheckpointError | None = None

    @contextmanager
    def guard(self, name: str = "") -> Iterator[None]:
        """For code that writes by itself. `name` is the file or folder to blame if the error names none."""
        try:
            yield
        except CheckpointException as error:  # DCP has gathered its ranks' errors, and raises them on all.
            rank, (cause, _) = min(error.failures.items())
            self._fail(rank, name, cause)
        except Exception as error:
            self._fail(self.rank, name, error)

    def _fail(self, rank: int, name: str, error: BaseException) -> None:
        if self._failure is None:
            if isinstance(os_error := error if isinstance(error, OSError) else error.__context__, OSError):
                text = describe_os_error("write", self.staging / name, os_error)
            else:
                text = f"Could not write {self.staging / name}: {type(error).__name__}: {error}"
            self._failure = CheckpointError(f"Rank {rank}: {text} Earlier checkpoints are untouched.")
            self._failure.__cause__ = error

    def save(self, name: str, state: Any) -> None:
        """As torch.save."""
        self._write(name, lambda sink: torch.save(state, sink))  # type: ignore[arg-type]

    def save_tensors(self, name: str, tensors: Mapping[str, torch.Tensor]) -> None:
        """As safetensors' save_file."""
        self._write(name, lambda sink: _stream_safetensors(tensors, sink))

    def save_bytes(self, name: str, content: bytes) -> None:
        self._write(name, lambda sink: sink.write(content))

    def _write(self, name: str, produce: Callable[["_Sink"], object]) -> None:
        if self._failure:
            return
        path = self.staging / name
        with self.guard(name):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)  # A save hook may have used the name; as with stock, the later write wins.
            with disk.DurableFile(path) as file:
                sink = _Sink(file)
                produce(sink)
                sink.flush()
                if sink.error:
                    raise sink.error
            self._records[name] = sink.digest.record(LocalPath(path), self.rank)

    def finish(self) -> dict[str, FileRecord]:
        """The records of this rank's files, also of those that DCP or Trainer wrote under its number."""
        with self.guard():
            own = re.compile(rf"(.*/)?(__{self.rank}_\d+\.distcp|rng_state_{self.rank}\.pth)")
            names = [] if self._failure else filter(own.fullmatch, LocalPath(self.staging).files(depth=1))
            self._records |= {name: seal(self.staging, name, self.rank) for name in names}
        if self._failure:
            raise self._failure
        return self._records


def seal(staging: Path, name: str, rank: int) -> FileRecord:
    """Flushes and hashes a file that other code wrote."""
    disk.flush(staging / name)
    return record_file(LocalPath(staging / name), rank)


class _Sink:
    """A file object for torch.save. It keeps an I/O error to itself, which torch would turn into 'unexpected pos'."""

    def __init__(self, file: disk.DurableFile) -> None:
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
            if not self.error:
                self._file.write_at(self.digest.size, block)
                self.digest.update(block)
        except OSError as error:
            self.error = error


def _stream_safetensors(tensors: Mapping[str, torch.Tensor], sink: _Sink) -> None:
    first: dict[object, str] = {}
    for name, tensor in tensors.items():  # The format cannot tie, so of tied names only the first is written.
        first.setdefault((tensor.device, tensor.data_ptr() or name, tensor.dtype, tensor.shape, tensor.stride()), name)
    lazy = {name: LiveTensor(tensors[name]) for name in first.values()}
    header, order = lay_out(lazy)
    sink.write(header)
    for name in order:
        for start, stop in lazy[name].ranges():
            sink.write(bytes_of(lazy[name].read(start, stop)))
