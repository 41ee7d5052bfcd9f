"""What a frontend has written, as the manifest records it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Literal

from typing_extensions import NotRequired, TypedDict

from accel_ckpt.store.manifest import ModelRecord, PartRecord
from accel_ckpt.training.backends.inventory import Inventory
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.save.unsharded import Export, UnshardedExporter
from accel_ckpt.training.staging.writer import Writer


class SaveInfo(TypedDict):
    """The manifest's fields that are known before anything is written."""

    step: int
    optimizer_steps: int
    world_size: int
    global_batch: int | None
    metrics: dict[str, float]
    layout: NotRequired[Literal["accelerate", "trainer", "deepspeed"]]
    save_latest: NotRequired[bool]
    counted_optimizer: NotRequired[int]
    accumulation: NotRequired[int]
    mid_accumulation: NotRequired[bool]
    epoch: NotRequired[int | None]
    samples: NotRequired[int | None]


@dataclass(frozen=True)
class SavedParts:
    """What a frontend's `write` returns. The manifest takes rank 0's."""

    models: list[ModelRecord]
    take_stock: Callable[[], Inventory]
    optimizers: list[PartRecord] = field(default_factory=list)
    schedulers: list[PartRecord] = field(default_factory=list)
    exports: list[Export] = field(default_factory=list)
    in_files: dict[str, Collection[str]] = field(default_factory=dict)
    """By model: the tensors that its files give back, if the frontend has looked. Else all of its state dict."""
    taken_by_hooks: dict[str, Collection[str]] = field(default_factory=dict)
    """By model: the tensors that the user's save hooks have taken over."""
    has_optimizer: bool = True
    """False if only weights were asked for."""
    optimizer_is_hooks: bool = False
    """Whether the user's own code saves the optimizer."""


def record_models(
    models: list[LiveModel], paths: dict[str, str], skipped: set[str], writer: Writer, exporter: UnshardedExporter
) -> list[ModelRecord]:
    """Saves what we keep about each model beside its state, and returns its entry in the manifest."""
    exporter.describe([model for model in models if model.name in paths], writer)
    return [
        ModelRecord(name=m.name, trained=m.trained, path=paths.get(m.name), skipped=m.name in skipped, found=m.is_found)
        for m in models
    ]
