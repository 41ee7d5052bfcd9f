"""Detecting that a stock job has saved over one of our checkpoints, whose manifest is then out of date."""

import os
import re
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from accel_ckpt.formats.names import CLOSING_FILES, LATEST, RANK_RANDOM_STATE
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


def _has_state_again(folder: Location, manifest: "Manifest", names: list[str]) -> bool:
    """Whether a checkpoint that was cut down to its weights holds training state again."""
    if any(RANK_RANDOM_STATE.fullmatch(n) or n == "rng_state.pth" or is_part(n) for n in names):
        return True
    # DeepSpeed by itself and verl write no random states at the top, so only the return of their shards tells.
    emptied = {place for place, _, name in (path.rpartition("/") for path in manifest.replaces) if is_part(name)}
    has_shards = any(is_part(name) for place in emptied.intersection(names) for name in (folder / place).names())
    return has_shards or (LATEST in names and LATEST in manifest.replaces)


def _is_all_written_again(folder: LocalPath, manifest: "Manifest", names: list[str]) -> bool:
    """Whether all state files are newer than those that only we write. Damage or an export changes only some."""
    closing = sorted(CLOSING_FILES.intersection(names))
    if not closing or _time_of(folder, closing[0]) <= _time_of(folder, MANIFEST):
        return False
    files = {n: record for n, record in (manifest.files or read_manifest(folder).files).items() if not record.rank}

    def below(tops: set[str | None]) -> list[str]:
        return [name for name in files if name.partition("/")[0] in tops and (folder / name).is_file()]

    weights = below({model.path for model in manifest.models if model.trained})
    optimizers = below({part.path for part in manifest.optimizers})
    sealed_at = max(_time_of(folder, name) for name in [MANIFEST, *below({MODEL_INFO, RUN_STATE})])
    if any(_time_of(folder, name) <= sealed_at for name in (*closing, *weights, *optimizers)):
        return False
    # A copy has new times too, but the old bytes.
    telling = optimizers or [name for name in weights if "/" in name] or [*weights, *files.keys() & closing]
    return bool(telling) and not any(is_unchanged(folder / name, files[name], thorough=False) for name in telling)


def _is_tag_written_again(folder: LocalPath, manifest: "Manifest") -> bool:
    """The same for DeepSpeed by itself. Rank 0's files tell, since the stock job may have had fewer ranks."""
    tag = manifest.models[0].path or ITSELF
    shards = [str(PurePosixPath(tag, name)) for name in (folder / tag).names() if _OF_RANK_0.fullmatch(name)]
    sealed_at = max(_time_of(folder, MANIFEST), _time_of(folder, DIGESTS))
    if not shards or any(_time_of(folder, name) <= sealed_at for name in shards):
        return False
    files = manifest.files or read_manifest(folder).files
    return not any(name in files and is_unchanged(folder / name, files[name], thorough=False) for name in shards)


def _time_of(folder: LocalPath, name: str) -> int:
    try:
        return os.stat(f"{folder.path}/{name}").st_mtime_ns
    except FileNotFoundError:  # A job is removing it.
        return 0
