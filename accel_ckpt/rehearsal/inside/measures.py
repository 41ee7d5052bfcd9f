"""What is noted of a batch and of the weights. Each rank measures its own parts, and nothing is gathered."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import xxhash

from accel_ckpt.training.backends.base import local_tensor
from accel_ckpt.training.backends.inventory import BUFFER, MASTER, WEIGHT
from accel_ckpt.training.frontends.base import Frontend
from accel_ckpt.training.state import rng
from accel_ckpt.training.state.digests import Span, is_plain, measure
from accel_ckpt.training.state.leaves import leaves

_SAMPLES = 64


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
    for position, leaf in enumerate(map(_comparable, leaves(batches))):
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
    for leaf in map(_comparable, leaves(value)):
        if isinstance(leaf, torch.Tensor):
            leaf = (leaf.shape, measure(Span.whole(leaf)).crc)
        found.update(ascii(leaf).encode())
    return found.hexdigest()


def _comparable(leaf: Any) -> Any:
    """A plain tensor, a number or a string. Other objects count by their class: a variable may hold a whole dataset."""
    if isinstance(leaf, torch.Tensor) and _has_values(local_tensor(leaf)):
        return local_tensor(leaf).detach().clone()  # FSDP could no longer free a storage that NumPy has seen.
    if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype != object:
        return xxhash.xxh3_64_hexdigest(leaf.tobytes())
    if leaf is None or isinstance(leaf, str | bytes | int | float):
        return leaf
    return type(leaf).__name__


def _has_values(tensor: torch.Tensor) -> bool:
    """A parameter that FSDP has freed keeps its shape."""
    return is_plain(tensor) and tensor.untyped_storage().nbytes() > 0
