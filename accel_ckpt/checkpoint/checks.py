"""The checks that `verify` runs in one process and a load splits across ranks."""

import re
from collections.abc import Container, Iterable
from dataclasses import dataclass, field

from accel_ckpt.checkpoint.saved import SavedCheckpoint, SavedModel
from accel_ckpt.errors import DamageError, Problem, first_few
from accel_ckpt.formats.dcp.folder import METADATA, read_dcp
from accel_ckpt.formats.file_checks import check_structure
from accel_ckpt.formats.state_dict import indexed_files, is_index
from accel_ckpt.formats.zero.files import special_layout
from accel_ckpt.location import Location, relative_to
from accel_ckpt.store.folder import MODEL_INFO
from accel_ckpt.view import ModelView

_STOCK_STATE = re.compile(
    r"(random_states|custom_checkpoint)_\d+\.pkl|rng_state(_\d+)?\.pth|trainer_state\.json|scaler\.pt"
    r"|(optimizer|scheduler|dl_state_dict)(_\d+)?\.(bin|pt)|optimizer_\d+|model\.safetensors"
)
_RANK_STATE = re.compile(r"rank\d+\.pt")
_RANDOM_STATE = re.compile(r"(random_states_|rng_state_)(\d{1,6})(\.pkl|\.pth)")


@dataclass
class Findings:
    problems: list[Problem] = field(default_factory=list)
    unproved: list[str] = field(default_factory=list)
    """Files that look whole, but have no checksum to prove it."""


def files_to_check(checkpoint: SavedCheckpoint) -> dict[str, int]:
    """The checkpoint's own files with their sizes. A DCP folder without a manifest counts as one."""
    if checkpoint.manifest:
        return {name: record.size for name, record in checkpoint.manifest.files.items()}
    folder = checkpoint.folder
    places = (
        [folder / name for name in folder.names() if _STOCK_STATE.fullmatch(name)] if checkpoint.is_whole_folder else []
    )
    if str(checkpoint.path) == str(folder):  # Where OLMo keeps each rank's trainer state.
        places += [folder / "train" / name for name in (folder / "train").names() if _RANK_STATE.fullmatch(name)]
    places += [model.location for model in checkpoint.models.values()]
    files = {relative_to(folder, file): file for place in places for file in _expand(place)}
    return {name: _size_of(file) for name, file in files.items()}


def _size_of(place: Location) -> int:
    return place.size() if place.is_file() else sum((place / name).size() for name in place.files(depth=0))


def _expand(place: Location) -> Iterable[Location]:
    if place.is_dir():
        names = [name for name in place.names() if not name.startswith(".")]
        if any(name.endswith(".distcp") for name in names):
            return [place]
        return [place / name for name in names if name.endswith("_states.pt")]
    try:
        return [place.parent / name for name in indexed_files(place)] if is_index(place) else [place]
    except DamageError:  # Checking the file itself will report it.
        return [place]


def check_files(checkpoint: SavedCheckpoint, names: Iterable[str], proved: Container[tuple[str, str]] = ()) -> Findings:
    """Reads every byte of these files."""
    findings = Findings()
    for name in names:
        if checkpoint.manifest:
            from accel_ckpt.store.checksums import check_file

            findings.problems += filter(None, [check_file(checkpoint.folder, name, checkpoint.manifest.files)])
            continue
        place = checkpoint.folder / name if name else checkpoint.folder
        try:
            if place.is_dir():
                _check_chunks(place, findings)
            elif not check_structure(place, proved) and not name.endswith(".json"):
                findings.unproved.append(str(place))
        except DamageError as error:
            findings.problems += error.problems
    return findings


def _check_chunks(folder: Location, findings: Findings) -> None:
    dcp = read_dcp(folder)
    bad = {problem.file: problem for problem in dcp.problems()}
    for item in dcp.items:
        try:
            if str(item.file) not in bad:
                item.open().check()
        except DamageError as error:
            bad[str(item.file)] = error.problems[0]
    findings.problems += bad.values()
    findings.unproved.append(str(folder / METADATA))


def check_completeness(checkpoint: SavedCheckpoint) -> list[Problem]:
    """For a checkpoint without a manifest: files that are missing, or that do not belong together."""
    if checkpoint.manifest:
        return []
    problems = [problem for model in checkpoint.models.values() for problem in model.problems()]
    matches = [match for name in checkpoint.folder.names() if (match := _RANDOM_STATE.fullmatch(name))]
    if matches and checkpoint.is_whole_folder:
        world = stock_world_size(checkpoint) if not problems else 1 + max(int(match[2]) for match in matches)
        for rank in sorted(set(range(world)) - {int(match[2]) for match in matches})[:100]:
            file = checkpoint.folder / f"{matches[0][1]}{rank}{matches[0][3]}"
            advice = f"Rank {rank} wrote it, or was stopped before it could. Fetch it, or use another checkpoint."
            problems.append(Problem(str(file), "is missing", advice))
    return problems


def check_quickly(checkpoint: SavedCheckpoint) -> list[Problem]:
    """What sizes, headers and last bytes show."""
    if not (manifest := checkpoint.manifest):
        return check_completeness(checkpoint)
    from accel_ckpt.store.checksums import check_file

    found = (check_file(checkpoint.folder, name, manifest.files, thorough=False) for name in manifest.files)
    return list(filter(None, found))


def sound_view(checkpoint: SavedCheckpoint, model: SavedModel, with_optimizer: bool = False) -> ModelView:
    """A model's view, once all is checked that the CRCs of what is read from it will not show."""
    if manifest := checkpoint.manifest:
        from accel_ckpt.store.checksums import check_file

        own = [model.location.name, f"{MODEL_INFO}/{model.name}"]
        own += list(indexed_files(model.location)) if model.location.name.endswith(".index.json") else []
        own += [model.optimizer.name] if with_optimizer and model.optimizer else []
        names = [name for name in manifest.files if any(f"{name}/".startswith(f"{entry}/") for entry in own)]
        has_crcs = (".pt", ".bin", ".distcp")
        found = (check_file(checkpoint.folder, n, manifest.files, thorough=not n.endswith(has_crcs)) for n in names)
        problems = list(filter(None, found))
    else:
        problems = model.problems()
    if problems and (partial := absent_ranks(checkpoint)):
        problems = [Problem(problem.file, problem.cause, partial) for problem in problems]
    if problems:
        raise DamageError(*first_for_each_file(problems))
    return model.view(with_optimizer)


def absent_ranks(checkpoint: SavedCheckpoint) -> str | None:
    """For one node's part of a checkpoint that was saved to node-local disks."""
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
    """For want of a manifest: what the engines recorded, or else the highest rank with a random state."""
    ranks = [int(match[2]) + 1 for name in checkpoint.folder.names() if (match := _RANDOM_STATE.fullmatch(name))]
    engines = [model.zero for model in checkpoint.models.values() if model.zero and not special_layout(model.location)]
    return max([files.recorded_world() for files in engines] or ranks, default=1)


def first_for_each_file(problems: Iterable[Problem]) -> list[Problem]:
    by_file: dict[str, Problem] = {}
    for problem in problems:
        by_file.setdefault(problem.file, problem)
    return sorted(by_file.values(), key=lambda problem: problem.file)
