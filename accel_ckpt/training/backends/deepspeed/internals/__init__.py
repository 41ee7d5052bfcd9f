"""Every use of DeepSpeed's private attributes. DeepSpeed is imported only by a job that already uses it."""

from accel_ckpt.training.backends.deepspeed.internals.checks import require_engine, require_library
from accel_ckpt.training.backends.deepspeed.internals.files import read_state
from accel_ckpt.training.backends.deepspeed.internals.optimizers import dynamic_loss_scale

__all__ = ["dynamic_loss_scale", "read_state", "require_engine", "require_library"]
