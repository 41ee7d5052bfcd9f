"""`ls`: a run's checkpoints, from their manifests alone."""

from dataclasses import dataclass, field
from datetime import datetime

from accel_ckpt.errors import UnsupportedError, UsageError, escape
from accel_ckpt.store.folder import MANIFEST, STOCK_FOLDER
from accel_ckpt.store.remote.addresses import Address, locate
from accel_ckpt.store.run_folder import DAMAGED, RunEntry, entry_of, find_run, list_run


@dataclass(frozen=True)
class Listed:
    path: str
    name: str
    state: str
    """complete, incomplete, stock, damaged (its manifest), newer format, or set aside."""
    step: int | None = None
    created: datetime | None = None
    bytes: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)


def ls(run: Address) -> list[Listed]:
    """Oldest first, after any that a resume has set aside."""
    folder = locate(run)

    def is_part(name: str) -> bool:
        """DeepSpeed's own tags are checkpoints of a run; Accelerate's, and Trainer's one, are parts of a checkpoint."""
        is_own_tag = name.startswith("global_step") and not {MANIFEST, "trainer_state.json"} & set(folder.names())
        return bool(STOCK_FOLDER.fullmatch(name)) and not is_own_tag

    itself = list(filter(None, [entry_of(folder)]))
    entries = [entry for entry in find_run(folder) if not (itself and is_part(entry.folder.name))] or itself
    if not entries and not folder.is_dir():
        raise UsageError(f"{escape(folder)} is no folder. Give the folder that holds a run's checkpoints.")
    return [*(_listed(entry, "set aside") for entry in list_run(folder / DAMAGED)), *map(_listed, entries)]


def _listed(entry: RunEntry, state: str | None = None) -> Listed:
    if entry.error and not state:
        state = "newer format" if isinstance(entry.error, UnsupportedError) else "damaged"
    known = (str(entry.folder), entry.folder.name, state or entry.state.value)
    if not (manifest := entry.manifest):
        return Listed(*known)
    if manifest.nodes and not state:
        known = (*known[:2], f"complete, on {len(manifest.nodes)} nodes")
    size = sum(record.size for record in manifest.files.values())
    return Listed(*known, manifest.step, manifest.created, size, dict(manifest.metrics))
