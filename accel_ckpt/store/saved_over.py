"""Detecting that a stock job has saved over a checkpoint, whose manifest or scores are then out of date."""

import os
import re
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from accel_ckpt.formats.names import CLOSING_FILES, LATEST, RANK_RANDOM_STATE, STOCK_FILE, WEIGHTS_FILE
from accel_ckpt.formats.registry import is_part
from accel_ckpt.location import LocalPath, Location
from accel_ckpt.store.file_hash import is_unchanged
from accel_ckpt.store.folder import CUTTING, ITSELF, MANIFEST, MODEL_INFO, RUN_STATE, STAGING, is_moving, read_manifest
from accel_ckpt.store.model_info import DIGESTS

if TYPE_CHECKING:
    from accel_ckpt.store.manifest import Manifest

_OF_RANK_0 = re.compile(r"((bf16_)?zero_pp_rank_0_)?mp_rank_00_(model|optim)_states\.pt")


def is_saved_over(folder: Location, manifest: "Manifest", names: list[str]) -> bool:
    """`names` are the folder's entries."""
    if CUTTING in names or (STAGING in names and is_moving(folder)):
        return False
    if manifest.weights_only:
        return _has_state_again(folder, manifest, names)
    if not isinstance(folder, LocalPath):
        return False
    if manifest.layout == "deepspeed":
        return _is_tag_written_again(folder, manifest)
    return _is_all_written_again(folder, manifest, names)


def witness_in(folder: Location, names: list[str]) -> str | None:
    """A file of a stock checkpoint that each save rewrites and that people do not edit, preferably the optimizer's."""
    saved = (name for name in names if is_part(name) or STOCK_FILE.fullmatch(name) or WEIGHTS_FILE.fullmatch(name))
    if at_top := [name for name in saved if not name.endswith(".json")]:
        return next((name for name in at_top if name.startswith("optim")), at_top[0])
    subfolders = (name for name in names if not name.startswith("."))
    below = (f"{name}/{inner}" for name in subfolders for inner in (folder / name).names() if is_part(inner))
    return next(below, None)


def _has_state_again(folder: Location, manifest: "Manifest", names: list[str]) -> bool:
    """Whether a checkpoint that was cut down to its weights holds training state again."""
    if any(RANK_RANDOM_STATE.fullmatch(name) or name == "rng_state.pth" or is_part(name) for name in names):
        return True
    # Plain DeepSpeed and verl write no random states at the top, so look for shards where the cut deleted some.
    deleted = (path.rpartition("/") for path in manifest.replaces)
    emptied = {place for place, _, name in deleted if is_part(name)}
    has_shards = any(is_part(name) for place in emptied.intersection(names) for name in (folder / place).names())
    return has_shards or (LATEST in names and LATEST in manifest.replaces)


def _is_all_written_again(folder: LocalPath, manifest: "Manifest", names: list[str]) -> bool:
    """Whether all state files are newer than those that only we write. Damage or an export changes only some."""
    closing = sorted(CLOSING_FILES.intersection(names))
    if not closing or _time_of(folder, closing[0]) <= _time_of(folder, MANIFEST):
        return False
    all_files = manifest.files or read_manifest(folder).files  # A catalog's manifests lack the list.
    files = {name: record for name, record in all_files.items() if record.rank == 0}

    def below(tops: set[str | None]) -> list[str]:
        return [name for name in files if name.partition("/")[0] in tops and (folder / name).is_file()]

    weights = below({model.path for model in manifest.models if model.trained})
    optimizers = below({part.path for part in manifest.optimizers})
    committed_at = max(_time_of(folder, name) for name in [MANIFEST, *below({MODEL_INFO, RUN_STATE})])
    if any(_time_of(folder, name) <= committed_at for name in (*closing, *weights, *optimizers)):
        return False
    # A copy of the folder has new times too, but the old bytes. So compare the files that an export would not touch.
    shards = [name for name in weights if "/" in name]
    compared = optimizers or shards or [*weights, *(files.keys() & closing)]
    return bool(compared) and not any(is_unchanged(folder / name, files[name], thorough=False) for name in compared)


def _is_tag_written_again(folder: LocalPath, manifest: "Manifest") -> bool:
    """The same for a plain DeepSpeed tag. It goes by rank 0, since the stock job may have had fewer ranks."""
    tag = manifest.models[0].path or ITSELF
    shards = [str(PurePosixPath(tag, name)) for name in (folder / tag).names() if _OF_RANK_0.fullmatch(name)]
    committed_at = max(_time_of(folder, MANIFEST), _time_of(folder, DIGESTS))
    if not shards or any(_time_of(folder, name) <= committed_at for name in shards):
        return False
    files = manifest.files or read_manifest(folder).files
    return not any(name in files and is_unchanged(folder / name, files[name], thorough=False) for name in shards)


def _time_of(folder: LocalPath, name: str) -> int:
    try:
        return os.stat(f"{folder.path}/{name}").st_mtime_ns
    except FileNotFoundError:  # A job is removing it.
        return 0
