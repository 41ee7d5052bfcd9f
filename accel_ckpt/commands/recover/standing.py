"""The results of rescuing a model or an optimizer, the same for every format."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from accel_ckpt.formats.torch_archive.read import flatten_tensors
from accel_ckpt.store.destination import Destination
from accel_ckpt.view import LazyTensor

PROVED, INFERRED, LOWER_PRECISION, LOST = "proved", "inferred", "lower precision", "lost"


@dataclass(frozen=True)
class Standing:
    """How far a recovered tensor can be trusted.

    Attributes:
        standing: "proved" (by checksum), "inferred", "lower precision" or "lost".
        reason: Where it came from, or why it is lost.
    """

    standing: str
    reason: str = ""


@dataclass(frozen=True)
class OptimizerRescue:
    state_dict: dict[str, Any]
    fresh: list[str]
    """The parameters whose state is lost."""

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in flatten_tensors(self.state_dict).values())


@dataclass
class Rescue:
    weights: dict[str, LazyTensor] = field(default_factory=dict)
    standings: dict[str, Standing] = field(default_factory=dict)
    repairs: dict[str, Callable[[Destination], None]] | None = None
    """By path, a function that rewrites each damaged file. None unless model and optimizer can be made whole."""
    layout: str = "a plain model"
    is_untouched: bool = False
    """Whether it lies in plain weights files that are sound as they are."""
    is_frozen: bool = False
    optimizer: OptimizerRescue | None = None
    engine: dict[str, Any] | None = None
    """The step counts, loss scale and scheduler state from a DeepSpeed engine's shards, under its own keys."""

    def add(self, name: str, tensor: LazyTensor | None, standing: str, reason: str = "") -> None:
        self.standings[name] = Standing(standing, reason)
        if tensor is not None:
            self.weights[name] = tensor

    @property
    def lost(self) -> list[str]:
        return [name for name, found in self.standings.items() if found.standing == LOST]
