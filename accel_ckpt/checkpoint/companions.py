"""A model's companions: the files beside its weights that each export copies, such as its tokenizer and its code.

People keep secrets and data beside a model, and exports get published. So a file is a companion only if something shows
that it is the model's: a library knows its name, the model's configs or code name it, a save wrote it, or it came from
the Hub. Training state, other copies of the weights and private files never are.
"""

import fnmatch
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from accel_ckpt.errors import unless_damaged
from accel_ckpt.formats.names import FOR_RESUMING, INDEX_SUFFIX, SETTINGS_FILE, SHARD_NUMBER, WEIGHTS_FILE
from accel_ckpt.formats.registry import is_part
from accel_ckpt.formats.text import read_json, read_text
from accel_ckpt.location import LocalPath, Location, is_closed
from accel_ckpt.store.folder import OF_A_SAVE, TRAINERS_MARK, UNSHARDED, form_of
from accel_ckpt.store.run_folder import DAMAGED, SAVE_FILE

CONFIG, ADAPTER_CONFIG, TOKENIZER_CONFIG = "config.json", "adapter_config.json", "tokenizer_config.json"
MODULES, MODEL_CARD = "modules.json", "README.md"
WHY_LEFT = "Unknown files, further weights and links may be private or outdated. Copy any that the model needs."

_PART_PATTERNS = [f"*.{suffix}" for suffix in "safetensors bin pt pth pkl pickle npy npz index.json".split()]
_OTHER_SUFFIXES = "ckpt distcp onnx onnx_data gguf h5 keras msgpack ot tflite mlmodel pdparams nemo engine".split()
WEIGHTS_PATTERNS = [*_PART_PATTERNS, *(f"*.{suffix}" for suffix in (*_OTHER_SUFFIXES, "tar", "tar.gz", "zip"))]
"""Files of tensors or pickles, in any framework's format, and archives that may hold them."""
_NAMED_LIKE_STATE = re.compile(r"optim|sched|state|args|rng|rank_?\d", re.IGNORECASE)
_SMALLEST_COPY = 0.1
"""The share of a model's bytes below which a file cannot be a copy of it. From 32 bits to 4, an eighth remains."""
RUN_PATTERNS = [
    *"accel_ckpt.* *checkpoint[-_][0-9]* checkpoints latest_universal fsdp_config.json data.pt engine*.bin".split(),
    *"runs logs wandb mlruns swanlog *.log *.out *.err events.out.tfevents.*".split(),
    *(DAMAGED, SAVE_FILE, TRAINERS_MARK, UNSHARDED),
]
"""What a run leaves at the top of a folder, beyond the names in `OF_A_SAVE`."""
_PRIVATE_PATTERNS = (
    ".* __pycache__ *.pyc training_args.[!p]* *.env *.pem *.key id_rsa* id_ed25519* token *credentials*".split()
)
"""Never copied, at any depth. Trainer's arguments are among them because they may hold a token for the Hub."""
_OF_A_TOKENIZER = re.compile(
    r"(tokenizer(_config)?|special_tokens_map|added_tokens|vocab|merges|tekken|bpe)\.(?!py$)[^/]+"
    r"|[^/]+\.(model|spm|tiktoken)|chat_template\.jinja|additional_chat_templates/.+"
)
_CODE_PATTERNS = (
    "modeling_*.py configuration_*.py tokenization_*.py *processing_*.py feature_extraction_*.py handler.py".split()
)
_KNOWN_PATTERNS = [
    *_CODE_PATTERNS,
    *"README.md LICEN[SC]E* NOTICE* COPYING* USE_POLICY* requirements.txt".split(),
    *"chat_template.* *processor_config.json".split(),
    *"modules.json config_sentence_transformers.json sentence_*_config.json router_config.json".split(),
    *"scheduler_config.json model_index.json quantize_config.json quant_config.json alphabet.json".split(),
    *"*.vocab *.tokenizer *_vocab.json vocab-*.json dict.txt byte_maps.json emoji.json".split(),
    *"word_pronunciation.json word_shape.json".split(),
]
"""The names that libraries and the Hub give a meaning, beyond those of `SETTINGS_FILE` and `_OF_A_TOKENIZER`."""
_QUOTED = re.compile(r"""["'](?:\.?/)?([\w.-]+)(?=["'/])""")
_MODULE_OF_A_CLASS = re.compile(r'(?:"|--)(\w+(?:-\w+)*)\.\w*[A-Z]\w*"')
"""As in "net.TinyLM" or "org/name--net.TinyLM"."""
_IMPORTED_FROM = re.compile(r"^[ \t]*from \.*(\w+)", re.MULTILINE)
_IMPORTED = re.compile(r"^[ \t]*(?:from \.+ )?import (\([^)]*|[^#\n]*)", re.MULTILINE)
_DEPTH = 8

T = TypeVar("T")


@dataclass
class Companions:
    files: dict[str, Location] = field(default_factory=dict)
    """By their paths below the model's folder. The configs are not among them, since an export may change those."""
    left: list[str] = field(default_factory=list)
    """What was not copied but may be missed: unknown files, further weights, links, and unreadable folders."""


def companions_in(
    folder: Location,
    skipped: Collection[str] = (),
    model_bytes: Callable[[], int] | None = None,
    saved: Collection[str] = (),
) -> Companions:
    """The companions in a model's folder. `skipped` are paths, as text, that the caller deals with itself.

    `model_bytes` gives the model's size, by which a small extra part, such as a projector, is told from a copy. Pass it
    only for the folder of the very weights that are exported: another folder's parts may not match those.
    `saved` are the paths, as text, of the files that a manifest shows were saved with the model.
    """
    found = Companions()
    named = named_in(folder)
    for entry in folder.names():
        if str(folder / entry) in skipped or _is_of_the_run(entry):
            continue
        files = dict(_files_at(folder, entry, found.left, ()))
        holds_weights = any(map(has_weights, files))
        is_adapter = f"{entry}/{ADAPTER_CONFIG}" in files and not _holds_a_whole_model(folder)
        if holds_weights and entry not in named:
            if is_adapter or entry.startswith("trained_outside_adapter."):
                continue  # The export writes those itself.
            if not (model_bytes and _is_extra_part(folder, entry, files, model_bytes)):
                found.left.append(entry)
                continue
        for name, file in files.items():
            if name == CONFIG or (file.name == ADAPTER_CONFIG and (is_adapter or not holds_weights)):
                continue
            is_of_a_part = holds_weights and (has_weights(name) or file.name == CONFIG)
            if entry in named or is_of_a_part or str(file) in saved or _is_known(name) or _is_from_the_hub(file):
                found.files[name] = file
            else:
                found.left.append(name)
    return found


def _is_known(name: str) -> bool:
    """Whether a library reads a file of this name. Any program may have a config.json."""
    leaf = name.rpartition("/")[2]
    if leaf == CONFIG:
        return False
    is_tokenizers = is_of_a_tokenizer(leaf) or is_of_a_tokenizer(name)
    return is_tokenizers or bool(SETTINGS_FILE.fullmatch(leaf)) or _matches(leaf, _KNOWN_PATTERNS)


def _is_from_the_hub(file: Location) -> bool:
    """Whether it lies in the Hub's cache, and so was published with a model."""
    if not isinstance(file, LocalPath):
        return False
    # Where links are not supported, the cache has the files themselves in its snapshots.
    folders = Path(os.path.realpath(file.path)).parents
    return any(each.name in ("blobs", "snapshots") and each.parent.name.startswith("models--") for each in folders)


def _holds_a_whole_model(folder: Location) -> bool:
    names = folder.names()
    has_a_model = any(WEIGHTS_FILE.fullmatch(name) and not name.startswith("adapter_") for name in names)
    return has_a_model and CONFIG in names and ADAPTER_CONFIG not in names and not form_of(folder)


def _is_extra_part(folder: Location, entry: str, files: Mapping[str, Location], model_bytes: Callable[[], int]) -> bool:
    """Whether these weights are a further part of the model, such as a projector or a speech codec.

    A copy of the model in another format, or from another step, is not.
    """
    weights = [name for name in files if has_weights(name)]
    if not all(_matches(name, _PART_PATTERNS) for name in weights):
        return False
    kinds = _config_in(folder).get("model_type"), _config_in(folder / entry).get("model_type")
    if all(kinds):
        return kinds[0] != kinds[1]
    if entry.endswith(INDEX_SUFFIX) or re.search(SHARD_NUMBER, entry):  # The last shard of a copy may be small.
        return False
    if any(map(_NAMED_LIKE_STATE.search, weights)):
        return False
    return sum(files[name].size() for name in weights) < _SMALLEST_COPY * model_bytes()


def _config_in(folder: Location) -> dict[str, Any]:
    if CONFIG not in folder.names():
        return {}
    return unless_damaged(lambda: read_json(folder / CONFIG)) or {}


def has_weights(name: str) -> bool:
    return _matches(name, WEIGHTS_PATTERNS)


def is_of_a_tokenizer(name: str) -> bool:
    return bool(_OF_A_TOKENIZER.fullmatch(name))


def combined(first: Mapping[str, T], second: Mapping[str, T]) -> dict[str, T]:
    """The files of `first`, and what it lacks from `second`. Two tokenizers' files are never mixed."""
    if TOKENIZER_CONFIG in first:
        second = {name: file for name, file in second.items() if not is_of_a_tokenizer(name)}
    if "chat_template.jinja" in first:  # A processor would prefer the older form.
        second = {name: file for name, file in second.items() if name != "chat_template.json"}
    return {**second, **first}


def named_in(folder: Location) -> set[str]:
    """The names that the model's configs, its list of modules and its own code mention. It may need those to load."""
    config, names = _config_in(folder), folder.names()
    named = {value.partition("/")[0] for value in config.values() if isinstance(value, str)}
    # transformers has these names in its own code.
    named.add("custom_generate")
    if config.get("model_type") == "qwen2_5_omni":
        named.add("spk_dict.pt")
    if "alphabet.json" in names:  # A speech model's processor with an n-gram model.
        named.add("language_model")
    for name in names:
        if name == MODULES:
            named.update(_QUOTED.findall(_text_of(folder / name)))
        if name == MODULES or (name.endswith(CONFIG) and SETTINGS_FILE.fullmatch(name)):
            named.update(f"{module}.py" for module in _MODULE_OF_A_CLASS.findall(_text_of(folder / name)))
        if _matches(name, _CODE_PATTERNS):
            named.add(name)

    # Only code that the model reaches is read. A training script beside it would name its data and its secrets.
    read: set[str] = set()
    while unread := named.intersection(names) - read:
        read |= unread
        for entry in unread:
            for name, file in _files_at(folder, entry, [], ()):
                if name.endswith(".py"):
                    named |= _named_by_code(_text_of(file))
    return named


def _named_by_code(code: str) -> set[str]:
    """The strings in Python code that could be files' names, and the modules and packages that it imports."""
    modules = set(_IMPORTED_FROM.findall(code))
    for listed in _IMPORTED.findall(code):
        modules.update(re.findall(r"\w+", listed))
    return {*_QUOTED.findall(code), *modules, *(f"{module}.py" for module in modules)}


def _text_of(file: Location) -> str:
    if not file.is_file():
        return ""
    return unless_damaged(partial(read_text, file)) or ""


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def _is_of_the_run(entry: str) -> bool:
    is_state = any(pattern.fullmatch(entry) for pattern in (OF_A_SAVE, FOR_RESUMING, WEIGHTS_FILE))
    return is_state or is_part(entry) or (_matches(entry, RUN_PATTERNS) and not entry.endswith(".py"))


def _files_at(top: Location, name: str, left: list[str], above: tuple[Path, ...]) -> Iterator[tuple[str, Location]]:
    """The files at or below `top / name`. `above` are the real paths of the folders on the way, to detect a loop."""
    entry = top / name
    if _matches(entry.name, _PRIVATE_PATTERNS):
        return
    if isinstance(entry, LocalPath) and isinstance(top, LocalPath):
        real = Path(os.path.realpath(entry.path))
        if real in above or is_closed(entry) or (entry.path.is_symlink() and not _may_follow(top.path, entry.path)):
            left.append(name)
            return
        above = (*above, real)
    if entry.is_file():
        yield name, entry
    elif name.count("/") < _DEPTH:
        for below in entry.names():
            yield from _files_at(top, f"{name}/{below}", left, above)
    else:
        left.append(name)


def _may_follow(top: Path, link: Path) -> bool:
    """Whether a link is safe to follow. One could put any file of this machine into a folder that is to be shared."""
    top = top.resolve()
    real = Path(os.path.realpath(link))
    if not os.path.exists(real):
        return False
    if top in real.parents:
        return True
    target = Path(os.path.normpath(link.parent.resolve() / os.readlink(link)))
    snapshots = [folder for folder in top.parents if folder.name == "snapshots"]
    if snapshots and target.parent == snapshots[0].parent / "blobs":  # The Hub's cache links each file like this.
        return True
    if real.parent.name == "blobs" and real.parent.parent.name.startswith("models--"):  # A link into that cache.
        return True
    # People link a base's tokenizer and code into a checkpoint.
    return target.name == link.name and bool(SETTINGS_FILE.fullmatch(link.name) or link.suffix == ".py")
