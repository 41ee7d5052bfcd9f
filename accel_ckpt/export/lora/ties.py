"""Tied weights, which files hold once, twice, or twice with different values."""

from accel_ckpt.export.hf.fit import same_values
from accel_ckpt.export.plan import ParameterIndex
from accel_ckpt.view import LazyTensor, Weights

Families = list[list[str]]
"""Groups of names that share one tensor."""


def families_of(index: ParameterIndex) -> Families:
    return [index.family_of(owner) for owner in dict.fromkeys(index.ties.values())]


def share_tied(weights: Weights, families: Families) -> tuple[Weights, Families]:
    """Gives tied names one tensor. Like `from_pretrained`, it leaves those untied that have different values."""
    shared, kept = dict(weights), Families()
    for family in families:
        groups: dict[LazyTensor, list[str]] = {}
        held = [name for name in family if name in weights]
        for name in held:
            shared[name] = next((tensor for tensor in groups if same_values(tensor, weights[name])), weights[name])
            groups.setdefault(shared[name], []).append(name)
        if not groups:
            kept.append(family)
            continue
        first = next(iter(groups))
        absent = [name for name in family if name not in weights]
        shared |= dict.fromkeys(absent, first)
        groups[first] += absent
        kept += [names for names in groups.values() if len(names) > 1]
    return shared, kept
