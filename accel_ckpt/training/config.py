"""The options of the manager and the callback, checked when they are given."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import torch

from accel_ckpt.catalog.rules import Retention
from accel_ckpt.dtypes import DType, parse_dtype
from accel_ckpt.errors import UsageError, first_few, require_positive
from accel_ckpt.store.remote.addresses import Address
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.cluster.ranks import Storage

Frozen: TypeAlias = Literal["save", "skip"] | Mapping[str, Literal["save", "skip"]]
Unsharded: TypeAlias = bool | str | torch.dtype | Mapping[str, bool | str | torch.dtype]
ConvertOn: TypeAlias = Literal["rank0", "all"]
BackgroundMode: TypeAlias = bool | Literal["overlap"]
Hyperparameters: TypeAlias = Literal["checkpoint", "script"]


def require_hyperparameters(choice: object) -> None:
    if choice not in ("checkpoint", "script"):
        raise UsageError(f'`hyperparameters` is "checkpoint" or "script", not {choice!r}.')


@dataclass(frozen=True, kw_only=True)
class Config:
    """`CheckpointManager` describes each option."""

    models: Mapping[str, Any] = field(default_factory=dict)
    frozen: Frozen = "save"
    unsharded: Unsharded = True
    tokenizer: Any = None
    retention: Retention = field(default_factory=Retention)
    every_steps: int | None = None
    every_minutes: float | None = None
    background: BackgroundMode = False
    convert_on: ConvertOn = "rank0"
    mirror: Address | None = None
    storage: Storage = None
    timeout: float = 1800

    def __post_init__(self) -> None:
        if not isinstance(self.models, Mapping):
            raise UsageError('`models` maps names to models, as in models={"student": student}.')
        for name, model in self.models.items():
            if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name):
                raise UsageError(f"`models`: {name!r} cannot name a folder. Use letters, digits, '_', '.' and '-'.")
            if not isinstance(model, torch.nn.Module):
                raise UsageError(f"`models`: '{name}' is a {type(model).__name__}, not a module or an engine.")
        for word in _values(self.frozen):
            if word not in ("save", "skip"):
                raise UsageError(f'`frozen` is "save" or "skip", or a mapping of these by model name, not {word!r}.')
        for choice in _values(self.unsharded):
            if not isinstance(choice, bool):
                parse_dtype(choice)
        if self.tokenizer is not None and not hasattr(self.tokenizer, "save_pretrained"):
            raise UsageError("`tokenizer` must be a tokenizer or processor, with a save_pretrained method.")
        if self.mirror is not None and str(self.mirror).lower().startswith(("http://", "https://")):
            raise UsageError("`mirror` must be a bucket or a folder: a web server can only be read.")
        if isinstance(self.background, str) and self.background != "overlap":
            raise UsageError(f'`background` is True, False or "overlap", not {self.background!r}.')
        if self.convert_on not in ("rank0", "all"):
            raise UsageError(f'`convert_on` is "rank0" or "all", not {self.convert_on!r}.')
        if self.storage not in (None, "shared", "local"):
            raise UsageError(f'`storage` is "shared", "local" or None, not {self.storage!r}.')
        require_positive("timeout", self.timeout, float)
        if self.every_steps is not None:
            require_positive("every_steps", self.every_steps, int)
        if self.every_minutes is not None:
            require_positive("every_minutes", self.every_minutes, float)

    def check_names(self, models: list[LiveModel]) -> None:
        known = [model.name for model in models]
        for option, value in (("frozen", self.frozen), ("unsharded", self.unsharded)):
            if isinstance(value, Mapping) and (unknown := [name for name in value if name not in known]):
                raise UsageError(f"`{option}` names {first_few(unknown)}, but the models are {first_few(known, 20)}.")
        if clash := [m.name for m in models if not m.trained and self.skips(m) and self.wants_copy(m)]:
            raise UsageError(f'`unsharded` asks for a copy of {first_few(clash)}, which frozen="skip" leaves out.')

    def skips(self, model: LiveModel) -> bool:
        return (self.frozen.get(model.name) if isinstance(self.frozen, Mapping) else self.frozen) == "skip"

    def wants_copy(self, model: LiveModel) -> bool:
        if isinstance(self.unsharded, Mapping):
            return bool(self.unsharded.get(model.name, model.trained))
        return bool(self.unsharded) and model.trained

    def copy_dtype(self, model: LiveModel) -> DType | None:
        choice = self.unsharded.get(model.name, True) if isinstance(self.unsharded, Mapping) else self.unsharded
        return None if isinstance(choice, bool) else parse_dtype(choice)


def _values(option: object) -> list[object]:
    return list(option.values()) if isinstance(option, Mapping) else [option]
