"""Reads a sharded or a full state dict, so that each rank touches only the part that it holds."""

from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map

from accel_ckpt.dtypes import BY_NAME, name_of
from accel_ckpt.export.hf.torch_tensors import LiveTensor, dtype_name, to_torch
from accel_ckpt.formats.dcp.folder import read_dcp
from accel_ckpt.location import LocalPath
from accel_ckpt.store.model_info import REST
from accel_ckpt.training.backends import filling
from accel_ckpt.training.backends.dtensors import fill_own_part, for_dcp, span_of_dtensor
from accel_ckpt.training.backends.fsdp import internals
from accel_ckpt.training.passes import reading
from accel_ckpt.training.state.digests import Sharing, Span, is_plain
from accel_ckpt.view import LazyTensor

SavedTensor = torch.Tensor | LazyTensor
"""Mapped from a full state dict's file, or in a DCP folder."""


class SavedState:
    """`state` is what was saved, with its tensors not yet read. Nothing here is a collective."""

    def __init__(self, path: Path, outer_key: str) -> None:
        self._path, self._keys, self._wanted = path, dict[int, str](), dict[str, Any]()
        self.has_rest = (path.parent / REST).is_file()
        """Whether the modules' extra state, which may be any object, also lies beside it."""
        if not path.is_dir():
            self.state = torch.load(path, map_location="cpu", mmap=True, weights_only=not self.has_rest)
            return
        folder = read_dcp(LocalPath(path))
        self._keys = {id(tensor): key for key, tensor in folder.tensors.items()}
        small: dict[str, Any] = dict.fromkeys(folder.values)
        for key, tensor in folder.tensors.items():
            if not tensor.shape:
                small[key] = torch.empty((), dtype=getattr(torch, name_of(tensor.dtype)))
        self._wanted = small
        self.finish()  # It fills `small` in place.
        self.state = internals.nested(folder.tensors | small, folder.nesting or {})[outer_key]

    def fill(self, target: torch.Tensor, source: SavedTensor) -> None:
        """`target` has the source's shape, and may be a DTensor. It is complete after `finish`."""
        if isinstance(source, LazyTensor) and (span := _span_to_read(target, source)):
            filling.fill(span, source)
        elif isinstance(source, LazyTensor):
            first = self._wanted.setdefault(self._keys[id(source)], target)
            if first is not target:
                self.finish()  # A tie that this job does not have, or has in separate copies.
                target.detach().copy_(first)
        elif isinstance(target, DTensor):
            with reading.through_the_engine():
                fill_own_part(target, source.detach())
        else:
            with reading.through_the_engine():
                target.detach().copy_(source)

    def finish(self) -> None:
        """Has torch's own loader fill the targets that we cannot fill ourselves."""
        if self._wanted:
            self._wanted.update({key: for_dcp(target) for key, target in self._wanted.items()})
            internals.load_alone(self._wanted, self._path)
        self._wanted = {}


def _span_to_read(target: torch.Tensor, source: LazyTensor) -> Span | None:
    """None where only torch knows how to load it, as for a quantized tensor."""
    span = span_of_dtensor(target) if isinstance(target, DTensor) else Span.whole(target)
    is_known = span.sharing is not Sharing.OWN and is_plain(span.holder)
    return span if is_known and BY_NAME.get(dtype_name(target.dtype)) is source.dtype else None


def read_span(source: SavedTensor, span: Span) -> None:
    filling.fill(span, source if isinstance(source, LazyTensor) else LiveTensor(source))


def read_whole(saved: Any) -> Any:
    """A copy that does not depend on the file."""

    def read(leaf: Any) -> Any:
        if isinstance(leaf, LazyTensor):
            return to_torch(leaf.numpy())
        return leaf.clone() if isinstance(leaf, torch.Tensor) else leaf

    return tree_map(read, saved)
