"""Finds which of several plans fits a saved model, below which prefix, and what the plan then leaves out."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from accel_ckpt.dtypes import bytes_of
from accel_ckpt.errors import UnsupportedError, escape, first_few
from accel_ckpt.export.plan import ExportPlan
from accel_ckpt.view import LazyTensor, ModelView, cast

_PREFIXES_TRIED = 8


class Fit(NamedTuple):
    plan: ExportPlan
    model: Any
    view: ModelView
    """Without the prefix."""
    names: dict[str, str]
    """What the view calls each of the checkpoint's tensors."""


def best_fit(view: ModelView, candidates: Iterable[tuple[ExportPlan, Any]], notes: list[str]) -> Fit:
    """The first that fits the names as they are; or else the first that fits those below a wrapper's prefix."""
    tried, faults = [], []
    for plan, model in candidates:
        if (fault := _fault(plan, view, f"For a {type(model).__name__}, the checkpoint")) is None:
            return Fit(plan, model, view, {name: name for name in view.weights})
        tried.append((plan, model))
        faults.append(fault)
    for plan, model in tried:
        inner = {prefix: _below(prefix, view) for prefix in _prefixes(plan, view)}
        fitting = [prefix for prefix, names in inner.items() if _fault(plan, _renamed(view, names), "") is None]
        if len({tuple(id(view.weights[n]) for n in view.weights if n.startswith(p)) for p in fitting}) > 1:
            raise UnsupportedError(
                f"The checkpoint holds a {type(model).__name__} below each of {first_few(fitting)} "
                f'Choose one with --rename, as in {{"{escape(fitting[0])}*": "*", "*": null}}.'
            )
        if fitting:
            notes.append(f"The model lies below '{escape(fitting[0])}' in the checkpoint. That prefix was dropped.")
            return Fit(plan, model, _renamed(view, inner[fitting[0]]), inner[fitting[0]])
    raise UnsupportedError(faults[0] if faults else "The config names no architecture that transformers has.")


def _fault(plan: ExportPlan, view: ModelView, origin: str) -> str | None:
    try:
        plan.apply(view, origin)
    except UnsupportedError as error:
        return str(error)
    return None


def _prefixes(plan: ExportPlan, view: ModelView) -> list[str]:
    known, counts = plan.index.shapes.keys() | plan.outputs.get("", {}).keys(), Counter[str]()
    for name in view.weights:
        starts = (at + 1 for at, letter in enumerate(name) if letter == ".")
        counts.update(name[:start] for start in starts if name[start:] in known)
    return [prefix for prefix, _ in counts.most_common(_PREFIXES_TRIED)]


def _below(prefix: str, view: ModelView) -> dict[str, str]:
    """The wrapper's own tensors keep their names, unless the model inside has the same one."""
    inner = {name: name.removeprefix(prefix) for name in view.weights if name.startswith(prefix)}
    taken = set(inner.values())
    return {name: inner.get(name, f"wrapper.{name}" if name in taken else name) for name in view.weights}


def _renamed(view: ModelView, names: dict[str, str]) -> ModelView:
    return replace(
        view,
        weights={new: view.weights[old] for old, new in names.items()},
        dtypes={new: view.dtypes[old] for old, new in names.items() if old in view.dtypes},
        frozen={new for old, new in names.items() if old in view.frozen},
        buffers={new for old, new in names.items() if old in view.buffers},
    )


def left_out(plan: ExportPlan, view: ModelView) -> list[str]:
    """The view's tensors that are not in the output, under any name. An empty one holds nothing to lose."""
    read = {id(view.weights[name]) for name in plan.names_read(view)}
    return [name for name, tensor in view.weights.items() if id(tensor) not in read and tensor.numel]


def same_values(first: LazyTensor, second: LazyTensor) -> bool:
    """In the lower of their precisions."""
    dtype = min(first.dtype, second.dtype, key=lambda dtype: dtype.itemsize)
    first, second = cast(first, dtype), cast(second, dtype)
    return first.shape == second.shape and all(
        bytes_of(first.read(*span)) == bytes_of(second.read(*span)) for span in first.ranges()
    )
