"""What a load is going to do, and the saved digests and state under the live names."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from accel_ckpt.checkpoint.saved import SavedModel
from accel_ckpt.store.model_info import REST
from accel_ckpt.training.backends import proof
from accel_ckpt.training.backends.inventory import BUFFER, UNSAVED_SLOTS, WEIGHT, Key
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.load.remote_rest import read_remote_rest
from accel_ckpt.training.load.verify import VerifiedCheckpoint


@dataclass(frozen=True)
class LoadOptions:
    strict: bool = True
    weights_alone: bool = False
    """Whether only weights are wanted. They are read by name, by no library's loader, and proved against the files."""
    device: torch.device | str = "cpu"
    """Where the library's own loader would put what it hands to a module or an optimizer."""
    has_hooks: bool = False
    """Whether the user's own code takes part in loading the models."""
    has_optimizer_hooks: bool = False
    has_schedulers: bool = False
    """Whether the job has schedulers outside its engines."""
    with_optimizer: bool = True
    with_schedule: bool = True
    frozen_is_optional: bool = False
    """Whether the library that saved it leaves frozen weights and frozen models out unasked, as Trainer does."""
    compares_base: bool = True
    """False if the user's own loader has run since the frozen weights were compared with their fingerprint."""
    requires_base: bool = True
    """Whether other frozen weights than were left out are an error. They are in a resume, and else get a warning."""
    accepts_exported: bool = False
    """Whether the frontend can load weights that have the names of `save_pretrained`."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """The user's, for the frontend's `read`."""


@dataclass(frozen=True)
class ModelLoadPlan:
    """How one model is loaded."""

    path: str
    lacks_frozen: bool = False
    """Whether its files leave the frozen weights out."""
    kept: frozenset[str] = frozenset()
    """The frozen weights that they have all the same."""
    change: str | None = None
    """The saved layout, in words, if it is not the live one and the state must be read by name."""
    has_schedule: bool = False
    """Whether a learning-rate schedule lies in its DeepSpeed files."""
    is_exported: bool = False
    """Whether it has the names of `save_pretrained` where those differ from the model's own."""
    copy: str | None = None
    """The weights file to read by name, where the user has saved the model's own again."""


@dataclass(frozen=True)
class LoadPlan:
    checkpoint: VerifiedCheckpoint
    models: list[LiveModel]
    options: LoadOptions
    names: dict[str, str] = field(default_factory=dict)
    """The checkpoint's name for each live model that it knows. `digests` and `rest` have the live names."""
    renamed: dict[str, dict[str, str]] = field(default_factory=dict)
    """By live model, if its adapter was saved under another name: the live name for each saved one."""
    sources: dict[str, ModelLoadPlan] = field(default_factory=dict)
    """By the live model's name, for those whose state the library's files have."""

    @property
    def world(self) -> int:
        return self.checkpoint.nodes.cluster.world

    @property
    def lacks_an_optimizer(self) -> bool:
        """Whether the job is to go on with a fresh one, since `recover` found nothing left of its file."""
        remains = self.checkpoint.remains
        return bool(self.options.with_optimizer and remains and remains.lost_optimizers)

    @cached_property
    def digests(self) -> proof.Digests | None:
        saved = None if self.options.weights_alone else self.checkpoint.digests
        if saved is None:
            return None
        return replace(
            saved,
            values={live: saved.values[key] for key, live in self._live_keys(saved.values).items()},
            in_rest=set(self._live_keys(saved.in_rest).values()),
            by_hooks=set(self._live_keys(saved.by_hooks).values()),
        )

    @property
    def classes(self) -> set[str]:
        """The classes that the optimizers' and the schedulers' state had at the save."""
        return self.checkpoint.digests.classes if self.checkpoint.digests else set()

    @cached_property
    def rest(self) -> dict[Key, Any]:
        return self.read_rest("cpu")

    def read_rest(self, device: torch.device | str) -> dict[Key, Any]:
        """What the library's files leave out, as this rank had it."""
        names, saved = [REST], dict[Key, Any]()
        if self.checkpoint.world == self.world and not self.options.weights_alone:
            names.append(proof.own_rest(self.checkpoint.nodes.cluster.rank))
        for name in filter(self.checkpoint.has, names):
            saved |= proof.read_rest(self.checkpoint.folder / name, device)
        if remote := self.checkpoint.remote_rest:
            saved = read_remote_rest(remote, device)
        rest = {live: saved[key] for key, live in self._live_keys(saved).items()}
        for key in rest:
            if key.role == UNSAVED_SLOTS:
                rest[key] = {self.live_name(key.model, name): slots for name, slots in rest[key].items()}
        return rest

    def live_name(self, model: str, name: str) -> str:
        return self.renamed.get(model, {}).get(name, name)

    def _live_keys(self, keys: Iterable[Key]) -> dict[Key, Key]:
        """Maps saved keys to live ones. Those of models and optimizers that this job does not have are left out."""
        models = {"": ""} | {saved: live for live, saved in self.names.items()}
        unstepped = {model.name: self._without_their_optimizer(model) for model in self.models}
        found = {}
        for key in keys:
            live, model = key, models.get(key.model)
            if model is None:
                continue
            if model != key.model or self.renamed.get(model):
                live = key._replace(model=model, name=self.live_name(model, key.name))
            if not (live.name in unstepped.get(model, ()) and live.is_slot):
                found[key] = live
        return found

    def _without_their_optimizer(self, model: LiveModel) -> set[str]:
        """The parameters that no optimizer steps, if the job has only some of those that were saved for the model."""
        parts = self.checkpoint.manifest.optimizers if self.checkpoint.manifest else []
        saved = [part for part in parts if part.model and part.model == self.names.get(model.name)]
        if not 0 < len(model.optimizers) < len(saved):
            return set()
        return model.tensors.keys() - {name for shard in model.backend.local_shards() for name in shard.members}

    def saved_model(self, model: LiveModel) -> SavedModel | None:
        return self.checkpoint.open().models.get(self.names[model.name])

    def with_models_afresh(self) -> "LoadPlan":
        """The same plan without the models' cached tensors and names, which a load may replace."""
        return replace(self, models=[replace(model) for model in self.models])

    def names_in_rest(self, model: str) -> set[str]:
        keys = self.digests.in_rest if self.digests else self.rest.keys()
        return {key.name for key in keys if key.model == model and key.role != UNSAVED_SLOTS}

    def weights_in_rest(self, model: LiveModel) -> dict[str, torch.Tensor]:
        keys = (key for key in self.rest if key.model == model.name and key.role in (WEIGHT, BUFFER))
        return {key.name: self.rest[key] for key in keys if key.name in model.tensors}

    def model(self, name: str) -> LiveModel | None:
        return next((model for model in self.models if model.name == name), None)

    def loads(self, name: str) -> bool:
        """Whether the model gets any state from this load. What belongs to no model does."""
        return not name or (self.model(name) is not None and name not in self.checkpoint.bad_frozen)

    def is_resharded(self, name: str) -> bool:
        return name in self.sources and bool(self.sources[name].change)
