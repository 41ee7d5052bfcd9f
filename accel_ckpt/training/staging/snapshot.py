"""Copies of training state in host memory, for a save that goes on while training changes the original."""

import io
import pickle
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor._dtensor_spec import DTensorSpec

from accel_ckpt.training.staging.memory import Need, new_buffer


class NoRoom(Exception):
    pass


class Snapshots:
    """Keeps its buffers from one save to the next: filling new memory takes five times as long as the copy."""

    def __init__(self) -> None:
        self._spare: dict[tuple[int, bool], list[torch.Tensor]] = defaultdict(list)
        self._taken: list[tuple[tuple[int, bool], torch.Tensor]] = []
        self._copies: dict[object, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}
        self._allowance = self._last_size = 0

    def need(self, least: int) -> Need:
        """`least` is what the backends are sure to save. The last snapshot tells what comes on top."""
        held = sum(buffer.nbytes for _, buffer in self._taken) + sum(map(_bytes_in, self._spare.values()))
        return Need.here(max(least, self._last_size), held)

    def begin(self, allowance: int) -> None:
        """It may allocate so many more bytes. The last save must have ended."""
        for kind, buffer in self._taken:
            self._spare[kind].append(buffer)
        self._taken, self._copies = [], {}  # An interrupt may have kept the last save from its `end`.
        self._allowance, self._last_size = allowance, 0

    def free(self) -> None:
        """Memory that is too short for a snapshot is better left to training."""
        self._taken, self._copies = [], {}
        self._spare.clear()

    def end(self) -> None:
        """Returns once all copies have arrived, and lets go of the originals and of unused buffers."""
        for device in {original.device for original, _ in self._copies.values() if original.device.type != "cpu"}:
            torch.get_device_module(device).synchronize(device)
        self._copies.clear()
        self._spare.clear()

    def take(self, state: Any) -> Callable[[], Any]:
        """Pickles all but the storages, as torch.save does, so that ties, views and any object survive."""
        shared: list[Any] = []

        def persistent_id(value: Any) -> int | None:
            if isinstance(value, torch.storage.TypedStorage):
                copy = self._copy(value._untyped_storage)
                shared.append(torch.storage.TypedStorage(wrap_storage=copy, dtype=value.dtype, _internal=True))
            elif isinstance(value, torch.UntypedStorage):
                shared.append(
                    torch.storage.TypedStorage(wrap_storage=self._copy(value), dtype=torch.uint8, _internal=True)
                )
            elif isinstance(value, DTensorSpec):  # Immutable, and it holds process groups.
                shared.append(value)
            else:
                return None
            return len(shared) - 1

        stream = io.BytesIO()
        type("Pickler", (pickle.Pickler,), {"persistent_id": staticmethod(persistent_id)})(stream).dump(state)
        loader = type("Unpickler", (pickle.Unpickler,), {"persistent_load": staticmethod(shared.__getitem__)})
        return lambda: loader(io.BytesIO(stream.getvalue())).load()

    def copy_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        storage = tensor.untyped_storage()
        if (found := self._copies.get((storage.device, storage.data_ptr(), storage.nbytes()))) is None:
            return None
        empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
        return empty.set_(found[1], tensor.storage_offset(), tensor.shape, tensor.stride())

    def _copy(self, storage: torch.UntypedStorage) -> torch.UntypedStorage:
        if not storage.nbytes() or storage.device.type == "meta":
            return storage
        if (key := (storage.device, storage.data_ptr(), storage.nbytes())) not in self._copies:
            kind = (storage.nbytes(), storage.device.type == "cuda")
            self._last_size += storage.nbytes()
            buffer = self._spare[kind].pop() if self._spare[kind] else self._allocate(kind[0], storage.device)
            self._taken.append((kind, buffer))
            buffer.copy_(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage), non_blocking=True)
            self._copies[key] = storage, buffer.untyped_storage()  # Holding the original keeps its address unique.
        return self._copies[key][1]

    def _allocate(self, size: int, device: torch.device) -> torch.Tensor:
        self._allowance -= size
        if self._allowance < 0:
            raise NoRoom
        try:
            return new_buffer(size, device)
        except OSError as error:  # Such as a limit on the address space.
            raise NoRoom from error


def _bytes_in(buffers: list[torch.Tensor]) -> int:
    return sum(buffer.nbytes for buffer in buffers)
