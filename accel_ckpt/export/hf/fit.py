"""Finds which of several plans fits a saved model, below which prefix, and what the plan then leaves out."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from accel_ckpt.errors import UnsupportedError, escape, first_few
from accel_ckpt.export.plan import ExportPlan
from accel_ckpt.view import LazyTensor, ModelView, cast, is_identical

_PREFIXES_TRIED = 8


class Fit(NamedTuple):
    plan: ExportPlan
    model: Any
    view: ModelView
    """Without the prefix."""
    names: dict[str, str]
    """What the view calls each of the checkpoint's tensors."""
    prefix: str = ""


Candidates = Iterable[tuple[ExportPlan, Any]]


def best_fit(view: ModelView, candidates: Candidates, notes: list[str], is_whole: Callable[[Fit], bool] = bool) -> Fit:
    """The first that fits and is whole, or else the first that fits."""
    best, faults = None, list[str]()
    for fit in _fits(view, candidates, faults):
        if is_whole(fit):
            best = fit
            break
        best = best or fit
    if best is None:
        raise UnsupportedError(faults[0] if faults else "The config names no architecture that transformers has.")
    if best.prefix:
        notes.append(f"The model lies below '{escape(best.prefix)}' in the checkpoint. That prefix was dropped.")
    return best


def fit_of(plan: ExportPlan, view: ModelView) -> Fit | None:
    """For a plan that was made for the saved model itself, and so needs none built."""
    return None if _fault(plan, view, "") else Fit(plan, None, view, {name: name for name in view.weights})


def _fits(view: ModelView, candidates: Candidates, faults: list[str]) -> Iterator[Fit]:
    """Those that fit the names as they are, then those that fit the names below a wrapper's prefix."""
    misfits = []
    for plan, model in candidates:
        if fault := _fault(plan, view, f"For a {type(model).__name__}, the checkpoint"):
            misfits.append((plan, model))
            faults.append(fault)
        else:
            yield Fit(plan, model, view, {name: name for name in view.weights})
    for plan, model in misfits:
        inner = {prefix: _below(prefix, view) for prefix in _prefixes(plan, view)}
        fitting = [prefix for prefix, names in inner.items() if _fault(plan, _renamed(view, names), "") is None]
        if len({tuple(id(view.weights[n]) for n in view.weights if n.startswith(p)) for p in fitting}) > 1:
            raise UnsupportedError(
                f"The checkpoint holds a {type(model).__name__} below each of {first_few(fitting)} "
                f'Choose one with --rename, as in {{"{escape(fitting[0])}*": "*", "*": null}}.'
            )
        if fitting:
            yield Fit(plan, model, _renamed(view, inner[fitting[0]]), inner[fitting[0]], fitting[0])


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
    if first is second:
        return True
    dtype = min(first.dtype, second.dtype, key=lambda dtype: dtype.itemsize)
    return is_identical(cast(first, dtype), cast(second, dtype))
