"""The mean of several exports of one model, tensor by tensor, whatever formats they are read from."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from accel_ckpt.dtypes import BY_NAME, Array, DType, cast_into, is_castable
from accel_ckpt.errors import DamageError, Kind, UnsupportedError, damaged, escape, first_few
from accel_ckpt.export.plan import OUTSIDE_ADAPTER, ExportPlan, Layout, ParameterIndex
from accel_ckpt.export.write import WeightsFile
from accel_ckpt.view import LazyTensor, ModelView, cast

_Key = tuple[str, str]
"""An output's sub-folder and name."""
_SAMPLE = 32
_buffers = threading.local()


class Term(NamedTuple):
    """One of the models that are averaged."""

    origin: object
    """What an error calls it."""
    plan: ExportPlan
    view: ModelView

    def outputs(self, as_written: bool = False) -> dict[_Key, LazyTensor]:
        """Its tensors in the best precision that was saved, or else in the dtypes that an export would write."""
        plan, view = self.plan, self.view
        if not as_written:
            plan, view = replace(plan, dtype=None), replace(view, dtypes={})
        folders = plan.apply(view, self.origin) | {OUTSIDE_ADAPTER: plan.outside_tensors(view, self.origin)}
        return {(folder, name): tensor for folder, named in folders.items() for name, tensor in named.items()}


def mean_of(terms: Sequence[Term]) -> tuple[ExportPlan, ModelView]:
    """The last term gives the names, the dtypes and the files."""
    last = terms[-1]
    origins = [term.origin for term in terms]
    outputs = [term.outputs() for term in terms]
    families = [family for named in outputs for family in _tied_in(named)]
    aligned = [
        _aligned(outputs[-1], named, families, origin, last.origin)
        for named, origin in zip(outputs, origins, strict=True)
    ]
    weights: dict[str, LazyTensor] = {}
    folders: dict[str, dict[str, str]] = {}
    for (folder, name), written in last.outputs(as_written=True).items():
        label = f"{folder}/{name}"
        weights[label] = _mean(name, [named[folder, name] for named in aligned], origins, written.dtype)
        folders.setdefault(folder, {})[name] = label
    outside = folders.pop(OUTSIDE_ADAPTER, {})
    plan = replace(
        last.plan,
        index=ParameterIndex.of(weights),
        outputs={folder: dict(named) for folder, named in folders.items()},
        outside=outside,
        dtype=None,
        files={**last.plan.files, **_mean_files(terms)},
    )
    return plan, ModelView("", weights)


def _mean_files(terms: Sequence[Term]) -> dict[str, WeightsFile]:
    """The means of the weights files that plans carry beside the model's, such as a sentence model's dense layers."""
    layouts = [Layout.of(term.plan.files) for term in terms]
    origins = [term.origin for term in terms]
    means = {}
    for path, newest in layouts[-1].weights.items():
        wanted = {(path, name): tensor for name, tensor in newest.tensors.items()}
        held = []
        for layout, origin in zip(layouts, origins, strict=True):
            own = layout.weights[path].tensors if path in layout.weights else {}
            held.append(_aligned(wanted, {(path, name): own[name] for name in own}, [], origin, origins[-1]))
        means[path] = WeightsFile(
            {key[1]: _mean(key[1], [h[key] for h in held], origins, wanted[key].dtype) for key in wanted}
        )
    return means


def _mean(name: str, tensors: Sequence[LazyTensor], origins: Sequence[object], dtype: DType) -> LazyTensor:
    """Counts, such as a batch norm's, are taken from the last term. Quantized values must be equal in all."""
    if is_castable(dtype):
        return Mean(name, tensors, origins, dtype)
    is_count = dtype.kind == "b" or (dtype.kind in "iu" and dtype.itemsize > 1)
    is_packed = name.endswith(("weight", "weight_packed", "qzeros"))
    return tensors[-1] if is_count and not is_packed else Unchanged(name, tensors, origins)


def _tied_in(outputs: dict[_Key, LazyTensor]) -> list[list[_Key]]:
    families: dict[int, list[_Key]] = {}
    for key, tensor in outputs.items():
        families.setdefault(id(tensor), []).append(key)
    return [family for family in families.values() if len(family) > 1]


def _aligned(
    wanted: dict[_Key, LazyTensor],
    own: dict[_Key, LazyTensor],
    families: list[list[_Key]],
    origin: object,
    last: object,
) -> dict[_Key, LazyTensor]:
    """A term's tensors under the `wanted` keys. Raises if it is not the same model.

    Without a config, some formats have a tied tensor under each of its names, and some under only one.
    """
    filled = dict(own)
    tied: set[_Key] = set()
    for family in families:
        if held := [key for key in family if key in own]:
            filled = dict.fromkeys(family, own[held[0]]) | filled
            if len({id(own[key]) for key in held}) == 1 and wanted.keys() & family:
                tied.update(family)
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
        total = out if out.dtype == self._sum_dtype else _scratch("total", out.size, self._sum_dtype)
        first = total if self._terms[0].dtype == total.dtype else _scratch("block", out.size, self._terms[0].dtype)
        self._terms[0].fill(start, first)
        if first is not total:
            cast_into(first, total)
        sample, may_be_constant = total[:_SAMPLE].copy(), True
        with np.errstate(over="ignore", invalid="ignore"):
            for term in self._terms[1:]:
                block = _scratch("block", out.size, term.dtype)
                term.fill(start, block)
                if block.dtype != total.dtype:
                    wide = _scratch("cast", out.size, total.dtype)
                    cast_into(block, wide)
                    block = wide
                may_be_constant = may_be_constant and bool((block[:_SAMPLE] == sample).all())
                total += block
            total /= len(self._terms)
            # The sum of squares is the quickest test. If it has only overflowed, the slow path finds nothing wrong.
            is_finite = np.isfinite(total @ total)
        if may_be_constant or not is_finite:
            cast_into(self._exact_mean(start, total), out)
        elif total is not out:
            cast_into(total, out)

    def _exact_mean(self, start: int, mean: Array) -> Array:
        """The slow path. It keeps elements that are equal in all terms: a frozen weight's, or a mask's -Inf."""
        first = cast(self._terms[0], mean.dtype).read(start, start + mean.size)
        is_alike = np.ones(mean.size, bool)
        masked = first == -np.inf
        for term, origin in zip(self._terms, self._origins, strict=True):
            block = cast(term, mean.dtype).read(start, start + mean.size)
            is_same = block == first
            is_alike &= is_same
            if not (np.isfinite(block) | (masked & is_same)).all():
                raise self._diverged(origin)
        if (masked & ~is_alike).any():
            raise self._diverged(self._origins[0])
        if not (np.isfinite(mean) | is_alike).all():
            raise UnsupportedError(f"The sum of {escape(self._name)} overflows. Convert one checkpoint alone.")
        return np.where(is_alike, first, mean)

    def _diverged(self, origin: object) -> DamageError:
        advice = "The run had diverged when this was saved. Average checkpoints from before that."
        return damaged(origin, f"holds NaN or Inf in {self._name}", advice, Kind.NOT_FINITE)


def _scratch(purpose: str, count: int, dtype: DType) -> Array:
    """A reused buffer of this thread. Fresh memory for each block would cost more in page faults than the sums do."""
    buffers: dict[str, Array] = vars(_buffers)
    if purpose not in buffers or buffers[purpose].size < count * dtype.itemsize:
        buffers[purpose] = np.empty(count * dtype.itemsize, np.uint8)
    return buffers[purpose][: count * dtype.itemsize].view(dtype)


class Unchanged(LazyTensor):
    """Quantized or packed values. They have no mean, so they must be the same in each checkpoint."""

    def __init__(self, name: str, terms: Sequence[LazyTensor], origins: Sequence[object]) -> None:
        super().__init__(terms[-1].shape, terms[-1].dtype, terms)
        self._name, self._terms, self._origins = name, terms, origins

    def fill(self, start: int, out: Array) -> None:
        self._terms[-1].fill(start, out)
        for term, origin in zip(self._terms[:-1], self._origins, strict=False):
            if term.read(start, start + out.size).tobytes() != out.tobytes():
                raise UnsupportedError(
                    f"{escape(self._name)} is {self.dtype}, which cannot be averaged, and differs between "
                    f"{escape(origin)} and {escape(self._origins[-1])}. Convert one checkpoint alone."
                )
