"""The part of a snapshot that is copied beside the next forward and backward pass."""

import threading
import time
from collections.abc import Callable
from functools import partial

import torch

from accel_ckpt import meter
from accel_ckpt.errors import CheckpointError
from accel_ckpt.training.passes import device
from accel_ckpt.training.passes.sources import devices_of
from accel_ckpt.training.staging import guard
from accel_ckpt.training.staging.copies import Copy, make_all

_CHANGED = (
    'The optimizer\'s state was changed through an earlier view of it while background="overlap" was still copying '
    "it. Call wait() before such a change, or use background=True."
)


class Overlap:
    """Whichever thread needs the copies first makes them, so that training never depends on the writer thread."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        """`tensors` are all the known ways to reach the memory that is copied late."""
        self._tensors, self._versions = tensors, list[int]()
        self.copies: list[Copy] = []
        self._steps: list[Copy] = []
        self._waits: list[Callable[[], None]] = []
        self._on_devices: list[Copy] = []
        """Their sources must live until they have been read."""
        self._lock = threading.Lock()
        self._failure: Exception | None = None

    def start(self, on_wait: Callable[[float], None]) -> None:
        """Called on the training thread, once the devices are idle. `on_wait` gets the seconds that training waits."""

        def wait() -> None:
            started = time.monotonic()
            self._copy_all()
            on_wait(time.monotonic() - started)

        if self.copies:
            self._begin()
            self._versions = [tensor._version for tensor in self._tensors]
            guard.guard(self._tensors, wait)

    def _begin(self) -> None:
        copies, self.copies = self.copies, []
        self._steps += [step for copy in copies if copy.source.address is not None for step in copy.steps()]
        self._on_devices += [copy for copy in copies if copy.source.address is None]
        for each in devices_of(copy.source for copy in copies):
            own = [copy for copy in self._on_devices if copy.source.holder.device == each]
            self._waits.append(device.beside_training(each, partial(make_all, own)))

    def finish(self) -> None:
        """Returns once the buffers hold the state of the save."""
        self._begin()  # If the save blocks after all.
        self._copy_all()
        if self._failure:
            raise self._failure

    def _copy_all(self) -> None:
        for wait in self._waits:
            wait()
        with self._lock, torch._C.DisableTorchFunctionSubclass():
            try:
                while self._steps:
                    _copy(self._steps[-1])
                    self._steps.pop()  # Only now, in case the training thread is interrupted.
                self._require_unchanged()
            except Exception as error:  # It fails the save, even if the training thread has run into it.
                self._failure = error
            self._steps, self._waits, self._on_devices, self._tensors, self._versions = [], [], [], [], []

    def _require_unchanged(self) -> None:
        if any(tensor._version != version for tensor, version in zip(self._tensors, self._versions, strict=False)):
            raise CheckpointError(_CHANGED)


def _copy(step: Copy) -> None:
    if step.source.has_moved:
        raise CheckpointError(_CHANGED)
    step.make()
    meter.advance()
