"""`score`: records numbers that were measured on a checkpoint after its save."""

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from accel_ckpt.checkpoint.member import Member
from accel_ckpt.checkpoint.selector import selected
from accel_ckpt.checkpoint.survey import Survey
from accel_ckpt.errors import UsageError, escape, reporting_os_errors
from accel_ckpt.location import LocalPath
from accel_ckpt.store.abilities import abilities_of
from accel_ckpt.store.folder import MADE_FROM, UNSHARDED
from accel_ckpt.store.lock_file import Busy
from accel_ckpt.store.locks import Lock, ReadLease, lock_folder
from accel_ckpt.store.remote.addresses import Address, local_path
from accel_ckpt.store.run_folder import entry_of
from accel_ckpt.store.scores import add_scores, as_numbers

_PATIENCE_SECONDS = 1800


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
        source: A local checkpoint, ours or stock, or the model folder that `watch` gave a command.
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
    if not (numbers := as_numbers({**(scores or {}), **named})) or not all(numbers):
        raise UsageError("Give at least one score, and each a name, as in accuracy=0.71.")
    with reporting_os_errors("write", source):
        folder = _checkpoint_of(local_path(selected(source)))
        held = [ReadLease(folder), _wait_for_lock(folder.path)]
        if not (entry := entry_of(folder)) or not Member(entry).is_usable:
            raise UsageError(f"{escape(folder)} is incomplete or damaged, so it cannot be scored.")
        abilities_of(folder.path)
        add_scores(folder, entry.manifest.id if entry.manifest else None, numbers)
        held.clear()
    return Scored(str(folder), Member(entry).metrics | numbers)


def _checkpoint_of(path: Path) -> LocalPath:
    if (path / MADE_FROM).is_file():
        return LocalPath(os.fsdecode((path / MADE_FROM).read_bytes()))
    folder = LocalPath(path.parent if path.is_file() else path)
    folder = folder.parent.parent if folder.parent.name == UNSHARDED else folder
    members = Survey(folder).members
    if [str(member.folder) for member in members] != [str(folder)]:
        hint = f" Name one of its checkpoints, as in {escape(path)}@{members[-1].step}." if members else ""
        raise UsageError(f"{escape(path)} is no checkpoint.{hint}")
    return folder


def _wait_for_lock(folder: Path) -> Lock:
    """A save holds it until its unsharded copy is written, and so does another `score`."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with suppress(Busy):
            return lock_folder(folder)
        time.sleep(0.05)
    return lock_folder(folder)
