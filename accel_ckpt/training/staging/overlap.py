"""The part of a snapshot that is copied beside the next forward and backward pass."""

import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache

import torch

from accel_ckpt.errors import CheckpointError
from accel_ckpt.training.staging import guard
from accel_ckpt.training.staging.memory import copy_bytes

_CHUNK = 64 << 20
"""Between two of these, training's own small transfers get their turn."""
_CHANGED = (
    'The optimizer\'s state was changed through an earlier view of it while background="overlap" was still copying '
    "it. Call wait() before such a change, or use background=True."
)


class Overlap:
    """Whichever thread needs the copies first makes them, so that training never depends on the writer thread."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        """`tensors` are all the known ways to reach the memory that is copied late."""
        self._tensors, self._versions = tensors, list[int]()
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._lock = threading.Lock()
        self._failure: Exception | None = None

    def add(self, source: torch.Tensor, buffer: torch.Tensor) -> None:
        self._copies += zip(source.split(_CHUNK), buffer.split(_CHUNK), strict=True)

    def start(self, on_wait: Callable[[float], None]) -> None:
        """On the training thread, once the device has finished its work. `on_wait` gets the seconds that it waits."""

        def wait() -> None:
            started = time.monotonic()
            self._copy_all()
            on_wait(time.monotonic() - started)

        if self._copies:
            self._versions = [tensor._version for tensor in self._tensors]
            guard.guard(self._tensors, wait)

    def finish(self) -> None:
        """Returns once the buffers hold the state of the save."""
        self._copy_all()
        if self._failure:
            raise self._failure

    def _copy_all(self) -> None:
        with self._lock, torch._C.DisableTorchFunctionSubclass():
            try:
                while self._copies:
                    _copy(*self._copies[-1])
                    self._copies.pop()  # Only now, in case the training thread is interrupted.
                self._require_unchanged()
            except Exception as error:  # It is the save's, though training may be the one to meet it.
                self._failure = error
            self._copies, self._tensors, self._versions = [], [], []

    def _require_unchanged(self) -> None:
        if any(tensor._version != version for tensor, version in zip(self._tensors, self._versions, strict=False)):
            raise CheckpointError(_CHANGED)


def _copy(source: torch.Tensor, buffer: torch.Tensor) -> None:
    """It blocks this thread, and on a GPU only a stream of its own."""
    with torch.cuda.stream(_side_stream(source.device)) if source.is_cuda else nullcontext():
        if source.untyped_storage().nbytes() < source.storage_offset() + len(source):
            raise CheckpointError(_CHANGED)
        copy_bytes(source, buffer)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
