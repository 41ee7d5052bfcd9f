"""Chooses what a run goes on from: the newest intact, finite checkpoint of its current line, on disk or the mirror."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from accel_ckpt.errors import CheckpointError, DamageError, first_few
from accel_ckpt.location import LocalPath, relative_to
from accel_ckpt.store import disk, lineage
from accel_ckpt.store.folder import State
from accel_ckpt.store.lineage import Line
from accel_ckpt.store.run_folder import RunEntry, base_name, find_run, in_order
from accel_ckpt.training.cluster.nodes import Nodes
from accel_ckpt.training.cluster.ranks import Cluster
from accel_ckpt.training.load.health import has_finite_weights
from accel_ckpt.training.load.repair import download
from accel_ckpt.training.log import logger
from accel_ckpt.training.run import ByName, Run

T = TypeVar("T")


@dataclass(frozen=True)
class Candidate:
    name: str
    """Relative to the run's folder, which may have another path on each node."""
    health: str | None
    in_mirror: str | None = None
    """Its name there, if it has yet to be downloaded."""


def candidates(action: str, run: Run, cluster: Cluster, with_mirror: bool = False) -> list[Candidate]:
    """The current line, newest first. The mirror's copy of a checkpoint comes after the local one."""
    here, nodes = LocalPath(run.folder), run.nodes(action, cluster)

    def find() -> ByName:
        entries = [entry for entry in find_run(here, run.entries()) if entry.state is not State.INCOMPLETE]
        return {relative_to(here, e.folder): e for e in entries}

    def choose(local: ByName, own_records: list[Line]) -> tuple[list[Candidate], Line | None]:
        line = own = Line.of(local.values(), own_records)
        mirrored, records = _on_the_mirror(run, can_do_without=bool(local)) if with_mirror else ([], [])
        ends = [Line.of([entry]) for entry in mirrored]
        line = lineage.join_mirror(here, line, list(local.values()), [*ends, *records])
        if line != own and line.lineage and line.lineage.place != lineage.place_of(here):
            logger.warning(
                f"Going on from the mirror's run, saved from another path, ending in '{line.lineage.folder}'. "
                f"If {run.folder} is another run, stop this job, empty that folder and give it a mirror of its own."
            )
        pairs = [(entry, Candidate(name, entry.health)) for name, entry in local.items() if line.holds(entry)]
        for entry in (e for e, end in zip(mirrored, ends, strict=True) if line.holds(e) and _may_be_of(line, end, e)):
            name = entry.folder.name
            pairs.insert(0, (entry, Candidate(_local_name(entry, local, mirrored, line), entry.health, name)))
        if local and not pairs:
            raise CheckpointError(
                f"{run.folder} holds only checkpoints that the run has abandoned: {first_few(local)}. Nothing was "
                f"loaded. Choose one with `accel-ckpt rollback {run.folder} --to STEP`, or move them away."
            )
        if pairs and with_mirror and all(entry.is_weights_only for entry, _ in pairs):
            raise CheckpointError(
                f"{run.folder} holds only checkpoints that were cut down to their weights: {first_few(local)}. Nothing "
                "was loaded. Start a new run in another folder, with resume(init_from=) or from_pretrained."
            )
        pairs = [pair for pair in pairs if not pair[0].is_weights_only] or pairs
        by_entry = {id(entry): candidate for entry, candidate in pairs}
        has_left_some = not all(map(line.holds, local.values())) or line in records
        ordered = [by_entry[id(entry)] for entry in reversed(in_order(entry for entry, _ in pairs))]
        return ordered, line if with_mirror and has_left_some else None

    found, to_record = run.survey(action, nodes, find, choose)
    if to_record:
        nodes.each(action, lambda: run.record(to_record))
    return found


def _on_the_mirror(run: Run, can_do_without: bool) -> tuple[list[RunEntry], list[Line]]:
    try:
        return run.uploads.mirror.survey() if run.uploads else ([], [])
    except CheckpointError as error:
        if not can_do_without:  # Or an outage would start the run from zero.
            raise
        logger.warning(f"The mirror could not be listed, so only {run.folder} is considered. {error}")
        return [], []


def _may_be_of(line: Line, end: Line, entry: RunEntry) -> bool:
    """What a line holds for want of knowing better counts on the run's own disk, but not on a shared mirror."""
    if line.lineage is None or end.lineage:
        return bool(line.lineage) == bool(end.lineage)
    return lineage.NO_STRETCH in line.ancestors and not (entry.manifest and entry.manifest.sequence > line.sequence)


def _local_name(entry: RunEntry, local: dict[str, RunEntry], mirrored: list[RunEntry], line: Line) -> str:
    """Its usual name if that is free, since Trainer finds its best checkpoint by name."""
    name = entry.folder.name
    rivals = [other for other in mirrored if base_name(other.folder.name) == base_name(name) and line.holds(other)]
    choices = [base_name(name)] * (rivals[-1] is entry) + [name] * (base_name(name) != name)
    return next((choice for choice in choices if choice not in local), f"{name}.mirror")


def newest_intact(run: Run, cluster: Cluster, check: Callable[[Path], T]) -> tuple[T | None, list[Path]]:
    """Returns what `check` made of it, and the damaged ones that are newer.

    Inf may be meant, as in a table of forbidden transitions, so it is taken if the run has nothing finite. So is
    whatever stock tools saved, which cannot say whether it was finite to begin with.
    """
    nodes, damaged = run.claim("resume", cluster), dict[Path, DamageError]()
    waiting, diverged = candidates("resume", run, cluster, with_mirror=True), list[Candidate]()
    warn = logger.warning if cluster.rank == 0 else lambda _: None
    for takes_inf in (False, True):
        for candidate in waiting:
            try:
                if candidate.health in (None, "finite") or takes_inf:
                    folder = _brought_here(run, nodes, candidate, damaged)
                    found = check(folder)
                    if candidate.health is None:
                        candidate = replace(candidate, health="finite" if has_finite_weights(folder, nodes) else "inf")
                    if candidate.health == "finite" or takes_inf:
                        if diverged and not takes_inf:
                            warn(f"PASSING OVER {_names(diverged)}: not finite, so the run had diverged by then.")
                        return found, list(damaged)
                diverged.append(candidate)
            except DamageError as error:
                damaged[run.folder / candidate.name] = error
                warn(f"PASSING OVER {candidate.in_mirror or run.folder / candidate.name}, WHICH IS DAMAGED:\n{error}")
        waiting = [candidate for candidate in diverged if candidate.health == "inf"]
    if damaged or diverged:
        raise _nothing_to_resume(run, damaged, diverged)
    if cluster.rank == 0:
        logger.info(f"{run.folder} holds no checkpoint yet: starting from step 0.")
    return None, []


def _names(found: list[Candidate]) -> str:
    return first_few(dict.fromkeys(candidate.in_mirror or candidate.name for candidate in found))


def _nothing_to_resume(run: Run, damaged: dict[Path, DamageError], diverged: list[Candidate]) -> CheckpointError:
    message = f"None of the {len(damaged) + len(diverged)} checkpoints of {run.folder} is intact"
    message += " and finite" * bool(diverged) + ", so nothing was loaded or moved.\n"
    if damaged:
        message += f"{next(iter(damaged.values()))}\n`accel-ckpt recover` may save the weights. "
    if diverged:
        message += f"The run had diverged in {_names(diverged)}, which hold NaN or Inf. load_state takes one by name. "
    return CheckpointError(f"{message}To start from zero, move the checkpoints away.")


def _brought_here(run: Run, nodes: Nodes, candidate: Candidate, damaged: dict[Path, DamageError]) -> Path:
    """A download is checked as it arrives, so it may then take the place of a local copy that is damaged."""
    folder, uploads = run.folder / candidate.name, run.uploads
    if not (uploads and (name := candidate.in_mirror)):
        return folder
    download(lambda: uploads.mirror.location() / name, folder, nodes)
    if (usual := folder.with_name(base_name(folder.name))) not in damaged:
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
    for candidate in candidates("load_state", run, cluster, with_mirror=True) if run.uploads else ():
        try:
            if base_name(candidate.name) == name:
                return check(_brought_here(run, nodes, candidate, damaged))
        except DamageError as error:
            damaged[run.folder / candidate.name] = error
    if damaged:
        raise next(iter(damaged.values()))
    return check(run.folder / name)
