"""The `Runtime` of a job that runs on an Accelerator, as a Trainer's does too."""

from typing import Any, Literal

from accel_ckpt.errors import UsageError
from accel_ckpt.training.cluster.topology import Topology
from accel_ckpt.training.runtime import Runtime


def require_supported(accelerator: Any) -> None:
    if accelerator.distributed_type in ("MEGATRON_LM", "XLA"):
        raise UsageError(f"accel_ckpt does not support {accelerator.distributed_type}. Save as you would without it.")


def runtime_of(accelerator: Any) -> Runtime:
    """It goes by the configuration, which a script may change between saves."""
    fsdp_files: Literal["sharded", "full"] | None = None
    if plugin := getattr(accelerator.state, "fsdp_plugin", None):
        fsdp_files = "full" if plugin.state_dict_type.name == "FULL_STATE_DICT" else "sharded"
    return Runtime(
        topology=_topology_of(accelerator),
        device=accelerator.device,
        scaler=accelerator.scaler,
        uses_deepspeed=accelerator.distributed_type == "DEEPSPEED",
        fsdp_files=fsdp_files,
    )


def _topology_of(accelerator: Any) -> Topology:
    """Counts as Accelerate's `prepare_data_loader` does."""
    rank, world, sharing = accelerator.process_index, accelerator.num_processes, 1
    parallelism = getattr(accelerator, "parallelism_config", None)
    if accelerator.distributed_type == "DEEPSPEED":
        config = accelerator.state.deepspeed_plugin.deepspeed_config
        sharing = config.get("tensor_parallel", {}).get("autotp_size") or 1
    elif parallelism:
        sharing = parallelism.tp_size * parallelism.cp_size
    return Topology(rank, world, rank // sharing, world // sharing, getattr(parallelism, "sp_size", 1))
