"""What a DCP folder's metadata says: its tensors, where their chunks lie, and which are a model's."""

import io
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from accel_ckpt.dtypes import Array, DType, opaque
from accel_ckpt.errors import USE_TORCH, Kind, UnsupportedError, as_damage, damaged, escape, unless_damaged
from accel_ckpt.formats import limits
from accel_ckpt.formats.names import METADATA
from accel_ckpt.formats.optimizers import add_state, options_of
from accel_ckpt.formats.placeholders import refuse_placeholder
from accel_ckpt.formats.records import Enclosed, start_logs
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


_Items = dict[tuple[str, Shape | None], Item]
"""By the entry's name and the chunk's corner. An entry that is not a tensor has no corner."""


class StoredChunk(Tile, Enclosed):
    """A chunk of a tensor in a .distcp file. Its archive is opened when it is first read."""

    __slots__ = ("_logs_reads", "_opened", "item")

    def __init__(self, corner: Shape, shape: Shape, dtype: DType, item: Item) -> None:
        LazyTensor.__init__(self, shape, dtype)  # Not `Tile`'s, which takes a source that is already open.
        self.corner, self.item = corner, item
        self._logs_reads = False
        self._opened: LazyTensor | None = None

    def fill(self, start: int, out: Array) -> None:
        self._tensor().fill(start, out)

    def sources(self) -> Iterable[LazyTensor]:
        return (self._tensor(),)

    def log_reads(self, is_on: bool) -> None:
        self._logs_reads = is_on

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
            if self._logs_reads:
                start_logs(found)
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
    """The entries that are not tensors, such as a learning rate."""
    nesting: dict[str, tuple[str | int, ...]] | None
    """DCP's `planner_data`: each entry's keys in the nested dict, if the writer recorded them."""

    def lengths(self) -> dict[Location, int]:
        """The length that the metadata implies for each data file."""
        ends: dict[Location, int] = {}
        for item in self.items:
            ends[item.file] = max(ends.get(item.file, 0), item.offset + item.length)
        return ends

    def models(self) -> dict[str, ModelView]:
        """The models by their outer key, which is taken off their names. A bare state dict has the key ''."""
        ranks = len({item.file.name.removeprefix("__").partition("_")[0] for item in self.items})
        views: dict[str, ModelView] = {}
        for key, tensor in self.tensors.items():
            path = self.paths[key]
            if not _is_optimizer_state(path):
                view = views.setdefault(".".join(path[:-1]), ModelView("DCP", {}, ranks=ranks))
                view.weights[path[-1]] = tensor
        for view in views.values():
            view.optimizer = self.optimizer_of(view)
        named = {key for key in views if key.rpartition(".")[2] in _MODEL_KEYS}
        if not named:
            return views
        # Beside a model, a lone tensor such as an RNG state or a step count is not a second model.
        return {key: view for key, view in views.items() if key in named or (key and len(view.weights) > 1)}

    def optimizer_of(self, model: ModelView) -> OptimizerView | None:
        optimizer = OptimizerView([])
        for key, tensor in self.tensors.items():
            path = self.paths[key]
            if _is_optimizer_state(path) and path[-2] in model.weights:
                add_state(optimizer, path[-2], model.weights[path[-2]].shape, {path[-1]: tensor})
        for key, keys in (self.nesting or {}).items():
            if key in self.values and keys[-3:-2] == ("state",) and (name := str(keys[-2])) in model.weights:
                add_state(optimizer, name, model.weights[name].shape, {str(keys[-1]): self.values[key].open().value})
        optimizer.groups = unless_damaged(self._groups) or []  # The weights are of use without them.
        return optimizer if optimizer.slots or optimizer.scalars or optimizer.groups else None

    def _groups(self) -> list[ParameterGroup]:
        """The optimizer's groups, or none if they list their parameters by position and not by name."""
        found: dict[tuple[str | int, ...], dict[str, Any]] = {}
        for key, path in (self.nesting or {}).items():
            if path[-3:-2] == ("param_groups",) and isinstance(path[-2], int):
                value = self.tensors[key] if key in self.tensors else self.values[key].open().value
                found.setdefault(path[:-1], {})[str(path[-1])] = value
        groups = [found[path] for path in sorted(found, key=lambda path: (str(path[:-1]), path[-1]))]
        if not all(isinstance(name, str) for group in groups for name in group.get("params", ())):
            return []
        return [ParameterGroup(group.get("params", []), options_of(group)) for group in groups]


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
    """`parts` are unpickled `Metadata` objects: one, or several if each rank wrote its own."""
    items = _items_in(folder, parts)
    tensors = _tensors_in(folder / METADATA, parts, items)
    nesting: dict[str, tuple[str | int, ...]] = {}
    for part in parts:
        nesting.update((part.fields.get("planner_data") or {}).items())
    if nesting:
        paths = {key: tuple(map(_key_text, nesting.get(key) or [key])) for key in tensors}
    else:
        paths = _guess_paths(list(tensors))
    values = {key: item for (key, corner), item in items.items() if corner is None}
    return DcpFolder(folder, tensors, paths, list(items.values()), values, nesting or None)


def _items_in(folder: Location, parts: Iterable[UnknownObject]) -> _Items:
    metadata = folder / METADATA
    files: dict[str, Location] = {}
    items: _Items = {}
    for part in parts:
        for index, place in part.fields["storage_data"].items():
            if place.fields.get("transform_descriptors"):
                cause = "was written with a compressing extension, which only torch reads"
                raise UnsupportedError(f"{escape(folder)} {cause}. {USE_TORCH}")
            name = place.fields["relative_path"]
            if name not in files:
                files[name] = inside(folder, name, metadata)
            offset = limits.checked_size(metadata, place.fields["offset"])
            length = limits.checked_size(metadata, place.fields["length"])
            items[index.fields["fqn"], index.fields.get("offset")] = Item(files[name], offset, length)
    return items


def _tensors_in(metadata: Location, parts: Iterable[UnknownObject], items: _Items) -> dict[str, Tiled[StoredChunk]]:
    shape_of = partial(limits.checked_shape, metadata)
    described: dict[str, tuple[Shape, DType, dict[Shape, Shape]]] = {}
    for part in parts:
        for key, entry in part.fields["state_dict_metadata"].items():
            if entry.origin.endswith("TensorStorageMetadata"):
                _, _, boxes = described.setdefault(key, (shape_of(entry.fields["size"]), _dtype_of(entry), {}))
                for box in entry.fields["chunks"]:
                    boxes[shape_of(box.fields["offsets"])] = shape_of(box.fields["sizes"])
    tensors = {}
    for key, (shape, dtype, boxes) in described.items():
        chunks = [StoredChunk(at, size, dtype, items[key, at]) for at, size in boxes.items() if 0 not in size]
        tensors[key] = Tiled(shape, dtype, chunks)
    return tensors


def _dtype_of(entry: UnknownObject) -> DType:
    properties = entry.fields["properties"].state
    dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
    return dtype if isinstance(dtype, np.dtype) else opaque(short_name(dtype))


def _key_text(key: str | int) -> str:
    return key if isinstance(key, str) else f"{key:d}"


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
