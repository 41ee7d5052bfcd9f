"""`rollback`: makes an earlier checkpoint the one that a run goes on from."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from accel_ckpt.catalog import lineage
from accel_ckpt.catalog.catalog import Catalog
from accel_ckpt.catalog.entry import Entry
from accel_ckpt.catalog.lineage import Line
from accel_ckpt.catalog.timeline import steps_in
from accel_ckpt.checkpoint import checks
from accel_ckpt.errors import DamageError, UsageError, escape, reporting_os_errors
from accel_ckpt.formats.names import LATEST, TRAINER_STATE
from accel_ckpt.location import LocalPath, Location
from accel_ckpt.store import journal
from accel_ckpt.store.folder import RUN_STATE, STAGING
from accel_ckpt.store.locks import lock_run
from accel_ckpt.store.remote import transfer
from accel_ckpt.store.remote.addresses import Address, locate


@dataclass(frozen=True)
class RolledBack:
    """The outcome of `rollback`.

    Attributes:
        path: The checkpoint that the next resume takes.
        step: Its step.
        skip_steps: The steps whose data that resume passes over.
        abandoned: The names of the checkpoints that are no longer resumed or counted. They are still there.
        notes: For a run that was saved without accel_ckpt, what makes such a job follow the rollback.
    """

    path: str
    step: int
    skip_steps: int
    abandoned: tuple[str, ...]
    notes: tuple[str, ...] = ()


def rollback(run: Address, *, to: int, skip_steps: int = 0) -> RolledBack:
    """Makes the checkpoint of an earlier step the one that the run goes on from. Nothing is deleted.

    Args:
        run: The run's folder, or its mirror's path or URL.
        to: The step. That of an abandoned checkpoint undoes an earlier rollback.
        skip_steps: Pass over the data of this many optimizer steps after the checkpoint.

    Returns:
        A `RolledBack`.

    Raises:
        CheckpointError: There is no whole, finite checkpoint of that step, it has no data position to skip from, or
            a job is saving to the run.

    Example:
        >>> accel_ckpt.rollback("run", to=2000, skip_steps=100).abandoned
        ('checkpoint-2500', 'checkpoint-3000')
    """
    for name, number in (("to", to), ("skip_steps", skip_steps)):
        if isinstance(number, bool) or not isinstance(number, int) or number < 0:
            raise UsageError(f"`{name}` must be a whole number from 0 up, not {number!r}.")
    with reporting_os_errors("write", locate(run)), _locked(locate(run), to) as catalog:
        target = _choose(catalog, to)
        if skip_steps:
            _require_a_data_position(target)
        line = _line_ending_in(target, catalog, skip_steps)
        name, content = lineage.record_of(line)
        transfer.put_bytes(catalog.home / name, content)
        lineage.stamp_record(catalog.home / name, line)
        if isinstance(catalog.home, LocalPath) and journal.files_in(catalog.home):
            journal.append(catalog.home.path, "rollback", step=steps_in(target), checkpoint=target.name)
    abandoned = [entry for entry in catalog.own if catalog.is_finished(entry) and not line.holds(entry)]
    is_stock = any(entry.is_plain_stock for entry in (target, *abandoned))
    notes = (_for_a_stock_job(target, skip_steps),) if is_stock else ()
    return RolledBack(str(target.folder), to, skip_steps, tuple(entry.name for entry in abandoned), notes)


@contextmanager
def _locked(run: Location, step: int) -> Iterator[Catalog]:
    """Locks the run, and yields its catalog as it is then. The first reading only finds the folder to lock."""
    catalog = Catalog.read(run)
    lock = None
    if isinstance(catalog.home, LocalPath):
        lock = lock_run(_choose(catalog, step).path.parent, catalog.home.path)
        catalog = Catalog.read(run)
    try:
        yield catalog
    finally:
        del lock  # It is not released, since a manager in this process may share it.


def _choose(catalog: Catalog, step: int) -> Entry:
    target = catalog.at_step(step, " If only the mirror has that step, give the mirror's address as RUN.")
    if target.health == "nan":
        raise UsageError(f"{escape(target.folder)} holds NaN: the run had diverged by then. Choose an earlier step.")
    if target.is_weights_only:
        raise checks.only_weights(target.folder)
    if catalog.has_lost_its_optimizer(target):
        raise UsageError(
            f"{escape(target.folder)} has lost its optimizer.bin, so a resume would pass over it. Put that file back, "
            'choose another step, or start a new run from it with load_state(only="weights").'
        )
    if target.problems:
        raise DamageError(*target.problems)
    if target.error:
        raise target.error
    return target


def _require_a_data_position(target: Entry) -> None:
    """A stock checkpoint needs none: Trainer computes the position from the step."""
    folders = (target.folder / RUN_STATE, target.folder / f"{STAGING}/{RUN_STATE}")
    if target.manifest and not any("position" in name for folder in folders for name in folder.names()):
        raise UsageError(
            f"{escape(target.folder)} has no data position, so no data can be skipped after it. That needs batches(), "
            "or a Trainer whose loader is its own and not stateful. Roll back without --skip-steps, and take that "
            "data out of the dataset."
        )


def _line_ending_in(target: Entry, catalog: Catalog, skip_steps: int) -> Line:
    going_on = catalog.going_on_from(target, catalog.new_lineage(target.folder.parent))
    line = Line(lineage.next_sequence(catalog.entries, catalog.line.sequence), going_on)
    left = [entry.key for entry in catalog.on_line if not line.holds(entry)]
    changes: dict[str, object] = {
        "skips": going_on.skips | {target.key: skip_steps},
        "rolled_back": sorted({*going_on.rolled_back, *left}),
    }
    if known := target.lineage:  # The run may be a mirror, or have been moved.
        changes |= {"folder": known.folder, "place": known.place}
    return Line(line.sequence, going_on.model_copy(update=changes))


def _for_a_stock_job(target: Entry, skip_steps: int) -> str:
    place = str(target.folder)
    if target.is_tag:
        way = f"run: printf %s {shlex.quote(target.name)} > {shlex.quote(str(target.folder.parent / LATEST))}"
    elif TRAINER_STATE in target.names:
        way = f"start it with `accel-ckpt run --resume`, or pass resume_from_checkpoint={place!r}"
    else:
        way = f"have it load {place!r} by name, or move the abandoned ones out of the folder"
    skipping = ", and skips no data" if skip_steps else ""
    return escape(f"A job without accel_ckpt knows nothing of this rollback{skipping}. To take it back too, {way}")
