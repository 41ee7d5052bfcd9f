"""The checks that `verify` runs in one process and a load splits across ranks."""

import re
from collections.abc import Container, Iterable
from contextlib import suppress
from dataclasses import replace

from accel_ckpt.checkpoint.finite import ADVICE
from accel_ckpt.checkpoint.saved import SavedCheckpoint, SavedModel
from accel_ckpt.errors import (
    DamageError,
    Kind,
    Problem,
    UnsupportedError,
    UsageError,
    collecting_damage,
    escape,
    first_few,
)
from accel_ckpt.formats.names import DCP_SUFFIX, FOR_RESUMING, RANK_RANDOM_STATE, STOCK_STATE, WEIGHTS_FILE
from accel_ckpt.formats.reader import Findings
from accel_ckpt.formats.registry import reader_for
from accel_ckpt.formats.torch_archive.read import read_torch_file
from accel_ckpt.location import Location, read_ahead, relative_to
from accel_ckpt.store.file_hash import tail_of
from accel_ckpt.store.folder import MANIFEST, MODEL_INFO, RUN_STATE
from accel_ckpt.view import ModelView

_OPTIMIZER_FILE = re.compile(r"optimizer(_\d+)?\.(pt|bin)")
_RANK_STATE = re.compile(r"rank\d+\.pt")


def files_to_check(checkpoint: SavedCheckpoint) -> dict[str, int]:
    """The checkpoint's own files with their sizes. A DCP folder without a manifest counts as one."""
    if checkpoint.manifest:
        return {name: record.size for name, record in checkpoint.manifest.files.items()}
    folder = checkpoint.folder
    places = []
    if checkpoint.is_whole_folder:
        places += [folder / name for name in folder.names() if STOCK_STATE.fullmatch(name)]
    if str(checkpoint.path) == str(folder):  # OLMo keeps each rank's trainer state in train/.
        places += [folder / "train" / name for name in (folder / "train").names() if _RANK_STATE.fullmatch(name)]
    places += [model.location for model in checkpoint.all_models.values()]
    files = {relative_to(folder, file): file for place in places for file in reader_for(place).files()}
    read_ahead(_size_of, list(files.values()))
    return {name: _size_of(file) for name, file in files.items()}


def _size_of(place: Location) -> int:
    if place.is_file():
        return place.size()
    files = [place / name for name in place.files(depth=0)]
    read_ahead(lambda file: file.size(), files)
    return sum(file.size() for file in files)


def check_files(checkpoint: SavedCheckpoint, names: Iterable[str], proved: Container[tuple[str, str]] = ()) -> Findings:
    """Reads every byte of these files."""
    if checkpoint.manifest:
        return Findings(_against_manifest(checkpoint, names))
    findings = Findings()
    for name in names:
        with collecting_damage(findings.problems):
            found = reader_for(checkpoint.folder / name if name else checkpoint.folder).check(proved)
            findings.problems += found.problems
            findings.unproved += found.unproved
    return findings


def _against_manifest(checkpoint: SavedCheckpoint, names: Iterable[str], thorough: bool = True) -> list[Problem]:
    return [problem for name in names if (problem := checkpoint.checker.problem_of(name, thorough))]


def changes_in(checkpoint: SavedCheckpoint) -> list[str]:
    """Notes for the user on the files that were edited after the save, and that the checks so far have accepted."""
    if not (checkpoint.manifest and checkpoint.checker.changed):
        return []
    names = first_few(sorted(set(checkpoint.checker.changed)), 10)
    notes = [f"In {escape(checkpoint.folder)}, these have changed since the save, and are taken as they are: {names}."]
    for found in checkpoint.checker.resaved.values():
        if found and found.copy:
            notes.append(f"{found.file} is rounded or renamed, so a load reads {escape(found.copy)} instead.")
    return notes


def has_intact_weights(folder: Location, problems: Iterable[Problem]) -> bool:
    """Whether these problems are all in files that only a resume needs."""
    return all(FOR_RESUMING.fullmatch(relative_to(folder, problem.file)) for problem in problems)


def with_way_on(checkpoint: SavedCheckpoint, problems: list[Problem]) -> list[Problem]:
    """Adds advice on how to go on if the weights are intact. People often delete an optimizer's state to free space."""
    if not (problems and has_intact_weights(checkpoint.folder, problems)):
        return problems
    advice = (
        'The weights are intact: `accel-ckpt convert` exports them, and load_state(only="weights") or '
        "resume(init_from=) starts from them. To go on at its step, run `accel-ckpt recover` on it."
    )
    if checkpoint.manifest and checkpoint.manifest.layout == "trainer":
        advice += f" For Trainer to go on without that state, as it does without accel_ckpt, delete {MANIFEST}."
    return [*problems[:-1], replace(problems[-1], advice=f"{problems[-1].advice}\n{advice}")]


def recorded_divergence(checkpoint: SavedCheckpoint) -> list[Problem]:
    """A problem if the save found NaN or Inf in the live weights or the optimizer's state."""
    if not (checkpoint.manifest and checkpoint.manifest.health in ("inf", "nan")):
        return []
    return [Problem(str(checkpoint.folder), "is not finite: it was saved with NaN or Inf", ADVICE, Kind.NOT_FINITE)]


def check_completeness(checkpoint: SavedCheckpoint) -> list[Problem]:
    """For a checkpoint without a manifest: files that are missing, or that do not belong together."""
    if checkpoint.manifest:
        return []
    problems = [problem for model in checkpoint.models.values() for problem in model.problems()]
    matches = [match for name in checkpoint.folder.names() if (match := RANK_RANDOM_STATE.fullmatch(name))]
    if matches and checkpoint.is_whole_folder and not checkpoint.remains:
        present = {int(match[2]) for match in matches}
        world = 1 + max(present) if problems else stock_world_size(checkpoint)  # That reads the models' files.
        for rank in sorted(set(range(world)) - present)[:100]:
            file = checkpoint.folder / f"{matches[0][1]}{rank}{matches[0][3]}"
            advice = f"Rank {rank} wrote it, or was stopped before it could. Fetch it, or use another checkpoint."
            problems.append(Problem(str(file), "is missing", advice, Kind.MISSING))
    return problems


def check_quickly(checkpoint: SavedCheckpoint) -> list[Problem]:
    """Checks only sizes, headers and last bytes. On a server it checks only listed sizes, which cost no request."""
    folder = checkpoint.folder
    if checkpoint.manifest:
        files = checkpoint.manifest.files
        in_doubt = (name for name in files if not (folder.planner and _has_size(folder / name, files[name].size)))
        return _against_manifest(checkpoint, in_doubt, thorough=False)
    problems = check_completeness(checkpoint)
    if checkpoint.is_whole_folder:
        for name in filter(_OPTIMIZER_FILE.fullmatch, folder.names()):
            with collecting_damage(problems), suppress(UnsupportedError):  # What we cannot read need not be damaged.
                read_torch_file(folder / name)
    return problems


def _has_size(file: Location, size: int) -> bool:
    return file.name in file.parent.names() and file.is_file() and file.size() == size


def sound_view(checkpoint: SavedCheckpoint, model: SavedModel, with_optimizer: bool = False) -> ModelView:
    """A model's view, after checking everything except tensors that have CRCs, which are checked as they are read."""
    if checkpoint.manifest:
        names = _files_of(checkpoint, model, with_optimizer)
        with_crcs = {name for name in names if name.endswith((".pt", ".bin", DCP_SUFFIX))}
        read_ahead(lambda file: tail_of(file, file.size()), [checkpoint.folder / name for name in with_crcs])
        problems = _against_manifest(checkpoint, with_crcs, thorough=False)
        problems += _against_manifest(checkpoint, set(names) - with_crcs)
    else:
        problems = model.problems()
    if problems and (partial := absent_ranks(checkpoint)):
        problems = [replace(problem, advice=partial) for problem in problems]
    if problems:
        raise DamageError(*first_for_each_file(problems))
    checkpoint.notes += [note for note in changes_in(checkpoint) if note not in checkpoint.notes]
    view = model.view(with_optimizer)
    if model.location.is_file():
        require_gathered(model.location, view)
    return view


def _files_of(checkpoint: SavedCheckpoint, model: SavedModel, with_optimizer: bool) -> list[str]:
    """The files in the manifest that belong to a model."""
    assert checkpoint.manifest
    listed = checkpoint.manifest.files
    path = relative_to(checkpoint.folder, model.location)
    own = [f"{MODEL_INFO}/{model.name}"]
    if "/" in path:  # A save hook's folder, or an unsharded copy: all of it, with its config.
        own.append(path.rpartition("/")[0])
    elif not path:  # The checkpoint is a DeepSpeed tag.
        own += [name for name in listed if not name.startswith((f"{MODEL_INFO}/", f"{RUN_STATE}/"))]
    else:
        own.append(path)
        if WEIGHTS_FILE.fullmatch(path):
            own += filter(WEIGHTS_FILE.fullmatch, listed)
    if with_optimizer and model.optimizer:
        own.append(model.optimizer.name)
    return [name for name in listed if any(f"{name}/".startswith(f"{entry}/") for entry in own)]


def require_gathered(file: object, view: ModelView) -> None:
    if fault := emptied_by_zero3(file, view):
        raise UnsupportedError(f"{fault} Use the checkpoint's shards, which hold the weights.")


def emptied_by_zero3(file: object, view: ModelView) -> str | None:
    """A message if the file has the empty tensors that ZeRO-3 leaves in place of a model's parameters."""
    if empty := [name for name, tensor in view.weights.items() if tensor.shape == (0,) and name.endswith("weight")]:
        return f"{escape(file)} has no values for {first_few(empty)}: it was saved under ZeRO-3 without gathering them."
    return None


def only_weights(folder: object) -> UsageError:
    return UsageError(
        f"{escape(folder)} was cut down to its weights, so training cannot go on from it exactly. Use a checkpoint "
        'that is whole, or start a new run from it with load_state(only="weights") or resume(init_from=).'
    )


def absent_ranks(checkpoint: SavedCheckpoint) -> str | None:
    """Advice for the user, if this is only one node's part of a checkpoint that was saved to node-local disks."""
    if not (manifest := checkpoint.manifest) or not manifest.nodes:
        return None
    ranks = {record.rank for name, record in manifest.files.items() if not (checkpoint.folder / name).is_file()}
    if not ranks:
        return None
    return (
        f"This is one node's part of a checkpoint that {len(manifest.nodes)} nodes saved: it lacks files of rank "
        f"{first_few(sorted(ranks), 16)}. Copy the other nodes' folders into it."
    )


def stock_world_size(checkpoint: SavedCheckpoint) -> int:
    """The world size of a checkpoint without a manifest: from DeepSpeed's files, or else from the random states."""
    if checkpoint.remains:
        return checkpoint.remains.world_size
    ranks = [int(match[2]) + 1 for name in checkpoint.folder.names() if (match := RANK_RANDOM_STATE.fullmatch(name))]
    engines = filter(None, (model.zero_shards for model in checkpoint.models.values()))
    recorded = [files.recorded_world() for files in engines if files.has_model_file]
    return max(recorded or ranks, default=1)


def first_for_each_file(problems: Iterable[Problem]) -> list[Problem]:
    by_file: dict[str, Problem] = {}
    for problem in problems:
        by_file.setdefault(problem.file, problem)
    return sorted(by_file.values(), key=lambda problem: problem.file)
