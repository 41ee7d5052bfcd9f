"""What is noted of a batch and of the weights. Each rank measures its own parts, and nothing is gathered."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

import numpy as np
import torch
import xxhash

from accel_ckpt.training.backends.base import local_tensor
from accel_ckpt.training.backends.inventory import BUFFER, MASTER, WEIGHT
from accel_ckpt.training.frontends.base import Frontend
from accel_ckpt.training.state import rng
from accel_ckpt.training.state.digests import Span, is_plain, measure

_SAMPLES = 64
_DEPTH = 8


@dataclass
class Measure:
    equal: dict[str, Any] = field(default_factory=dict)
    """Digests of what no rounding can change."""
    close: dict[str, Any] = field(default_factory=dict)
    """Digests of the rest."""
    numbers: dict[str, list[float]] = field(default_factory=dict)
    """Some of its values, to tell how far apart two are."""

    def add(self, name: str, span: Span) -> None:
        flat = span.elements().reshape(-1)
        if flat.is_floating_point():
            self.close[name] = measure(span).crc
            self.numbers[name] = flat[:: max(len(flat) // _SAMPLES, 1)][:_SAMPLES].float().tolist()
        else:
            self.equal[name] = measure(span).crc


def of_batches(batches: list[Any]) -> Measure:
    found, others = Measure(), []
    for position, leaf in enumerate(leaves(batches)):
        if isinstance(leaf, torch.Tensor):
            found.add(str(position), Span.whole(leaf))
            others.append(str(leaf.shape))
        else:
            others.append(leaf)
    found.equal["others"] = digest(others)
    return found


def of_weights(frontend: Frontend) -> Measure:
    found = Measure()
    for key, span in frontend.take_stock(frontend.models(), {}).spans:
        if key.role in (WEIGHT, MASTER, BUFFER):
            found.add(str(key._replace(rank=None)), span)
    return found


def of_generators(device: torch.device) -> dict[str, str]:
    names = {"random_state": "Python", "numpy_random_seed": "NumPy", "torch_manual_seed": "torch"}
    return {names.get(key, f"torch on {device.type}"): digest(state) for key, state in rng.capture(device).items()}


def digest(value: Any) -> str:
    found = xxhash.xxh3_64()
    for leaf in leaves(value):
        if isinstance(leaf, torch.Tensor):
            leaf = (leaf.shape, measure(Span.whole(leaf)).crc)
        found.update(ascii(leaf).encode())
    return found.hexdigest()


def leaves(value: Any, depth: int = _DEPTH) -> Iterator[Any]:
    """Plain tensors, numbers and strings. Any other object counts by its class, since its text may hold an address."""
    if isinstance(value, torch.Tensor) and _has_values(local_tensor(value)):
        yield local_tensor(value).detach().clone()  # FSDP could no longer free a storage that NumPy has seen.
    elif isinstance(value, np.ndarray | np.generic) and value.dtype != object:
        yield xxhash.xxh3_64_hexdigest(value.tobytes())
    elif value is None or isinstance(value, str | bytes | int | float):
        yield value
    elif depth and isinstance(value, Mapping):
        for key in sorted(value, key=str):  # Their order may come from a set.
            yield from leaves((key, value[key]), depth - 1)
    elif depth and isinstance(value, list | tuple | deque):
        for item in value:
            yield from leaves(item, depth - 1)
    elif depth and is_dataclass(value):
        yield from leaves([getattr(value, each.name, None) for each in fields(value)], depth - 1)
    else:
        yield type(value).__name__


def _has_values(tensor: torch.Tensor) -> bool:
    """A parameter that FSDP has freed keeps its shape."""
    return is_plain(tensor) and tensor.untyped_storage().nbytes() > 0
