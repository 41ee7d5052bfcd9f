"""Digests of live tensors that do not depend on their sharding: the CRC-32 of each one's bytes in row-major order.

A CRC is linear, so each rank digests its own span where it lies, and the spans' digests add up to the tensor's.
"""

import math
from collections.abc import Sequence
from enum import Enum, auto
from functools import lru_cache
from operator import add, lt, sub
from typing import NamedTuple

import torch
from zlib_ng import zlib_ng

from accel_ckpt.cores import own_cores
from accel_ckpt.export.hf.torch_tensors import dtype_name
from accel_ckpt.store.manifest import Health
from accel_ckpt.tiles import Placement, blocks_in, index_of
from accel_ckpt.training.passes import sources
from accel_ckpt.training.passes.sources import Source
from accel_ckpt.training.passes.tallies import Ledger
from accel_ckpt.view import Shape

_ONES = 0xFFFFFFFF
_PADDED_ELEMENTS = 1 << 20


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


def source_of(span: Span) -> Source:
    return sources.of_tensor(span.holder, span.offset, span.count)


def _rounding(span: Span, source: Source) -> torch.dtype | None:
    return None if span.dtype == source.dtype else span.dtype


def expect(span: Span, source: Source, ledger: Ledger) -> None:
    """Has it digested on its way to a file, if it goes there."""
    ledger.expect(source, _rounding(span, source))


def measure(span: Span) -> Part:
    return measure_all([span])[0][0]


def measure_all(
    spans: Sequence[Span], ledger: Ledger | None = None, held: Sequence[Source] | None = None
) -> list[tuple[Part, Health]]:
    """`held` has their bytes, if the live tensors are not to be read."""
    pairs = list(zip(spans, held or map(source_of, spans), strict=True))
    tallies = (ledger or Ledger(own_cores())).tallies_of([(source, _rounding(span, source)) for span, source in pairs])
    found = []
    for (span, source), tally in zip(pairs, tallies, strict=True):
        if span.placement:
            part = _measure_boxes(span._replace(holder=source.flat(), offset=0), span.placement)
        else:
            dtype = span.dtype or source.dtype
            crc = tally.crc if dtype is source.dtype else tally.rounded_crc
            part = _part(span, dtype, crc ^ _crc_of_zeros(span.count * dtype.itemsize))
        found.append((part, tally.health))
    return found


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
    step = max(_PADDED_ELEMENTS // stride, 1)
    padded = torch.zeros(min(step, len(box)), stride, dtype=span.dtype or box.dtype, device="cpu")
    for index, rows in enumerate(box.split(step)):
        padded[: len(rows), : box.shape[1]] = rows
        used = padded.view(-1)[: (len(rows) - 1) * stride + box.shape[1]]
        crc ^= measure(Span(used, 0, len(used), start + index * step * stride, span.whole_numel)).crc
    return crc


def _name_of(span: Span) -> str:
    return dtype_name(span.dtype or span.holder.dtype)


def part_of(span: Span, linear_crc: int) -> Part:
    return _part(span, span.dtype or span.holder.dtype, linear_crc)


def _part(span: Span, dtype: torch.dtype, linear_crc: int) -> Part:
    crc = _shifted(linear_crc, (span.numel - span.start - span.count) * dtype.itemsize)
    return Part(dtype_name(dtype), span.numel, span.start, span.count, crc)


def linear_crc(content: bytes | memoryview, before: int = 0) -> int:
    """The CRC without its two inversions, which makes it zero for zeros."""
    return zlib_ng.crc32(content, before ^ _ONES) ^ _ONES


def _shifted(crc: int, count: int) -> int:
    """As if `count` zero bytes followed."""
    return zlib_ng.crc32_combine(crc, 0, count) if crc and count else crc


def of_zeros(dtype: str, numel: int) -> Digest:
    return Digest(dtype, numel, _crc_of_zeros(numel * getattr(torch, dtype).itemsize))


@lru_cache(maxsize=4096)
def _crc_of_zeros(size: int) -> int:
    return _shifted(_ONES, size) ^ _ONES


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its bytes are its value: it is not sparse, quantized by torch, a wrapper or without data."""
    if not _has_own_bytes(type(tensor)):
        return False
    return tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)


@lru_cache(maxsize=256)
def _has_own_bytes(kind: type[torch.Tensor]) -> bool:
    is_wrapper = kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or hasattr(kind, "__tensor_flatten__")
    return not (is_wrapper or issubclass(kind, torch.nn.UninitializedParameter | torch.nn.UninitializedBuffer))
