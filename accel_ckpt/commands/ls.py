"""`ls`: a run's checkpoints, from their manifests alone."""

from dataclasses import dataclass, field
from datetime import datetime

from accel_ckpt.errors import UnsupportedError, UsageError, escape
from accel_ckpt.formats.names import STOCK_FOLDER, TRAINER_STATE
from accel_ckpt.store.folder import MANIFEST
from accel_ckpt.store.lineage import line_in
from accel_ckpt.store.remote.addresses import Address, locate
from accel_ckpt.store.run_folder import DAMAGED, RunEntry, entry_of, find_run, list_run


@dataclass(frozen=True)
class Listed:
    """One checkpoint of a run. Without a readable manifest, only its path, name and state are known.

    Attributes:
        path: Its folder's path or URL.
        name: Its folder's name.
        state: "complete" (or "complete, on N nodes"), "incomplete", "stock" (saved without accel_ckpt), "damaged" (its
            manifest), "newer format", "not finite" (the run had diverged), "abandoned" (the run went back to an
            earlier one), or "set aside" (by a resume that found it damaged).
        step: The training step at which it was saved.
        created: When it was saved.
        bytes: Its size, without the unsharded copy.
        metrics: Those that were saved with it.
    """

    path: str
    name: str
    state: str
    step: int | None = None
    created: datetime | None = None
    bytes: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)


def ls(run: Address) -> list[Listed]:
    """Lists a run's checkpoints. It reads their manifests alone; `verify` checks the files.

    Args:
        run: The folder that holds the checkpoints, or one checkpoint, as a path or a URL.

    Returns:
        A `Listed` for each, oldest first, after any that a resume has set aside.

    Raises:
        CheckpointError: There is no such folder, or it cannot be read.

    Example:
        >>> [(entry.name, entry.step) for entry in accel_ckpt.ls("run")]
        [('checkpoint-100', 100), ('checkpoint-200', 200)]
    """
    folder = locate(run)

    def is_part(name: str) -> bool:
        """DeepSpeed's own tags are checkpoints of a run; Accelerate's, and Trainer's one, are parts of a checkpoint."""
        is_own_tag = name.startswith("global_step") and not {MANIFEST, TRAINER_STATE} & set(folder.names())
        return bool(STOCK_FOLDER.fullmatch(name)) and not is_own_tag

    itself = list(filter(None, [entry_of(folder)]))
    entries = [entry for entry in find_run(folder) if not (itself and is_part(entry.name))] or itself
    if not entries and not folder.is_dir():
        raise UsageError(f"{escape(folder)} is no folder. Give the folder that holds a run's checkpoints.")
    line = line_in(folder, entries)
    aside = [_listed(entry, "set aside") for entry in list_run(folder / DAMAGED)]
    return aside + [_listed(entry, None if line.holds(entry) else "abandoned") for entry in entries]


def _listed(entry: RunEntry, state: str | None = None) -> Listed:
    if entry.error and not state:
        state = "newer format" if isinstance(entry.error, UnsupportedError) else "damaged"
    path, name = str(entry.folder), entry.name
    if not (manifest := entry.manifest):
        return Listed(path, name, state or entry.state.value)
    state = state or ("not finite" if manifest.health in ("inf", "nan") else None)
    state = state or (f"complete, on {len(manifest.nodes)} nodes" if manifest.nodes else entry.state.value)
    return Listed(path, name, state, manifest.step, manifest.created, entry.size, dict(manifest.metrics))
