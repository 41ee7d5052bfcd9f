"""Reads a rank's part of a saved tensor into the live one."""

import torch

from accel_ckpt.dtypes import Array
from accel_ckpt.export.hf.torch_tensors import numpy_dtype
from accel_ckpt.tiles import part_of
from accel_ckpt.training.passes import reading
from accel_ckpt.training.state.digests import Span, source_of
from accel_ckpt.view import LazyTensor, cast


def fill(span: Span, whole: LazyTensor) -> None:
    """Its values are cast to the span's type."""
    dtype = numpy_dtype(span.holder.dtype)
    saved = cast(part_of(whole, span.placement), dtype)

    def read(start: int, out: Array) -> None:
        saved.fill(span.start + start // dtype.itemsize, out.view(dtype))

    reading.fill(source_of(span), read)
    torch.autograd.graph.increment_version(span.holder)
