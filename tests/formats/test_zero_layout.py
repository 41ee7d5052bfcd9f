"""The arithmetic, against flat tensors built the slow and obvious way."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from accel_ckpt.formats.zero.layout import place_apart, place_together
from accel_ckpt.view import LazyTensor, StridedView

numels = st.lists(st.integers(0, 40), min_size=1, max_size=8)
worlds = st.integers(1, 11)


def parameters_of(sizes):
    return [[(index, element) for element in range(size)] for index, size in enumerate(sizes)]


def assert_finds_everything(placements, parameters, flats, data):
    for placement, parameter in zip(placements, parameters, strict=True):
        start = data.draw(st.integers(0, len(parameter)))
        stop = data.draw(st.integers(start, len(parameter)))
        read = [e for rank, offset, _, count in placement.pieces(start, stop) for e in flats[rank][offset:][:count]]
        assert read == parameter[start:stop]
        for rank, flat in enumerate(flats):
            held = [element for element in flat if element in parameter]
            piece = placement.owned_by(rank)
            assert held == (flat[piece.offset :][: piece.count] if piece else [])
            assert held == (parameter[piece.start :][: piece.count] if piece else [])


@given(numels, worlds, st.data())
def test_stage_3_cuts_each_parameter(sizes, world, data):
    parameters, flats = parameters_of(sizes), [[] for _ in range(world)]
    for parameter in parameters:
        padded = parameter + [None] * (-len(parameter) % world)
        for rank in range(world):
            flats[rank] += padded[rank * len(padded) // world : (rank + 1) * len(padded) // world]
    assert_finds_everything(place_apart(sizes, world), parameters, flats, data)


@given(numels, worlds, st.data())
def test_stages_1_and_2_cut_the_joined_group(sizes, world, data):
    gaps = [data.draw(st.integers(0, 7)) for _ in sizes]
    parameters = parameters_of(sizes)
    joined = [element for parameter, gap in zip(parameters, gaps, strict=True) for element in parameter + [None] * gap]
    joined += [None] * (-len(joined) % (2 * world))
    run = len(joined) // world
    flats = [joined[rank * run :][:run] for rank in range(world)]
    assert_finds_everything(place_together(sizes, run, gaps), parameters, flats, data)


class InMemory(LazyTensor):
    def __init__(self, flat):
        super().__init__(flat.shape, flat.dtype)
        self.flat = flat

    def fill(self, start, out):
        out[:] = self.flat[start : start + out.size]


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 9)), max_size=4), st.integers(0, 5), st.data())
def test_a_window_reads_any_range_as_numpy_strides_it(dimensions, offset, data):
    shape, strides = tuple(size for size, _ in dimensions), tuple(stride for _, stride in dimensions)
    storage = np.arange(200, dtype=np.int32)
    expected = np.lib.stride_tricks.as_strided(storage[offset:], shape, [4 * stride for stride in strides]).flatten()
    start = data.draw(st.integers(0, expected.size))
    stop = data.draw(st.integers(start, expected.size))
    assert (
        StridedView(InMemory(storage), offset, shape, strides).read(start, stop).tolist()
        == expected[start:stop].tolist()
    )
