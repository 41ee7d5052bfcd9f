"""Finding a saved model's config and companions: in the checkpoint, in a folder, or on the Hub."""

import os
import re
from collections.abc import Iterable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from accel_ckpt.checkpoint.companions import (
    ADAPTER_CONFIG,
    CONFIG,
    RUN_PATTERNS,
    WEIGHTS_PATTERNS,
    Companions,
    combined,
    companions_in,
    has_weights,
    is_of_a_tokenizer,
    named_in,
)
from accel_ckpt.checkpoint.contents import weights_file_in
from accel_ckpt.checkpoint.saved import SavedCheckpoint, SavedModel
from accel_ckpt.errors import CheckpointError, DamageError, UnsupportedError, UsageError, escape, unless_damaged
from accel_ckpt.formats.names import SETTINGS_FILE, WEIGHTS_FILE
from accel_ckpt.formats.rank_files.reader import RankFilesReader
from accel_ckpt.formats.text import read_json
from accel_ckpt.location import LocalPath, Location, is_closed
from accel_ckpt.store.folder import COPY_MANIFEST, UNSHARDED, form_of
from accel_ckpt.store.model_info import ADAPTERS, FINGERPRINT, PARAMETERS, STORED_PLAN
from accel_ckpt.store.remote.addresses import Address, locate

_OTHER_FORMATS = ("onnx", "openvino", "coreml", "original")
"""Folders in which a repository on the Hub keeps the same model for other runtimes."""


class Configs(NamedTuple):
    model: dict[str, Any] | None
    """The model's config.json. For an adapter, that of its base."""
    adapters: dict[str, dict[str, Any]]
    files: dict[str, Location]
    """The model's companions, to be copied as they are."""
    places: list[Location]
    """The checkpoint's own folders that may hold a saved model. A config that the user gave is not among them."""
    files_of_base: dict[str, Location]
    """What the save recorded of an adapter's base. It belongs with a merged model, and not with the adapter."""
    left: list[str]
    """As in `Companions`."""


def find_configs(checkpoint: SavedCheckpoint, model: SavedModel, given: Address | None) -> Configs:
    """`given` is the user's `--config`, which takes precedence over what the checkpoint holds."""
    own_places = _places_of(checkpoint, model)
    places = list(own_places)
    found = companions_of(checkpoint, model)
    config_file = None
    if given is not None:
        source = config_source(given)
        if source.is_file() and source.name != ADAPTER_CONFIG:
            config_file = source
        places.insert(0, source.parent if source.is_file() else source)
        if source.is_dir() or _is_model_folder(source.parent):
            trained = {name: file for name, file in found.files.items() if has_weights(name)}
            beside_config = companions_in(places[0], {str(source)})
            found.files = combined(beside_config.files, found.files) | trained
            found.left += [name for name in beside_config.left if not has_weights(name)]
    config_file = config_file or next((place / CONFIG for place in places if (place / CONFIG).is_file()), None)
    config = read_json(config_file) if config_file else None
    of_base: dict[str, Location] = {}
    if model.info:
        base = model.info / "base"
        of_base = companions_in(base, {str(base / ADAPTERS)}, saved=saved_in(checkpoint)).files
    adapters: dict[str, dict[str, Any]] = next(filter(None, map(_adapters_in, places)), {})
    left = [name for name in dict.fromkeys(found.left) if has_weights(name) or name not in found.files]
    return Configs(config, adapters, found.files, own_places, of_base, left)


def saved_in(checkpoint: SavedCheckpoint) -> set[str]:
    """The paths of the files that the manifests of the checkpoint and of its unsharded copy list."""
    if checkpoint.manifest is None:
        return set()
    from accel_ckpt.store.manifest import SidecarManifest  # A stock checkpoint need not pay for pydantic.

    names, file = set(checkpoint.manifest.files), checkpoint.folder / COPY_MANIFEST
    if file.is_file() and (of_copy := unless_damaged(partial(SidecarManifest.read, file))):
        names.update(of_copy.files)
    return {str(checkpoint.folder / name) for name in names}


def _places_of(checkpoint: SavedCheckpoint, model: SavedModel) -> list[Location]:
    """The checkpoint's folders that may hold the model's config and companions, the best first."""
    folder = checkpoint.folder
    places = [folder / UNSHARDED / model.name, folder / model.name, folder]
    if isinstance(model.reader, RankFilesReader):
        places[:0] = [model.location / "lora_adapter", model.location / "huggingface"]
    if model.info:
        places[:0] = [model.info, model.info / "base"]
    if not checkpoint.is_whole_folder and model.location.is_dir():
        places.append(folder.parent)
    return places


def companions_of(checkpoint: SavedCheckpoint, model: SavedModel) -> Companions:
    """The model's companions, from all of the checkpoint's folders that may hold some."""
    folder, manifest, places = checkpoint.folder, checkpoint.manifest, _places_of(checkpoint, model)
    skipped = [*places, *(folder / name for name in checkpoint.all_models)]
    for saved in checkpoint.all_models.values():
        skipped += filter(None, (saved.location, saved.optimizer))
    if model.info:
        skipped += [model.info / name for name in (PARAMETERS, FINGERPRINT, STORED_PLAN)]
        del places[1]  # The files in `base/` are those of an adapter's base.
    is_beside_trainers = manifest and manifest.layout == "trainer" and manifest.models[0].name != model.name
    found = Companions()
    model_bytes, written = cache(partial(_bytes_of, model)), saved_in(checkpoint)
    for place in filter(_is_model_folder, places):
        here = companions_in(place, set(map(str, skipped)), model_bytes, written)
        if is_beside_trainers and place is folder:  # The rest of it belongs to Trainer's own model.
            here = Companions({name: file for name, file in here.files.items() if is_of_a_tokenizer(name)})
        found = Companions(combined(found.files, here.files), found.left + here.left)
    return found


def _bytes_of(model: SavedModel) -> int:
    try:
        return sum(tensor.nbytes for tensor in model.view().weights.values())
    except (DamageError, UnsupportedError):  # `recover` still wants its configs, and reports the cause.
        return 0


def _is_model_folder(folder: Location) -> bool:
    """Whether the folder's files belong to a model. A lone weights file or config may lie among unrelated ones."""
    names = folder.names()
    if any(SETTINGS_FILE.fullmatch(name) for name in names if name != CONFIG) or (names and form_of(folder)):
        return True
    return CONFIG in names and bool(weights_file_in(folder) or "auto_map" in read_json(folder / CONFIG))


def _adapters_in(place: Location) -> dict[str, dict[str, Any]]:
    """PEFT keeps the adapter named `default` at the top, and each other one in a folder of its name."""
    names = [name for name in place.names() if not is_closed(place / name)]
    files = {"default": place / ADAPTER_CONFIG} | {name: place / name / ADAPTER_CONFIG for name in names}
    return {name: read_json(file) for name, file in files.items() if file.is_file()}


def config_source(given: Address) -> Location:
    """A folder with a config, or a config file. A name that is no path is fetched from the Hub."""
    path = locate(given)
    if path.is_file() or (path / CONFIG).is_file() or (path / ADAPTER_CONFIG).is_file():
        return path
    if path.is_dir() or not is_hub_name(os.fspath(given)):
        raise UsageError(f"There is no {CONFIG} in {escape(path)}. Give a model's folder or its name on the Hub.")
    return companions_from_hub(os.fspath(given))


def is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name))


def folder_at_hand(name: str) -> Path | None:
    """The local folder of this name, or the model's in the Hub's cache, if it has a config. Nothing is fetched."""
    file: object = str(Path(name, CONFIG))
    if not Path(name).is_dir() and is_hub_name(name):
        from huggingface_hub import try_to_load_from_cache

        file = try_to_load_from_cache(name, CONFIG)
    return Path(file).parent if name and isinstance(file, str) and Path(file).is_file() else None


def companions_from_hub(name: str, revision: str | None = None) -> Location:
    """Downloads a model's config and companions, and returns their folder in the Hub's cache."""
    folder = from_hub(name, revision)
    named = named_in(folder)
    wanted = [f"{part}/*" for part in folder.names() if part in named and (folder / part).is_dir()]
    wanted += [file for file in sorted(named) if has_weights(file) and not WEIGHTS_FILE.fullmatch(file)]
    return from_hub(name, revision, wanted) if wanted else folder


def from_hub(name: str, revision: str | None = None, only: Iterable[str] = ()) -> Location:
    """Downloads the files that match `only`, or else all that hold no weights. Returns their folder in the cache."""
    from huggingface_hub import snapshot_download

    unwanted = [*WEIGHTS_PATTERNS, *(f"{folder}/*" for folder in (*RUN_PATTERNS, *_OTHER_FORMATS))]
    try:
        if only:
            return LocalPath(snapshot_download(name, revision=revision, allow_patterns=list(only)))
        return LocalPath(snapshot_download(name, revision=revision, ignore_patterns=unwanted))
    except Exception as error:  # The Hub's client raises those of whichever HTTP library it uses.
        reason = str(error).strip().partition("\n")[0]
        raise CheckpointError(
            f"'{escape(name)}' is not a local folder, and could not be fetched from the Hub: {escape(reason)}"
        ) from error
