"""`score`: records numbers that were measured on a checkpoint after its save."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from accel_ckpt.catalog.entry import Entry
from accel_ckpt.catalog.listing import list_run, read_entry
from accel_ckpt.catalog.selector import selected
from accel_ckpt.errors import CheckpointError, UsageError, escape, reporting_os_errors
from accel_ckpt.formats.names import LIGHTNING_SUFFIX
from accel_ckpt.location import LocalPath, Location
from accel_ckpt.store.folder import MADE_FROM, REMOVING, UNSHARDED, Form
from accel_ckpt.store.reading import ReadHandle
from accel_ckpt.store.remote import transfer
from accel_ckpt.store.remote.addresses import Address, locate
from accel_ckpt.store.remote.base import without_secrets
from accel_ckpt.store.remote.buckets import BucketPath
from accel_ckpt.store.scores import add_scores, as_numbers, next_score_file, scores_text
from accel_ckpt.store.transaction import begin, is_being_written


@dataclass(frozen=True)
class Scored:
    """The outcome of `score`.

    Attributes:
        path: The checkpoint.
        metrics: All that it has now.
    """

    path: str
    metrics: dict[str, float]


def score(source: Address, scores: Mapping[str, float] | None = None, /, **named: float) -> Scored:
    """Records numbers for a checkpoint. `ls`, `RUN@min:`, `RUN@max:` and `keep_best` then see them as its metrics.

    Args:
        source: A checkpoint on a disk or in a bucket, ours or stock, or the model folder that `watch` gave a command.
        scores: The numbers by name. One replaces an earlier score or metric of its name.
        **named: Further numbers.

    Returns:
        A `Scored`.

    Raises:
        CheckpointError: `source` is no finished checkpoint, a value is no number, or the folder cannot be written.

    Example:
        >>> accel_ckpt.score("run@400", {"accuracy": 0.71})
    """
    if not isinstance(scores, Mapping | None):
        raise UsageError(f"A score needs a name, as in score(source, accuracy={scores!r}).")
    numbers = as_numbers({**(scores or {}), **named})
    if not numbers or "" in numbers:
        raise UsageError("Give at least one score, and each a name, as in accuracy=0.71.")
    with reporting_os_errors("write", without_secrets(source)):
        folder = _checkpoint_of(locate(selected(source)))
        entry = _add_on_disk(folder, numbers) if isinstance(folder, LocalPath) else _add_in_bucket(folder, numbers)
    return Scored(str(folder), entry.metrics | numbers)


def _add_on_disk(folder: LocalPath, numbers: dict[str, float]) -> Entry:
    if not is_being_written(folder.path):  # A transaction would clear away the mark of a half-uploaded one.
        _finished(folder)
    handle = ReadHandle(folder)
    with begin(folder.path, is_checkpoint=False):  # It waits for a save, and for another `score`.
        entry = _finished(folder)
        add_scores(folder, entry.save_id, numbers)
    handle.release()
    return entry


def _add_in_bucket(folder: Location, numbers: dict[str, float]) -> Entry:
    entry, name = _finished(folder), next_score_file(folder)
    transfer.put_bytes(folder / name, scores_text(folder, entry.save_id, numbers))
    now = read_entry(folder.fresh())
    if now is None or now.key != entry.key or REMOVING in now.names:
        assert isinstance(folder, BucketPath)
        folder.remove([name])
        raise CheckpointError(f"{escape(folder)} is being pruned, so it was not scored. If it stays, score it again.")
    return entry


def _finished(folder: Location) -> Entry:
    entry = read_entry(folder)
    if entry is None or entry.form is Form.INCOMPLETE or entry.error:
        raise UsageError(f"{escape(folder)} is incomplete or damaged, so it cannot be scored.")
    return entry


def _checkpoint_of(path: Location) -> Location:
    if isinstance(path, LocalPath) and (path / MADE_FROM).is_file():
        path = locate(os.fsdecode((path.path / MADE_FROM).read_bytes()))
    if path.is_file() and path.name.endswith(LIGHTNING_SUFFIX):
        raise UsageError(f"{escape(path)} is one file, and a score is kept in its checkpoint's folder.")
    folder = path.parent if path.is_file() else path
    folder = folder.parent.parent if folder.parent.name == UNSHARDED else folder
    entries = list_run(folder)
    if [str(entry.folder) for entry in entries] != [str(folder)]:
        steps = [entry.step for entry in entries]
        hint = f" Name one of its checkpoints, as in {escape(path)}@{max(steps)}." if steps else ""
        raise UsageError(f"{escape(path)} is no checkpoint.{hint}")
    return folder
