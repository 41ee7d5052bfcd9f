"""Which files of a checkpoint's folder its save wrote. Any other is the user's, and is never deleted."""

import math
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable
from functools import partial
from pathlib import Path

from accel_ckpt.checkpoint.companions import ADAPTER_CONFIG, CONFIG, MODULES, is_of_a_tokenizer
from accel_ckpt.checkpoint.contents import open_exactly, with_hooks_models
from accel_ckpt.checkpoint.saved import SavedCheckpoint
from accel_ckpt.errors import CheckpointError, unless_damaged
from accel_ckpt.export.sentence_modules import SENTENCE_SETTINGS
from accel_ckpt.formats.names import FOR_RESUMING, LATEST, SETTINGS_FILE, STOCK_FOLDER, WEIGHTS_FILE
from accel_ckpt.formats.rank_files.reader import roles_in
from accel_ckpt.formats.registry import is_part
from accel_ckpt.formats.text import read_json
from accel_ckpt.location import LocalPath, Location, relative_to
from accel_ckpt.store import disk
from accel_ckpt.store.checksums import is_needed, is_users_to_edit
from accel_ckpt.store.folder import (
    CLAIM,
    COPY_MANIFEST,
    MANIFEST,
    MARK,
    MODEL_INFO,
    OF_A_SAVE,
    RUN_STATE,
    SCORES,
    TRAINERS_MARK,
    UNSHARDED,
    read_manifest,
)
from accel_ckpt.store.own_files import unchanged_files
from accel_ckpt.store.remote.buckets import BucketPath
from accel_ckpt.store.saved_over import is_saved_over

_OTHERS_STATE = re.compile(r"optim(izer)?/(\.metadata|[^/]*\.distcp)|train/rank\d+\.pt")
"""The training state that transformers' distributed save and OLMo write."""
_WITH_SHARDS = re.compile(rf"{LATEST}|zero_to_(fp32|torch)\.py")
_FURTHER_SHARDS = re.compile(r"(layer|expp_rank)_\d+[\w-]*_states\.pt|offloaded_tensors/.*\.swp|fsdp_config\.json")
_BESIDE_SHARDS = ("huggingface", "lora_adapter")
"""The folders in which verl saves a role's config and its weights in one piece."""
_NUMBERED_WEIGHTS = re.compile(r"(pytorch_)?model(_fsdp)?(_\d+)?\.(safetensors|bin)")
"""Accelerate's weights files, numbered in the order of `prepare`."""


def saved_files(folder: Path) -> list[str]:
    """The files that match the manifest. Without a manifest, it goes by the libraries' names and order."""
    present, here = disk.files_below(folder), LocalPath(folder)
    own = {*unchanged_files(folder, MANIFEST), *unchanged_files(folder, COPY_MANIFEST), MANIFEST, COPY_MANIFEST, SCORES}
    manifest = unless_damaged(lambda: read_manifest(here))
    if manifest:
        own -= set(manifest.spared)
    if manifest and not is_saved_over(here, manifest, here.names()):
        return sorted(own.intersection(present))
    unlinked = [name for name in present if not (folder / name).is_symlink()]
    return sorted(own.intersection(present) | named_as_saved(here, unlinked))


def named_as_saved(folder: Location, present: list[str]) -> set[str]:
    """The files of a folder without a manifest that its save wrote, judging by their names and their order."""
    is_our_upload = any(name.startswith(CLAIM) for name in present)
    is_ours = is_our_upload or not {MANIFEST, COPY_MANIFEST, MARK}.isdisjoint(present)
    of_shards, of_models = _folders_of_models(folder, present)
    further = _remote_code(folder, present)
    if ADAPTER_CONFIG in present or MODULES in present:
        further.add("README.md")  # PEFT and sentence-transformers write one.

    def is_state(name: str) -> bool:
        top, _, below = name.partition("/")
        if _is_shard(name) or _OTHERS_STATE.fullmatch(name) or (is_ours and top in (MODEL_INFO, RUN_STATE)):
            return True
        if below:
            return (top in of_shards or bool(STOCK_FOLDER.fullmatch(top))) and _is_shard(below)
        if name == "data.pt":  # verl's data position.
            return bool(roles_in(folder, folder.names()))
        if name.startswith("zero_to_"):
            return bool(_WITH_SHARDS.fullmatch(name))
        return bool(OF_A_SAVE.fullmatch(name)) and not is_of_a_model(name)

    def is_of_a_model(name: str) -> bool:
        *above, leaf = name.split("/")
        if not above:
            return name in further or bool(_NUMBERED_WEIGHTS.fullmatch(name)) or _is_pretrained(name)
        if above[0] in of_shards or STOCK_FOLDER.fullmatch(above[0]):
            return len(above) == 2 and above[1] in _BESIDE_SHARDS and _is_pretrained(leaf)
        return above[0] in of_models and len(above) == 1 and _is_pretrained(leaf)

    def is_our_copy(name: str) -> bool:
        return is_ours and name.startswith(f"{UNSHARDED}/") and _is_pretrained(Path(name).name)

    # People export and merge into a checkpoint's folder, under the very names that a save uses.
    state = set(filter(is_state, present))
    end = math.inf if is_our_upload else _end_of_save(folder, state)
    models = {name for name in filter(is_of_a_model, present) if _written_at(folder / name) <= end}
    return state | models | {TRAINERS_MARK}.intersection(present) | set(filter(is_our_copy, present))


def _remote_code(folder: Location, present: list[str]) -> set[str]:
    """The Python files that a config's `auto_map` names, which `save_pretrained` has copied there."""
    configs = (name for name in present if name.endswith(CONFIG) and SETTINGS_FILE.fullmatch(name))
    if not any(name.endswith(".py") and not name.startswith("zero_to_") for name in present):
        return set()
    maps = [(unless_damaged(partial(read_json, folder / name)) or {}).get("auto_map") for name in configs]
    return {f"{module}.py" for module in re.findall(r"(\w+)\.\w+'", str(maps))}


def _folders_of_models(folder: Location, present: list[str]) -> tuple[set[str], set[str]]:
    """The subfolders with shards, and those of `save_pretrained`."""
    try:
        found = open_exactly(folder)
        found = found and with_hooks_models(found)
    except CheckpointError:  # It is damaged, so fewer of its files are known.
        return set(), set()
    models, by_hooks = (found.models.values(), found.by_hooks.values()) if found else ((), ())
    files = [relative_to(folder, model.location) for model in by_hooks]
    if ADAPTER_CONFIG in present:
        files += [name for name in present if name.partition("/")[2] == ADAPTER_CONFIG]
    if MODULES in present:
        files += [name for name in present if re.fullmatch(rf"\d+_\w+/{CONFIG}", name)]
    of_shards = {relative_to(folder, model.location).partition("/")[0] for model in models}
    return of_shards, {name.partition("/")[0] for name in files}


def _end_of_save(folder: Location, state: Collection[str]) -> float:
    """The libraries write the models before the training state, so a model's file that is newer is not the save's.

    An edit or a `save_model` gives some files of the state a new time. If there are no others, the oldest counts.
    """
    if sealed := [name for name in state if is_needed(name) and not is_users_to_edit(name)]:
        return max(_written_at(folder / name) for name in sealed)
    return min((_written_at(folder / name) for name in state), default=math.inf)


def _written_at(file: Location) -> float:
    if isinstance(file, BucketPath):
        return file.written_at()
    try:
        return os.stat(str(file)).st_mtime
    except FileNotFoundError:  # The job is removing it.
        return 0


def _is_setting(name: str) -> bool:
    return bool(SETTINGS_FILE.fullmatch(name)) or is_of_a_tokenizer(name) or name.endswith(".py")


def _is_pretrained(name: str) -> bool:
    """Whether `save_pretrained` writes a file of this name."""
    return any(pattern.fullmatch(name) for pattern in (WEIGHTS_FILE, SETTINGS_FILE, SENTENCE_SETTINGS))


def _is_shard(name: str) -> bool:
    return ("/" not in name and is_part(name)) or bool(_FURTHER_SHARDS.fullmatch(name))


def for_resuming(checkpoint: SavedCheckpoint, files: Iterable[str]) -> set[str]:
    """The files that only a resume needs. Registered objects are not among them: one may be an EMA of the weights."""
    parts = [*checkpoint.manifest.optimizers, *checkpoint.manifest.schedulers] if checkpoint.manifest else []
    named = {part.path for part in parts}
    patterns = [FOR_RESUMING] if checkpoint.manifest else [FOR_RESUMING, _OTHERS_STATE]
    return {name for name in files if any(p.fullmatch(name) for p in patterns) or name.partition("/")[0] in named}


def of_model(path: str, files: Iterable[str]) -> set[str]:
    """The files of a model that a conversion replaces. `path` is '' if the shards lie at the checkpoint's top."""
    if not path:
        return set(filter(_is_shard, files))
    below = (name for name in files if f"{name}/".startswith((f"{path}/", f"run_state/parity/{path}/")))
    shards = {name for name in below if not (_is_setting(Path(name).name) or Path(name).parent.name in _BESIDE_SHARDS)}
    return shards | set(filter(_WITH_SHARDS.fullmatch, files))


class FreedSpace:
    """Counts the bytes that deletions free. A hard-linked file counts only when its last link is deleted."""

    def __init__(self) -> None:
        self._unlinked = Counter[tuple[int, int]]()

    def freed_by(self, folder: Path, names: Iterable[str]) -> int:
        freed = 0
        for name in names:
            try:
                status = os.lstat(folder / name)
            except FileNotFoundError:
                continue
            inode = status.st_dev, status.st_ino
            self._unlinked[inode] += 1
            if self._unlinked[inode] >= status.st_nlink:
                freed += status.st_size
        return freed
