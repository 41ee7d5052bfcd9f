"""Chooses what a run goes on from: the newest intact, finite checkpoint of its current line, on disk or the mirror."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from accel_ckpt.catalog import lineage, membership
from accel_ckpt.catalog.catalog import Catalog, resume_order
from accel_ckpt.catalog.entry import Entry
from accel_ckpt.catalog.lineage import Line
from accel_ckpt.catalog.listing import entries_in, with_automatic_folder
from accel_ckpt.catalog.order import in_order
from accel_ckpt.errors import CheckpointError, DamageError, first_few
from accel_ckpt.location import LocalPath, relative_to
from accel_ckpt.store import disk
from accel_ckpt.store.folder import Form
from accel_ckpt.store.run_folder import base_name
from accel_ckpt.training.cluster.nodes import Nodes
from accel_ckpt.training.cluster.ranks import Cluster, nothing
from accel_ckpt.training.load.health import has_finite_weights
from accel_ckpt.training.load.repair import download
from accel_ckpt.training.log import logger
from accel_ckpt.training.run import Run

T = TypeVar("T")


@dataclass(frozen=True)
class Candidate:
    name: str
    """Relative to the run's folder, which may have another path on each node."""
    health: str | None
    """None if the checkpoint does not record it."""
    age: int
    """How many checkpoints of the line are newer."""
    in_mirror: str | None = None
    """Its name there, if it has yet to be downloaded."""
    save_latest: bool = True
    """As in its manifest."""


def candidates(action: str, run: Run, cluster: Cluster, is_resume: bool = False) -> list[Candidate]:
    """The checkpoints of the current line that are on the disk, newest first.

    With `is_resume`, they are in the order in which to try them, and those that hold NaN come last. The mirror's are
    then listed too, each after its local copy.
    """
    here, nodes = LocalPath(run.folder), run.nodes(action, cluster)

    def choose(local: Catalog) -> tuple[list[Candidate], Line | None]:
        if not is_resume:
            return [_candidate(entry, age, local, []) for age, entry in enumerate(reversed(local.on_line))], None
        line, mirrored, is_recorded = _line_with_mirror(run, local)
        both = run.catalog_of([*mirrored, *local.own], [line]) if mirrored or line != local.line else local
        found = [*resume_order(both), *(entry for entry in reversed(both.on_line) if entry.health == "nan")]
        if not found:
            _require_a_new_run(local, both)
        needs_record = is_recorded or not all(map(line.holds, local.own))
        ages = {entry: age for age, entry in enumerate(reversed(both.on_line))}
        return [_candidate(entry, ages[entry], local, mirrored) for entry in found], line if needs_record else None

    found, to_record = run.survey(action, nodes, lambda: with_automatic_folder(here, run.entries()), choose)
    if to_record:
        nodes.each(action, lambda: run.record(to_record))
    return found


def _require_a_new_run(local: Catalog, both: Catalog) -> None:
    """With nothing to resume, a start from step 0 must be what the user means."""
    folder = local.folder
    if both.on_line:
        raise CheckpointError(
            f"{folder} holds only checkpoints that were cut down to their weights: "
            f"{first_few(entry.name for entry in both.on_line)}. Nothing was loaded. Start a new run in another "
            "folder, with resume(init_from=) or from_pretrained."
        )
    if abandoned := [entry.name for entry in local.own if entry.form is not Form.INCOMPLETE]:
        raise CheckpointError(
            f"{folder} holds only checkpoints that the run has abandoned: {first_few(abandoned)}. Nothing was "
            f"loaded. Choose one with `accel-ckpt rollback {folder} --to STEP`, or move them away."
        )
    place = lineage.place_of(folder)
    renamed = [entry for entry, reason in local.strangers.items() if reason == membership.RENAMED]
    names = [e.name for e in renamed if e.manifest and e.manifest.lineage and e.manifest.lineage.place == place]
    if names:
        raise CheckpointError(
            f"{folder} holds only checkpoints that were renamed or copied: {first_few(names)}. Nothing was loaded. "
            "To go on from one, load it by name or call it checkpoint-N. To start from step 0, move them away."
        )
    if names := [entry.name for entry, reason in local.strangers.items() if reason != membership.OTHER_TRAINER]:
        logger.warning(f"Starting from step 0. To go on from {first_few(names)} in {folder}, load it by name.")


def _line_with_mirror(run: Run, local: Catalog) -> tuple[Line, list[Entry], bool]:
    """The current line, its checkpoints on the mirror, and whether the mirror has a record of it."""
    saved = [entry for entry in local.own if entry.form is not Form.INCOMPLETE]
    entries, records = _list_mirror(run, can_do_without=bool(saved))
    ends = [Line.of([entry]) for entry in entries]
    line = lineage.join_mirror(local.folder, local.line, saved, [*ends, *records])
    if line != local.line and line.lineage and line.lineage.place != lineage.place_of(local.folder):
        logger.warning(
            f"Going on from the mirror's run, saved from another path, ending in '{line.lineage.folder}'. "
            f"If {run.folder} is another run, stop this job, empty that folder and give it a mirror of its own."
        )
    own = [e for e, end in zip(entries, ends, strict=True) if line.holds(e) and _may_be_of(line, end, e)]
    return line, own, line in records


def _list_mirror(run: Run, can_do_without: bool) -> tuple[list[Entry], list[Line]]:
    """Its checkpoints and records. Several runs may share it; those that are known to be others' are left out."""
    if run.uploads is None:
        return [], []
    others = {lineage.place_of(LocalPath(folder)) for folder in run.uploads.other_runs}

    def may_be_ours(line: Line) -> bool:
        if line.lineage is None:
            return True
        if run.keeps_to_its_trainer and line.lineage.trainer != run.trainer:
            return False
        return line.lineage.place not in others

    try:
        mirror = run.uploads.mirror.location()
        entries, records = entries_in(mirror), lineage.read_records(mirror)
    except CheckpointError as error:
        if not can_do_without:  # Or an outage would start the run from zero.
            raise
        logger.warning(f"The mirror could not be listed, so only {run.folder} is considered. {error}")
        return [], []
    whole = [entry for entry in entries if entry.form is not Form.INCOMPLETE and may_be_ours(Line.of([entry]))]
    return whole, list(filter(may_be_ours, records))


def _may_be_of(line: Line, end: Line, entry: Entry) -> bool:
    """Whether a checkpoint on the mirror, whose own line is `end`, may be this run's.

    On the run's own disk, a line holds checkpoints that have no lineage. On a shared mirror they may be anyone's.
    """
    if line.lineage is None or end.lineage:
        return bool(line.lineage) == bool(end.lineage)
    return lineage.NO_STRETCH in line.ancestors and not (entry.manifest and entry.manifest.sequence > line.sequence)


def _candidate(entry: Entry, age: int, local: Catalog, mirrored: list[Entry]) -> Candidate:
    """A download gets its usual name if that is free, since Trainer finds its best checkpoint by name."""
    save_latest = entry.manifest.save_latest if entry.manifest else True
    if entry not in mirrored:
        return Candidate(relative_to(local.folder, entry.folder), entry.health, age, None, save_latest)
    taken = {other.name for other in local.entries if other.form is not Form.INCOMPLETE}
    rivals = in_order(other for other in mirrored if other.base_name == entry.base_name)
    choices = [entry.base_name] if rivals[-1] is entry else []
    if entry.name != entry.base_name:
        choices.append(entry.name)
    name = next((choice for choice in choices if choice not in taken), f"{entry.name}.mirror")
    return Candidate(name, entry.health, age, entry.name, save_latest)


def newest_intact(
    run: Run,
    cluster: Cluster,
    check: Callable[[Path], T],
    autosave_after: Callable[[Path | None], T | None] = nothing,
    is_preferred: Callable[[Candidate], bool] = lambda _: True,
) -> tuple[T | None, list[Path]]:
    """Returns `check`'s result for the newest checkpoint that passes it, and the damaged ones that are newer.

    An autosave that goes on from a checkpoint is tried just before that. One from step 0 is tried if the run has none.
    Checkpoints that are not preferred are tried after all that are.

    A checkpoint with Inf is taken if the run has nothing finite, since Inf may be meant, as in a table of forbidden
    transitions. So is a stock checkpoint that is not finite, since it cannot say whether the model began that way.
    """
    nodes, damaged = run.claim("resume", cluster), dict[Path, DamageError]()
    waiting = sorted(candidates("resume", run, cluster, is_resume=True), key=is_preferred, reverse=True)
    diverged: list[Candidate] = []
    warn = logger.warning if cluster.rank == 0 else lambda _: None
    for candidate in waiting:  # A stock checkpoint that turns out not to be finite is appended, to be tried last.
        if candidate.health == "nan":
            diverged.append(candidate)
            continue
        if autosave := autosave_after(run.folder / candidate.name):
            return autosave, list(damaged)
        try:
            folder = _download_if_mirrored(run, nodes, candidate, damaged)
            found = check(folder)
            if candidate.health is None and not has_finite_weights(folder, nodes):
                waiting.append(replace(candidate, health="inf"))
                continue
        except DamageError as error:
            damaged[run.folder / candidate.name] = error
            warn(f"PASSING OVER {candidate.in_mirror or run.folder / candidate.name}, WHICH IS DAMAGED:\n{error}")
            continue
        newer = [other for other in waiting if other.age < candidate.age and other.health in ("inf", "nan")]
        newer.sort(key=lambda other: other.age)
        if newer and candidate.health != "inf":
            warn(f"PASSING OVER {_names(newer)}: not finite, so the run had diverged by then.")
        return found, list(damaged)
    if damaged or diverged:
        raise _nothing_to_resume(run, damaged, diverged)
    if autosave := autosave_after(None):
        return autosave, []
    if cluster.rank == 0:
        logger.info(f"{run.folder} holds no checkpoint yet: starting from step 0.")
    return None, []


def _names(found: list[Candidate]) -> str:
    return first_few(dict.fromkeys(candidate.in_mirror or candidate.name for candidate in found))


def _nothing_to_resume(run: Run, damaged: dict[Path, DamageError], diverged: list[Candidate]) -> CheckpointError:
    message = f"None of the {len(damaged) + len(diverged)} checkpoints of {run.folder} is intact"
    if diverged:
        message += " and finite"
    message += ", so nothing was loaded or moved.\n"
    if damaged:
        message += f"{next(iter(damaged.values()))}\n`accel-ckpt recover` may save enough to go on from. "
    if diverged:
        message += f"The run had diverged in {_names(diverged)}, which hold NaN or Inf. load_state takes one by name. "
    return CheckpointError(f"{message}To start from zero, move the checkpoints away.")


def _download_if_mirrored(run: Run, nodes: Nodes, candidate: Candidate, damaged: dict[Path, DamageError]) -> Path:
    """Returns its folder. A download is checked as it arrives, so it may take the place of a damaged local copy."""
    folder, uploads = run.folder / candidate.name, run.uploads
    name = candidate.in_mirror
    if not (uploads and name):
        return folder
    download(lambda: uploads.mirror.location() / name, folder, nodes, run.bookkeeping)
    usual = folder.with_name(base_name(folder.name))
    if usual not in damaged:
        return folder

    def replace_damaged() -> None:
        run.set_aside(usual)
        disk.move_folder(folder, usual)

    nodes.each("resume", replace_damaged)
    del damaged[usual]
    return usual


def named_on_the_line(run: Run, cluster: Cluster, name: str, check: Callable[[Path], T]) -> T:
    """The checkpoint that was saved under this name, from the mirror if the disk has lost it."""
    nodes, damaged = run.nodes("load_state", cluster), dict[Path, DamageError]()
    if run.uploads is None:
        return check(run.folder / name)
    for candidate in candidates("load_state", run, cluster, is_resume=True):
        try:
            if base_name(candidate.name) == name:
                return check(_download_if_mirrored(run, nodes, candidate, damaged))
        except DamageError as error:
            damaged[run.folder / candidate.name] = error
    if damaged:
        raise next(iter(damaged.values()))
    return check(run.folder / name)
