"""State that holds more than tensors and plain data: which classes it needs, and loading it with only those."""

import io
import pickle
import sys
from collections.abc import Collection
from pathlib import Path
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch

from accel_ckpt.errors import CheckpointError, UnsupportedError, first_few
from accel_ckpt.hooks.attributes import is_stand_in
from accel_ckpt.training.passes import reading

_NAMED = (type, FunctionType, BuiltinFunctionType)
_BYTES = (torch.UntypedStorage, torch.storage.TypedStorage)
_FRAMEWORKS = ("torch", "transformers", "accelerate", "deepspeed", "builtins")


class _Lister(pickle.Pickler):
    def __init__(self) -> None:
        super().__init__(io.BytesIO(), torch.serialization.DEFAULT_PROTOCOL)
        self.names: set[str] = set()

    def persistent_id(self, value: Any) -> int | None:
        if type(value) is torch.Tensor or isinstance(value, _BYTES) or is_stand_in(value):
            return 0
        if isinstance(value, _NAMED):
            self.names.add(f"{value.__module__}.{value.__qualname__}")
        return None


def classes_in(state: object) -> set[str]:
    """The classes and functions that its pickle names. Raises what pickle raises, and copies no tensor."""
    lister = _Lister()
    lister.dump(state)
    return lister.names


def why_unpicklable(state: object) -> str | None:
    try:
        classes_in(state)
    except Exception as error:  # An object's own `__reduce__` may raise anything.
        return f"{type(error).__name__}: {error}"
    return None


def require_picklable(owner: object, state: object) -> None:
    if obstacle := why_unpicklable(state):
        raise UnsupportedError(
            f"The state of this job's {type(owner).__name__} cannot be pickled, so every save would fail. {obstacle}. "
            "Keep that out of its state dict, or use a function that is defined at the top of a module."
        )


def load_for(stateful: Any, file: Path, recorded: Collection[str], **options: Any) -> Any:
    """An optimizer's or a scheduler's file. `recorded` are the classes that the live state had at the save."""
    devices = {parameter.device for group in getattr(stateful, "param_groups", []) for parameter in group["params"]}
    loader = getattr(type(getattr(stateful, "optimizer", stateful)), "load_state_dict", None)
    # torch's own loader would move the slots there anyway, through pageable memory.
    home = next(iter(devices)) if len(devices) == 1 and loader is torch.optim.Optimizer.load_state_dict else None
    try:
        return reading.load(file, home=home, **options)
    except pickle.UnpicklingError as refusal:
        _require_own_classes(stateful, file, recorded, refusal)
    for group in getattr(stateful, "param_groups", [])[:1]:  # `load_state_dict` moves no tensor inside an object.
        if group["params"] and group["params"][0].device.type != "cpu":
            options["map_location"] = group["params"][0].device
    options["weights_only"] = False
    return reading.load(file, **options)


def _require_own_classes(stateful: Any, file: Path, recorded: Collection[str], refusal: Exception) -> None:
    try:
        needed = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    except (pickle.UnpicklingError, ValueError) as error:
        raise CheckpointError(f"{file} is not a pickle that can be checked before it runs: {error}") from refusal
    allowed = {*recorded, *classes_in(stateful.state_dict())}
    if others := sorted(name for name in needed if name not in allowed and not _is_of_its_package(name, stateful)):
        raise CheckpointError(
            f"{file} needs {first_few(others)}, which this job's state does not use, so it was not loaded. "
            "Build the optimizer and the scheduler as the job that saved it did."
        ) from refusal


def _is_of_its_package(name: str, stateful: Any) -> bool:
    """Stock checkpoints record no classes, and an optimizer has no state before its first step."""
    module, _, attribute = name.rpartition(".")
    package = module.partition(".")[0]
    kinds = type(getattr(stateful, "optimizer", stateful)).__mro__
    is_own = package not in _FRAMEWORKS and any(kind.__module__.partition(".")[0] == package for kind in kinds)
    found = getattr(sys.modules.get(module), attribute, None)
    return is_own and isinstance(found, type) and found.__module__ == module
