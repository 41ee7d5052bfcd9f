"""A job's autosaves: making them, taking one at a resume, and removing them. Their failure never ends the job."""

import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from accel_ckpt.catalog.entry import Entry
from accel_ckpt.catalog.lineage import next_sequence
from accel_ckpt.errors import CheckpointError, describe_os_error
from accel_ckpt.export.hf.save_rules import has_adapters
from accel_ckpt.hooks.attributes import patched
from accel_ckpt.store.linking import LinkSource
from accel_ckpt.store.manifest import Lineage, Manifest
from accel_ckpt.training.autosave import origin
from accel_ckpt.training.autosave.folder import AutosaveFolder
from accel_ckpt.training.autosave.pace import Pace
from accel_ckpt.training.backends.base import local_tensor
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.cluster.nodes import Nodes, find_nodes
from accel_ckpt.training.cluster.ranks import Question
from accel_ckpt.training.cluster.watchdog import StallError
from accel_ckpt.training.frontends.base import Frontend
from accel_ckpt.training.log import WarnOnce, logger
from accel_ckpt.training.run import Run
from accel_ckpt.training.save.ancestry import RunPosition
from accel_ckpt.training.save.costs import Cost
from accel_ckpt.training.save.pipeline import Saver
from accel_ckpt.training.save.request import AutosaveMode, SaveRequest, StagedSave
from accel_ckpt.training.staging.memory import Need

T = TypeVar("T")


class Autosaves:
    """Every rank must make the same calls, but for `is_due`, `remove` and `release`."""

    def __init__(self, fast: Path, frontend: Frontend, saver: Saver, on_saved: Callable[[int], None]) -> None:
        """`on_saved` gets the step, on each node's leader, once the autosave is whole on all of them."""
        self._fast, self._frontend, self._saver, self._on_saved = fast, frontend, saver, on_saved
        self._cluster, self._storage = frontend.cluster, frontend.config.storage
        self._pace, self._warn_once = Pace(partial(_trained_bytes, frontend)), WarnOnce()
        self._folder: AutosaveFolder | None = None
        self._nodes: Nodes | None = None
        self._newest: str | None = None
        """The name of the newest complete autosave."""
        self._basis: RunPosition | Entry | None = None
        """The checkpoint that the job had last saved into the run, or loaded, when it made that autosave."""
        self._lineage: Lineage | None = None
        """That autosave's lineage, if this job has made it."""
        self._parents: dict[str, origin.Parent | None] = {}
        """The autosaves that a resume may take, newest first, each with the checkpoint that it goes on from."""
        self._id, self._has_told = "", False

    def is_due(self, last_save: float) -> bool:
        """On rank 0. A save that is still being written would make the autosave wait."""
        return self._saver.pending.is_idle and self._pace.is_due(last_save)

    def _folder_of(self, run: Run) -> AutosaveFolder:
        if not (self._folder and self._folder.run is run and self._folder.trainer == run.trainer):
            self.release()
            self._folder = AutosaveFolder(self._fast, run)
        return self._folder

    def _nodes_of(self, folder: AutosaveFolder, action: str) -> Nodes:
        if self._nodes is None:
            self._nodes = find_nodes(action, folder.path, self._cluster, is_run=True)
        return self._nodes

    # A save.

    def save(self, request: SaveRequest, cost: Cost, save: Callable[[SaveRequest, Cost], None]) -> None:
        """`request` is for the run's folder. The option `storage` is about that folder alone."""
        assert request.run
        folder, self._id = self._folder_of(request.run), ""
        target = folder.path / request.folder.name
        with self._tolerating_a_failure(), patched(self._cluster, storage=folder.storage):
            nodes = self._nodes_of(folder, "save_state")
            basis = self._saver.ancestry.latest_in(request.run.folder)
            if basis is not self._basis or self._newest == target.name:
                self._basis, self._newest, self._lineage = basis, None, None
            question = Question(
                partial(self._make_room, folder, nodes.is_leader, request),
                partial(_new_id_if_there_is_room, folder),
                partial(setattr, self, "_id"),
            )
            mode = AutosaveMode(
                # In memory the files are the copy of the state, so a snapshot would be one too many.
                takes_snapshot=not folder.is_in_memory or bool(self._frontend.config.background),
                earlier=LinkSource(folder.path / self._newest, None) if self._newest else None,
                position=partial(self._position, request.run),
                finish=partial(self._finish, folder, self._frontend.runtime.device.type == "cpu"),
            )
            questions = [question, *request.questions]
            save(replace(request, folder=target, run=None, autosave=mode, questions=questions), cost)
        self._saver.expect_draws(target, self._id)

    def _make_room(self, folder: AutosaveFolder, is_leader: bool, request: SaveRequest) -> Need:
        if is_leader:
            folder.lock()
            folder.remove_all(but=self._newest)
        size = sum(model.backend.least_bytes() for model in request.models if model.trained)
        for model in request.models:
            is_left_out = request.info.get("layout") == "trainer" and has_adapters(model.bare)
            if not (is_left_out or self._frontend.config.skips(model)):
                size += _frozen_bytes(model, self._cluster.rank)
        return folder.need(size, is_leader)

    def _position(self, run: Run, nodes: Nodes) -> RunPosition:
        """Beside training, since the run's folder may be slow. It is read only when the job's place in it has moved."""
        cluster = nodes.cluster
        saved, sequence = cluster.on_first("save_state", lambda: (self._lineage, next_sequence([], 0)))
        if saved is None:
            with patched(cluster, storage=self._storage):
                saved = origin.new_lineage(run, run.claim("save_state", cluster), _key_of(self._basis))
        self._lineage = saved
        return RunPosition(sequence, [], saved, False, self._id)

    def _finish(
        self, folder: AutosaveFolder, shares_cores: bool, staged: StagedSave, commit: Callable[[], Manifest]
    ) -> None:
        """A job that trains on its cores also loses the time for which the autosave goes on beside it."""
        nodes, name, cost = staged.nodes, staged.request.folder.name, staged.cost
        with self._tolerating_a_failure():
            manifest = commit()
            if not nodes.each("save_state", lambda: manifest.health == "finite", all):
                raise CheckpointError("The state is not finite.")
            self._newest = name
            if nodes.is_leader:
                self._on_saved(manifest.step)
            nodes.each("save_state", partial(folder.remove_all, but=name))
            if cost.stalled and not shares_cores:
                self._pace.note_success(cost.stalled)
            else:
                self._pace.note_success(time.monotonic() - cost.asked)
            if nodes.cluster.rank == 0 and not self._has_told:
                self._has_told = True
                logger.info(f"Autosaved step {manifest.step} to {folder.path}. Further autosaves are not logged.")

    @contextmanager
    def _tolerating_a_failure(self) -> Iterator[None]:
        """A meeting raises on all ranks, so they stay in step. After a stall they do not."""
        try:
            yield
        except StallError:
            raise
        except CheckpointError as error:
            self._pace.note_failure()
            if self._cluster.rank == 0:
                text = f"An autosave to {self._fast} failed. Training goes on, and tries again later. {error}"
                self._warn_once(text, topic="failure")

    # A resume.

    def look(self, run: Run) -> None:
        """Finds the autosaves that are this run's, on its current line, and there on all nodes."""
        folder, self._parents = self._folder_of(run), {}
        run_nodes = run.claim("resume", self._cluster)
        with self._passing_over(self._fast), patched(self._cluster, storage=folder.storage):
            found = self._nodes_of(folder, "resume").each("resume", folder.finite_ones, _on_all_nodes)
            if found:
                self._parents = origin.still_current(run, run_nodes, found)

    def after(self, checkpoint: Path | None, check: Callable[[Path], T]) -> T | None:
        """Calls `check` on each autosave that goes on from this checkpoint, newest first, until one passes."""
        assert self._folder
        folder = self._folder
        for name, parent in self._parents.items():
            if checkpoint == (folder.run.folder / parent.name if parent else None):
                with self._passing_over(folder.path / name), patched(self._cluster, storage=folder.storage):
                    return check(folder.path / name)
        return None

    def holds(self, checkpoint: Path) -> bool:
        return bool(self._folder and checkpoint.parent == self._folder.path and checkpoint.name in self._parents)

    def note_resume(self, autosave: Path) -> None:
        """The job is now as one that had resumed from the autosave's parent, and trained on."""
        assert self._folder
        saver, run, parent = self._saver, self._folder.run, self._parents[autosave.name]
        if parent:
            saver.ancestry.note_load(run.folder / parent.name, parent.manifest)
            saver.note_recent(run.folder / parent.name)
        else:
            saver.ancestry.note_fresh_start()
        if parent and parent.manifest and saver.uploads:  # The last job may have ended before its upload.
            saver.uploads.send(run.folder / parent.name, run.nodes("resume", self._cluster))
        self._basis, self._newest, self._lineage = saver.ancestry.latest_in(run.folder), autosave.name, None

    @contextmanager
    def _passing_over(self, folder: Path) -> Iterator[None]:
        try:
            yield
        except StallError:
            raise
        except CheckpointError as error:
            if self._cluster.rank == 0:
                logger.warning(f"Resuming without the autosaves in {folder}:\n{error}")

    # The end.

    def remove(self) -> None:
        """Removes the run's autosaves. No save may be in progress."""
        if folder := self._folder:
            try:
                if folder.run.is_claimed:
                    origin.disown_autosaves(folder.run)
                folder.remove_all()
            except OSError as error:
                logger.warning(f"Autosaves were left behind. {describe_os_error('remove', folder.path, error)}")

    def release(self) -> None:
        """Leaves the autosaves for the next job, unless a save into the run has outdated them."""
        if self._folder:
            latest = self._saver.ancestry.latest_in(self._folder.run.folder)
            if isinstance(latest, RunPosition) and latest is not self._basis:
                self.remove()
            self._folder.release()
        self._folder = self._nodes = self._newest = self._lineage = None
        self._parents = {}


def _new_id_if_there_is_room(folder: AutosaveFolder, needs: list[Need]) -> str:
    folder.require_room(needs)
    return uuid.uuid4().hex


def _key_of(basis: RunPosition | Entry | None) -> str | None:
    if isinstance(basis, RunPosition):
        return basis.id
    return basis.key if basis else None


def _on_all_nodes(found: list[dict[str, Manifest]]) -> dict[str, Lineage]:
    """Newest first."""
    whole = {}
    for name, manifest in sorted(found[0].items(), key=lambda item: -item[1].optimizer_steps):
        if manifest.lineage and all(name in other and other[name].id == manifest.id for other in found):
            whole[name] = manifest.lineage
    if any(found) and not whole:
        raise CheckpointError("None of them is there on every node.")
    return whole


def _trained_bytes(frontend: Frontend) -> int:
    return sum(model.backend.least_bytes() for model in frontend.models() if model.trained)


def _frozen_bytes(model: LiveModel, rank: int) -> int:
    if rank and model.backend.is_replicated:
        return 0
    frozen = (parameter for parameter in model.held.parameters() if not (parameter.requires_grad and model.trained))
    return sum(local_tensor(getattr(parameter, "ds_tensor", parameter)).nbytes for parameter in frozen)
