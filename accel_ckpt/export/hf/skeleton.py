"""A copy of a model's modules without weights, on which a library's saving code can run on one rank alone."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch

from accel_ckpt.export.hf.classes import own_class
from accel_ckpt.view import WRAPPED, Shape


def shape_of(tensor: torch.Tensor) -> Shape:
    """The real shape, also of the empty tensor that ZeRO-3 leaves in a parameter's place. A lazy one has none yet."""
    return (0,) if torch.nn.parameter.is_lazy(tensor) else tuple(getattr(tensor, "ds_shape", tensor.shape))


def skeleton_of(model: Any, state: Mapping[str, torch.Tensor]) -> Any:
    """A copy of the model without wrappers such as FSDP's, whose weights are the meta tensors in `state`.

    A model built anew from the config would lack what was attached to the live one, and how that was loaded.
    """
    copies: dict[int, Any] = {}

    def copy_of(module: torch.nn.Module, prefix: str) -> Any:
        if inner := [child for name, child in module._modules.items() if name in WRAPPED and child is not None]:
            return copies.setdefault(id(module), copy_of(inner[0], prefix))
        if id(module) in copies:
            return copies[id(module)]
        twin = copies[id(module)] = object.__new__(own_class(module))
        # FSDP1 may keep its parameters as plain attributes.
        loose = {n: t for n, t in vars(module).items() if isinstance(t, torch.Tensor) and prefix + n in state}
        parameters = {n: p for n, p in module._parameters.items() if n != "_flat_param"} | loose
        vars(twin).update(
            {name: value for name, value in vars(module).items() if name not in loose},
            _parameters={n: p if p is None else parameter(p, prefix + n) for n, p in parameters.items()},
            _buffers={n: state.get(prefix + n, buffer) for n, buffer in module._buffers.items()},
            _modules={n: m if m is None else copy_of(m, f"{prefix}{n}.") for n, m in module._modules.items()},
            _state_dict_pre_hooks=OrderedDict(),
        )
        return twin

    def parameter(live: torch.Tensor, name: str) -> torch.nn.Parameter:
        stand_in = state[name] if name in state else torch.empty(shape_of(live), device="meta")
        return torch.nn.Parameter(stand_in, live.requires_grad)

    def redirected(value: Any) -> Any:
        if type(value) is dict:
            return {key: redirected(item) for key, item in value.items()}
        if type(value) is list:
            return list(map(redirected, value))
        return copies.get(id(value), value)

    skeleton = copy_of(model, "")
    for twin in copies.values():  # Modules also refer to each other outside the tree.
        vars(twin).update(redirected(vars(twin)))
    return skeleton
