"""A save as a frontend asks for it, and once it has a folder to write into."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

from accel_ckpt.store.linking import LinkSource
from accel_ckpt.store.manifest import Manifest
from accel_ckpt.store.transaction import Transaction
from accel_ckpt.training.backends.inventory import Key
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.cluster.nodes import Nodes
from accel_ckpt.training.cluster.ranks import Question
from accel_ckpt.training.run import Run
from accel_ckpt.training.save.ancestry import RunPosition
from accel_ckpt.training.save.costs import Cost
from accel_ckpt.training.save.parts import SavedParts, SaveInfo
from accel_ckpt.training.staging.writer import Writer


@dataclass(frozen=True)
class AutosaveMode:
    """Makes a save an autosave. The script and the run do not know of it, and it ends with its commit."""

    takes_snapshot: bool
    """If not, training waits until the files are written."""
    earlier: LinkSource | None
    """The last autosave, whose frozen files may be linked."""
    position: Callable[[Nodes], RunPosition]
    finish: Callable[["StagedSave", Callable[[], Manifest]], None]
    """Runs beside training. It must call the function that it is given, which commits and returns the manifest."""


@dataclass(frozen=True)
class SaveRequest:
    folder: Path
    models: list[LiveModel]
    write: Callable[[Writer], SavedParts]
    """Runs on every rank's training thread, so it may use collectives."""
    info: SaveInfo
    run: Run | None = None
    """Given if the checkpoint lies in a run's folder."""
    before: Callable[[], None] | None = None
    """On each node, before anything is written. It may refuse the save."""
    _: KW_ONLY
    once_in_place: Callable[[], None] | None = None
    """On each node, once the files are in place, and before the mirror and retention."""
    weights_only: bool = False
    may_hide: bool = True
    """False if the user's code expects the folder to be there while it is written."""
    on_each_node: bool = False
    """Whether each node's own disk must get the whole checkpoint."""
    found: Callable[[], dict[Key, Any]] = dict
    """This rank's state that no library saves."""
    questions: Sequence[Question] = ()
    """They are answered in the save's first meeting, before `write`."""
    autosave: AutosaveMode | None = None
    follows_error: bool = False
    """The script may have rejected such a state. So the save removes no earlier checkpoint, and is no progress."""


@dataclass(frozen=True)
class StagedSave:
    """A save that has a folder to write into. Only a leader's transaction is open."""

    request: SaveRequest
    nodes: Nodes
    transaction: Transaction
    started: float
    cost: Cost
