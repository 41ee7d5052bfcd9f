"""`rollback`: makes an earlier checkpoint the one that a run goes on from."""

from contextlib import ExitStack
from dataclasses import dataclass

from accel_ckpt.checkpoint import checks
from accel_ckpt.checkpoint.survey import Survey, survey_of
from accel_ckpt.errors import DamageError, UsageError, escape, reporting_os_errors
from accel_ckpt.location import LocalPath
from accel_ckpt.store import lineage
from accel_ckpt.store.lineage import Line
from accel_ckpt.store.locks import lock_run
from accel_ckpt.store.remote import transfer
from accel_ckpt.store.remote.addresses import Address, locate
from accel_ckpt.store.run_folder import RunEntry, next_sequence


@dataclass(frozen=True)
class RolledBack:
    """The outcome of `rollback`.

    Attributes:
        path: The checkpoint that the next resume takes.
        step: Its step.
        skip_steps: The steps whose data that resume passes over.
        abandoned: The names of the checkpoints that are no longer resumed or counted. They are still there.
    """

    path: str
    step: int
    skip_steps: int
    abandoned: tuple[str, ...]


def rollback(run: Address, *, to: int, skip_steps: int = 0) -> RolledBack:
    """Makes the checkpoint of an earlier step the one that the run goes on from. Nothing is deleted.

    Args:
        run: The run's folder, or its mirror's path or URL.
        to: The step. That of an abandoned checkpoint undoes an earlier rollback.
        skip_steps: Pass over the data of this many optimizer steps after the checkpoint.

    Returns:
        A `RolledBack`.

    Raises:
        CheckpointError: There is no whole, finite checkpoint of that step, or a job is saving to the run.

    Example:
        >>> accel_ckpt.rollback("run", to=2000, skip_steps=100).abandoned
        ('checkpoint-2500', 'checkpoint-3000')
    """
    for name, number in (("to", to), ("skip_steps", skip_steps)):
        if isinstance(number, bool) or not isinstance(number, int) or number < 0:
            raise UsageError(f"`{name}` must be a whole number from 0 up, not {number!r}.")
    survey = survey_of(folder := locate(run))
    entries = [member.entry for member in survey.members if member.is_usable]
    current, records = lineage.line_in(folder, entries), lineage.records_folder(folder, entries)
    target = _choose(survey, to)
    fresh = lineage.new_lineage(target.folder.parent, current)
    if known := target.manifest and target.manifest.lineage:  # `run` may be the mirror, or have been moved.
        fresh = fresh.model_copy(update={"folder": known.folder, "place": known.place})
    fresh = fresh.model_copy(update={"skips": fresh.skips | {target.key: skip_steps}})
    line = Line(next_sequence(entries, current.sequence), lineage.going_on_from(target, entries, fresh))
    with reporting_os_errors("write", records), ExitStack() as stack:
        if isinstance(records, LocalPath) and isinstance(home := target.folder.parent, LocalPath):
            stack.callback([lock_run(records.path, home.path)].clear)
        name, content = lineage.record_of(line)
        transfer.put(records / name, lambda: [content])
    return RolledBack(str(target.folder), to, skip_steps, tuple(e.folder.name for e in entries if not line.holds(e)))


def _choose(survey: Survey, step: int) -> RunEntry:
    target = survey.at_step(step, " If only the mirror has that step, give the mirror's address as RUN.")
    if target.health == "nan":
        raise UsageError(f"{escape(target.folder)} holds NaN: the run had diverged by then. Choose an earlier step.")
    if target.entry.is_weights_only:
        raise checks.only_weights(target.folder)
    if target.problems:
        raise DamageError(*checks.first_for_each_file(target.problems))
    return target.entry
