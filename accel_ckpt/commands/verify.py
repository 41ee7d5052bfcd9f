"""`verify`: every bad file of a checkpoint, each with its cause and the next step."""

import shlex
from dataclasses import dataclass

from accel_ckpt.catalog.catalog import Catalog
from accel_ckpt.catalog.find import find_checkpoint
from accel_ckpt.catalog.listing import read_entry
from accel_ckpt.catalog.selector import selected
from accel_ckpt.checkpoint import checks, finite
from accel_ckpt.checkpoint.saved import SavedModel
from accel_ckpt.errors import CheckpointError, DamageError, Kind, Problem, UnsupportedError, escape, first_few
from accel_ckpt.formats.names import DCP_SUFFIX, METADATA
from accel_ckpt.formats.records import checking, records_of
from accel_ckpt.formats.zero.shards import tied_layers_without_a_file
from accel_ckpt.location import Location
from accel_ckpt.progress import progress
from accel_ckpt.store.remote.addresses import Address, locate
from accel_ckpt.threads import in_threads

_RECOVERABLE = ("_states.pt", "optimizer.pt", "optimizer.bin", DCP_SUFFIX, METADATA)


@dataclass(frozen=True)
class Verification:
    """The outcome of `verify`.

    Attributes:
        path: The checkpoint that was checked.
        files: How many files it has. A DCP folder without a manifest counts as one.
        bytes: Their size.
        problems: One for each bad file, with its `file`, `cause`, `advice` and `kind`.
        notes: What was chosen, and what could not be checked.
        checkpoints: With `all`, a `Verification` for each. The other attributes are then those of the whole run.
    """

    path: str
    files: int
    bytes: int
    problems: tuple[Problem, ...]
    notes: tuple[str, ...]
    checkpoints: tuple["Verification", ...] = ()

    @property
    def ok(self) -> bool:
        """Whether no problem was found."""
        return not self.problems


def verify(source: Address | Location, *, tag: str | None = None, all: bool = False) -> Verification:
    """Reads every byte of a checkpoint, and looks for NaN and Inf in its weights.

    One that was saved without accel_ckpt has no manifest, and is checked by its structure and its own checksums.

    Args:
        source: A checkpoint's folder, a run's folder (its newest checkpoint is taken) or a weights file, as a path
            or a URL.
        tag: The DeepSpeed tag to take, in a folder that has several. By default the newest.
        all: Check every finished checkpoint of the run.

    Returns:
        A `Verification`. Damage is reported in it, not raised.

    Raises:
        CheckpointError: There is no finished checkpoint at `source`, or a file cannot be read.

    Example:
        >>> for problem in accel_ckpt.verify("run/checkpoint-200").problems:
        ...     print(problem.file, problem.cause)
    """
    if all:
        return _verify_all(source if isinstance(source, Location) else locate(selected(source)), tag)
    try:
        checkpoint = find_checkpoint(source, tag, whole_only=False)
    except DamageError as error:
        return Verification(error.problems[0].file, 0, 0, error.problems, ("Nothing else could be checked.",))
    sizes, notes = checks.files_to_check(checkpoint), list(checkpoint.notes)
    problems: list[Problem] = []
    unproved: list[str] = []
    proved: set[tuple[str, str]] = set()
    has_manifest, models = checkpoint.manifest is not None, checkpoint.models.values()
    value_problems: list[Problem] = []
    if not has_manifest:  # First, since what this reads and finds sound is not read again.
        value_problems = [
            problem for model in models for problem in _check_values(model, notes, proved, has_manifest=False)
        ]

    def check(name: str) -> None:
        found = checks.check_files(checkpoint, [name], proved)
        problems.extend(found.problems)
        unproved.extend(found.unproved)
        advance(sizes[name])

    with progress("Verifying", sum(sizes.values())) as advance:
        in_threads(check, sorted(sizes, key=lambda name: -sizes[name]))
    if checkpoint.manifest:
        is_as_saved = checkpoint.manifest.health == "finite" and not (problems or checkpoint.checker.changed)
        trained = {record.name for record in checkpoint.manifest.models if record.trained}
        for model in models:
            value_problems += _check_values(model, notes, proved, was_finite=is_as_saved and model.name in trained)
    problems += checks.check_completeness(checkpoint) + value_problems
    if checkpoint.manifest:
        from accel_ckpt.store import unsharded_copy  # It imports pydantic, which a stock checkpoint does not need.

        problems += unsharded_copy.problems(checkpoint.folder)
    else:
        notes.append(_without_manifest(sorted(name.removeprefix(f"{checkpoint.folder}/") for name in unproved)))
    problems = checks.first_for_each_file(problems)
    problems = checks.with_way_on(checkpoint, problems)
    if not any(problem.kind is Kind.NOT_FINITE for problem in problems):
        problems += checks.recorded_divergence(checkpoint)
    notes += checks.changes_in(checkpoint)
    if checkpoint.manifest and checkpoint.manifest.weights_only:
        notes.append("It was cut down to its weights, and cannot be resumed.")
    if on_other_nodes := checks.absent_ranks(checkpoint):
        notes.append(on_other_nodes)
    elif any(p.file.endswith(_RECOVERABLE) and p.kind is not Kind.NOT_FINITE for p in problems):
        path = shlex.quote(str(checkpoint.path))
        notes.append(f"If there is no other copy, try: accel-ckpt recover {path} NEW_FOLDER")
    return Verification(str(checkpoint.path), len(sizes), sum(sizes.values()), tuple(problems), tuple(notes))


def _verify_all(run: Location, tag: str | None) -> Verification:
    found, notes = list[Verification](), list[str]()
    catalog = Catalog.read(run)
    for entry in catalog.entries:
        place = escape(entry.folder)
        if not catalog.is_finished(entry):
            notes.append(f"{place} is incomplete, and was not checked.")
            continue
        try:
            checked = verify(entry.folder, tag=tag)
        except CheckpointError as error:
            problem = Problem(str(entry.folder), "was not checked", str(error))
            checked = Verification(str(entry.folder), 0, 0, (problem,), ())
        now = entry if checked.ok or entry.error else read_entry(entry.folder)
        if now and now.version == entry.version:
            found.append(checked)
        else:
            notes.append(f"{place} was {'saved again' if now else 'removed'} while it was being checked.")
    if not found and not notes:
        return verify(run, tag=tag)
    problems = tuple(problem for each in found for problem in each.problems)
    files, size = sum(each.files for each in found), sum(each.bytes for each in found)
    return Verification(str(run), files, size, problems, tuple(notes), tuple(found))


def _check_values(
    model: SavedModel,
    notes: list[str],
    proved: set[tuple[str, str]],
    has_manifest: bool = True,
    was_finite: bool = False,
) -> list[Problem]:
    """Looks for NaN and Inf. The records that this reads are added to `proved`, so that they are not read again.

    `was_finite` says that the save has already found these same trained weights finite.
    """
    try:
        view = model.view()
        weights = view.weights
        if was_finite and model.zero_shards:  # Only those files tell the frozen ones.
            weights = {name: tensor for name, tensor in weights.items() if name in view.frozen}
        watched = finite.watch(weights, view.buffers)
        spans = ((tensor, span) for tensor in watched for span in tensor.ranges())
        with checking(watched):
            in_threads(lambda task: task[0].read(*task[1]), spans)
        proved.update((str(record.file), record.name) for record in records_of(watched))
    except UnsupportedError as error:
        notes.append(f"Not checked for NaN or for missing ranks: {error}")
        return []
    except DamageError as error:
        notes.append(f"'{model.name}' could not be checked for NaN.")
        return list(error.problems)
    if not has_manifest and model.zero_shards and (conflict := model.zero_shards.step_conflict()):
        notes.append(f"{conflict}. Unless the optimizer was started anew, files of two saves are mixed.")
    if not has_manifest and model.zero_shards and (tied := tied_layers_without_a_file(model.zero_shards)):
        notes.append(f"No layer file holds {first_few(tied)}. Unless each use has a `forward_fn`, one is missing.")
    if view.missing:
        notes.append(f"'{model.name}' was saved without {first_few(view.missing)}.")
    return finite.problems_of(watched)


def _without_manifest(unproved: list[str]) -> str:
    note = (
        "There is no manifest, so these could not be checked: that every optional file is there, "
        "and that all files are from the same save where they record no step."
    )
    return f"{note} Nor could flipped bits in {first_few(unproved)}, which have no checksum." if unproved else note
