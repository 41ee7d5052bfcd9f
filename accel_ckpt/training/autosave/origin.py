"""Which run an autosave is of, and where in that run it branches off.

Its lineage has the run's token as `run`, the checkpoint that its job had last saved or loaded as `parent`, and the
run's line at that time as `ancestors`. So any later save or rollback outdates it, whatever the clocks say.
"""

import uuid
from pathlib import Path
from typing import NamedTuple

from accel_ckpt.catalog import lineage
from accel_ckpt.catalog.catalog import Catalog
from accel_ckpt.catalog.entry import Entry
from accel_ckpt.catalog.listing import with_automatic_folder
from accel_ckpt.location import LocalPath, relative_to
from accel_ckpt.store import disk
from accel_ckpt.store.manifest import Lineage, Manifest
from accel_ckpt.training.cluster.nodes import Nodes
from accel_ckpt.training.run import Run

TOKEN = "accel_ckpt.autosave"
"""In the run's folder. It tells the run from an earlier one at the same path, even before it has a checkpoint.

It is not hidden, so that `rm -r run/*` starts the run afresh.
"""


class Parent(NamedTuple):
    name: str
    """Relative to the run's folder, which may have another path on each node."""
    manifest: Manifest | None


def new_lineage(run: Run, nodes: Nodes, parent: str | None) -> Lineage:
    """A collective on the run's nodes. `parent` is the key of what rank 0 has last saved or loaded."""
    token = nodes.each("save_state", lambda: _token_of(run), lambda found: max(found) or uuid.uuid4().hex)

    def leave_token() -> None:
        if _token_of(run) != token:
            disk.write_atomically(_token_file(run), [token.encode()])

    def describe(catalog: Catalog) -> Lineage:
        return Lineage(
            run=token,
            folder=run.folder.name,
            place=lineage.place_of(catalog.folder),
            stretch=lineage.NO_STRETCH,
            parent=parent if any(entry.key == parent for entry in catalog.own) else None,
            ancestors=catalog.line.ancestors,
            trainer=run.trainer,
            setup=run.setup,
        )

    nodes.each("save_state", leave_token)
    return run.survey("save_state", nodes, lambda: _entries_of(run), describe)


def still_current(run: Run, nodes: Nodes, autosaves: dict[str, Lineage]) -> dict[str, Parent | None]:
    """A collective on the run's nodes. Returns those that may be resumed, each with its parent."""
    tokens = nodes.union("resume", lambda: [_token_of(run)])

    def choose(catalog: Catalog) -> dict[str, Parent | None]:
        on_line, current = {entry.key: entry for entry in catalog.on_line}, dict[str, Parent | None]()
        for name, saved in autosaves.items():
            if saved.run not in tokens or saved.ancestors != catalog.line.ancestors:
                continue
            if saved.parent in on_line:
                parent = on_line[saved.parent]
                current[name] = Parent(relative_to(catalog.folder, parent.folder), parent.manifest)
            elif saved.parent is None and saved.setup == run.setup:
                current[name] = None
        return current

    return run.survey("resume", nodes, lambda: _entries_of(run), choose)


def disown_autosaves(run: Run) -> None:
    """Without the token no autosave is resumed, not even one on a node that this job does not use."""
    _token_file(run).unlink(missing_ok=True)


def _entries_of(run: Run) -> list[Entry]:
    return with_automatic_folder(LocalPath(run.folder), run.entries())


def _token_file(run: Run) -> Path:
    """Each of a script's Trainers has its own, since one's end says nothing about the next one's autosaves."""
    return run.bookkeeping / (f"{TOKEN}.{run.trainer}" if run.trainer else TOKEN)


def _token_of(run: Run) -> str:
    try:
        return _token_file(run).read_text(errors="replace")
    except FileNotFoundError:
        return ""
