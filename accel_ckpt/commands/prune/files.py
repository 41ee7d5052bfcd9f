"""Which files of a checkpoint's folder its save wrote. Any other is the user's, and is never deleted."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from accel_ckpt.checkpoint.configs import ADAPTER_CONFIG, CONFIG, is_companion
from accel_ckpt.checkpoint.contents import LORA_NAMES, open_exactly, with_hooks_models
from accel_ckpt.checkpoint.saved import SavedCheckpoint
from accel_ckpt.errors import CheckpointError, unless_damaged
from accel_ckpt.formats.names import LATEST
from accel_ckpt.formats.registry import is_part
from accel_ckpt.location import LocalPath, relative_to
from accel_ckpt.store import commit
from accel_ckpt.store.folder import MANIFEST, SCORES, TRAINERS_MARK, UNSHARDED, read_manifest

_FOR_RESUMING = re.compile(
    r"(optimizer|scheduler|sampler|scaler|dl_state_dict)(_\d+)?\.(bin|pt)|optimizer_\d+/.*"
    r"|random_states_\d+\.pkl|rng_state(_\d+)?\.pth|run_state/(position_|loader_|rank_|trainer_position).*"
)
_WITH_SHARDS = re.compile(rf"{LATEST}|zero_to_\w+\.py")


def saved_files(folder: Path) -> list[str]:
    """By its manifest, or else by the names that the libraries use."""
    present = commit.all_files(folder)
    if unless_damaged(lambda: read_manifest(LocalPath(folder))):
        return sorted({MANIFEST, *commit.own_files(folder)}.intersection(present))
    known = {SCORES, UNSHARDED, TRAINERS_MARK, *LORA_NAMES, *commit.own_files(folder), *_folders_of_models(folder)}
    known |= {"README.md"} if ADAPTER_CONFIG in present else set()  # PEFT writes one.

    def is_saved(top: str) -> bool:
        return top in known or bool(commit.OF_A_SAVE.fullmatch(top)) or _is_setting(top) or _is_shard(top)

    return sorted(name for name in present if is_saved(name.partition("/")[0]))


def _folders_of_models(folder: Path) -> set[str]:
    try:
        found = open_exactly(LocalPath(folder), whole_only=False)
        models = with_hooks_models(found).all_models.values() if found else ()
    except CheckpointError:  # It is damaged, so fewer of its files are known.
        return set()
    return {relative_to(LocalPath(folder), model.location).partition("/")[0] for model in models}


def _is_setting(name: str) -> bool:
    return name in (CONFIG, ADAPTER_CONFIG) or is_companion(name)


def _is_shard(name: str) -> bool:
    return is_part(name) or name == "offloaded_tensors"


def for_resuming(checkpoint: SavedCheckpoint, files: Iterable[str]) -> set[str]:
    """Those that hold no weights. A registered object stays, since it may be an average of the weights."""
    parts = [*checkpoint.manifest.optimizers, *checkpoint.manifest.schedulers] if checkpoint.manifest else []
    named = {part.path for part in parts}
    return {name for name in files if _FOR_RESUMING.fullmatch(name) or name.partition("/")[0] in named}


def of_model(path: str, files: Iterable[str]) -> set[str]:
    """Those of a model that has been converted. Its `path` is '' if the checkpoint is nothing but its shards."""
    if not path:
        return {name for name in files if _is_shard(name.partition("/")[0])}
    below = (name for name in files if f"{name}/".startswith((f"{path}/", f"run_state/parity/{path}/")))
    return {name for name in below if not _is_setting(Path(name).name)} | set(filter(_WITH_SHARDS.fullmatch, files))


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
