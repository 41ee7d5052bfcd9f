"""What a pickled DTensor or ShardedTensor says about the part that it holds."""

import math
from typing import Any, NamedTuple

from accel_ckpt.errors import UnsupportedError, escape
from accel_ckpt.formats import limits
from accel_ckpt.formats.meshes import Cut, placement_of
from accel_ckpt.formats.torch_archive.pickles import UnknownObject, short_name
from accel_ckpt.tiles import Placement, index_of
from accel_ckpt.view import LazyTensor, Shape

GATHER_YOURSELF = "Gather the weights with the program that saved them."
_MAX_BOXES = 1 << 12


class LocalPart(NamedTuple):
    """One rank's part of a sharded tensor."""

    whole: Shape
    pieces: list[tuple[LazyTensor, Placement]]
    ranks: int
    """How many ranks share the tensor."""
    rank: int | None
    """Which rank pickled it, if it says."""


def is_wrapped_tensor(value: object) -> bool:
    """Whether it is a tensor that was left unbuilt: a sharded, nested or meta one."""
    return isinstance(value, UnknownObject) and value.origin.startswith("torch._utils._rebuild")


def local_part(file: object, name: str, value: UnknownObject) -> LocalPart:
    """Raises UnsupportedError for an unexpected structure. The pickle's CRC was right, so that is not damage."""
    try:
        kind = short_name(value.arguments[0])
        if kind not in SHARDED_KINDS:
            raise TypeError(f"it is a {kind}")
        part = SHARDED_KINDS[kind](file, value.state)
        if any(tensor.shape != placement.part for tensor, placement in part.pieces):
            raise ValueError("its shard has another shape than its placements give")
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise UnsupportedError(
            f"{escape(file)} holds {escape(name)} in a layout that accel_ckpt does not know: {escape(error)}. "
            f"{GATHER_YOURSELF}"
        ) from error
    return part


def _of_dtensor(file: object, state: Any) -> LocalPart:
    attributes = state[1] if isinstance(state, tuple) else state
    spec = attributes["_spec"].fields
    mesh = spec["mesh"].fields
    whole = limits.checked_shape(file, spec["tensor_meta"].arguments[0])
    sizes = limits.checked_shape(file, _sizes_of(mesh))
    coordinate = tuple(mesh["_coordinate_on_dim"])
    cuts = []
    for placement, ranks, position in zip(spec["placements"], sizes, coordinate, strict=True):
        if (kind := short_name(placement)) in ("Shard", "_StridedShard"):
            cuts.append(Cut(placement.fields["dim"], ranks, position, placement.fields.get("split_factor", 1)))
        elif kind != "Replicate":
            raise TypeError(f"it has the placement {kind}")
    limits.enforce(file, "boxes in a shard", math.prod(max(cut.groups, 1) for cut in cuts), _MAX_BOXES)
    members = mesh.get("_flatten_mesh_list")
    rank = members[index_of(coordinate, sizes)] if members else mesh.get("_rank")
    return LocalPart(whole, [(attributes["_local_tensor"], placement_of(whole, cuts))], math.prod(sizes), rank)


def _sizes_of(mesh: dict[str, Any]) -> Shape:
    """Older versions of torch keep a tensor of ranks. Newer ones keep a layout, whose axes may be nested."""
    if "mesh" in mesh:
        return tuple(mesh["mesh"].shape)
    layout = mesh["_layout"].fields
    axes = [axis.fields["shape"] for axis in layout["axes"]] if "axes" in layout else layout["shape"]
    return tuple(math.prod(axis) if isinstance(axis, tuple) else axis for axis in axes)


def _of_sharded_tensor(file: object, state: Any) -> LocalPart:
    shards, described, group, *_ = state
    whole = limits.checked_shape(file, described.fields["size"])
    pieces = []
    for shard in shards:
        tensor, box = _fields_of(shard)["tensor"], _fields_of(_fields_of(shard)["metadata"])
        shape, corner = (limits.checked_shape(file, box[key]) for key in ("shard_sizes", "shard_offsets"))
        pieces.append((tensor, Placement.one_box(whole, shape, corner)))
    return LocalPart(whole, pieces, group.fields["local_world_size"], group.fields["global_rank"])


def _fields_of(value: UnknownObject) -> dict[str, Any]:
    """As `fields`, but also for an object with `__slots__`."""
    return value.state[1] if isinstance(value.state, tuple) else value.fields


SHARDED_KINDS = {"DTensor": _of_dtensor, "ShardedTensor": _of_sharded_tensor}
