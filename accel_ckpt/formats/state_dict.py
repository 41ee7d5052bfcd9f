"""Unsharded weights: safetensors or torch.save, in one file or behind an index. The content tells the format."""

import re
from collections.abc import Container, Mapping
from typing import Any

from accel_ckpt.errors import (
    USE_TORCH,
    CheckpointError,
    DamageError,
    Problem,
    UnsupportedError,
    as_damage,
    collecting_damage,
    damaged,
    escape,
    first_few,
)
from accel_ckpt.formats.file_checks import check_structure
from accel_ckpt.formats.names import INDEX_SUFFIX, TORCH_SUFFIXES
from accel_ckpt.formats.reader import Findings, Reader
from accel_ckpt.formats.safetensors import is_safetensors, read_with_views
from accel_ckpt.formats.text import read_json
from accel_ckpt.formats.torch_archive.read import flatten_tensors, read_torch_file
from accel_ckpt.formats.torch_archive.sharded import is_wrapped_tensor
from accel_ckpt.location import Location, inside, read_ahead
from accel_ckpt.view import Groups, LazyTensor, ModelView, tie_equal_views

_MODEL_KEYS = ("state_dict", "model_state_dict", "model", "module")
"""Where training scripts put the weights in a file that holds more."""
_NO_MODEL = re.compile(r"optim|sched|scaler|rng|random|metric|loss|frozen_param", re.IGNORECASE)


class StateDictReader(Reader):
    SUFFIXES = (".safetensors", *TORCH_SUFFIXES)

    def view(self, groups: Groups | None = None) -> ModelView:
        if self.location.is_dir():
            raise CheckpointError(
                f"{escape(self.location)} is a folder in no format that accel_ckpt reads. Name a weights file in it."
            )
        return read_state_dict(self.location, self.key)

    def models(self) -> list[str]:
        file = self.location
        if not file.is_file() or is_index(file) or _claims_safetensors(file):
            return []
        return list(models_in(read_torch_file(file).value))

    def files(self) -> list[Location]:
        file = self.location
        if file.is_dir():
            return []
        try:
            return [file.parent / name for name in indexed_files(file)] if is_index(file) else [file]
        except DamageError:  # Checking the file itself will report it.
            return [file]

    def check(self, proved: Container[tuple[str, str]]) -> Findings:
        is_proved = check_structure(self.location, proved) or self.location.name.endswith(".json")
        return Findings() if is_proved else super().check(proved)


def is_index(file: Location) -> bool:
    if file.name.endswith(INDEX_SUFFIX):
        return True
    head = file.read(0, min(file.size(), 1024))
    return head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{") and b'"weight_map"' in head


def indexed_files(index: Location) -> dict[str, list[str]]:
    """Each file that an index names, with the tensors that it should hold."""
    files: dict[str, list[str]] = {}
    with as_damage("an index of weights", index):
        for name, file in read_json(index)["weight_map"].items():
            inside(index.parent, file, index)
            files.setdefault(file, []).append(name)
    return files


def models_in(value: Any) -> dict[str, Any]:
    """The state dicts in what a script saved, by key: its model's first, then others such as an EMA's."""
    entries = value if isinstance(value, Mapping) else {}
    main = next((key for key in _MODEL_KEYS if isinstance(entries.get(key), Mapping)), None)
    if main is None:
        return {"": value}
    models = {main: entries[main]}
    for key, item in entries.items():
        if isinstance(key, str) and key.isidentifier() and not _NO_MODEL.search(key) and _holds_only_tensors(item):
            models[key] = item
    return models


def _holds_only_tensors(item: Any) -> bool:
    return isinstance(item, Mapping) and bool(item) and all(isinstance(t, LazyTensor) for t in item.values())


def _claims_safetensors(file: Location) -> bool:
    return is_safetensors(file) or (file.name.endswith(".safetensors") and file.read(0, min(file.size(), 2)) != b"PK")


def read_state_dict(file: Location, key: str | None = None) -> ModelView:
    if not is_index(file):
        return _read_single(file, key)
    view = ModelView("state dict", {})
    problems: list[Problem] = []
    shards = indexed_files(file)
    read_ahead(_read_single, [file.parent / name for name in shards])
    for name, expected in shards.items():
        with collecting_damage(problems):
            part = _read_single(file.parent / name)
            if lacking := [tensor for tensor in expected if tensor not in part.weights]:
                raise damaged(file.parent / name, f"lacks {first_few(lacking)}, which {file.name} places there")
            view.format = part.format
            view.weights |= part.weights
    if problems:
        raise DamageError(*problems)
    return view


def _read_single(file: Location, key: str | None = None) -> ModelView:
    if _claims_safetensors(file):
        return ModelView("safetensors", read_with_views(file))
    models = models_in(read_torch_file(file).value)
    value = next(iter(models.values())) if key is None else models[key]

    def refuse_hidden_weights(name: str, item: Any) -> None:
        if is_wrapped_tensor(item):
            raise UnsupportedError(
                f"{escape(file)} holds {escape(name)} as a sharded, nested or meta tensor, which only torch can read. "
                f"{USE_TORCH}"
            )

    tensors = flatten_tensors(value, refuse_hidden_weights)
    if not tensors or "" in tensors:
        raise UnsupportedError(
            f"{escape(file)} holds no state dict. If it is a whole pickled model, "
            "load it with torch where you trust it and save its state_dict()."
        )
    return ModelView("torch state dict", tie_equal_views(tensors))
