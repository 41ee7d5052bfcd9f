"""What the core knows of the job that it serves. A frontend fills it in from its own library."""

from dataclasses import dataclass
from typing import Any, Literal

import torch

from accel_ckpt.training.cluster.topology import Topology


@dataclass(frozen=True)
class Runtime:
    """It refers to no model, so whatever outlives a job may keep it."""

    topology: Topology
    device: torch.device
    scaler: Any = None
    """torch's gradient scaler, in fp16. A DeepSpeed engine has its own."""
    uses_deepspeed: bool = False
    fsdp_files: Literal["sharded", "full"] | None = None
    """The kind of state dict that FSDP is set to save. None if the frontend's library has not set up FSDP."""
