"""A run's folder: its checkpoints, in the order in which they were saved."""

import os
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from accel_ckpt.errors import DamageError, UnsupportedError
from accel_ckpt.location import LocalPath, Location
from accel_ckpt.store import disk
from accel_ckpt.store.folder import State, read_manifest, state_of

if TYPE_CHECKING:
    from accel_ckpt.store.manifest import Manifest

NAMED_AUTOMATICALLY = re.compile(r"checkpoint[-_]\d+(\.[0-9a-f]{8})?(\.mirror)?")
"""The suffixes are those of a checkpoint whose name another save has taken."""
_AUTOMATIC = "checkpoint-0"
DAMAGED = "damaged"
"""Where a resume sets damaged checkpoints aside."""


@dataclass(frozen=True)
class RunEntry:
    folder: Location
    state: State
    manifest: "Manifest | None" = None
    error: DamageError | UnsupportedError | None = None
    """Why a complete checkpoint's manifest could not be read."""

    @property
    def number(self) -> int:
        """The number in its name, which is all that orders a checkpoint without a manifest."""
        return number_in(self.folder.name)

    @property
    def key(self) -> str:
        """What a lineage calls it."""
        return self.manifest.id if self.manifest else self.folder.name

    @property
    def step(self) -> int:
        return self.manifest.step if self.manifest else self.number

    @property
    def health(self) -> str | None:
        return self.manifest.health if self.manifest else None

    def is_healthier_than(self, other: "Manifest") -> bool:
        """One that nobody has looked at may hold the same Inf."""
        return (self.health, other.health) in (("finite", "inf"), ("finite", "nan"), ("inf", "nan"), (None, "nan"))

    @property
    def series(self) -> str:
        """The same for names that differ only in their numbers."""
        name = self.folder.name
        return _AUTOMATIC if NAMED_AUTOMATICALLY.fullmatch(name) else re.sub(r"\d+", "0", name)


def base_name(name: str) -> str:
    """The name that it was saved under."""
    return re.sub(r"(\.[0-9a-f]{8})?(\.mirror)?$", "", name, count=1)


def number_in(name: str) -> int:
    numbers = re.findall(r"\d{1,18}", name)
    return int(numbers[-1]) if numbers else -1


def move_aside(folder: Path, beside: Path) -> Path:
    disk.make_folder(aside := beside / DAMAGED)
    names = (folder.name + (f".{number}" if number else "") for number in count())
    disk.move_folder(folder, target := next(aside / name for name in names if not (aside / name).exists()))
    return target


def entry_of(folder: Location) -> RunEntry | None:
    if (state := state_of(folder)) is None:
        return None
    try:
        return RunEntry(folder, state, read_manifest(folder) if state is State.COMPLETE else None)
    except (DamageError, UnsupportedError) as error:
        return RunEntry(folder, state, error=error)


def folders_in(run: Location) -> list[str]:
    """The names that may be checkpoints. What cannot be opened, such as `lost+found`, is none unless named as one."""

    def can_be_opened(name: str) -> bool:
        return not isinstance(run, LocalPath) or os.access(os.path.join(run.path, name, ""), os.R_OK | os.X_OK)

    names = (name for name in run.names() if not name.startswith(".") and name != "lost+found")
    return [name for name in names if NAMED_AUTOMATICALLY.fullmatch(name) or can_be_opened(name)]


def list_run(run: Location) -> list[RunEntry]:
    """Oldest first. Reads manifests and nothing else."""
    return in_order(entry for name in folders_in(run) if (entry := entry_of(run / name)))


def in_order(unordered: Iterable[RunEntry]) -> list[RunEntry]:
    entries = list(unordered)
    ours = [(entry.series, entry.number, entry.manifest) for entry in entries if entry.manifest]

    def order(entry: RunEntry) -> tuple[int, int, int, float]:
        if entry.manifest:
            return entry.manifest.sequence, 0, entry.manifest.step, entry.manifest.created.timestamp()
        # It follows the last of ours with a lower number in a name of its kind. A backup's date is no step.
        own = entry.series, entry.number
        lower = [manifest for series, number, manifest in ours if series == own[0] and 0 <= number <= own[1]]
        before = (m.sequence for m in lower if entry.state is not State.STOCK or entry.folder.name not in m.follows)
        return max(before, default=-1), 1 + (own[0] == _AUTOMATIC), own[1], 0

    return sorted(entries, key=order)


def find_run(folder: Location) -> list[RunEntry]:
    """Also finds the checkpoints that Accelerate's automatic naming puts one level down."""
    entries = list_run(folder)
    if all(entry.state is State.INCOMPLETE for entry in entries):
        return [*list_run(folder / "checkpoints"), *entries]
    return entries


def next_sequence(entries: Iterable[RunEntry], after: int) -> int:
    """The clock puts it after saves that this folder has not seen, such as those on a mirror."""
    highest = max([after, *(entry.manifest.sequence for entry in entries if entry.manifest)])
    return max(highest + 1, time.time_ns() // 10**6)


def stock_ahead_of(entries: Iterable[RunEntry], folder: Location) -> list[str]:
    """The stock checkpoints that would pass for newer than a save to `folder`."""
    new = RunEntry(folder, State.COMPLETE)
    stock = (entry for entry in entries if entry.state is State.STOCK and entry.folder.name != folder.name)
    return [entry.folder.name for entry in stock if entry.series == new.series and entry.number >= new.number]
