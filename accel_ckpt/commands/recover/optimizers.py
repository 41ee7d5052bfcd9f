"""Rescuing an optimizer. A parameter keeps all of its state or none, so its count always fits its moments."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from accel_ckpt.commands.recover.archives import Archives
from accel_ckpt.commands.recover.standing import OptimizerRescue
from accel_ckpt.errors import UnsupportedError, as_damage
from accel_ckpt.formats.torch_archive.write import pickled
from accel_ckpt.location import Location
from accel_ckpt.view import LazyTensor, OptimizerView, ParameterGroup

IsSound = Callable[[LazyTensor], bool]


def rescue_file(file: Location, archives: Archives) -> OptimizerRescue | None:
    """Raises DamageError if it has lost its pickle, or has a form that only its own optimizer knows."""
    with as_damage("an optimizer's state", file):
        return _sound_part(archives.open(file).loaded.value, archives.is_sound)


def rescue_view(view: OptimizerView | None, is_sound: IsSound) -> OptimizerRescue | None:
    if view is None:
        return None
    names = [name for group in view.groups for name in group.names]
    states = {name: view.scalars.get(name, {}) | view.slots.get(name, {}) for name in names}
    lost = names if view.opaque else []  # The view lacks those slots, and the others are of no use without them.
    return rescue_named(view.groups, {name: state for name, state in states.items() if state}, is_sound, lost)


def rescue_named(
    groups: Sequence[ParameterGroup], states: dict[str, dict[str, Any]], is_sound: IsSound, lost: Iterable[str]
) -> OptimizerRescue | None:
    """Builds a state dict as FSDP writes a full one, with parameter names in place of positions."""
    if not groups:
        return None
    listed = [{**group.options, "params": list(group.names)} for group in groups]
    return _sound_part({"state": states, "param_groups": listed}, is_sound, lost)


def _sound_part(saved: Mapping[str, Any], is_sound: IsSound, lost: Iterable[str] = ()) -> OptimizerRescue | None:
    states, groups = saved["state"], [dict(group) for group in saved["param_groups"]]
    if not can_be_kept({**saved, "state": None}, is_sound):
        return None
    fresh = set(lost) | {key for key, state in states.items() if not can_be_kept(state, is_sound)}
    for group in groups:
        if "step" in group and not fresh.isdisjoint(group["params"]):  # FusedAdam has one count for the whole group.
            fresh.update(group["params"])
            del group["step"]
    kept = {key: state for key, state in states.items() if key not in fresh}
    in_order = [str(key) for group in groups for key in group["params"] if key in fresh]
    return OptimizerRescue({**saved, "state": kept, "param_groups": groups}, in_order)


def can_be_kept(value: Any, is_sound: IsSound) -> bool:
    tensors: list[LazyTensor] = []
    try:
        pickled(value, tensors)
    except UnsupportedError:  # An object, which only its own library can write. The report names it as lost.
        return False
    return all(map(is_sound, tensors))
