"""How one tensor of an export is made from a model's weights: as data, and as a tensor that is read lazily."""

import math
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np

from accel_ckpt.dtypes import BY_NAME, Array, DType
from accel_ckpt.errors import needing_packages
from accel_ckpt.formats import limits
from accel_ckpt.tiles import strides_of
from accel_ckpt.view import LazyTensor, Shape, StridedView, cast, extent_of

Source: TypeAlias = "str | Piece | Join | Operation | Prompt | Constant"
"""A string is the name of a weight."""


@dataclass(frozen=True)
class Piece:
    """Some of a source's flat elements, as `torch.as_strided` picks them."""

    source: Source
    offset: int
    shape: Shape
    strides: Shape


@dataclass(frozen=True)
class Join:
    """The inputs side by side, each taken as a matrix of `rows` rows. Any `cat` or `stack` has this form."""

    inputs: tuple[Piece, ...]
    rows: int


@dataclass(frozen=True)
class Operation:
    """One result of an aten operator, such as `add.Tensor`. It needs torch, as a prompt does."""

    operator: str
    arguments: dict[str, Any]
    """JSON. An object stands for one of the inputs, a constant tensor, or a torch constant such as a dtype."""
    inputs: tuple[Piece, ...]
    result: int
    axes: Shape
    """The order of the result's axes in memory, which is what a piece of it counts in."""
    numel: int
    dtype: str | None
    """None if the result has the type of the first input."""


@dataclass(frozen=True)
class Prompt:
    """What a PEFT prompt encoder with these settings gives, when the inputs are its weights of these names."""

    settings: dict[str, Any]
    names: tuple[str, ...]
    inputs: tuple[Piece, ...]
    numel: int


@dataclass(frozen=True)
class Constant:
    """A tensor that a library saves, though it is in no state dict."""

    content: bytes
    dtype: str


def whole(source: Source, shape: Shape) -> Piece:
    return Piece(source, 0, shape, strides_of(shape))


def weights_of(source: Source) -> Iterator[str]:
    """The names of the weights that it is made from."""
    if isinstance(source, str):
        yield source
    elif isinstance(source, Piece):
        yield from weights_of(source.source)
    elif not isinstance(source, Constant):
        for piece in source.inputs:
            yield from weights_of(piece)


def whole_weights(outputs: Mapping[str, Source], shapes: Mapping[str, Shape]) -> dict[str, str]:
    """The outputs that are a weight under another name, each with that weight's name."""
    first = {name: next(weights_of(output), "") for name, output in outputs.items()}
    return {name: own for name, own in first.items() if own and outputs[name] == whole(own, shapes[own])}


def needs_torch(source: Source) -> bool:
    if isinstance(source, Piece):
        return needs_torch(source.source)
    if isinstance(source, Join):
        return any(map(needs_torch, source.inputs))
    return isinstance(source, Operation | Prompt)


def size_of(source: Source, shapes: Mapping[str, Shape]) -> int:
    """Its number of elements. Raises ValueError or KeyError if it cannot be made from weights of these shapes."""
    if isinstance(source, str):
        return math.prod(shapes[source])
    if isinstance(source, Constant):
        return np.frombuffer(source.content, BY_NAME[source.dtype]).size
    if isinstance(source, Piece):
        numel = math.prod(source.shape)
        held = size_of(source.source, shapes)
        end = source.offset + extent_of(source.shape, source.strides)
        if min((source.offset, *source.shape, *source.strides)) < 0 or (numel and end > held):
            raise ValueError("a piece lies outside its source")
        if numel > max(held, limits.EXPANDED_ELEMENTS):
            raise ValueError("a piece is far larger than its source")
        return numel
    sizes = [size_of(piece, shapes) for piece in source.inputs]
    if not isinstance(source, Join):
        return source.numel
    if not sizes or any(size and (source.rows < 1 or size % source.rows) for size in sizes):
        raise ValueError("the inputs of a join do not have its rows")
    return sum(sizes)


def tensor_of(source: Source, weights: Mapping[str, LazyTensor]) -> LazyTensor:
    """Pieces and joins stream. An operation, or a join of transposed pieces, holds its result in memory."""
    if isinstance(source, str):
        return weights[source]
    if isinstance(source, Piece):
        return StridedView(tensor_of(source.source, weights), source.offset, source.shape, source.strides)
    if isinstance(source, Constant):
        elements = np.frombuffer(source.content, BY_NAME[source.dtype])
        return _Computed(lambda: elements, elements.size, elements.dtype, [])
    inputs = [tensor_of(piece, weights) for piece in source.inputs]
    if isinstance(source, Prompt):
        with needing_packages("Computing a tensor of this model"):
            from accel_ckpt.export.hf.prompts import compute

        return _Computed(lambda: compute(source, inputs, inputs[0].dtype), source.numel, inputs[0].dtype, inputs)
    if isinstance(source, Operation):
        with needing_packages("Computing a tensor of this model"):
            from accel_ckpt.export.hf.trace_save import replay

        dtype = BY_NAME[source.dtype] if source.dtype else inputs[0].dtype
        return _Computed(lambda: replay(source, inputs, dtype), source.numel, dtype, inputs)
    joined = _Joined(inputs, source.rows)
    # Streamed, a transposed piece would be read whole for each block of the output.
    is_transposed = any(max(piece.strides[-1:], default=1) > 1 for piece in source.inputs)
    return _Computed(joined.read, joined.numel, joined.dtype, inputs) if is_transposed else joined


class _Joined(LazyTensor):
    def __init__(self, parts: list[LazyTensor], rows: int) -> None:
        super().__init__((sum(part.numel for part in parts),), parts[0].dtype, parts)
        self._parts = [cast(part, self.dtype) for part in parts]
        self._edges = [0, *accumulate(part.numel // max(rows, 1) for part in parts)]

    def fill(self, start: int, out: Array) -> None:
        """Takes either whole rows or a part of one, and then calls itself for the rest."""
        width = self._edges[-1]
        row, column = divmod(start, width)
        rows = 1 if column else max(out.size // width, 1)
        end, blocks = min(column + out.size, width), []
        for part, left, right in zip(self._parts, self._edges, self._edges[1:], strict=False):
            if (count := min(end, right) - max(column, left)) > 0:
                first = row * (right - left) + max(column - left, 0)
                blocks.append(part.read(first, first + rows * count).reshape(rows, count))
        done = rows * (end - column)
        np.concatenate(blocks, axis=1, out=out[:done].reshape(rows, -1))
        if done < out.size:
            self.fill(start + done, out[done:])


class _Computed(LazyTensor):
    """Flat elements that are computed all at once. Each thread caches those of one such tensor, until their end."""

    _latest = threading.local()

    def __init__(self, compute: Callable[[], Array], numel: int, dtype: DType, inputs: list[LazyTensor]) -> None:
        super().__init__((numel,), dtype, inputs)
        self._compute = compute

    def fill(self, start: int, out: Array) -> None:
        latest = self._latest
        elements = latest.elements if getattr(latest, "owner", None) is self else self._compute()
        if start + out.size < self.numel:
            latest.owner, latest.elements = self, elements
        else:
            latest.owner = latest.elements = None
        out[:] = elements[start : start + out.size]
