"""Which of a script's Trainers this one is, where several share a folder as folds, seeds or stages do.

Their order alone does not tell, because a script that starts again may skip those that have finished.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xxhash

from accel_ckpt.catalog.catalog import Catalog
from accel_ckpt.catalog.entry import Entry
from accel_ckpt.training.log import logger

_SAMPLES, _DEPTH = 6, 5


def setup_of(trainer: Any) -> str:
    """A digest of its training data, seed and learning rate. It calls none of the dataset's own code."""
    outline = [_outline(trainer.train_dataset, _DEPTH), trainer.args.seed, trainer.args.learning_rate]
    return xxhash.xxh3_64_hexdigest(ascii(outline).encode())


def _outline(value: Any, depth: int) -> Any:
    if isinstance(value, (int, float, str, np.number)):
        return str(value)[:200]
    if depth == 0:
        return None
    if isinstance(value, Mapping):
        return _outline(list(value.values()), depth)
    if type(value).__module__ == "datasets.arrow_dataset":
        value = value.with_format(None)
    elif isinstance(value, torch.utils.data.Dataset):
        # A string here is a path or a name, which may differ from one start to the next.
        return [_outline(part, depth - 1) for part in getattr(value, "__dict__", {}).values() if type(part) is not str]
    elif isinstance(value, (torch.Tensor, np.ndarray)) and value.ndim == 0:
        return _outline(value.item(), depth)
    elif not isinstance(value, (Sequence, torch.Tensor, np.ndarray)):
        return None
    positions = range(0, len(value), max(1, len(value) // _SAMPLES))
    return [len(value), *(_outline(value[position], depth - 1) for position in positions)]


def number_of(catalog: Catalog, setup: str, due: int, args: Any) -> int:
    """`due` is the number after that of the last Trainer that has used the folder in this process."""
    newest: dict[int, Entry] = {}
    same: set[int] = set()
    for entry in catalog.own:
        if lineage := entry.manifest.lineage if entry.manifest else None:
            newest[lineage.trainer] = entry
            if lineage.setup == setup and lineage.trainer >= due:
                same.add(lineage.trainer)
    if len(same) > 1 and due == 0:
        logger.warning(
            f"{len(same)} Trainers with the same data, seed and learning rate have saved to {catalog.folder}, so only "
            "their order tells them apart. If the script skips finished ones, give each its own `output_dir`."
        )
    if same:
        return min(same)
    if due in newest and _is_anothers_result(newest[due], args):
        return max(newest) + 1
    return due


def _is_anothers_result(entry: Entry, args: Any) -> bool:
    """For one with another setup. A run that is unfinished, or is now to be longer, goes on with what was changed."""
    assert entry.manifest and entry.manifest.lineage
    state = entry.trainer_state
    if not (entry.manifest.lineage.setup and state and state.is_last_step):
        return False
    if args.max_steps > 0:
        return bool(args.max_steps <= state.step)
    return bool(args.num_train_epochs <= state.epoch)
