"""Removing one checkpoint, for `prune` and for a job. If it is in use, these functions raise Busy."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from accel_ckpt.catalog.entry import Entry
from accel_ckpt.catalog.listing import read_entry
from accel_ckpt.commands.prune.files import saved_files
from accel_ckpt.errors import Kind, escape
from accel_ckpt.location import relative_to
from accel_ckpt.store.folder import UPLOAD_NOTES, Form
from accel_ckpt.store.lease import Busy
from accel_ckpt.store.reading import is_being_read
from accel_ckpt.store.scores import score_files
from accel_ckpt.store.transaction import ByMarker, is_being_written, take_over


def is_in_use(checkpoint: Path) -> bool:
    return is_being_read(checkpoint) or is_being_written(checkpoint)


def has_changed(entry: Entry) -> bool:
    """Whether a job has removed it, or saved under its name, since it was listed."""
    now = read_entry(entry.folder.fresh())
    return now is None or now.version != entry.version


@contextmanager
def as_listed(entry: Entry) -> Iterator[ByMarker]:
    """Locks a checkpoint against writers. Raises Busy if it was saved again or moved since `entry` was read."""
    with take_over(entry.path) as transaction:
        if entry.path.is_symlink():
            raise Busy(f"{escape(entry.folder)} was replaced by a link meanwhile.")
        now = read_entry(entry.folder)
        if now and now.form is not Form.INCOMPLETE and now.version != entry.version:
            raise Busy(f"{escape(entry.folder)} was saved again meanwhile.")
        yield transaction


def files_to_remove(entry: Entry, with_broken: bool = False) -> list[str]:
    """The files that its save wrote and nobody has changed. `with_broken` adds those that are damaged."""
    notes = [name for name in entry.names if name.startswith(UPLOAD_NOTES)] + score_files(entry.names)
    return sorted({*saved_files(entry.path), *notes, *(broken_files(entry) if with_broken else ())})


def broken_files(entry: Entry) -> list[str]:
    if not entry.manifest:
        return []
    broken = (problem for problem in entry.problems if problem.kind not in (Kind.MIXED_UP, Kind.MISSING))
    return [relative_to(entry.folder, problem.file) for problem in broken]


def remove(entry: Entry, with_broken: bool = False, everything: bool = False) -> None:
    """With `everything`, the user's files are deleted too, as they are by `total_limit` and `save_total_limit`."""
    if entry.path.is_file():
        if is_in_use(entry.path) or has_changed(entry):
            raise Busy(f"{escape(entry.folder)} is in use by a job or a command.")
        entry.path.unlink()
        return
    with as_listed(entry) as transaction:
        transaction.delete([] if everything else files_to_remove(entry, with_broken), everything)
