"""The files in a DeepSpeed tag folder: which there should be, and the few facts kept from each."""

import math
import re
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

from accel_ckpt.errors import (
    DamageError,
    Kind,
    Problem,
    UnsupportedError,
    as_damage,
    collecting_damage,
    damaged,
    escape,
)
from accel_ckpt.formats import limits
from accel_ckpt.formats.names import STATE_FILE
from accel_ckpt.formats.torch_archive.read import TorchFile, read_torch_file
from accel_ckpt.formats.zero import parallel
from accel_ckpt.formats.zero.fragments import pack
from accel_ckpt.formats.zero.nvme import swap_in
from accel_ckpt.formats.zero.optimizer_file import OptimizerShard, checked_world, optimizer_shard
from accel_ckpt.formats.zero.parallel import EXPERT_FILE, LAYER_FILE, ParallelLayout, engine_config, unknown_variant
from accel_ckpt.location import Location
from accel_ckpt.view import LazyTensor

FRAGMENT_KEYS = [("frozen_param_fragments", "frozen_param_shapes"), ("kept_param_fragments", "kept_param_shapes")]
"""DeepSpeed's loader wants every frozen parameter under its own keys or none, so a selection goes under ours."""
MODEL_STATES, OPTIMIZER_STATES = "a DeepSpeed model-states file", "a DeepSpeed optimizer file"


def is_tag_folder(folder: Location) -> bool:
    return any(STATE_FILE.fullmatch(name) for name in folder.names())


class ModelShard(NamedTuple):
    """What is kept of one rank's model file: its parts of the frozen parameters, and its step."""

    fragments: Mapping[str, LazyTensor]
    step: int | None


def fragments_in(state: dict[str, Any]) -> dict[str, Any]:
    return {name: part for key, _ in FRAGMENT_KEYS for name, part in (state.get(key) or {}).items()}


def _read_rank_file(file: Location) -> TorchFile:
    if not file.is_file():
        match = re.search(r"pp_rank_(\d+)", file.name)
        rank = match[1] if match else 0
        writer = f"Rank {rank}" if STATE_FILE.fullmatch(file.name) and "mp_rank_00" in file.name else "One rank"
        advice = f"{writer} wrote it. If the run had several nodes, fetch it from that rank's node."
        raise damaged(file, "is missing", advice, Kind.MISSING)
    return read_torch_file(file)


class ZeroFiles:
    """The files of one model-parallel rank, the first by default. Each is opened when it is first needed."""

    def __init__(
        self, folder: Location, read: Callable[[Location], TorchFile] = _read_rank_file, part: int = 0
    ) -> None:
        self.folder, self._read, self.part = folder, read, part
        self._names = folder.names()
        self._matches = [match for name in self._names if (match := STATE_FILE.fullmatch(name))]
        self._tensors: dict[str, dict[str, LazyTensor]] = {}
        self._optimizers: dict[int, OptimizerShard] = {}
        self._models: dict[int, ModelShard] = {}
        self._fragment_positions: dict[str, int] = {}
        self._lock = threading.RLock()

    @cached_property
    def _optimizer_prefix(self) -> str | None:
        """How the names of the optimizer files begin: "bf16_" or "". None if there are no such files."""
        prefixes = {match[2] or "" for match in self._matches if match[4] == "optim"}
        if len(prefixes) > 1:  # Runs in two precisions have saved here. The model file is from the later run.
            return self._configured_prefix()
        return next(iter(prefixes), None)

    def _configured_prefix(self) -> str:
        with as_damage(MODEL_STATES, self.folder):
            return "bf16_" if engine_config(self.model_state).get("bf16", {}).get("enabled") else ""

    @cached_property
    def is_partitioned(self) -> bool:
        """Whether every rank has a model file of its own, as at stage 3."""
        if model_files := [match for match in self._matches if match[4] == "model"]:
            return any(match[3] for match in model_files)
        return self.optimizer(0).stage == 3

    @cached_property
    def is_of_zenflow(self) -> bool:
        """ZenFlow updates some of the working weights at each batch, so they are newer than their masters."""
        return parallel.zero_config(self.model_state).get("zenflow") is not None

    @property
    def has_model_file(self) -> bool:
        return any(match[4] == "model" for match in self._matches)

    @property
    def has_optimizer_shards(self) -> bool:
        return self._optimizer_prefix is not None or bool(self.model_state.get("param_shapes"))

    def model_file(self, rank: int) -> Location:
        prefix = f"zero_pp_rank_{rank}_" if self.is_partitioned else ""
        return self.folder / f"{prefix}mp_rank_{self.part:02d}_model_states.pt"

    def optimizer_file(self, rank: int) -> Location:
        prefix = self._configured_prefix() if self._optimizer_prefix is None else self._optimizer_prefix
        return self.folder / f"{prefix}zero_pp_rank_{rank}_mp_rank_{self.part:02d}_optim_states.pt"

    @cached_property
    def model_state(self) -> dict[str, Any]:
        """Rank 0's model file, the only one that names the ties."""
        return self._model_state(0)

    @cached_property
    def world(self) -> int:
        """The number of data-parallel ranks that wrote files."""
        if self._optimizer_prefix is not None:
            first = self.optimizer(0)
            has_only_experts = first.param_groups and all(group.get("moe") for group in first.param_groups)
            if first.stage == 3 or not has_only_experts:  # Experts are partitioned over fewer ranks.
                return first.world
        with as_damage(MODEL_STATES, self.model_file(0)):
            return checked_world(self.model_file(0), self.model_state["dp_world_size"])

    @cached_property
    def param_shapes(self) -> list[dict[str, Any]]:
        """For each flat tensor, the shapes of its parameters by name."""
        if not self.has_optimizer_shards:
            return []
        if "param_shapes" not in self.model_state and "num_experts" in self.model_state:
            raise UnsupportedError(
                f"{escape(self.folder)} does not list its parameters, as DeepSpeed 0.16 saves a model with experts. "
                "Only the job that saved it can load it. Save it again from there, with accel_ckpt."
            )
        if (listed := self.model_state["param_shapes"]) is not None:
            return list(listed)
        # BF16_Optimizer at stage 0 lists none. A pipeline's model file has no weights either, so those stay flat.
        held = self.model_state["module"] or {}
        numels = [Counter[str]() for _ in self.optimizer(0).masters]
        for rank in range(self.world):
            for counted, slices in zip(numels, self.optimizer(rank).slices, strict=True):
                counted.update({name: address.fields["numel"] for name, address in slices.items()})
        return [{name: held[name].shape if name in held else (n,) for name, n in named.items()} for named in numels]

    @cached_property
    def layout(self) -> ParallelLayout:
        with as_damage(MODEL_STATES, self.model_file(0)):
            return parallel.layout_of(self.model_state, self._expert_degrees())

    def _expert_degrees(self) -> set[int]:
        """MoE records its degree only in the names of the optimizer's groups, or at stage 0 in those of its files."""
        if not self.model_state.get("num_experts"):
            return set()
        degrees = {layer["ep_size"] for layer in self.model_state.get("ds_autoep_layers") or ()}
        if self.has_optimizer_shards:
            first = self.optimizer(0)
            named = (re.fullmatch(r"ep_size_(\d+)", str(group.get("name"))) for group in first.param_groups)
            degrees |= {int(match[1]) for match in named if match}
        ranks = {name.split("_")[2] for name in self._names if name.startswith("expp_rank_")}
        return degrees or {len(ranks) or 1}

    @cached_property
    def parts(self) -> list["ZeroFiles"]:
        """The files of each tensor-parallel rank or pipeline stage."""
        with as_damage(MODEL_STATES, self.model_file(0)):
            return self._first_parts(checked_world(self.model_file(0), self.model_state.get("mp_world_size", 1)))

    def _first_parts(self, count: int) -> list["ZeroFiles"]:
        return [self if part == self.part else ZeroFiles(self.folder, self._read, part) for part in range(count)]

    def require_known_layout(self) -> None:
        if not self._matches and (signs := parallel.signs_in(self._names)):
            raise unknown_variant(self.folder, signs[0], "it has neither a model file nor an optimizer file")
        state = self.model_state
        if not isinstance(state.get("num_experts") or [], list):
            raise unknown_variant(self.folder, parallel.MOE, "its experts are not filed by layer")
        for sign in parallel.signs_in(self._names):
            if not self.layout.explains(sign):
                raise unknown_variant(self.folder, sign, "its model file does not describe that layout's files")
        layers = filter(None, map(LAYER_FILE.fullmatch, self._names))
        is_sliced = any(int(match[2].removeprefix("-model_") or 0) for match in layers)  # As layer_01-model_01-...
        if is_sliced or (self.layout.pipeline and self.layout.tensor > 1):
            raise unknown_variant(self.folder, parallel.PIPELINE, "nothing records how its layers are split")

    def keeps_momentum_whole(self, index: int) -> bool:
        """Whether Muon's momentum for a flat tensor is laid out as `KeptWhole`, and not like the master."""
        first = self.optimizer(0)
        is_muon = bool(first.param_groups and first.param_groups[first.group_indices[index]].get("use_muon"))
        is_offloaded = is_muon and parallel.offload_device(self.model_state) != "none"
        return is_muon and first.stage < 3 and not (first.is_bf16_optimizer or is_offloaded)

    def expert_files(self) -> list[tuple[Location, int]]:
        """Each expert's file, with the number of experts in its layer. Any tensor-parallel rank may have written it."""
        if self.is_partitioned:
            return []
        names, found = set(self._names), []
        with as_damage(MODEL_STATES, self.model_file(0)):
            counts = self.model_state.get("num_experts") or []
            limits.enforce(self.model_file(0), "experts", sum(counts), limits.ENTRIES)
            parts = range(self.part, self.part + self.layout.tensor)
            for layer, count in enumerate(counts):
                for expert in range(count):
                    choices = [f"layer_{layer}_expert_{expert}_mp_rank_{part:02d}_model_states.pt" for part in parts]
                    found.append((self.folder / next((name for name in choices if name in names), choices[0]), count))
        return found

    def layer_files(self) -> dict[int, Location]:
        """A pipeline's layer files by number: all that exist, and those that this stage's model file implies."""
        matches = [match for match in map(LAYER_FILE.fullmatch, self._names) if match]
        numbers = {int(match[1]) for match in matches}
        with as_damage(MODEL_STATES, self.model_file(0)):
            state = self.model_state
            if state["module"] is not None:
                return {}
            names = [name for named in (*self.param_shapes, state.get("buffer_names") or ()) for name in named]
            numbers |= {int(first) for name in names if (first := name.partition(".")[0]).isdecimal()}
        infix = matches[0][2] if matches else ""
        return {number: self.folder / f"layer_{number:02d}{infix}-model_states.pt" for number in sorted(numbers)}

    def tensors_in(self, file: Location) -> dict[str, LazyTensor]:
        """The tensors in an expert's or a layer's file."""
        if file.name not in self._tensors:
            with as_damage("a state dict", file):
                entries = self._load(file).value.items()
                self._tensors[file.name] = {str(key): value for key, value in entries if isinstance(value, LazyTensor)}
        return self._tensors[file.name]

    def recorded_world(self) -> int:
        """The job's world size, which under model parallelism is larger than `world`."""
        with as_damage(MODEL_STATES, self.model_file(0)):
            state = self.model_state
            return checked_world(self.model_file(0), state["dp_world_size"] * state.get("mp_world_size", 1))

    def optimizer(self, rank: int) -> OptimizerShard:
        with self._lock:
            if rank not in self._optimizers:
                file = self.optimizer_file(rank)
                with as_damage(OPTIMIZER_STATES, file):
                    loaded = self._load(file)
                    if not all(flat.numel for flat in loaded.value["optimizer_state_dict"].get("fp32_flat_groups", ())):
                        self._swap_in(rank, loaded)
                    self._optimizers[rank] = optimizer_shard(file, loaded.value["optimizer_state_dict"])
            return self._optimizers[rank]

    def _swap_in(self, rank: int, loaded: TorchFile) -> None:
        state = self.model_state
        world = loaded.value["optimizer_state_dict"]["partition_count"]
        if parallel.offload_device(state) == "nvme":
            runs = [sum(-(-math.prod(shape) // world) for shape in shapes.values()) for shapes in state["param_shapes"]]
            swap_in(self.optimizer_file(rank), loaded, rank * state.get("mp_world_size", 1) + self.part, runs)

    def model(self, rank: int) -> ModelShard:
        with self._lock:
            if rank not in self._models:
                state = self._model_state(rank) if rank else self.model_state
                with as_damage(MODEL_STATES, self.model_file(rank)):
                    step = state.get("global_steps")
                    found = fragments_in(state)
                    fragments: Mapping[str, LazyTensor] = found
                    # Packing makes new `Record`s, which the reader of `recover` would not know as its own.
                    if rank and self._read is _read_rank_file:
                        fragments = pack(self.model_file(rank), found, self._positions(found))
                    self._models[rank] = ModelShard(fragments, step if isinstance(step, int) else None)
            return self._models[rank]

    def _positions(self, fragments: dict[str, Any]) -> dict[str, int]:
        """All ranks name the same fragments, so one copy of the names serves."""
        self._fragment_positions = self._fragment_positions or {name: at for at, name in enumerate(fragments)}
        return self._fragment_positions

    def problems(self) -> list[Problem]:
        """Missing and broken files, and files that disagree with the other ranks' about the step."""
        found: list[Problem] = []

        def attempt(action: Callable[[], Any]) -> Any:
            with collecting_damage(found):
                return action()
            return None

        def compare_steps(readers: dict[Location, Callable[[], Any]]) -> None:
            steps = {file: shard.step for file, read in readers.items() if (shard := attempt(read))}
            known = Counter(step for step in steps.values() if step is not None)
            usual = max(known, key=lambda step: (known[step], step), default=None)
            for file, step in steps.items():
                if step not in (usual, None):
                    cause = f"is from step {step:g}, but other ranks' files are from step {usual:g}"
                    found.extend(damaged(file, cause, kind=Kind.MIXED_UP).problems)

        try:
            attempt(self.require_known_layout)
        except UnsupportedError:  # Nothing says which files it should have. Whatever reads it gets this error.
            return []
        # Where the files that record the counts are damaged, the names of the others give them.
        numbered = [int(match[3]) + 1 for match in self._matches if match[3] and int(match[3]) < limits.RANKS]
        ranks = range(attempt(lambda: self.world) or max(numbered, default=1))
        named_parts = {match[0].partition("mp_rank_")[2].partition("_")[0] for match in self._matches}
        parts = attempt(lambda: self.parts) or self._first_parts(max(len(named_parts), 1))
        is_partitioned = attempt(lambda: self.is_partitioned)
        if is_partitioned is not None:
            writers = ranks if is_partitioned else [0]
            compare_steps({part.model_file(rank): partial(part.model, rank) for part in parts for rank in writers})
        if attempt(lambda: self.has_optimizer_shards):
            compare_steps(
                {part.optimizer_file(rank): partial(part.optimizer, rank) for part in parts for rank in ranks}
            )
        layout = attempt(lambda: self.layout)
        if layout and layout.is_split:
            for part in parts[:: layout.tensor]:
                for file, _ in attempt(part.expert_files) or ():
                    attempt(partial(part.tensors_in, file))
                for file in (attempt(part.layer_files) or {}).values():
                    attempt(partial(self.tensors_in, file))
        return list(dict.fromkeys(found))

    def step_conflict(self) -> str | None:
        """A warning if the model file and the optimizer count different steps.

        That need not be damage: an optimizer that was reset in mid-run lags behind in a sound checkpoint.
        """
        steps, skipped = self.model_state.get("global_steps"), self.model_state.get("skipped_steps")
        if not self.has_optimizer_shards or type(steps) is not int or type(skipped) is not int:
            return None
        counted = steps - skipped
        for rank in range(self.world):
            try:
                taken = self.optimizer(rank).step
            except DamageError:  # Another rank's file will do.
                continue
            if taken in (None, counted):
                return None
            return f"{self.model_file(0).name} is from step {counted}, but the optimizer has taken {taken:g}"
        return None

    def _model_state(self, rank: int) -> dict[str, Any]:
        state = self._load(self.model_file(rank)).value
        if not isinstance(state, dict) or "module" not in state:
            raise damaged(self.model_file(rank), f"is not {MODEL_STATES}")
        return state

    def _load(self, file: Location) -> TorchFile:
        loaded = self._read(file)
        original = f"{loaded.written_as}.pt"
        if original != file.name and any(kind.fullmatch(original) for kind in (STATE_FILE, EXPERT_FILE, LAYER_FILE)):
            cause = f"was written as {original}: files were swapped or renamed"
            raise damaged(file, cause, "Give it back its name.", Kind.MIXED_UP)
        return loaded
