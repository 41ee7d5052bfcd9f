"""Every use of DeepSpeed's private attributes. DeepSpeed is imported only by a job that already uses it."""

import glob
import itertools
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch.utils._pytree import tree_map_only

from accel_ckpt.errors import UnsupportedError
from accel_ckpt.formats.torch_archive.read import is_legacy
from accel_ckpt.location import LocalPath
from accel_ckpt.versions import recent_deepspeed_names, require_names

_ENGINE_MODULE = "deepspeed.runtime.engine"
_PLACEHOLDERS = ("DeepSpeedZeRoOffload", "DummyOptim")
_ENGINE_METHODS = (
    "_copy_recovery_script",
    "_get_all_ckpt_names",
    "_get_all_zero_checkpoint_names",
    "_get_rank_zero_ckpt_name",
    "_get_zero_ckpt_name",
    "_get_zero_param_shapes",
    "load_universal_checkpoint",
)
_COUNTERS = ("global_steps", "global_samples", "skipped_steps")
_ENGINE_FIELDS = (
    "basic_optimizer",
    "checkpoint_engine",
    "has_moe_layers",
    "mp_world_size",
    "pipeline_parallelism",
    "seq_dp_world_size",
    *_COUNTERS,
)
_PARAMETER_FIELDS = ("ds_id", "ds_numel", "ds_secondary_tensor", "ds_shape", "ds_status", "ds_tensor")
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
    others=("loss_scaler", "update_lp_params"),
    recent=(_RELINK[1], _GAPS),
)
_BF16 = _Wrapper(
    "fp32_groups_flat_partition",
    "bf16_groups",
    "bf16_groups",
    after_load=_RELINK,
    others=("update_lp_params",),
    recent=(_RELINK[1],),
)
_FUSED = _Wrapper("fp32_groups_flat", "fp16_groups", "fp16_groups", is_sharded=False)
_UNFUSED = _Wrapper("fp32_groups", "fp16_groups", "fp16_groups", is_sharded=False)
_WRAPPERS = {
    "DeepSpeedZeroOptimizer_Stage3": _ZERO3,
    "DeepSpeedZeroOptimizer": _ZERO2,
    "BF16_Optimizer": _BF16,
    "FP16_Optimizer": _FUSED,
    "FP16_UnfusedOptimizer": _UNFUSED,
}
"""By the exact class: a subclass may cut its partitions in another way, as MiCS does."""


def _wrapper_of(engine: Any) -> _Wrapper | None:
    return _WRAPPERS.get(type(engine.optimizer).__name__)


def has_known_optimizer(engine: Any) -> bool:
    """Any other is saved and loaded by DeepSpeed alone."""
    return _wrapper_of(engine) is not None or engine.optimizer is engine.basic_optimizer


def require_library() -> None:
    if module := sys.modules.get(_ENGINE_MODULE):
        require_names("deepspeed", module, ("DeepSpeedEngine", *_PLACEHOLDERS))
        require_names("deepspeed", module.DeepSpeedEngine, _ENGINE_METHODS)


def require_engine(engine: Any) -> None:
    """Raises if a name that this module uses for such an engine is not there."""
    require_library()
    require_names("deepspeed", engine, _ENGINE_FIELDS)
    optimizer = engine.optimizer
    if engine.zero_optimization_stage() == 3:
        parameter = next(filter(is_partitioned, engine.module.parameters()), next(engine.module.parameters(), None))
        require_names("deepspeed", parameter, () if parameter is None else _PARAMETER_FIELDS)
        require_names("deepspeed", optimizer, itertools.chain(*_around_rewriting(engine)))
    if (wrapper := _wrapper_of(engine)) and is_trained(engine):
        require_names("deepspeed", optimizer, ["optimizer", *wrapper.names(optimizer)])
        require_names("deepspeed", _loss_scaler(engine), ["cur_scale"] * engine.fp16_enabled())


def is_trained(engine: Any) -> bool:
    """A frozen engine has no optimizer, ZeRO-3's offload hooks in its place, or a wrapper around a dummy."""
    placeholders = tuple(getattr(sys.modules[_ENGINE_MODULE], name) for name in _PLACEHOLDERS)
    layers = engine.optimizer, getattr(engine.optimizer, "optimizer", None)
    return engine.optimizer is not None and not any(isinstance(layer, placeholders) for layer in layers)


def _call(optimizer: Any, methods: Iterable[str]) -> None:
    for method in methods:
        getattr(optimizer, method)()


def differs_by_rank(engine: Any) -> bool:
    """Whether ranks hold different parameters under one name, as with expert, tensor or pipeline parallelism."""
    return bool(engine.has_moe_layers or engine.mp_world_size > 1 or engine.pipeline_parallelism)


def is_partitioned(tensor: object) -> bool:
    return hasattr(tensor, "ds_id")


def is_gathered(tensor: Any) -> bool:
    """Small ZeRO-3 parameters stay whole between steps, beside their fragments."""
    return is_partitioned(tensor) and tensor.ds_status.name == "AVAILABLE" and tensor.numel() == tensor.ds_numel


def full_shape(tensor: Any) -> tuple[int, ...]:
    return tuple(getattr(tensor, "ds_shape", tensor.shape))


def full_numel(tensor: Any) -> int:
    return math.prod(full_shape(tensor))


def local_fragment(parameter: Any) -> torch.Tensor:
    """This rank's part of a ZeRO-3 parameter, with its padding."""
    fragment: Any = parameter.ds_tensor
    if fragment.numel() != fragment.ds_numel or fragment.dtype != parameter.dtype:
        raise UnsupportedError(
            "A frozen parameter is quantized by DeepSpeed or offloaded to NVMe, and cannot be saved or restored "
            'exactly. Pass frozen="skip" for its model.'
        )
    return fragment.data  # type: ignore[no-any-return]


@contextmanager
def gathered(module: torch.nn.Module) -> Iterator[None]:
    """One at a time: of several, DeepSpeed 0.16 waits only for the last."""
    from deepspeed.runtime.zero import GatheredParameters

    with ExitStack() as stack:
        for parameter in filter(is_partitioned, module.parameters()):
            stack.enter_context(GatheredParameters([parameter]))
        yield


@contextmanager
def rewriting_fragments(module: torch.nn.Module, engine: Any) -> Iterator[None]:
    """Drops the gathered and hpZ copies of ZeRO-3 parameters, which would outlive a change to their fragments."""
    before, after = _around_rewriting(engine)
    _call(engine and engine.optimizer, before)
    yield
    parameter: Any
    for parameter in filter(is_partitioned, module.parameters()):
        parameter.ds_secondary_tensor = None
    _call(engine and engine.optimizer, after)


def _around_rewriting(engine: Any) -> tuple[list[str], list[str]]:
    """The optimizer's methods to call before and after."""
    if engine is None or engine.optimizer is None or engine.zero_optimization_stage() < 3:
        return [], []
    if isinstance(engine.optimizer, sys.modules[_ENGINE_MODULE].DeepSpeedZeRoOffload):
        return ["partition_all_parameters"], []
    return ["checkpoint_event_prologue"], ["checkpoint_event_epilogue"]


def optimized_parameters(engine: Any) -> list[list[torch.nn.Parameter]]:
    """The model's own parameters by group, in the user's order. Empty for an optimizer that we do not know."""
    optimizer, wrapper = engine.optimizer, _wrapper_of(engine)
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
    world: int
    """The ranks that the parameters are cut across."""
    gaps: list[int] | None = None


def flat_masters(engine: Any) -> list[FlatMaster] | None:
    """What the optimizer steps in place of the parameters; None if it steps those themselves."""
    optimizer, wrapper = engine.optimizer, _wrapper_of(engine)
    if not has_known_optimizer(engine):
        raise unknown_optimizer(engine)
    if wrapper is None:
        return None
    if wrapper is _ZERO3 and optimizer.swap_optimizer:
        raise UnsupportedError("An optimizer that is offloaded to NVMe loads only a checkpoint of its own layout.")
    masters, groups = getattr(optimizer, wrapper.masters), getattr(optimizer, wrapper.flat_order)
    if wrapper is _UNFUSED:
        pairs = zip(itertools.chain(*masters), itertools.chain(*groups), strict=True)
        return [FlatMaster(master, [parameter], 1) for master, parameter in pairs]
    world = engine.seq_dp_world_size if wrapper.is_sharded else 1
    gaps = getattr(optimizer, _GAPS) if _GAPS in wrapper.names(optimizer) else None
    rows = zip(masters, groups, gaps or itertools.repeat(None), strict=False)
    return [FlatMaster(master, list(parameters), world, gap) for master, parameters, gap in rows]


def unknown_optimizer(engine: Any) -> UnsupportedError:
    return UnsupportedError(
        f"accel_ckpt does not know how {type(engine.optimizer).__name__} spreads its state over the ranks, so it "
        "cannot reshard into it. Nothing was loaded. Resume with the ZeRO stage and the number of ranks that saved."
    )


def partition_layout(engine: Any) -> tuple[list[list[str]], list[int], bool]:
    """The names in each flat tensor, their lengths, and whether BF16_Optimizer, with its own files, holds them."""
    if (wrapper := _wrapper_of(engine)) is _ZERO3:
        runs = list(engine.optimizer.fp16_partitioned_groups_flat_numel)
    else:
        runs = [flat.master.numel() for flat in flat_masters(engine) or ()]
    return [list(shapes) for shapes in engine._get_zero_param_shapes()], runs, wrapper is _BF16


def update_working_weights(engine: Any) -> None:
    """From the masters, as after a step. A collective."""
    if _wrapper_of(engine) in (_ZERO2, _BF16):
        engine.optimizer.update_lp_params()
        return
    for flat in flat_masters(engine) or ():
        targets = [local_fragment(p) if is_partitioned(p) else p.data for p in flat.parameters]
        parts = flat.master.detach().view(-1).split([target.numel() for target in targets])
        for target, part in zip(targets, parts, strict=True):
            target.copy_(part.view(target.shape))


@contextmanager
def masters_in_groups(engine: Any) -> Iterator[None]:
    """For loading the inner optimizer's state. ZeRO-3 keeps that optimizer's groups empty between steps."""
    optimizer, wrapper = engine.optimizer, _wrapper_of(engine)
    _call(optimizer, wrapper.before_load if wrapper else ())
    yield
    _call(optimizer, [name for name in wrapper.after_load if name in wrapper.names(optimizer)] if wrapper else ())


def _loss_scaler(engine: Any) -> Any:
    """What has `cur_scale` under fp16. Without ZeRO, older releases keep it in the optimizer itself."""
    if _wrapper_of(engine) in (_ZERO2, _ZERO3):
        return engine.optimizer.loss_scaler
    return getattr(engine.optimizer, "loss_scale_config", engine.optimizer)


def dynamic_loss_scale(optimizer_state: dict[str, Any]) -> float | None:
    if not optimizer_state.get("dynamic_loss_scale"):
        return None
    return float(getattr(optimizer_state.get("loss_scaler"), "cur_scale", None) or optimizer_state["cur_scale"])


def counters(engine: Any) -> dict[str, Any]:
    scale = _loss_scaler(engine).cur_scale if engine.fp16_enabled() and _wrapper_of(engine) else None
    return {"global_steps": engine.global_steps, "skipped_steps": engine.skipped_steps, "loss scale": scale}


def restore_counters(engine: Any, state: dict[str, Any], optimizer_state: dict[str, Any]) -> None:
    for counter in _COUNTERS:
        setattr(engine, counter, state.get(counter, getattr(engine, counter)))
    saved = optimizer_state.get("loss_scaler")
    if saved is not None and type(saved) is type(_loss_scaler(engine)):
        engine.optimizer.loss_scaler = saved
    elif (scale := dynamic_loss_scale(optimizer_state)) and engine.fp16_enabled():
        _loss_scaler(engine).cur_scale = scale


@contextmanager
def _in_own_format(engine: Any) -> Iterator[None]:
    """`load_universal` stays in the config after its one use, and changes the files that DeepSpeed reads and writes."""
    engine.load_universal_checkpoint = lambda: False
    try:
        yield
    finally:
        del engine.load_universal_checkpoint


@contextmanager
def saving_through(engine: Any, save: Callable[[Any, str], None], guard: Callable[[], Any]) -> Iterator[None]:
    """Sends an engine's files to `save`. If the block raises on one rank, the others are not left waiting."""
    original, copy_scripts = engine.checkpoint_engine, engine._copy_recovery_script

    def copy_scripts_guarded(folder: str) -> None:
        with guard():
            copy_scripts(folder)

    engine.checkpoint_engine, engine._copy_recovery_script = (
        _CheckpointEngine(original, save=lambda state_dict, path: save(state_dict, path)),
        copy_scripts_guarded,
    )
    try:
        with _in_own_format(engine), _without_waiting(engine):
            yield
    finally:
        engine.checkpoint_engine = original
        del engine._copy_recovery_script


@contextmanager
def _without_waiting(engine: Any) -> Iterator[None]:
    """A save's barriers guard folders and `latest`, which are ours. Its epilogue is a collective, so it always runs."""
    comm, optimizer = sys.modules[_ENGINE_MODULE].dist, engine.optimizer
    with ExitStack() as stack:
        if epilogue := getattr(optimizer, "checkpoint_event_epilogue", None):
            stack.callback(epilogue)
            stack.enter_context(patch.object(optimizer, "checkpoint_event_epilogue", lambda: None))
        stack.enter_context(patch.object(comm, "barrier", lambda *_, **__: None))
        yield


def read_state(file: object) -> dict[str, Any]:
    """Executes the file's pickle, as DeepSpeed's own load does."""
    state: dict[str, Any] = torch.load(str(file), "cpu", weights_only=False, mmap=not is_legacy(LocalPath(str(file))))
    return state


def load_checkpoint(engine: Any, folder: str, tag: str, **options: Any) -> bool:
    """DeepSpeed's own load, less its fault of taking brackets in the path for a glob pattern."""
    find, original = engine._get_all_ckpt_names, engine.checkpoint_engine

    def load(path: str, map_location: object = None) -> Any:
        if not path.endswith("_optim_states.pt") or "zero_pp_rank" not in os.path.basename(path):
            return original.load(path, map_location=map_location)
        # Masters are copied into place, so mapping them saves a pass. The rest is kept, so it is cloned.
        state = read_state(path)
        for key in {"base_optimizer_state", "optimizer_state_dict"} & state["optimizer_state_dict"].keys():
            inner = state["optimizer_state_dict"][key]
            state["optimizer_state_dict"][key] = tree_map_only(torch.Tensor, torch.clone, inner)
        return state

    def shard_names(path: str, tag: str, bf16: bool) -> list[str] | None:
        """DeepSpeed wants to see every rank's file, though each rank reads only its own."""
        own = engine._get_zero_ckpt_name(path, tag)
        if os.path.basename(own).startswith("bf16") == bf16 and os.path.exists(own) and not differs_by_rank(engine):
            return [
                engine._get_rank_zero_ckpt_name(path, tag, 0, rank, bf16) for rank in range(engine.seq_dp_world_size)
            ]
        return type(engine)._get_all_zero_checkpoint_names(engine, path, tag, bf16)  # type: ignore[no-any-return]

    engine._get_all_ckpt_names = lambda path, tag: find(glob.escape(path), tag)
    engine._get_all_zero_checkpoint_names = shard_names
    is_universal = engine.load_universal_checkpoint() and os.path.isdir(os.path.join(folder, tag, "zero"))
    if not is_universal:
        engine.checkpoint_engine = _CheckpointEngine(original, load=load)
    try:
        with nullcontext() if is_universal else _in_own_format(engine):
            return engine.load_checkpoint(folder, tag, **options)[0] is not None
    finally:
        engine.checkpoint_engine = original
        del engine._get_all_ckpt_names, engine._get_all_zero_checkpoint_names


class _CheckpointEngine:
    """Stands in for an engine's own, with some methods replaced."""

    def __init__(self, original: Any, **methods: Callable[..., Any]) -> None:
        self._original = original
        vars(self).update(methods)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def create(self, *_: object, **__: object) -> bool:
        """Folders are made as files are written, and the commit is ours."""
        return True

    makedirs = commit = create

    def is_decoupled(self) -> bool:
        return False

    def preserves_storage_sharing(self) -> bool:
        return True
