"""`verify`: every bad file of a checkpoint, each with its cause and the next step."""

import shlex
from dataclasses import dataclass

from accel_ckpt.checkpoint import checks, finite
from accel_ckpt.checkpoint.find import find_checkpoint
from accel_ckpt.checkpoint.saved import SavedCheckpoint, SavedModel
from accel_ckpt.errors import DamageError, Problem, UnsupportedError, first_few
from accel_ckpt.export.write import in_threads
from accel_ckpt.formats.records import checking, records_of
from accel_ckpt.location import Location
from accel_ckpt.progress import progress
from accel_ckpt.store.folder import COPY_MANIFEST
from accel_ckpt.store.remote.addresses import Address

_RECOVERABLE = ("_states.pt", ".distcp", ".metadata")


@dataclass(frozen=True)
class Verification:
    path: str
    files: int
    bytes: int
    problems: tuple[Problem, ...]
    """Each has a `file`, a `cause` and `advice`."""
    notes: tuple[str, ...]
    """What was chosen, and what could not be checked."""

    @property
    def ok(self) -> bool:
        return not self.problems


def verify(source: Address | Location, *, tag: str | None = None) -> Verification:
    """Reads every byte of a checkpoint. Damage is reported, not raised."""
    try:
        checkpoint = find_checkpoint(source, tag, whole_only=False)
    except DamageError as error:
        return Verification(error.problems[0].file, 0, 0, error.problems, ("Nothing else could be checked.",))
    sizes, notes = checks.files_to_check(checkpoint), list(checkpoint.notes)
    found: list[checks.Findings] = []
    proved: set[tuple[str, str]] = set()
    has_manifest, models = checkpoint.manifest is not None, checkpoint.models.values()
    in_values = [problem for model in models for problem in _check_values(model, has_manifest, notes, proved)]

    def check(name: str) -> None:
        found.append(checks.check_files(checkpoint, [name], proved))
        advance(sizes[name])

    with progress("Verifying", sum(sizes.values())) as advance:
        in_threads(check, sorted(sizes, key=lambda name: -sizes[name]))
    problems = [problem for findings in found for problem in findings.problems]
    problems += checks.check_completeness(checkpoint)
    problems += in_values
    if checkpoint.manifest:
        problems += _check_copy(checkpoint)
    else:
        notes.append(_without_manifest(sorted(file for findings in found for file in findings.unproved)))
    problems = checks.first_for_each_file(problems)
    if partial := checks.absent_ranks(checkpoint):
        notes.append(partial)
    elif any(problem.file.endswith(_RECOVERABLE) and problem.advice != finite.ADVICE for problem in problems):
        notes.append(
            f"If there is no other copy, try: accel-ckpt recover {shlex.quote(str(checkpoint.path))} NEW_FOLDER"
        )
    return Verification(str(checkpoint.path), len(sizes), sum(sizes.values()), tuple(problems), tuple(notes))


def _check_values(
    model: SavedModel, has_manifest: bool, notes: list[str], proved: set[tuple[str, str]]
) -> list[Problem]:
    """Looks for NaN. The records that this reads are added to `proved`, so that they need not be read again."""
    try:
        view = model.view()
        watched = finite.watch(view.weights, view.buffers)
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
    if not has_manifest and model.zero and (conflict := model.zero.step_conflict()):
        notes.append(f"{conflict}. Unless the optimizer was started anew, files of two saves are mixed.")
    if view.missing:
        notes.append(f"'{model.name}' was saved without {first_few(view.missing)}.")
    return finite.problems_of(watched)


def _check_copy(checkpoint: SavedCheckpoint) -> list[Problem]:
    from accel_ckpt.store.checksums import check_file
    from accel_ckpt.store.manifest import CopyManifest

    if not (checkpoint.folder / COPY_MANIFEST).is_file():
        return []
    try:
        files = CopyManifest.read(checkpoint.folder / COPY_MANIFEST).files
        problems = [problem for name in files if (problem := check_file(checkpoint.folder, name, files))]
    except DamageError as error:
        problems = list(error.problems)
    advice = "It belongs to the unsharded copy, which a resume does not need. `accel-ckpt convert` makes a new one."
    return [Problem(problem.file, problem.cause, advice) for problem in problems]


def _without_manifest(unproved: list[str]) -> str:
    note = (
        "There is no manifest, so these could not be checked: that every optional file is there, "
        "and that all files are from the same save where they record no step."
    )
    return f"{note} Nor could flipped bits in {first_few(unproved)}, which have no checksum." if unproved else note
