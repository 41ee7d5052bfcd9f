"""The retention plan for `prune`, with the checks that are too slow for a job to make at each save."""

from accel_ckpt.catalog.catalog import Catalog
from accel_ckpt.catalog.entry import Entry
from accel_ckpt.catalog.links import spare_linked
from accel_ckpt.catalog.retention import RESUMED, Action, RetentionPlan, Verdict, Wishes, retention_plan
from accel_ckpt.checkpoint.contents import tags_in
from accel_ckpt.commands.prune.remove import has_changed
from accel_ckpt.commands.verify import verify
from accel_ckpt.errors import CheckpointError, Kind, unless_damaged
from accel_ckpt.formats.names import AUTOMATIC_FOLDER, CLOSING_FILES, LATEST
from accel_ckpt.location import LocalPath, relative_to
from accel_ckpt.store import unsharded_copy
from accel_ckpt.store.folder import COPY_MANIFEST, MANIFEST
from accel_ckpt.store.run_folder import NAMED_AUTOMATICALLY


def checked_plan(catalog: Catalog, wishes: Wishes, reads_all: bool) -> RetentionPlan:
    """With `reads_all`, the checkpoint that a resume would take is verified in full before others are given up."""
    plan = _proved_plan(catalog, wishes) if reads_all else retention_plan(catalog, wishes)
    for entry, verdict in plan.items():
        if verdict.action is not Action.KEEP and entry.is_plain_stock and _is_a_run(entry):
            plan[entry] = Verdict(Action.KEEP, "a run with checkpoints of its own")
    if not isinstance(catalog.folder, LocalPath):
        return plan
    return spare_linked(plan, catalog, searched=catalog.entries)


def _proved_plan(catalog: Catalog, wishes: Wishes) -> RetentionPlan:
    damaged, diverged = list[Entry](), list[Entry]()
    while True:
        plan = retention_plan(catalog, wishes, [*damaged, *diverged])
        anchor = next((entry for entry, verdict in plan.items() if verdict is RESUMED), None)
        if anchor is None:  # If every intact checkpoint holds Inf, that may be intended.
            return retention_plan(catalog, wishes, damaged)
        if all(verdict.action is Action.KEEP for verdict in plan.values()):
            return plan
        faults = _faults_of(anchor)
        if faults - {Kind.NOT_FINITE}:
            damaged.append(anchor)
        elif faults and anchor.health != "inf":
            diverged.append(anchor)
        else:
            return plan


def _faults_of(entry: Entry) -> set[Kind]:
    """The kinds of damage that `verify` finds. The unsharded copy is left out: a resume does not need it."""
    try:
        problems = verify(entry.folder).problems
        derived = {COPY_MANIFEST, *(unless_damaged(lambda: unsharded_copy.records(entry.folder)) or ())}
        return {problem.kind for problem in problems if relative_to(entry.folder, problem.file) not in derived}
    except CheckpointError:
        if not has_changed(entry):
            raise
        return {Kind.MISSING}


def _is_a_run(entry: Entry) -> bool:
    """Whether a stock entry is really a run's folder, which often holds a final model as a checkpoint does."""
    if any(NAMED_AUTOMATICALLY.fullmatch(name) or name == AUTOMATIC_FOLDER for name in entry.names):
        return True
    others = (entry.folder / name for name in entry.names if not name.startswith((".", "pytorch_model")))
    try:
        if any({MANIFEST, *CLOSING_FILES}.intersection(other.names()) for other in others):
            return True
    except CheckpointError:  # What we cannot look into may be anything.
        return True
    return LATEST in entry.names and sum(not tag.startswith("pytorch_model") for tag in tags_in(entry.folder)) > 1
