"""A save, from top to bottom: stage, write, commit, convert, prune."""

import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import Any

from ..errors import CheckpointError, size_text, some
from ..location import LocalPath
from ..store import commit, disk
from ..store.folder import STAGING, State, read_manifest, state_of
from ..store.linking import Earlier
from ..store.manifest import Manifest, ModelRecord, PartRecord, now
from ..store.run import RunEntry
from ..store.sinks import seal
from . import fingerprints
from .background import Background
from .log import WarnOnce, logger
from .models import LiveModel, least_bytes
from .options import Options
from .ranks import Ranks
from .run import Run
from .snapshots import Snapshots
from .unsharded import Copier, CopyPlan
from .writer import Writer, Written

_LIBRARIES = ("accel-ckpt", "torch", "accelerate", "deepspeed", "transformers", "peft")


@dataclass(frozen=True)
class Contents:
    """What a layout wrote. Only rank 0's counts."""

    models: list[ModelRecord]
    optimizers: list[PartRecord] = field(default_factory=list)
    schedulers: list[PartRecord] = field(default_factory=list)
    copies: list[CopyPlan] = field(default_factory=list)


@dataclass(frozen=True)
class SaveRequest:
    folder: Path
    models: list[LiveModel]
    write: Callable[[Writer, Copier], Contents]
    """Runs on every rank's training thread, so it may use collectives."""
    facts: Mapping[str, Any]
    """Further fields of the manifest."""
    run: Run | None = None
    """Given if the checkpoint lies in a run's folder."""
    before: Callable[[], None] | None = None
    """On rank 0, before anything is written. It may refuse the save."""
    stock_limit: Callable[[list[RunEntry]], list[RunEntry]] | None = None
    weights_only: bool = False


class Saver:
    def __init__(self, options: Options) -> None:
        self._options = options
        self.copier, self.pending = Copier(options), Background()
        self.previous: Path | None = None
        """The checkpoint last saved or loaded, whose frozen weights the next may link to."""
        self._snapshots, self._warn_once = Snapshots(), WarnOnce()

    def save(self, request: SaveRequest, ranks: Ranks) -> None:
        self.pending.wait()
        started = time.monotonic()
        snapshots = self._snapshots if self._options.background else None
        with ranks.at_work():
            if snapshots:
                snapshots.begin()
            sequence = ranks.agree("save_state", partial(self._intent, request, ranks), partial(_stage, request))
            writer = Writer(
                request.folder / STAGING, ranks, Earlier(self.previous) if self.previous else None, snapshots
            )
            contents = request.write(writer, self.copier)
            finish = partial(self._finish, request, writer, contents, sequence, started)
            if snapshots and ranks.agree("save_state", partial(_end_copying, snapshots, writer), self._can_go_on):
                self.pending.start(partial(finish, ranks.in_background()))
            else:
                finish(ranks)

    def _intent(self, request: SaveRequest, ranks: Ranks) -> tuple[str, int]:
        models = [] if request.weights_only else request.models
        return request.folder.name, sum(least_bytes(model, ranks.rank) for model in models)

    def _can_go_on(self, had_room: list[bool]) -> bool:
        if not all(had_room):
            self._warn_once("Host memory cannot hold a copy of the state, so saves block until they are written.")
        return all(had_room)

    def _finish(
        self, request: SaveRequest, writer: Writer, contents: Contents, sequence: int, started: float, ranks: Ranks
    ) -> None:
        """Touches no live state and no training group, so it can run beside training."""
        with ranks.at_work():
            try:
                ranks.agree("save_state", writer.finish, partial(_commit, request, contents, sequence))
            except CheckpointError:
                ranks.on_first("save_state", lambda: _abandon(request.folder))
                raise
            self.previous = request.folder
            ranks.on_first("save_state", lambda: self._follow_up(request, contents.copies, ranks, started))

    def _follow_up(self, request: SaveRequest, copies: list[CopyPlan], ranks: Ranks, started: float) -> None:
        self.copier.convert(request.folder, copies, ranks.is_terminating)
        try:
            if request.run:
                request.run.prune(request.stock_limit)
        except (OSError, CheckpointError) as error:
            logger.warning(f"{request.folder} is saved, but older checkpoints could not be removed: {error}")
        manifest = read_manifest(LocalPath(request.folder))
        size = size_text(sum(record.size for record in manifest.files.values()))
        logger.info(f"Saved step {manifest.step}: {size} in {time.monotonic() - started:.1f} s, {request.folder}")

    def complete_copy(self, folder: Path, plan: Callable[[], list[CopyPlan]], ranks: Ranks) -> None:
        """Makes the unsharded copy that a crash or a preemption left out."""

        def lacks_copy() -> bool:
            return state_of(LocalPath(folder)) is State.COMPLETE and not commit.has_copy(folder)

        if ranks.on_first("resume", lacks_copy):
            copies = plan()
            ranks.on_first("resume", lambda: self.copier.convert(folder, copies, ranks.is_terminating))


def _stage(request: SaveRequest, intents: list[tuple[str, int]]) -> int:
    if len(names := {name for name, _ in intents}) > 1:
        raise CheckpointError(f"The ranks want to save to different folders: {some(sorted(names))}. Give all the same.")
    sequence = request.run.begin_save(request.facts["step"]) if request.run else 0
    if request.before:
        request.before()
    disk.require_space(request.folder, sum(size for _, size in intents))
    try:
        commit.stage(request.folder)
    except OSError:
        _abandon(request.folder)
        raise
    return sequence


def _end_copying(snapshots: Snapshots, writer: Writer) -> bool:
    with writer.guard():
        snapshots.end()
    return not writer.lacked_memory


def _commit(request: SaveRequest, contents: Contents, sequence: int, reports: list[Written]) -> None:
    staging = request.folder / STAGING
    for model in reports[0].fingerprints:
        fingerprint = fingerprints.combine([report.fingerprints.get(model, {}) for report in reports])
        disk.write_new(staging / fingerprints.file_name(model), fingerprints.to_bytes(fingerprint))
    files = {name: record for report in reports for name, record in report.files.items()}
    files |= {name: seal(staging / name, 0) for name in LocalPath(staging).files(depth=32) if name not in files}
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
