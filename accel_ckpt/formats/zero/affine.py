"""How DeepSpeed records the splits of AutoTP and AutoEP, as placements. Pure, for files and live jobs alike."""

import re
from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any

from accel_ckpt.errors import UnsupportedError, escape, first_few
from accel_ckpt.formats import limits
from accel_ckpt.tiles import Box, Placement, strides_of
from accel_ckpt.view import Shape

AffineMap = Mapping[str, Any]
"""One parameter's affine map, as `ParamAffineMap.to_dict` writes it."""
_VERSION = 1
_ROUTER = re.compile(r"(.*?)\.(?:router|gate)\.(?:gate\.(weight|bias)|(e_score_correction_bias))")
_SHARED = re.compile(r"(.*?)\.shared_experts((?:_gate)?\..*)")
_EXPERTS = re.compile(r"(.*\.experts)\.w([123])")


def entries_in(affine_map: Mapping[str, Any]) -> dict[str, AffineMap]:
    if affine_map["version"] != _VERSION:
        raise _unknown(f"its affine map has version {escape(affine_map['version'])}")
    return dict(affine_map["params"])


def autotp_entries(info: Mapping[str, Any]) -> dict[str, AffineMap]:
    """By name, from a `universal_checkpoint_info`. A tied alias has no entry."""
    if patterns := info.get("autotp_unsupported_parameter_patterns"):
        raise _unknown(f"it cannot describe the split of {first_few(map(name_in, patterns))}")
    return {name_in(pattern): entry for pattern, entry in entries_in(info["affine_map"]).items()}


def name_in(pattern: str) -> str:
    """Undoes `^<re.escape(name)>$`, so that no pattern from a file is ever run."""
    return re.sub(r"\\(.)", r"\1", pattern.removeprefix("^").removesuffix("$"))


def placement_of(entry: AffineMap, rank: int) -> Placement:
    """`rank` counts within the tensor-parallel or expert-parallel group."""
    held = entry["ranks"][rank]
    whole, part = _shape(entry["logical_shape"]), _shape(held["shard_shape"])
    boxes = []
    for piece in (piece for piece in held["pieces"] if 0 not in piece["shape"]):
        if piece.get("scale", 1) != 1:
            raise _unknown("a rank holds a scaled copy of a parameter")
        shape = _shape(piece["shape"])
        boxes.append(Box(shape, _corner(shape, whole, *piece["source"]), _corner(shape, part, *piece["dest"])))
    return Placement(whole, part, tuple(boxes))


def autoep_placement(name: str, entry: AffineMap, rank: int) -> Placement:
    """Where `experts.w1`, `w2` or `w3` lies in the `gate_up_proj` or `down_proj` that AutoEP made it from."""
    return before_autoep(name, placement_of(entry, rank))


def before_autoep(name: str, placement: Placement) -> Placement:
    if not (match := _EXPERTS.fullmatch(name)):
        raise _unknown(f"AutoEP has split {escape(name)}")
    if match[2] == "2":
        return replace(placement, name=f"{match[1]}.down_proj")
    experts, rows, columns = placement.whole
    shift = rows * (match[2] == "3")
    boxes = (
        box._replace(in_whole=(box.in_whole[0], box.in_whole[1] + shift, box.in_whole[2])) for box in placement.boxes
    )
    return Placement((experts, 2 * rows, columns), placement.part, tuple(boxes), f"{match[1]}.gate_up_proj")


def name_before_autoep(name: str, layers: Container[str], names: Container[str] = ()) -> str:
    """`layers` are the paths of the modules that AutoEP replaced. A router's two names give the same one.

    `names` are all the model's, in which a gate shows that the shared experts are Qwen's `shared_expert`.
    """
    if (match := _SHARED.fullmatch(name)) and match[1] in layers and f"{match[1]}.shared_experts_gate.weight" in names:
        return f"{match[1]}.shared_expert{match[2]}"
    if (match := _ROUTER.fullmatch(name)) and match[1] in layers:
        return f"{match[1]}.gate.{match[2] or match[3]}"
    if (match := _EXPERTS.fullmatch(name)) and match[1].removesuffix(".experts") in layers:
        return f"{match[1]}.{'down_proj' if match[2] == '2' else 'gate_up_proj'}"
    return name


def _shape(sizes: object) -> Shape:
    return limits.checked_shape("An affine map", sizes)


def _corner(box: Shape, of: Shape, offset: int, strides: Shape) -> Shape:
    corner, dense = [], strides_of(of)
    for stride in dense:
        at, offset = divmod(offset, stride)
        corner.append(at)
    axes = zip(corner, box, of, strides, dense, strict=False)
    if len(box) != len(of) or any(at + n > size or (n > 1 and given != own) for at, n, size, given, own in axes):
        raise _unknown("a rank's piece of a parameter is no box of it")
    return tuple(corner)


def _unknown(why: str) -> UnsupportedError:
    return UnsupportedError(
        f"DeepSpeed has split this model in a way that accel_ckpt cannot undo: {why}. "
        "The same job can still resume it; export the weights from there."
    )
