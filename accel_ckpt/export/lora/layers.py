"""Which of a model's weights each LoRA layer changes, and how."""

import math
from collections.abc import Iterator

from accel_ckpt.dtypes import is_castable
from accel_ckpt.errors import escape, first_few
from accel_ckpt.export.lora.adapter import Adapter
from accel_ckpt.export.lora.architecture import Architecture, Misfit
from accel_ckpt.export.lora.settings import Settings
from accel_ckpt.export.lora.tensors import (
    FLOAT32,
    Cache,
    Factor,
    Rescaled,
    Shifted,
    Updated,
    WithRows,
    expert_factors,
)
from accel_ckpt.tiles import Tile, Tiled
from accel_ckpt.view import LazyTensor, StridedView, Weights

_NESTED = ".base_layer"


class Layers:
    """`weights` are those of the model without its adapter."""

    def __init__(self, adapter: Adapter, architecture: Architecture, weights: Weights, cache: Cache) -> None:
        self._adapter, self._architecture, self._weights, self._cache = adapter, architecture, weights, cache
        self._settings: Settings = adapter.settings

    def merged(self) -> Weights:
        """Only the weights that change. Raises unless each tensor of the adapter has gone into one."""
        targets = dict(self._targeted_parameters())
        merged: Weights = {}
        for module, parts in self._adapter.layers.items():
            if module in targets:
                merged[targets[module]] = self._parameter(targets[module], parts)
            else:
                merged |= self._module(module, parts)
        return merged

    def with_tokens(self, name: str, module: str) -> LazyTensor:
        """The weight `name` with the rows that were trained for `module`."""
        weight, rows = self._weight(name), self._adapter.tokens[module]
        indices = self._settings.token_indices(module)
        is_list = isinstance(indices, list) and all(type(index) is int for index in indices)
        if not is_list or rows.shape != (len(indices), *weight.shape[1:]) or len(weight.shape) != 2:
            raise Misfit(f"the trainable tokens of {escape(module)} do not fit their config or their weight")
        if not all(0 <= index < weight.shape[0] for index in indices):
            raise Misfit(f"{escape(name)} has {weight.shape[0]} rows, but token {max(indices)} was trained")
        return WithRows(weight, indices, rows)

    def _weight(self, name: str) -> LazyTensor:
        if name not in self._weights:
            raise Misfit(f"the adapter changes {escape(name)}, which the base lacks")
        weight = self._weights[name]
        if not is_castable(weight.dtype):
            raise self._settings.refusal(f"{escape(name)} is quantized", "Give --base the model that it was made from.")
        return weight

    def _require_parts(self, target: str, parts: Weights, expected: list[str]) -> None:
        if sorted(parts) != sorted(expected):
            cause = f"{escape(target)} has {first_few(sorted(parts))}, where its config means {first_few(expected)}"
            raise self._settings.refusal(cause, "Check that the config is this adapter's.")

    def _require_rank(self, target: str, a: LazyTensor, b: LazyTensor, rank: int) -> None:
        if min(len(a.shape), len(b.shape)) < 2 or not a.shape[0] == math.prod(b.shape[1:]) == rank > 0:
            shapes = f"{list(a.shape)} and {list(b.shape)}"
            advice = "Check that the config is this adapter's. A convolution with groups cannot be merged."
            raise self._settings.refusal(f"the factors of {escape(target)} are {shapes}, not of rank {rank}", advice)

    def _module(self, module: str, parts: Weights) -> Weights:
        settings = self._settings
        name = f"{module}.weight"
        weight = self._weight(name)
        is_embedding = "lora_embedding_A" in parts
        factors = ["lora_embedding_A", "lora_embedding_B"] if is_embedding else ["lora_A", "lora_B"]
        further = {"lora_magnitude_vector": settings.get("use_dora"), "lora_B.bias": settings.get("lora_bias")}
        self._require_parts(module, parts, factors + [part for part, is_on in further.items() if is_on])
        a, b = (parts[factor] for factor in factors)
        rank, scale = settings.rank_and_scale(module)
        self._require_rank(module, a, b, rank)
        shape = (b.shape[0], *a.shape[1:])
        is_transposed = is_embedding or self._has_inputs_first(module, weight)
        wanted = shape[::-1] if is_transposed else shape
        if weight.shape != wanted:
            raise Misfit(f"the adapter is for a {escape(name)} of {list(wanted)}, not {list(weight.shape)}")
        if any(parts[part].numel != shape[0] for part in further if part in parts):
            raise Misfit(f"the adapter's vectors for {escape(module)} are not of length {shape[0]}")
        tensor = self._updated(weight, Factor.of(b), Factor.of(a), scale, is_transposed)
        if magnitude := parts.get("lora_magnitude_vector"):
            tensor = Rescaled(tensor, magnitude, by_columns=is_transposed)
        if shift := parts.get("lora_B.bias"):
            return {name: tensor, f"{module}.bias": Shifted(self._weight(f"{module}.bias"), shift, scale)}
        return {name: tensor}

    def _has_inputs_first(self, module: str, weight: LazyTensor) -> bool:
        """`fan_in_fan_out` is the last resort: PEFT overwrites it for each layer, so it holds only for the last."""
        if self._architecture.transposed is not None:
            return module in self._architecture.transposed
        if len(weight.shape) == 2 and weight.shape[0] == weight.shape[1]:
            return bool(self._settings.get("fan_in_fan_out"))
        return len(weight.shape) == 2 and weight.shape[0] != self._adapter.layers[module]["lora_B"].shape[0]

    def _updated(self, weight: LazyTensor, b: Factor, a: Factor, scale: float, is_transposed: bool) -> LazyTensor:
        left, right = (a.transposed(), b.transposed()) if is_transposed else (b, a)
        return Updated(weight, left, right, scale, self._cache)

    def _targeted_parameters(self) -> Iterator[tuple[str, str]]:
        """Each layer of `target_parameters`, with its parameter. PEFT wraps a module once for each, in their order."""
        endings = self._settings.get("target_parameters") or ()
        by_module: dict[str, list[str]] = {}
        for name in self._architecture.plan.index.shapes:
            if any(f".{name}".endswith(f".{ending}") for ending in endings):
                by_module.setdefault(name.rpartition(".")[0], []).append(name)
        if by_module and self._architecture.transposed is None:
            raise self._settings.refusal("it has target_parameters, and the model's code is not transformers' own")
        for module, names in by_module.items():
            layers = {module + _NESTED * depth: name for depth, name in enumerate(reversed(names))}
            if not layers.keys() <= self._adapter.layers.keys():
                raise Misfit(f"the adapter's config targets {first_few(names)}, but it lacks their weights")
            yield from layers.items()

    def _parameter(self, name: str, parts: Weights) -> LazyTensor:
        self._require_parts(name, parts, ["lora_A", "lora_B"])
        weight, a, b = self._weight(name), parts["lora_A"], parts["lora_B"]
        rank, scale = self._settings.rank_and_scale(name)
        count = math.prod(weight.shape[:-2])  # Of experts.
        self._require_rank(name, a, b, rank * count)
        shape, matrix = (b.shape[0], *a.shape[1:]), weight.shape[-2:]
        fits = matrix == shape or (count > 1 and matrix == shape[::-1])
        if len(weight.shape) not in (2, 3) or not fits:
            raise Misfit(f"the adapter is for a {escape(name)} of {list(shape)}, not {list(weight.shape)}")
        if count == 1:
            return self._updated(weight, Factor.of(b), Factor.of(a), scale, False)
        is_transposed = matrix != shape
        if matrix[0] == matrix[1]:
            is_transposed = name.rpartition(".")[0] in (self._architecture.transposed or ())
            if not (is_transposed or self._settings.is_at_least(0, 22)):
                raise self._settings.refusal(f"{escape(name)} is square, and PEFT has changed which axis is its input")
        chunks = []
        for expert, factors in enumerate(expert_factors(a, b, count)):
            own = StridedView(weight, expert * math.prod(matrix), (1, *matrix))
            chunks.append(Tile((expert, 0, 0), self._updated(own, *factors, scale, is_transposed)))
        return Tiled(weight.shape, FLOAT32, chunks)
