"""A save, from top to bottom: stage, write, commit, convert, prune."""

import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from ..errors import CheckpointError, size_text
from ..location import LocalPath
from ..operations.blueprint import Catalog
from ..operations.saved import open_folder
from ..store import commit
from ..store.folder import STAGING
from ..store.manifest import FileRecord, Manifest, ModelRecord, PartRecord, now
from ..store.run import list_run, next_sequence
from .log import logger
from .models import LiveModel
from .options import Options
from .ranks import Ranks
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
    catalogs: Mapping[str, Catalog]
    write: Callable[[Writer], Contents]
    """Runs on every rank's training thread, so it may use collectives."""
    facts: Mapping[str, Any]
    """Further fields of the manifest."""
    run: Path | None = None
    """The run's folder, if the checkpoint lies in it."""
    subfolders: Sequence[str] = ()
    before: Callable[[], None] = lambda: None
    """On rank 0, before anything is written. It may refuse the save."""
    prune: Callable[[], None] = lambda: None


class Saver:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._copier = Copier(options)

    def save(self, request: SaveRequest, ranks: Ranks) -> None:
        started = time.monotonic()
        with ranks.at_work():
            sequence = ranks.agree("save_state", lambda: request.folder.name, lambda names: _stage(request, names))
            writer = Writer(request.folder / STAGING, ranks.rank)
            contents = request.write(writer)
            plans = self._plan_copies(request, contents, writer) if ranks.rank == 0 else []
            try:
                ranks.agree("save_state", writer.finish, lambda reports: _commit(request, contents, sequence, reports))
            except CheckpointError:
                ranks.on_first("save_state", lambda: _abandon(request.folder))
                raise
            ranks.on_first("save_state", lambda: self._follow_up(request, plans, started))

    def _plan_copies(self, request: SaveRequest, contents: Contents, writer: Writer) -> list[CopyPlan]:
        saved = {record.name for record in contents.models if record.path}
        for model in request.models:
            if model.name in saved:
                self._copier.describe(model, request.catalogs[model.name], writer)
        wanted = filter(self._options.wants_copy, request.models)
        return [plan for model in wanted if (plan := self._copier.plan(model, request.catalogs[model.name]))]

    def _follow_up(self, request: SaveRequest, plans: list[CopyPlan], started: float) -> None:
        checkpoint = open_folder(LocalPath(request.folder))
        assert checkpoint.manifest
        if plans:
            self._copier.convert(request.folder, checkpoint, plans, lambda _: None)
        try:
            request.prune()
        except (OSError, CheckpointError) as error:
            logger.warning(f"{request.folder} is saved, but older checkpoints could not be removed: {error}")
        size = size_text(sum(record.size for record in checkpoint.manifest.files.values()))
        logger.info(
            f"Saved step {checkpoint.manifest.step}: {size} in {time.monotonic() - started:.1f} s, {request.folder}"
        )


def _stage(request: SaveRequest, names: list[str]) -> int:
    if len(set(names)) > 1:
        raise CheckpointError(f"The ranks want to save to different folders: {', '.join(sorted(set(names))[:3])}.")
    request.before()
    sequence = next_sequence(list_run(LocalPath(request.run))) if request.run else 0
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
