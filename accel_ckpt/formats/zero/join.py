"""Joins the views of ranks that each held a part of the model."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from accel_ckpt.tiles import Placement, joined
from accel_ckpt.view import LazyTensor, ModelView, OptimizerView, ParameterGroup, cast

Place = Callable[[str], Placement]
"""Where a rank's tensor of this name belongs."""
_Parts = list[tuple[LazyTensor, Placement]]
_SAMPLE = 1024


def whole(tensor: LazyTensor, name: str | None = None) -> Placement:
    """The placement of a tensor that is not split."""
    return Placement.one_box(tensor.shape, tensor.shape, (0,) * len(tensor.shape), name)


def look_alike(ours: LazyTensor, theirs: LazyTensor) -> bool:
    """Whether two tensors are copies, judged by their first elements. Copies on two ranks may drift a little."""
    if ours.shape != theirs.shape or not ours.numel:
        return ours.shape == theirs.shape
    a, b = (t.read(0, min(t.numel, _SAMPLE)).astype(np.float64) for t in (ours, cast(theirs, ours.dtype)))
    return bool(np.isclose(a, b, rtol=1e-3, atol=0, equal_nan=True).mean() > 0.9)


def join_views(parts: Sequence[tuple[ModelView, Place]]) -> ModelView:
    """The format, the step and the like come from the first view. Raises ValueError unless the parts make a whole."""
    first = parts[0][0]
    view = ModelView(first.format, {}, trained=first.trained, ranks=first.ranks, step=first.step)
    optimizer = OptimizerView([])
    weights: dict[str, _Parts] = {}
    slots: dict[str, dict[str, _Parts]] = {}
    ties: dict[str, str] = {}
    groups: list[ParameterGroup] = []
    for part, place in parts:
        places = {name: place(name) for name in part.weights}
        names = {name: placement.name or name for name, placement in places.items()}
        ties |= {names[alias]: names[owner] for alias, owner in part.aliases().items()}
        for name, tensor in part.weights.items():
            weights.setdefault(names[name], []).append((tensor, places[name]))
        view.dtypes |= {names.get(name, name): dtype for name, dtype in part.dtypes.items()}
        view.frozen |= {names[name] for name in part.frozen}
        view.buffers |= {names.get(name, name) for name in part.buffers}
        view.missing += [name for name in part.missing if name not in view.missing]
        if own := part.optimizer:
            view.optimizer = optimizer
            optimizer.opaque |= own.opaque
            optimizer.scalars = {names[name]: scalars for name, scalars in own.scalars.items()} | optimizer.scalars
            for name, state in own.slots.items():
                for slot, tensor in state.items():
                    slots.setdefault(names[name], {}).setdefault(slot, []).append((tensor, places[name]))
            _add_groups(groups, own.groups, names)
    view.weights = {name: _join(name, held) for name, held in weights.items()}
    view.weights |= {alias: view.weights[owner] for alias, owner in ties.items()}
    optimizer.slots = {name: {slot: _join(name, held) for slot, held in s.items()} for name, s in slots.items()}
    optimizer.groups = groups
    return view


def _add_groups(groups: list[ParameterGroup], own: Iterable[ParameterGroup], names: dict[str, str]) -> None:
    """Groups are paired by their options, because a pipeline stage lacks those in which it has no parameters."""
    unpaired = list(range(len(groups)))
    for group in own:
        index = next((index for index in unpaired if _options(groups[index]) == _options(group)), len(groups))
        if index == len(groups):
            groups.append(ParameterGroup([], group.options))
        else:
            unpaired.remove(index)
        members = [*groups[index].names, *(names[name] for name in group.names)]
        groups[index] = ParameterGroup(list(dict.fromkeys(members)), groups[index].options)


def _options(group: ParameterGroup) -> dict[str, object]:
    return {key: value for key, value in group.options.items() if isinstance(value, int | float | str | list | tuple)}


def _join(name: str, parts: _Parts) -> LazyTensor:
    tensor, placement = parts[0]
    if any(held.shape != place.part or place.whole != placement.whole for held, place in parts):
        raise ValueError(f"the ranks' parts of {name} do not have the shapes that are recorded for them")
    if placement.boxes == whole(tensor).boxes and placement.whole == tensor.shape:
        return tensor
    if any(held.dtype != tensor.dtype for held, _ in parts):
        raise ValueError(f"the ranks' parts of {name} differ in type")
    return joined(parts)
