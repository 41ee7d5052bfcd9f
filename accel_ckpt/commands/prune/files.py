"""Which files of a checkpoint's folder its save wrote. Any other is the user's, and is never deleted."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from accel_ckpt.checkpoint.configs import ADAPTER_CONFIG, CONFIG, is_companion
from accel_ckpt.checkpoint.contents import open_exactly, with_hooks_models
from accel_ckpt.checkpoint.member import CLOSING_FILES
from accel_ckpt.checkpoint.saved import SavedCheckpoint
from accel_ckpt.errors import CheckpointError, unless_damaged
from accel_ckpt.formats.names import LATEST, LORA_STEM, SHARD_NUMBER, STOCK_FOLDER
from accel_ckpt.formats.rank_files.reader import roles_in
from accel_ckpt.formats.registry import is_part
from accel_ckpt.location import LocalPath, relative_to
from accel_ckpt.store import commit
from accel_ckpt.store.folder import (
    COPY_MANIFEST,
    MANIFEST,
    MARK,
    MODEL_INFO,
    SCORES,
    TRAINERS_MARK,
    UNSHARDED,
    is_saved_over,
    read_manifest,
)

_OTHERS_STATE = re.compile(r"optim(izer)?/(\.metadata|[^/]*\.distcp)|train/rank\d+\.pt")
"""What transformers' distributed save and OLMo write for a resume."""
_FOR_RESUMING = re.compile(
    r"(optimizer|scheduler|sampler|scaler|dl_state_dict)(_\d+)?\.(bin|pt)|optimizer_\d+/.*"
    r"|random_states_\d+\.pkl|rng_state(_\d+)?\.pth|run_state/(position_|loader_|rank_|trainer_position).*"
)
_WITH_SHARDS = re.compile(rf"{LATEST}|zero_to_\w+\.py")
_FURTHER_SHARDS = re.compile(r"(layer|expp_rank)_\d+[\w-]*_states\.pt|offloaded_tensors/.*\.swp|fsdp_config\.json")
_BESIDE_SHARDS = ("huggingface", "lora_adapter")
"""The folders in which verl saves a role's config and its weights in one piece."""
_WEIGHTS = re.compile(
    rf"((adapter_|pytorch_|diffusion_pytorch_)?model|{LORA_STEM})({SHARD_NUMBER})?\.(safetensors|bin)(\.index\.json)?"
)
_SENTENCE_TRANSFORMER = re.compile(r"(modules|sentence_\w+_config|config_sentence_transformers)\.json")
_SAME_SAVE_SECONDS = 60


def saved_files(folder: Path) -> list[str]:
    """By its manifest, or else by the names that the libraries use."""
    present, here = commit.all_files(folder), LocalPath(folder)
    if (manifest := unless_damaged(lambda: read_manifest(here))) and not is_saved_over(here, manifest):
        return sorted({MANIFEST, *commit.own_files(folder)}.intersection(present))
    own = {SCORES, TRAINERS_MARK, *commit.own_files(folder)}
    own |= {"README.md"} if {ADAPTER_CONFIG, "modules.json"} & set(present) else set()  # Their libraries write one.
    own |= {"data.pt"} if roles_in(here, here.names()) else set()  # verl's data position.
    ours = (MODEL_INFO, "run_state", UNSHARDED) if {MANIFEST, COPY_MANIFEST, MARK} & set(present) else ()
    of_shards, of_models = _folders_of_models(folder, present)

    def is_saved(name: str) -> bool:
        top, _, below = name.partition("/")
        if name in own or top in ours or _is_shard(name) or _OTHERS_STATE.fullmatch(name):
            return True
        if not below:
            return bool(commit.OF_A_SAVE.fullmatch(name)) or _is_of_a_model(name)
        if top in of_shards or STOCK_FOLDER.fullmatch(top):
            inner, _, leaf = below.partition("/")
            return _is_shard(below) or (inner in _BESIDE_SHARDS and _is_of_a_model(leaf))
        return top in of_models and _is_of_a_model(below)

    return sorted(filter(is_saved, present))


def _folders_of_models(folder: Path, present: list[str]) -> tuple[set[str], set[str]]:
    """Those with shards, and those of `save_pretrained`. One that came long after the save is the user's export."""
    here = LocalPath(folder)
    try:
        found = open_exactly(here, whole_only=False)
        found = found and with_hooks_models(found)
    except CheckpointError:  # It is damaged, so fewer of its files are known.
        return set(), set()
    models, by_hooks = (found.models.values(), found.by_hooks.values()) if found else ((), ())
    files = [relative_to(here, model.location) for model in by_hooks]
    if ADAPTER_CONFIG in present:
        files += [name for name in present if name.partition("/")[2] == ADAPTER_CONFIG]
    if "modules.json" in present:
        files += [name for name in present if re.fullmatch(rf"\d+_\w+/{CONFIG}", name)]
    end = max((_written_at(folder / name) for name in CLOSING_FILES.intersection(present)), default=math.inf)
    in_time = [name for name in files if _written_at(folder / name) < end + _SAME_SAVE_SECONDS]
    of_shards = {relative_to(here, model.location).partition("/")[0] for model in models}
    return of_shards, {name.partition("/")[0] for name in (in_time if in_time or models else files)}


def _written_at(file: Path) -> float:
    try:
        return file.stat().st_mtime
    except FileNotFoundError:  # The job is removing it.
        return 0


def _is_setting(name: str) -> bool:
    return name in (CONFIG, ADAPTER_CONFIG) or is_companion(name)


def _is_of_a_model(name: str) -> bool:
    is_known = _WEIGHTS.fullmatch(name) or _SENTENCE_TRANSFORMER.fullmatch(name)
    return "/" not in name and bool(is_known or _is_setting(name))


def _is_shard(name: str) -> bool:
    return ("/" not in name and is_part(name)) or bool(_FURTHER_SHARDS.fullmatch(name))


def for_resuming(checkpoint: SavedCheckpoint, files: Iterable[str]) -> set[str]:
    """Those that hold no weights. A registered object stays, since it may be an average of the weights."""
    parts = [*checkpoint.manifest.optimizers, *checkpoint.manifest.schedulers] if checkpoint.manifest else []
    named = {part.path for part in parts}
    patterns = [_FOR_RESUMING] if checkpoint.manifest else [_FOR_RESUMING, _OTHERS_STATE]
    return {name for name in files if any(p.fullmatch(name) for p in patterns) or name.partition("/")[0] in named}


def of_model(path: str, files: Iterable[str]) -> set[str]:
    """Those of a model that has been converted. Its `path` is '' if the checkpoint is nothing but its shards."""
    if not path:
        return set(filter(_is_shard, files))
    below = (name for name in files if f"{name}/".startswith((f"{path}/", f"run_state/parity/{path}/")))
    shards = {name for name in below if not (_is_setting(Path(name).name) or Path(name).parent.name in _BESIDE_SHARDS)}
    return shards | set(filter(_WITH_SHARDS.fullmatch, files))


class Tally:
    """Counts the bytes that deletions free. Checkpoints share frozen weights by hard links, which go with the last."""

    def __init__(self) -> None:
        self._unlinked = Counter[tuple[int, int]]()

    def freed_by(self, folder: Path, names: Iterable[str]) -> int:
        freed = 0
        for name in names:
            try:
                status = os.lstat(folder / name)
            except FileNotFoundError:
                continue
            self._unlinked[inode := (status.st_dev, status.st_ino)] += 1
            freed += status.st_size if self._unlinked[inode] >= status.st_nlink else 0
        return freed
