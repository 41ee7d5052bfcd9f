"""Pruning on a disk. `InBucket` has the same methods, and carries out the same plan."""

import os
import time
from contextlib import suppress
from functools import partial

from accel_ckpt.catalog.catalog import Catalog
from accel_ckpt.catalog.entry import Entry
from accel_ckpt.catalog.retention import REMOVE_DAMAGED, REMOVE_INCOMPLETE, Action, Verdict
from accel_ckpt.commands.prune.cut import CutDown, cut_down
from accel_ckpt.commands.prune.files import FreedSpace, saved_files
from accel_ckpt.commands.prune.remove import files_to_remove, is_in_use, remove
from accel_ckpt.errors import escape
from accel_ckpt.progress import ProgressCallback
from accel_ckpt.store import disk
from accel_ckpt.store.folder import EVERYTHING, MARK, STAGING, Form, is_bookkeeping, marked_for_deletion
from accel_ckpt.store.lease import Busy
from accel_ckpt.store.leftovers import clear_if_idle, is_left_over
from accel_ckpt.store.transaction import HIDDEN

IDLE_SECONDS = 600
"""Stock jobs and uploads take no lock, so their unfinished checkpoints count as dead after this long unchanged."""
IN_USE = "in use by a job or a command"
MAY_BE_ALIVE = "a job may still be writing it"


class OnDisk:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._freed = FreedSpace()

    def finish_interrupted(self) -> bool:
        """Completes the removals and cuts that were killed after their commit. False if there were none."""
        interrupted = list(filter(_was_interrupted, self._catalog.own))
        for entry in interrupted:
            with suppress(PermissionError):  # It is another user's, or write-protected.
                clear_if_idle(entry.path)
        return bool(interrupted)

    def obstacle(self, entry: Entry, verdict: Verdict) -> str | None:
        """Why the verdict cannot be carried out now, or None."""
        if is_in_use(entry.path):
            return IN_USE
        is_locked_by_writers = entry.manifest or STAGING in entry.names or HIDDEN.fullmatch(entry.name)
        if is_locked_by_writers or not (verdict == REMOVE_INCOMPLETE or entry.problems):
            return None
        try:
            changed = max(os.lstat(entry.path / name).st_mtime for name in ("", *disk.files_below(entry.path)))
        except FileNotFoundError:  # The job has just moved it.
            return IN_USE
        return MAY_BE_ALIVE if time.time() - changed < IDLE_SECONDS else None

    def forecast(self, entry: Entry, verdict: Verdict) -> tuple[int, int]:
        """The bytes that would be deleted, and those that would be written."""
        if verdict.action is Action.REMOVE:
            return self._freed.freed_by(entry.path, _files_of_removal(entry, verdict)), 0
        to_delete, written = CutDown(entry, partial(saved_files, entry.path)).forecast()
        return self._freed.freed_by(entry.path, to_delete), written

    def carry_out(self, entry: Entry, verdict: Verdict, advance: ProgressCallback) -> list[str]:
        """Returns the user's files that a removal has left. Raises Busy if it is in use, or not as it was listed."""
        if HIDDEN.fullmatch(entry.name):
            if not clear_if_idle(entry.path):
                raise Busy(f"{escape(entry.folder)} is {IN_USE}.")
            return []
        if verdict.action is Action.CUT_DOWN:
            cut_down(entry, advance)
            return []
        remove(entry, with_broken=verdict == REMOVE_DAMAGED)
        return disk.files_below(entry.path)


def _was_interrupted(entry: Entry) -> bool:
    """Whether a removal or a committed save was killed here. An uncommitted save is left to `--incomplete`."""
    if not is_left_over(entry.path) or entry.is_of_one_node:
        return False
    is_being_deleted = MARK in entry.names and marked_for_deletion(entry.folder) not in ([], EVERYTHING)
    has_other_files = not all(map(is_bookkeeping, entry.names))
    return is_being_deleted or entry.form is not Form.INCOMPLETE or (STAGING in entry.names and has_other_files)


def _files_of_removal(entry: Entry, verdict: Verdict) -> list[str]:
    if entry.path.is_file():
        return [""]
    every = disk.files_below(entry.path)
    if HIDDEN.fullmatch(entry.name):
        return every
    staged = (name for name in every if name.startswith(f"{STAGING}/"))
    return [*files_to_remove(entry, with_broken=verdict == REMOVE_DAMAGED), *staged]
