"""From a broken checkpoint to a whole one, or else to its weights and what is left beside them, with a report."""

import json
from collections import Counter
from dataclasses import asdict, dataclass
from functools import partial

from accel_ckpt.catalog.find import find_checkpoint
from accel_ckpt.checkpoint import checks
from accel_ckpt.checkpoint.saved import SavedCheckpoint
from accel_ckpt.commands.recover import neighbours, output
from accel_ckpt.commands.recover.archives import Archives
from accel_ckpt.commands.recover.models import rescue_models
from accel_ckpt.commands.recover.remains import RemainsWriter, is_of_a_job
from accel_ckpt.commands.recover.standing import LOST, PROVED, Rescue, Standing
from accel_ckpt.errors import CheckpointError, UsageError, escape, first_few
from accel_ckpt.location import relative_to
from accel_ckpt.store.destination import (
    write_new,
)
from accel_ckpt.store.folder import RECOVERY_REPORT
from accel_ckpt.store.output import output_at, require_a_folders_name
from accel_ckpt.store.remains import Remains
from accel_ckpt.store.remote.addresses import Address, locate, real_path


@dataclass(frozen=True)
class Recovery:
    """The outcome of `recover`, which is also written to accel_ckpt.recovery.json in `path`.

    Attributes:
        source: The checkpoint that was chosen.
        path: The folder that was written.
        is_whole: Whether `path` is a whole checkpoint, from which a job resumes exactly.
        tensors: The `Standing` of each weight, by model and then by name.
        notes: What was chosen, and what is not proved.
        remains: If it is not whole, but a job can go on from it: the step, and the state that is lost.
            None if it is whole, or holds only weights.
    """

    source: str
    path: str
    is_whole: bool
    tensors: dict[str, dict[str, Standing]]
    notes: tuple[str, ...]
    remains: Remains | None = None

    @property
    def lost(self) -> list[str]:
        """The names of the weights that could not be recovered."""
        return [name for named in self.tensors.values() for name, found in named.items() if found.standing == LOST]


def recover(
    source: Address, destination: Address, *, like: Address | None = None, config: Address | None = None
) -> Recovery:
    """Saves what is left of a damaged checkpoint: all of it if possible, or else its weights and what else is sound.

    If no weight is lost, the manager and the callback resume from the output at its step, with a fresh optimizer where
    that state was lost. It never changes the source, never fills a gap, and never mixes steps.

    Args:
        source: A checkpoint's folder, a run's folder (its newest checkpoint is taken) or a weights file, as a path
            or a URL.
        destination: A new or empty folder, on a disk or in a bucket, outside the checkpoint.
        like: For a DCP folder without its `.metadata`: another checkpoint of the same run, on as many ranks.
        config: The model's config, as a folder, a file or a Hub name, or a `torch.save` of its state dict. For a DCP
            folder without its `.metadata` it gives the weights, if there is no checkpoint for `like`.

    Returns:
        A `Recovery`. Look at its `lost`: missing weights are left out, and raise no error.

    Raises:
        CheckpointError: Nothing can be recovered, or the destination is not empty.

    Example:
        >>> report = accel_ckpt.recover("run/checkpoint-500", "rescued")
        >>> report.is_whole, report.lost
        (True, [])
    """
    target = locate(destination)
    checkpoint = find_checkpoint(source, whole_only=False, despite_manifest=True)
    require_a_folders_name(target, destination, checkpoint.path)
    if real_path(target).is_relative_to(real_path(checkpoint.path)):
        raise UsageError(f"{escape(target)} lies in the checkpoint, which recover never changes. Name another folder.")
    if (checkpoint.folder / RECOVERY_REPORT).is_file() and (checkpoint.notes or checkpoint.remains):
        raise UsageError(f"{escape(checkpoint.path)} is what recover wrote, with gaps. Run it on the original.")
    has_hooks_models = _has_sound_models_of_hooks(checkpoint)
    if not (checkpoint.models or has_hooks_models):
        raise CheckpointError(f"{escape(checkpoint.path)} holds no model. {neighbours.advice(checkpoint)}")
    archives = Archives(partial(neighbours.is_foreign, checkpoint), checkpoint.manifest is not None)
    with output_at(target) as staging:
        rescues = rescue_models(checkpoint, archives, like, config)
        notes = [*checkpoint.notes, *_notes(checkpoint, rescues)]
        paths = output.paths_of(checkpoint, rescues)
        is_whole = output.write_whole(checkpoint, rescues, staging)
        remains, optimizers = None, None
        if not is_whole:
            output.write_weights(checkpoint, rescues, paths, staging)
            output.write_configs(checkpoint, staging, config)
            lacks_weights = any(r.lost for r in rescues.values()) or (checkpoint.by_hooks and not has_hooks_models)
            if lacks_weights or not is_of_a_job(checkpoint):
                notes += _left_behind(checkpoint)
            else:
                other = None if like is None else find_checkpoint(like, whole_only=False).folder
                writer = RemainsWriter(checkpoint, rescues, paths, archives, other)
                remains, optimizers = writer.write(staging), writer.parts
                notes += remains.losses()
        standings = {name: rescue.standings for name, rescue in rescues.items()}
        report = Recovery(str(checkpoint.path), str(target), is_whole, standings, tuple(notes), remains)
        content = json.dumps({**asdict(report), "lost": report.lost}, indent=1)
        write_new(staging / RECOVERY_REPORT, content.encode())
        if checkpoint.manifest and not is_whole:
            output.write_manifest(checkpoint, paths, optimizers, staging)
    return report


def _has_sound_models_of_hooks(checkpoint: SavedCheckpoint) -> bool:
    """Whether save hooks wrote models and all are intact. Load hooks read those files, so they are never rebuilt."""
    folders = {
        relative_to(checkpoint.folder, model.location).partition("/")[0] for model in checkpoint.by_hooks.values()
    }
    if not folders:
        return False
    names = [name for name in checks.files_to_check(checkpoint) if name.partition("/")[0] in folders]
    return not checks.check_files(checkpoint, names).problems


def _left_behind(checkpoint: SavedCheckpoint) -> list[str]:
    """A note on the files that were not copied and may hold weights, and so are a reason to keep the original."""
    registered = [name for name in checkpoint.path.names() if name.startswith("custom_checkpoint_")]
    if not (names := [*checkpoint.by_hooks, *registered]):
        return []
    return [
        f"What save hooks and registered objects wrote is not in the output: {first_few(names)}. "
        f"Copy it from {escape(checkpoint.path)} before you delete that."
    ]


def _notes(checkpoint: SavedCheckpoint, rescues: dict[str, Rescue]) -> list[str]:
    counts = Counter(found.standing for rescue in rescues.values() for found in rescue.standings.values())
    doubtful = [word for word in counts if word not in (PROVED, LOST)]
    notes = [f"Warning: {counts[word]} tensors are {word}, not proved." for word in doubtful]
    if not checkpoint.manifest:
        notes.append(
            "Checksums prove each file. Without a manifest, a file of another save shows only if it has a step."
        )
    if lost := [name for rescue in rescues.values() for name in rescue.lost]:
        notes.append(f"{len(lost)} tensors are lost, and left out: {first_few(lost)}. {neighbours.advice(checkpoint)}")
    return notes
