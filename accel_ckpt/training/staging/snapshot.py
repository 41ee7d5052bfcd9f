"""Copies of training state in host memory, for a save that goes on while training changes the original."""

import io
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.distributed.tensor._dtensor_spec import DTensorSpec

from accel_ckpt.training.staging.buffers import Buffers
from accel_ckpt.training.staging.memory import Need, copy_bytes
from accel_ckpt.training.staging.overlap import Overlap

MemoryAddress: TypeAlias = tuple[torch.device, int, int]


def address_of(storage: torch.UntypedStorage) -> MemoryAddress:
    return storage.device, storage.data_ptr(), storage.nbytes()


class Late(NamedTuple):
    """What may be copied after the save has returned."""

    addresses: set[MemoryAddress]
    tensors: list[torch.Tensor]
    """All the known ways to reach that memory."""


class Snapshots:
    """One at a time."""

    def __init__(self) -> None:
        self.buffers = Buffers()
        self._copies: dict[MemoryAddress, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}
        self._late: set[MemoryAddress] = set()
        self.overlap = Overlap([])
        self._last_size = 0

    def need(self, least: int) -> Need:
        """`least` is what the backends are sure to save. The last snapshot tells what comes on top."""
        return Need.here(max(least, self._last_size), self.buffers.held())

    def begin(self, allowance: int, late: Late | None = None) -> None:
        """It may allocate so many more bytes. The last save must have ended."""
        self.buffers.take_back(allowance)
        self._copies, self._last_size = {}, 0  # An interrupt may have kept the last save from its `end`.
        self._late, self.overlap = (late.addresses, Overlap(late.tensors)) if late else (set(), Overlap([]))

    def free(self) -> None:
        """Memory that is too short for a snapshot is better left to training."""
        self._copies = {}
        self.buffers.free()

    def end(self) -> None:
        """Returns once all but the late copies have arrived, and lets go of the originals and of unused buffers."""
        for device in {device for device, *_ in self._copies if device.type != "cpu"}:
            torch.get_device_module(device).synchronize(device)
        self._copies.clear()
        self.buffers.free_spare()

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

        def recall() -> Any:
            copy = loader(io.BytesIO(stream.getvalue())).load()
            torch._utils._validate_loaded_sparse_tensors()  # As torch.load does. Until then, torch holds on to them.
            return copy

        return recall

    def copy_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        storage = tensor.untyped_storage()
        if (found := self._copies.get(address_of(storage))) is None:
            return None
        empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
        return empty.set_(found[1], tensor.storage_offset(), tensor.shape, tensor.stride())

    def _copy(self, storage: torch.UntypedStorage) -> torch.UntypedStorage:
        if not storage.nbytes() or storage.device.type == "meta":
            return storage
        if (key := address_of(storage)) not in self._copies:
            self._last_size += storage.nbytes()
            buffer = self.buffers.take(storage.nbytes(), storage.device)
            source = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            self.overlap.add(source, buffer) if key in self._late else copy_bytes(source, buffer, non_blocking=True)
            self._copies[key] = storage, buffer.untyped_storage()  # Holding the original keeps its address unique.
        return self._copies[key][1]
