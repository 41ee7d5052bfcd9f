"""An export plan run backwards: the tensors that a library saved, under the names that its model has."""

import math
from bisect import bisect_left
from dataclasses import replace
from typing import Any

import numpy as np

from accel_ckpt.dtypes import Array
from accel_ckpt.export.pieces import Join, Piece, Source, whole
from accel_ckpt.export.plan import ExportPlan
from accel_ckpt.tiles import strides_of
from accel_ckpt.view import LazyTensor, ModelView, Shape, StridedView, cast

_Parts = list[tuple[Piece, LazyTensor]]


def before_export(plan: ExportPlan, view: ModelView) -> ModelView:
    """Names that the plan does not account for stay. A tensor of a sub-folder is named `<folder>/<name>` in `view`.

    A weight is left out if some of its pieces are not there, or if the export computes something from it.
    """
    outputs = {f"{at}/{name}".lstrip("/"): out for at, named in plan.outputs.items() for name, out in named.items()}
    if len(plan.outputs) == 1:  # A lone adapter's folder may have been named itself.
        outputs |= next(iter(plan.outputs.values()))
    others = dict(view.weights)
    weights: dict[str, LazyTensor] = {}
    pending: dict[str, tuple[Source, _Parts]] = {}

    def add(piece: Piece, tensor: LazyTensor) -> None:
        pending.setdefault(repr(piece.source), (piece.source, []))[1].append((piece, tensor))

    for name, output in (outputs | plan.outside).items():
        piece = whole(output, plan.index.shapes[output]) if isinstance(output, str) else output
        if name in others and others[name].shape == piece.shape:
            add(piece, others.pop(name))
    while pending:  # A source that contains another has the longer repr, and so is taken apart first.
        source, parts = pending.pop(max(pending, key=len))
        if isinstance(source, str) and (tensor := _assemble(plan.index.shapes[source], parts)):
            weights[source] = tensor
        elif isinstance(source, Piece) and (tensor := _assemble(source.shape, parts)):
            add(source, tensor)
        elif isinstance(source, Join):
            widths = [math.prod(piece.shape) // max(source.rows, 1) for piece in source.inputs]
            if tensor := _assemble((source.rows, sum(widths)), parts):
                for index, piece in enumerate(source.inputs):
                    add(piece, StridedView(tensor, sum(widths[:index]), (source.rows, widths[index]), (sum(widths), 1)))
    return replace(view, weights=others | weights, dtypes={}, optimizer=None)


def _assemble(shape: Shape, parts: _Parts) -> LazyTensor | None:
    """The tensor that the pieces were cut from, or None if they do not make up all of it."""
    distinct = list({(p.offset, p.shape, p.strides): (p, tensor) for p, tensor in parts}.values())
    return _Assembled(shape, distinct) if sum(tensor.numel for _, tensor in distinct) == math.prod(shape) else None


class _Placed:
    """A piece with its axes in the order of their strides, so that its elements' places in the whole ascend."""

    def __init__(self, piece: Piece, tensor: LazyTensor) -> None:
        axes = sorted(range(len(piece.shape)), key=lambda axis: -piece.strides[axis])
        own = strides_of(piece.shape)
        self.tensor = StridedView(tensor, 0, [piece.shape[a] for a in axes], tuple(own[a] for a in axes))
        self._offset, self._axes = piece.offset, [(piece.shape[a], piece.strides[a]) for a in reversed(axes)]

    def place_of(self, index: Any) -> Any:
        """The flat index in the whole, for one flat index in the piece or for an array of them."""
        place = self._offset
        for size, stride in self._axes:
            index, within = divmod(index, size)
            place = place + within * stride
        return place


class _Assembled(LazyTensor):
    def __init__(self, shape: Shape, parts: _Parts) -> None:
        super().__init__(shape, parts[0][1].dtype, [tensor for _, tensor in parts])
        self._parts = [_Placed(piece, cast(tensor, self.dtype)) for piece, tensor in parts]

    def fill(self, start: int, out: Array) -> None:
        for part in self._parts:
            indices = range(part.tensor.numel)
            first, stop = (bisect_left(indices, edge, key=part.place_of) for edge in (start, start + out.size))
            if first == stop:
                continue
            left, right = part.place_of(first) - start, part.place_of(stop - 1) + 1 - start
            if right - left == stop - first:
                part.tensor.fill(first, out[left:right])
            else:
                out[part.place_of(np.arange(first, stop)) - start] = part.tensor.read(first, stop)
