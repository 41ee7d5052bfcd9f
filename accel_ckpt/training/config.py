"""Every option of a job, checked when it is given. The flags of `accel-ckpt run` and the variables come from here.

Each command imports this module, so it imports nothing heavy until a value needs that.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from accel_ckpt.catalog.rules import Best, Retention, parse_best
from accel_ckpt.errors import UsageError, first_few, require_positive

if TYPE_CHECKING:
    import torch

    from accel_ckpt.dtypes import DType
    from accel_ckpt.store.remote.addresses import Address
    from accel_ckpt.training.backends.live_model import LiveModel
    from accel_ckpt.training.cluster.ranks import Storage

Frozen: TypeAlias = Literal["save", "skip"] | Mapping[str, Literal["save", "skip"]]
Unsharded: TypeAlias = "bool | str | torch.dtype | Mapping[str, bool | str | torch.dtype]"
ConvertOn: TypeAlias = Literal["rank0", "all"]
BackgroundMode: TypeAlias = bool | Literal["overlap"]
Hyperparameters: TypeAlias = Literal["checkpoint", "script"]
_TRUTHS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


@dataclass(frozen=True)
class Text:
    """How an option is written as a flag or a variable. `read` raises ValueError with what to give instead."""

    metavar: str
    read: Callable[[str], object]


def _words(metavar: str, *words: str, or_truth: bool = False) -> Text:
    choices: dict[str, object] = {word: word for word in words}
    if or_truth:
        choices |= _TRUTHS
        words = ("true", "false", *words)

    def read(text: str) -> object:
        if text.lower() not in choices:
            raise ValueError(f"give {' or '.join(words)}")
        return choices[text.lower()]

    return Text(metavar, read)


def _count(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise ValueError("give a positive whole number")
    return int(text)


def _number(text: str) -> float:
    if not (text.replace(".", "", 1).isdecimal() and float(text) > 0):
        raise ValueError("give a positive number")
    return float(text)


def _address(text: str) -> str:
    """Absolute, since the command may change its working directory."""
    from accel_ckpt.store.remote.addresses import is_url, local_path

    return text if is_url(text) else str(local_path(text).absolute())


def _mirror(text: str) -> str:
    from accel_ckpt.store.remote.addresses import mirror_address

    return str(mirror_address(text))


def _local_folder(text: str) -> str:
    if "://" in text:
        raise ValueError("give a folder on each node, such as /dev/shm")
    return _address(text)


def _dtype(name: Any) -> DType:
    from accel_ckpt.dtypes import parse_dtype

    return parse_dtype(name)


def _truth_or_dtype(text: str) -> object:
    return _TRUTHS[text.lower()] if text.lower() in _TRUTHS else _dtype(text).name


def _option(default: Any, meaning: str, text: Text | None = None, needs_a_loop: bool = False) -> Any:
    """One that `needs_a_loop` has no effect on an unedited script that calls `save_state` or `save_checkpoint`."""
    return field(default=default, metadata={"meaning": meaning, "text": text, "needs_a_loop": needs_a_loop})


@dataclass(frozen=True, kw_only=True)
class Config:
    root: Address | None = _option(
        None, "Where an Accelerate script keeps its checkpoints, if not in `project_dir`.", Text("DIR", _address)
    )
    resume: bool = _option(
        False, "Resume even if the script does not ask to.", _words("", or_truth=True), needs_a_loop=True
    )
    hyperparameters: Hyperparameters = _option(
        "checkpoint",
        "Resume with the script's learning rate and schedule.",
        _words("script", "checkpoint", "script"),
        needs_a_loop=True,
    )
    background: BackgroundMode = _option(
        False, "Write checkpoints beside training.", _words("[overlap]", "overlap", or_truth=True)
    )
    every_steps: int | None = _option(None, "Also save after this many steps.", Text("N", _count), needs_a_loop=True)
    every_minutes: float | None = _option(
        None, "Also save after this many minutes.", Text("N", _number), needs_a_loop=True
    )
    autosave: Address | None = _option(
        None, "Also save into this fast folder, as often as costs 1% of the time.", Text("DIR", _local_folder), True
    )
    keep_last: int | None = _option(None, "Keep only the newest N.", Text("N", _count))
    keep_every: int | None = _option(None, "Also keep those whose step is a multiple of this.", Text("N", _count))
    keep_best: Best | None = _option(
        None, "Also keep the one with the lowest, or highest, value.", Text("[max:]METRIC", parse_best), True
    )
    keep_resumable: int | None = _option(None, "Cut all but the newest N down to their weights.", Text("N", _count))
    mirror: Address | None = _option(None, "A folder or bucket that receives each checkpoint.", Text("URL", _mirror))
    frozen: Frozen = _option("save", "Whether to save frozen weights.", _words("save|skip", "save", "skip"))
    allow_other_base: bool = _option(
        False, "Resume an adapter even on other frozen weights than it trained on.", _words("", or_truth=True)
    )
    unsharded: Unsharded = _option(True, "The copy that from_pretrained loads.", Text("false|DTYPE", _truth_or_dtype))
    convert_on: ConvertOn = _option("rank0", "Who writes that copy.", _words("rank0|all", "rank0", "all"))
    storage: Storage = _option(
        None, "Whether the nodes share the folder. Default: test it.", _words("shared|local", "shared", "local")
    )
    timeout: float = _option(1800, "Fail a save or a load after this long without progress.", Text("SECONDS", _number))
    models: Mapping[str, Any] | None = _option(None, "Names for the models, and models that the library does not hold.")
    tokenizer: Any = _option(None, "A tokenizer or processor, which is saved with the unsharded copy.")

    def __post_init__(self) -> None:
        _ = self.retention
        require_hyperparameters(self.hyperparameters)
        if self.models is not None:
            _require_named_modules(self.models)
        for word in _values(self.frozen):
            if word not in ("save", "skip"):
                raise UsageError(f'`frozen` is "save" or "skip", or a mapping of these by model name, not {word!r}.')
        for choice in _values(self.unsharded):
            if not isinstance(choice, bool):
                _dtype(choice)
        if self.tokenizer is not None and not hasattr(self.tokenizer, "save_pretrained"):
            raise UsageError("`tokenizer` must be a tokenizer or processor, with a save_pretrained method.")
        if self.mirror is not None and str(self.mirror).lower().startswith(("http://", "https://")):
            raise UsageError("`mirror` must be a bucket or a folder: a web server can only be read.")
        if self.autosave is not None and not _is_a_local_path(self.autosave):
            raise UsageError(f'`autosave` is a folder on each node, such as "/dev/shm", not {self.autosave!r}.')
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

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> Config:
        """From the arguments of a public constructor, which has a keyword for each option that it takes."""
        return cls(**{name: value for name, value in arguments.items() if name in OPTIONS})

    @cached_property
    def retention(self) -> Retention:
        return Retention(self.keep_last, self.keep_every, self.keep_best, self.keep_resumable)

    def given(self) -> dict[str, Any]:
        """The options that differ from their defaults."""
        return {
            each.name: getattr(self, each.name) for each in fields(self) if getattr(self, each.name) != each.default
        }

    def check_names(self, models: list[LiveModel]) -> None:
        known = [model.name for model in models]
        for option, value in (("frozen", self.frozen), ("unsharded", self.unsharded)):
            if isinstance(value, Mapping) and (unknown := [name for name in value if name not in known]):
                raise UsageError(f"`{option}` names {first_few(unknown)}, but the models are {first_few(known, 20)}.")
        if clash := [m.name for m in models if not m.trained and self.skips(m) and self.wants_copy(m)]:
            raise UsageError(f'`unsharded` asks for a copy of {first_few(clash)}, which frozen="skip" leaves out.')

    def skips(self, model: LiveModel) -> bool:
        choice = self.frozen.get(model.name) if isinstance(self.frozen, Mapping) else self.frozen
        return choice == "skip" and not model.changes_unprepared

    def wants_copy(self, model: LiveModel) -> bool:
        if isinstance(self.unsharded, Mapping):
            return bool(self.unsharded.get(model.name, model.trained))
        return bool(self.unsharded) and model.trained

    def copy_dtype(self, model: LiveModel) -> DType | None:
        choice = self.unsharded.get(model.name, True) if isinstance(self.unsharded, Mapping) else self.unsharded
        return None if isinstance(choice, bool) else _dtype(choice)


OPTIONS = {each.name: each.metadata for each in fields(Config)}
TEXTS: dict[str, Text] = {name: option["text"] for name, option in OPTIONS.items() if option["text"]}


def require_hyperparameters(choice: object) -> None:
    if choice not in ("checkpoint", "script"):
        raise UsageError(f'`hyperparameters` is "checkpoint" or "script", not {choice!r}.')


def _is_a_local_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and bool(str(value)) and "://" not in str(value)


def _require_named_modules(models: object) -> None:
    import torch

    if not isinstance(models, Mapping):
        raise UsageError('`models` maps names to models, as in models={"student": student}.')
    for name, model in models.items():
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name):
            raise UsageError(f"`models`: {name!r} cannot name a folder. Use letters, digits, '_', '.' and '-'.")
        if not isinstance(model, torch.nn.Module):
            raise UsageError(f"`models`: '{name}' is a {type(model).__name__}, not a module or an engine.")


def _values(option: object) -> list[object]:
    return list(option.values()) if isinstance(option, Mapping) else [option]
