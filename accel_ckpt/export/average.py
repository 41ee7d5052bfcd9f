"""The mean of several exports of one model, tensor by tensor, whatever formats they are read from."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from accel_ckpt.checkpoint.finite import first_not_finite
from accel_ckpt.dtypes import BY_NAME, Array, DType, bytes_of, cast_into, is_castable
from accel_ckpt.errors import Kind, UnsupportedError, damaged, escape, first_few
from accel_ckpt.export.plan import OUTSIDE_ADAPTER, ExportPlan, ParameterIndex
from accel_ckpt.view import LazyTensor, ModelView

_Key = tuple[str, str]
"""An output's sub-folder and name."""
_SAMPLE = 32


class Term(NamedTuple):
    origin: object
    """Names it in an error."""
    plan: ExportPlan
    view: ModelView

    def outputs(self, as_written: bool = False) -> dict[_Key, LazyTensor]:
        """By default in the best precision that was saved."""
        plan, view = (self.plan, self.view) if as_written else (replace(self.plan, dtype=None), self._masters)
        folders = plan.apply(view, self.origin) | {OUTSIDE_ADAPTER: plan.outside_tensors(view, self.origin)}
        return {(folder, name): tensor for folder, named in folders.items() for name, tensor in named.items()}

    @property
    def _masters(self) -> ModelView:
        return replace(self.view, dtypes={})


def mean_of(terms: Sequence[Term]) -> tuple[ExportPlan, ModelView]:
    """The last one gives the names, the types and the files."""
    outputs, origins, last = [term.outputs() for term in terms], [term.origin for term in terms], terms[-1]
    families = [family for named in outputs for family in _tied_in(named)]
    outputs = [
        _under_keys(outputs[-1], named, families, o, last.origin) for named, o in zip(outputs, origins, strict=True)
    ]
    weights, folders = dict[str, LazyTensor](), dict[str, dict[str, str]]()
    for (folder, name), written in last.outputs(as_written=True).items():
        tensors, label = [named[folder, name] for named in outputs], f"{folder}/{name}"
        if is_castable(written.dtype):
            weights[label] = Mean(name, tensors, origins, written.dtype)
        else:
            is_count = written.dtype.kind == "b" or (written.dtype.kind in "iu" and written.dtype.itemsize > 1)
            is_packed = name.endswith(("weight", "weight_packed", "qzeros"))
            weights[label] = tensors[-1] if is_count and not is_packed else Unchanged(name, tensors, origins)
        folders.setdefault(folder, {})[name] = label
    outside, index = folders.pop(OUTSIDE_ADAPTER, {}), ParameterIndex({n: t.shape for n, t in weights.items()})
    plan = replace(last.plan, index=index, outputs={at: dict(named) for at, named in folders.items()}, outside=outside)
    return replace(plan, dtype=None), ModelView("", weights)


def _tied_in(outputs: dict[_Key, LazyTensor]) -> list[list[_Key]]:
    families: dict[int, list[_Key]] = {}
    for key, tensor in outputs.items():
        families.setdefault(id(tensor), []).append(key)
    return [family for family in families.values() if len(family) > 1]


def _under_keys(
    wanted: dict[_Key, LazyTensor],
    own: dict[_Key, LazyTensor],
    families: list[list[_Key]],
    origin: object,
    last: object,
) -> dict[_Key, LazyTensor]:
    """Without a config, some formats have a tied tensor under each of its names, and some under one."""
    filled, tied = dict(own), set[_Key]()
    for family in families:
        if held := [key for key in family if key in own]:
            filled = dict.fromkeys(family, own[held[0]]) | filled
            tied.update(family if len({id(own[key]) for key in held}) == 1 and wanted.keys() & family else ())
    shapes = {key: (filled[key].shape, tensor.shape) for key, tensor in wanted.items() if key in filled}
    kinds = {
        "it lacks {}": [key[1] for key in wanted if key not in filled],
        "it also has {}": [key[1] for key in own if key not in wanted and key not in tied],
        "{}": [f"its {key[1]} is {list(a)}, not {list(b)}" for key, (a, b) in shapes.items() if a != b],
    }
    if faults := [sentence.format(first_few(names)) for sentence, names in kinds.items() if names]:
        raise UnsupportedError(
            f"{escape(origin)} cannot be averaged with {escape(last)}: {'; '.join(faults)}. "
            "Average fewer checkpoints. If only their formats differ, pass --config."
        )
    return filled


class Mean(LazyTensor):
    """Summed in float32, or float64 if that is its type. Raises on NaN or Inf, which would spoil the mean."""

    def __init__(self, name: str, terms: Sequence[LazyTensor], origins: Sequence[object], dtype: DType) -> None:
        super().__init__(terms[0].shape, dtype, terms)
        self._name, self._terms, self._origins = name, terms, origins
        self._sum_dtype = BY_NAME["float64" if dtype.itemsize == 8 else "float32"]

    def fill(self, start: int, out: Array) -> None:
        total, first = np.empty(out.size, self._sum_dtype), self._terms[0].read(start, start + out.size)
        is_constant = True
        cast_into(first, total)
        with np.errstate(over="ignore", invalid="ignore"):
            for term in self._terms[1:]:
                block = term.read(start, start + out.size)
                is_constant = is_constant and _are_equal(first, block)
                total += block.astype(self._sum_dtype, copy=False)
            total /= len(self._terms)
        if first_not_finite(total) is not None:
            total = self._with_care(start, out.size)
        cast_into(first if is_constant else total, out)  # Rounding must not move a frozen weight.

    def _with_care(self, start: int, count: int) -> Array:
        """A mask holds -Inf in the same places in each checkpoint, or a number so low that its sum overflows."""
        total, masked = np.zeros(count), None
        for term, origin in zip(self._terms, self._origins, strict=True):
            block = term.read(start, start + count).astype(np.float64)
            masked = np.isneginf(block) if masked is None else masked
            if not np.array_equal(np.isneginf(block), masked) or not (np.isfinite(block) | masked).all():
                culprit = self._origins[0] if np.isfinite(block).all() else origin
                advice = "The run had diverged when this was saved. Average checkpoints from before that."
                raise damaged(culprit, f"holds NaN or Inf in {self._name}", advice, Kind.NOT_FINITE)
            total += block / len(self._terms)
        return total


class Unchanged(LazyTensor):
    """Codes, such as those of a quantized weight. They have no mean, so each checkpoint must have the same."""

    def __init__(self, name: str, terms: Sequence[LazyTensor], origins: Sequence[object]) -> None:
        super().__init__(terms[-1].shape, terms[-1].dtype, terms)
        self._name, self._terms, self._origins = name, terms, origins

    def fill(self, start: int, out: Array) -> None:
        self._terms[-1].fill(start, out)
        for term, origin in zip(self._terms[:-1], self._origins, strict=False):
            if not _are_equal(term.read(start, start + out.size), out):
                raise UnsupportedError(
                    f"{escape(self._name)} is {self.dtype}, which cannot be averaged, and differs between "
                    f"{escape(origin)} and {escape(self._origins[-1])}. Convert one checkpoint alone."
                )


def _are_equal(first: Array, second: Array) -> bool:
    if first.dtype != second.dtype:  # As a master weight and its rounded copy may be.
        return bool(np.array_equal(first.astype(np.float64), second.astype(np.float64)))
    ours, theirs = (np.frombuffer(bytes_of(array), np.uint8) for array in (first, second))
    return bool(np.array_equal(ours[:_SAMPLE], theirs[:_SAMPLE]) and np.array_equal(ours, theirs))
