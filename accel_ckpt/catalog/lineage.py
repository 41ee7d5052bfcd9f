"""Which of a run's checkpoints are on its current line: the newest save or rollback, and its ancestors.

A line is like a git branch. The saves that one job makes between two loads are a stretch, and a load starts a new one.
A manifest names, for each stretch among its ancestors, the last save that is on its line. So the line is known however
many of its checkpoints have been deleted.
"""

import os
import re
import time
import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING

import xxhash

from accel_ckpt.catalog.entry import Entry
from accel_ckpt.errors import CheckpointError, first_few, unless_damaged
from accel_ckpt.formats.names import AUTOMATIC_FOLDER
from accel_ckpt.location import LocalPath, Location
from accel_ckpt.store import disk
from accel_ckpt.store.file_hash import tail_of
from accel_ckpt.store.folder import Form

if TYPE_CHECKING:  # A stock run need not pay for pydantic's import.
    from accel_ckpt.store.manifest import Lineage, Manifest

NO_STRETCH = ""
"""The stretch of a save by release 0.1, or by a job without `root` that has loaded nothing from the folder."""
_RECORD = re.compile(r"\.accel_ckpt\.line\.\d+\.json")
_ACCELERATE_NAME = re.compile(r"checkpoint_\d+")


@dataclass(frozen=True)
class Line:
    """The save or rollback with this `sequence`, and its ancestors. Without a lineage, every checkpoint is on it."""

    sequence: int = 0
    lineage: "Lineage | None" = None
    has_own_times: bool = field(default=False, compare=False)
    """Whether its record still has the mtime that we set. If not, the run was copied, and file times mean nothing."""

    @classmethod
    def of(cls, entries: Iterable[Entry], records: Iterable["Line"] = ()) -> "Line":
        saves = (entry.manifest for entry in entries if entry.manifest and _stretch_of(entry))
        ends = list(records)
        if newest := max(saves, key=lambda manifest: manifest.sequence, default=None):
            ends.append(cls.ending_in(newest))
        return max(ends, key=lambda line: line.sequence, default=cls())

    @classmethod
    def ending_in(cls, manifest: "Manifest") -> "Line":
        return cls(manifest.sequence, manifest.lineage)

    @cached_property
    def ancestors(self) -> dict[str, int]:
        return self.lineage.ancestors | {self.lineage.stretch: self.sequence} if self.lineage else {}

    def holds(self, entry: Entry) -> bool:
        if self.lineage is None:
            return True
        if entry.key in self.lineage.left_behind:
            return self._is_saved_again(entry)
        if entry.manifest is None:
            return entry.name == entry.base_name or entry.base_name not in self.lineage.left_behind
        stretch, sequence = _stretch_of(entry), entry.manifest.sequence
        if sequence <= self.ancestors.get(stretch, -1):
            return True
        return stretch == NO_STRETCH and sequence > self.sequence

    def _is_saved_again(self, entry: Entry) -> bool:
        """Whether a stock job has saved a new checkpoint under the name of this abandoned one."""
        if not (self.lineage and entry.form is Form.STOCK):
            return False
        name, tail, written_at = self.lineage.witnesses.get(entry.name, ("", "", 0))
        if self.has_own_times and 0 < written_at < _time_of(entry):  # A stock job may save the very same bytes again.
            return True
        return bool(tail) and _tail_in(entry, name) not in (tail, None)

    def has_superseded(self, entry: Entry) -> bool:
        return self.lineage is not None and entry.key in self.lineage.superseded

    def has_rolled_back(self, entry: Entry) -> bool:
        return self.lineage is not None and entry.key in self.lineage.rolled_back and not self.holds(entry)


def _stretch_of(entry: Entry) -> str:
    return entry.lineage.stretch if entry.lineage else NO_STRETCH


def _time_of(entry: Entry) -> float:
    return entry.created.timestamp() if entry.created else 0


def _tail_in(entry: Entry, name: str) -> str | None:
    file = entry.folder / name if name else entry.folder
    return tail_of(file, file.size()) if file.is_file() else None


def next_sequence(entries: Iterable[Entry], after: int) -> int:
    """The sequence of the next save. It follows the clock, to come after saves that only a mirror has."""
    highest = max([after, *(entry.manifest.sequence for entry in entries if entry.manifest)])
    return max(highest + 1, time.time_ns() // 10**6)


def new_lineage(run: Location, current: Line, entries: Iterable[Entry] = ()) -> "Lineage":
    """Starts a stretch without ancestors. It carries over why those of the `entries` that are abandoned are so."""
    from accel_ckpt.store.manifest import Lineage

    fresh = Lineage(run=uuid.uuid4().hex, folder=run.name, place=place_of(run), stretch=uuid.uuid4().hex[:16])
    if (known := current.lineage) is None:
        return fresh
    abandoned = {entry.key for entry in entries if not current.holds(entry)}
    carried = {
        "run": known.run,
        "skips": known.skips,
        "trainer": known.trainer,
        "setup": known.setup,
        "rolled_back": sorted(abandoned.intersection(known.rolled_back)),
        "superseded": sorted(abandoned.intersection(known.superseded)),
    }
    return fresh.model_copy(update=carried)


def place_of(run: Location) -> str:
    """A hash of the run's path. It tells apart runs whose folders have the same name, without revealing their paths."""
    return xxhash.xxh3_64_hexdigest(os.fsencode(run.path.resolve() if isinstance(run, LocalPath) else str(run)))


def going_on_from(parent: Entry, ordered: Sequence[Entry], current: Line, fresh: "Lineage") -> "Lineage":
    """`fresh` with the `parent` and its ancestors. `ordered` are the run's checkpoints with the parent among them."""
    position = ordered.index(parent)
    before, after = list(ordered[: position + 1]), list(ordered[position + 1 :])
    records_its_ancestors = _stretch_of(parent) != NO_STRETCH
    if not records_its_ancestors and current.holds(parent):  # Then they are those before it on the current line.
        after += [entry for entry in before if not current.holds(entry)]
        before = list(filter(current.holds, before))
    line = Line.of(before)
    ancestors = dict(line.ancestors)
    if not records_its_ancestors:
        loose = (entry for entry in before if _stretch_of(entry) == NO_STRETCH)
        sequences = [entry.manifest.sequence for entry in loose if entry.manifest and line.holds(entry)]
        ancestors[NO_STRETCH] = max([ancestors.get(NO_STRETCH, 0), *sequences])

    # `ancestors` cannot exclude a checkpoint without a sequence, so those are listed one by one.
    abandoned = [*after, *(entry for entry in before[:-1] if not line.holds(entry))]
    left_behind = list(filter(_has_no_sequence, abandoned))
    changes: dict[str, object] = {
        "parent": parent.key,
        "ancestors": ancestors,
        "left_behind": sorted(entry.key for entry in left_behind),
        "witnesses": _witnesses_of(left_behind),
    }
    if known := parent.lineage:
        changes |= {"trainer": known.trainer, "setup": known.setup, "run": fresh.run if current.lineage else known.run}
    return fresh.model_copy(update=changes)


def _has_no_sequence(entry: Entry) -> bool:
    return entry.form is Form.STOCK or (entry.manifest is not None and entry.manifest.sequence == 0)


def _witnesses_of(entries: Iterable[Entry]) -> dict[str, tuple[str, str, float]]:
    witnesses = {}
    for entry in entries:
        if entry.is_plain_stock and (tail := _tail_in(entry, entry.witness or "")):
            witnesses[entry.name] = entry.witness or "", tail, _time_of(entry)
    return witnesses


def read_records(folder: Location) -> list[Line]:
    """The lines that rollbacks and jobs have recorded in this folder. A record that a crash cut short is skipped."""
    lines = []
    for name in filter(_RECORD.fullmatch, folder.names()):
        from accel_ckpt.store.manifest import LineRecord

        if record := unless_damaged(partial(LineRecord.read, folder / name)):
            lines.append(Line(record.sequence, record.lineage, _is_stamped(folder / name, record.sequence)))
    return lines


def stamp_record(record: Location, line: Line) -> None:
    """Sets the record's mtime, for `Line.has_own_times`. Where that fails, only file contents are compared."""
    if isinstance(record, LocalPath):
        with suppress(OSError):
            os.utime(record.path, (_stamp(line.sequence),) * 2)


def _stamp(sequence: int) -> int:
    """An even second in the past: every file system stores it exactly, and no later copy gets it by chance."""
    return sequence // 2000 * 2 - 2


def _is_stamped(record: Location, sequence: int) -> bool:
    try:
        return isinstance(record, LocalPath) and record.path.stat().st_mtime == _stamp(sequence)
    except FileNotFoundError:  # A job has just written a newer one.
        return False


def record_of(line: Line) -> tuple[str, bytes]:
    """The name and content of a line's record. Each has its own name, because a mirror's files are never replaced."""
    from accel_ckpt.store.manifest import LineRecord

    assert line.lineage
    return f".accel_ckpt.line.{line.sequence}.json", LineRecord(sequence=line.sequence, lineage=line.lineage).to_bytes()


def write_record(folder: LocalPath, line: Line) -> None:
    """Writes the line's record, and deletes the earlier ones of the same Trainer."""
    assert line.lineage
    older = [each for each in read_records(folder) if each.lineage and each.lineage.trainer == line.lineage.trainer]
    name, content = record_of(line)
    disk.write_atomically(folder.path / name, [content])
    stamp_record(folder / name, line)
    disk.remove_files(folder.path, {record_of(each)[0] for each in older} - {name})


def records_folder(run: Location, entries: Iterable[Entry]) -> Location:
    """Where a run's records lie. Accelerate counts every name in its automatic folder, so there they lie one above."""
    automatic = (entry.folder.parent for entry in entries if _ACCELERATE_NAME.fullmatch(entry.name))
    return next((folder.parent for folder in automatic if folder.name == AUTOMATIC_FOLDER), run)


def recorded_line(checkpoint: Entry) -> Line:
    """The current line according to the records beside this checkpoint. No other checkpoint is read."""
    home = records_folder(checkpoint.folder.parent, [checkpoint])
    if isinstance(home, LocalPath) and not os.access(home.path, os.R_OK):
        return Line()
    own = checkpoint.lineage
    records = read_records(home)
    if own and own.stretch:
        records = [r for r in records if r.lineage and (r.lineage.run, r.lineage.trainer) == (own.run, own.trainer)]
    return Line.of([], records)


def join_mirror(run: Location, line: Line, local: Sequence[Entry], ends: Sequence[Line]) -> Line:
    """The current line, given the local `line` and the `ends` of all saves on a mirror, which other runs may share."""
    known = [(end, end.lineage) for end in sorted(ends, key=lambda end: end.sequence) if end.lineage]
    place = place_of(run)
    if known and not (local or line.lineage):
        line = _end_for_empty_folder(run, known)
    if line.lineage:
        stretch, reached = line.lineage.stretch, line.sequence
    else:
        sequences = [entry.manifest.sequence for entry in local if entry.manifest]
        stretch, reached = NO_STRETCH, max([1, line.sequence, *sequences])
    for end, lineage in reversed(known):
        is_same_run = lineage.run == line.lineage.run if line.lineage else lineage.folder == run.name
        is_descendant = end.ancestors.get(stretch, -1) >= reached
        if end.sequence > line.sequence and is_same_run and (lineage.place == place or is_descendant):
            return end
    return line


def _end_for_empty_folder(run: Location, known: Sequence[tuple[Line, "Lineage"]]) -> Line:
    """The mirror's newest save from this path; or else from a folder of this name, or from the mirror's only run."""
    place = place_of(run)
    if same_place := [end for end, lineage in known if lineage.place == place]:
        return same_place[-1]
    candidates = [(end, lineage) for end, lineage in known if lineage.folder == run.name] or known
    if len({lineage.run for _, lineage in candidates}) > 1:
        raise CheckpointError(
            f"{run} holds no checkpoint, and the mirror holds several runs, saved from folders named "
            f"{first_few(sorted({lineage.folder for _, lineage in candidates}))}. Nothing was loaded. Give each run a "
            "mirror folder of its own, or fetch the checkpoint to go on from with `accel-ckpt copy`."
        )
    return candidates[-1][0]
