"""`ls`: a run's checkpoints, from their names and small files."""

from dataclasses import dataclass, field
from datetime import datetime

from accel_ckpt.checkpoint.member import Member
from accel_ckpt.checkpoint.selector import selected
from accel_ckpt.checkpoint.survey import survey_of
from accel_ckpt.errors import UnsupportedError
from accel_ckpt.store.remote.addresses import Address, locate
from accel_ckpt.store.run_folder import DAMAGED, list_run


@dataclass(frozen=True)
class Listed:
    """One checkpoint of a run. What its files do not tell is None.

    Attributes:
        path: Its folder's path or URL.
        name: Its folder's name.
        state: "complete" (or "complete, on N nodes"), "stock" (saved without accel_ckpt), "weights only" (cut down by
            `prune` or `keep_resumable`), "incomplete", "damaged", "newer format", "not finite" (the run had diverged),
            "abandoned" (the run went back to an earlier one), or "set aside" (by a resume that found it damaged).
        step: The training step at which it was saved.
        created: When it was saved.
        bytes: Its size, without the unsharded copy.
        metrics: Those that were saved with it, or logged by Trainer at its step, and its scores.
        model: The folder that holds its model in one piece, if that is ready.
        is_best: Whether `RUN@best` means it.
        is_resumed: Whether a resume would take it, unless reading every byte shows damage.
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
    survey = survey_of(locate(selected(run)))
    resumed, damaged = survey.resumed

    def listed(member: Member, state: str) -> Listed:
        model = str(member.model) if member.model and member not in damaged else None
        facts = member.known_step, member.created, member.size, member.metrics, model
        return Listed(str(member.folder), member.name, state, *facts, member is survey.best, member is resumed)

    aside = [listed(Member(entry), "set aside") for entry in list_run(survey.folder / DAMAGED)]
    return aside + [listed(member, "damaged" if member in damaged else _state(member)) for member in survey.members]


def _state(member: Member) -> str:
    entry = member.entry
    if member.is_abandoned:
        return "abandoned"
    if entry.error:
        return "newer format" if isinstance(entry.error, UnsupportedError) else "damaged"
    if not member.is_finished:
        return "incomplete"
    if member.health in ("inf", "nan"):
        return "not finite"
    if entry.is_weights_only:
        return "weights only"
    return (
        f"complete, on {len(nodes)} nodes" if (nodes := entry.manifest and entry.manifest.nodes) else entry.state.value
    )
