"""One rank's files for one save: written, hashed and flushed in a single pass, at once or from a snapshot."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from accel_ckpt import meter
from accel_ckpt.cores import own_cores
from accel_ckpt.errors import CheckpointError, describe_os_error
from accel_ckpt.export.plan import Layout
from accel_ckpt.export.share import ReadTensors
from accel_ckpt.formats.file_plan import FilePlan
from accel_ckpt.store import engine
from accel_ckpt.store.checksums import flush_and_record
from accel_ckpt.store.linking import LinkSource
from accel_ckpt.store.manifest import FileRecord
from accel_ckpt.training.cluster.ranks import Cluster
from accel_ckpt.training.cluster.watchdog import StallError
from accel_ckpt.training.log import logger
from accel_ckpt.training.passes import dcp, files, sources
from accel_ckpt.training.passes.sources import Source
from accel_ckpt.training.passes.tallies import Ledger
from accel_ckpt.training.passes.torch_files import Pickled, pickled
from accel_ckpt.training.staging.buffers import OutOfHostMemory
from accel_ckpt.training.staging.snapshot import Snapshots
from accel_ckpt.training.state.digests import is_plain

_UNTOUCHED = " Earlier checkpoints are untouched."


class Writer:
    """It raises only a stall. Any other failure is kept for `finish`, so that this rank joins every collective."""

    def __init__(
        self,
        staging: Path,
        cluster: Cluster,
        earlier: LinkSource | None = None,
        snapshots: Snapshots | None = None,
    ) -> None:
        """With `snapshots`, state is only copied, and `finish` writes it."""
        self.staging, self.rank, self.cluster = staging, cluster.rank, cluster
        self._earlier, self._snapshots = earlier, snapshots
        self.ledger = Ledger(own_cores())
        self.lacked_memory = False
        """Whether some state has found no room in the snapshot, and so is written from where it lives."""
        self._training_goes_on = False
        self.classes: set[str] = set()
        """The classes in the states that `save_once` was given."""
        self._files: dict[str, FileRecord] = {}
        self._saved_tensors: set[int] = set()
        self._deferred: list[tuple[str, Callable[[], None]]] = []
        self._deferred_dcp: list[tuple[str, dcp.Items | None]] = []
        self._failure: CheckpointError | None = None

    @property
    def copies_state(self) -> bool:
        return self._snapshots is not None

    def catch_up(self) -> None:
        """A barrier before a collective of the library's, if any rank may have been held up by the disk.

        That cannot be while the ranks only take snapshots, unless the user's code has run.
        """
        if not self.copies_state or self.cluster.has_run_foreign_code:
            self.cluster.agree("save_state")

    def raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    @contextmanager
    def guard(self, name: str = "", ends_in_dcp: bool = False) -> Iterator[None]:
        """Keeps a failure of the block for `finish`. `name` is the file or folder to blame if the error names none.

        With `ends_in_dcp`, the block's last call is `save_dcp`. Peers wait there, so it is made after a failure too.
        """
        try:
            yield
        except StallError:
            raise
        except Exception as error:
            self._fail(name, error)
            if ends_in_dcp:
                self.save_dcp(name, {})

    def _fail(self, name: str, error: BaseException) -> None:
        if self._failure:
            return
        os_error = error if isinstance(error, OSError) else error.__context__
        cause = error
        if isinstance(error, CheckpointError) and str(error).startswith("Rank "):  # A meeting has raised it.
            text, cause = str(error).removesuffix(_UNTOUCHED), error.__cause__ or error
        elif isinstance(os_error, OSError):
            text = f"Rank {self.rank}: {describe_os_error('write', self.staging / name, os_error)}"
        elif isinstance(error, CheckpointError):
            text, cause = f"Rank {self.rank}: {error}", error.__cause__ or error
        else:
            text = f"Rank {self.rank}: Could not write {self.staging / name}: {type(error).__name__}: {error}"
        self._failure = CheckpointError(f"{text.removesuffix('.')}.{_UNTOUCHED}")
        self._failure.__cause__ = cause
        if re.match(rf"Rank {self.rank}\b", text):  # Logged now, since it may be raised only at the next save.
            logger.error(str(self._failure))

    @contextmanager
    def at_once(self) -> Iterator[None]:
        """For files that the user's code may go on to read or change: they are written now, and hashed at the end."""
        snapshots, recorded, self._snapshots = self._snapshots, dict(self._files), None
        try:
            yield
        finally:
            self._snapshots, self._files = snapshots, recorded

    def go_on_training(self) -> None:
        """Call it once the ranks have agreed to go on. What then finds no room in the snapshot is written at once."""
        self._training_goes_on = True

    def _submit(self, name: str, live: list[Source], work: Callable[[list[Source]], None]) -> None:
        """Calls `work` with the `live` sources at once, or later with copies of them."""
        held = self._copy(live)
        if self._snapshots is None or (self.lacked_memory and self._training_goes_on):
            work(held)
        else:
            self._deferred.append((name, partial(work, held)))

    def _copy(self, live: list[Source]) -> list[Source]:
        try:
            return self._snapshots.take(live) if self._snapshots else live
        except OutOfHostMemory:  # The whole save now blocks, so the live state will not change under us.
            self.lacked_memory = True
            return live

    def save(self, name: str, state: Any, reuse: bool = False) -> None:
        """As torch.save. With `reuse`, an equal file of an earlier checkpoint is linked instead."""
        with self.guard(name):
            self._save_pickled(name, pickled(state), reuse)

    def _save_pickled(self, name: str, state: Pickled, reuse: bool = False) -> None:
        def write(records: list[Source]) -> None:
            planned, _ = files.of_archives([records])
            self._write(name, planned.plan, planned.sources, reuse)

        self._submit(name, state.records, write)

    def save_tensors(
        self, name: str, tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str], reuse: bool = False
    ) -> None:
        """As safetensors' save_file."""
        with self.guard(name):
            plan, live = files.of_safetensors(tensors, metadata)
            self._submit(name, live, partial(self._write, name, plan, reuse=reuse))

    def save_bytes(self, name: str, content: bytes) -> None:
        with self.guard(name):
            self._submit(name, [], partial(self._write, name, FilePlan.end_to_end([], content)))

    def save_export(self, name: str, state: Mapping[str, Any], lay_out: Callable[[dict[str, Any]], Layout]) -> None:
        """The files that `lay_out` makes of a model's tensors. `name` is the chief one."""

        def write(held: list[Source]) -> None:
            tensors = {key: each.flat().view(shapes[key]) for key, each in zip(shapes, held, strict=True)}
            layout = lay_out(tensors | others)
            for file, weights in layout.weights.items():
                self._record(file, engine.write_file(self._new_path(file), weights.plan, ReadTensors(weights), 1))
            layout.write_others(self.staging)

        with self.guard(name):
            tensors = {key: value for key, value in state.items() if torch.is_tensor(value)}
            shapes = {key: tensor.shape for key, tensor in tensors.items() if is_plain(tensor)}
            others = {key: tensors[key].detach().to("cpu", copy=True) for key in tensors.keys() - shapes.keys()}
            self._submit(name, [sources.of_tensor(tensors[key]) for key in shapes], write)

    def save_dcp(self, name: str, state: dict[str, Any]) -> None:
        """A collective. A rank that has failed takes part all the same, so that the ranks stay in step."""
        own = None
        with self.guard(name):
            plan, archives = dcp.items_in(state, self.rank)
            held = iter(self._copy([record for records in archives for record in records]))
            own = dcp.Items(plan, [[next(held) for _ in records] for records in archives])
        if self._snapshots is None:
            with self.guard(name):
                self._write_dcp(name, own, self.cluster)
        else:
            self._deferred_dcp.append((name, own))

    def _write_dcp(self, name: str, own: dcp.Items | None, cluster: Cluster) -> None:
        """The steps of `dcp.save`, with our meetings in place of its collectives. `own` is None after a failure."""
        coordinator = dcp.Coordinator(self.staging / name)

        def guarded(step: Callable[..., Any], *arguments: Any) -> Any:
            with self.guard(name):
                if not self._failure:
                    return step(*arguments)
            assert self._failure
            raise self._failure

        def write() -> Any:
            assert own
            file, planned, results = dcp.file_for(assigned, own)
            self._write(f"{name}/{file}", planned.plan, planned.sources)
            return results

        action = f"the save of {name}"
        assigned = cluster.scatter(
            action, partial(guarded, lambda: own and own.plan), partial(guarded, coordinator.assign)
        )
        cluster.agree(action, partial(guarded, write), partial(guarded, coordinator.finish))

    def save_once(self, name: str, stateful: Any) -> Any:
        """Every rank calls `state_dict`, which may be a collective, and gets the result. Rank 0 writes it."""
        with self.guard(name):
            state = stateful.state_dict()
            if self.rank == 0:
                taken = pickled(state)
                if hasattr(stateful, "param_groups"):
                    self._saved_tensors |= taken.tensors
                self.classes |= taken.classes
                self._save_pickled(name, taken)
            return state
        return None

    def has_saved(self, tensor: torch.Tensor) -> bool:
        """Whether this very tensor was in the state of an optimizer that `save_once` was given."""
        return id(tensor) in self._saved_tensors

    def copy_of(self, source: Source) -> Source | None:
        """The snapshot's copy of a live source, if it has one."""
        return self._snapshots.copy_of(source) if self._snapshots else None

    def _write(self, name: str, plan: FilePlan, held: list[Source], reuse: bool = False) -> None:
        if self._failure:
            return
        path, ledger = self._new_path(name), self.ledger

        def run(write: Callable[[FilePlan, engine.Contents, int], FileRecord]) -> FileRecord:
            contents = ledger.contents_of(held)
            record = write(plan, contents, ledger.threads)
            ledger.keep(contents)
            return record

        record = None
        if reuse and self._earlier:
            record = self._earlier.link(name, path, partial(run, engine.record_unwritten))
        self._record(name, record or run(partial(engine.write_file, path)))

    def _new_path(self, name: str) -> Path:
        path = self.staging / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # A save hook may have used the name; as with stock, the later write wins.
        return path

    def _record(self, name: str, record: FileRecord) -> None:
        self._files[name] = record.model_copy(update={"rank": self.rank})

    def finish(self, cluster: Cluster | None = None) -> dict[str, FileRecord]:
        """Writes what was deferred, and records the files that DCP or Trainer wrote under this rank's number.

        A collective. Another thread than the training thread must give its own `cluster`.
        """
        if self._snapshots:
            with self.guard():
                self._snapshots.overlap.finish()
        if self._training_goes_on:
            self.ledger.threads = max(self.ledger.threads - 1, 1)  # One core is training's.
        for name, work in self._deferred:
            with self.guard(name):
                work()
            meter.advance()
        self._deferred.clear()
        while self._deferred_dcp:
            name, own = self._deferred_dcp.pop(0)
            with self.guard(name):
                self._write_dcp(name, own, cluster or self.cluster)
        self.raise_failure()
        with self.guard():
            self._record_files_of_libraries()
        self.raise_failure()
        return self._files

    def _record_files_of_libraries(self) -> None:
        """They are found by name. If every rank looked at every file, the cost would grow with the ranks squared."""
        for pattern in (f"__{self.rank}_*.distcp", f"*/__{self.rank}_*.distcp", f"rng_state_{self.rank}.pth"):
            for file in self.staging.glob(pattern):
                name = str(file.relative_to(self.staging))
                if name not in self._files:
                    self._files[name] = flush_and_record(file, self.rank)
