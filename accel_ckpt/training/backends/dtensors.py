"""Where a live DTensor's local elements belong in the whole."""

import math
from typing import Any

import torch
from torch.distributed.checkpoint import planner
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from accel_ckpt.errors import UnsupportedError
from accel_ckpt.formats.meshes import Cut, placement_of
from accel_ckpt.tiles import Placement
from accel_ckpt.training.state.digests import Sharing, Span
from accel_ckpt.view import Shape


def span_of_dtensor(tensor: DTensor) -> Span:
    local, cuts = tensor._local_tensor, _cuts_of(tensor)
    placement = _placement_of(tensor, cuts)
    if cuts is None or placement is None:
        return Span.whole(local, Sharing.OWN)
    if any(cut.dim or cut.groups > 1 for cut in cuts):
        return Span.whole(local, Sharing.SHARD)._replace(placement=placement)
    first_row = placement.boxes[0].in_whole[0] if cuts and placement.boxes else 0
    return Span(local, 0, local.numel(), first_row * math.prod(tensor.shape[1:]), tensor.numel())


def fill_own_part(target: DTensor, whole: torch.Tensor) -> None:
    """Copies only this rank's elements. In torch 2.6, `distribute_tensor` would send rank 0's to the others."""
    local = target._local_tensor.detach()
    if not local.numel():
        return
    placement = _placement_of(target, _cuts_of(target))
    if placement is None:
        raise UnsupportedError(f"A full state dict cannot fill a DTensor of {target.placements}. Save a sharded one.")
    for box in placement.boxes:
        local[_slices(box.in_part, box.shape)].copy_(whole[_slices(box.in_whole, box.shape)])


def _slices(corner: Shape, shape: Shape) -> tuple[slice, ...]:
    return tuple(slice(at, at + size) for at, size in zip(corner, shape, strict=True))


def _placement_of(tensor: DTensor, cuts: list[Cut] | None) -> Placement | None:
    """None if the cuts do not explain the local tensor's shape."""
    if cuts is None:
        return None
    placement = placement_of(tuple(tensor.shape), cuts)
    return placement if placement.part == tensor._local_tensor.shape else None


def _cuts_of(tensor: DTensor) -> list[Cut] | None:
    """None if the rank's values are no part of the whole, as a partial sum's are not."""
    mesh, cuts = tensor.device_mesh, []
    if (coordinate := mesh.get_coordinate()) is None:
        return None
    for placement, ranks, position in zip(tensor.placements, mesh.shape, coordinate, strict=True):
        if isinstance(placement, Shard | _StridedShard):
            cuts.append(Cut(placement.dim, ranks, position, getattr(placement, "split_factor", 1)))
        elif not placement.is_replicate():
            return None
    return cuts


def for_dcp(value: Any) -> Any:
    """The same memory in a form that DCP can save. It takes a DTensor for one box, but a packed weight has several."""
    cuts = _cuts_of(value) if isinstance(value, DTensor) else None
    if cuts is None or not any(cut.groups > 1 for cut in cuts):
        return value
    placement = _placement_of(value, cuts)
    return value if placement is None else _Boxes(value._local_tensor.detach(), placement)


class _Boxes(torch.Tensor):
    """A local tensor with the methods through which DCP saves and loads any sharded one."""

    placement: Placement
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, local: torch.Tensor, placement: Placement) -> "_Boxes":
        boxes = local.as_subclass(cls)
        boxes.placement = placement
        return boxes

    def size(self) -> torch.Size:  # type: ignore[override]
        return torch.Size(self.placement.whole)

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        return [ChunkStorageMetadata(torch.Size(box.in_whole), torch.Size(box.shape)) for box in self.placement.boxes]

    def __create_write_items__(self, name: str, _: object) -> list[planner.WriteItem]:
        return [
            planner.WriteItem(
                MetadataIndex(name, chunk.offsets),
                planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(chunk, TensorProperties.create_from_tensor(self), self.size()),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: MetadataIndex) -> torch.Tensor:
        box = next(box for box in self.placement.boxes if box.in_whole == index.offset)
        return self[_slices(box.in_part, box.shape)]
