"""Whether a tag folder was written by an engine of this very layout, which DeepSpeed's own load hardly checks."""

from typing import Any

from accel_ckpt.formats.torch_archive.read import read_torch_file
from accel_ckpt.formats.zero.files import ZeroFiles
from accel_ckpt.training.backends.deepspeed.internals import optimizers, splits
from accel_ckpt.view import Shape

STAGE_BOUNDARIES = "pipeline_parts"
"""Our addition to a pipeline's model files."""


def _listed(groups: Any) -> list[list[tuple[str, Shape]]]:
    return [[(name, tuple(shape)) for name, shape in group.items()] for group in groups]


def has_same_ranks(engine: Any, files: ZeroFiles) -> bool:
    state = files.model_state
    saved = state.get("dp_world_size"), state.get("mp_world_size", 1), state.get("num_experts") or None
    return saved == (engine.seq_dp_world_size, engine.mp_world_size, list(engine.num_experts) or None) and (
        not engine.has_moe_layers or splits.rank_order(state.get("ds_config") or {}) == splits.rank_order(engine.config)
    )


def is_split(files: ZeroFiles) -> bool:
    state = files.model_state
    return bool(state.get("mp_world_size", 1) > 1 or state.get("num_experts") or state["module"] is None)


def was_swapping(files: ZeroFiles) -> bool:
    return (files.folder / "offloaded_tensors").is_dir()


def has_same_expert_ranks(engine: Any, files: ZeroFiles) -> bool:
    """Without ZeRO, where each expert-parallel rank writes an optimizer file."""
    written = {name.split("_")[2] for name in files.folder.names() if name.startswith("expp_rank_")}
    return len(written) == splits.expert_ranks(engine)


def has_same_shapes(engine: Any, files: ZeroFiles) -> bool:
    """On rank 0, under ZeRO."""
    return _listed(files.model_state.get("param_shapes") or ()) == _listed(optimizers.flat_shapes(engine))


def has_same_partitions(engine: Any, files: ZeroFiles) -> bool:
    """On rank 0, under ZeRO."""
    first = files.optimizer(0)
    is_alike = first.stage == engine.zero_optimization_stage() and has_same_shapes(engine, files)
    return is_alike and optimizers.partition_layout(engine) == (first.world, first.runs, first.is_bf16_optimizer)


def has_same_stages(engine: Any, files: ZeroFiles, groups: list[list[list[str]]]) -> bool:
    """`groups` has the names that each live stage trains."""
    state = files.model_state
    if state["module"] is not None or state["mp_world_size"] != len(groups):
        return False
    if STAGE_BOUNDARIES in state:
        return list(state[STAGE_BOUNDARIES]) == splits.stage_boundaries(engine)
    for stage, live in enumerate(groups if state.get("param_shapes") else ()):
        saved = read_torch_file(files.folder / f"mp_rank_{stage:02d}_model_states.pt").value["param_shapes"]
        if {name for group in saved for name in group} != {name for group in live for name in group}:
            return False
    return True
