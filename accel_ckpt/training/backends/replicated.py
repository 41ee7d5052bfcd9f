"""A model of which every rank has the whole: one process, or DDP."""

from pathlib import Path
from typing import Any

import safetensors.torch
from accelerate import utils as accelerate_utils

from accel_ckpt.checkpoint.saved import SavedModel, suffix
from accel_ckpt.training.backends.base import Backend
from accel_ckpt.training.staging.writer import Writer
from accel_ckpt.view import clean_names


class ReplicatedBackend(Backend):
    is_replicated = True

    @classmethod
    def claims(cls, held: Any, is_prepared: bool, accelerator: Any) -> bool:
        return True

    def save(self, writer: Writer, without_frozen: bool = False, **options: Any) -> str:
        """Takes `safe_serialization`, and the `state` and `position` that Accelerate's save hooks have left."""
        state = options["state"] if "state" in options else self.module.state_dict()
        ending, is_safe = suffix(options.get("position", self.model.position)), options.get("safe_serialization", True)
        name = f"model{ending}.safetensors" if is_safe else f"pytorch_model{ending}.bin"
        if writer.rank == 0:
            save = writer.save_tensors if is_safe else writer.save
            save(name, self.model.without_frozen(state) if without_frozen else state, not self.model.trained)
        return name

    def can_load_native(self, saved: SavedModel, world: int) -> bool:
        return saved.zero_shards is None

    def load_native(self, path: Path, lacks_frozen: bool = False, **options: Any) -> None:
        is_safe = path.suffix == ".safetensors"
        state = safetensors.torch.load_file(path) if is_safe else accelerate_utils.load(path, "cpu")
        saved = {clean: state[name] for name, clean in clean_names(state).items()}
        live = self.module.state_dict(keep_vars=True)
        clean = clean_names(live)
        by_tensor = {id(live[n]): saved[clean[n]] for n in live if clean[n] in saved}  # Tied names share one.
        named = {name: by_tensor[id(tensor)] for name, tensor in live.items() if id(tensor) in by_tensor}
        self.module.load_state_dict(named, **{**options, "strict": False})  # The names were compared beforehand.
