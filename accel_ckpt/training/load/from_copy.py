"""Loading a model from its unsharded copy, where the user's own export has replaced its file."""

from functools import reduce
from pathlib import Path

import torch

from accel_ckpt.checkpoint.contents import weights_file_in
from accel_ckpt.checkpoint.saved import SavedModel
from accel_ckpt.location import LocalPath
from accel_ckpt.training.backends.base import LiveModel
from accel_ckpt.training.load import reshard


def load_from_copy(model: LiveModel, folder: Path, is_exported: bool) -> None:
    if is_exported:  # Only transformers can undo what its `save_pretrained` has renamed and split.
        dtypes = {tensor.dtype for tensor in model.tensors.values() if tensor.is_floating_point()}
        loaded = type(model.bare).from_pretrained(folder, dtype=reduce(torch.promote_types, dtypes))
        model.bare.load_state_dict(loaded.state_dict(), strict=False)
        return
    view = SavedModel(model.name, LocalPath(folder / weights_file_in(LocalPath(folder)))).view()
    weights = model.backend.weights().items()
    reshard.read_weights(model, view, {name: w.span for name, w in weights if w.span and model.find(view, name)})
