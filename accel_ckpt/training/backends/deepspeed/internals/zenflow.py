"""ZenFlow's state, of which DeepSpeed saves none: its counts, its selection, and that selection's own optimizer.

Between two full updates it also holds the gradients gathered so far, and weights that are ahead of their masters.
"""

from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from accel_ckpt.formats.zero.optimizer_file import ZENFLOW
from accel_ckpt.training.backends.deepspeed.internals.files import read_state

_OF_THE_ENGINE = ("micro_steps", "update_interval")
_OF_THE_OPTIMIZER = (
    "micro_step",
    "micro_step_id",
    "update_interval",
    "zenflow_need_update",
    "zenflow_state",
    "num_need_update",
    "_offload_accumulated_param_ids",
    "_offload_partition_only_param_ids",
    "_offload_unpublished_param_ids",
    "_offload_boundary_param_ids",
    "_epilogue_ran_this_backward",
)
_ON_THE_HOST = ("exp_avg_cpu_data", "exp_avg_sq_cpu_data")
_OF_A_PARAMETER = (
    "selected_indices",
    "partition_selected_indices",
    "selected_shape",
    "complete_column_offset",
    "complete_numel",
    "non_critic_sum",
    "avg_critic_sum",
    *_ON_THE_HOST,
)
_OF_THE_LAST_BATCH = ("selected_grad", "temp_selected_param")


def is_used(engine: Any) -> bool:
    return bool(getattr(engine, "zenflow", False))


def steps_in_another_process(engine: Any) -> bool:
    """With `overlap_step`, Adam's moments lie in a process that offers no way to read or set them."""
    return is_used(engine) and bool(engine.overlap_step)


def state_of(engine: Any) -> dict[str, Any]:
    optimizer, selective = engine.optimizer, engine.optimizer.selective_optimizer
    state = {
        "engine": _attributes(engine, _OF_THE_ENGINE),
        "optimizer": _attributes(optimizer, _OF_THE_OPTIMIZER),
        "parameters": [_attributes(parameter, _OF_A_PARAMETER) for parameter in _parameters(engine)],
        "slots": [dict(selective.state.get(parameter, {})) for parameter in _parameters(engine)],
        "rates": [group["lr"] for group in selective.param_groups],
    }
    if engine.zero_optimization_stage() == 3:
        state["weights"] = list(optimizer.fp16_partitioned_groups_flat)
        state["gradients"] = optimizer.grad_partitions_flat_buffer
    elif getattr(optimizer, "_offload_accumulated_param_ids", None):
        state["gradients"] = list(optimizer.accumulated_grads_in_cpu)
    return state


def saved_in(engine: Any, folder: Path) -> dict[str, Any] | None:
    """This rank's."""
    file = engine._get_zero_ckpt_name(str(folder.parent), folder.name)
    state: dict[str, Any] | None = read_state(file)["optimizer_state_dict"].get(ZENFLOW)
    return state


def restore(engine: Any, state: dict[str, Any]) -> None:
    """After DeepSpeed's own load."""
    optimizer, selective = engine.optimizer, engine.optimizer.selective_optimizer
    vars(engine).update(state["engine"])
    vars(optimizer).update(state["optimizer"])
    for group, rate in zip(selective.param_groups, state["rates"], strict=True):
        group["lr"] = rate
    for parameter, attributes, slots in zip(_parameters(engine), state["parameters"], state["slots"], strict=True):
        for name in (*_OF_A_PARAMETER, *_OF_THE_LAST_BATCH):
            vars(parameter).pop(name, None)
        for name, value in attributes.items():
            setattr(parameter, name, _copied(value, "cpu" if name in _ON_THE_HOST else engine.device))
        selective.state[parameter] = _copied(slots, engine.device)
    if engine.zero_optimization_stage() == 3:
        for weights, saved in zip(optimizer.fp16_partitioned_groups_flat, state["weights"], strict=True):
            weights.detach().copy_(saved)
        optimizer.grad_partitions_flat_buffer.copy_(state["gradients"])
    elif "gradients" in state:
        optimizer.accumulated_grads_in_cpu = _copied(state["gradients"], "cpu")


def _parameters(engine: Any) -> list[torch.Tensor]:
    optimizer = engine.optimizer
    groups = optimizer.fp16_groups if engine.zero_optimization_stage() == 3 else optimizer.bit16_groups
    return [parameter for group in groups for parameter in group]


def _attributes(owner: Any, names: tuple[str, ...]) -> dict[str, Any]:
    """Which of them exist depends on the options, the stage and the step."""
    return {name: vars(owner)[name] for name in names if name in vars(owner)}


def _copied(value: Any, device: torch.device | str) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, copy=True), value)
