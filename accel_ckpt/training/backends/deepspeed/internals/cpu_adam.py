"""The powers of its betas that DeepSpeedCPUAdam keeps in compiled code, where no checkpoint reaches them.

It multiplies them from step to step, and calls `pow` after a jump, as at a resume. The two differ in their last bits.
"""

from typing import Any

import torch

from accel_ckpt.training.state import steps

_NEGLIGIBLE = 1e-9
"""A power below this no longer changes `1 - power` in float32."""


def catch_up(optimizer: Any, updates: int) -> None:
    """After a load: takes the saved run's steps again, on empty tensors. `updates` is how many the engine counted."""
    if not hasattr(optimizer, "ds_opt_adam"):
        return
    group, last, empty = optimizer.param_groups[-1], steps.kept_by(optimizer), torch.empty(0)
    has_jumped = last > updates  # ZenFlow numbers its updates by the batch.
    first = last if has_jumped or max(group["betas"]) ** last < _NEGLIGIBLE else 0
    for step in range(first, last + 1):
        options = 0.0, *group["betas"], group["eps"], 0.0, True
        optimizer.ds_opt_adam.adam_update(optimizer.opt_id, step, *options, empty, empty, empty, empty)
