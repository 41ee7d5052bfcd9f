"""A save, from top to bottom: stage, write, commit, convert, prune."""

import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import Any

from ..errors import CheckpointError, size_text, some
from ..location import LocalPath
from ..store import commit, disk
from ..store.folder import STAGING, State, read_manifest, state_of
from ..store.manifest import FileRecord, Manifest, ModelRecord, PartRecord, now
from ..store.run import RunEntry
from .log import logger
from .models import LiveModel, least_bytes
from .options import Options
from .ranks import Ranks
from .run import Run
from .unsharded import Copier, CopyPlan
from .writer import Writer, seal


@dataclass(frozen=True)
class Contents:
    """What a layout wrote, for the manifest."""

    models: list[ModelRecord]
    optimizers: list[PartRecord] = field(default_factory=list)
    schedulers: list[PartRecord] = field(default_factory=list)


@dataclass(frozen=True)
class SaveRequest:
    folder: Path
    models: list[LiveModel]
    write: Callable[[Writer], Contents]
    """Runs on every rank's training thread, so it may use collectives."""
    facts: Mapping[str, Any]
    """Further fields of the manifest."""
    run: Run | None = None
    """Given if the checkpoint lies in a run's folder."""
    subfolders: Sequence[str] = ()
    before: Callable[[], None] | None = None
    """On rank 0, before anything is written. It may refuse the save."""
    stock_limit: Callable[[list[RunEntry]], list[RunEntry]] | None = None


class Saver:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._copier = Copier(options)

    def save(self, request: SaveRequest, ranks: Ranks) -> None:
        started = time.monotonic()
        with ranks.at_work():
            sequence = ranks.agree("save_state", lambda: self._intent(request, ranks), partial(_stage, request))
            writer = Writer(request.folder / STAGING, ranks.rank)
            contents = request.write(writer)
            saved = [model for model in request.models if any(r.path for r in contents.models if r.name == model.name)]
            plans = self._copier.prepare(request.models, saved, writer)
            try:
                ranks.agree("save_state", writer.finish, partial(_commit, request, contents, sequence))
            except CheckpointError:
                ranks.on_first("save_state", lambda: _abandon(request.folder))
                raise
            ranks.on_first("save_state", lambda: self._follow_up(request, plans, ranks, started))

    def complete_copy(self, folder: Path, models: list[LiveModel], ranks: Ranks) -> None:
        """Makes the unsharded copy that a crash or a preemption left out."""

        def lacks_copy() -> bool:
            return state_of(LocalPath(folder)) is State.COMPLETE and not commit.has_copy(folder)

        if ranks.on_first("resume", lacks_copy):
            plans = self._copier.prepare(models, [], Writer(folder, ranks.rank))
            ranks.on_first("resume", lambda: self._copier.convert(folder, plans, ranks.is_terminating))

    def _intent(self, request: SaveRequest, ranks: Ranks) -> tuple[str, int]:
        sizes = (least_bytes(model, ranks.rank, self._options.skips(model)) for model in request.models)
        return request.folder.name, sum(sizes)

    def _follow_up(self, request: SaveRequest, plans: list[CopyPlan], ranks: Ranks, started: float) -> None:
        self._copier.convert(request.folder, plans, ranks.is_terminating)
        try:
            if request.run:
                request.run.prune(request.stock_limit)
        except (OSError, CheckpointError) as error:
            logger.warning(f"{request.folder} is saved, but older checkpoints could not be removed: {error}")
        manifest = read_manifest(LocalPath(request.folder))
        size = size_text(sum(record.size for record in manifest.files.values()))
        logger.info(f"Saved step {manifest.step}: {size} in {time.monotonic() - started:.1f} s, {request.folder}")


def _stage(request: SaveRequest, intents: list[tuple[str, int]]) -> int:
    if len(names := {name for name, _ in intents}) > 1:
        raise CheckpointError(f"The ranks want to save to different folders: {some(sorted(names))}. Give all the same.")
    sequence = request.run.begin_save(request.facts["step"]) if request.run else 0
    if request.before:
        request.before()
    if request.run:
        request.run.clear_leftovers()
    disk.require_space(request.folder, sum(size for _, size in intents))
    try:
        staging = commit.stage(request.folder)
        for name in request.subfolders:
            (staging / name).mkdir()
    except OSError:
        _abandon(request.folder)
        raise
    return sequence


def _commit(request: SaveRequest, contents: Contents, sequence: int, reports: list[dict[str, FileRecord]]) -> None:
    staging = request.folder / STAGING
    files = {name: record for report in reports for name, record in report.items()}
    files |= {name: seal(staging, name, 0) for name in LocalPath(staging).files(depth=32) if name not in files}
    manifest = Manifest(
        id=uuid.uuid4().hex,
        created=now(),
        sequence=sequence,
        models=contents.models,
        optimizers=contents.optimizers,
        schedulers=contents.schedulers,
        versions=_versions(),
        files=dict(sorted(files.items())),
        **request.facts,
    )
    commit.commit(request.folder, manifest)
    commit.finish_move(request.folder)


def _abandon(folder: Path) -> None:
    """The error that led here is the one to raise, so a second one is only logged."""
    try:
        if folder.is_dir():
            commit.abandon(folder)
    except OSError as error:
        logger.warning(f"The failed save in {folder} could not be cleared away: {error}")


@cache
def _versions() -> dict[str, str]:
    installed = {name: next(iter(metadata.distributions(name=name)), None) for name in _LIBRARIES}
    return {name: found.version for name, found in installed.items() if found}


_LIBRARIES = ("accel-ckpt", "torch", "accelerate", "deepspeed", "transformers", "peft")
