"""Between torch's tensors and the view's, which are numpy arrays."""

import numpy as np
import torch

from accel_ckpt.dtypes import BY_NAME, Array, DType, name_of
from accel_ckpt.errors import UnsupportedError
from accel_ckpt.view import LazyTensor


def numpy_dtype(dtype: torch.dtype) -> DType:
    name = str(dtype).removeprefix("torch.")
    if name not in BY_NAME:
        raise UnsupportedError(f"Tensors of type {dtype} cannot be read or written without torch.")
    return BY_NAME[name]


def to_torch(array: Array) -> torch.Tensor:
    dtype: torch.dtype = getattr(torch, name_of(array.dtype))
    if not array.size:
        return torch.empty(array.shape, dtype=dtype)
    return torch.from_numpy(array.reshape(-1).view(np.uint8)).view(dtype).reshape(array.shape)


class LiveTensor(LazyTensor):
    """A torch tensor, on any device, behind the view's interface."""

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__(tensor.shape, numpy_dtype(tensor.dtype))
        self._flat = tensor.detach().reshape(-1)

    def fill(self, start: int, out: Array) -> None:
        to_torch(out).copy_(self._flat[start : start + out.size])
