"""With its shuffle buffer completed, a `datasets` stream keeps its order and goes on exactly from any state."""

import pickle

import pytest

from accel_ckpt.training.state import shuffle_buffer

datasets = pytest.importorskip("datasets", "5.2")


def table(count=83, first=0):
    return datasets.Dataset.from_dict({"n": range(first, first + count)}).to_iterable_dataset(num_shards=3)


def pairs(rows):
    return {"n": [number for number in rows["n"] for _ in range(2)]}


STREAMS = {
    "tables": lambda: table().shuffle(1, buffer_size=12),
    "rows": lambda: table().map(dict).shuffle(1, buffer_size=7),
    "one shard at a time": lambda: table().shuffle(1, buffer_size=9, max_buffer_input_shards=1),
    "a buffer of one": lambda: table(20).map(dict).shuffle(1, buffer_size=1),
    "a buffer that never fills": lambda: table(20).shuffle(1),
    "batched": lambda: table(41).shuffle(1, buffer_size=8).map(pairs, batched=True, batch_size=5),
    "twice": lambda: table().shuffle(1, buffer_size=8).map(dict).shuffle(2, buffer_size=5),
    "interleaved": lambda: datasets.interleave_datasets(
        [table(41).shuffle(1, buffer_size=8), table(20, 100).shuffle(2, buffer_size=6)],
        probabilities=[0.6, 0.4],
        seed=3,
    ),
}


@pytest.mark.parametrize("name", STREAMS)
def test_any_state_goes_on_with_the_samples_of_an_unhooked_stream(name):
    def build():
        (stream := STREAMS[name]()).set_epoch(1)
        return stream

    expected, stream, states = list(build()), build(), []
    hook = shuffle_buffer.completing()
    for sample, wanted in zip(stream, expected, strict=True):
        assert sample == wanted
        states.append(pickle.dumps(stream.state_dict()))
    for done in range(1, len(expected) + 1, 3):
        (stream := build()).load_state_dict(pickle.loads(states[done - 1]))
        assert list(stream) == expected[done:], done
    del hook
    (stream := build()).load_state_dict(pickle.loads(states[5]))
    assert all(sample in expected for sample in stream)  # The library still takes such a state by itself.
