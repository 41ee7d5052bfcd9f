"""The files in a DeepSpeed tag folder: which there should be, and the few facts kept from each."""

import re
import threading
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

from accel_ckpt.errors import DamageError, Kind, Problem, as_damage, damaged
from accel_ckpt.formats import limits
from accel_ckpt.formats.names import STATE_FILE
from accel_ckpt.formats.optimizers import is_scalar
from accel_ckpt.formats.torch_archive.pickles import UnknownObject
from accel_ckpt.formats.torch_archive.read import TorchFile, read_torch_file
from accel_ckpt.location import Location
from accel_ckpt.view import LazyTensor

_SPECIAL_LAYOUTS = {
    "MoE (expert-parallel)": re.compile(r"layer_\d+_expert_\d+_.*\.pt|expp_rank_\d+_.*\.pt"),
    "pipeline-parallel": re.compile(r"layer_\d+-model.*\.pt"),
    "tensor-parallel": re.compile(r"((bf16_)?zero_pp_rank_\d+_)?mp_rank_0*[1-9]\d*_(model|optim)_states\.pt"),
    "NVMe offload": re.compile(r"offloaded_tensors"),
}
FRAGMENT_KEYS = [("frozen_param_fragments", "frozen_param_shapes"), ("kept_param_fragments", "kept_param_shapes")]
"""DeepSpeed's loader wants every frozen parameter under its own keys or none, so a selection goes under ours."""
MODEL_STATES, OPTIMIZER_STATES = "a DeepSpeed model-states file", "a DeepSpeed optimizer file"


def is_tag_folder(folder: Location) -> bool:
    return any(STATE_FILE.fullmatch(name) for name in folder.names())


def special_layout(folder: Location) -> str | None:
    names = folder.names()
    return next((layout for layout, pattern in _SPECIAL_LAYOUTS.items() if any(map(pattern.fullmatch, names))), None)


class OptimizerShard(NamedTuple):
    """One rank's part. Lists run over its flat tensors: groups at stages 1 and 2, sub-groups at stage 3."""

    stage: int
    world: int
    masters: list[LazyTensor]
    states: list[dict[str, Any]]
    group_indices: list[int]
    param_groups: list[dict[str, Any]]
    runs: list[int]
    """Each flat tensor's length with its padding."""
    gaps: list[list[int]] | None
    is_bf16_optimizer: bool

    @property
    def step(self) -> float | None:
        entries = (*self.states, *self.param_groups)
        step = next((entry["step"] for entry in entries if is_scalar(entry.get("step", ""))), None)
        return float(step.read()[0]) if isinstance(step, LazyTensor) else step


class ModelShard(NamedTuple):
    fragments: dict[str, LazyTensor]
    step: int | None


def fragments_in(state: dict[str, Any]) -> dict[str, Any]:
    return {name: part for key, _ in FRAGMENT_KEYS for name, part in (state.get(key) or {}).items()}


def _read_rank_file(file: Location) -> TorchFile:
    if not file.is_file():
        rank = match[1] if (match := re.search(r"pp_rank_(\d+)", file.name)) else 0
        advice = f"Rank {rank} wrote it. If the run had several nodes, fetch it from that rank's node."
        raise damaged(file, "is missing", advice, Kind.MISSING)
    return read_torch_file(file)


class ZeroFiles:
    """Opens each rank's files when they are first needed."""

    def __init__(self, folder: Location, read: Callable[[Location], TorchFile] = _read_rank_file) -> None:
        self.folder, self._read = folder, read
        self._matches = [match for name in folder.names() if (match := STATE_FILE.fullmatch(name))]
        self._optimizers: dict[int, OptimizerShard] = {}
        self._models: dict[int, ModelShard] = {}
        self._lock = threading.RLock()

    @cached_property
    def _optimizer_prefix(self) -> str | None:
        prefixes = {match[2] or "" for match in self._matches if match[4] == "optim"}
        if len(prefixes) > 1:  # Runs in two precisions wrote here. The model file is the later one's.
            return self._configured_prefix()
        return next(iter(prefixes), None)

    def _configured_prefix(self) -> str:
        with as_damage(MODEL_STATES, self.folder):
            return "bf16_" if self.model_state.get("ds_config", {}).get("bf16", {}).get("enabled") else ""

    @cached_property
    def is_partitioned(self) -> bool:
        """Whether every rank has a model file of its own, as at stage 3."""
        if model_files := [match for match in self._matches if match[4] == "model"]:
            return any(match[3] for match in model_files)
        return self.optimizer(0).stage == 3

    @property
    def has_optimizer_shards(self) -> bool:
        return self._optimizer_prefix is not None or bool(self.model_state.get("param_shapes"))

    def model_file(self, rank: int) -> Location:
        prefix = f"zero_pp_rank_{rank}_" if self.is_partitioned else ""
        return self.folder / f"{prefix}mp_rank_00_model_states.pt"

    def optimizer_file(self, rank: int) -> Location:
        prefix = self._configured_prefix() if self._optimizer_prefix is None else self._optimizer_prefix
        return self.folder / f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"

    @cached_property
    def model_state(self) -> dict[str, Any]:
        """Rank 0's model file, the only one that names the ties."""
        return self._model_state(0)

    @cached_property
    def world(self) -> int:
        if self._optimizer_prefix is not None:
            return self.optimizer(0).world
        with as_damage(MODEL_STATES, self.model_file(0)):
            return _world(self.model_file(0), self.model_state["dp_world_size"])

    def recorded_world(self) -> int:
        """All the job's ranks, which under model parallelism are more than the partitions."""
        with as_damage(MODEL_STATES, self.model_file(0)):
            state = self.model_state
            return _world(self.model_file(0), state["dp_world_size"] * state.get("mp_world_size", 1))

    def optimizer(self, rank: int) -> OptimizerShard:
        with self._lock:
            if rank not in self._optimizers:
                file = self.optimizer_file(rank)
                with as_damage(OPTIMIZER_STATES, file):
                    self._optimizers[rank] = _optimizer_shard(file, self._load(file)["optimizer_state_dict"])
            return self._optimizers[rank]

    def model(self, rank: int) -> ModelShard:
        with self._lock:
            if rank not in self._models:
                state = self._model_state(rank) if rank else self.model_state
                with as_damage(MODEL_STATES, self.model_file(rank)):
                    step = state.get("global_steps")
                    fragments = fragments_in(state)
                    self._models[rank] = ModelShard(fragments, step if isinstance(step, int) else None)
            return self._models[rank]

    def problems(self) -> list[Problem]:
        """Missing and broken files, and files that disagree with the other ranks' about the step."""
        found: list[Problem] = []

        def attempt(action: Callable[[], Any]) -> Any:
            try:
                return action()
            except DamageError as error:
                found.extend(error.problems)
                return None

        def compare(file_of: Callable[[int], Location], shard_of: Callable[[int], Any], world: int) -> None:
            steps = {rank: attempt(lambda r=rank: shard_of(r).step) for rank in range(world)}  # type: ignore[misc]
            known = Counter(step for step in steps.values() if step is not None)
            usual = max(known, key=lambda step: (known[step], step), default=None)
            for rank, step in steps.items():
                if step not in (usual, None):
                    cause = f"is from step {step:g}, but other ranks' files are from step {usual:g}"
                    found.extend(damaged(file_of(rank), cause, kind=Kind.MIXED_UP).problems)

        numbered = [int(match[3]) + 1 for match in self._matches if match[3] and int(match[3]) < limits.RANKS]
        world = attempt(lambda: self.world) or max(numbered, default=1)
        partitioned = attempt(lambda: self.is_partitioned)
        if partitioned is not None:
            compare(self.model_file, self.model, world if partitioned else 1)
        if attempt(lambda: self.has_optimizer_shards):
            compare(self.optimizer_file, self.optimizer, world)
        return list(dict.fromkeys(found))

    def step_conflict(self) -> str | None:
        """A doubt, not damage: an optimizer that was started anew in mid-run lags behind in a sound checkpoint."""
        state = self.model_state
        steps, skipped = state.get("global_steps"), state.get("skipped_steps")
        for rank in range(self.world if self.has_optimizer_shards and type(steps) is type(skipped) is int else 0):
            try:
                taken = self.optimizer(rank).step
            except DamageError:  # Another rank's will do.
                continue
            if taken in (None, counted := state["global_steps"] - state["skipped_steps"]):
                return None
            return f"{self.model_file(0).name} is from step {counted}, but the optimizer has taken {taken:g}"
        return None

    def _model_state(self, rank: int) -> dict[str, Any]:
        state = self._load(self.model_file(rank))
        if not isinstance(state, dict) or "module" not in state:
            raise damaged(self.model_file(rank), f"is not {MODEL_STATES}")
        return state

    def _load(self, file: Location) -> Any:
        loaded = self._read(file)
        original = f"{loaded.written_as}.pt"
        if original != file.name and STATE_FILE.fullmatch(original):
            cause = f"was written as {original}: files were swapped or renamed"
            raise damaged(file, cause, "Give it back its name.", Kind.MIXED_UP)
        return loaded.value


def _world(file: Location, count: Any) -> int:
    world: int = max(count) if isinstance(count, list) else count
    if type(world) is not int or world < 1:
        raise ValueError("its number of ranks is no positive number")
    limits.enforce(file, "ranks", world, limits.RANKS)
    return world


def _optimizer_shard(file: Location, saved: dict[str, Any]) -> OptimizerShard:
    stage = saved.get("zero_stage", 1)  # BF16_Optimizer, which serves stage 1, leaves it out.
    stage = int(stage.arguments[0] if isinstance(stage, UnknownObject) else stage)
    masters = list(saved["fp32_flat_groups" if stage == 3 else "single_partition_of_fp32_groups"])
    runs = [master.numel for master in masters]
    if stage < 3 and "zero_stage" in saved:  # These masters were saved without their padding.
        runs = [run + int(padding) for run, padding in zip(runs, saved["group_paddings"], strict=True)]
    base = saved.get("optimizer_state_dict" if stage == 3 else "base_optimizer_state")
    param_groups: list[dict[str, Any]] = []
    group_indices = list(range(len(masters)))
    if isinstance(base, dict) and "param_groups" not in base:  # A wrapper's, which only that wrapper can read.
        states = [{"wrapped state": base}] * len(masters)
    elif isinstance(base, dict):
        param_groups = [dict(group) for group in base["param_groups"]]
        owners = [(index, key) for index, group in enumerate(param_groups) for key in group["params"]]
        if len(owners) != len(masters):
            raise ValueError(f"its optimizer has {len(owners)} flat tensors and {len(masters)} masters")
        group_indices, states = [index for index, _ in owners], [dict(base["state"].get(key, {})) for _, key in owners]
    else:  # An elastic checkpoint lists the states alone, and a stripped one has none.
        states = [dict(state) for state in base or [{}] * len(masters)]
    world, gaps = _world(file, saved["partition_count"]), saved.get("param_alignment_paddings")
    is_bf16_optimizer = "zero_stage" not in saved
    return OptimizerShard(stage, world, masters, states, group_indices, param_groups, runs, gaps, is_bf16_optimizer)
