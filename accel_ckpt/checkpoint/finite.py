"""Finds NaN and Inf in weights. A file that holds them is intact, but its run had diverged."""

from collections.abc import Iterable

import numpy as np

from accel_ckpt.dtypes import Array, is_floating
from accel_ckpt.errors import Kind, Problem, first_few
from accel_ckpt.formats.records import file_holding
from accel_ckpt.view import LazyTensor

ADVICE = "The run had diverged when this was saved. Go back to an earlier checkpoint."


def first_not_finite(elements: Array) -> int | None:
    if elements.dtype.name in ("bfloat16", "float16"):  # numpy's isfinite is slow for these, so look at the bits first.
        exponent = 0x7F80 if elements.dtype.name == "bfloat16" else 0x7C00
        if (elements.view(np.uint16) & 0x7FFF).max() < exponent:
            return None
    with np.errstate(invalid="ignore"):
        finite = np.isfinite(elements)
    return None if finite.all() else int(finite.argmin())


class FiniteCheck(LazyTensor):
    """Notes the first NaN or Inf that is read through it."""

    def __init__(self, name: str, source: LazyTensor) -> None:
        super().__init__(source.shape, source.dtype, (source,))
        self.name, self.source = name, source
        self.found: int | None = None

    def fill(self, start: int, out: Array) -> None:
        self.source.fill(start, out)
        if self.found is None and (index := first_not_finite(out)) is not None:
            self.found = start + index


def problems_of(watched: Iterable[FiniteCheck]) -> list[Problem]:
    names: dict[str, list[str]] = {}
    for tensor in watched:
        if tensor.found is not None:
            names.setdefault(str(file_holding(tensor.source, tensor.found)), []).append(tensor.name)
    causes = {file: f"holds NaN or Inf in {first_few(found)}" for file, found in names.items()}
    return [Problem(file, cause, ADVICE, Kind.NOT_FINITE) for file, cause in causes.items()]


def watch(weights: dict[str, LazyTensor], buffers: set[str]) -> list[FiniteCheck]:
    """Wraps each parameter in a `FiniteCheck`, in place. Buffers are exempt: masks hold -Inf on purpose."""
    watched: dict[int, FiniteCheck] = {}
    for name, tensor in weights.items():
        if name not in buffers and is_floating(tensor.dtype):
            weights[name] = watched.setdefault(id(tensor), FiniteCheck(name, tensor))
    return list(watched.values())
