"""Digests, against the standard library's CRC-32 of the whole tensor."""

import random
import zlib
from itertools import product
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from accel_ckpt.formats.meshes import Cut, placement_of
from accel_ckpt.training.state import digests
from accel_ckpt.training.state.digests import Sharing, Span
from accel_ckpt.training.state.sums import Sum
from accel_ckpt.training.state.values import of_value


def combine(parts):
    return Sum().plus(Sum(tuple(box for part in parts for box in Sum.of(part).boxes))).digests()


def crc_of(tensor):
    return zlib.crc32(tensor.contiguous().view(-1).view(torch.uint8).numpy().tobytes())


def cut(tensor, edges):
    """Each span lies in a holder of its own, behind two other elements."""
    flat = tensor.view(-1)
    ends = [0, *sorted(edges), len(flat)]
    for start, stop in zip(ends, ends[1:], strict=False):  # noqa: RUF007
        yield Span(torch.cat([flat[:2].new_ones(2), flat[start:stop]]), 2, stop - start, start, len(flat))


@given(st.integers(1, 300), st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.uint8]), st.data())
def test_a_digest_does_not_depend_on_where_the_tensor_is_cut(numel, dtype, data):
    tensor = (torch.rand(numel, generator=torch.Generator().manual_seed(numel)) * 200).to(dtype)
    parts = list(map(digests.measure, cut(tensor, data.draw(st.lists(st.integers(0, numel), max_size=5)))))
    (digest,) = combine(data.draw(st.permutations(parts * 2)))
    assert digest == (str(dtype).removeprefix("torch."), numel, crc_of(tensor))


def test_swapped_missing_and_unequal_spans_show():
    tensor = torch.arange(12.0)
    first, second = cut(tensor, [6])
    parts = [digests.measure(first), digests.measure(second)]
    (right,) = combine(parts)
    swapped = [digests.measure(first._replace(start=6)), digests.measure(second._replace(start=0))]
    assert combine(swapped) - {right}
    assert combine(parts[:1]) == set()
    assert len(combine([*parts, swapped[0]])) == 2


@given(st.integers(1, 4), st.integers(1, 3), st.integers(1, 3), st.booleans(), st.booleans())
def test_parts_add_up_on_their_way_through_the_ranks(shards, columns, replicas, replicas_adjoin, one_differs):
    """Ranks form a mesh of replicas, rows and columns, and each passes on what it has heard."""
    tensor = torch.arange(12.0 * 6).view(12, 6)
    mesh = list(product(range(replicas), range(shards), range(columns)))
    total, most = Sum(), 0
    for replica, row, column in sorted(mesh, key=lambda place: place[1:] if replicas_adjoin else place):
        placement = placement_of((12, 6), [Cut(0, shards, row, 1), Cut(1, columns, column, 1)])
        held = tensor.chunk(shards)[row].chunk(columns, 1)[column] + (
            one_differs and (replica, row, column) == (1, 0, 0)
        )
        total = total.plus(Sum.of(digests.measure(Span.whole(held, Sharing.SHARD)._replace(placement=placement))))
        most = max(most, len(total.boxes))
    assert of_value(tensor) in total.digests()
    assert (len(total.digests()) > 1) == (one_differs and replicas > 1)
    assert most <= 2 * replicas + 1


def test_rounding_and_strides():
    tensor = torch.randn(700, 400, generator=torch.Generator().manual_seed(0))
    (rounded,) = combine([digests.measure(Span.whole(tensor)._replace(dtype=torch.bfloat16))])
    assert rounded.crc == crc_of(tensor.bfloat16())
    assert of_value(tensor.T).crc == crc_of(tensor.T)
    assert of_value(torch.zeros(5)) == digests.of_zeros("float32", 5)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_a_digest_is_the_same_on_a_gpu():
    tensor = torch.randn(20_000_003, generator=torch.Generator().manual_seed(0))
    assert of_value(tensor.cuda()).crc == crc_of(tensor)


def test_objects_are_digested_by_value():
    def state(seed=0, count=1):
        return {"rng": random.Random(seed), "seen": {"b", "a"}, "mean": [torch.ones(2) * count], "of": print}

    assert of_value(state()) == of_value(dict(reversed(state().items())))
    assert len({of_value(value) for value in (state(), state(seed=1), state(count=2))}) == 3


class Attributes(dict):
    __getattr__ = dict.get


def test_dicts_with_attributes_and_objects_that_all_know_each_other_are_digested():
    assert of_value(Attributes(a=1)) != of_value(Attributes(a=2))
    peers = [SimpleNamespace(number=number) for number in range(20)]
    for peer in peers:
        peer.others = list(peers)
    before = of_value(peers)
    peers[-1].number = 0
    assert of_value(peers) != before


def test_a_cycle_is_digested_alike_wherever_it_is_entered():
    first, second = {"number": 1}, {"number": 2}
    first["other"], second["other"] = second, first
    assert of_value({"a": first, "b": second}) == of_value({"b": second, "a": first})


def test_neither_depth_nor_sharing_counts():
    deep = inner = [0]
    for _ in range(5000):
        deep = [deep, deep]
    before = of_value(deep)
    inner[0] = 1
    assert of_value(deep) != before
    assert of_value([inner, inner]) == of_value([[1], [1]])


def test_the_digest_that_release_0_2_recorded_still_matches():
    state = {"a": {"b": [1, 2.5, None, "x"]}, "seen": {3, 4}, "mean": torch.ones(2), "rng": random.Random(0)}
    recorded = digests.Digest("object", 0, 1649422912)
    assert of_value(state, like=recorded) == recorded
