"""What a frontend has written, as the manifest records it."""

from dataclasses import dataclass, field
from typing import Literal, NotRequired, TypedDict

from accel_ckpt.store.manifest import ModelRecord, PartRecord
from accel_ckpt.training.backends.base import LiveModel
from accel_ckpt.training.save.unsharded import Export, UnshardedExporter
from accel_ckpt.training.staging.writer import Writer


class SaveInfo(TypedDict):
    """The manifest's fields that are known before anything is written."""

    step: int
    optimizer_steps: int
    world_size: int
    global_batch: int | None
    metrics: dict[str, float]
    layout: NotRequired[Literal["accelerate", "trainer"]]
    accumulation: NotRequired[int]
    epoch: NotRequired[int | None]
    samples: NotRequired[int | None]


@dataclass(frozen=True)
class SavedParts:
    """Only rank 0's counts."""

    models: list[ModelRecord]
    optimizers: list[PartRecord] = field(default_factory=list)
    schedulers: list[PartRecord] = field(default_factory=list)
    exports: list[Export] = field(default_factory=list)


def record_models(
    models: list[LiveModel], paths: dict[str, str], skipped: set[str], writer: Writer, exporter: UnshardedExporter
) -> list[ModelRecord]:
    """Saves what we keep about each model beside its state, and returns its entry in the manifest."""
    for model in models:
        backend, is_saved = model.backend, model.name not in skipped
        is_readable = backend.can_skip_frozen and not backend.is_rank_specific
        if is_readable and not (is_saved and (model.trained or backend.has_fsdp_files)):
            pieces = ((name, backend.own_piece(tensor)) for name, tensor in model.frozen_tensors().items())
            writer.fingerprint(model.name, pieces, is_saved)
    exporter.describe([model for model in models if model.name in paths], writer)
    return [
        ModelRecord(name=m.name, trained=m.trained, path=paths.get(m.name), skipped=m.name in skipped) for m in models
    ]
