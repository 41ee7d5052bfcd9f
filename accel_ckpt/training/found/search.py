"""Where a job keeps state that no library saves. A save and a resume look in the same places."""

from collections import Counter
from typing import Any

import torch
from torch.optim import Optimizer

from accel_ckpt.checkpoint.saved import suffix
from accel_ckpt.training.backends.base import innermost
from accel_ckpt.training.backends.fsdp.backend import FsdpBackend
from accel_ckpt.training.backends.inventory import optimizers_within
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.found import libraries
from accel_ckpt.training.found.gradients import PendingGradients
from accel_ckpt.training.found.optimizers import Census, LooseOptimizer, by_name
from accel_ckpt.training.found.outside_state import OutsideState
from accel_ckpt.training.found.walk import Known, Owner, is_a, owners_within
from accel_ckpt.training.frontends.base import Frontend

NO_OWNER = "optimizers"
"""The owner's name in the entry of an optimizer that no attribute holds."""
GRADIENTS_OF = "the gradients of "


class Search:
    def __init__(self, frontend: Frontend) -> None:
        self.frontend, self.census = frontend, Census()

    def known(self, models: list[LiveModel]) -> Known:
        frontend = self.frontend
        registered = frontend.registered()
        modules = [model.held for model in models] + [each for each in registered if is_a(each, torch.nn.Module)]
        settings = frontend.script_settings(models)
        return Known(
            modules, self.saved_optimizers(models), [*registered, *settings.schedulers, frontend.runtime.scaler]
        )

    def saved_optimizers(self, models: list[LiveModel]) -> list[Any]:
        """Those that a library saves, with their wrappers."""
        outer = [*self.frontend.optimizers(), *self.frontend.registered()]
        for model in models:
            outer += [vars(model.held).get("optimizer"), *model.backend.torch_optimizers]
        return [inner for each in outer if hasattr(each, "param_groups") for inner in optimizers_within(each)]

    def library_optimizers(self, models: list[LiveModel]) -> dict[str, Optimizer]:
        """By name, those that a library saves, without their wrappers."""
        every = [*self.frontend.optimizers(), *(each for model in models for each in model.backend.torch_optimizers)]
        found, counts = {}, Counter[str]()
        for optimizer in {id(each): each for each in map(innermost, every)}.values():
            if is_a(optimizer, Optimizer):
                kind = type(optimizer).__name__
                found[f"{kind}{suffix(counts[kind])}"] = optimizer
                counts[kind] += 1
        return found

    def outside_states(self, models: list[LiveModel]) -> dict[str, OutsideState]:
        """By name, of the optimizers that a library saves."""
        trained = [model.backend for model in models if model.has_optimizer]
        masters = {id(backend.torch_optimizer): backend.flat_masters() for backend in trained}
        sharded = [backend for backend in trained if isinstance(backend, FsdpBackend)]
        of_fsdp = {id(innermost(each)) for backend in sharded for each in backend.torch_optimizers}
        found = {}
        for name, optimizer in self.library_optimizers(models).items():
            state = OutsideState(optimizer, masters.get(id(optimizer), ()), id(optimizer) in of_fsdp)
            found[f"{name}'s state in its groups and attributes"] = state
        return found

    def gradients(
        self, models: list[LiveModel], owners: list[Owner], loose: dict[str, list[LooseOptimizer]]
    ) -> dict[str, PendingGradients]:
        """By name, if the job has several optimizers. Call `loose_optimizers` first."""
        optimizers: dict[str, Any] = self.library_optimizers(models)
        optimizers |= {name: each[0].optimizer for name, each in loose.items() if len(each) == 1}
        for owner in owners:
            for path, leaf in owner.leaves.items():
                if is_a(leaf, LooseOptimizer):
                    optimizers[owner.name_of(path)] = leaf.optimizer
        if len(optimizers) == 1:
            return {}
        engines = [model.backend for model in models if model.backend.holds_optimizer]
        of_engines = {id(innermost(each)) for backend in engines for each in backend.torch_optimizers}
        own = {name: innermost(each) for name, each in optimizers.items() if id(each) not in of_engines}
        return {f"{GRADIENTS_OF}{name}": PendingGradients(optimizer) for name, optimizer in own.items()}

    def owners(self, known: Known) -> list[Owner]:
        roots = [root._replace(ignored=root.ignored | libraries.OF_THE_PROCESS) for root in self.frontend.roots()]
        return owners_within(roots, known)

    def loose_optimizers(
        self, among: list[Optimizer], owners: list[Owner], models: list[LiveModel], known: Known
    ) -> dict[str, list[LooseOptimizer]]:
        """Those that no attribute holds. Those that one does are given their schedulers in the owner's leaves."""
        held = [(owner, path, leaf) for owner in owners for path, leaf in owner.leaves.items() if is_a(leaf, Optimizer)]
        self.census.include([*among, *(innermost(leaf) for *_, leaf in held)])

        def loose(optimizer: Optimizer) -> LooseOptimizer:
            return LooseOptimizer(optimizer, self.census.schedulers_of(innermost(optimizer)), known)

        for owner, path, leaf in held:
            if not known.has(leaf):
                owner.leaves[path] = loose(leaf)
        taken = {id(inner) for *_, leaf in held for inner in optimizers_within(leaf)}
        others = [each for each in self.census.unclaimed(among) if id(each) not in taken and not known.has(each)]
        named = by_name(others, models, self.frontend.cluster.world)
        return {name: list(map(loose, optimizers)) for name, optimizers in named.items()}
