"""Every use of DeepSpeed's private attributes. DeepSpeed is imported only by a job that already uses it."""

import glob
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..errors import UnsupportedError


def is_engine(model: object) -> bool:
    module = sys.modules.get("deepspeed.runtime.engine")
    return module is not None and isinstance(model, module.DeepSpeedEngine)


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


def full_shape(tensor: Any) -> tuple[int, ...]:
    return tuple(getattr(tensor, "ds_shape", tensor.shape))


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
    if hasattr(optimizer, "checkpoint_event_prologue"):
        optimizer.checkpoint_event_prologue()  # type: ignore[union-attr]
    elif hasattr(optimizer, "partition_all_parameters"):
        optimizer.partition_all_parameters()  # type: ignore[union-attr]
    yield
    parameter: Any
    for parameter in filter(is_partitioned, module.parameters()):
        parameter.ds_secondary_tensor = None
    if hasattr(optimizer, "checkpoint_event_epilogue"):
        optimizer.checkpoint_event_epilogue()  # type: ignore[union-attr]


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


@contextmanager
def saving_through(engine: Any, save: Callable[[Any, str], None], guard: Callable[[], Any]) -> Iterator[None]:
    """Sends an engine's files to `save`. Nothing in the block may raise, or peers would wait at its barriers."""
    original, copy_scripts = engine.checkpoint_engine, engine._copy_recovery_script

    def copy_scripts_guarded(folder: str) -> None:
        with guard():
            copy_scripts(folder)

    engine.checkpoint_engine, engine._copy_recovery_script = _CheckpointEngine(save, original), copy_scripts_guarded
    try:
        yield
    finally:
        engine.checkpoint_engine = original
        del engine._copy_recovery_script


def load_checkpoint(engine: Any, folder: str, tag: str, **options: Any) -> bool:
    """DeepSpeed's own load, less its fault of taking brackets in the path for a glob pattern."""
    find = engine._get_all_ckpt_names
    engine._get_all_ckpt_names = lambda path, tag: find(glob.escape(path), tag)
    try:
        return engine.load_checkpoint(folder, tag, **options)[0] is not None
    finally:
        del engine._get_all_ckpt_names


class _CheckpointEngine:
    def __init__(self, save: Callable[[Any, str], None], original: Any) -> None:
        self._save, self._original = save, original

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def save(self, state_dict: Any, path: str) -> None:
        self._save(state_dict, path)

    def create(self, *_: object, **__: object) -> bool:
        """Folders are made as files are written, and the commit is ours."""
        return True

    makedirs = commit = create

    def is_decoupled(self) -> bool:
        return False

    def preserves_storage_sharing(self) -> bool:
        return True
