"""The checkpoints that came before one in its run."""

from accel_ckpt.checkpoint.find import find_checkpoint
from accel_ckpt.checkpoint.member import Member
from accel_ckpt.checkpoint.saved import SavedCheckpoint
from accel_ckpt.checkpoint.survey import Survey
from accel_ckpt.errors import UsageError, escape, first_few
from accel_ckpt.location import Location


def last_checkpoints(last: SavedCheckpoint, count: int) -> dict[str, SavedCheckpoint]:
    """`last` and the `count - 1` before it, by name and oldest first. Each has its lease."""
    survey, end = _place_of(last)
    earlier = _before(end, survey)
    if len(earlier) < count - 1:
        names = first_few((member.name for member in [*earlier, end]), 10)
        raise UsageError(
            f"--average {count} needs {count} checkpoints, but {escape(survey.folder)} has {len(earlier) + 1} "
            f"up to this one: {names}. Average fewer."
        )
    chosen = earlier[len(earlier) + 1 - count :]
    return {member.name: find_checkpoint(member.folder) for member in chosen} | {end.name: last}


def _place_of(checkpoint: SavedCheckpoint) -> tuple[Survey, Member]:
    """A folder of several tags, as DeepSpeed itself writes one, is a run."""
    tags = [] if checkpoint.manifest else [model.location for model in checkpoint.models.values() if model.zero_shards]
    if len(tags) == 1 and (found := _as_member(tags[0])) and len(found[0].members) > 1:
        return found
    if str(checkpoint.path) == str(checkpoint.folder) and (found := _as_member(checkpoint.folder)):
        return found
    raise UsageError(
        f"{escape(checkpoint.path)} is not one of a run's checkpoint folders, so --average finds none before it. "
        "Give the run's folder or a checkpoint's, and --model if it has several."
    )


def _as_member(folder: Location) -> tuple[Survey, Member] | None:
    survey = Survey(folder.parent)
    return next(((survey, member) for member in survey.members if member.name == folder.name), None)


def _before(end: Member, survey: Survey) -> list[Member]:
    """On its own line, which for one that a rollback has left behind is not the run's."""
    members, manifest = survey.members[: survey.members.index(end)], end.entry.manifest
    if end.is_abandoned and manifest:
        from accel_ckpt.store.lineage import Line  # A stock run need not pay for pydantic's import.

        members = [member for member in members if Line.ending_in(manifest).holds(member.entry)]
    elif not end.is_abandoned:
        members = [member for member in members if not member.is_abandoned]
    # A stock folder with another kind of name, such as `best`, has no known place in the run.
    members = [m for m in members if m.is_finished and (m.entry.series == end.entry.series or _are_ours(m, end))]
    # A step that was saved under two names counts once.
    newest = {_moment_of(member): member for member in [*members, end]}
    return [member for member in members if newest[_moment_of(member)] is member]


def _are_ours(*members: Member) -> bool:
    """One whose manifest is damaged counts, so that it is reported."""
    return all(member.entry.manifest or member.entry.error for member in members)


def _moment_of(member: Member) -> int | str:
    return member.entry.manifest.step if member.entry.manifest else member.name
