"""The job's models: their names, their positions in Accelerate's layout, and which of them learn."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DataParallel, DistributedDataParallel

from accel_ckpt.checkpoint.saved import suffix
from accel_ckpt.errors import UsageError, first_few
from accel_ckpt.export.hf.save_rules import config_files, index_of
from accel_ckpt.export.plan import ParameterIndex
from accel_ckpt.training.backends.deepspeed import internals as ds
from accel_ckpt.training.frontends.accelerate.internals import Prepared
from accel_ckpt.view import clean_names

NAME = re.compile(r"\w[\w.-]*")
"""A model's name becomes a folder's."""


@dataclass(frozen=True)
class LiveModel:
    name: str
    position: int
    held: Any
    """As Accelerate holds it, or as the user gave it."""
    is_prepared: bool
    trained: bool
    optimizer: Any = None
    """The first prepared optimizer that serves it, unless it is an engine."""
    is_stored_as_engine: bool = False
    """Whether its state goes into a tag folder: all under DeepSpeed do, and any that Accelerate does not hold."""

    @property
    def engine(self) -> Any:
        return self.held if ds.is_engine(self.held) else None

    @property
    def module(self) -> torch.nn.Module:
        """The module whose state dict is saved."""
        module: torch.nn.Module = self.held.module if self.engine else self.held
        return module

    @property
    def tag(self) -> str:
        return f"pytorch_model{suffix(self.position)}"

    @property
    def torch_optimizer(self) -> Any:
        """The optimizer inside Accelerate's and DeepSpeed's wrappers."""
        optimizer = self.engine.optimizer if self.engine else self.optimizer
        while hasattr(optimizer, "optimizer"):
            optimizer = optimizer.optimizer
        return optimizer

    @property
    def is_fsdp(self) -> bool:
        return self.is_prepared and (is_fsdp1(self) or isinstance(unwrap(self.held), FSDPModule))

    def frozen_names(self) -> set[str]:
        """Clean names of the parameters that do not learn, tied ones too."""
        parameters = dict(self.module.named_parameters(remove_duplicate=False))
        optimized = {id(parameter) for group in self.groups() for parameter in group} if self.engine else set()
        names = clean_names(parameters).items()
        return {clean for n, clean in names if not parameters[n].requires_grad and id(parameters[n]) not in optimized}

    def without_frozen(self, state: dict[str, Any]) -> dict[str, Any]:
        frozen = self.frozen_names()
        return {name: state[name] for name, clean in clean_names(state).items() if clean not in frozen}

    def frozen_tensors(self) -> dict[str, torch.Tensor]:
        """What `frozen="skip"` leaves out, each tensor once."""
        frozen = self.frozen_names() if self.trained else None
        named = self.tensors().items()
        return {n: t for n, t in named if (frozen is None or n in frozen) and n not in self.index.ties}

    def groups(self) -> list[list[torch.nn.Parameter]]:
        if self.engine:
            return ds.optimized_parameters(self.engine) if self.trained else []
        return [list(group["params"]) for group in self.optimizer.param_groups] if self.optimizer else []

    def group_names(self) -> list[list[str]]:
        """Named as in the saved state dict. A parameter of another model, in a shared optimizer, has no name."""
        names = {id(parameter): name for name, parameter in self.module.named_parameters()}
        return [[names.get(id(parameter), "") for parameter in group] for group in self.groups()]

    @cached_property
    def index(self) -> ParameterIndex:
        """Under FSDP1 this is a collective, so all ranks ask for it."""
        return index_of(self.module)

    @cached_property
    def config_files(self) -> dict[str, bytes]:
        return config_files(unwrap(self.held))

    def tensors(self) -> dict[str, torch.Tensor]:
        """Parameters and persistent buffers, by clean name."""
        state = {n: t for n, t in self.module.state_dict(keep_vars=True).items() if isinstance(t, torch.Tensor)}
        return {clean: state[name] for name, clean in clean_names(state).items()}


def unwrap(model: Any) -> torch.nn.Module:
    """The user's own module, inside whatever DeepSpeed, DDP, FSDP and torch.compile put around it."""
    if ds.is_engine(model) or isinstance(model, DistributedDataParallel | DataParallel):
        return unwrap(model.module)
    inner = model._modules.get("_orig_mod", model._modules.get("_fsdp_wrapped_module"))
    return model if inner is None else unwrap(inner)


def is_fsdp1(model: LiveModel) -> bool:
    return "_fsdp_wrapped_module" in model.module._modules


def find_models(prepared: Prepared, named: Mapping[str, Any]) -> list[LiveModel]:
    """Accelerate's models in its order, then those that only `named` knows."""
    names = {id(unwrap(model)): name for name, model in named.items()}
    if len(names) < len(named):
        raise UsageError(f"`models` gives one model several names: {first_few(named)}. Give each model once.")
    held = list(prepared.models)
    known = {id(unwrap(model)) for model in held}
    held += [model for model in named.values() if id(unwrap(model)) not in known]
    models = []
    for position, model in enumerate(held):
        name = names.pop(id(unwrap(model)), f"model{suffix(position)}")
        is_prepared = position < len(prepared.models)
        optimizer = None if ds.is_engine(model) else _optimizer_of(model, prepared.optimizers)
        if ds.is_engine(model):
            trained = ds.is_trained(model)
        elif prepared.optimizers or not is_prepared or any(map(ds.is_engine, held)):
            trained = optimizer is not None
        else:  # No optimizer was prepared at all: the user steps one of their own, or only evaluates.
            trained = any(parameter.requires_grad for parameter in model.parameters())
        as_engine = prepared.uses_deepspeed or not is_prepared
        models.append(LiveModel(name, position, model, is_prepared, trained, optimizer, as_engine))
    if len({model.name for model in models}) < len(models):
        raise UsageError("A name in `models` is also the default name of another model. Name all of them.")
    return models


def _optimizer_of(model: torch.nn.Module, optimizers: list[Any]) -> Any:
    own = {id(parameter) for parameter in model.parameters()}
    return next((o for o in optimizers if any(id(p) in own for group in o.param_groups for p in group["params"])), None)


def owner_of(optimizer: Any, models: list[LiveModel]) -> LiveModel | None:
    """The first model that a prepared optimizer serves."""
    inner = getattr(optimizer, "optimizer", None)
    for model in models:
        if model.engine.optimizer is inner if model.engine else _optimizer_of(model.held, [optimizer]):
            return model
    return None


def least_bytes(model: LiveModel, rank: int) -> int:
    """A lower bound on what this rank writes for a model, so that no save which would fit is refused."""
    if not model.trained:
        return 0
    states = getattr(model.torch_optimizer, "state", {})
    slots = [value for state in states.values() for value in state.values() if isinstance(value, torch.Tensor)]
    if model.engine and model.engine.zero_optimization_stage():
        return sum(tensor.nbytes for tensor in (*states, *slots) if isinstance(tensor, torch.Tensor))
    weights = [parameter for parameter in model.module.parameters() if parameter.requires_grad]
    return 0 if rank else sum(tensor.numel() * tensor.element_size() for tensor in (*weights, *slots))
