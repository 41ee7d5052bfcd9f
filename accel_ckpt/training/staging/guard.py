"""Makes every use of some tensors wait until they have been copied, with no help from the code that uses them."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch

from accel_ckpt.hooks.forks import in_each_child
from accel_ckpt.hooks.lifetime import Hook, shared
from accel_ckpt.hooks.optimizers import around_steps

_DESCRIPTIVE = ("device", "dtype", "grad", "grad_dtype", "is_cpu", "is_cuda", "ndim", "requires_grad", "shape")
_HARMLESS = {"__hash__", "__len__", "dim", "element_size", "is_floating_point", "numel", "size", *_DESCRIPTIVE}
"""These do not reach the values. With offloading, a backward pass sets and fills the masters' `grad`."""

_guarded: list[tuple[torch.Tensor, type[torch.Tensor]]] = []
_waits: list[Callable[[], None]] = []


def guard(tensors: Iterable[torch.Tensor], wait: Callable[[], None]) -> None:
    """Until `lift`, each tensor is of a subclass that torch consults before any operation, `.data` included."""
    in_each_child(_waits.clear)  # A child has memory of its own, and no thread to wait for.
    _waits.append(wait)
    for tensor in tensors:
        if not hasattr(tensor, "_is_guarded"):
            _guarded.append((tensor, type(tensor)))
            tensor.__class__ = _guarded_kind(type(tensor))


def lift() -> None:
    """Waits for the copies, and gives the tensors their classes back.

    The writer thread must not call it: a class must not change while the training thread is in one of its methods.
    """
    while _waits:
        _waits[-1]()
        del _waits[-1:]
    while _guarded:
        tensor, kind = _guarded.pop()
        tensor.__class__ = kind


def before_each_step() -> Hook:
    """A hook to keep while tensors are guarded. A fused optimizer hands them straight to a kernel, past the guard."""
    return shared(around_steps, _lift_for, None)


def _lift_for(_: object) -> None:
    lift()


@cache
def _guarded_kind(kind: type[torch.Tensor]) -> type[torch.Tensor]:
    members = {"__slots__": (), "__torch_function__": classmethod(_on_use), "_is_guarded": True}
    return type(kind.__name__, (kind,), members)


def _on_use(_: type, function: Any, __: object, arguments: Any = (), options: Any = None) -> Any:
    is_property = function.__name__ in ("__get__", "__set__")
    if getattr(function.__self__ if is_property else function, "__name__", "") not in _HARMLESS:
        lift()
    with torch._C.DisableTorchFunctionSubclass():
        return function(*arguments, **(options or {}))
