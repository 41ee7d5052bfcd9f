"""The checks before a load. They are split across ranks, and nothing live changes until all agree."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import CheckpointError, DamageError, Problem, UnsupportedError, UsageError, some
from ..location import LocalPath
from ..operations import checks
from ..operations.saved import SavedCheckpoint, SavedModel, open_folder
from ..store import commit
from ..store.folder import state_of
from ..store.locks import ReadLease
from ..store.manifest import Manifest
from . import deepspeed_internals as ds
from .engines import is_rank_specific
from .log import logger
from .models import LiveModel, is_fsdp1
from .options import Options
from .ranks import Ranks

_SAME_JOB = "Nothing was loaded. Build the models as the job that saved them did."


@dataclass(frozen=True)
class Checked:
    """A sound checkpoint that fits this job."""

    folder: Path
    manifest: Manifest | None
    """Without its list of files, which is long and of no further use."""
    names: frozenset[str]
    """The checkpoint's entries at its top level."""
    paths: dict[str, str]
    """Where each live model's state lies."""
    skipped: frozenset[str]
    world: int
    lease: ReadLease | None = None
    """Keeps another job's retention away while this is loaded."""


@dataclass(frozen=True)
class LoadRequest:
    models: list[LiveModel]
    options: Options
    needs: Callable[[Checked], list[str]]
    strict: bool = True
    has_hooks: bool = False


def check(folder: Path, request: LoadRequest, ranks: Ranks) -> Checked:
    for model in filter(is_fsdp1, request.models):
        _ = model.catalog  # There it takes a collective, which rank 0 could not run alone.
    lease = ReadLease(LocalPath(folder))
    shares = ranks.on_first("load_state", lambda: _share_out(folder, ranks.world))

    def check_own_share() -> list[Problem]:
        return checks.check_files(open_folder(LocalPath(folder)), shares[ranks.rank]).problems

    checked = ranks.agree("load_state", check_own_share, lambda found: _judge(folder, request, ranks.world, found))
    return replace(checked, lease=lease)


def _share_out(folder: Path, world: int) -> list[list[str]]:
    if not folder.is_dir():
        raise UsageError(f"Tried to find {folder} but the folder does not exist.")
    commit.finish_move(folder)  # DeepSpeed and torch open files by their final paths.
    checkpoint = open_folder(LocalPath(folder))
    if state_of(checkpoint.folder) is None and not checkpoint.models:
        inside = [entry.name for entry in sorted(folder.iterdir()) if state_of(LocalPath(entry))]
        hint = f" It holds the checkpoints {some(inside)}: name one, or call resume()." if inside else ""
        raise UsageError(f"{folder} is not a checkpoint.{hint}")
    shares: list[list[str]] = [[] for _ in range(world)]
    loads = [0] * world
    for name, size in sorted(checks.files_to_check(checkpoint).items(), key=lambda item: -item[1]):
        writer = checkpoint.manifest.files[name].rank if checkpoint.manifest else 0
        # A rank checks what it will load, which then lies in its own machine's page cache.
        rank = writer if 0 < writer < world else loads.index(min(loads))
        shares[rank].append(name)
        loads[rank] += size
    return shares


def _judge(folder: Path, request: LoadRequest, world: int, found: list[list[Problem]]) -> Checked:
    checkpoint = open_folder(LocalPath(folder))
    if problems := [*(problem for share in found for problem in share), *checks.check_completeness(checkpoint)]:
        raise DamageError(*checks.first_for_each_file(problems))
    manifest = checkpoint.manifest
    saved = _match_by_name(checkpoint, manifest, request) if manifest else _match_by_position(checkpoint, request)
    checked = Checked(
        folder=folder,
        manifest=manifest and manifest.model_copy(update={"files": {}}),
        names=frozenset({name.partition("/")[0] for name in manifest.files} if manifest else checkpoint.folder.names()),
        paths={name: model.location.name for name, model in saved.items()},
        skipped=frozenset(m.name for m in request.models if m.name not in saved and not m.trained),
        world=manifest.world_size if manifest else checks.stock_world_size(checkpoint),
    )
    if manifest:
        checked = replace(checked, skipped=frozenset(m.name for m in manifest.models if m.skipped and not m.path))
    if lacking := [name for name in request.needs(checked) if name not in checked.names]:
        advice = "The save did not finish, or the job that made it prepared other objects. Use another checkpoint."
        raise DamageError(*(Problem(str(folder / name), "is missing", advice) for name in lacking))
    for model in request.models:
        if model.name in saved:
            _compare(model, saved[model.name], checked, request, world)
    if f"random_states_{world - 1}.pkl" not in checked.names and checked.world in (1, world):
        logger.warning(f"{folder} holds only rank 0's random state. The other ranks keep the ones that they have.")
    return checked


def _match_by_name(checkpoint: SavedCheckpoint, manifest: Manifest, request: LoadRequest) -> dict[str, SavedModel]:
    records, live = {m.name: m for m in manifest.models}, {m.name: m for m in request.models}
    unclaimed = [name for name, record in records.items() if name not in live and record.path]
    unsaved = [name for name, m in live.items() if name not in records and (m.trained or not request.options.skips(m))]
    if unclaimed or unsaved:
        raise CheckpointError(
            f"{checkpoint.folder} holds the models {some(records, 20)}, but this job has {some(live, 20)}. "
            'Nothing was loaded. Give the same names in `models=`, or frozen="skip" for a frozen model that is new.'
        )
    for name in live.keys() & records.keys():
        # An evaluation job prepares no optimizer and may switch gradients off; only engines cannot load that way.
        if records[name].trained != live[name].trained and any(m.engine or m.optimizer for m in request.models):
            raise _role_mismatch(checkpoint.folder, name, records[name].trained)
        if not (records[name].path or records[name].skipped or request.has_hooks):
            raise CheckpointError(
                f"{checkpoint.folder} has no weights for '{name}': a save hook took them. "
                "Register the load hook that goes with it."
            )
    return {name: model for name, model in checkpoint.models.items() if name in live}


def _match_by_position(checkpoint: SavedCheckpoint, request: LoadRequest) -> dict[str, SavedModel]:
    saved = list(checkpoint.models.values())
    live = [model for model in request.models if model.is_prepared]
    if len(saved) < len(live):  # People hide their frozen engines from stock save_state, which renumbers the rest.
        live = [model for model in live if model.trained]
    if len(saved) < len(live) and request.has_hooks:
        return {}
    if len(saved) < len(live):
        file = checkpoint.folder / ("pytorch_model" if live[0].engine else "model.safetensors")
        cause = f"is missing: the folder holds {len(saved)} models of this job's {len(live)}"
        raise DamageError(Problem(str(file), cause, "The save did not finish. Use another checkpoint."))
    if len(saved) > len(live):
        raise CheckpointError(
            f"{checkpoint.folder} holds {len(saved)} models, but this job has {len(live)}. {_SAME_JOB}"
        )
    matched = {model.name: found for model, found in zip(live, saved, strict=True)}
    if unsaved := [m.name for m in request.models if m.name not in matched and not request.options.skips(m)]:
        raise CheckpointError(
            f"{checkpoint.folder} was written by stock tools and has no weights for {some(unsaved)}. "
            'Nothing was loaded. Pass frozen="skip" to keep the weights that this job gave them.'
        )
    return matched


def _compare(model: LiveModel, saved: SavedModel, checked: Checked, request: LoadRequest, world: int) -> None:
    try:
        view = None if is_rank_specific(model) else saved.view()
    except UnsupportedError:  # DeepSpeed can load layouts that we cannot read, given the same job.
        view = None
    if view is None:
        if checked.world != world:
            raise CheckpointError(f"{saved.location} has a layout that loads only on its own {checked.world} ranks.")
        return
    if model.engine and view.trained not in (None, model.trained):
        raise _role_mismatch(checked.folder, model.name, not model.trained)
    catalog = model.catalog
    ignore = frozenset(view.missing if request.strict else catalog.shapes)
    if differences := catalog.differences(view, ignore, allow_extra=not request.strict):
        raise CheckpointError(
            f"{saved.location} is not of this job's '{model.name}': {'; '.join(differences)}. {_SAME_JOB}"
        )
    partitioned = any(map(ds.is_partitioned, model.module.parameters()))
    stage = model.engine.zero_optimization_stage() if model.engine and model.trained else 3 * partitioned
    if saved.zero and (view.format != f"ZeRO-{stage:d}" or (stage and view.ranks != world)):
        raise CheckpointError(f"{saved.location} is {view.format} on {view.ranks} ranks; this job is not.")


def _role_mismatch(folder: object, name: str, was_trained: bool) -> CheckpointError:
    was, now = ("trained", "frozen") if was_trained else ("frozen", "trained")
    return CheckpointError(
        f"'{name}' is {was} in {folder}, but {now} in this job. Nothing was loaded. "
        "Prepare the models in the same order as the job that saved them, or name them with `models=`."
    )
