"""A found value in a checkpoint, and a mark that shows whether it has changed."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from accel_ckpt.training.backends.base import local_tensor
from accel_ckpt.training.found.walk import MOST_ITEMS, SCALARS, Known, is_a, is_generator
from accel_ckpt.training.state.digests import is_plain
from accel_ckpt.training.state.pickles import why_unpicklable
from accel_ckpt.training.state.values import of_value

_SEQUENCES = (list, tuple, deque, set, frozenset)
_DEPTH = 16


def mark_of(tensors: Iterable[torch.Tensor]) -> list[int]:
    """The checksum of each one that has elements here. It is one pass, made where the tensor lies."""
    return [of_value(tensor).crc for tensor in map(local_tensor, tensors) if is_plain(tensor) and tensor.numel()]


def mark_of_set(members: set[Any] | frozenset[Any]) -> str:
    """The same in every process. That of a large set is only its size."""
    digest = of_value(frozenset(members)).crc if len(members) <= MOST_ITEMS else None
    return f"a set of {len(members)}: {digest}"


def parts_of(value: Any, depth: int = _DEPTH) -> Iterator[Any]:
    """What lies in its containers, but for scalars."""
    if depth and is_a(value, (dict, *_SEQUENCES)):
        for item in value.values() if is_a(value, dict) else value:
            yield from parts_of(item, depth - 1)
    elif type(value) not in SCALARS:
        yield value


def holds_tensors(value: Any) -> bool:
    return any(is_a(part, (torch.Tensor, torch.nn.Module, np.ndarray)) for part in parts_of(value))


def is_data(value: Any, known: Known) -> bool:
    """Whether another process can take a copy of it in its place."""
    for part in parts_of(value):
        if is_a(part, torch.nn.Module):
            tensors = [*part.parameters(), *part.buffers()]
            is_whole = all(is_plain(tensor) and not hasattr(tensor, "ds_id") for tensor in tensors)
            if not is_whole or len({t.device for t in tensors}) > 1 or known.has(part) or known.shares_with(part):
                return False
        elif is_a(part, torch.Tensor):
            if known.has(part) or (part.is_leaf and part.requires_grad):  # An optimizer refers to it.
                return False
        elif not (is_a(part, (np.ndarray, np.generic, bytes, torch.dtype)) or is_generator(part)):
            return False
    return why_unpicklable(packed(value)) is None


def packed(value: Any) -> dict[str, Any]:
    """A snapshot in host memory forgets which tensors were on the device, so that is noted beside them."""
    on_device = []

    def note(part: Any) -> Any:
        tensors = [part] if torch.is_tensor(part) else [*part.parameters(), *part.buffers()]
        on_device.append(any(tensor.device.type != "cpu" for tensor in tensors))
        return part.detach() if torch.is_tensor(part) and part.requires_grad else part

    return {"value": _mapped(value, note), "on_device": on_device}


def unpacked(entry: dict[str, Any], device: torch.device) -> Any:
    on_device = iter(entry["on_device"])

    def place(part: Any) -> Any:
        return part.to(device) if next(on_device) and device.type != "cpu" else part

    return _mapped(entry["value"], place)


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    return torch.utils._pytree.tree_map_only((torch.Tensor, torch.nn.Module), change, value)
