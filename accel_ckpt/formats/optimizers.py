"""torch optimizer state, which knows its parameters only by position."""

from collections.abc import Mapping
from typing import Any

from accel_ckpt.view import Foreign, Groups, LazyTensor, OptimizerView, ParameterGroup, Shape


def is_scalar(value: object) -> bool:
    return value is None or isinstance(value, int | float) or (isinstance(value, LazyTensor) and value.shape == ())


def options_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def add_state(optimizer: OptimizerView, name: str, shape: Shape, state: Mapping[str, Any]) -> None:
    """Sorts one whole parameter's state into slots and scalars."""
    for slot, value in state.items():
        if isinstance(value, Foreign):
            optimizer.opaque.add(slot)
        elif isinstance(value, LazyTensor) and value.shape == shape and slot != "step":
            optimizer.slots.setdefault(name, {})[slot] = value
        elif is_scalar(value):
            optimizer.scalars.setdefault(name, {})[slot] = value
        else:
            optimizer.opaque.add(slot)


def name_optimizer(saved: Mapping[str, Any], groups: Groups, weights: Mapping[str, LazyTensor]) -> OptimizerView | None:
    """The view of an unsharded `optimizer.state_dict()`, or None if it does not have these groups."""
    if [len(group["params"]) for group in saved["param_groups"]] != [len(names) for names in groups]:
        return None
    pairs = list(zip(saved["param_groups"], groups, strict=True))
    optimizer = OptimizerView([ParameterGroup(list(names), options_of(group)) for group, names in pairs])
    for group, names in pairs:
        for key, name in zip(group["params"], names, strict=True):
            if name in weights:
                add_state(optimizer, name, weights[name].shape, saved["state"].get(key, {}))
    return optimizer
