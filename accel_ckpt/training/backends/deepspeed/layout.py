"""Whether a tag folder was written by an engine of this very layout, which DeepSpeed's own load hardly checks."""

from typing import Any

from accel_ckpt.formats.zero.files import ZeroFiles
from accel_ckpt.training.backends.deepspeed.internals import optimizers, splits
from accel_ckpt.view import Shape

STAGE_BOUNDARIES = "pipeline_parts"
"""Our addition to a pipeline's model files."""


def _listed(groups: Any) -> list[list[tuple[str, Shape]]]:
    return [[(name, tuple(shape)) for name, shape in group.items()] for group in groups]


def has_same_ranks(engine: Any, files: ZeroFiles) -> bool:
    state, saved, live = files.model_state, files.layout, splits.layout_of(engine)
    is_alike = (saved.tensor, saved.pipeline) == (live.tensor, live.pipeline)
    is_alike &= saved.is_data_before_experts == live.is_data_before_experts
    # The shapes, if they are listed, show each layer's degree. Else the files show only the largest.
    is_alike &= bool(saved.experts) == bool(live.experts)
    is_alike &= bool(state.get("param_shapes")) or saved.experts[-1:] == live.experts[-1:]
    return is_alike and state.get("dp_world_size", files.world) == engine.seq_dp_world_size


def has_same_shapes(engine: Any, files: ZeroFiles) -> bool:
    """On rank 0, under ZeRO. With experts, DeepSpeed 0.16 lists none."""
    saved = files.model_state.get("param_shapes")
    return not saved or _listed(saved) == _listed(optimizers.flat_shapes(engine))


def has_same_partitions(engine: Any, files: ZeroFiles) -> bool:
    """On rank 0, under ZeRO."""
    first = files.optimizer(0)
    is_alike = first.stage == engine.zero_optimization_stage() and has_same_shapes(engine, files)
    return is_alike and optimizers.partition_layout(engine) == (first.world, first.runs, first.is_bf16_optimizer)


def has_same_stages(engine: Any, files: ZeroFiles, groups: list[list[list[str]]]) -> bool:
    """`groups` has the names that each live stage trains."""
    state = files.model_state
    if files.layout.pipeline != len(groups):
        return False
    if STAGE_BOUNDARIES in state:
        return list(state[STAGE_BOUNDARIES]) == splits.stage_boundaries(engine)
    if not files.has_optimizer_shards:  # Nothing else says which stage had a layer.
        return True
    saved = [{name for shapes in part.model_state["param_shapes"] for name in shapes} for part in files.parts]
    return saved == [{name for names in stage for name in names} for stage in groups]
