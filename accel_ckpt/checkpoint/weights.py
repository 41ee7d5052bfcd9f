"""Whether a checkpoint has weights that can be read, whatever else has become of it."""

from collections.abc import Iterator

from accel_ckpt.checkpoint import checks
from accel_ckpt.checkpoint.contents import open_as_stock, open_exactly, weights_file_in, with_hooks_models
from accel_ckpt.checkpoint.saved import SavedModel
from accel_ckpt.errors import CheckpointError, DamageError, Kind, damaged
from accel_ckpt.formats.names import SETTINGS_FILE, WEIGHTS_FILE
from accel_ckpt.location import Location
from accel_ckpt.store.folder import OF_A_SAVE, UNSHARDED

_NOTES = (".json", ".jsonl", ".txt", ".md")


def has_readable_weights(folder: Location, in_a_copy: bool = True) -> bool:
    """Judged by headers alone. What we cannot judge counts as readable. `in_a_copy` includes unsharded copies."""
    try:
        return any(map(_is_readable, _models_in(folder, in_a_copy)))
    except CheckpointError as error:
        return not isinstance(error, DamageError)


def require_some_weights(folder: Location) -> None:
    """Raises if a stock checkpoint has no weights. An unknown file may be a model that a hook saved, and so passes."""
    names = (name for name in folder.names() if not name.startswith(".") and name != UNSHARDED)
    is_all_known = all(OF_A_SAVE.fullmatch(n) or SETTINGS_FILE.fullmatch(n) or n.endswith(_NOTES) for n in names)
    if is_all_known and not has_readable_weights(folder, in_a_copy=False):
        raise damaged(folder / "model.safetensors", "is missing, and so is any other weights file", kind=Kind.MISSING)


def holds_values(file: Location) -> bool:
    """Whether a weights file has values. Under ZeRO-3, a stock save can leave a file of empty tensors."""
    view = SavedModel("model", file).view()
    return bool(view.weights) and not checks.emptied_by_zero3(file, view)


def _models_in(folder: Location, in_a_copy: bool) -> Iterator[SavedModel]:
    """Unsharded files come first. They need no manifest, and may be the user's own export."""
    names = folder.names()
    places = [folder, *(folder / name for name in names)]
    if in_a_copy:
        places += [folder / UNSHARDED / name for name in (folder / UNSHARDED).names()]
    for place in places:
        if file := weights_file_in(place):
            yield SavedModel("model", place / file)
    found = open_exactly(folder) if folder.is_file() else open_as_stock(folder)
    if found:
        yield from with_hooks_models(found).all_models.values()


def _is_readable(model: SavedModel) -> bool:
    try:
        if WEIGHTS_FILE.fullmatch(model.location.name):
            return holds_values(model.location)
        shards = model.zero_shards
        if shards and shards.has_model_file and not shards.is_partitioned and shards.model_state["module"]:
            return True  # Below stage 3, the model's file has all the weights.
        return not model.problems() and bool(model.view().weights)
    except DamageError:
        return False
