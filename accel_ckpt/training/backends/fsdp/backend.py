"""Both versions of FSDP write the files that Accelerate would, and read either kind, whichever they would write."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from accelerate.utils import is_peft_model
from torch.distributed.checkpoint import state_dict as distributed_state
from torch.distributed.tensor import DTensor

from accel_ckpt.checkpoint.saved import SavedModel, suffix
from accel_ckpt.errors import CheckpointError, UnsupportedError, first_few
from accel_ckpt.export.hf.save_rules import adapter_sources
from accel_ckpt.export.plan import ParameterIndex
from accel_ckpt.hooks.attributes import patched
from accel_ckpt.training.backends.base import (
    Backend,
    LocalShard,
    innermost,
    is_of_fsdp,
    local_tensor,
    parameters_in,
    placed_like,
)
from accel_ckpt.training.backends.dtensors import for_dcp
from accel_ckpt.training.backends.fsdp import internals
from accel_ckpt.training.backends.fsdp.files import SavedState, SavedTensor, read_whole
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.backends.wrappers import unwrap
from accel_ckpt.training.cluster.ranks import catch_up, own_rank, world_size
from accel_ckpt.training.log import logger
from accel_ckpt.training.staging.writer import Writer
from accel_ckpt.training.state import steps
from accel_ckpt.training.state.groups import without_moments
from accel_ckpt.view import ModelView, clean_names


class FsdpBackend(Backend):
    needs_all_ranks = True
    library = "FSDP"
    layout = "FSDP"
    _may_leave_out_frozen: ClassVar[bool]
    """Whether this FSDP works with a `state_dict` method that drops or renames frozen parameters."""

    def __init__(self, model: LiveModel) -> None:
        self.model, position = model, model.position
        self.is_sharded = self.exports_from_shards = self._writes_shards()
        self.path = f"pytorch_model_fsdp_{position}" if self.is_sharded else f"pytorch_model_fsdp{suffix(position)}.bin"

    def _writes_shards(self) -> bool:
        return self.model.runtime.fsdp_files != "full"

    @abstractmethod
    def _model_state(self, without_frozen: bool) -> dict[str, Any]:
        """A collective. A full state dict counts only on rank 0."""

    @abstractmethod
    def _optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        """As `_model_state`, by parameter name."""

    @abstractmethod
    def _in_shards(self) -> AbstractContextManager[object]:
        """For a block in which the model gives and takes sharded state dicts."""

    @abstractmethod
    def _members(self, stepped: torch.Tensor) -> list[torch.Tensor]:
        """The parameters of `module` that this tensor of an optimizer holds a part of on some rank."""

    @abstractmethod
    def _read_slots(self, stepped: torch.Tensor, states: list[dict[str, Any]], saved: SavedState) -> dict[str, Any]:
        """Its optimizer state, from that of each of its members."""

    def can_load_native(self, saved: SavedModel, world: int) -> bool:
        return is_of_fsdp(saved)

    def groups_by_position(self) -> list[list[str]]:
        """Its optimizer's files go by name."""
        return []

    def shards_saved_in_place(self) -> list[LocalShard]:
        return self.local_shards() if self.is_sharded else []

    def whole_state(self) -> None:
        return None

    def require_savable(self) -> None:
        for optimizer in map(innermost, self.model.optimizers):
            is_its_own = type(optimizer).state_dict is not torch.optim.Optimizer.state_dict
            if is_its_own and not {"state", "param_groups"} <= optimizer.state_dict().keys():
                raise UnsupportedError(
                    f"FSDP cannot save a {type(optimizer).__name__}: its state dict has no 'state' and 'param_groups'. "
                    "Give it those of torch's optimizers, or train it under DDP or DeepSpeed."
                )

    def least_bytes(self) -> int:
        if not self.is_sharded:
            return super().least_bytes()
        held = (tensor for tensor in (*parameters_in(self.model.optimizers), *self._slots()) if tensor.dim())
        return sum(local_tensor(tensor).nbytes for tensor in held) // self._replicas

    @property
    def _replicas(self) -> int:
        """How many ranks hold each shard, as under HSDP. Only one of them writes it."""
        whole = sum(parameter.numel() for parameter in self.module.parameters())
        own = sum(local_tensor(parameter).numel() for parameter in self.model.held.parameters())
        return max(round(own * world_size() / max(whole, 1)), 1)

    def groups(self) -> list[list[Any]]:
        return [[member for p in group for member in self._members(p)] for group in super().groups()]

    def stepped_parameters(self) -> list[torch.Tensor]:
        return [member for stepped in super().stepped_parameters() for member in self._members(stepped)]

    def index(self) -> ParameterIndex:
        with self._under_own_names(self.module):
            return super().index()

    def state_names(self) -> dict[str, str]:
        with self._under_own_names(self.module):
            return super().state_names()

    @cached_property
    def _hides_parameters(self) -> bool:
        named = {n: p for n, p in self.module.named_parameters() if p.requires_grad or not self._may_leave_out_frozen}
        return not set(clean_names(self.module.state_dict()).values()) >= set(map(self._clean.__getitem__, named))

    @cached_property
    def _clean(self) -> dict[str, str]:
        return clean_names([*dict(self.module.named_parameters()), *dict(self.module.named_buffers())])

    @contextmanager
    def _under_own_names(self, model: torch.nn.Module) -> Iterator[None]:
        """Bypasses the `state_dict` methods that drop or rename parameters, on which FSDP's own saving fails."""
        plain = torch.nn.Module.state_dict
        modules = [m for m in model.modules() if type(m).state_dict is not plain and "state_dict" not in vars(m)]
        with ExitStack() as stack:
            if modules and self._hides_parameters:
                for module in modules:
                    if unwrap(module) is module:
                        stack.enter_context(patched(module, state_dict=partial(plain, module)))
            yield

    @property
    def _has_peft_names(self) -> bool:
        """PEFT computes a learned prompt's entry by running the model, which its shards cannot do."""
        return is_peft_model(self.model.bare) and not self.model.bare.active_peft_config.is_prompt_learning

    def _as_peft_names(self, state: dict[str, Any]) -> dict[str, Any]:
        cleaned = {clean: state[name] for name, clean in clean_names(state).items()}
        return {name: cleaned[own] for name, own in self._peft_names.items() if own in cleaned}

    @cached_property
    def _peft_names(self) -> dict[str, str]:
        """Each name that the active adapter's tensors have in a plain Trainer's files, and the tensor's own."""
        return adapter_sources(unwrap(self.module), self.model.index) if self._has_peft_names else {}

    @property
    def _aliases(self) -> dict[str, str]:
        return {name: own for name, own in self._peft_names.items() if name not in self.model.index.shapes}

    def view(self, saved: SavedModel, with_optimizer: bool) -> ModelView:
        """With an adapter's tensors under their own names."""
        renamed, aliases = replace(saved), self._aliases
        renamed.listed = {own: name for name, own in aliases.items()} | saved.listed[0], saved.listed[1]
        view = super().view(renamed, with_optimizer)
        if is_peft_model(self.model.bare):
            view.weights = {name: tensor for name, tensor in view.weights.items() if name not in aliases}
            if saved.info is None and view.weights.keys() >= set(aliases.values()):  # Stock keeps little else.
                view.missing = [name for name in self.model.index.shapes if name not in view.weights]
        return view

    def save(self, writer: Writer, without_frozen: bool = False, **options: Any) -> str:
        """With `adapter_only`, the files also hold all that a plain Trainer asks of them, under the names it uses."""
        is_for_trainer = bool(options.get("adapter_only"))
        if is_for_trainer and not is_peft_model(self.model.bare):
            without_frozen = False
        writer.catch_up()
        with writer.guard(self.path, ends_in_dcp=self.is_sharded):
            with self._under_own_names(self.model.held):
                state = self._model_state(without_frozen)
            if self.is_sharded or writer.rank == 0:
                adapter = self._as_peft_names(state) if is_for_trainer and self._wants_peft_names else {}
                state = adapter | (self.model.without_frozen(state) if without_frozen else state)
                # Of buffers that differ by rank, DCP would keep any rank's.
                state = {name: value for name, value in state.items() if writer.rank == 0 or isinstance(value, DTensor)}
                self._write(writer, self.path, "model", state)
        return self.path

    @property
    def _wants_peft_names(self) -> bool:
        return self._has_peft_names

    def save_optimizer(self, writer: Writer, optimizer: Any, position: int, name: str) -> str:
        path = f"optimizer_{position}" if self.is_sharded else f"optimizer{suffix(position)}.bin"
        writer.catch_up()
        with writer.guard(path, ends_in_dcp=self.is_sharded), without_moments(innermost(optimizer)):
            self._write(writer, path, "optimizer", self._optimizer_state(innermost(optimizer)))
        return path

    def _write(self, writer: Writer, path: str, key: str, state: Any) -> None:
        if self.is_sharded:
            writer.save_dcp(path, {key: _with_boxes(state)})
        elif writer.rank == 0:
            writer.save(path, state)

    def load_native(self, path: Path, lacks_frozen: bool = False, **options: Any) -> None:
        """Fills the model's own sharded state dict and hands it back, so that its modules' load code runs."""
        saved = SavedState(path, "model")
        values = {self._peft_names.get(clean, clean): saved.state[n] for n, clean in clean_names(saved.state).items()}
        frozen, lacking = self.model.frozen_names(), []
        catch_up()  # FSDP 1 gathers its parameters for any state dict.
        with self._in_shards(), self._under_own_names(self.model.held), torch.no_grad():
            state = self.model.held.state_dict()
            for name, clean in clean_names(state).items():
                held = clean if clean in values else min(self.model.names_of(clean) & values.keys(), default=None)
                target = internals.as_dtensor(state[name])
                if held is None:
                    if clean in self.model.tensors and clean not in frozen:
                        lacking.append(clean)
                elif clean.endswith("_extra_state"):
                    if not saved.has_rest:  # Else it is loaded from there.
                        state[name] = placed_like(target, read_whole(values[held]))
                elif torch.is_tensor(target) and target.shape == values[held].shape:
                    saved.fill(target, values[held])
                else:  # A buffer that its module resizes.
                    state[name] = placed_like(target, read_whole(values[held]))
            saved.finish()
            catch_up()
            self.model.held.load_state_dict(state, strict=False)
        if lacking and not saved.has_rest and own_rank() == 0:
            logger.warning(f"{path} does not hold {first_few(lacking)}. They keep the values that this job gave them.")

    def load_extra_state(self, module: torch.nn.Module, saved: Any) -> None:
        module.set_extra_state(placed_like(module.get_extra_state(), saved))

    def load_optimizer(self, optimizer: Any, path: Path, **options: Any) -> None:
        """Makes the slots that the file has, where torch would take a step to learn which there are."""
        inner, saved = innermost(optimizer), SavedState(path, "optimizer")
        names = self.model.names_by_id
        members = [[names[id(m)] for p in group["params"] for m in self._members(p)] for group in inner.param_groups]
        states, groups = _by_name(saved.state, members, path)
        if _has_own_slots(inner, states, self.model.tensors):
            self._load_into_own_slots(inner, path)
            return
        inner.state.clear()  # First, so that old and new moments are never held together.
        stepped = parameters_in([inner])
        keys = {id(parameter): key for key, parameter in enumerate(stepped)}
        read = (self._read_slots(p, [states.get(names[id(m)], {}) for m in self._members(p)], saved) for p in stepped)
        slots = {key: state for key, state in enumerate(read) if state}
        saved.finish()
        pairs = zip(inner.param_groups, placed_like(inner.param_groups, groups), strict=True)
        restored = [live | group | {"params": [keys[id(p)] for p in live["params"]]} for live, group in pairs]
        inner.load_state_dict({"state": slots, "param_groups": restored})
        steps.note_loaded(inner, max((int(state["step"]) for state in states.values() if "step" in state), default=0))

    def _load_into_own_slots(self, optimizer: Any, path: Path) -> None:
        """Only the optimizer knows how factored or quantized slots are sharded, so torch has it take a blank step."""
        catch_up()
        if path.is_dir():
            state = {"optimizer": distributed_state.get_optimizer_state_dict(self.model.held, optimizer)}
            internals.load_alone(state, path)
        else:
            state = {"optimizer": torch.load(path, map_location="cpu", mmap=True)}
        catch_up()
        kind = distributed_state.StateDictOptions(full_state_dict=not path.is_dir())
        distributed_state.set_optimizer_state_dict(self.model.held, optimizer, state["optimizer"], options=kind)


def _with_boxes(state: Any) -> Any:
    return {key: _with_boxes(value) for key, value in state.items()} if isinstance(state, dict) else for_dcp(state)


def has_shape_of(parameter: torch.Tensor, slot: str, value: Any) -> bool:
    return slot != "step" and isinstance(value, SavedTensor) and value.shape == parameter.shape


def _has_own_slots(optimizer: Any, states: dict[str, Any], tensors: dict[str, torch.Tensor]) -> bool:
    slots = ((tensors[name], value) for name in states.keys() & tensors.keys() for value in states[name].values())
    is_factored = any(isinstance(value, SavedTensor) and value.shape not in ((), p.shape) for p, value in slots)
    return is_factored or type(optimizer).__module__.startswith("torchao.")


def _by_name(saved: dict[str, Any], members: list[list[str]], path: Path) -> tuple[dict[str, Any], list[Any]]:
    """Each parameter's state, and the options for each of the live groups, whose parameters `members` names."""
    groups, states = saved["param_groups"], saved.get("state", {})
    keys = [key for group in groups for key in group["params"]]
    if all(isinstance(key, int) for key in keys):  # As Accelerate 1.6 saved them.
        names = dict(zip(map(str, keys), (name for group in members for name in group), strict=False))
    else:
        names = clean_names(keys)
    owners = {names.get(str(key)): group for group in groups for key in group["params"]}
    options = []
    for index, group in enumerate(members):
        found = next((owners[name] for name in group if name in owners), None)
        if not group:  # It has only its position to go by.
            found = groups[index % len(groups)]
        if found is None:
            raise CheckpointError(
                f"{path} has no optimizer group with {first_few(group)}. Build it as the saving job did."
            )
        options.append({key: read_whole(value) for key, value in found.items() if key != "param_names"})
    return {names[str(key)]: state for key, state in states.items() if str(key) in names}, options
