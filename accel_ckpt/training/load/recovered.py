"""Going on from what `recover` has saved of a checkpoint that it could not make whole."""

from dataclasses import replace
from typing import Any

import torch

from accel_ckpt.store.remains import engine_file
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.load.verify import VerifiedCheckpoint
from accel_ckpt.training.log import logger
from accel_ckpt.view import OptimizerView


def usable_part(model: LiveModel, saved: OptimizerView | None, checkpoint: VerifiedCheckpoint) -> OptimizerView | None:
    """The saved optimizer state that this job can use, if `recover` has lost that of some parameters.

    Where a group shares one step count, that cannot fit both kept and fresh moments. So the whole group starts afresh.
    """
    if not (saved and checkpoint.remains and checkpoint.remains.fresh and model.has_optimizer):
        return saved
    backend = model.backend
    stepped = sum(len(group["params"]) for group in backend.torch_optimizer.param_groups)
    if not backend.holds_optimizer and stepped == sum(map(len, backend.groups())):
        return saved
    with_state = saved.slots.keys() | saved.scalars.keys()
    fresh = {name for group in backend.trained_names() if not with_state.issuperset(group) for name in group}
    slots = {name: state for name, state in saved.slots.items() if name not in fresh}
    scalars = {name: state for name, state in saved.scalars.items() if name not in fresh}
    return replace(saved, slots=slots, scalars=scalars)


def engine_state(checkpoint: VerifiedCheckpoint, saved_name: str) -> dict[str, Any]:
    """Empty unless the model was saved by a DeepSpeed engine."""
    file = checkpoint.folder / engine_file(saved_name)
    return torch.load(file) if checkpoint.remains and file.is_file() else {}


def report(checkpoint: VerifiedCheckpoint, models: list[LiveModel]) -> None:
    """On rank 0, after the load."""
    remains = checkpoint.remains
    assert remains
    at_step = "" if remains.step is None else f" at step {remains.step}"
    lines = [f"Going on{at_step} from {checkpoint.folder}, which `recover` saved from a damaged checkpoint."]
    lines += remains.losses()
    if remains.fresh and any(model.backend.holds_optimizer for model in models):
        lines.append("DeepSpeed has one step count for each parameter group, so those groups start afresh as a whole.")
    logger.warning(" ".join([*lines, *checkpoint.open().recovery_notes()]))
