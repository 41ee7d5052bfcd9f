"""Between torch's tensors and the view's, which are numpy arrays."""

from functools import cache, cached_property

import numpy as np
import torch

from accel_ckpt.dtypes import BY_NAME, Array, DType, name_of, opaque
from accel_ckpt.errors import UnsupportedError
from accel_ckpt.view import LazyTensor


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def numpy_dtype(dtype: torch.dtype) -> DType:
    name = dtype_name(dtype)
    if name not in BY_NAME:
        raise UnsupportedError(f"Tensors of type {dtype} cannot be read or written without torch.")
    return BY_NAME[name]


def to_torch(array: Array) -> torch.Tensor:
    dtype: torch.dtype = getattr(torch, name_of(array.dtype))
    if not array.size:
        return torch.empty(array.shape, dtype=dtype)
    return torch.from_numpy(array.reshape(-1).view(np.uint8)).view(dtype).reshape(array.shape)


class LiveTensor(LazyTensor):
    """A torch tensor, on any device, behind the view's interface. One that numpy cannot hold fails only if read."""

    def __init__(self, tensor: torch.Tensor) -> None:
        name = dtype_name(tensor.dtype)
        super().__init__(tensor.shape, BY_NAME.get(name, opaque(name)))
        self._tensor = tensor

    @cached_property
    def _flat(self) -> torch.Tensor:
        return self._tensor.detach().reshape(-1)

    def fill(self, start: int, out: Array) -> None:
        to_torch(out.view(numpy_dtype(self._tensor.dtype))).copy_(self._flat[start : start + out.size])
