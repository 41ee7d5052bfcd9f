"""Every use of DeepSpeed's private attributes. DeepSpeed is imported only by a job that already uses it."""

import glob
import itertools
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from accel_ckpt.errors import UnsupportedError
from accel_ckpt.formats.torch_archive.read import is_legacy
from accel_ckpt.location import LocalPath
from accel_ckpt.versions import call_if_present


def is_trained(engine: Any) -> bool:
    """A frozen engine has no optimizer, ZeRO-3's offload hooks in its place, or a wrapper around a dummy."""
    inner = getattr(engine.optimizer, "optimizer", None)
    placeholders = {type(engine.optimizer).__name__, type(inner).__name__}
    return engine.optimizer is not None and not placeholders & {"DeepSpeedZeRoOffload", "DummyOptim"}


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
def rewriting_fragments(module: torch.nn.Module, engine: Any) -> Iterator[None]:
    """Drops the gathered and hpZ copies of ZeRO-3 parameters, which would outlive a change to their fragments."""
    optimizer = getattr(engine, "optimizer", None)
    call_if_present(optimizer, "checkpoint_event_prologue")
    call_if_present(optimizer, "partition_all_parameters")
    yield
    parameter: Any
    for parameter in filter(is_partitioned, module.parameters()):
        parameter.ds_secondary_tensor = None
    call_if_present(optimizer, "checkpoint_event_epilogue")


def optimized_parameters(engine: Any) -> list[list[torch.nn.Parameter]]:
    """The model's own parameters by group, in the user's order. The optimizer itself holds flat masters."""
    optimizer = engine.optimizer
    if hasattr(optimizer, "sub_group_to_group_id"):
        groups: list[list[torch.nn.Parameter]] = [[] for _ in optimizer.optimizer.param_groups]
        for index, parameters in enumerate(optimizer.fp16_groups):
            groups[optimizer.sub_group_to_group_id[index]] += parameters
        return groups
    for attribute in ("bit16_groups", "bf16_groups", "fp16_groups"):
        if hasattr(optimizer, attribute):
            return [list(group) for group in getattr(optimizer, attribute)]
    return [list(group["params"]) for group in optimizer.param_groups]


class FlatMaster(NamedTuple):
    master: torch.Tensor
    parameters: list[torch.nn.Parameter]
    world: int
    """The ranks that the parameters are cut across."""
    gaps: list[int] | None = None


def flat_masters(engine: Any) -> list[FlatMaster] | None:
    """What the optimizer steps in place of the parameters; None if it steps those themselves."""
    optimizer, world = engine.optimizer, engine.seq_dp_world_size
    if getattr(optimizer, "swap_optimizer", False):
        raise UnsupportedError("An optimizer that is offloaded to NVMe loads only a checkpoint of its own layout.")
    for masters, groups, ranks in (
        ("fp32_partitioned_groups_flat", "fp16_groups", world),
        ("single_partition_of_fp32_groups", "round_robin_bit16_groups", world),
        ("fp32_groups_flat_partition", "bf16_groups", world),
        ("fp32_groups_flat", "fp16_groups", 1),
    ):
        if hasattr(optimizer, masters):
            gaps = getattr(optimizer, "round_robin_bit16_padding", None) or itertools.repeat(None)
            rows = zip(getattr(optimizer, masters), getattr(optimizer, groups), gaps, strict=False)
            return [FlatMaster(master, list(parameters), ranks, gap) for master, parameters, gap in rows]
    if hasattr(optimizer, "fp32_groups"):
        pairs = zip(itertools.chain(*optimizer.fp32_groups), itertools.chain(*optimizer.fp16_groups), strict=True)
        return [FlatMaster(master, [parameter], 1) for master, parameter in pairs]
    return None


def partition_layout(engine: Any) -> tuple[list[list[str]], list[int], bool]:
    """The names in each flat tensor, their lengths, and whether BF16_Optimizer, with its own files, holds them."""
    optimizer = engine.optimizer
    runs = getattr(optimizer, "fp16_partitioned_groups_flat_numel", None)
    runs = runs or [flat.master.numel() for flat in flat_masters(engine) or ()]
    return [list(shapes) for shapes in engine._get_zero_param_shapes()], list(runs), hasattr(optimizer, "bf16_groups")


def update_working_weights(engine: Any) -> None:
    """From the masters, as after a step. A collective."""
    if hasattr(engine.optimizer, "update_lp_params") and engine.zero_optimization_stage() < 3:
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
    optimizer = getattr(engine, "optimizer", None)
    call_if_present(optimizer, "_set_fp32_optimizer_param_groups")
    yield
    call_if_present(optimizer, "_clear_fp32_optimizer_param_groups", "_move_state_to_backup_optimizer")
    call_if_present(optimizer, "_link_all_hp_params", "_relink_hp_params_optimizer_state")


def dynamic_loss_scale(optimizer_state: dict[str, Any]) -> float | None:
    if not optimizer_state.get("dynamic_loss_scale"):
        return None
    return float(getattr(optimizer_state.get("loss_scaler"), "cur_scale", None) or optimizer_state["cur_scale"])


def counters(engine: Any) -> dict[str, Any]:
    scale = getattr(engine.optimizer, "loss_scale", None) if engine.fp16_enabled() else None
    return {"global_steps": engine.global_steps, "skipped_steps": engine.skipped_steps, "loss scale": scale}


def restore_counters(engine: Any, state: dict[str, Any], optimizer_state: dict[str, Any]) -> None:
    for counter in ("global_steps", "global_samples", "skipped_steps"):
        setattr(engine, counter, state.get(counter, getattr(engine, counter)))
    optimizer, saved = engine.optimizer, optimizer_state.get("loss_scaler")
    if saved is not None and type(saved) is type(getattr(optimizer, "loss_scaler", None)):
        optimizer.loss_scaler = saved
    elif (scale := dynamic_loss_scale(optimizer_state)) and engine.fp16_enabled():
        holder = getattr(optimizer, "loss_scaler", None) or getattr(optimizer, "loss_scale_config", optimizer)
        holder.cur_scale = scale


@contextmanager
def saving_through(engine: Any, save: Callable[[Any, str], None], guard: Callable[[], Any]) -> Iterator[None]:
    """Sends an engine's files to `save`. Nothing in the block may raise, or peers would wait at its barriers."""
    original, copy_scripts = engine.checkpoint_engine, engine._copy_recovery_script

    def copy_scripts_guarded(folder: str) -> None:
        with guard():
            copy_scripts(folder)

    engine.checkpoint_engine, engine._copy_recovery_script = (
        _CheckpointEngine(original, save=lambda state_dict, path: save(state_dict, path)),
        copy_scripts_guarded,
    )
    try:
        yield
    finally:
        engine.checkpoint_engine = original
        del engine._copy_recovery_script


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
    if not engine.load_universal_checkpoint():
        engine.checkpoint_engine = _CheckpointEngine(original, load=load)
    try:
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
