"""What one rank's optimizer file holds, in the same terms at every ZeRO stage."""

from typing import Any, NamedTuple

from accel_ckpt.formats import limits
from accel_ckpt.formats.optimizers import is_scalar
from accel_ckpt.formats.torch_archive.pickles import UnknownObject
from accel_ckpt.location import Location
from accel_ckpt.view import LazyTensor

ZENFLOW = "accel_ckpt.zenflow"
"""Under this key we save the state of ZenFlow that DeepSpeed does not. At stage 3 that includes the working weights."""


class OptimizerShard(NamedTuple):
    """One rank's part. Lists run over its flat tensors: groups at stages 1 and 2, sub-groups at stage 3."""

    stage: int
    world: int
    masters: list[LazyTensor]
    states: list[dict[str, Any]]
    group_indices: list[int]
    param_groups: list[dict[str, Any]]
    runs: list[int]
    """Each flat tensor's length with its padding."""
    gaps: list[list[int]] | None
    """The padding after each parameter in each flat tensor."""
    is_bf16_optimizer: bool
    counts: list[int]
    """The number of ranks that share each flat tensor. For experts that is less than `world`."""
    slices: list[dict[str, Any]]
    """Below stage 3, the parameters that each flat tensor has a part of, with that part's `numel`."""

    @property
    def step(self) -> float | None:
        entries = (*self.states, *self.param_groups)
        step = next((entry["step"] for entry in entries if is_scalar(entry.get("step", ""))), None)
        return float(step.read()[0]) if isinstance(step, LazyTensor) else step


def checked_world(file: Location, count: Any) -> int:
    world: int = max(count) if isinstance(count, list) else count
    if type(world) is not int or world < 1:
        raise ValueError("its number of ranks is no positive number")
    limits.enforce(file, "ranks", world, limits.RANKS)
    return world


def loss_scale_in(saved: dict[str, Any]) -> dict[str, Any]:
    """The state of the loss scaler as plain data, wherever the optimizer's class keeps it."""
    scale = getattr(saved.get("loss_scaler"), "fields", saved).get("cur_scale")
    return {"dynamic_loss_scale": saved.get("dynamic_loss_scale"), "cur_scale": scale}


def optimizer_shard(file: Location, saved: dict[str, Any]) -> OptimizerShard:
    stage = saved.get("zero_stage", 1)  # BF16_Optimizer, which serves stage 1, leaves it out.
    stage = int(stage.arguments[0] if isinstance(stage, UnknownObject) else stage)
    masters = list(saved["fp32_flat_groups" if stage == 3 else "single_partition_of_fp32_groups"])
    if stage == 3 and ZENFLOW in saved:
        masters = list(saved[ZENFLOW]["weights"])
    runs = [master.numel for master in masters]
    if stage < 3 and "zero_stage" in saved:  # These masters were saved without their padding.
        runs = [run + int(padding) for run, padding in zip(runs, saved["group_paddings"], strict=True)]
    base = saved.get("optimizer_state_dict" if stage == 3 else "base_optimizer_state")
    param_groups: list[dict[str, Any]] = []
    group_indices = list(range(len(masters)))
    if isinstance(base, dict) and "param_groups" not in base:  # A wrapper's state, which only it can read.
        states = [{"wrapped state": base}] * len(masters)
    elif isinstance(base, dict):
        param_groups = [dict(group) for group in base["param_groups"]]
        owners = [(index, key) for index, group in enumerate(param_groups) for key in group["params"]]
        if len(owners) != len(masters):
            raise ValueError(f"its optimizer has {len(owners)} flat tensors and {len(masters)} masters")
        group_indices = [index for index, _ in owners]
        states = [dict(base["state"].get(key, {})) for _, key in owners]
    else:  # An elastic checkpoint lists the states alone, and a stripped one has none.
        states = [dict(state) for state in base or [{}] * len(masters)]
    by_group = [entry["partition_count"] for entry in saved.get("ds_zero_partition_groups") or ()]
    counts = by_group or saved["partition_count"]
    return OptimizerShard(
        stage=stage,
        world=checked_world(file, saved["partition_count"]),
        masters=masters,
        states=states,
        group_indices=group_indices,
        param_groups=param_groups,
        runs=runs,
        gaps=saved.get("param_alignment_paddings"),
        is_bf16_optimizer="zero_stage" not in saved,
        counts=counts if isinstance(counts, list) else [counts] * len(masters),
        slices=saved.get("param_slice_mappings") or [],
    )
