"""Which models a folder or a file holds, by the names that the libraries give them."""

import re
from dataclasses import replace

from accel_ckpt.checkpoint.saved import SavedCheckpoint, SavedModel, open_folder, positioned_models
from accel_ckpt.errors import CheckpointError, UsageError, escape, first_few, unless_damaged
from accel_ckpt.formats.names import (
    INDEX_SUFFIX,
    LATEST,
    LORA_STEM,
    SHARD_NUMBER,
    STOCK_FOLDER,
    TRAINER_STATE,
    WEIGHTS_NAMES,
)
from accel_ckpt.formats.rank_files.reader import roles_in
from accel_ckpt.formats.registry import READERS, is_part, model_keys
from accel_ckpt.formats.state_dict import indexed_files
from accel_ckpt.formats.text import read_text
from accel_ckpt.formats.zero.files import is_tag_folder
from accel_ckpt.location import Location, is_closed
from accel_ckpt.store.folder import Form, form_of
from accel_ckpt.store.run_folder import number_in

LORA_NAMES = [f"{LORA_STEM}.safetensors", f"{LORA_STEM}.bin"]
_LORA = "lora"
"""The name of the model that is a checkpoint's own LoRA file."""
_NOT_WEIGHTS = re.compile(
    r"\..*|(optim|scheduler|sampler|scaler|rng_state|random_states|training_args|dl_state|rank\d).*"
)


def with_hooks_models(checkpoint: SavedCheckpoint) -> SavedCheckpoint:
    """The checkpoint with `by_hooks` filled in: the models that Accelerate's save hooks wrote into it."""
    folder, models = checkpoint.folder, checkpoint.models
    files = _written_by_hooks(checkpoint)
    if not (models or checkpoint.manifest) and (not files or len(_weights_files(folder)) == 1):
        for name in _lone_weights(folder):  # A hook's only file at the top is the checkpoint's model.
            models = {_LORA: SavedModel(_LORA, folder / name)} if name in LORA_NAMES else _models_at(folder / name)
    taken = {str(model.location) for model in models.values()}
    by_hooks = {}
    for name, file in files.items():
        if name in models:  # A folder may have the name that `models=` gave to the shards beside it.
            name = f"{name}/"
        if str(folder / file) not in taken:
            by_hooks[name] = SavedModel(name, folder / file)
    return replace(checkpoint, models=models, by_hooks=by_hooks)


def _written_by_hooks(checkpoint: SavedCheckpoint) -> dict[str, str]:
    """The weights file of each folder that a library's own save wrote, by the folder's name, and a LoRA at the top."""
    folder, manifest = checkpoint.folder, checkpoint.manifest
    if manifest:
        files = list(manifest.files)
    else:
        names = _open_names(folder) if checkpoint.is_whole_folder and _is_from_accelerate(folder) else []
        folders = [name for name in names if not (name.startswith(".") or STOCK_FOLDER.fullmatch(name))]
        files = [*names, *(f"{name}/{below}" for name in folders for below in (folder / name).names())]
    if TRAINER_STATE in files:  # Trainer runs no hooks. Its folders are parts of its one model.
        return {}
    found: dict[str, str] = {}
    for name in LORA_NAMES:
        if name in files:
            found.setdefault(_LORA, name)
    for wanted in (*WEIGHTS_NAMES, *LORA_NAMES):
        for file in files:
            top, _, below = file.partition("/")
            if below == wanted:
                found.setdefault(top, file)
    return dict(sorted(found.items()))


def _open_names(folder: Location) -> list[str]:
    """The entries, less unreadable folders that someone added. One that the save wrote stays, to be reported."""
    return [name for name in folder.names() if STOCK_FOLDER.fullmatch(name) or not is_closed(folder / name)]


def _is_from_accelerate(folder: Location) -> bool:
    names = folder.names()
    return TRAINER_STATE not in names and any(name.startswith("random_states_") for name in names)


def open_exactly(folder: Location) -> SavedCheckpoint | None:
    """The checkpoint that this folder or file itself is, without looking for a run's below it."""
    is_one_model = folder.is_file() or any(reader.detect(folder) for reader in READERS)
    if is_one_model and (folder.is_file() or form_of(folder) in (None, Form.STOCK)):  # Else it is a tag of ours.
        return open_single(folder)
    checkpoint = open_folder(folder)
    if checkpoint.manifest:
        return checkpoint
    return open_single(folder) if is_one_model else _as_stock(folder, checkpoint)


def open_as_stock(folder: Location) -> SavedCheckpoint | None:
    """Opens a folder by its files' names alone, whatever its manifest says and however damaged that is."""
    if is_tag_folder(folder):
        return SavedCheckpoint(folder, _models_at(folder), is_whole_folder=False)
    return _as_stock(folder, SavedCheckpoint(folder, positioned_models(folder)))


def _as_stock(folder: Location, checkpoint: SavedCheckpoint) -> SavedCheckpoint | None:
    if any(model.location.is_dir() for model in checkpoint.models.values()):
        return checkpoint
    names = folder.names()
    if tags := tags_in(folder):
        latest = latest_tag(folder)
        tag = max(tags, key=lambda name: (name == latest, number_in(name)))
        return SavedCheckpoint(folder, {"model": SavedModel("model", folder / tag)})
    if roles := roles_in(folder, names):
        return SavedCheckpoint(folder, {role: SavedModel(role, folder / role) for role in roles})
    for name in ("model_and_optim", "model"):  # Where OLMo-core and OLMo keep theirs.
        if name in names and any(map(is_part, (folder / name).names())):
            return replace(open_single(folder / name), folder=folder, is_whole_folder=True)
    if checkpoint.models:
        return checkpoint
    if _is_from_accelerate(folder) and not weights_file_in(folder):  # Then only a hook can have written weights.
        return checkpoint if _weights_files(folder) or _written_by_hooks(checkpoint) else None
    name = weights_file_in(folder)
    files = [name] if name else _lone_weights(folder)
    optimizer = folder / "optimizer.pt" if "optimizer.pt" in names else None
    return SavedCheckpoint(folder, _models_at(folder / files[0], optimizer)) if files else None


def weights_file_in(folder: Location) -> str:
    """The file or index that `from_pretrained` would read, or ''."""
    names = folder.names()
    return next((name for name in WEIGHTS_NAMES if name in names), "")


def _weights_files(folder: Location) -> list[str]:
    names = [name for name in folder.names() if not _NOT_WEIGHTS.fullmatch(name)]
    found = [name for name in names if name.endswith(INDEX_SUFFIX)]
    return found or [name for name in names if any(name.endswith(reader.SUFFIXES) for reader in READERS)]


def _lone_weights(folder: Location) -> list[str]:
    found = _weights_files(folder)
    if shards := [name for name in found if re.search(rf"{SHARD_NUMBER}\.", name)]:
        held = first_few(shards, 2)
        raise CheckpointError(f"{escape(folder)} holds {held}, but their index.json is missing. Fetch it too.")
    if len(found) > 1:
        raise UsageError(f"{escape(folder)} holds several weights files: {first_few(found)}. Name one.")
    return found


def open_single(location: Location) -> SavedCheckpoint:
    """Opens one model's own file or folder. A manifest beside it is still used to check it."""
    if form_of(location.parent) is Form.COMPLETE:
        whole = open_folder(location.parent)
        if models := {name: model for name, model in whole.models.items() if model.location.name == location.name}:
            return replace(whole, models=models)
    folder = location if location.is_dir() else location.parent
    return SavedCheckpoint(folder, _models_at(location), is_whole_folder=False)


def _models_at(location: Location, optimizer: Location | None = None) -> dict[str, SavedModel]:
    """The models in one file or folder. It may hold several, each under a key."""
    if len(keys := model_keys(location)) < 2:
        return {"model": SavedModel("model", location, optimizer)}
    return {key or "model": SavedModel(key or "model", location, key=key) for key in keys}


def index_naming(file: Location) -> Location | None:
    """The index beside a shard, such as model-00001-of-00004.safetensors, that lists it."""
    if not re.search(rf"{SHARD_NUMBER}\.", file.name):
        return None
    for name in file.parent.names():
        index = file.parent / name
        if name.endswith(INDEX_SUFFIX) and not name.startswith(".") and file.name in indexed_files(index):
            return index
    return None


def tags_in(folder: Location) -> list[str]:
    return [name for name in _open_names(folder) if not name.startswith(".") and is_tag_folder(folder / name)]


def latest_tag(folder: Location) -> str | None:
    """The tag that DeepSpeed's own loader would take."""
    if LATEST not in folder.names() or not (folder / LATEST).is_file():  # A tag may have that name too.
        return None
    return unless_damaged(lambda: read_text(folder / LATEST).strip())
