"""What lies with a model and goes into each export of it: all but training state, other weights and private files."""

import fnmatch
import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from accel_ckpt.errors import unless_damaged
from accel_ckpt.formats.names import FOR_RESUMING, SETTINGS_FILE, WEIGHTS_FILE
from accel_ckpt.formats.registry import is_part
from accel_ckpt.formats.text import read_json, read_text
from accel_ckpt.location import LocalPath, Location, is_closed
from accel_ckpt.store.folder import OF_A_SAVE, TRAINERS_MARK, UNSHARDED
from accel_ckpt.store.run_folder import DAMAGED, SAVE_FILE

CONFIG, ADAPTER_CONFIG, TOKENIZER_CONFIG = "config.json", "adapter_config.json", "tokenizer_config.json"
MODULES, MODEL_CARD = "modules.json", "README.md"

_WEIGHTS_SUFFIXES = """safetensors bin pt pth ckpt pkl pickle index.json distcp npy npz onnx onnx_data gguf h5 keras
msgpack ot tflite mlmodel pdparams nemo engine tar tar.gz zip""".split()
WEIGHTS_PATTERNS = [f"*.{suffix}" for suffix in _WEIGHTS_SUFFIXES]
"""Files of tensors or pickles, in any framework's format, and archives that may hold them."""
RUN_PATTERNS = [
    *"accel_ckpt.* *checkpoint[-_][0-9]* checkpoints latest_universal fsdp_config.json data.pt engine*.bin".split(),
    *"runs logs wandb mlruns swanlog *.log *.out *.err events.out.tfevents.*".split(),
    *(DAMAGED, SAVE_FILE, TRAINERS_MARK, UNSHARDED),
]
"""What a run leaves at the top of a folder, beyond the names in `OF_A_SAVE`."""
_PRIVATE_PATTERNS = (
    ".* __pycache__ *.pyc training_args.[!p]* *.env *.pem *.key id_rsa* id_ed25519* token *credentials*".split()
)
"""At any depth. Trainer's arguments may hold a token for the Hub."""
_OF_A_TOKENIZER = re.compile(
    r"(tokenizer(_config)?|special_tokens_map|added_tokens|vocab|merges|tekken|bpe)\.(?!py$)[^/]+"
    r"|[^/]+\.(model|spm|tiktoken)|chat_template\.jinja|additional_chat_templates/.+"
)
_DEPTH = 8

T = TypeVar("T")


@dataclass
class Companions:
    files: dict[str, Location] = field(default_factory=dict)
    """By their paths below the model's folder. The configs are not among them, since an export may change those."""
    left: list[str] = field(default_factory=list)
    """What the user may miss: further weights, links that lead elsewhere, and folders that cannot be read."""


def companions_in(folder: Location, skipped: Collection[str] = ()) -> Companions:
    """`skipped` are paths, as text, that the caller deals with itself."""
    found, named = Companions(), None
    for entry in folder.names():
        if str(folder / entry) in skipped or _is_of_the_run(entry):
            continue
        files = dict(_files_at(folder, entry, found.left, ()))
        if any(map(has_weights, files)):  # A folder with weights is another model, with configs of its own.
            named = named_in(folder) if named is None else named
            if entry not in named:
                is_adapter = f"{entry}/{ADAPTER_CONFIG}" in files or entry.startswith("trained_outside_adapter.")
                if not is_adapter:  # The export writes those itself.
                    found.left.append(entry)
                continue
        found.files |= {name: file for name, file in files.items() if name != CONFIG and file.name != ADAPTER_CONFIG}
    return found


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
    """The names that the model's config, its list of modules and its own code mention. It may need those to load."""
    config = unless_damaged(lambda: read_json(folder / CONFIG)) if (folder / CONFIG).is_file() else None
    named = {value.partition("/")[0] for value in (config or {}).values() if isinstance(value, str)}
    for name in folder.names():
        is_own_code = name.endswith(".py") and "auto_map" in (config or {}) and not _is_of_the_run(name)
        if (name == MODULES or is_own_code) and (folder / name).is_file():
            text = unless_damaged(lambda: read_text(folder / name)) or ""  # noqa: B023
            named.update(re.findall(r"""["']([\w.-]+)(?=["'/])""", text))
            named.update(re.findall(r"from \.(\w+)", text))
    return named


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def _is_of_the_run(entry: str) -> bool:
    is_state = any(pattern.fullmatch(entry) for pattern in (OF_A_SAVE, FOR_RESUMING, WEIGHTS_FILE))
    return is_state or is_part(entry) or (_matches(entry, RUN_PATTERNS) and not entry.endswith(".py"))


def _files_at(top: Location, name: str, left: list[str], above: tuple[Path, ...]) -> Iterator[tuple[str, Location]]:
    """`above` are the real paths of the folders on the way here."""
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


def _may_follow(top: Path, link: Path) -> bool:
    """A link could put any file of this machine into a folder that is about to be shared."""
    top, real = top.resolve(), Path(os.path.realpath(link))
    if not os.path.exists(real):
        return False
    if top in real.parents:
        return True
    target = Path(os.path.normpath(link.parent.resolve() / os.readlink(link)))
    snapshots = [folder for folder in top.parents if folder.name == "snapshots"]
    if snapshots and target.parent == snapshots[0].parent / "blobs":  # So the Hub's cache keeps each file.
        return True
    # People link a base's tokenizer and code into a checkpoint.
    return target.name == link.name and bool(SETTINGS_FILE.fullmatch(link.name) or link.suffix == ".py")
