"""Where a job's state has come from, and so which line its next save is on."""

import uuid
from pathlib import Path
from typing import NamedTuple

from accel_ckpt.location import LocalPath
from accel_ckpt.store import lineage
from accel_ckpt.store.folder import State
from accel_ckpt.store.lineage import NO_STRETCH, Line
from accel_ckpt.store.manifest import Lineage, Manifest
from accel_ckpt.store.run_folder import RunEntry, list_run, next_sequence, stock_ahead_of
from accel_ckpt.training.cluster.nodes import Nodes
from accel_ckpt.training.run import Run


class Place(NamedTuple):
    """A new checkpoint's place among the others, as its manifest records it."""

    sequence: int
    follows: list[str]
    lineage: Lineage
    begins_stretch: bool
    id: str = ""


class Ancestry:
    """Every rank keeps one, and they agree."""

    def __init__(self) -> None:
        self._loaded: RunEntry | None = None
        self._starts_afresh = False
        self._saved: dict[Path, Place] = {}
        """By the folder that it lies in: the last save since the last load."""

    def note_load(self, folder: Path, manifest: Manifest | None) -> None:
        self._loaded = RunEntry(LocalPath(folder), State.COMPLETE if manifest else State.STOCK, manifest)
        self._saved, self._starts_afresh = {}, False

    def note_fresh_start(self) -> None:
        """After a load of weights alone."""
        self._loaded, self._saved, self._starts_afresh = None, {}, True

    def note_save(self, folder: Path, place: Place) -> None:
        self._saved[folder.parent] = place

    def place(self, folder: Path, steps: int, run: Run | None, nodes: Nodes) -> Place:
        """A collective. Without a run, the folder above is listed only if the job has loaded from it."""
        return nodes.each("save_state", lambda: self._place(folder, steps, run), _best_informed)

    def _place(self, folder: Path, steps: int, run: Run | None) -> Place:
        home, loaded = LocalPath(folder.parent), self._loaded
        last = self._saved.get(folder.parent)
        is_from_here = bool(loaded and Path(str(loaded.folder)).parent.resolve() == folder.parent.resolve())
        entries = run.entries(quickly=bool(last)) if run else list_run(home) if is_from_here and not last else []
        line = Line.of(entries, run.records()) if run else lineage.line_in(home, entries) if entries else Line()
        sequence = next_sequence(entries, max(line.sequence, last.sequence if last else 0))
        follows = stock_ahead_of(entries, LocalPath(folder))
        newest = next((e for e in reversed(entries) if e.state is not State.INCOMPLETE and line.holds(e)), None)
        is_behind = newest and newest.manifest and steps < newest.manifest.optimizer_steps
        if last and newest and not is_behind and _has_gone_on(line, last):
            return Place(
                sequence, follows, lineage.going_on_from(newest, entries, lineage.new_lineage(home, line)), True
            )
        if last:
            return Place(sequence, follows, last.lineage.model_copy(update={"parent": last.id}), False)
        fresh = lineage.new_lineage(home, line).model_copy(update={"parent": loaded and loaded.key})
        known = loaded.manifest.lineage if loaded and loaded.manifest else None
        if loaded and (is_from_here or self._is_a_copy(loaded, entries, line)):
            return Place(sequence, follows, lineage.going_on_from(loaded, entries, fresh), True)
        if run is None:
            changes = {"stretch": NO_STRETCH} | ({"run": known.run} if known else {})
            return Place(sequence, follows, fresh.model_copy(update=changes), False)
        # The script may have loaded by its own means. Unless it is behind the run, it is taken to go on with it.
        if newest and not (is_behind or self._starts_afresh or (known and known.stretch)):
            return Place(sequence, follows, lineage.going_on_from(newest, entries, fresh), True)
        return Place(sequence, follows, fresh, True)

    @staticmethod
    def _is_a_copy(loaded: RunEntry, entries: list[RunEntry], line: Line) -> bool:
        """Whether what was loaded from elsewhere is one of this run's checkpoints."""
        if loaded.manifest is None:
            return False
        known = loaded.manifest.lineage
        is_same_run = bool(known and line.lineage and known.run == line.lineage.run)
        return is_same_run or any(entry.key == loaded.key for entry in entries)


def _best_informed(found: list[Place]) -> Place:
    """A node that is new to the job knows nothing of the run's past."""
    place = max(found, key=lambda place: len(place.lineage.ancestors))
    return place._replace(sequence=max(other.sequence for other in found), id=uuid.uuid4().hex)


def _has_gone_on(line: Line, last: Place) -> bool:
    """Whether another manager of this job has saved since."""
    return line.sequence > last.sequence and line.ancestors.get(last.lineage.stretch) == last.sequence
