"""From whatever path people give to the checkpoint that they mean."""

import re
from dataclasses import replace

from accel_ckpt.checkpoint.checks import check_completeness
from accel_ckpt.checkpoint.saved import SavedCheckpoint, SavedModel, open_folder, positioned_models
from accel_ckpt.errors import CheckpointError, DamageError, UsageError, escape, first_few, unless_damaged
from accel_ckpt.formats.names import INDEX_SUFFIX, LATEST, LORA_STEM, SHARD_NUMBER, STOCK_FOLDER, TRAINER_STATE
from accel_ckpt.formats.rank_files.reader import roles_in
from accel_ckpt.formats.registry import READERS, is_part, model_keys
from accel_ckpt.formats.state_dict import indexed_files, is_index
from accel_ckpt.formats.text import read_text
from accel_ckpt.formats.zero.files import ZeroFiles, is_tag_folder
from accel_ckpt.location import Location
from accel_ckpt.store.folder import COPY_MANIFEST, MANIFEST, State, state_of
from accel_ckpt.store.remote.addresses import Address, locate
from accel_ckpt.store.retention import last_healthy
from accel_ckpt.store.run_folder import NAMED_AUTOMATICALLY, RunEntry, find_run, number_in

_STANDS_FOR_ITS_FOLDER = re.compile(
    rf"(layer|expp_rank)_\d+.*\.pt|(adapter_)?config\.json|{LATEST}|{re.escape(TRAINER_STATE)}"
    rf"|{re.escape(MANIFEST)}|{re.escape(COPY_MANIFEST)}"
)
_WEIGHTS_NAMES = [
    f"{stem}.{ending}"
    for stem in ("model", "pytorch_model", "adapter_model", "diffusion_pytorch_model")
    for ending in ("safetensors.index.json", "safetensors", "bin.index.json", "bin")
]
_LORA_NAMES = [f"{LORA_STEM}.safetensors", f"{LORA_STEM}.bin"]
_LORA = "lora"
"""The name of the model that is a checkpoint's own LoRA file."""
_NOT_WEIGHTS = re.compile(
    r"\..*|(optim|scheduler|sampler|scaler|rng_state|random_states|training_args|dl_state|rank\d).*"
)


def find_checkpoint(
    source: Address | Location, tag: str | None = None, whole_only: bool = True, despite_manifest: bool = False
) -> SavedCheckpoint:
    """With `whole_only`, passes over those in a run that stock tools left half-written, and notes it.

    With `despite_manifest`, a folder whose manifest is damaged is taken for a stock one.
    """
    location = source if isinstance(source, Location) else locate(source)
    if location.is_file():
        if not (is_part(location.name) or _STANDS_FOR_ITS_FOLDER.fullmatch(location.name)):
            return _single(_index_naming(location) or location).leased()
        location = location.parent
    elif not location.is_dir():
        raise UsageError(f"{escape(location)} does not exist. Give a checkpoint, a run's folder or a weights file.")
    if tag is not None:
        if not (location / tag).is_dir():
            tags = [name for name in location.names() if is_tag_folder(location / name)]
            raise UsageError(f"{escape(location)} has no tag '{escape(tag)}'. It has: {first_few(tags, 20) or 'none'}.")
        location = location / tag
    try:
        found = _newest(location, whole_only) if _is_run(location) else None
        found = found or open_exactly(location, whole_only) or _newest(location, whole_only)
    except DamageError as error:
        if not (despite_manifest and error.problems[0].file.endswith(MANIFEST)):
            raise
        found = _as_stock(location, SavedCheckpoint(location, positioned_models(location)), whole_only)
    if found is None:
        raise CheckpointError(
            f"{escape(location)} holds no checkpoint: no DeepSpeed shards, .distcp files or weights, "
            "and no finished checkpoint folder. Check the path."
        )
    names_one_model = any(reader.detect(location) for reader in READERS)
    return (found if names_one_model else _with_hooks_models(found)).leased()


def _with_hooks_models(checkpoint: SavedCheckpoint) -> SavedCheckpoint:
    folder, models, files = checkpoint.folder, checkpoint.models, _written_by_hooks(checkpoint)
    if not (models or checkpoint.manifest) and (not files or len(_weights_files(folder)) == 1):
        for name in _lone_weights(folder):  # A hook's only file at the top is the checkpoint's model.
            models = {_LORA: SavedModel(_LORA, folder / name)} if name in _LORA_NAMES else _models_at(folder / name)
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
    found = {_LORA: lora} if (lora := next((name for name in _LORA_NAMES if name in files), None)) else {}
    for wanted in (*_WEIGHTS_NAMES, *_LORA_NAMES):
        for file in (file for file in files if file.partition("/")[2] == wanted):
            found.setdefault(file.partition("/")[0], file)
    return dict(sorted(found.items()))


def _is_accelerates(folder: Location) -> bool:
    names = folder.names()
    return TRAINER_STATE not in names and any(name.startswith("random_states_") for name in names)


def _is_run(folder: Location) -> bool:
    """A run's folder often holds a final model too, which is meant only if its file is named."""
    if MANIFEST in (names := folder.names()):
        return False
    if any(map(NAMED_AUTOMATICALLY.fullmatch, names)):
        return True
    numbered = (folder / name for name in names if re.fullmatch(r"[^.]*\d|checkpoint", name))
    return state_of(folder) is None and any(not is_tag_folder(below) and state_of(below) for below in numbered)


def open_exactly(folder: Location, whole_only: bool) -> SavedCheckpoint | None:
    """The checkpoint that this folder itself is, without looking for a run's below it."""
    if any(reader.detect(folder) for reader in READERS):
        return _single(folder)
    checkpoint = open_folder(folder)
    return checkpoint if checkpoint.manifest else _as_stock(folder, checkpoint, whole_only)


def _as_stock(folder: Location, checkpoint: SavedCheckpoint, whole_only: bool) -> SavedCheckpoint | None:
    if any(model.location.is_dir() for model in checkpoint.models.values()):
        return checkpoint
    names = folder.names()
    if tags := [folder / name for name in names if not name.startswith(".") and is_tag_folder(folder / name)]:
        return _newest_tag(folder, tags, whole_only)
    if roles := roles_in(folder, names):
        return SavedCheckpoint(folder, {role: SavedModel(role, folder / role) for role in roles})
    for name in ("model_and_optim", "model"):  # Where OLMo-core and OLMo keep theirs.
        if name in names and any(map(is_part, (folder / name).names())):
            return replace(_single(folder / name), folder=folder, is_whole_folder=True)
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


def _single(location: Location) -> SavedCheckpoint:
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


def _index_naming(file: Location) -> Location | None:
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
        notes.append(_passing_over(model.location))
    else:  # None is whole.
        model, notes = models[-1], []
    name = model.location.name
    if len(tags) > 1 or latest not in (name, None):
        aside = "" if latest in (name, None) else f" The file `latest` names '{escape(latest)[:80]}'."
        notes.append(f"Using the newest tag, {escape(name)}.{aside} Name another's folder to choose it.")
    return SavedCheckpoint(folder, {"model": model}, notes=notes)


def _newest(run: Location, whole_only: bool) -> SavedCheckpoint | None:
    entries = find_run(run)
    if not (usable := [entry for entry in entries if entry.state is not State.INCOMPLETE]):
        return None
    usable, notes = _on_the_line(run, usable, takes_diverged=not whole_only)
    for entry in reversed(usable):
        found = open_exactly(entry.folder, whole_only)
        if found and (entry is usable[0] or not whole_only or not check_completeness(found)):
            found.notes[:0] = [*notes, f"Using the newest complete checkpoint, {escape(entry.folder)}."]
            return found
        if not whole_only:
            return open_folder(entry.folder)
        notes.append(_passing_over(entry.folder))
    return None


def _on_the_line(run: Location, entries: list[RunEntry], takes_diverged: bool) -> tuple[list[RunEntry], list[str]]:
    """Those that a resume would consider, and a note on any newer ones that had diverged."""
    if not any(entry.manifest for entry in entries) and not any(".accel_ckpt.line." in name for name in run.names()):
        return entries, []  # A stock run need not pay for pydantic's import.
    from accel_ckpt.store.lineage import line_in

    entries = list(filter(line_in(run, entries).holds, entries))
    if takes_diverged or (healthy := last_healthy(entries)) is None:
        return entries, []
    end = entries.index(healthy) + 1
    return entries[:end], [f"Passing over {first_few(e.folder.name for e in entries[end:])}: the run had diverged."]


def _passing_over(folder: Location) -> str:
    return f"Passing over {escape(folder)}, which is not whole; `accel-ckpt verify` on it says why."
