"""Boxes of a tensor, against plain indexing."""

from itertools import pairwise, product
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from accel_ckpt import tiles
from accel_ckpt.export.hf.torch_tensors import LiveTensor
from accel_ckpt.tiles import Box, Placement
from accel_ckpt.training.state import digests
from accel_ckpt.training.state.digests import Span
from accel_ckpt.training.state.values import of_value
from tests.training.state.test_digests import combine


@st.composite
def split_tensors(draw):
    """A tensor, and two ranks' parts: each has every other slab along one axis, as fused projections are split."""
    shape = tuple(draw(st.lists(st.integers(2, 6), min_size=1, max_size=3)))
    whole, axis = torch.arange(torch.Size(shape).numel(), dtype=torch.float32).view(shape), draw(st.integers(0, 2))
    axis %= len(shape)
    edges = sorted({0, shape[axis], *draw(st.sets(st.integers(1, shape[axis] - 1), min_size=1))})
    parts = []
    for rank in (0, 1):
        slabs, boxes, at = list(pairwise(edges))[rank::2], [], 0
        for low, high in slabs:
            corner = [tuple(n if a == axis else 0 for a in range(len(shape))) for n in (low, at)]
            boxes.append(Box(tuple(whole.narrow(axis, low, high - low).shape), *corner))
            at += high - low
        part = torch.cat([whole.narrow(axis, low, high - low) for low, high in slabs], axis)
        parts.append((part, Placement(shape, tuple(part.shape), tuple(boxes))))
    return whole, parts


@pytest.mark.parametrize("block", [8, 1 << 20])
@given(split_tensors(), st.data())
def test_the_whole_its_parts_and_their_digests(block, split, data):
    whole, parts = split
    start, stop = sorted(data.draw(st.tuples(*[st.integers(0, whole.numel())] * 2)))
    with mock.patch.object(tiles, "BLOCK", block):
        joined = tiles.joined([(LiveTensor(part), placement) for part, placement in parts * 2])
        assert joined.read(start, stop).tolist() == whole.view(-1)[start:stop].tolist()
        for part, placement in parts:
            assert tiles.part_of(LiveTensor(whole), placement).numpy().tolist() == part.tolist()
    spans = []
    for (part, placement), _ in product(parts, range(2)):  # ZeRO cuts each part once more, and it has a replica.
        cut = start % part.numel()
        for low, high in ((0, cut), (cut, part.numel())):
            spans.append(Span(part, low, high - low, low, part.numel(), placement=placement))
    assert combine(map(digests.measure, spans)) == {of_value(whole)}
    assert combine(map(digests.measure, spans[:4])) == set()
