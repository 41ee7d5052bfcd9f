"""Finding a saved model's config and tokenizer files: in the checkpoint, in a folder, or on the Hub."""

import fnmatch
import os
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from accel_ckpt.checkpoint.saved import SavedCheckpoint, SavedModel
from accel_ckpt.errors import CheckpointError, UsageError, escape
from accel_ckpt.formats import limits
from accel_ckpt.formats.rank_files.reader import RankFilesReader
from accel_ckpt.formats.text import read_json
from accel_ckpt.location import LocalPath, Location, is_closed
from accel_ckpt.store.folder import UNSHARDED
from accel_ckpt.store.remote.addresses import Address, locate

CONFIG, ADAPTER_CONFIG, TOKENIZER_CONFIG = "config.json", "adapter_config.json", "tokenizer_config.json"
_COMPANIONS = [
    *"generation_config.json tokenizer* special_tokens_map.json added_tokens.json vocab.* merges.txt".split(),
    *"spiece.model sentencepiece*.model spm.model *.spm *.tiktoken tekken.json normalizer.json bpe.codes".split(),
    *"chat_template.* *processor_config.json".split(),
]
REMOTE_CODE = ["configuration_*.py", "modeling_*.py", "tokenization_*.py", "*processing_*.py"]


class Configs(NamedTuple):
    model: dict[str, Any] | None
    """For an adapter, its base's."""
    adapters: dict[str, dict[str, Any]]
    files: dict[str, bytes]
    """Tokenizer files and the like, to be copied as they are."""
    places: list[Location]
    """The checkpoint's own folders that may hold a saved model. A config that the user gave is not among them."""


def find_configs(checkpoint: SavedCheckpoint, model: SavedModel, given: Address | None) -> Configs:
    folder = checkpoint.folder
    places = [folder / UNSHARDED / model.name, folder / model.name, folder]
    if isinstance(model.reader, RankFilesReader):
        places[:0] = [model.location / "lora_adapter", model.location / "huggingface"]
    if model.info:
        places[:0] = [model.info, model.info / "base"]
    if not checkpoint.is_whole_folder and model.location.is_dir():
        places.append(folder.parent)
    named_file, own = None, list(places)
    if given is not None:
        source = config_source(given)
        named_file = source if source.is_file() and source.name != ADAPTER_CONFIG else None
        places.insert(0, source.parent if source.is_file() else source)
    config_file = named_file or next((place / CONFIG for place in places if (place / CONFIG).is_file()), None)
    config = read_json(config_file) if config_file else None
    return Configs(config, next(filter(None, map(_adapters_in, places)), {}), companions_in(places, config), own)


def companions_in(places: list[Location], config: dict[str, Any] | None) -> dict[str, bytes]:
    """Tokenizer files and the like. The first place that has one counts."""
    patterns = _COMPANIONS + (REMOTE_CODE if config and "auto_map" in config else [])
    files: dict[str, bytes] = {}
    for place in places:
        names = [name for name in place.names() if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)]
        if TOKENIZER_CONFIG in files:  # Two tokenizers' files must not be mixed.
            names = [name for name in names if name == "generation_config.json"]
        files = {name: _content(place / name) for name in names if (place / name).is_file()} | files
    return files


def is_companion(name: str) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in _COMPANIONS + REMOTE_CODE)


def _adapters_in(place: Location) -> dict[str, dict[str, Any]]:
    """PEFT keeps the adapter named `default` at the top, and each other one in a folder of its name."""
    names = [name for name in place.names() if not is_closed(place / name)]
    files = {"default": place / ADAPTER_CONFIG} | {name: place / name / ADAPTER_CONFIG for name in names}
    return {name: read_json(file) for name, file in files.items() if file.is_file()}


def _content(file: Location) -> bytes:
    limits.enforce(file, "bytes in a tokenizer's file", file.size(), limits.METADATA_BYTES)
    return file.read(0, file.size())


def config_source(given: Address) -> Location:
    """A folder with a config, or a config file. A name that is no path is fetched from the Hub."""
    path = locate(given)
    if path.is_file() or (path / CONFIG).is_file() or (path / ADAPTER_CONFIG).is_file():
        return path
    if path.is_dir() or not is_hub_name(os.fspath(given)):
        raise UsageError(f"There is no {CONFIG} in {escape(given)}. Give a model's folder or its name on the Hub.")
    return from_hub(os.fspath(given))


def is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name))


def from_hub(name: str, revision: str | None = None, further: Iterable[str] = ()) -> Location:
    """The folder in the Hub's cache, with the model's configs, its tokenizer and the files that match `further`."""
    from huggingface_hub import snapshot_download

    try:
        wanted = [CONFIG, ADAPTER_CONFIG, *_COMPANIONS, *further]
        return LocalPath(snapshot_download(name, revision=revision, allow_patterns=wanted))
    except Exception as error:  # The Hub's client raises those of whichever HTTP library it uses.
        reason = str(error).strip().partition("\n")[0]
        raise CheckpointError(
            f"'{escape(name)}' is not a local folder, and could not be fetched from the Hub: {escape(reason)}"
        ) from error
