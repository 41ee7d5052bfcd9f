"""The modules that DeepSpeed, DDP, FSDP and torch.compile put around the user's."""

import sys
from typing import Any

import torch
from torch.nn.parallel import DataParallel, DistributedDataParallel


def is_engine(model: object) -> bool:
    """DeepSpeed is imported only by a job that already uses it."""
    module = sys.modules.get("deepspeed.runtime.engine")
    return module is not None and isinstance(model, module.DeepSpeedEngine)


def uncompiled(model: Any) -> Any:
    return _child(model, "_orig_mod", model)


def unwrap(model: Any) -> torch.nn.Module:
    if is_engine(model) or isinstance(model, DistributedDataParallel | DataParallel):
        return unwrap(model.module)
    inner = _child(model, "_orig_mod", _child(model, "_fsdp_wrapped_module", None))
    return model if inner is None else unwrap(inner)


def _child(model: Any, name: str, default: Any) -> Any:
    """TorchScript's table of children has no `get`."""
    return model._modules[name] if name in model._modules else default  # noqa: SIM401
