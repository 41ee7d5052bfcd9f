"""`copy`: a checkpoint to or from a URL, verified."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from accel_ckpt.catalog.find import find_checkpoint
from accel_ckpt.checkpoint import checks
from accel_ckpt.checkpoint.saved import SavedCheckpoint
from accel_ckpt.errors import CheckpointError, DamageError, escape, first_few, reporting_os_errors
from accel_ckpt.formats.names import CLOSING_FILES, LATEST
from accel_ckpt.formats.zero.files import is_tag_folder
from accel_ckpt.location import LocalPath, Location
from accel_ckpt.progress import ProgressCallback, progress
from accel_ckpt.store.destination import Destination, require_space, write_new
from accel_ckpt.store.folder import EVERYTHING, MANIFEST, SCORES, TRAINERS_MARK, Form, form_of, marked_for_deletion
from accel_ckpt.store.manifest import FileRecord
from accel_ckpt.store.output import output_at, require_a_folders_name, require_no_upload
from accel_ckpt.store.remote import transfer
from accel_ckpt.store.remote.addresses import Address, locate
from accel_ckpt.store.transaction import is_being_written


@dataclass(frozen=True)
class Copied:
    """The outcome of `copy`.

    Attributes:
        source: The checkpoint that was chosen.
        path: Where its copy lies.
        files: How many files were copied, apart from the manifest.
        bytes: Their size.
        notes: What was chosen, and what was left out.
    """

    source: str
    path: str
    files: int
    bytes: int
    notes: tuple[str, ...]


def copy(source: Address, destination: Address) -> Copied:
    """Copies a checkpoint, checking each file on its way. The copy counts as incomplete until all have arrived.

    Args:
        source: A checkpoint's folder, a run's folder (its newest checkpoint is taken) or a weights file, as a path
            or a URL.
        destination: A folder, a bucket's URL or `hf://org/name`. It must be new, empty, or left by an interrupted
            copy. A repository that does not exist is made private.

    Returns:
        A `Copied`.

    Raises:
        CheckpointError: The source is damaged, the destination is not empty, or the transfer fails.

    Example:
        >>> accel_ckpt.copy("run/checkpoint-200", "s3://bucket/run/checkpoint-200")
    """
    checkpoint, target = find_checkpoint(source), locate(destination)
    require_a_folders_name(target, destination, checkpoint.path)
    top = checkpoint.folder if checkpoint.manifest else checkpoint.path
    files: dict[str, FileRecord | None]
    if top.is_file():
        top, files = top.parent, dict.fromkeys([top.name, *checks.files_to_check(checkpoint)])
    else:  # The user's own files come along.
        files = dict.fromkeys(transfer.plain_files(top)) | transfer.files_of(top)
    if problems := checks.check_quickly(checkpoint):
        raise DamageError(*checks.first_for_each_file(problems))
    files = {name: record for name, record in files.items() if (top / name).is_file()}

    notes, latest = list(checkpoint.notes), b""
    if other_tags := _other_tags(checkpoint, top):
        notes.append(f"Other tags were not copied: {first_few(other_tags)}.")
        left_out = {*other_tags, LATEST}
        files = {name: record for name, record in files.items() if name.partition("/")[0] not in left_out}
        if (top / LATEST).is_file():  # DeepSpeed loads the tag that it names, so the copy gets its own.
            latest = min(model.location.name for model in checkpoint.models.values()).encode()

    size = sum((top / name).size() for name in files)
    arrived = partial(_left_by_a_copy, {*files, LATEST, SCORES})
    with reporting_os_errors("write", target), progress("Copying", size) as advance:
        if isinstance(target, LocalPath):  # Not `output_at`, which would discard an interrupted download.
            require_no_upload(target)
            arrived(target)
            transfer.download(top, files, target.path, advance)
            if latest:
                transfer.put_bytes(target / LATEST, latest)
        else:
            with output_at(target, arrived, force=True) as staging:
                _upload(checkpoint, top, files, staging, advance)
                if latest:
                    write_new(staging / LATEST, latest)
    return Copied(str(checkpoint.path), str(target), len(files), size, tuple(notes))


def _other_tags(checkpoint: SavedCheckpoint, top: Location) -> list[str]:
    """The tags of other steps. Beside Trainer's or Accelerate's state, a further tag is part of the checkpoint."""
    if checkpoint.manifest or not CLOSING_FILES.isdisjoint(top.names()):
        return []
    chosen = {model.location.name for model in checkpoint.models.values()}
    return [name for name in top.names() if name not in chosen and is_tag_folder(top / name)]


def _upload(
    checkpoint: SavedCheckpoint, top: Location, files: transfer.Files, staging: Destination, advance: ProgressCallback
) -> None:
    without_record = () if checkpoint.manifest else checks.files_to_check(checkpoint)
    if problems := checks.check_files(checkpoint, without_record).problems:
        raise DamageError(*problems)
    if scores := transfer.joined_scores(top, checkpoint.manifest):
        files = {name: record for name, record in files.items() if name != SCORES}
        write_new(staging / SCORES, scores)
    require_space(staging, sum((top / name).size() for name in files))
    transfer.upload(top, files, LocalPath(staging) if isinstance(staging, Path) else staging, advance)
    if checkpoint.manifest:
        write_new(staging / MANIFEST, checkpoint.manifest.to_bytes())


def _left_by_a_copy(names: Collection[str], target: Location) -> list[str]:
    """The files that an interrupted copy of these `names` has left in `target`. Raises if it holds anything else."""
    if target.is_file() or (target.names() and not _is_begun_copy(target)):
        raise CheckpointError(f"{escape(target)} is not empty. Name a new folder.")
    arrived = [name for name in transfer.plain_files(target) if "/." not in f"/{name}"]
    if foreign := sorted(set(arrived).difference(names)):
        raise CheckpointError(
            f"{escape(target)} holds {first_few(foreign)} from an interrupted copy of another checkpoint. "
            "Empty it, or name a new folder."
        )
    return arrived


def _is_begun_copy(folder: Location) -> bool:
    """Tells an interrupted copy from a save, which is incomplete too, and must not be overwritten."""
    if form_of(folder) is not Form.INCOMPLETE or (isinstance(folder, LocalPath) and is_being_written(folder.path)):
        return False
    return TRAINERS_MARK not in folder.names() and marked_for_deletion(folder) != EVERYTHING
