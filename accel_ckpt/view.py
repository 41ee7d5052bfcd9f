"""`ModelView` and `LazyTensor`: what every format is read into, and every output is written from."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from accel_ckpt.dtypes import Array, DType, bytes_of, cast_into, name_of, opaque
from accel_ckpt.errors import USE_TORCH, UnsupportedError, UsageError, escape
from accel_ckpt.location import BLOCK

Shape: TypeAlias = tuple[int, ...]
Groups: TypeAlias = Sequence[Sequence[str]]
"""The names of the parameters in each of an optimizer's groups."""


class LazyTensor(ABC):
    """A tensor on disk. Ranges count flat elements in row-major order, because ZeRO cuts through rows."""

    __slots__ = ("_sources", "dtype", "shape")

    def __init__(self, shape: Iterable[int], dtype: DType, sources: Sequence["LazyTensor"] = ()) -> None:
        self.shape: Shape = tuple(shape)
        self.dtype, self._sources = dtype, sources

    def __repr__(self) -> str:
        return f"<LazyTensor {name_of(self.dtype)} {list(self.shape)}>"

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def read(self, start: int = 0, stop: int | None = None) -> Array:
        """Elements `start` to `stop`, as a flat array."""
        stop = self.numel if stop is None else stop
        if not 0 <= start <= stop <= self.numel:
            raise UsageError(f"Elements {start} to {stop} are outside a tensor of {self.numel}.")
        out = np.empty(stop - start, self.dtype)
        if out.size:
            self.fill(start, out)
        return out

    def numpy(self) -> Array:
        """The whole tensor, in its shape."""
        return self.read().reshape(self.shape)

    def ranges(self) -> Iterator[tuple[int, int]]:
        """Splits the elements into consecutive ranges that are each small enough to hold in memory."""
        step = BLOCK // 4
        return ((start, min(start + step, self.numel)) for start in range(0, self.numel, step))

    @abstractmethod
    def fill(self, start: int, out: Array) -> None:
        """Fills a flat, contiguous, non-empty array of this tensor's dtype with the elements from `start` on."""

    def sources(self) -> Iterable["LazyTensor"]:
        """The tensors that this one is made from."""
        return self._sources

    def count_fragments(self) -> int:
        """How many ZeRO-3 fragments of frozen parameters it is read from. This opens no file."""
        return sum(source.count_fragments() for source in self._sources)


Weights: TypeAlias = dict[str, LazyTensor]


class Foreign(LazyTensor):
    """A tensor that only torch can read: sparse, quantized, a wrapper, or of a type that we do not know.

    It keeps its name and its shape in a view, so that the tensors beside it can still be used.
    """

    __slots__ = ("_file",)

    def __init__(self, file: object, kind: str, shape: Iterable[int]) -> None:
        super().__init__(shape, opaque(kind))
        self._file = file

    def fill(self, start: int, out: Array) -> None:
        kind = escape(name_of(self.dtype))
        raise UnsupportedError(
            f"{escape(self._file)} holds a tensor of the kind '{kind}', which only torch can read. {USE_TORCH}"
        )


class Cast(LazyTensor):
    """Another tensor in a different dtype."""

    __slots__ = ("_source",)

    def __init__(self, source: LazyTensor, dtype: DType) -> None:
        super().__init__(source.shape, dtype, (source,))
        self._source = source

    def fill(self, start: int, out: Array) -> None:
        cast_into(self._source.read(start, start + out.size), out)


def cast(tensor: LazyTensor, dtype: DType) -> LazyTensor:
    return tensor if tensor.dtype == dtype else Cast(tensor, dtype)


def is_identical(first: LazyTensor, second: LazyTensor) -> bool:
    """Whether two tensors are equal in shape, dtype and every bit."""
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return all(bytes_of(first.read(*span)) == bytes_of(second.read(*span)) for span in first.ranges())


class StridedView(LazyTensor):
    """A view of another tensor's flat elements, as `torch.as_strided` defines one. Contiguous without `strides`."""

    __slots__ = ("_offset", "_source", "_strides")

    def __init__(self, source: LazyTensor, offset: int, shape: Iterable[int], strides: Shape | None = None) -> None:
        super().__init__(shape, source.dtype, (source,))
        self._source, self._offset = source, offset
        self._strides = None if strides is None or _is_contiguous(self.shape, strides) else strides
        reach = self.numel if self._strides is None else extent_of(self.shape, self._strides)
        if min((offset, *self.shape, *(strides or ()))) < 0 or (self.numel and offset + reach > source.numel):
            raise ValueError(f"a tensor of shape {list(self.shape)} does not fit the {source.numel} elements stored")

    def fill(self, start: int, out: Array) -> None:
        if self._strides is None:
            self._source.fill(self._offset + start, out)
        else:
            self._gather(self._offset, self.shape, self._strides, start, out)

    def identity(self) -> object:
        """A key that is equal for two views of the same elements."""
        return self._source, self._offset, self.shape, self._strides

    def whole_source(self) -> LazyTensor | None:
        """The source, if this view covers all of its elements in their order."""
        return self._source if self._strides is None and self.numel == self._source.numel else None

    def _gather(self, offset: int, shape: Shape, strides: Shape, start: int, out: Array) -> None:
        """Reads whole rows at once, and recurses into a row of which only a part is wanted."""
        if _is_contiguous(shape, strides):
            self._source.fill(offset + start, out)
            return
        row_size = math.prod(shape[1:])
        done = 0
        while done < out.size:
            row, within = divmod(start + done, row_size)
            first = offset + row * strides[0]
            whole_rows = (out.size - done) // row_size
            if within or not whole_rows:
                count = min(row_size - within, out.size - done)
                self._gather(first, shape[1:], strides[1:], within, out[done : done + count])
            else:
                count = whole_rows * row_size
                rows = (whole_rows, *shape[1:])
                span = self._source.read(first, first + extent_of(rows, strides))
                byte_strides = [stride * span.itemsize for stride in strides]
                out[done : done + count].reshape(rows)[...] = np.ndarray(rows, span.dtype, span, 0, byte_strides)
            done += count


def identity_of(tensor: LazyTensor) -> object:
    """A key that is equal for tied tensors, which a torch file holds as views of the same elements."""
    return tensor.identity() if isinstance(tensor, StridedView) else tensor


def tie_equal_views(tensors: Mapping[str, LazyTensor]) -> Weights:
    """Gives one tensor object to all the names that view the same elements."""
    first: dict[object, LazyTensor] = {}
    return {name: first.setdefault(identity_of(tensor), tensor) for name, tensor in tensors.items()}


def ties_in(named: Mapping[str, object]) -> dict[str, str]:
    """Maps each further name of an object to its first name."""
    first: dict[int, str] = {}
    owners = {name: first.setdefault(id(value), name) for name, value in named.items()}
    return {name: owner for name, owner in owners.items() if name != owner}


def with_replaced(weights: Weights, replacements: Weights) -> Weights:
    """As `weights | replacements`, but the names that are tied to a replaced weight get the new tensor too."""
    by_old = {id(weights[name]): tensor for name, tensor in replacements.items() if name in weights}
    return {name: by_old.get(id(tensor), tensor) for name, tensor in weights.items()} | replacements


def extent_of(shape: Shape, strides: Shape) -> int:
    """How many elements of its source a strided tensor spans, from its first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _is_contiguous(shape: Shape, strides: Shape) -> bool:
    expected = 1
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size != 1 and stride != expected:
            return 0 in shape
        expected *= size
    return True


@dataclass(frozen=True)
class ParameterGroup:
    names: Sequence[str]
    options: Mapping[str, Any]


@dataclass
class OptimizerView:
    groups: Sequence[ParameterGroup]
    slots: dict[str, dict[str, LazyTensor]] = field(default_factory=dict)
    """By parameter, then by slot: state with one value for each element, such as Adam's moments."""
    scalars: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By parameter, then by slot: numbers and one-element tensors, such as the step count."""
    opaque: set[str] = field(default_factory=set)
    """The names of slots that are neither, and so cannot be resharded."""


@dataclass
class ModelView:
    format: str
    weights: dict[str, LazyTensor]
    """Parameters and persistent buffers in the best precision saved. Tied names share one tensor."""
    dtypes: dict[str, DType] = field(default_factory=dict)
    """The dtype that the model held a weight in, where `weights` has its more precise master copy."""
    frozen: set[str] = field(default_factory=set)
    buffers: set[str] = field(default_factory=set)
    missing: list[str] = field(default_factory=list)
    """Weights that the checkpoint names but does not hold."""
    optimizer: OptimizerView | None = None
    trained: bool | None = None
    """Whether it was saved with an optimizer. None where the files cannot tell."""
    ranks: int = 1
    step: int | None = None

    @property
    def is_zero(self) -> bool:
        """Whether it was read from DeepSpeed's files."""
        return self.format.startswith("ZeRO")

    def as_trained(self, name: str) -> LazyTensor:
        """A weight in the dtype that the model held it in."""
        tensor = self.weights[name]
        return cast(tensor, self.dtypes.get(name, tensor.dtype))

    def aliases(self) -> dict[str, str]:
        """Maps each tied name to the first name of the same tensor."""
        return ties_in(self.weights)

    def with_clean_names(self) -> "ModelView":
        return self.renamed(clean_names([*self.weights, *self.missing]))

    def renamed(self, clean: Mapping[str, str]) -> "ModelView":
        """`clean` maps old names to new ones. Names that it lacks stay as they are."""
        if all(name == cleaned for name, cleaned in clean.items()):
            return self

        def rekey(entries: Mapping[str, Any]) -> dict[str, Any]:
            return {clean.get(name, name): value for name, value in entries.items()}

        if optimizer := self.optimizer:
            groups = [replace(group, names=[clean.get(n, n) for n in group.names]) for group in optimizer.groups]
            optimizer = OptimizerView(groups, rekey(optimizer.slots), rekey(optimizer.scalars), optimizer.opaque)
        return replace(
            self,
            weights=rekey(self.weights),
            dtypes=rekey(self.dtypes),
            frozen={clean.get(name, name) for name in self.frozen},
            buffers={clean.get(name, name) for name in self.buffers},
            missing=[clean.get(name, name) for name in self.missing],
            optimizer=optimizer,
        )


WRAPPED = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
"""The attributes in which wrappers keep the module that they wrap."""


def clean_names(names: Iterable[str]) -> dict[str, str]:
    """Each name without the parts that DDP, FSDP, torch.compile and activation checkpointing add."""
    cleaned = {name: name for name in names}
    all_names = ".".join(cleaned)  # One search spares most models the splitting of each name.
    if any(wrapper in all_names for wrapper in WRAPPED):
        cleaned = {name: ".".join(part for part in name.split(".") if part not in WRAPPED) for name in cleaned}
    while cleaned and all(name.startswith("module.") for name in cleaned.values()):
        cleaned = {name: clean.removeprefix("module.") for name, clean in cleaned.items()}
    return cleaned
