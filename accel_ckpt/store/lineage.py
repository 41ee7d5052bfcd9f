"""Which of a run's checkpoints are on its current line: the newest save or rollback, and its ancestors.

The saves that one job makes between two loads are a stretch. A manifest names, for each stretch among its ancestors,
the last save that counts, so the line is known however many of its checkpoints have been deleted.
"""

import os
import re
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import xxhash

from accel_ckpt.errors import CheckpointError, first_few, unless_damaged
from accel_ckpt.formats.names import AUTOMATIC_FOLDER
from accel_ckpt.location import LocalPath, Location
from accel_ckpt.store import disk
from accel_ckpt.store.folder import State
from accel_ckpt.store.manifest import Lineage, LineRecord, Manifest
from accel_ckpt.store.run_folder import LINE_RECORD, RunEntry, in_order

_ACCELERATES = re.compile(r"checkpoint_\d+")
NO_STRETCH = ""
"""Of a checkpoint that was saved by the first release, or into a folder that its job knew nothing about."""


@dataclass(frozen=True)
class Line:
    """It ends at `sequence`. Without a lineage, every checkpoint is on it."""

    sequence: int = 0
    lineage: Lineage | None = None

    @classmethod
    def of(cls, entries: Iterable[RunEntry], records: Iterable["Line"] = ()) -> "Line":
        saves = (entry.manifest for entry in entries if entry.manifest and _stretch_of(entry.manifest))
        newest = max(saves, key=lambda manifest: manifest.sequence, default=None)
        ends = [*records, *([cls.ending_in(newest)] if newest else [])]
        return max(ends, key=lambda line: line.sequence, default=cls())

    @classmethod
    def ending_in(cls, manifest: Manifest) -> "Line":
        return cls(manifest.sequence, manifest.lineage)

    @cached_property
    def ancestors(self) -> dict[str, int]:
        return self.lineage.ancestors | {self.lineage.stretch: self.sequence} if self.lineage else {}

    def holds(self, entry: RunEntry) -> bool:
        if self.lineage is None:
            return True
        if entry.key in self.lineage.left_behind:
            return False
        if (manifest := entry.manifest) is None:
            return True
        stretch = _stretch_of(manifest)
        return manifest.sequence <= self.ancestors.get(stretch, -1) or (
            not stretch and manifest.sequence > self.sequence
        )


def _stretch_of(manifest: Manifest | None) -> str:
    return manifest.lineage.stretch if manifest and manifest.lineage else NO_STRETCH


def new_lineage(run: Location, current: Line) -> Lineage:
    """A stretch without ancestors."""
    return Lineage(
        run=current.lineage.run if current.lineage else uuid.uuid4().hex,
        folder=run.name,
        place=place_of(run),
        stretch=uuid.uuid4().hex[:16],
        skips=current.lineage.skips if current.lineage else {},
    )


def place_of(run: Location) -> str:
    """Tells runs apart whose folders have one name, without giving their paths away."""
    return xxhash.xxh3_64_hexdigest(os.fsencode(run.path.resolve() if isinstance(run, LocalPath) else str(run)))


def going_on_from(parent: RunEntry, entries: Sequence[RunEntry], fresh: Lineage) -> Lineage:
    """`fresh` with the `parent` and its ancestors. `entries` are the run's, which need not include the parent."""
    ordered = in_order([*(entry for entry in entries if entry.key != parent.key), parent])
    position = next(index for index, entry in enumerate(ordered) if entry is parent)
    before, after = ordered[: position + 1], ordered[position + 1 :]
    line = Line.of(before)
    ancestors, left = dict(line.ancestors), list(line.lineage.left_behind) if line.lineage else []
    if not _stretch_of(parent.manifest):
        loose = [e.manifest.sequence for e in before if e.manifest and not _stretch_of(e.manifest) and line.holds(e)]
        ancestors[NO_STRETCH] = max([ancestors.get(NO_STRETCH, 0), *loose])
    left += [e.key for e in after if e.state is State.STOCK or (e.manifest and not e.manifest.sequence)]
    known = parent.manifest.lineage if parent.manifest else None
    changes = {"run": known.run} if known and known.stretch else {}
    return fresh.model_copy(
        update=changes | {"parent": parent.key, "ancestors": ancestors, "left_behind": sorted({*left} - {parent.key})}
    )


def read_records(folder: Location) -> list[Line]:
    """Rollbacks, and changes of line that must outlast their checkpoints. A crash may have left one half-written."""
    found = (unless_damaged(partial(LineRecord.read, folder / name)) for name in record_names(folder))
    return [Line(record.sequence, record.lineage) for record in found if record]


def record_names(folder: Location) -> list[str]:
    return list(filter(LINE_RECORD.fullmatch, folder.names()))


def record_of(line: Line) -> tuple[str, bytes]:
    """Its file's name and content. Each has a name of its own, because a mirror's files are never replaced."""
    assert line.lineage
    return f".accel_ckpt.line.{line.sequence}.json", LineRecord(sequence=line.sequence, lineage=line.lineage).to_bytes()


def write_record(folder: LocalPath, line: Line) -> None:
    name, content = record_of(line)
    disk.write_atomically(folder.path / name, [content])
    disk.remove_files(folder.path, [other for other in record_names(folder) if other != name])


def records_folder(run: Location, entries: Sequence[RunEntry]) -> Location:
    """Accelerate takes every name in its automatic `checkpoints` folder for a checkpoint, so there they lie above."""
    automatic = (entry.folder.parent for entry in entries if _ACCELERATES.fullmatch(entry.name))
    return next((folder.parent for folder in automatic if folder.name == AUTOMATIC_FOLDER), run)


def line_in(run: Location, entries: Sequence[RunEntry]) -> Line:
    return Line.of(entries, read_records(records_folder(run, entries)))


def recorded_line(checkpoint: RunEntry) -> Line:
    """As the records beside a checkpoint have it, without a look at any other checkpoint."""
    return Line.of([], read_records(records_folder(checkpoint.folder.parent, [checkpoint])))


def join_mirror(run: Location, line: Line, local: Sequence[RunEntry], ends: Sequence[Line]) -> Line:
    """The current line, given the `ends` of all that a mirror holds, which other runs may share."""
    known = [(end, end.lineage) for end in sorted(ends, key=lambda end: end.sequence) if end.lineage]
    place = place_of(run)
    if not (local or line.lineage):
        by_place = [end for end, lineage in known if lineage.place == place]
        by_name = [(end, lineage) for end, lineage in known if lineage.folder == run.name] or known
        if not by_place and len({lineage.run for _, lineage in by_name}) > 1:
            raise CheckpointError(
                f"{run} holds no checkpoint, and the mirror holds several runs, saved from folders named "
                f"{first_few(sorted({lineage.folder for _, lineage in by_name}))}. Nothing was loaded. Give each run a "
                "mirror folder of its own, or fetch the checkpoint to go on from with `accel-ckpt copy`."
            )
        line = (by_place or [end for end, _ in by_name] or [line])[-1]
    newest = max([line.sequence, *(entry.manifest.sequence for entry in local if entry.manifest)])
    stretch = line.lineage.stretch if line.lineage else NO_STRETCH
    for end, lineage in reversed(known):
        is_same_run = lineage.run == line.lineage.run if line.lineage else lineage.folder == run.name
        descends = end.ancestors.get(stretch, -1) >= (line.sequence if line.lineage else max(newest, 1))
        if end.sequence > line.sequence and is_same_run and (lineage.place == place or descends):
            return end
    return line
