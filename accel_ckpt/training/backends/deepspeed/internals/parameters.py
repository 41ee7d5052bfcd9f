"""ZeRO-3's parameters, which lie in fragments."""

import math
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from accel_ckpt.errors import UnsupportedError
from accel_ckpt.training.cluster.ranks import catch_up

ENGINE_MODULE = "deepspeed.runtime.engine"
PARAMETER_FIELDS = (
    "ds_id",
    "ds_numel",
    "ds_process_group",
    "ds_secondary_tensor",
    "ds_shape",
    "ds_status",
    "ds_tensor",
)


def call_each(optimizer: Any, methods: Iterable[str]) -> None:
    for method in methods:
        getattr(optimizer, method)()


def is_partitioned(tensor: object) -> bool:
    return hasattr(tensor, "ds_id")


def is_gathered(tensor: Any) -> bool:
    """Small ZeRO-3 parameters stay whole between steps, beside their fragments."""
    return is_partitioned(tensor) and tensor.ds_status.name == "AVAILABLE" and tensor.numel() == tensor.ds_numel


def full_shape(tensor: Any) -> tuple[int, ...]:
    return tuple(getattr(tensor, "ds_shape", tensor.shape))


def full_numel(tensor: Any) -> int:
    return math.prod(full_shape(tensor))


def partition_group(parameter: Any) -> Any:
    """The ranks that a ZeRO-3 parameter is cut across. MiCS keeps a group of its own."""
    return parameter.comm.param_shard_group if hasattr(parameter, "comm") else parameter.ds_process_group


def is_on_nvme(parameter: Any) -> bool:
    return is_partitioned(parameter) and getattr(parameter.ds_tensor, "final_location", None) == "nvme"


def local_fragment(parameter: Any) -> torch.Tensor:
    """This rank's part of a ZeRO-3 parameter, with its padding."""
    fragment: Any = parameter.ds_tensor
    if is_on_nvme(parameter) and fragment.status.name != "AVAILABLE":  # Writing to this changes the file.
        path = parameter.nvme_swapper.get_path(parameter, must_exist=True)
        return torch.from_file(path, shared=True, size=fragment.ds_numel, dtype=parameter.dtype)
    if fragment.numel() != fragment.ds_numel or fragment.dtype != parameter.dtype:
        raise UnsupportedError(
            "A frozen parameter is quantized by DeepSpeed, and cannot be saved or restored "
            'exactly. Pass frozen="skip" for its model.'
        )
    return fragment.data  # type: ignore[no-any-return]


def own_elements(parameter: Any) -> torch.Tensor:
    return local_fragment(parameter) if is_partitioned(parameter) else parameter.data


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
    before, after = around_rewriting(engine)
    call_each(engine and engine.optimizer, before)
    parameter: Any
    for parameter in filter(is_on_nvme, module.parameters()):
        parameter.nvme_swapper.synchronize_reads()
        if not parameter.requires_grad:  # No step writes it back, so a change to a prefetched copy would be lost.
            parameter.nvme_swapper.remove_partition_and_release_buffers([parameter])
    yield
    for parameter in filter(is_partitioned, module.parameters()):
        parameter.ds_secondary_tensor = None
    if after:
        catch_up()
    call_each(engine and engine.optimizer, after)


def drop_secondary_copies(module: torch.nn.Module, engine: Any) -> None:
    """After DeepSpeed's load, hpZ would go on computing with its old copies of the frozen parameters."""
    if engine.zero_optimization_stage() == 3 and engine._config.zero_config.zero_hpz_partition_size > 1:
        with rewriting_fragments(module, engine):
            pass


def around_rewriting(engine: Any) -> tuple[list[str], list[str]]:
    """The optimizer's methods to call before and after."""
    if engine is None or engine.optimizer is None or engine.zero_optimization_stage() < 3:
        return [], []
    if isinstance(engine.optimizer, sys.modules[ENGINE_MODULE].DeepSpeedZeRoOffload):
        return ["partition_all_parameters"], []
    return ["checkpoint_event_prologue"], ["checkpoint_event_epilogue"]
