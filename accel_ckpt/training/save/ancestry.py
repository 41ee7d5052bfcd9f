"""Tracks what a job has loaded and saved, which gives its next save its place in the run's history."""

import os
import uuid
from pathlib import Path
from typing import NamedTuple

from accel_ckpt.catalog import lineage
from accel_ckpt.catalog.catalog import Catalog
from accel_ckpt.catalog.entry import Entry
from accel_ckpt.catalog.lineage import NO_STRETCH, Line
from accel_ckpt.catalog.listing import entries_in
from accel_ckpt.location import LocalPath
from accel_ckpt.store.folder import Form
from accel_ckpt.store.manifest import Lineage, Manifest
from accel_ckpt.training.cluster.nodes import Nodes
from accel_ckpt.training.run import Run


class RunPosition(NamedTuple):
    """A new checkpoint's position among the others, as its manifest records it."""

    sequence: int
    follows: list[str]
    """The stock checkpoints that it is newer than, though their numbers are not lower."""
    lineage: Lineage
    is_first_save: bool
    """Whether it starts a branch of the run's history, as the first save after a load does."""
    id: str = ""


class Ancestry:
    """Every rank keeps one, and they are all equal."""

    def __init__(self) -> None:
        self._loaded: Entry | None = None
        self._starts_afresh = False
        self._saved: dict[Path, RunPosition] = {}
        """By run folder: the last save into it since the last load."""
        self._run_folders: set[Path] = set()
        """Those that this job has ever saved into."""

    def note_load(self, folder: Path, manifest: Manifest | None) -> None:
        self._loaded = Entry(LocalPath(folder), Form.COMPLETE if manifest else Form.STOCK, manifest=manifest)
        self._saved = {}
        self._starts_afresh = False

    def note_fresh_start(self) -> None:
        """After a load of weights alone."""
        self._loaded = None
        self._saved = {}
        self._starts_afresh = True

    def note_save(self, folder: Path, position: RunPosition) -> None:
        self._saved[folder.parent] = position
        self._run_folders.add(folder.parent)

    def latest_in(self, run_folder: Path) -> RunPosition | Entry | None:
        """The last save into that folder since the last load, or else what was loaded."""
        saves = [position for folder, position in self._saved.items() if folder.resolve() == run_folder.resolve()]
        return max(saves, key=lambda position: position.sequence) if saves else self._loaded

    def next_position(self, folder: Path, steps: int, run: Run | None, nodes: Nodes) -> RunPosition:
        """A collective. Without a run, the folder above is listed only if the job has loaded from it."""
        return nodes.each("save_state", lambda: self._next_position(folder, steps, run), _with_longest_history)

    def _next_position(self, folder: Path, steps: int, run: Run | None) -> RunPosition:
        last = self._saved.get(folder.parent)
        catalog = run.catalog_of(run.entries(quickly=bool(last))) if run else self._catalog_above(folder)
        sequence = lineage.next_sequence(catalog.entries, max(catalog.line.sequence, last.sequence if last else 0))
        new = Entry(LocalPath(folder), Form.COMPLETE)
        stock = (e for e in catalog.entries if e.form is Form.STOCK and e.series == new.series and e.name != new.name)
        follows = [entry.name for entry in stock if entry.number >= new.number]

        newest = catalog.on_line[-1] if catalog.on_line else None
        if newest and newest.manifest and steps < newest.manifest.optimizer_steps:
            newest = None  # The job is behind the run, so it does not go on from there.
        if last and not (newest and _has_been_continued(catalog.line, last)):
            return RunPosition(sequence, follows, last.lineage.model_copy(update={"parent": last.id}), False)
        fresh = catalog.new_lineage(catalog.folder)
        if last and newest:
            return RunPosition(sequence, follows, catalog.going_on_from(newest, fresh), True)
        first = self._first_lineage(folder, catalog, fresh, newest, run)
        if folder.parent in self._run_folders:  # The job has gone back by itself, as one that reloads its best does.
            left = (entry.key for entry in catalog.on_line if not Line(sequence, first).holds(entry))
            first = first.model_copy(update={"superseded": sorted({*first.superseded, *left})})
        return RunPosition(sequence, follows, first, first.stretch != NO_STRETCH)

    def _catalog_above(self, folder: Path) -> Catalog:
        """For a save without a run: empty, unless it is the first since a load from there."""
        run_folder = LocalPath(folder.parent)
        if folder.parent in self._saved or not (self._is_from(folder.parent) and os.access(run_folder.path, os.R_OK)):
            return Catalog(run_folder, [])
        entries = entries_in(run_folder)
        records = lineage.read_records(lineage.records_folder(run_folder, entries))
        return Catalog(run_folder, entries, records, looks=False)

    def _is_from(self, run_folder: Path) -> bool:
        return self._loaded is not None and self._loaded.path.parent.resolve() == run_folder.resolve()

    def _first_lineage(
        self, folder: Path, catalog: Catalog, fresh: Lineage, newest: Entry | None, run: Run | None
    ) -> Lineage:
        """For the first save since a load, or since the start. `newest` is None if the job is behind the run."""
        loaded = self._loaded
        known = loaded.manifest.lineage if loaded and loaded.manifest else None
        if loaded and (self._is_from(folder.parent) or _is_a_copy(loaded, catalog)):
            return catalog.going_on_from(loaded, fresh)
        fresh = fresh.model_copy(update={"parent": loaded.key if loaded else None})
        if run is None:
            return fresh.model_copy(update={"stretch": NO_STRETCH, "run": (known or fresh).run})
        # The script may have loaded by its own means. Unless it is behind the run, it is taken to go on with it.
        if newest and not (self._starts_afresh or (known and known.stretch)):
            fresh = catalog.going_on_from(newest, fresh)
        return fresh.model_copy(update={"trainer": run.trainer, "setup": run.setup})


def _is_a_copy(loaded: Entry, catalog: Catalog) -> bool:
    """Whether what was loaded from elsewhere is one of this run's checkpoints."""
    if loaded.manifest is None:
        return False
    known, current = loaded.manifest.lineage, catalog.line.lineage
    return bool(known and current and known.run == current.run) or any(e.key == loaded.key for e in catalog.own)


def _with_longest_history(found: list[RunPosition]) -> RunPosition:
    """Chooses among the nodes' answers. A node that is new to the job knows nothing of the run's past."""
    position = max(found, key=lambda position: len(position.lineage.ancestors))
    return position._replace(sequence=max(other.sequence for other in found), id=uuid.uuid4().hex)


def _has_been_continued(line: Line, last: RunPosition) -> bool:
    """Whether another manager of this job has saved since."""
    return line.sequence > last.sequence and line.ancestors.get(last.lineage.stretch) == last.sequence
