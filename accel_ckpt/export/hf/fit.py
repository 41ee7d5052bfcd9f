"""Finds which of several plans fits a saved model, below which prefix, and what the plan then leaves out."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from accel_ckpt.errors import UnsupportedError, escape, first_few
from accel_ckpt.export.plan import ExportPlan
from accel_ckpt.view import LazyTensor, ModelView, cast, is_identical

_PREFIXES_TRIED = 8


class Fit(NamedTuple):
    """A plan that can be applied to a checkpoint, with the model without weights that it was made from."""

    plan: ExportPlan
    model: Any
    view: ModelView
    """The checkpoint's view, with `prefix` taken off its names."""
    names: dict[str, str]
    """Maps each name in the checkpoint to that in `view`."""
    prefix: str = ""


Candidates = Iterable[tuple[ExportPlan, Any]]


def best_fit(view: ModelView, candidates: Candidates, notes: list[str], is_whole: Callable[[Fit], bool] = bool) -> Fit:
    """The first candidate that fits and passes `is_whole`, or else the first that fits."""
    best = None
    faults: list[str] = []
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
        fitting = [prefix for prefix, names in inner.items() if _fault(plan, view.renamed(names), "") is None]
        if len({tuple(id(view.weights[n]) for n in view.weights if n.startswith(p)) for p in fitting}) > 1:
            raise UnsupportedError(
                f"The checkpoint holds a {type(model).__name__} below each of {first_few(fitting)} "
                f'Choose one with --rename, as in {{"{escape(fitting[0])}*": "*", "*": null}}.'
            )
        if fitting:
            prefix = fitting[0]
            yield Fit(plan, model, view.renamed(inner[prefix]), inner[prefix], prefix)


def _fault(plan: ExportPlan, view: ModelView, origin: str) -> str | None:
    try:
        plan.apply(view, origin)
    except UnsupportedError as error:
        return str(error)
    return None


def _prefixes(plan: ExportPlan, view: ModelView) -> list[str]:
    """The prefixes whose removal turns most of the view's names into names that the plan knows."""
    known = plan.index.shapes.keys() | plan.outputs.get("", {}).keys()
    counts = Counter[str]()
    for name in view.weights:
        starts = (at + 1 for at, letter in enumerate(name) if letter == ".")
        counts.update(name[:start] for start in starts if name[start:] in known)
    return [prefix for prefix, _ in counts.most_common(_PREFIXES_TRIED)]


def _below(prefix: str, view: ModelView) -> dict[str, str]:
    """Maps each name to that without the prefix. A wrapper's own tensors keep theirs, unless those would clash."""
    inner = {name: name.removeprefix(prefix) for name in view.weights if name.startswith(prefix)}
    taken = set(inner.values())
    return {name: inner.get(name, f"wrapper.{name}" if name in taken else name) for name in view.weights}


def left_out(plan: ExportPlan, view: ModelView) -> list[str]:
    """The view's tensors that are not in the output, under any name. An empty one holds nothing to lose."""
    read = {id(view.weights[name]) for name in plan.names_read(view)}
    return [name for name, tensor in view.weights.items() if id(tensor) not in read and tensor.numel]


def same_values(first: LazyTensor, second: LazyTensor) -> bool:
    """Whether two tensors are identical in the lower of their two precisions."""
    if first is second:
        return True
    dtype = min(first.dtype, second.dtype, key=lambda dtype: dtype.itemsize)
    return is_identical(cast(first, dtype), cast(second, dtype))
