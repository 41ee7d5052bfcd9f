"""Learns how a library rearranges a state dict for saving, by running its own code on tensors without data."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from accel_ckpt.dtypes import Array, DType, bytes_of
from accel_ckpt.errors import UnsupportedError, escape
from accel_ckpt.export.hf.torch_tensors import LiveTensor, numpy_dtype, to_torch
from accel_ckpt.export.pieces import Constant, Join, Operation, Piece, Source, whole
from accel_ckpt.view import LazyTensor, Shape, cast

State = dict[str, torch.Tensor]


def trace(rearrange: Callable[[State], State], shapes: Mapping[str, Shape]) -> dict[str, str | Piece]:
    """For each name that `rearrange` returns, how to make its tensor from the weights."""
    state = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    with _IndicesOnCpu(), _Tracer(state) as tracer:
        result = rearrange(dict(state))
    return {name: tracer.piece(tensor) for name, tensor in result.items()}


class _IndicesOnCpu(TorchFunctionMode):
    """torch would put a list of indices on the indexed tensor's device, where its values are lost."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__getitem__:
            axes = args[1] if isinstance(args[1], tuple) else (args[1],)
            args = args[0], tuple(torch.tensor(a, device="cpu") if isinstance(a, list) and a else a for a in axes)
        return func(*args, **(kwargs or {}))


class _Tracer(TorchDispatchMode):
    def __init__(self, state: State) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._owners: dict[int, tuple[Source, torch.Tensor]] = {_storage(t): (name, t) for name, t in state.items()}
        """What gives the elements of each storage. Keeping the tensor keeps the key unique."""

    def piece(self, tensor: torch.Tensor) -> Piece:
        if not (tensor.is_meta or tensor.requires_grad or isinstance(tensor, torch.nn.Parameter)):
            elements = LiveTensor(tensor).read()
            return whole(Constant(bytes(bytes_of(elements)), elements.dtype.name), tuple(tensor.shape))
        if not self._is_traced(tensor):
            raise UnsupportedError("The model's saving code makes a tensor from something other than its state dict.")
        source, owner = self._owners[_storage(tensor)]
        if tensor.dtype != owner.dtype:
            raise UnsupportedError("The model's saving code reinterprets a weight's bytes.")
        return Piece(source, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())

    def _is_traced(self, value: object) -> bool:
        return _is_meta(value) and _storage(value) in self._owners

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        arguments = {spec.name: value for spec, value in zip(func._schema.arguments, args, strict=False)}
        arguments |= kwargs or {}
        traced = [self._is_traced(value) for value in tree_leaves(arguments) if _is_meta(value)]
        if func._schema.is_mutable and any(traced):
            raise UnsupportedError(f"The model's saving code changes a weight in place ({func}).")
        for index, output in enumerate(tree_leaves(result)):
            if all(traced) and _is_meta(output) and not self._is_traced(output):
                self._owners[_storage(output)] = self._source(func, arguments, index, output), output
        return result

    def _source(self, func: Any, arguments: dict[str, Any], index: int, output: torch.Tensor) -> Source:
        aten, axes = torch.ops.aten, tuple(sorted(range(output.ndim), key=output.stride, reverse=True))
        if func is aten.clone.default:
            return self.piece(arguments["self"].permute(axes))
        parts = arguments["tensors"] if func in (aten.cat.default, aten.stack.default) else []
        if parts and output.is_contiguous() and all(part.is_meta and part.dtype == output.dtype for part in parts):
            return Join(tuple(map(self.piece, parts)), math.prod(output.shape[: arguments.get("dim", 0)]))
        if func.namespace != "aten":
            raise UnsupportedError(f"The model's saving code uses {func}, which is not one of torch's own operators.")
        inputs: list[Piece] = []
        described = {name: self._describe(value, inputs) for name, value in arguments.items()}
        # Weights are traced as float32, whatever they will be written as.
        dtype = None if inputs and output.dtype == torch.float32 else numpy_dtype(output.dtype).name
        return Operation(func.__name__, described, tuple(inputs), index, axes, output.numel(), dtype)

    def _describe(self, value: Any, inputs: list[Piece]) -> Any:
        """As JSON, which `_argument` turns back."""
        if isinstance(value, list | tuple):
            return [self._describe(item, inputs) for item in value]
        if self._is_traced(value):
            inputs.append(self.piece(value))
            return {"input": len(inputs) - 1}
        if isinstance(value, torch.Tensor):
            return {"values": value.tolist(), "torch": numpy_dtype(value.dtype).name}
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return {"torch": str(value).removeprefix("torch.")}
        return "cpu" if isinstance(value, torch.device) else value


def _is_meta(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_meta


def _storage(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)


def replay(operation: Operation, inputs: list[LazyTensor], dtype: DType) -> Array:
    """The operation's result on real values, flat and in the order in which it was traced."""
    name, _, overload = operation.operator.partition(".")
    func = getattr(getattr(torch.ops.aten, name, None), overload, None)
    # A plan may come from a file, and a few operators, such as `save`, would open the path that it names.
    if not isinstance(func, torch._ops.OpOverload) or any(spec.name == "filename" for spec in func._schema.arguments):
        raise UnsupportedError(f"The export plan names '{escape(operation.operator)}', which is not a tensor operator.")
    results = tree_leaves(func(**{key: _argument(value, inputs) for key, value in operation.arguments.items()}))
    return cast(LiveTensor(results[operation.result].permute(operation.axes)), dtype).read()


def _argument(value: Any, inputs: list[LazyTensor]) -> Any:
    if not isinstance(value, dict):
        return [_argument(item, inputs) for item in value] if isinstance(value, list) else value
    if "input" in value:
        return to_torch(inputs[value["input"]].numpy())
    constant = getattr(torch, value["torch"])
    return torch.tensor(value["values"], dtype=constant) if "values" in value else constant
