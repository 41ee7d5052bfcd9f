"""Turns DeepSpeed's affine maps of AutoTP and AutoEP into placements, for saved files and live jobs alike."""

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
    """The affine maps in a `universal_checkpoint_info`, by parameter. A tied alias has none."""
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
    for piece in held["pieces"]:
        if 0 in piece["shape"]:
            continue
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
    shift = rows if match[2] == "3" else 0  # gate_up_proj has the rows of w1, and then those of w3.
    boxes = []
    for box in placement.boxes:
        expert, row, column = box.in_whole
        boxes.append(box._replace(in_whole=(expert, row + shift, column)))
    return Placement((experts, 2 * rows, columns), placement.part, tuple(boxes), f"{match[1]}.gate_up_proj")


def name_before_autoep(name: str, layers: Container[str], names: Container[str] = ()) -> str:
    """The name that a parameter had before AutoEP replaced the modules at the paths `layers`.

    A router's two names give the same one. `names` are all of the model's: a gate among them shows that the shared
    experts are Qwen's `shared_expert`.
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
    """The corner of a box that starts at a flat offset in a tensor of the shape `of`."""
    corner = []
    contiguous = strides_of(of)
    for stride in contiguous:
        at, offset = divmod(offset, stride)
        corner.append(at)
    sticks_out = any(at + size > whole for at, size, whole in zip(corner, box, of, strict=False))
    is_strided = any(size > 1 and given != own for size, given, own in zip(box, strides, contiguous, strict=False))
    if len(box) != len(of) or sticks_out or is_strided:
        raise _unknown("a rank's piece of a parameter is not a rectangular block of it")
    return tuple(corner)


def _unknown(why: str) -> UnsupportedError:
    return UnsupportedError(
        f"DeepSpeed has split this model in a way that accel_ckpt cannot undo: {why}. "
        "The same job can still resume it; export the weights from there."
    )
