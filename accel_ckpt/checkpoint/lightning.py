"""What a Lightning checkpoint says of its run."""

from pathlib import PurePosixPath
from typing import Any

from accel_ckpt.checkpoint.contents import open_exactly
from accel_ckpt.errors import as_damage
from accel_ckpt.formats.torch_archive.read import read_torch_file
from accel_ckpt.location import Location

_BESIDE_FSDP_SHARDS = "meta.pt"


def recorded_best(checkpoint: Location) -> set[str]:
    """The name of the best checkpoint so far, for each `ModelCheckpoint` that monitors a metric."""
    with as_damage("a Lightning checkpoint", checkpoint):
        callbacks = _state_of(checkpoint).get("callbacks") or {}
        monitoring = (state for state in callbacks.values() if isinstance(state, dict) and state.get("monitor"))
        return {PurePosixPath(state["best_model_path"]).name for state in monitoring if state.get("best_model_path")}


def _state_of(checkpoint: Location) -> dict[str, Any]:
    for file in (checkpoint, checkpoint / _BESIDE_FSDP_SHARDS):
        if file.is_file():
            return dict(read_torch_file(file).value)
    if found := open_exactly(checkpoint):
        for model in found.models.values():
            if model.zero_shards:
                return model.zero_shards.model_state
    return {}
