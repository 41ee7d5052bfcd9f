"""Completes the state of a `datasets` stream, which leaves out its shuffle buffer.

The buffer's samples are not saved. The library's own shuffle runs on samples that carry a label, which shows the
oldest one that is still inside. A resume reads the source again from there, with stand-ins for what the buffer held
then. The order does not depend on the samples, so the stand-ins have all left when the saved place is reached.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy, deepcopy
from itertools import islice
from typing import Any

import numpy as np

from accel_ckpt import versions
from accel_ckpt.hooks.attributes import intercepted, patched
from accel_ckpt.hooks.lifetime import Hook, shared

_SLOT = "type"
"""The key of a state that takes our part. The library refuses a key that it does not know, and never reads this one."""
_COLUMN = "accel_ckpt.mark"
_STAND_IN = -1


def completing() -> Hook | None:
    """In this process and its forks, for as long as the hook is kept."""
    module = sys.modules.get("datasets.iterable_dataset")
    if module is None or not versions.knows_shuffle_buffer():
        return None
    return shared(_hooked, module.IterableDataset, module.BufferShuffledExamplesIterable)


@contextmanager
def _hooked(dataset: type, shuffle: type) -> Iterator[None]:
    with (
        intercepted(dataset, "_iter_pytorch", _in_a_worker),
        intercepted(shuffle, "__iter__", _shuffled),
        intercepted(shuffle, "_iter_arrow", _shuffled),
    ):
        yield


def _in_a_worker(dataset: Any, stock: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    """The library first loads a worker's state into the whole stream, and raises if that has more shards."""
    prepare, samples = dataset._prepare_ex_iterable_for_iteration, stock()

    def prepare_without_state() -> Any:
        with patched(dataset, _starting_state_dict=None):
            return prepare()

    with patched(dataset, _prepare_ex_iterable_for_iteration=prepare_without_state):
        first = list(islice(samples, 1))
    yield from first
    yield from samples


def _shuffled(node: Any, stock: Any) -> Iterator[Any]:
    if _SLOT not in (node._state_dict or ()):
        yield from stock()
        return
    buffer, labelled = _Buffer(node), copy(node)
    labelled.ex_iterable, labelled.generator = buffer, _Uncopied(buffer.generator)
    unlabel = buffer.unlabel_table if stock.__name__ == "_iter_arrow" else buffer.unlabel_sample
    for output in stock.__func__(labelled):
        output = unlabel(output)
        if buffer.note_output():
            yield output


class _Uncopied:
    """The shuffle draws from a deep copy of its generator, whose state we need."""

    def __init__(self, generator: np.random.Generator) -> None:
        self._generator = generator

    def __deepcopy__(self, _: object) -> np.random.Generator:
        return self._generator


class _Buffer:
    """Is the shuffle's source. A mark is a place to start from, and a sample's label is the last mark before it."""

    def __init__(self, node: Any) -> None:
        self._source, self._state = node.ex_iterable, node._state_dict
        self.generator: np.random.Generator = deepcopy(node.generator)
        self._marks: dict[int, dict[str, Any]] = {}
        """By the number of outputs before each."""
        self._inside = Counter[int]()
        self._outputs = self._given_before = 0
        saved = self._state[_SLOT]
        if isinstance(saved, dict):
            self._source.load_state_dict(saved["source"])
            self.generator.bit_generator.state = saved["generator"]
            self._inside[_STAND_IN] = saved["inside"]
            self._outputs, self._given_before = saved["outputs"], saved["given"]

    def __iter__(self) -> Iterator[Any]:
        label = self._mark()
        yield from [(_STAND_IN, None)] * self._inside[_STAND_IN]
        for sample in self._source:
            self._inside[label] += 1
            yield label, sample
            label = self._mark()

    def iter_arrow(self) -> Iterator[Any]:
        label, stand_ins = self._mark(), self._inside[_STAND_IN]
        for key, table in self._source.iter_arrow():
            if stand_ins:
                yield key, _labelled(table.take(sys.modules["pyarrow"].nulls(stand_ins, "int64")), _STAND_IN)
                stand_ins = 0
            self._inside[label] += len(table)
            yield key, _labelled(table, label)
            label = self._mark()

    def unlabel_sample(self, output: tuple[int, Any]) -> Any:
        self._inside[output[0]] -= 1
        return output[1]

    def unlabel_table(self, output: tuple[Any, Any]) -> Any:
        key, table = output
        self._inside.subtract(table[_COLUMN].to_numpy().tolist())
        return key, table.drop_columns(_COLUMN)

    def note_output(self) -> bool:
        """Returns whether the saved run had not yet given it."""
        self._outputs += 1
        if self._outputs <= self._given_before:
            return False
        while len(self._marks) > 1 and not self._inside[oldest := next(iter(self._marks))]:
            del self._marks[oldest], self._inside[oldest]
        self._state[_SLOT] = next(iter(self._marks.values())) | {"given": self._outputs}
        return True

    def _mark(self) -> int:
        if self._outputs not in self._marks:
            source = self._source.state_dict() | {_SLOT: None}
            if self._state is not self._source._state_dict:  # They are one dict until a load parts them.
                self._state.update(source | {_SLOT: self._state[_SLOT]})
            self._marks[self._outputs] = {
                "source": source,
                "generator": self.generator.bit_generator.state,
                "inside": self._inside.total(),
                "outputs": self._outputs,
            }
        return self._outputs


def _labelled(table: Any, label: int) -> Any:
    return table.append_column(_COLUMN, [np.full(len(table), label)])
