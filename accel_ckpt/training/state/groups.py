"""Moments that an optimizer keeps in its groups, as GrokAdamW does, where torch expects only options."""

from contextlib import AbstractContextManager
from typing import Any

import torch

from accel_ckpt.hooks.attributes import patched


def moments_in(optimizer: Any, group: dict[str, Any]) -> list[str]:
    """The names of the group's entries that are no options, and hold more than single numbers."""
    others = (name for name in group if name != "params" and name not in getattr(optimizer, "defaults", ()))
    return [name for name in others if any(tensor.dim() for tensor in tensors_in(group[name], {}))]


def without_moments(optimizer: Any) -> AbstractContextManager[None]:
    """For FSDP's files, which take each entry of a group to be the same on all ranks."""
    groups = []
    for group in optimizer.param_groups:
        moments = moments_in(optimizer, group)
        groups.append({name: value for name, value in group.items() if name not in moments})
    return patched(optimizer, param_groups=groups)


def tensors_in(value: Any, places: dict[int, int]) -> list[torch.Tensor]:
    """In an order that pickling keeps. In a set, those of one shape may stand for each other."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.items())
    if not isinstance(value, list | tuple | set):
        return []
    tensors = [tensor for item in value for tensor in tensors_in(item, places)]
    if isinstance(value, set):
        tensors.sort(key=lambda tensor: (tensor.shape, places.get(id(tensor), -1)))
    return tensors
