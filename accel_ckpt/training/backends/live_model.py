"""A model of the running job: its tensors, and the names that they have in it and in its files."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from accel_ckpt.checkpoint.saved import suffix
from accel_ckpt.export.hf.save_rules import config_files
from accel_ckpt.export.plan import ParameterIndex
from accel_ckpt.training.backends.wrappers import unwrap
from accel_ckpt.training.runtime import Runtime
from accel_ckpt.training.state import steps
from accel_ckpt.training.state.digests import is_plain
from accel_ckpt.view import ModelView, clean_names

if TYPE_CHECKING:
    from accel_ckpt.training.backends.base import Backend


@dataclass(frozen=True)
class LiveModel:
    name: str
    position: int
    """In the order of `prepare`. Models given only in `models=` come last."""
    held: Any
    """As Accelerate holds it, or as the user gave it."""
    is_prepared: bool
    trained: bool
    optimizers: tuple[Any, ...]
    """The prepared optimizers that serve it, unless its backend holds the optimizer."""
    runtime: Runtime
    backend_type: type["Backend"]
    kept: set[str] = field(default_factory=set)
    """Frozen weights that are saved though the others are left out, because the adapter's file has them."""
    is_found: bool = False
    """Whether nobody has named it, and it is saved because training has changed it."""

    @cached_property
    def backend(self) -> "Backend":
        return self.backend_type(self)

    @property
    def bare(self) -> Any:
        """The user's own module."""
        return unwrap(self.held)

    @property
    def module(self) -> torch.nn.Module:
        """The module whose state dict is saved."""
        return self.backend.module

    @property
    def tag(self) -> str:
        return f"pytorch_model{suffix(self.position)}"

    @property
    def optimizer(self) -> Any:
        return self.optimizers[0] if self.optimizers else None

    @property
    def has_optimizer(self) -> bool:
        return bool(self.optimizers or self.backend.torch_optimizers)

    @property
    def changes_unprepared(self) -> bool:
        """Whether it is not frozen, though no prepared optimizer steps it."""
        stepped = steps.seen_in_this_process()
        return self.is_found or (not self.trained and any(map(self.backend.is_served_by, stepped)))

    def adapter_names(self) -> set[str]:
        return {name for module in self.module.modules() for name in _adapters_of(module)}

    def frozen_names(self) -> set[str]:
        """Clean names of the parameters that do not learn, tied ones too. An adapter's own never count as such."""
        parameters = dict(self.module.named_parameters(remove_duplicate=False))
        if all(parameter.requires_grad for parameter in parameters.values()):
            return set()
        learning = {id(parameter) for parameter in self.backend.stepped_parameters()}
        adapters = self.adapter_names() if self.trained else set()
        names = ((clean, parameters[name]) for name, clean in clean_names(parameters).items())
        frozen = {name for name, p in names if not p.requires_grad and id(p) not in learning}
        return {name for name in frozen if adapters.isdisjoint(name.split(".")) and name not in self.kept}

    def without_frozen(self, state: dict[str, Any]) -> dict[str, Any]:
        frozen = {self.state_names.get(name, name) for name in self.frozen_names()}
        return {name: state[name] for name, clean in clean_names(state).items() if clean not in frozen}

    def group_names(self) -> list[list[str]]:
        """The names of each optimizer group's parameters. In a shared optimizer, another model's have the name ""."""
        names = {id(parameter): name for name, parameter in self.module.named_parameters()}
        return [[names.get(id(parameter), "") for parameter in group] for group in self.backend.groups()]

    @cached_property
    def index(self) -> ParameterIndex:
        """Shapes and ties, by state dict name. Call `index_on_all_ranks` before code that asks on some ranks only."""
        return self.backend.index()

    @cached_property
    def config_files(self) -> dict[str, bytes]:
        return config_files(self.bare)

    @cached_property
    def tensors(self) -> dict[str, torch.Tensor]:
        """Parameters and persistent buffers, each once, by the clean names that they have as attributes."""
        modules = self.module.named_modules(remove_duplicate=False)
        unsaved = {f"{at}.{name}".lstrip(".") for at, module in modules for name in module._non_persistent_buffers_set}
        named: dict[str, torch.Tensor] = dict(self.module.named_parameters())
        named |= {name: buffer for name, buffer in self.module.named_buffers() if name not in unsaved}
        return {clean: named[name] for name, clean in clean_names(named).items()}

    @cached_property
    def names_by_id(self) -> dict[int, str]:
        return {id(tensor): name for name, tensor in self.tensors.items()}

    @cached_property
    def state_names(self) -> dict[str, str]:
        """The name in its state dict of each of `tensors` that is there. Few models make it differ."""
        return self.backend.state_names()

    def names_in(self, state: dict[str, Any]) -> dict[str, str]:
        """Those of `tensors` that a state dict holds, by name or by address, with their clean names there."""
        held = {clean: state[name] for name, clean in clean_names(state).items() if torch.is_tensor(state[name])}
        by_address = {} if held.keys() >= self.tensors.keys() else {_address(t): name for name, t in held.items()}
        found = {name: name if name in held else by_address.get(_address(t)) for name, t in self.tensors.items()}
        return {name: there for name, there in found.items() if there}

    def names_of(self, name: str) -> set[str]:
        """Every name that a file may have for one of `tensors`."""
        return {name, *self.index.family_of(self.state_names.get(name, name))}

    def find(self, view: ModelView, name: str) -> str | None:
        return name if name in view.weights else min(self.names_of(name) & view.weights.keys(), default=None)

    def modules_with_extra_state(self) -> dict[str, Any]:
        """By the clean name that their extra state has in a state dict."""
        found = {}
        for path, module in self.module.named_modules():
            if type(module).get_extra_state is not torch.nn.Module.get_extra_state:
                name = f"{path}._extra_state".lstrip(".")
                found[clean_names([name])[name]] = module
        return found


def index_on_all_ranks(*models: LiveModel) -> None:
    """A pipeline's index takes a collective the first time, which one rank could not run alone."""
    for model in models:
        _ = model.index


def _adapters_of(module: torch.nn.Module) -> Iterable[str]:
    configs = vars(module).get("peft_config")
    return configs if isinstance(configs, dict) else ()


def _address(tensor: torch.Tensor) -> object:
    is_located = is_plain(tensor) and tensor.numel()
    return (tensor.data_ptr(), tensor.shape, tensor.dtype) if is_located else id(tensor)
