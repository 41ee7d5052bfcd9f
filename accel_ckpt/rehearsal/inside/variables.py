"""Digests of the script's own variables. They decide nothing, and only help to name the cause of a difference."""

import inspect
import os
import site
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import numpy as np
import torch

import accel_ckpt
from accel_ckpt.rehearsal.inside.measures import digest
from accel_ckpt.training.state import rng

_LIBRARIES = (
    *site.getsitepackages(),
    site.getusersitepackages(),
    sysconfig.get_path("stdlib"),
    os.path.dirname(accel_ckpt.__file__) + os.sep,
    "<frozen",
)
_DEPTH, _MOST_ITEMS = 3, 10_000
Value = dict[str, Any]
"""A `digest`, and the `length` of a container."""


def of_the_script() -> dict[str, Value]:
    """Those of its modules and of its functions that are running, and what these hold."""
    named: list[tuple[str, Any]] = []
    for module in list(sys.modules.values()):
        if _is_the_scripts(module):
            named += [(name, value) for name, value in vars(module).items() if not name.startswith("__")]
    frame = inspect.currentframe()
    while frame:
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            named += frame.f_locals.items()
        frame = frame.f_back
    seen: set[int] = set()
    return dict(pair for name, value in named for pair in _digests(name, value, _DEPTH, seen))


def _is_the_scripts(module: Any) -> bool:
    """Without `getattr`, which makes a lazy module import."""
    if not issubclass(type(module), type(sys)):
        return False
    file = object.__getattribute__(module, "__dict__").get("__file__")
    return isinstance(file, str) and os.sep in file and not file.startswith(_LIBRARIES)


def _digests(name: str, value: Any, depth: int, seen: set[int]) -> Iterator[tuple[str, Value]]:
    if type(value) in (int, float, bool):
        yield name, {"digest": digest(value)}
    if id(value) in seen:
        return
    seen.add(id(value))
    if type(value) in (list, tuple, dict, deque) and len(value) <= _MOST_ITEMS:
        yield name, {"digest": digest(value), "length": len(value)}
    state = _state_of(value)
    if state is not None:
        yield name, {"digest": digest(state)}
    if depth:
        for part_name, part in _parts(value).items():
            yield from _digests(f"{name}.{part_name}", part, depth - 1, seen)


def _state_of(value: Any) -> Any:
    kind = type(value)
    if kind in (torch.Tensor, np.ndarray):
        is_an_effect = getattr(value, "grad_fn", None) is not None  # Such as a loss.
        if is_an_effect or np.prod(value.shape) > _MOST_ITEMS:
            return None
        return value
    if issubclass(kind, torch.nn.Module):  # Such as an average of the model. One tensor tells whether it is behind.
        # Under ZeRO-3 the parameter itself is empty or whole, depending on what has been prefetched.
        return [getattr(parameter, "ds_tensor", parameter) for parameter in list(value.parameters())[-1:]]
    if kind in rng.GENERATOR_KINDS:
        return rng.state_of(value)
    if issubclass(kind, torch.optim.lr_scheduler.LRScheduler):
        return getattr(value, "last_epoch", None)
    return None


def _parts(value: Any) -> dict[str, Any]:
    """A function's closure, or the attributes of an object of one of the script's classes."""
    if type(value) is FunctionType and not value.__code__.co_filename.startswith(_LIBRARIES):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        return {name: cell.cell_contents for name, cell in cells if _is_filled(cell)}
    if _is_the_scripts(sys.modules.get(type(value).__module__)):
        return {name: part for name, part in getattr(value, "__dict__", {}).items() if not name.startswith("_")}
    return {}


def _is_filled(cell: Any) -> bool:
    try:
        _ = cell.cell_contents
    except ValueError:
        return False
    return True
