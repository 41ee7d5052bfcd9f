"""The scales of 4-bit weights, which bitsandbytes puts into a state dict and does not take back from one."""

from pathlib import Path
from typing import Any

import torch

from accel_ckpt.errors import CheckpointError, first_few


def scales_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """They are named below their weight, as `q_proj.weight.absmax` is."""
    named = module.named_parameters(remove_duplicate=False)
    prefixes = tuple(f"{name}." for name, parameter in named if getattr(parameter, "quant_state", None) is not None)
    if not prefixes:
        return {}
    return {name: value for name, value in module.state_dict().items() if name.startswith(prefixes)}


def require_same_scales(scales: dict[str, torch.Tensor], saved: dict[str, Any], file: Path) -> None:
    """The saved 4-bit weights would mean other numbers under this job's scales."""
    if others := [name for name in scales if name in saved and not torch.equal(scales[name].cpu(), saved[name])]:
        raise CheckpointError(
            f"{file} holds weights that were quantized with other scales than this job's: {first_few(others)}. "
            "Start from the same base model, with the same quantization settings."
        )
