"""Loading a model from weights in its library's format, such as its unsharded copy."""

from functools import reduce
from pathlib import Path

import torch

from accel_ckpt.checkpoint.saved import SavedModel
from accel_ckpt.location import LocalPath
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.load import reshard


def load_by_from_pretrained(model: LiveModel, folder: Path) -> None:
    """Only transformers can undo what its `save_pretrained` has renamed and split."""
    dtypes = {tensor.dtype for tensor in model.tensors.values() if tensor.is_floating_point()}
    widest = reduce(torch.promote_types, dtypes)  # It casts all to one type, which must round none.
    model.bare.load_state_dict(type(model.bare).from_pretrained(folder, dtype=widest).state_dict(), strict=False)


def load_from_copy(model: LiveModel, file: Path, is_exported: bool) -> None:
    if is_exported:
        load_by_from_pretrained(model, file.parent)
        return
    view = SavedModel(model.name, LocalPath(file)).view()
    weights = model.backend.weights().items()
    reshard.read_weights(model, view, {name: w.span for name, w in weights if w.span})
