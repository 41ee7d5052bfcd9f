"""Whether this release of DeepSpeed has the private names that we use."""

import itertools
import sys
from typing import Any

from accel_ckpt.training.backends.deepspeed.internals import swap
from accel_ckpt.training.backends.deepspeed.internals.optimizers import (
    COUNTERS,
    PLACEHOLDERS,
    is_trained,
    loss_scaler,
    wrapper_of,
)
from accel_ckpt.training.backends.deepspeed.internals.parameters import (
    ENGINE_MODULE,
    PARAMETER_FIELDS,
    around_rewriting,
    is_partitioned,
)
from accel_ckpt.versions import require_names

_ENGINE_METHODS = (
    "_copy_recovery_script",
    "_get_all_ckpt_names",
    "_get_all_zero_checkpoint_names",
    "_get_ckpt_name",
    "_get_non_moe_state_dict",
    "_get_rank_zero_ckpt_name",
    "_get_zero_ckpt_name",
    "_get_zero_param_shapes",
    "load_universal_checkpoint",
)
_ENGINE_FIELDS = (
    "basic_optimizer",
    "checkpoint_engine",
    "has_moe_layers",
    "_config",
    "mp_world_size",
    "pipeline_parallelism",
    "seq_dp_world_size",
    *COUNTERS,
)


def require_library() -> None:
    if module := sys.modules.get(ENGINE_MODULE):
        require_names("deepspeed", module, ("DeepSpeedEngine", *PLACEHOLDERS))
        require_names("deepspeed", module.DeepSpeedEngine, _ENGINE_METHODS)


def require_engine(engine: Any) -> None:
    """Raises if a name that this module uses for such an engine is not there."""
    require_library()
    require_names("deepspeed", engine, _ENGINE_FIELDS)
    optimizer = engine.optimizer
    if engine.zero_optimization_stage() == 3:
        parameter = next(filter(is_partitioned, engine.module.parameters()), next(engine.module.parameters(), None))
        require_names("deepspeed", parameter, () if parameter is None else PARAMETER_FIELDS)
        require_names("deepspeed", optimizer, itertools.chain(*around_rewriting(engine)))
    if (wrapper := wrapper_of(engine)) and is_trained(engine):
        require_names("deepspeed", optimizer, ["optimizer", *wrapper.names(optimizer)])
        require_names("deepspeed", loss_scaler(engine), ["cur_scale"] * engine.fp16_enabled())
    if swap.is_swapping(engine):
        require_names("deepspeed", optimizer, swap.OPTIMIZER_NAMES)
        require_names("deepspeed", optimizer.optimizer_swapper, swap.SWAPPER_NAMES)
