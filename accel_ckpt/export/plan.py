"""How a model's weights are named and filed for the library that will load them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from accel_ckpt.dtypes import BY_NAME, Array, DType, is_castable
from accel_ckpt.errors import CheckpointError, escape, first_few
from accel_ckpt.export.write import DEFAULT_SHARD_BYTES, json_bytes, write_weights
from accel_ckpt.formats.records import checking
from accel_ckpt.progress import ProgressCallback
from accel_ckpt.store.disk import require_space, write_new
from accel_ckpt.view import LazyTensor, ModelView, Shape, cast

Recipe = Callable[[Mapping[str, LazyTensor]], LazyTensor]
Folders = dict[str, dict[str, LazyTensor]]
"""Tensors by name, for each sub-folder. Only PEFT's further adapters have one other than ''."""


@dataclass(frozen=True)
class ParameterIndex:
    """A model's own list of its parameters and persistent buffers."""

    shapes: dict[str, Shape]
    ties: dict[str, str] = field(default_factory=dict)
    """Each tied name, and the first name of the same tensor."""

    def find(self, view: ModelView, name: str) -> str | None:
        """The name under which the view holds this weight, which may be one that is tied to it."""
        owner = self.ties.get(name, name)
        family = (name, owner, *(alias for alias, first in self.ties.items() if first == owner))
        return next((member for member in family if member in view.weights), None)

    def differences(
        self, view: ModelView, ignore: frozenset[str] = frozenset(), allow_extra: bool = False
    ) -> list[str]:
        """In words, with the checkpoint's side first."""
        found = {name: self.find(view, name) for name in self.shapes}
        shapes = {name: view.weights[held].shape for name, held in found.items() if held}
        lacking = [name for name, held in found.items() if held is None and name not in ignore]
        extra = [name for name in view.weights if name not in self.shapes and not allow_extra]
        other = [f"{n} is {list(s)}, not {list(self.shapes[n])}" for n, s in shapes.items() if s != self.shapes[n]]
        kinds = (("it lacks {}", lacking), ("it has {}, which the model lacks", extra), ("{}", other))
        return [sentence.format(first_few(names)) for sentence, names in kinds if names]


@dataclass(frozen=True)
class Blueprint:
    index: ParameterIndex
    recipes: dict[str, dict[str, Recipe]]
    stem: str = "model"
    shard_bytes: int = DEFAULT_SHARD_BYTES
    index_metadata: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def plain(cls, index: ParameterIndex, **options: Any) -> "Blueprint":
        """Every weight under its own name, tied ones too, so that a strict `load_state_dict` takes them."""
        recipes: dict[str, Recipe] = {name: lambda weights, name=name: weights[name] for name in index.shapes}  # type: ignore[misc]
        return cls(index, {"": recipes}, **options)

    def has_been_applied_to(self, view: ModelView) -> bool:
        """Whether the view has the output's names and shapes already, as what `save_pretrained` wrote does."""
        shapes = {name: _Shaped(shape, BY_NAME["float32"]) for name, shape in self.index.shapes.items()}
        outputs = self.recipes.get("", {}).items()
        return bool(outputs) and all(n in view.weights and view.weights[n].shape == r(shapes).shape for n, r in outputs)

    def arrange(self, view: ModelView, dtype: DType | None, source: object) -> Folders:
        """Refuses a view that lacks a weight which the output needs, or has it in another shape."""
        weights = _Weights(self.index, view, dtype)
        folders: Folders = {folder: {} for folder in self.recipes}
        faults: dict[str, None] = {}
        for folder, recipes in self.recipes.items():
            for name, recipe in recipes.items():
                try:
                    folders[folder][name] = recipe(weights)
                except _Unfit as fault:
                    faults[str(fault)] = None
        if faults and self.has_been_applied_to(view):
            return {"": {name: in_dtype(view, name, dtype) for name in self.recipes[""]}}
        if faults:
            raise CheckpointError(f"{escape(source)} does not hold the whole model: {first_few(faults)}.")
        return folders

    def write(self, target: Path, folders: Folders, files: Mapping[str, bytes], advance: ProgressCallback) -> None:
        tensors = [tensor for named in folders.values() for tensor in named.values()]
        require_space(target, sum(tensor.nbytes for tensor in tensors))
        with checking(tensors):
            for folder, named in folders.items():
                write_weights(target / folder, self.stem, named, advance, self.shard_bytes, self.index_metadata)
        for name, content in files.items():
            write_new(target / name, content)


class _Shaped(LazyTensor):
    def fill(self, start: int, out: Array) -> None:
        raise TypeError("This tensor has only a shape.")


class _Unfit(Exception):
    pass


class _Weights(dict[str, LazyTensor]):
    def __init__(self, index: ParameterIndex, view: ModelView, dtype: DType | None) -> None:
        self._index, self._view, self._dtype = index, view, dtype

    def __missing__(self, name: str) -> LazyTensor:
        if (held := self._index.find(self._view, name)) is None:
            raise _Unfit(f"{name} is missing")
        tensor = in_dtype(self._view, held, self._dtype)
        if tensor.shape != self._index.shapes[name]:
            raise _Unfit(f"{name} is {list(tensor.shape)}, not {list(self._index.shapes[name])}")
        return tensor


def in_dtype(view: ModelView, name: str, dtype: DType | None) -> LazyTensor:
    """Without a `dtype`, the one that the model held this weight in."""
    tensor = view.weights[name]
    return cast(tensor, dtype) if dtype is not None and is_castable(tensor.dtype) else view.as_trained(name)


def config_with_dtype(config: dict[str, Any], dtype: DType) -> bytes:
    """A transformers config, with those nested in it, that names the type in which the weights were written."""

    def relabel(section: dict[str, Any]) -> dict[str, Any]:
        keys = [key for key in ("dtype", "torch_dtype") if isinstance(section.get(key), str)]
        nested = {
            key: relabel(part) for key, part in section.items() if isinstance(part, dict) and "model_type" in part
        }
        return section | nested | dict.fromkeys(keys, dtype.name)

    names_one = config.get("dtype") or config.get("torch_dtype")
    return json_bytes(relabel(config if names_one or "model_type" not in config else config | {"dtype": dtype.name}))
