"""Optimizers that the job steps though no library saves them, such as one for each layer, with their schedulers."""

import gc
import weakref
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import xxhash
from accelerate.optimizer import AcceleratedOptimizer
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from accel_ckpt.training.backends.base import innermost, local_tensor, parameters_in
from accel_ckpt.training.backends.inventory import optimizers_within
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.backends.wrappers import is_engine
from accel_ckpt.training.found.outside_state import OutsideState
from accel_ckpt.training.found.walk import Known


class Census:
    """The process's optimizers and schedulers. Many are held only by a closure, so the garbage collector is asked."""

    def __init__(self) -> None:
        self.optimizers = weakref.WeakSet[Optimizer]()
        self._wrapped = weakref.WeakSet[Optimizer]()
        self._schedulers: defaultdict[int, list[weakref.ref[Any]]] = defaultdict(list)

    def include(self, optimizers: list[Optimizer]) -> None:
        """Takes it again only if one of these is new."""
        if any(each not in self.optimizers for each in optimizers):
            self.take()
            self.optimizers.update(optimizers)  # The collector does not list what `gc.freeze` has set aside.

    def take(self) -> None:
        gc.collect()
        objects = gc.get_objects()
        wanted = set(filter(_is_of_interest, set(map(type, objects))))
        self._schedulers.clear()
        for each in (each for each in objects if type(each) in wanted):
            if isinstance(each, AcceleratedOptimizer) or is_engine(each):
                inner = optimizers_within(vars(each).get("optimizer"))
                self._wrapped.update(optimizer for optimizer in (each, *inner) if isinstance(optimizer, Optimizer))
            elif isinstance(each, Optimizer):
                self.optimizers.add(each)
            else:
                self._schedulers[id(innermost(vars(each).get("optimizer")))].append(weakref.ref(each))

    def unclaimed(self, among: Iterable[Optimizer]) -> list[Optimizer]:
        """Without those of another Accelerator or engine."""
        return [each for each in among if each not in self._wrapped and hasattr(each, "param_groups")]

    def schedulers_of(self, optimizer: Optimizer) -> list[Any]:
        """Those that are not inside another."""
        found = [each for each in (reference() for reference in self._schedulers[id(optimizer)]) if each]
        inner = {id(part) for each in found for part in _held_by(each)}
        return sorted((each for each in found if id(each) not in inner), key=lambda each: type(each).__name__)


def _is_of_interest(kind: type) -> bool:
    is_an_engine = any(base.__name__ == "DeepSpeedEngine" for base in kind.__mro__)
    return is_an_engine or issubclass(kind, Optimizer | LRScheduler | ReduceLROnPlateau)


def _held_by(scheduler: Any) -> list[Any]:
    return [part for held in vars(scheduler).values() for part in (held if isinstance(held, list) else [held])]


def by_name(optimizers: Iterable[Optimizer], models: list[LiveModel], world: int) -> dict[str, list[Optimizer]]:
    """Named by class and parameters, so that another process finds the same. A name should have only one."""
    places: dict[int, str] = {}
    for model in models:
        shards = f" on {world} ranks" if model.backend.needs_all_ranks else ""
        places |= {id(p): f"{model.name}.{name}{shards}" for name, p in model.held.named_parameters()}
    named = defaultdict(list)
    for optimizer in optimizers:
        parts = [places.get(id(p)) or f"a tensor of shape {list(p.shape)}" for p in parameters_in([optimizer])]
        name = f"{type(optimizer).__name__} of {parts[0] if parts else 'nothing'}"
        if parts[1:]:
            name += f" and {len(parts) - 1} more ({xxhash.xxh32_hexdigest(ascii(parts).encode())})"
        named[name].append(optimizer)
    return named


class LooseOptimizer:
    """With its schedulers, and the parameters that it steps though no saved model has them."""

    def __init__(self, optimizer: Any, schedulers: list[Any], known: Known) -> None:
        self.optimizer, self.schedulers = optimizer, schedulers
        self._parameters = {i: p for i, p in enumerate(parameters_in([optimizer])) if not known.has(p)}

    def state_dict(self) -> dict[str, Any]:
        state = {
            "optimizer": self.optimizer.state_dict(),
            "schedulers": [each.state_dict() for each in self.schedulers],
            "parameters": {index: local_tensor(p).detach() for index, p in self._parameters.items()},
        }
        return state | OutsideState(innermost(self.optimizer)).state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if len(state["schedulers"]) != len(self.schedulers):
            raise ValueError(f"it had {len(state['schedulers'])} schedulers, and has {len(self.schedulers)}")
        optimizer = innermost(self.optimizer)
        groups = optimizer.param_groups
        self.optimizer.load_state_dict(state["optimizer"])
        for group, loaded in zip(groups, optimizer.param_groups, strict=True):  # A wrapper may share these dicts.
            group.update(loaded)
        optimizer.param_groups = groups
        OutsideState(optimizer).load_state_dict(state)
        for scheduler, saved in zip(self.schedulers, state["schedulers"], strict=True):
            scheduler.load_state_dict(saved)
        for index in self._parameters.keys() & state["parameters"].keys():
            local_tensor(self._parameters[index]).detach().copy_(state["parameters"][index])
