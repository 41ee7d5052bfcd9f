"""Each rank's own `optimizer.state_dict()`, which knows its parameters only by position.

Names are assigned in the model's order, and accepted only if every size agrees. Otherwise the state is opaque.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from accel_ckpt.errors import Kind, UnsupportedError, damaged, escape
from accel_ckpt.formats.optimizers import add_state, is_scalar, options_of
from accel_ckpt.formats.rank_files.tensors import RankFile, join
from accel_ckpt.formats.torch_archive.sharded import is_wrapped_tensor
from accel_ckpt.tiles import Tile, Tiled
from accel_ckpt.view import LazyTensor, OptimizerView, ParameterGroup, Shape, StridedView

_LAYER = re.compile(r".*?\.\d+\.")
_State = dict[str, Any]
_Members = list[list[str]]
"""For each tensor in one of the optimizer's groups, the names of the parameters in it: one, or all of an FSDP1 unit."""


def read_optimizer(files: Sequence[RankFile], parameters: Mapping[str, Shape], shards: Sequence[int]) -> OptimizerView:
    """`shards` are the ranks that hold one copy of the model."""
    for each in files:
        if not (isinstance(each.value, Mapping) and {"state", "param_groups"} <= each.value.keys()):
            raise UnsupportedError(f"{escape(each.file)} holds the state of an optimizer that is not like torch's.")
    saved = files[0].value["param_groups"]
    groups = [[_whole_state(key, files, shards) for key in group["params"]] for group in saved]
    fitting = (found for found in _guesses(groups, parameters) if _fits(found, groups, parameters, len(shards)))
    if (members := next(fitting, None)) is None:
        return OptimizerView([], opaque={slot for group in groups for state in group for slot in state})
    names = [[name for unit in units for name in unit] for units in members]
    optimizer = OptimizerView([ParameterGroup(own, options_of(g)) for own, g in zip(names, saved, strict=True)])
    for units, states in zip(members, groups, strict=True):
        for unit, state in zip(units, states, strict=True):
            offset = 0
            for name in unit:
                shape = parameters[name]
                own = {
                    slot: StridedView(value, offset, shape) if _is_slot(value, state) else value
                    for slot, value in state.items()
                }
                add_state(optimizer, name, shape, own)
                offset += math.prod(shape)
    return optimizer


def _whole_state(key: object, files: Sequence[RankFile], shards: Sequence[int]) -> _State:
    """Joins the ranks' state of one tensor. FSDP1's slots are flat pieces, and a rank without a piece has no entry."""
    states = [each.value["state"].get(key, {}) for each in files]
    whole: _State = {}
    for slot in dict.fromkeys(slot for state in states for slot in state):
        entries = [each._replace(value=state.get(slot)) for each, state in zip(files, states, strict=True)]
        held = [entry for entry in entries if entry.value is not None] or entries
        first = held[0].value
        if is_wrapped_tensor(first):
            whole[slot] = join(f"the {slot} of parameter {key}", entries).tensor
        elif isinstance(first, LazyTensor) and len(first.shape) == 1:
            chunks, end = [], 0
            for piece in (entry.value for entry in held if entry.rank in shards):
                chunks.append(Tile((end,), piece))
                end += piece.numel
            whole[slot] = Tiled((end,), first.dtype, chunks)
        else:
            whole[slot] = first
        if slot == "step" and all(is_scalar(entry.value) for entry in held):
            _require_same_step(held)
    return whole


def _require_same_step(entries: Sequence[RankFile]) -> None:
    steps = [e.value.read().item() if isinstance(e.value, LazyTensor) else e.value for e in entries]
    usual = max(steps, key=steps.count)
    for entry, step in zip(entries, steps, strict=True):
        if step != usual:
            raise damaged(entry.file, f"is of step {step:g}, and other ranks' of step {usual:g}", kind=Kind.MIXED_UP)


def _shape_of(state: _State) -> Shape | None:
    shapes = [value.shape for value in state.values() if isinstance(value, LazyTensor) and value.shape]
    return max(shapes, key=math.prod, default=None)


def _is_slot(value: object, state: _State) -> bool:
    return isinstance(value, LazyTensor) and value.shape == _shape_of(state)


def _guesses(groups: list[list[_State]], parameters: Mapping[str, Shape]) -> Iterator[list[_Members]]:
    """The ways in which the parameters may have been given to the optimizer's groups."""
    # FSDP1 saves a copy of a tied head, which its optimizer does not have.
    for names in (list(parameters), [name for name in parameters if not name.endswith("lm_head.weight")]):
        yield [[[name] for name in names]]
        units: dict[str, list[str]] = {"": []}  # FSDP1 wraps each layer, and the root keeps the rest.
        for name in names:
            layer = _LAYER.match(name)
            units.setdefault(layer[0] if layer else "", []).append(name)
        yield [list(filter(None, units.values()))]
        # Groups that have no shape in common, such as matrices and vectors, or only an adapter's weights.
        shapes = [{_shape_of(state) for state in group} for group in groups]
        if sum(map(len, shapes)) == len(set().union(*shapes)):
            yield [[[name] for name in names if parameters[name] in own] for own in shapes]


def _fits(members: list[_Members], groups: list[list[_State]], parameters: Mapping[str, Shape], shards: int) -> bool:
    def fits(unit: list[str], shape: Shape | None) -> bool:
        numel = sum(math.prod(parameters[name]) for name in unit)
        padded = numel + -numel % shards
        return shape in (None, (numel,), (padded,)) or [shape] == [parameters[name] for name in unit]

    return list(map(len, members)) == list(map(len, groups)) and all(
        fits(unit, _shape_of(state))
        for units, states in zip(members, groups, strict=True)
        for unit, state in zip(units, states, strict=True)
    )
