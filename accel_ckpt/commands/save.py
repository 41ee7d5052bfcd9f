"""`save`: asks a running job for a checkpoint."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from accel_ckpt.catalog.catalog import Catalog
from accel_ckpt.catalog.entry import Entry
from accel_ckpt.errors import CheckpointError, escape, reporting_os_errors
from accel_ckpt.location import LocalPath
from accel_ckpt.store.folder import Form
from accel_ckpt.store.locks import folder_of_job
from accel_ckpt.store.remote.addresses import Address, local_path
from accel_ckpt.store.run_folder import SAVE_FILE
from accel_ckpt.store.transaction import is_being_written

_GRACE_SECONDS = 5.0
"""How long to wait for a job without a lock: one that has yet to save or resume, or whose file system has none."""
_TIMEOUT_SECONDS = 3600.0
_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Saved:
    """The outcome of `save`.

    Attributes:
        run: The folder that the job saves to.
        path: The new checkpoint. None without `wait`.
        step: Its step.
    """

    run: str
    path: str | None = None
    step: int | None = None


def save(run: Address, *, wait: bool = False) -> Saved:
    """Asks the job that is training in `run` to save within its next two steps.

    The job must have the callback, or call `save_if_due`. It may be on another machine that shares the folder.

    Args:
        run: The run's folder.
        wait: Return only once the checkpoint is committed, and its model is ready.

    Returns:
        A `Saved`.

    Raises:
        CheckpointError: No job is there, it ended without saving, or it did not save within an hour.

    Example:
        >>> accel_ckpt.save("run", wait=True).path
        'run/checkpoint-437'
    """
    top = local_path(run)
    with reporting_os_errors("ask for a save in", top):
        before = Catalog.read(LocalPath(top)).entries
        folder = folder_of_job(top)
        request = (folder or top) / SAVE_FILE
        request.touch()
        try:
            if not folder and not _wait_until(lambda: not request.exists(), _GRACE_SECONDS):
                raise CheckpointError(
                    f"No job is running in {escape(top)}: none has locked it, and none took the request within "
                    f"{_GRACE_SECONDS:.0f} s. A job takes the lock when it resumes or first saves."
                )
            if not wait:
                return Saved(str(request.parent))
            new = _wait_for_new(top, before, was_locked=bool(folder))
        except BaseException:
            request.unlink(missing_ok=True)  # Or the next job would take it.
            raise
        request.unlink(missing_ok=True)  # A save of the script's own may have come first.
    return Saved(str(request.parent), str(new.folder), new.known_step)


def _wait_until(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def _wait_for_new(top: Path, before: list[Entry], was_locked: bool) -> Entry:
    """Waits for a new checkpoint. One that was already being written holds an earlier state, and does not count."""
    known = {entry.key for entry in before}
    begun = {entry.name for entry in before if entry.form is Form.INCOMPLETE}
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while (now := time.monotonic()) < deadline:
        is_locked = bool(folder_of_job(top))
        has_ended = was_locked and not is_locked
        was_locked = was_locked or is_locked
        line = Catalog.read(LocalPath(top)).on_line
        if new := next((e for e in line if e.manifest and e.key not in known and e.name not in begun), None):
            if not is_being_written(new.path):
                return new
        elif has_ended:
            raise CheckpointError(f"The job in {escape(top)} ended before it saved. Its log may say why.")
        time.sleep(max(_POLL_SECONDS, 2 * (time.monotonic() - now)))
    raise CheckpointError(f"The job in {escape(top)} has not saved within an hour. Check that it calls save_if_due.")
