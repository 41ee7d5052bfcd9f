"""Where each tensor-parallel rank's tensors belong: by AutoTP's affine map, or by name in releases without one."""

import re
from collections.abc import Sequence

from accel_ckpt.errors import escape
from accel_ckpt.formats.zero.affine import autotp_entries, placement_of
from accel_ckpt.formats.zero.files import ZeroFiles
from accel_ckpt.formats.zero.join import look_alike, whole
from accel_ckpt.formats.zero.parallel import TENSOR, unknown_variant
from accel_ckpt.tiles import Placement
from accel_ckpt.view import LazyTensor, ModelView

_AXES = {0: re.compile(r"(.*\.)?(q|k|v|gate|up)_proj\.(weight|bias)"), 1: re.compile(r"(.*\.)?(o|down)_proj\.weight")}


def placements(files: ZeroFiles, views: Sequence[ModelView]) -> dict[str, list[Placement]]:
    """Each weight's placement on each rank. `views` has one view for each tensor-parallel rank."""
    info = files.model_state.get("universal_checkpoint_info") or {}
    entries = autotp_entries(info) if "affine_map" in info else {}
    owners = views[0].aliases()
    entries |= {owners[name]: entry for name, entry in entries.items() if name in owners}
    if any(view.weights.keys() != views[0].weights.keys() for view in views):
        raise unknown_variant(files.folder, TENSOR, "its ranks hold different parameters")
    found = {}
    for name in views[0].weights:
        tensors = [view.weights[name] for view in views]
        if entry := entries.get(owners.get(name, name)):
            found[name] = [placement_of(entry, rank) for rank in range(len(views))]
        elif name in views[0].buffers and all(tensor.shape == tensors[0].shape for tensor in tensors):
            found[name] = [whole(tensor) for tensor in tensors]
        else:
            found[name] = _by_name(files, name, tensors, may_be_split=not entries)
    return found


def _by_name(files: ZeroFiles, name: str, tensors: Sequence[LazyTensor], may_be_split: bool) -> list[Placement]:
    """Whatever is not known to be split must be the same on every rank."""
    first = tensors[0]
    axis = next((axis for axis, names in _AXES.items() if may_be_split and names.fullmatch(name)), None)
    are_copies = all(look_alike(first, tensor) for tensor in tensors[1:])
    # The shards of a weight that is still all zeros look like copies too.
    if are_copies and (axis is None or first.read(0, min(first.numel, 64)).any()):
        return [whole(tensor) for tensor in tensors]
    if axis is None:
        raise unknown_variant(files.folder, TENSOR, f"nothing records how {escape(name)} was split")
    sizes = [tensor.shape[axis] for tensor in tensors]
    found = []
    shape = (*first.shape[:axis], sum(sizes), *first.shape[axis + 1 :])
    for rank, tensor in enumerate(tensors):
        corner = tuple(sum(sizes[:rank]) if other == axis else 0 for other in range(len(shape)))
        found.append(Placement.one_box(shape, tensor.shape, corner))
    return found
