"""The weights and extra state that the library's files left out, read from a URL, where no pickle may be executed."""

from typing import Any

import torch

from accel_ckpt.errors import UnsupportedError, as_damage, escape
from accel_ckpt.export.hf.torch_tensors import to_torch
from accel_ckpt.formats.torch_archive.read import read_torch_file
from accel_ckpt.location import Location
from accel_ckpt.training.backends.inventory import BUFFER, EXTRA_STATE, WEIGHT, Key
from accel_ckpt.view import LazyTensor


def read_remote_rest(file: Location, device: torch.device | str) -> dict[Key, Any]:
    """Raises if a value is more than tensors and plain data."""
    made: dict[int, Any] = {}  # Shared containers could otherwise multiply without end.

    def shared(value: Any, name: str) -> Any:
        if id(value) not in made:
            made[id(value)] = rebuilt(value, name)
        return made[id(value)]

    def rebuilt(value: Any, name: str) -> Any:
        if isinstance(value, LazyTensor):
            return to_torch(value.numpy()).to(device)
        if isinstance(value, dict):
            return {key: shared(each, name) for key, each in value.items()}
        if type(value) in (list, tuple):
            return type(value)(shared(each, name) for each in value)
        if value is None or isinstance(value, int | float | str | bytes):
            return value
        raise UnsupportedError(
            f"{escape(file)} holds an object for '{escape(name)}', and no pickle from a URL is executed. "
            "Nothing was loaded. If you trust the checkpoint, download it with `accel-ckpt copy` and load that folder."
        )

    with as_damage("the rest of a run's state", file):
        saved = {Key(*key): value for key, value in read_torch_file(file).check().value.items()}
        wanted = (key for key in saved if key.role in (WEIGHT, BUFFER, EXTRA_STATE))
        return {key: shared(saved[key], key.name or key.model) for key in wanted}
