"""`copy`: a checkpoint to or from a URL, verified."""

from dataclasses import dataclass

from accel_ckpt.catalog.find import find_checkpoint
from accel_ckpt.checkpoint import checks
from accel_ckpt.errors import CheckpointError, DamageError, escape, first_few, reporting_os_errors
from accel_ckpt.formats.names import CLOSING_FILES, LATEST
from accel_ckpt.formats.zero.files import is_tag_folder
from accel_ckpt.location import LocalPath, Location
from accel_ckpt.progress import progress
from accel_ckpt.store.folder import EVERYTHING, MANIFEST, MARK, TRAINERS_MARK, Form, form_of, marked_for_deletion
from accel_ckpt.store.manifest import FileRecord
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
        destination: A folder or a bucket's URL. It must be new, empty, or left by an interrupted copy.

    Returns:
        A `Copied`.

    Raises:
        CheckpointError: The source is damaged, the destination is not empty, or the transfer fails.

    Example:
        >>> accel_ckpt.copy("run/checkpoint-200", "s3://bucket/run/checkpoint-200")
    """
    checkpoint, target = find_checkpoint(source), locate(destination)
    if target.is_file() or (target.names() and not _is_begun_copy(target)):
        raise CheckpointError(f"{escape(target)} is not empty. Name a new folder.")
    top = checkpoint.folder if checkpoint.manifest else checkpoint.path
    files: dict[str, FileRecord | None]
    if top.is_file():
        top, files = top.parent, dict.fromkeys([top.name, *checks.files_to_check(checkpoint)])
    else:  # The user's own files come along.
        files = dict.fromkeys(transfer.plain_files(top)) | transfer.files_of(top)
    if problems := checks.check_quickly(checkpoint):
        raise DamageError(*checks.first_for_each_file(problems))
    chosen = {model.location.name for model in checkpoint.models.values()}
    # Beside Trainer's or Accelerate's state, a further tag is part of the checkpoint, and not another step.
    is_run_of_tags = not checkpoint.manifest and CLOSING_FILES.isdisjoint(top.names())
    other_tags = {name for name in top.names() if is_run_of_tags and name not in chosen and is_tag_folder(top / name)}
    left_out = other_tags | ({LATEST} if other_tags else set())
    files = {n: record for n, record in files.items() if (top / n).is_file() and n.partition("/")[0] not in left_out}
    arrived = {name for name in transfer.plain_files(target) if "/." not in f"/{name}"}
    if foreign := sorted(arrived - {*files, LATEST}):
        raise CheckpointError(
            f"{escape(target)} holds {first_few(foreign)} from an interrupted copy of another checkpoint. "
            "Empty it, or name a new folder."
        )
    notes = list(checkpoint.notes)
    if other_tags:
        notes.append(f"Other tags were not copied: {first_few(sorted(other_tags))}.")
    size = sum((top / name).size() for name in files)
    with reporting_os_errors("write", target), progress("Copying", size) as advance:
        if isinstance(target, LocalPath):
            transfer.download(top, files, target.path, advance)
        else:
            unvouched = () if checkpoint.manifest else checks.files_to_check(checkpoint)
            if problems := checks.check_files(checkpoint, unvouched).problems:
                raise DamageError(*problems)
            transfer.begin_upload(target)
            transfer.upload(top, files, target, advance)
            if manifest := checkpoint.manifest:
                transfer.put(target / MANIFEST, lambda: [manifest.to_bytes()])
            target.remove([MARK])  # type: ignore[attr-defined]  # Only a bucket takes an upload.
        if other_tags and (top / LATEST).is_file():  # DeepSpeed's loader goes by it.
            transfer.put(target / LATEST, lambda: [min(chosen).encode()])
    return Copied(str(checkpoint.path), str(target), len(files), size, tuple(notes))


def _is_begun_copy(folder: Location) -> bool:
    """A save that is under way is incomplete too, and must not be written over."""
    if form_of(folder) is not Form.INCOMPLETE or (isinstance(folder, LocalPath) and is_being_written(folder.path)):
        return False
    return TRAINERS_MARK not in folder.names() and marked_for_deletion(folder) != EVERYTHING
