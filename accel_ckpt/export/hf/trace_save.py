"""Learns how a library rearranges a state dict for saving, by running its own code on tensors without data.

The result is replayed lazily. Renames, slices and copies stream; any other operation holds its inputs in memory.
"""

import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from accel_ckpt.dtypes import BY_NAME, Array, DType
from accel_ckpt.errors import UnsupportedError
from accel_ckpt.view import LazyTensor, Shape, StridedView

Weights: TypeAlias = Mapping[str, LazyTensor]
Recipe: TypeAlias = Callable[[Weights], LazyTensor]


def numpy_dtype(dtype: torch.dtype) -> DType:
    name = str(dtype).removeprefix("torch.")
    if name not in BY_NAME:
        raise UnsupportedError(f"Tensors of type {dtype} cannot be read or written without torch.")
    return BY_NAME[name]


def to_torch(array: Array) -> torch.Tensor:
    dtype: torch.dtype = getattr(torch, array.dtype.name)
    if not array.size:
        return torch.empty(array.shape, dtype=dtype)
    return torch.from_numpy(array.reshape(-1).view(np.uint8)).view(dtype).reshape(array.shape)


class LiveTensor(LazyTensor):
    """A torch tensor, on any device, behind the view's interface."""

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__(tensor.shape, numpy_dtype(tensor.dtype))
        self._flat = tensor.detach().reshape(-1)

    def fill(self, start: int, out: Array) -> None:
        to_torch(out).copy_(self._flat[start : start + out.size])


def trace(
    rearrange: Callable[[dict[str, torch.Tensor]], Mapping[str, torch.Tensor]], shapes: Mapping[str, Shape]
) -> dict[str, Recipe]:
    """For each name that `rearrange` returns, how to make its tensor from the weights."""
    tracer = _Tracer()
    state = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    for name, tensor in state.items():
        tracer.own(tensor, lambda weights, name=name: weights[name])  # type: ignore[misc]
    with tracer:
        result = rearrange(dict(state))
    return {name: tracer.recipe(tensor) for name, tensor in result.items()}


class _Tracer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._owners: dict[int, tuple[Recipe, torch.Tensor]] = {}

    def own(self, tensor: torch.Tensor, recipe: Recipe) -> None:
        """`recipe` gives the elements of this tensor's storage. Keeping the tensor keeps the key unique."""
        self._owners[tensor.untyped_storage()._cdata] = recipe, tensor

    def recipe(self, tensor: torch.Tensor) -> Recipe:
        if not self._is_traced(tensor):
            raise UnsupportedError("The model's saving code makes a tensor from something other than its state dict.")
        base, owner = self._owners[tensor.untyped_storage()._cdata]
        if tensor.dtype != owner.dtype:
            raise UnsupportedError("The model's saving code reinterprets a weight's bytes.")
        offset, shape, strides = int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride()
        return lambda weights: StridedView(base(weights), offset, shape, strides)

    def _is_traced(self, value: object) -> bool:
        return isinstance(value, torch.Tensor) and value.is_meta and value.untyped_storage()._cdata in self._owners

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func._schema.is_mutable and any(map(self._is_traced, tree_leaves((args, kwargs)))):
            raise UnsupportedError(f"The model's saving code changes a weight in place ({func}).")
        for index, output in enumerate(tree_leaves(result)):
            if not isinstance(output, torch.Tensor) or not output.is_meta or self._is_traced(output):
                continue
            if func is torch.ops.aten.clone.default and output.is_contiguous():
                self.own(output, self.recipe(args[0]))
            else:
                inputs = tree_map(lambda v: _Input(self.recipe(v)) if self._is_traced(v) else v, (args, kwargs or {}))
                self.own(output, _Operation(func, inputs, index, output))
        return result


class _Input:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe


class _Operation:
    def __init__(self, func: Any, inputs: Any, index: int, output: torch.Tensor) -> None:
        self.func, self.inputs, self.index, self.output = func, inputs, index, output

    def __call__(self, weights: Weights) -> LazyTensor:
        return _Computed(self, tree_map(lambda v: v.recipe(weights) if isinstance(v, _Input) else v, self.inputs))


class _Computed(LazyTensor):
    """An operation's result, in storage order. Each thread keeps only the last one that it computed."""

    _latest = threading.local()

    def __init__(self, operation: _Operation, inputs: Any) -> None:
        self._operation, self._inputs = operation, inputs
        traced = operation.output.dtype
        # Weights are traced as float32, whatever they will be written as.
        follows_inputs = traced == torch.float32 and (first := next(iter(self.sources()), None)) is not None
        super().__init__((operation.output.numel(),), first.dtype if follows_inputs and first else numpy_dtype(traced))

    def sources(self) -> Iterable[LazyTensor]:
        return [leaf for leaf in tree_leaves(self._inputs) if isinstance(leaf, LazyTensor)]

    def fill(self, start: int, out: Array) -> None:
        elements: Any
        owner, elements = getattr(self._latest, "result", (None, None))
        if owner is not self:
            args, kwargs = tree_map(_realize, self._inputs)
            traced = self._operation.output
            result = tree_leaves(self._operation.func(*args, **kwargs))[self._operation.index]
            laid_out = torch.empty_strided(traced.shape, traced.stride(), dtype=result.dtype).copy_(result)
            elements = laid_out.as_strided(self.shape, (1,))
        self._latest.result = (self, elements) if start + out.size < self.numel else (None, None)
        to_torch(out).copy_(elements[start : start + out.size])


def _realize(value: object) -> object:
    if isinstance(value, LazyTensor):
        return to_torch(value.numpy())
    return torch.device("cpu") if isinstance(value, torch.device) else value
