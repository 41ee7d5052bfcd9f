"""The masters, groups and counters inside DeepSpeed's optimizer classes."""

import itertools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from accel_ckpt.errors import UnsupportedError
from accel_ckpt.training.backends.deepspeed.internals import swap
from accel_ckpt.training.backends.deepspeed.internals.parameters import (
    ENGINE_MODULE,
    call_each,
    own_elements,
    partition_group,
)
from accel_ckpt.versions import recent_deepspeed_names

PLACEHOLDERS = ("DeepSpeedZeRoOffload", "DummyOptim")
COUNTERS = ("global_steps", "global_samples", "skipped_steps")
_GAPS = "round_robin_bit16_padding"


@dataclass(frozen=True)
class _Wrapper:
    """What one of DeepSpeed's optimizer classes calls the things that we use."""

    masters: str
    groups: str
    """The model's parameters, in the user's order."""
    flat_order: str
    """The same, in the order in which they lie in the masters."""
    is_sharded: bool = True
    before_load: tuple[str, ...] = ()
    after_load: tuple[str, ...] = ()
    others: tuple[str, ...] = ()
    recent: tuple[str, ...] = ()
    """Those that older releases lack."""

    def names(self, optimizer: Any) -> list[str]:
        names = (self.masters, self.groups, self.flat_order, *self.before_load, *self.after_load, *self.others)
        return [name for name in names if name not in self.recent] + recent_deepspeed_names(optimizer, self.recent)


_RELINK = ("_link_all_hp_params", "_relink_hp_params_optimizer_state")
_ZERO3 = _Wrapper(
    "fp32_partitioned_groups_flat",
    "fp16_groups",
    "fp16_groups",
    before_load=("_set_fp32_optimizer_param_groups",),
    after_load=("_clear_fp32_optimizer_param_groups", "_move_state_to_backup_optimizer", "_link_all_hp_params"),
    others=("fp16_partitioned_groups_flat_numel", "loss_scaler", "sub_group_to_group_id", "swap_optimizer"),
    recent=("_move_state_to_backup_optimizer",),
)
_ZERO2 = _Wrapper(
    "single_partition_of_fp32_groups",
    "bit16_groups",
    "round_robin_bit16_groups",
    after_load=_RELINK,
    others=("loss_scaler", "real_dp_process_group", "update_lp_params"),
    recent=(_RELINK[1], _GAPS),
)
_BF16 = _Wrapper(
    "fp32_groups_flat_partition",
    "bf16_groups",
    "bf16_groups",
    after_load=_RELINK,
    others=("real_dp_process_group", "update_lp_params"),
    recent=(_RELINK[1],),
)
_FUSED = _Wrapper("fp32_groups_flat", "fp16_groups", "fp16_groups", is_sharded=False)
_UNFUSED = _Wrapper("fp32_groups", "fp16_groups", "fp16_groups", is_sharded=False)
_MICS = "MiCS_Optimizer"
_WRAPPERS = {
    "DeepSpeedZeroOptimizer_Stage3": _ZERO3,
    _MICS: _ZERO3,
    "DeepSpeedZeroOptimizer": _ZERO2,
    "BF16_Optimizer": _BF16,
    "FP16_Optimizer": _FUSED,
    "FP16_UnfusedOptimizer": _UNFUSED,
}
"""By the exact class: a subclass may cut its partitions in another way."""


def wrapper_of(engine: Any) -> _Wrapper | None:
    if getattr(engine, "zenflow", False):  # Its weights run ahead of their masters.
        return None
    return _WRAPPERS.get(type(engine.optimizer).__name__)


def is_mics(engine: Any) -> bool:
    return type(engine.optimizer).__name__ == _MICS


def has_known_optimizer(engine: Any) -> bool:
    """Any other is saved and loaded by DeepSpeed alone."""
    return wrapper_of(engine) is not None or engine.optimizer is engine.basic_optimizer


def is_trained(engine: Any) -> bool:
    """A frozen engine has no optimizer, ZeRO-3's offload hooks in its place, or a wrapper around a dummy."""
    placeholders = tuple(getattr(sys.modules[ENGINE_MODULE], name) for name in PLACEHOLDERS)
    layers = engine.optimizer, getattr(engine.optimizer, "optimizer", None)
    return engine.optimizer is not None and not any(isinstance(layer, placeholders) for layer in layers)


def backup_optimizers(engine: Any) -> list[Any]:
    """Under partial offload, another Adam steps what stays on the device. Older releases do not save its state."""
    backup = getattr(engine.optimizer, "backup_optimizer", None)
    is_saved = hasattr(engine.optimizer, "_move_state_to_backup_optimizer")
    return [backup] if backup is not None and is_saved else []


def optimized_parameters(engine: Any) -> list[list[torch.nn.Parameter]]:
    """The model's own parameters by group, in the user's order. Empty for an optimizer that we do not know."""
    optimizer, wrapper = engine.optimizer, wrapper_of(engine)
    if wrapper is None:
        return [list(group["params"]) for group in optimizer.param_groups] if has_known_optimizer(engine) else []
    if wrapper is not _ZERO3:
        return [list(group) for group in getattr(optimizer, wrapper.groups)]
    groups: list[list[torch.nn.Parameter]] = [[] for _ in optimizer.optimizer.param_groups]
    for index, parameters in enumerate(optimizer.fp16_groups):
        groups[optimizer.sub_group_to_group_id[index]] += parameters
    return groups


class FlatMaster(NamedTuple):
    master: torch.Tensor
    parameters: list[torch.nn.Parameter]
    rank: int = 0
    world: int = 1
    """The ranks that the parameters are cut across, of which this is number `rank`."""
    gaps: list[int] | None = None


def is_also_the_weights(flat: FlatMaster) -> bool:
    """In float32, ZeRO-3 steps the very memory that the model runs with."""
    held = (getattr(parameter, "ds_tensor", parameter) for parameter in flat.parameters[:1])
    return any(each.untyped_storage().data_ptr() == flat.master.untyped_storage().data_ptr() for each in held)


def flat_masters(engine: Any) -> list[FlatMaster] | None:
    """What the optimizer steps in place of the parameters; None if it steps those themselves."""
    optimizer, wrapper = engine.optimizer, wrapper_of(engine)
    if not has_known_optimizer(engine):
        raise unknown_optimizer(engine)
    if wrapper is None:
        return None
    masters, groups = getattr(optimizer, wrapper.masters), getattr(optimizer, wrapper.flat_order)
    if wrapper is _UNFUSED:
        pairs = zip(itertools.chain(*masters), itertools.chain(*groups), strict=True)
        return [FlatMaster(master, [parameter]) for master, parameter in pairs]
    if not wrapper.is_sharded:
        return [FlatMaster(master, list(parameters)) for master, parameters in zip(masters, groups, strict=True)]
    cuts = [partition_group(group[0]) for group in groups] if wrapper is _ZERO3 else optimizer.real_dp_process_group
    gaps = getattr(optimizer, _GAPS) if _GAPS in wrapper.names(optimizer) else None
    return [
        FlatMaster(master, list(parameters), dist.get_rank(cut), dist.get_world_size(cut), gap)
        for master, parameters, cut, gap in zip(masters, groups, cuts, gaps or itertools.repeat(None), strict=False)
    ]


def fragment_views(engine: Any) -> list[torch.Tensor]:
    """Below stage 3, `safe_set_full_fp32_param` and its kin write through these."""
    parameters = itertools.chain(*optimized_parameters(engine))
    mappings = filter(None, (getattr(parameter, "_hp_mapping", None) for parameter in parameters))
    return [view for each in mappings for view in (each.hp_fragment, *(each.optim_fragment or {}).values())]


def unknown_optimizer(engine: Any) -> UnsupportedError:
    return UnsupportedError(
        f"accel_ckpt does not know how {type(engine.optimizer).__name__} spreads its state over the ranks, so it "
        "cannot reshard into it. Nothing was loaded. Resume with the ZeRO settings and the number of ranks that saved, "
        "or give the model its weights before it is prepared."
    )


def flat_shapes(engine: Any) -> Any:
    """The names and shapes in each flat tensor."""
    return engine._get_zero_param_shapes()


def partition_layout(engine: Any) -> tuple[int, list[int], bool]:
    """The most ranks that a flat tensor is cut across, each one's length, and whether BF16_Optimizer holds them."""
    wrapper, flats = wrapper_of(engine), flat_masters(engine) or []
    runs = engine.optimizer.fp16_partitioned_groups_flat_numel if wrapper is _ZERO3 else None
    world = max((flat.world for flat in flats), default=0)
    return world, list(runs or (flat.master.numel() for flat in flats)), wrapper is _BF16


def update_working_weights(engine: Any) -> None:
    """From the masters, as after a step. A collective."""
    if wrapper_of(engine) in (_ZERO2, _BF16):
        engine.optimizer.update_lp_params()
        return
    if swap.is_swapping(engine):
        engine.optimizer.reset_swap_buffers()
        return
    for flat in flat_masters(engine) or ():
        targets = list(map(own_elements, flat.parameters))
        parts = flat.master.detach().view(-1).split([target.numel() for target in targets])
        for target, part in zip(targets, parts, strict=True):
            target.copy_(part.view(target.shape))


@contextmanager
def masters_in_groups(engine: Any) -> Iterator[None]:
    """For loading the inner optimizer's state. ZeRO-3 keeps that optimizer's groups empty between steps."""
    optimizer, wrapper = engine.optimizer, wrapper_of(engine)
    call_each(optimizer, wrapper.before_load if wrapper else ())
    yield
    call_each(optimizer, [name for name in wrapper.after_load if name in wrapper.names(optimizer)] if wrapper else ())


def loss_scaler(engine: Any) -> Any:
    """What has `cur_scale` under fp16. Without ZeRO, older releases keep it in the optimizer itself."""
    if wrapper_of(engine) in (_ZERO2, _ZERO3):
        return engine.optimizer.loss_scaler
    return getattr(engine.optimizer, "loss_scale_config", engine.optimizer)


def dynamic_loss_scale(optimizer_state: dict[str, Any]) -> float | None:
    if not optimizer_state.get("dynamic_loss_scale"):
        return None
    return float(getattr(optimizer_state.get("loss_scaler"), "cur_scale", None) or optimizer_state["cur_scale"])


def counters(engine: Any) -> dict[str, Any]:
    scale = loss_scaler(engine).cur_scale if engine.fp16_enabled() and wrapper_of(engine) else None
    return {"global_steps": engine.global_steps, "skipped_steps": engine.skipped_steps, "loss scale": scale}


def restore_counters(engine: Any, state: dict[str, Any], optimizer_state: dict[str, Any]) -> None:
    for counter in COUNTERS:
        setattr(engine, counter, state.get(counter, getattr(engine, counter)))
    saved = optimizer_state.get("loss_scaler")
    if saved is not None and type(saved) is type(loss_scaler(engine)):
        engine.optimizer.loss_scaler = saved
    elif (scale := dynamic_loss_scale(optimizer_state)) and engine.fp16_enabled():
        loss_scaler(engine).cur_scale = scale
