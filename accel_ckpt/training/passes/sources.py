"""Where the bytes lie that go into a file, a snapshot or a digest."""

import ctypes
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from accel_ckpt.dtypes import Array
from accel_ckpt.training.passes import device

SourceKey = tuple[object, int, int, torch.dtype]
"""A source's first four fields. They are equal for the same bytes of the live state, and for a snapshot's copy."""


class Source(NamedTuple):
    """A range of bytes, in the live state or in a snapshot."""

    storage: object
    """Identifies the live storage, without keeping it alive. Unlike an address, it is never reused for another."""
    start: int
    size: int
    dtype: torch.dtype
    address: int | None
    """Of the first byte, if the bytes are contiguous in host memory. None if torch has to fetch them from `holder`."""
    holder: Any
    """Keeps that memory alive. Without an address, it is a tensor of just these bytes: on a device, or strided."""

    @property
    def key(self) -> SourceKey:
        return self[:4]

    @property
    def has_moved(self) -> bool:
        """Whether its storage has since been freed, resized or put into shared memory."""
        return isinstance(self.holder, torch.UntypedStorage) and self.holder.data_ptr() + self.start != self.address

    def refreshed(self) -> "Source":
        """The same bytes at their present address. Raises if they have been freed."""
        return _in_storage(self.holder, self.start, self.size, self.dtype) if self.has_moved else self

    def copy_to(self, buffer: Array, address: int, at: int, start: int, size: int) -> None:
        """Copies `size` bytes from `start` to `buffer[at:]`. `address` is the buffer's, which numpy is slow to give.

        Bytes from a device have arrived only after a `fence`.
        """
        if self.address is None:
            device.copy_out(self.holder, start, buffer[at : at + size])
        else:
            ctypes.memmove(address + at, self.address + start, size)

    def as_array(self) -> Array:
        """A view of the bytes at its address. The source must outlive the view."""
        assert self.address is not None
        if not self.size:
            return np.empty(0, np.uint8)
        return np.frombuffer(memoryview((ctypes.c_char * self.size).from_address(self.address)), np.uint8)

    def flat(self) -> torch.Tensor:
        """Its elements, as a flat tensor. The source must outlive that."""
        if not self.size:
            return torch.empty(0, dtype=self.dtype, device="cpu")
        if self.address is not None:
            return torch.from_numpy(self.refreshed().as_array()).view(self.dtype)
        elements: torch.Tensor = self.holder.resolve_conj().resolve_neg().reshape(-1)
        return elements.view(self.dtype)


def identity_of(storage: torch.UntypedStorage) -> object:
    identity = weakref.ref(storage)
    hash(identity)  # A weak reference caches its hash, which it could not compute once the storage has gone.
    return identity


def of_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> Source:
    return _in_storage(storage, 0, storage.nbytes() // dtype.itemsize * dtype.itemsize, dtype)


def of_tensor(tensor: torch.Tensor, offset: int = 0, count: int | None = None) -> Source:
    """Its values in row-major order, or `count` of them from `offset` on."""
    width = tensor.element_size()
    size = tensor.nbytes if count is None else count * width
    if tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        start = (int(tensor.storage_offset()) + offset) * width
        return _in_storage(tensor.untyped_storage(), start, size, tensor.dtype)
    elements = tensor.detach()
    if size < tensor.nbytes:
        elements = elements.view(-1)[offset:][:count]
    return Source(object(), 0, size, tensor.dtype, None, elements)


def _in_storage(storage: torch.UntypedStorage, start: int, size: int, dtype: torch.dtype) -> Source:
    if size and start + size > storage.nbytes():
        raise RuntimeError("a tensor's memory has been freed, as offloading does")
    if device.is_host(storage.device):
        return Source(identity_of(storage), start, size, dtype, storage.data_ptr() + start, storage)
    content = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)[start : start + size]
    return Source(identity_of(storage), start, size, dtype, None, content)


def of_bytes(content: bytes) -> Source:
    array = np.frombuffer(content, np.uint8)
    return Source(None, 0, array.size, torch.uint8, array.ctypes.data, array)


def devices_of(sources: Iterable[Source]) -> set[torch.device]:
    """The devices from which torch has to fetch some of these. For a strided tensor that may be the CPU."""
    return {source.holder.device for source in sources if source.size and source.address is None}
