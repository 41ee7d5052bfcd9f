"""A run's folder: its checkpoints, in the order in which they were saved."""

import os
import re
import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

import xxhash

from accel_ckpt.errors import DamageError, UnsupportedError
from accel_ckpt.formats.names import AUTOMATIC_FOLDER, series_of
from accel_ckpt.location import LocalPath, Location
from accel_ckpt.store import disk
from accel_ckpt.store.folder import MANIFEST, SCORES, STAGING, State, is_saved_over, manifest_in, state_by_names
from accel_ckpt.store.scores import read_scores

if TYPE_CHECKING:
    from accel_ckpt.store.manifest import Manifest

NAMED_AUTOMATICALLY = re.compile(r"checkpoint[-_]\d+(\.[0-9a-f]{8})?(\.mirror)?")
"""The suffixes are those of a checkpoint whose name another save has taken."""
_AUTOMATIC_SERIES = "checkpoint-0"
LINE_RECORD = re.compile(r"\.accel_ckpt\.line\.\d+\.json")
"""The files that store/lineage.py keeps beside the checkpoints."""
DAMAGED = "damaged"
"""Where a resume sets damaged checkpoints aside."""


@dataclass(frozen=True)
class RunEntry:
    folder: Location
    state: State
    manifest: "Manifest | None" = None
    """Without its list of files, if it comes from a listing."""
    error: DamageError | UnsupportedError | None = field(default=None, compare=False)
    """Why a complete checkpoint's manifest could not be read."""
    size: int | None = field(default=None, compare=False)
    """Of the files in its manifest."""
    digest: int | None = field(default=None, compare=False)
    """Of its manifest's text."""
    scores: dict[str, float] = field(default_factory=dict)
    cut_from_stock: "Manifest | None" = None
    """The manifest that a stock checkpoint got when it was cut down. It has no place in a lineage, so is kept apart."""

    @cached_property
    def metrics(self) -> dict[str, float]:
        saved = self.manifest or self.cut_from_stock
        return (saved.metrics if saved else {}) | self.scores

    @cached_property
    def is_weights_only(self) -> bool:
        return bool(self.cut_from_stock or (self.manifest and self.manifest.weights_only))

    @property
    def is_skimmed(self) -> bool:
        """Whether its manifest has yet to be checked."""
        return self.manifest is not None and self.digest is None

    @cached_property
    def name(self) -> str:
        return self.folder.name

    @cached_property
    def number(self) -> int:
        """The number in its name, which is all that orders a checkpoint without a manifest."""
        return number_in(self.name)

    @cached_property
    def key(self) -> str:
        """What a lineage calls it."""
        return self.manifest.id if self.manifest else self.name

    @cached_property
    def step(self) -> int:
        return self.manifest.step if self.manifest else self.number

    @cached_property
    def health(self) -> str | None:
        return self.manifest.health if self.manifest else None

    def is_healthier_than(self, other: "Manifest") -> bool:
        """One that nobody has looked at may hold the same Inf."""
        return (self.health, other.health) in (("finite", "inf"), ("finite", "nan"), ("inf", "nan"), (None, "nan"))

    @cached_property
    def saved_as(self) -> tuple[int, int, int, float] | None:
        """Its place in the order of saves, if its manifest tells."""
        return (saved.sequence, 0, saved.step, saved.created.timestamp()) if (saved := self.manifest) else None

    @cached_property
    def is_named_automatically(self) -> bool:
        return bool(NAMED_AUTOMATICALLY.fullmatch(self.name))

    @cached_property
    def series(self) -> str:
        """The same for names that differ only in their numbers."""
        return _AUTOMATIC_SERIES if self.is_named_automatically else series_of(self.name)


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


def entry_of(folder: Location, earlier: RunEntry | None = None, may_skim: bool = False) -> RunEntry | None:
    """It reads the folder in any case, but does not parse the manifest of an `earlier` entry again."""
    if (state := state_by_names(folder, names := folder.names())) is State.COMPLETE:
        file = manifest_in(folder) if STAGING in names else folder / MANIFEST
        entry = _with_manifest(folder, file, earlier, may_skim)
    elif state:
        entry = RunEntry(folder, state)
    else:
        return None
    if entry.manifest and is_saved_over(folder, entry.manifest):
        entry = RunEntry(folder, State.STOCK)
    elif entry.manifest and entry.manifest.was_stock:
        entry = RunEntry(folder, State.STOCK, size=entry.size, cut_from_stock=entry.manifest)
    if SCORES in names:
        return replace(entry, scores=read_scores(folder, entry.manifest.id if entry.manifest else None))
    return entry


def _with_manifest(folder: Location, file: Location, earlier: RunEntry | None, may_skim: bool) -> RunEntry:
    from accel_ckpt.store.manifest import Manifest, text_of  # A stock run need not pay for pydantic's import.

    state = State.COMPLETE
    if may_skim and not (earlier and earlier.digest) and (head := Manifest.skim(file)):
        return RunEntry(folder, state, head)
    try:
        text = text_of(file)
        digest = xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"))
        if earlier and earlier.digest == digest:
            return RunEntry(folder, state, earlier.manifest, None, earlier.size, digest)
        manifest = Manifest.from_text(text, file)
    except (DamageError, UnsupportedError) as error:
        return RunEntry(folder, state, error=error)
    size = sum(record.size for record in manifest.files.values())
    manifest.files.clear()  # They would be most of what a job remembers, and of what its ranks exchange.
    return RunEntry(folder, state, manifest, None, size, digest)


def folders_in(run: Location) -> list[str]:
    return [name for name in run.names() if may_be_a_checkpoint(run, name)]


def may_be_a_checkpoint(run: Location, name: str) -> bool:
    """What cannot be opened, such as `lost+found`, is none unless named as one."""
    if name.startswith(".") or name == "lost+found":
        return False
    if NAMED_AUTOMATICALLY.fullmatch(name) or not isinstance(run, LocalPath):
        return True
    path = os.path.join(run.path, name)
    if os.path.islink(path) and os.path.dirname(os.path.realpath(path)) == os.path.realpath(run.path):
        return False  # A second name, such as `last-checkpoint`, which its owner moves from save to save.
    return os.access(os.path.join(path, ""), os.R_OK | os.X_OK)


def list_run(run: Location) -> list[RunEntry]:
    """Oldest first. Reads manifests and nothing else."""
    return in_order(entry for name in folders_in(run) if (entry := entry_of(run / name)))


def in_order(unordered: Iterable[RunEntry]) -> list[RunEntry]:
    entries = list(unordered)
    by_series = defaultdict[str, list[RunEntry]](list)
    if not all(entry.manifest for entry in entries):
        for entry in sorted((e for e in entries if e.manifest and e.number >= 0), key=lambda e: e.number):
            by_series[entry.series].append(entry)

    def guess(entry: RunEntry) -> tuple[int, int, int, float]:
        # It follows the last of ours with a lower number in a name of its kind. A backup's date is no step.
        ours = by_series[entry.series]
        lower = (e.manifest for e in ours[: bisect_right(ours, entry.number, key=lambda e: e.number)] if e.manifest)
        before = (m.sequence for m in lower if entry.state is not State.STOCK or entry.name not in m.follows)
        return max(before, default=-1), 1 + (entry.series == _AUTOMATIC_SERIES), entry.number, 0

    return sorted(entries, key=lambda entry: entry.saved_as or guess(entry))


def find_run(folder: Location, listed: list[RunEntry] | None = None) -> list[RunEntry]:
    """Also finds the checkpoints that Accelerate's automatic naming puts one level down from those `listed`."""
    entries = list_run(folder) if listed is None else listed
    if all(entry.state is State.INCOMPLETE for entry in entries):
        return [*list_run(folder / AUTOMATIC_FOLDER), *entries]
    return entries


def next_sequence(entries: Iterable[RunEntry], after: int) -> int:
    """The clock puts it after saves that this folder has not seen, such as those on a mirror."""
    highest = max([after, *(entry.manifest.sequence for entry in entries if entry.manifest)])
    return max(highest + 1, time.time_ns() // 10**6)


def stock_ahead_of(entries: Iterable[RunEntry], folder: Location) -> list[str]:
    """The stock checkpoints that would pass for newer than a save to `folder`."""
    new = RunEntry(folder, State.COMPLETE)
    stock = (entry for entry in entries if entry.state is State.STOCK and entry.name != new.name)
    return [entry.name for entry in stock if entry.series == new.series and entry.number >= new.number]


def holds_a_lineage(run: Location, entries: Iterable[RunEntry]) -> bool:
    """If not, every checkpoint is on the current line."""
    homes = [run, run.parent] if run.name == AUTOMATIC_FOLDER else [run]
    return any(e.manifest for e in entries) or any(LINE_RECORD.fullmatch(n) for home in homes for n in home.names())
