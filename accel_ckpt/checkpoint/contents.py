"""Which models a folder or a file holds, by the names that the libraries give them."""

import re
from dataclasses import replace

from accel_ckpt.checkpoint.saved import SavedCheckpoint, SavedModel, open_folder
from accel_ckpt.errors import CheckpointError, UsageError, escape, first_few, unless_damaged
from accel_ckpt.formats.names import INDEX_SUFFIX, LATEST, LORA_STEM, SHARD_NUMBER, STOCK_FOLDER, TRAINER_STATE
from accel_ckpt.formats.rank_files.reader import roles_in
from accel_ckpt.formats.registry import READERS, is_part, model_keys
from accel_ckpt.formats.state_dict import indexed_files, is_index
from accel_ckpt.formats.text import read_text
from accel_ckpt.formats.zero.files import ZeroFiles, is_tag_folder
from accel_ckpt.location import Location
from accel_ckpt.store.folder import State, state_of
from accel_ckpt.store.run_folder import number_in

_WEIGHTS_NAMES = [
    f"{stem}.{ending}"
    for stem in ("model", "pytorch_model", "adapter_model", "diffusion_pytorch_model")
    for ending in ("safetensors.index.json", "safetensors", "bin.index.json", "bin")
]
LORA_NAMES = [f"{LORA_STEM}.safetensors", f"{LORA_STEM}.bin"]
_LORA = "lora"
"""The name of the model that is a checkpoint's own LoRA file."""
_NOT_WEIGHTS = re.compile(
    r"\..*|(optim|scheduler|sampler|scaler|rng_state|random_states|training_args|dl_state|rank\d).*"
)


def with_hooks_models(checkpoint: SavedCheckpoint) -> SavedCheckpoint:
    folder, models, files = checkpoint.folder, checkpoint.models, _written_by_hooks(checkpoint)
    if not (models or checkpoint.manifest) and (not files or len(_weights_files(folder)) == 1):
        for name in _lone_weights(folder):  # A hook's only file at the top is the checkpoint's model.
            models = {_LORA: SavedModel(_LORA, folder / name)} if name in LORA_NAMES else _models_at(folder / name)
    taken = {str(model.location) for model in models.values()}
    # A folder may have the name that `models=` gave to the shards beside it.
    places = {f"{name}/" if name in models else name: folder / file for name, file in files.items()}
    by_hooks = {name: SavedModel(name, file) for name, file in places.items() if str(file) not in taken}
    return replace(checkpoint, models=models, by_hooks=by_hooks)


def _written_by_hooks(checkpoint: SavedCheckpoint) -> dict[str, str]:
    """The weights file of each folder that a library's own save wrote, by the folder's name, and a LoRA at the top."""
    folder, manifest = checkpoint.folder, checkpoint.manifest
    if manifest:
        files = list(manifest.files)
    else:
        names = folder.names() if checkpoint.is_whole_folder and _is_accelerates(folder) else []
        folders = [name for name in names if not (name.startswith(".") or STOCK_FOLDER.fullmatch(name))]
        files = [*names, *(f"{name}/{below}" for name in folders for below in (folder / name).names())]
    if TRAINER_STATE in files:  # Trainer runs no hooks. Its folders are parts of its one model.
        return {}
    found = {_LORA: lora} if (lora := next((name for name in LORA_NAMES if name in files), None)) else {}
    for wanted in (*_WEIGHTS_NAMES, *LORA_NAMES):
        for file in (file for file in files if file.partition("/")[2] == wanted):
            found.setdefault(file.partition("/")[0], file)
    return dict(sorted(found.items()))


def _is_accelerates(folder: Location) -> bool:
    names = folder.names()
    return TRAINER_STATE not in names and any(name.startswith("random_states_") for name in names)


def open_exactly(folder: Location, whole_only: bool) -> SavedCheckpoint | None:
    """The checkpoint that this folder itself is, without looking for a run's below it."""
    if any(reader.detect(folder) for reader in READERS):
        return open_single(folder)
    checkpoint = open_folder(folder)
    return checkpoint if checkpoint.manifest else as_stock(folder, checkpoint, whole_only)


def as_stock(folder: Location, checkpoint: SavedCheckpoint, whole_only: bool) -> SavedCheckpoint | None:
    if any(model.location.is_dir() for model in checkpoint.models.values()):
        return checkpoint
    names = folder.names()
    if tags := [folder / name for name in names if not name.startswith(".") and is_tag_folder(folder / name)]:
        return _newest_tag(folder, tags, whole_only)
    if roles := roles_in(folder, names):
        return SavedCheckpoint(folder, {role: SavedModel(role, folder / role) for role in roles})
    for name in ("model_and_optim", "model"):  # Where OLMo-core and OLMo keep theirs.
        if name in names and any(map(is_part, (folder / name).names())):
            return replace(open_single(folder / name), folder=folder, is_whole_folder=True)
    if checkpoint.models:
        return checkpoint
    if _is_accelerates(folder) and not weights_file_in(folder):  # Then only a hook can have written weights.
        return checkpoint if _weights_files(folder) or _written_by_hooks(checkpoint) else None
    files = [name] if (name := weights_file_in(folder)) else _lone_weights(folder)
    optimizer = folder / "optimizer.pt" if "optimizer.pt" in names else None
    return SavedCheckpoint(folder, _models_at(folder / files[0], optimizer)) if files else None


def weights_file_in(folder: Location) -> str:
    """The file or index that `from_pretrained` would read, or ''."""
    names = folder.names()
    return next((name for name in _WEIGHTS_NAMES if name in names), "")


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
    """One model's own file or folder. A manifest beside it still vouches for it."""
    if state_of(location.parent) is State.COMPLETE:
        whole = open_folder(location.parent)
        if models := {name: model for name, model in whole.models.items() if model.location.name == location.name}:
            return replace(whole, models=models)
    folder = location if location.is_dir() else location.parent
    return SavedCheckpoint(folder, _models_at(location), is_whole_folder=False)


def _models_at(location: Location, optimizer: Location | None = None) -> dict[str, SavedModel]:
    """A file or folder may hold several, each under a key."""
    if len(keys := model_keys(location)) < 2:
        return {"model": SavedModel("model", location, optimizer)}
    return {key or "model": SavedModel(key or "model", location, key=key) for key in keys}


def index_naming(file: Location) -> Location | None:
    indexes = (file.parent / name for name in file.parent.names() if name.endswith(INDEX_SUFFIX) and name[0] != ".")
    if not re.search(rf"{SHARD_NUMBER}\.", file.name):
        return None
    return next((index for index in indexes if is_index(index) and file.name in indexed_files(index)), None)


def _newest_tag(folder: Location, tags: list[Location], whole_only: bool) -> SavedCheckpoint:
    latest = unless_damaged(lambda: read_text(folder / LATEST).strip())  # It only breaks ties.

    def age(tag: Location) -> tuple[int, bool]:
        is_plain = len(tags) == 1 or re.fullmatch(r"global_step\d+", tag.name)
        step = None if is_plain else unless_damaged(lambda: ZeroFiles(tag).model(0).step)
        return number_in(tag.name) if step is None else step, tag.name == latest

    models, notes = [SavedModel("model", tag) for tag in sorted(tags, key=age)], []
    for model in reversed(models):
        if not (whole_only and len(models) > 1 and model.problems()):
            break
        notes.append(passing_over(model.location))
    else:  # None is whole.
        model, notes = models[-1], []
    name = model.location.name
    if len(tags) > 1 or latest not in (name, None):
        aside = "" if latest in (name, None) else f" The file `latest` names '{escape(latest)[:80]}'."
        notes.append(f"Using the newest tag, {escape(name)}.{aside} Name another's folder to choose it.")
    return SavedCheckpoint(folder, {"model": model}, notes=notes)


def passing_over(folder: Location) -> str:
    return f"Passing over {escape(folder)}, which is not whole; `accel-ckpt verify` on it says why."
