"""A state as torch.save pickles it, with its storages left where they are."""

import io
import pickle
from collections import OrderedDict
from functools import cache, lru_cache
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

import torch

from accel_ckpt.formats.torch_archive.read import STORAGE_CLASSES
from accel_ckpt.tiles import strides_of
from accel_ckpt.training.passes import sources
from accel_ckpt.training.passes.sources import Source

_CLASSES = {getattr(torch, dtype): getattr(torch, kind) for dtype, kind in STORAGE_CLASSES.items()}
_NAMED = (type, FunctionType, BuiltinFunctionType)
_PLAIN_DATA = frozenset([int, float, bool, str, tuple, list, dict, type(None)])


class Pickled(NamedTuple):
    records: list[Source]
    """The pickle, and then its storages."""
    classes: set[str]
    """The classes and functions that the pickle names."""
    tensors: set[int]
    """The identities of the tensors in it."""


def pickled(state: Any) -> Pickled:
    stream = io.BytesIO()
    pickler = _Pickler(stream)
    pickler.dump(state)
    return Pickled([sources.of_bytes(stream.getvalue()), *pickler.storages], pickler.classes, pickler.tensors)


def records_of_values(tensor: torch.Tensor) -> list[Source]:
    """The records that a contiguous copy of the tensor on the host would have. A plain tensor is not copied."""
    if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.dtype in _CLASSES and _is_strided(tensor):
        return [_pickle_of_values(tensor.dtype, tuple(tensor.shape)), sources.of_tensor(tensor)]
    is_view = type(tensor) is torch.Tensor and _is_strided(tensor) and tensor.nbytes < tensor.untyped_storage().nbytes()
    return pickled(tensor.detach().to("cpu", copy=True) if is_view else tensor.detach()).records


@lru_cache(maxsize=4096)
def _pickle_of_values(dtype: torch.dtype, shape: tuple[int, ...]) -> Source:
    stored = _StorageReference(("storage", _CLASSES[dtype], "0", "cpu", torch.Size(shape).numel()))
    return pickled(_TensorRecipe((stored, 0, shape, strides_of(shape), False, OrderedDict()))).records[0]


class _StorageReference(NamedTuple):
    persistent_id: tuple[Any, ...]


class _TensorRecipe(NamedTuple):
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return torch._utils._rebuild_tensor_v2, self.arguments


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, torch.serialization.DEFAULT_PROTOCOL)
        self.storages: list[Source] = []
        self.classes: set[str] = set()
        self.tensors: set[int] = set()
        self._stored: dict[tuple[object, torch.dtype], _StorageReference] = {}

    def reducer_override(self, value: Any) -> Any:
        """A plain tensor gets the recipe that torch would give it, in a third of the time."""
        if isinstance(value, torch.Tensor):
            self.tensors.add(id(value))
            if type(value) is torch.Tensor and value.dtype in _CLASSES and _has_only_values(value):
                stored = self._store(value.untyped_storage(), value.dtype, _CLASSES[value.dtype])
                view = value.storage_offset(), tuple(value.shape), value.stride()
                return torch._utils._rebuild_tensor_v2, (stored, *view, value.requires_grad, OrderedDict())
        elif isinstance(value, _NAMED):
            self.classes.add(f"{value.__module__}.{value.__qualname__}")
        return NotImplemented

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        kind = type(value)
        if kind in _PLAIN_DATA:
            return None
        if kind is _StorageReference:
            return value.persistent_id  # type: ignore[no-any-return]
        if isinstance(value, torch.storage.TypedStorage):
            name = value._pickle_storage_type()
            return self._store(value._untyped_storage, value.dtype, getattr(torch, name)).persistent_id
        if isinstance(value, torch.UntypedStorage):
            return self._store(value, torch.uint8, torch.UntypedStorage).persistent_id
        return None

    def _store(self, storage: torch.UntypedStorage, dtype: torch.dtype, kind: type) -> _StorageReference:
        source = sources.of_storage(storage, dtype)
        stored = self._stored.get((source.storage, dtype))
        if stored is None:
            key, count = str(len(self.storages)), source.size // dtype.itemsize
            stored = _StorageReference(("storage", kind, key, _location_of(storage.device), count))
            self._stored[source.storage, dtype] = stored
            self.storages.append(source)
        return stored


def _is_strided(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested and (tensor.is_cpu or tensor.is_cuda)


def _has_only_values(tensor: torch.Tensor) -> bool:
    return _is_strided(tensor) and not (vars(tensor) or tensor.is_conj() or tensor.is_neg())


@cache
def _location_of(device: torch.device) -> str:
    return str(torch.serialization.location_tag(torch.UntypedStorage(0, device=device)))
