"""Digests of the script's own variables. They decide nothing, and only help to name the cause of a difference."""

import inspect
import os
import site
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator
from types import FunctionType, SimpleNamespace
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


def of_the_script() -> dict[str, str]:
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


def _digests(name: str, value: Any, depth: int, seen: set[int]) -> Iterator[tuple[str, str]]:
    kind = type(value)
    if kind in (int, float, bool):
        yield name, digest(value)
    if id(value) in seen:
        return
    seen.add(id(value))
    if kind in (list, tuple, dict, deque) and len(value) <= _MOST_ITEMS:
        yield name, digest(list(value) if kind is deque else value)
    elif kind in (torch.Tensor, np.ndarray) and np.prod(value.shape) <= _MOST_ITEMS:
        if getattr(value, "grad_fn", None) is None:  # A loss is an effect.
            yield name, digest(value)
    elif issubclass(kind, torch.nn.Module):  # Such as an average of the model. One tensor tells whether it is behind.
        yield name, digest(list(value.parameters())[-1:])
    elif rng.generators_of(SimpleNamespace(value=value)):
        yield name, digest(rng.state_of(value))
    elif issubclass(kind, torch.optim.lr_scheduler.LRScheduler):
        yield name, digest(getattr(value, "last_epoch", None))
    if depth:
        for part_name, part in _parts(value).items():
            yield from _digests(f"{name}.{part_name}", part, depth - 1, seen)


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
