"""What a DCP folder's metadata says: its tensors, where their chunks lie, and which are a model's."""

import io
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from accel_ckpt.dtypes import Array, DType, opaque
from accel_ckpt.errors import Kind, UnsupportedError, as_damage, damaged, escape, unless_damaged
from accel_ckpt.formats import limits
from accel_ckpt.formats.names import METADATA
from accel_ckpt.formats.optimizers import add_state, options_of
from accel_ckpt.formats.placeholders import refuse_placeholder
from accel_ckpt.formats.records import Enclosed, tallied
from accel_ckpt.formats.torch_archive.pickles import UnknownObject, short_name, unpickle
from accel_ckpt.formats.torch_archive.read import TorchFile, read_archive
from accel_ckpt.formats.torch_archive.zips import read_directory
from accel_ckpt.location import Location, Span, inside
from accel_ckpt.tiles import Tile, Tiled
from accel_ckpt.view import Foreign, LazyTensor, ModelView, OptimizerView, ParameterGroup, Shape

_OPTIMIZER_KEYS = frozenset({"optim", "optimizer", "optimizers", "optim_state", "optimizer_state_dict"})
_MODEL_KEYS = frozenset({"model", "module", "model_state", "model_state_dict", "state_dict"})


class Item(NamedTuple):
    """One whole torch.save archive inside a .distcp file."""

    file: Location
    offset: int
    length: int

    def span(self, first: float, last: float) -> Span:
        return Span(self.file, self.offset, self.offset + self.length, self.length, first, last)

    def open(self) -> TorchFile:
        return read_archive(self.file, read_directory(self.file, self.offset, self.length))


class StoredChunk(Tile, Enclosed):
    """Its archive is opened when it is first read."""

    __slots__ = ("_is_tallied", "_opened", "item")

    def __init__(self, corner: Shape, shape: Shape, dtype: DType, item: Item) -> None:
        LazyTensor.__init__(self, shape, dtype)
        self.corner, self.item, self._is_tallied = corner, item, False
        self._opened: LazyTensor | None = None

    def fill(self, start: int, out: Array) -> None:
        self._tensor().fill(start, out)

    def sources(self) -> Iterable[LazyTensor]:
        return (self._tensor(),)

    def tally(self, is_on: bool) -> None:
        self._is_tallied = is_on

    def is_closed(self) -> bool:
        return self._opened is None

    def span(self, first: float, last: float) -> Span:
        return self.item.span(first, last)._replace(data=self.nbytes)

    def _tensor(self) -> LazyTensor:
        if self._opened is None:
            found = self.item.open().value
            is_as_listed = isinstance(found, LazyTensor) and (found.shape, found.dtype) == (self.shape, self.dtype)
            if not (is_as_listed or isinstance(found, Foreign)):
                wanted = f"{self.dtype} {list(self.shape)} that {METADATA} places at {self.item.offset:,}"
                raise damaged(self.item.file, f"does not hold the {wanted}", kind=Kind.MIXED_UP)
            if self._is_tallied:
                tallied(found)
            self._opened = self._opened or found  # Another thread may be reading its own already.
        return self._opened


@dataclass(frozen=True)
class DcpFolder:
    folder: Location
    tensors: dict[str, Tiled[StoredChunk]]
    paths: dict[str, tuple[str, ...]]
    """Each tensor's keys in the nested dict that was saved."""
    items: list[Item]
    values: dict[str, Item]
    """What is no tensor, such as a learning rate."""
    nesting: dict[str, tuple[str | int, ...]] | None

    def lengths(self) -> dict[Location, int]:
        """Of the data files, by the metadata."""
        ends: dict[Location, int] = {}
        for item in self.items:
            ends[item.file] = max(ends.get(item.file, 0), item.offset + item.length)
        return ends

    def models(self) -> dict[str, ModelView]:
        """The models by their outer key, which is taken off their names. A bare state dict has the key ''."""
        ranks = len({item.file.name.removeprefix("__").partition("_")[0] for item in self.items})
        views: dict[str, ModelView] = {}
        for key, tensor in self.tensors.items():
            if not _is_optimizer_state(path := self.paths[key]):
                views.setdefault(".".join(path[:-1]), ModelView("DCP", {}, ranks=ranks)).weights[path[-1]] = tensor
        for view in views.values():
            view.optimizer = self.optimizer_of(view)
        named = {key for key in views if key.rpartition(".")[2] in _MODEL_KEYS}
        # Beside a model, a lone tensor such as an RNG state or a step count is no second model.
        others = {key for key, view in views.items() if key and len(view.weights) > 1}
        return {key: view for key, view in views.items() if not named or key in named | others}

    def optimizer_of(self, model: ModelView) -> OptimizerView | None:
        optimizer = OptimizerView([])
        for key, tensor in self.tensors.items():
            if _is_optimizer_state(path := self.paths[key]) and path[-2] in model.weights:
                add_state(optimizer, path[-2], model.weights[path[-2]].shape, {path[-1]: tensor})
        for key, keys in (self.nesting or {}).items():
            if key in self.values and keys[-3:-2] == ("state",) and (name := str(keys[-2])) in model.weights:
                add_state(optimizer, name, model.weights[name].shape, {str(keys[-1]): self.values[key].open().value})
        optimizer.groups = unless_damaged(self._groups) or []  # The weights are of use without them.
        return optimizer if optimizer.slots or optimizer.scalars or optimizer.groups else None

    def _groups(self) -> list[ParameterGroup]:
        """Empty unless they name their parameters."""
        found: dict[tuple[str | int, ...], dict[str, Any]] = {}
        for key, path in (self.nesting or {}).items():
            if path[-3:-2] == ("param_groups",) and isinstance(path[-2], int):
                value = self.tensors[key] if key in self.tensors else self.values[key].open().value
                found.setdefault(path[:-1], {})[str(path[-1])] = value
        groups = [found[path] for path in sorted(found, key=lambda path: (str(path[:-1]), path[-1]))]
        is_named = all(isinstance(name, str) for group in groups for name in group.get("params", ()))
        return [ParameterGroup(group.get("params", []), options_of(group)) for group in groups] if is_named else []


def _is_optimizer_state(path: tuple[str, ...]) -> bool:
    return bool(_OPTIMIZER_KEYS.intersection(path[:-1])) or "param_groups" in path[:-1] or path[-3:-2] == ("state",)


def read_metadata(file: Location) -> Any:
    refuse_placeholder(file)
    limits.enforce(file, "bytes of metadata", file.size(), limits.METADATA_BYTES)
    return unpickle(io.BytesIO(file.read(0, file.size())), file)


def read_dcp(folder: Location) -> DcpFolder:
    file = folder / METADATA
    if not file.is_file():
        advice = "It is written last, and `*` does not copy dotfiles: look for it where the checkpoint came from."
        raise damaged(file, "is missing, and it alone names the tensors", advice, Kind.MISSING)
    with as_damage("the metadata of a torch distributed checkpoint", file):
        return parse_metadata(folder, read_metadata(file))


def parse_metadata(folder: Location, *parts: UnknownObject) -> DcpFolder:
    """Several parts, if each rank wrote its own."""
    file = folder / METADATA
    shape_of = partial(limits.checked_shape, file)
    files: dict[str, Location] = {}
    items: dict[tuple[str, Shape | None], Item] = {}
    for index, place in (pair for part in parts for pair in part.fields["storage_data"].items()):
        if place.fields.get("transform_descriptors"):
            cause = "was written with a compressing extension, which only torch reads"
            raise UnsupportedError(f"{escape(folder)} {cause}.")
        if (name := place.fields["relative_path"]) not in files:
            files[name] = inside(folder, name, file)
        (offset,), (length,) = shape_of([place.fields["offset"]]), shape_of([place.fields["length"]])
        items[index.fields["fqn"], index.fields.get("offset")] = Item(files[name], offset, length)
    described: dict[str, tuple[Shape, DType, dict[Shape, Shape]]] = {}
    for key, entry in (pair for part in parts for pair in part.fields["state_dict_metadata"].items()):
        if entry.origin.endswith("TensorStorageMetadata"):
            properties = entry.fields["properties"].state
            dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
            if not isinstance(dtype, np.dtype):
                dtype = opaque(short_name(dtype))
            boxes = {shape_of(box.fields["offsets"]): shape_of(box.fields["sizes"]) for box in entry.fields["chunks"]}
            described.setdefault(key, (shape_of(entry.fields["size"]), dtype, {}))[2].update(boxes)
    tensors = {
        key: Tiled(
            shape, dtype, [StoredChunk(at, box, dtype, items[key, at]) for at, box in boxes.items() if 0 not in box]
        )
        for key, (shape, dtype, boxes) in described.items()
    }
    nesting = {key: path for part in parts for key, path in (part.fields.get("planner_data") or {}).items()}
    paths = {key: tuple(p if isinstance(p, str) else f"{p:d}" for p in nesting.get(key) or [key]) for key in tensors}
    values = {key: item for (key, corner), item in items.items() if corner is None}
    paths = paths if nesting else _guess_paths(list(tensors))
    return DcpFolder(folder, tensors, paths, list(items.values()), values, nesting or None)


def _guess_paths(keys: list[str]) -> dict[str, tuple[str, ...]]:
    """For writers that keep no record of the nesting: `model.<name>` and `optim.state.<name>.<slot>`."""
    if not all(key.partition(".")[0] in _MODEL_KEYS | _OPTIMIZER_KEYS for key in keys):
        return {key: (key,) for key in keys}
    paths: dict[str, tuple[str, ...]] = {}
    for key in keys:
        outer, _, name = key.partition(".")
        owner, _, slot = name.removeprefix("state.").rpartition(".")
        paths[key] = (outer, "state", owner, slot) if outer in _OPTIMIZER_KEYS else (outer, name)
    return paths
