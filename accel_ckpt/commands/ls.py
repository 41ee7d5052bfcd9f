"""`ls`: a run's checkpoints, from their names and small files."""

from dataclasses import dataclass, field
from datetime import datetime

from accel_ckpt.catalog.best import best_in
from accel_ckpt.catalog.catalog import Catalog, State
from accel_ckpt.catalog.entry import Entry
from accel_ckpt.catalog.listing import read_entry, set_aside_in
from accel_ckpt.catalog.selector import selected
from accel_ckpt.location import Location
from accel_ckpt.store.remote.addresses import Address, locate
from accel_ckpt.threads import in_threads

_AT_ONCE = 16
_TRIES = 3


@dataclass(frozen=True)
class Listed:
    """One checkpoint of a run. What its files do not tell is None.

    Attributes:
        path: Its folder's path or URL.
        name: Its folder's name.
        state: "complete" (or "complete, on N nodes"), "stock" (saved without accel_ckpt), "weights only" (cut down by
            `prune` or `keep_resumable`), "incomplete", "damaged", "newer format", "not finite" (the run had diverged),
            "abandoned" (the run went back to an earlier one), "set aside" (by a resume that found it damaged), "not in
            run" (a copy, a link, a renamed one or another run's), or "unreadable".
        step: The training step at which it was saved.
        created: When it was saved.
        bytes: Its size, without the unsharded copy.
        metrics: Those that were saved with it, or logged by Trainer at its step, and its scores.
        model: The folder that holds its model in one piece, if that is ready.
        is_best: Whether `RUN@best` means it.
        is_resumed: Whether a resume would take it, unless reading every byte shows damage.
        loss: The training loss: its metric of that name, or the last that Trainer had logged.
    """

    path: str
    name: str
    state: str
    step: int | None = None
    created: datetime | None = None
    bytes: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    model: str | None = None
    is_best: bool = False
    is_resumed: bool = False
    loss: float | None = None


def ls(run: Address) -> list[Listed]:
    """Lists a run's checkpoints, ours and stock ones. It reads no weights; `verify` checks those.

    Args:
        run: The folder that holds the checkpoints, or one checkpoint, as a path or a URL.

    Returns:
        A `Listed` for each, oldest first, after any that a resume has set aside.

    Raises:
        CheckpointError: There is no such folder, or it cannot be read.

    Example:
        >>> [(entry.name, entry.step) for entry in accel_ckpt.ls("run")]
        [('checkpoint-100', 100), ('checkpoint-200', 200)]
    """
    catalog = _read(locate(selected(run)))
    best = best_in(catalog)

    def listed(entry: Entry, state: str) -> Listed:
        has_model = entry.model and (state != State.DAMAGED or entry.has_intact_weights)
        return Listed(
            path=str(entry.folder),
            name=entry.name,
            state=state,
            step=entry.known_step,
            created=entry.created,
            bytes=entry.size,
            metrics=entry.metrics,
            model=str(entry.model) if has_model else None,
            is_best=entry is best,
            is_resumed=entry is catalog.resumed,
            loss=_loss_of(entry),
        )

    aside = [listed(entry, "set aside") for entry in set_aside_in(catalog.home)]
    return aside + [listed(entry, _described(entry, catalog.state(entry))) for entry in catalog.entries]


def _loss_of(entry: Entry) -> float | None:
    if "loss" in entry.metrics or entry.error or not entry.trainer_state:
        return entry.metrics.get("loss")
    return entry.trainer_state.loss


def _read(run: Location) -> Catalog:
    """Retries, because a checkpoint that a job is removing or moving into place looks damaged for an instant."""
    for _ in range(_TRIES):
        catalog = Catalog.read(run)
        if run.planner:  # On a server, check the entries in parallel.
            in_threads(catalog.state, catalog.entries, _AT_ONCE)
            break
        if all(_stays_damaged(entry) for entry in catalog.entries if catalog.state(entry) is State.DAMAGED):
            break
    return catalog


def _stays_damaged(entry: Entry) -> bool:
    now = read_entry(entry.folder)
    if now is None or now.version != entry.version:
        return False
    return bool(entry.error) or now.problems == entry.problems


def _described(entry: Entry, state: State) -> str:
    if state is State.COMPLETE and entry.manifest and entry.manifest.nodes:
        return f"complete, on {len(entry.manifest.nodes)} nodes"
    return state.value
