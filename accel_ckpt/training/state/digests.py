"""Digests of live tensors that do not depend on their sharding: the CRC-32 of each one's bytes in row-major order.

A CRC is linear, so each rank digests its own span where it lies, and the spans' digests add up to the tensor's.
"""

import math
from enum import Enum, auto
from operator import add, lt, sub
from typing import NamedTuple

import torch
from zlib_ng import zlib_ng

from accel_ckpt import meter
from accel_ckpt.export.hf.torch_tensors import dtype_name
from accel_ckpt.tiles import Placement, blocks_in, index_of
from accel_ckpt.view import Shape

_ONES = 0xFFFFFFFF
_HOST_ELEMENTS, _DEVICE_ELEMENTS = 1 << 17, 1 << 24
"""Taken at a time: on the host, few enough to stay in the cache after a cast; on a device, enough to fill it."""
_DEGREE, _GAPS = 300, (145, 183, 211, 300)
"""x^300 + x^155 + x^117 + x^89 + 1 is a multiple of CRC-32's polynomial, and so is each of its squares."""
_REMAINDER = 2 * _DEGREE * 8


class Sharing(Enum):
    SHARD = auto()
    """The ranks' spans together make up the tensor."""
    REPLICA = auto()
    """Every rank has the whole."""
    OWN = auto()
    """It has a meaning only on this rank, in a job of this shape."""


class Span(NamedTuple):
    """`count` elements that lie at `offset` in `holder`, and at `start` in a tensor of `numel` elements."""

    holder: torch.Tensor
    offset: int
    count: int  # type: ignore[assignment]
    start: int
    numel: int
    sharing: Sharing = Sharing.SHARD
    dtype: torch.dtype | None = None
    """What to round them to first."""
    placement: Placement | None = None
    """Given if that tensor of `numel` elements is itself boxes of a larger one, as under tensor parallelism."""

    @property
    def whole_numel(self) -> int:
        return math.prod(self.placement.whole) if self.placement else self.numel

    def whole_name(self, name: str) -> str:
        return (self.placement and self.placement.name) or name

    @classmethod
    def whole(cls, tensor: torch.Tensor, sharing: Sharing = Sharing.REPLICA) -> "Span":
        return cls(tensor, 0, tensor.numel(), 0, tensor.numel(), sharing)

    def elements(self) -> torch.Tensor:
        """Writing to these changes the tensor."""
        holder = self.holder.detach()
        return holder if self.count == holder.numel() else holder.view(-1)[self.offset :][: self.count]


class Digest(NamedTuple):
    dtype: str
    numel: int
    crc: int


class Part(NamedTuple):
    """A span's share of its tensor's digest."""

    dtype: str
    numel: int
    start: int
    count: int  # type: ignore[assignment]
    crc: int
    boxes: tuple[tuple[Shape, Shape, int], ...] = ()
    """For a span that is not one range of its tensor: the corner, the shape and the `crc` of each box in it."""


def measure(span: Span) -> Part:
    if span.placement:
        return _measure_boxes(span, span.placement)
    flat, dtype = span.elements().reshape(-1), span.dtype or span.holder.dtype
    step, crc = _HOST_ELEMENTS if flat.is_cpu else _DEVICE_ELEMENTS, 0
    for chunk in flat.split(step) if dtype != flat.dtype or not flat.is_cpu else [flat]:
        if chunk.numel():
            dense = chunk.to(dtype).resolve_conj().resolve_neg().contiguous()
            content = dense.as_strided(dense.shape, [1]).view(torch.uint8)  # One element is dense at any stride.
            crc = _shifted(crc, len(content)) ^ _linear(content)
            meter.advance()
    return part_of(span, crc)


def _measure_boxes(span: Span, placement: Placement) -> Part:
    flat, found = span.elements().reshape(-1), []
    for corner, shape in blocks_in(placement.part, span.start, span.start + span.count):
        block = flat[index_of(corner, placement.part) - span.start :][: math.prod(shape)].view(shape)
        for box in placement.boxes:
            low = tuple(map(max, corner, box.in_part))
            high = tuple(map(min, map(add, corner, shape), map(add, box.in_part, box.shape)))
            if all(map(lt, low, high)):
                held = block[tuple(map(slice, map(sub, low, corner), map(sub, high, corner)))]
                in_whole = tuple(map(add, box.in_whole, map(sub, low, box.in_part)))
                crc = _crc_of_box(held, index_of(in_whole, placement.whole), placement.whole, span)
                found.append((in_whole, tuple(held.shape), crc))
    return Part(_name_of(span), span.whole_numel, 0, 0, 0, tuple(found))


def _crc_of_box(box: torch.Tensor, start: int, whole: Shape, span: Span) -> int:
    """As if the rest of the tensor were zeros. Rows with gaps between them are padded, a few at a time."""
    if box.dim() > 1 and box.shape[-1] == whole[-1]:
        return _crc_of_box(box.flatten(-2), start, (*whole[:-2], whole[-2] * whole[-1]), span)
    if box.dim() <= 1:
        return measure(Span(box, 0, box.numel(), start, span.whole_numel, dtype=span.dtype)).crc
    crc, stride = 0, math.prod(whole[1:])
    if box.dim() > 2 or len(box) == 1:
        for index, row in enumerate(box):
            crc ^= _crc_of_box(row, start + index * stride, whole[1:], span)
        return crc
    step = max((_HOST_ELEMENTS if box.is_cpu else _DEVICE_ELEMENTS) // stride, 1)
    padded = torch.zeros(min(step, len(box)), stride, dtype=span.dtype or box.dtype, device=box.device)
    for index, rows in enumerate(box.split(step)):
        padded[: len(rows), : box.shape[1]] = rows
        used = padded.view(-1)[: (len(rows) - 1) * stride + box.shape[1]]
        crc ^= measure(Span(used, 0, len(used), start + index * step * stride, span.whole_numel)).crc
    return crc


def _name_of(span: Span) -> str:
    return dtype_name(span.dtype or span.holder.dtype)


def part_of(span: Span, linear_crc: int) -> Part:
    dtype = span.dtype or span.holder.dtype
    crc = _shifted(linear_crc, (span.numel - span.start - span.count) * dtype.itemsize)
    return Part(_name_of(span), span.numel, span.start, span.count, crc)


def linear_crc(content: bytes | memoryview, before: int = 0) -> int:
    """The CRC without its two inversions, which makes it zero for zeros."""
    return zlib_ng.crc32(content, before ^ _ONES) ^ _ONES


def _linear(content: torch.Tensor) -> int:
    return linear_crc((content if content.is_cpu else fold(content).cpu()).numpy().data)


def fold(content: torch.Tensor) -> torch.Tensor:
    """A few kilobytes with the linear CRC of all these bytes, by exclusive-or alone, on the device that has them."""
    rest = content.clone()
    while (length := len(rest)) > _REMAINDER:
        scale = 1 << ((length - 1) // _DEGREE).bit_length() - 1
        head = rest[: min(length - _DEGREE * scale, _GAPS[0] * scale)]
        for gap in _GAPS:
            rest[gap * scale :][: len(head)] ^= head
        rest = rest[len(head) :]
    return rest


def _shifted(crc: int, count: int) -> int:
    """As if `count` zero bytes followed."""
    return zlib_ng.crc32_combine(crc, 0, count) if crc and count else crc


def of_zeros(dtype: str, numel: int) -> Digest:
    return Digest(dtype, numel, _shifted(_ONES, numel * getattr(torch, dtype).itemsize) ^ _ONES)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its bytes are its value: it is not sparse, quantized by torch, a wrapper or without data."""
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_quantized or tensor.layout != torch.strided:
        return False
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return not (tensor.is_nested or is_wrapper or hasattr(tensor, "__tensor_flatten__"))
