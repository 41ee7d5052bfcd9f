"""How a DeepSpeed job had spread its model over its ranks, as its model file records it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from accel_ckpt.errors import UnsupportedError, escape

EXPERT_FILE = re.compile(r"layer_(\d+)_expert_(\d+)_mp_rank_(\d+)_model_states\.pt")
LAYER_FILE = re.compile(r"layer_(\d+)((?:-model_\d+)?)-model_states\.pt")
SWAP_FOLDER = "offloaded_tensors"
MOE, PIPELINE, TENSOR, NVME = "MoE (expert-parallel)", "pipeline-parallel", "tensor-parallel", "NVMe offload"
_SIGNS = {
    MOE: re.compile(r"(layer_\d+_)?expert_\d+_.*\.pt|expp_rank_\d+_.*\.pt"),
    PIPELINE: re.compile(r"layer_\d+-model.*\.pt"),
    TENSOR: re.compile(r"((bf16_)?zero_pp_rank_\d+_)?mp_rank_0*[1-9]\d*_(model|optim)_states\.pt"),
    NVME: re.compile(SWAP_FOLDER),
}


@dataclass(frozen=True)
class ParallelLayout:
    """The defaults describe plain ZeRO. DeepSpeed's own load is right only in a job with an equal layout."""

    tensor: int = 1
    pipeline: int | None = None
    """The number of stages of a PipelineModule."""
    experts: tuple[int, ...] = ()
    """The expert-parallel degrees in use, ascending. (1,) for expert layers that are not split."""
    is_data_before_experts: bool = False
    """DeepSpeed's `use_data_before_expert_parallelism`, in a model that has experts."""
    nvme: bool = False
    """Whether the optimizer was offloaded to NVMe."""
    shard_size: int | None = None
    """Under MiCS, the number of ranks that share one copy of the state."""

    @property
    def is_split(self) -> bool:
        """Whether rank 0's model file describes less than the model, or describes it under other names."""
        return self.tensor > 1 or self.pipeline is not None or bool(self.experts)

    def __str__(self) -> str:
        parts = []
        if self.tensor > 1:
            parts.append(f"tensor-parallel {self.tensor}")
        if self.pipeline is not None:
            parts.append(f"pipeline-parallel {self.pipeline}")
        if self.experts:
            parts.append(f"expert-parallel {'/'.join(map(str, self.experts))}")
        if self.nvme:
            parts.append(NVME)
        if self.shard_size is not None:
            parts.append(f"MiCS shards of {self.shard_size}")
        return ", ".join(parts)

    def explains(self, sign: str) -> bool:
        """Whether a job with this layout writes the kind of files that `signs_in` has found."""
        is_pipeline = self.pipeline is not None
        known = {
            MOE: bool(self.experts),
            PIPELINE: is_pipeline,
            TENSOR: self.tensor > 1 or is_pipeline,
            NVME: self.nvme,
        }
        return known[sign]


def signs_in(names: list[str]) -> list[str]:
    """The layouts that a tag folder's file names point to."""
    return [layout for layout, pattern in _SIGNS.items() if any(map(pattern.fullmatch, names))]


def engine_config(state: Mapping[str, Any]) -> dict[str, Any]:
    """A script's `client_state` may have put something else under its key, such as the config's path."""
    config = state.get("ds_config")
    return config if isinstance(config, dict) else {}


def zero_config(state: Mapping[str, Any]) -> dict[str, Any]:
    config = engine_config(state).get("zero_optimization")
    return config if isinstance(config, dict) else {}


def offload_device(state: Mapping[str, Any]) -> str:
    config = zero_config(state)
    return str((config.get("offload_optimizer") or {}).get("device", "cpu" if config.get("cpu_offload") else "none"))


def layout_of(state: Mapping[str, Any], expert_degrees: set[int]) -> ParallelLayout:
    parts = state.get("mp_world_size", 1)
    is_pipeline = state["module"] is None
    stages = (state.get("checkpoint_parallel_dimensions") or {}).get("pp_degree", parts if is_pipeline else 1)
    shard_size = zero_config(state).get("mics_shard_size", -1)
    config = engine_config(state)
    return ParallelLayout(
        tensor=parts // stages,
        pipeline=stages if is_pipeline or stages > 1 else None,
        experts=tuple(sorted(expert_degrees)),
        is_data_before_experts=bool(expert_degrees and config.get("use_data_before_expert_parallelism")),
        nvme=offload_device(state) == "nvme",
        shard_size=shard_size if shard_size > 0 else None,
    )


def unknown_variant(folder: object, layout: str, why: str) -> UnsupportedError:
    return UnsupportedError(
        f"{escape(folder)} has a variant of DeepSpeed's {layout} layout whose weights accel_ckpt cannot put together: "
        f"{why}. It can still be resumed by the same job; export the weights from there."
    )
