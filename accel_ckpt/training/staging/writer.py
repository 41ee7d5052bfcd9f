"""One rank's files for one save: written, hashed and flushed in a single pass, at once or from a snapshot."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.utils._pytree import tree_leaves

from accel_ckpt import meter
from accel_ckpt.dtypes import bytes_of
from accel_ckpt.errors import CheckpointError, describe_os_error
from accel_ckpt.export.hf.torch_tensors import LiveTensor
from accel_ckpt.formats.safetensors import lay_out
from accel_ckpt.store import disk
from accel_ckpt.store.linking import LinkSource
from accel_ckpt.store.manifest import FileRecord
from accel_ckpt.store.sinks import Sink, flush_and_hash, write_recorded
from accel_ckpt.training.cluster.ranks import Cluster
from accel_ckpt.training.cluster.watchdog import StallError
from accel_ckpt.training.log import logger
from accel_ckpt.training.staging.buffers import NoRoom
from accel_ckpt.training.staging.snapshot import Snapshots
from accel_ckpt.training.state.pickles import classes_in

_UNTOUCHED = " Earlier checkpoints are untouched."


class Writer:
    """Only a stall is raised. The first failure is kept for `finish`, so that this rank reaches every collective."""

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
        self.lacked_memory = False
        self.training_goes_on = False
        """Whether the ranks have agreed on that. What finds no room in the snapshot is then written at once."""
        self.classes: set[str] = set()
        """In the states that `save_once` was given."""
        self._files: dict[str, FileRecord] = {}
        self._saved_tensors: set[int] = set()
        self._put_off: list[tuple[str, Callable[[], None]]] = []
        self._put_off_dcp: list[tuple[str, Callable[[], Any]]] = []
        self._failure: CheckpointError | None = None

    @property
    def copies_state(self) -> bool:
        return self._snapshots is not None

    def catch_up(self) -> None:
        """A collective, before a collective of the library's. A snapshot has written nothing to wait for."""
        if not self.copies_state:
            self.cluster.agree("save_state")

    def raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    @contextmanager
    def guard(self, name: str = "", ends_in_dcp: bool = False) -> Iterator[None]:
        """For code that writes by itself. `name` is the file or folder to blame if the error names none.

        Peers wait in the `save_dcp` that a block `ends_in_dcp`, so this rank goes there even if the block fails.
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
        if self._failure is None:
            if isinstance(error, CheckpointError) and str(error).startswith("Rank "):  # A meeting has raised it.
                text, error = str(error).removesuffix(_UNTOUCHED), error.__cause__ or error
            elif isinstance(os_error := error if isinstance(error, OSError) else error.__context__, OSError):
                text = f"Rank {self.rank}: {describe_os_error('write', self.staging / name, os_error)}"
            elif isinstance(error, CheckpointError):
                text, error = f"Rank {self.rank}: {error}", error.__cause__ or error
            else:
                text = f"Rank {self.rank}: Could not write {self.staging / name}: {type(error).__name__}: {error}"
            self._failure = CheckpointError(f"{text.removesuffix('.')}.{_UNTOUCHED}")
            self._failure.__cause__ = error
            if re.match(rf"Rank {self.rank}\b", text):  # Raising it may have to wait for the others, or the next save.
                logger.error(str(self._failure))

    @contextmanager
    def at_once(self) -> Iterator[None]:
        """For files that the user's code may go on to read or change: they are written now, and hashed at the end."""
        snapshots, files, self._snapshots = self._snapshots, dict(self._files), None
        try:
            yield
        finally:
            self._snapshots, self._files = snapshots, files

    def submit(self, name: str, state: Any, work: Callable[[Any], None]) -> None:
        """Calls `work` with the state as it is now."""
        with self.guard(name):
            if self._snapshots is None:
                work(state)
                return
            recall = self._copy(self._snapshots, state)
            if self.lacked_memory and self.training_goes_on:
                work(recall())
            else:
                self._put_off.append((name, lambda: work(recall())))

    def _copy(self, snapshots: Snapshots, state: Any) -> Callable[[], Any]:
        try:
            return snapshots.take(state)
        except NoRoom:  # The whole save now blocks, so the live state will not change under us.
            self.lacked_memory = True
            return lambda: state

    def save(self, name: str, state: Any, reuse: bool = False) -> None:
        """As torch.save. With `reuse`, an equal file of an earlier checkpoint is linked instead."""
        self.submit(name, state, lambda saved: self._write(name, lambda sink: torch.save(saved, sink), reuse))  # type: ignore[arg-type]

    def save_tensors(
        self, name: str, tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str], reuse: bool = False
    ) -> None:
        """As safetensors' save_file."""
        self.submit(name, tensors, lambda saved: self._write(name, partial(_stream, saved, metadata), reuse))

    def save_bytes(self, name: str, content: bytes) -> None:
        self.submit(name, None, lambda _: self._write(name, lambda sink: sink.write(content), reuse=False))

    def save_dcp(self, name: str, state: dict[str, Any]) -> None:
        """A collective. A rank that has failed takes part all the same, so that the ranks stay in step."""
        if self._snapshots is None:
            with self.guard(name):
                self._write_dcp(name, lambda: state, self.cluster)
            return
        recall: Callable[[], Any] = dict
        with self.guard(name):
            recall = self._copy(self._snapshots, state)
        self._put_off_dcp.append((name, recall))

    def _write_dcp(self, name: str, recall: Callable[[], Any], cluster: Cluster) -> None:
        """The steps of `dcp.save`, with our meetings in place of its collectives."""
        planner, storage = dcp.DefaultSavePlanner(), _storage_in(self.staging / name)  # type: ignore[attr-defined]
        metadata = []

        def guarded(step: Callable[..., Any], *arguments: Any) -> Any:
            with self.guard(name):
                if not self._failure:
                    return step(*arguments)
            assert self._failure
            raise self._failure

        def plan_own() -> Any:
            planner.set_up_planner(recall(), storage.storage_meta(), self.rank == 0)
            storage.set_up_storage_writer(self.rank == 0)
            return storage.prepare_local_plan(planner.create_local_plan())

        def plan_all(plans: list[Any]) -> Any:
            plans, of_all = planner.create_global_plan(plans)
            metadata.append(of_all)
            return storage.prepare_global_plan(plans)

        action = f"the save of {name}"
        plan = cluster.deal(action, partial(guarded, plan_own), partial(guarded, plan_all))
        cluster.agree(
            action,
            partial(guarded, lambda: storage.write_data(planner.finish_plan(plan), planner).wait()),
            partial(guarded, lambda results: storage.finish(metadata[0], results)),
        )

    def save_once(self, name: str, stateful: Any) -> Any:
        """Every rank asks for the state, which may be a collective, and is returned it; rank 0 writes it."""
        with self.guard(name):
            state = stateful.state_dict()
            if self.rank == 0:
                if hasattr(stateful, "param_groups"):
                    self._saved_tensors.update(map(id, filter(torch.is_tensor, tree_leaves(state))))
                self.classes |= classes_in(state)
                self.save(name, state)
            return state
        return None

    def has_saved(self, tensor: torch.Tensor) -> bool:
        """Whether this very tensor was in the state of an optimizer that `save_once` was given."""
        return id(tensor) in self._saved_tensors

    def copy_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The tensor as `finish` will find it, if its snapshot has been taken."""
        return self._snapshots.copy_of(tensor) if self._snapshots else None

    def _write(self, name: str, produce: Callable[[Sink], object], reuse: bool) -> None:
        if self._failure:
            return
        path = self.staging / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # A save hook may have used the name; as with stock, the later write wins.
        record = self._earlier.link(name, path, produce) if reuse and self._earlier else None
        if record is None:
            record = write_recorded(path, produce)
        self._files[name] = record.model_copy(update={"rank": self.rank})

    def complete_copies(self) -> None:
        if self._snapshots:
            with self.guard():
                self._snapshots.overlap.finish()

    def finish(self, cluster: Cluster | None = None) -> dict[str, FileRecord]:
        """Does what was put off, and records the files that DCP or Trainer wrote under this rank's number.

        A collective. Another thread than the training thread must give its own `cluster`.
        """
        self.complete_copies()
        for name, work in self._put_off:
            with self.guard(name):
                work()
            meter.advance()
        self._put_off.clear()
        while self._put_off_dcp:
            name, recall = self._put_off_dcp.pop(0)
            with self.guard(name):
                self._write_dcp(name, recall, cluster or self.cluster)
        with self.guard():
            # By name alone: if every rank looked at every file, the cost would grow with the square of their number.
            own = (f"__{self.rank}_*.distcp", f"*/__{self.rank}_*.distcp", f"rng_state_{self.rank}.pth")
            for file in () if self._failure else (file for pattern in own for file in self.staging.glob(pattern)):
                self._files[str(file.relative_to(self.staging))] = flush_and_hash(file, self.rank)
        self.raise_failure()
        return self._files


def _storage_in(folder: Path) -> Any:
    """It copies nothing ahead, for which it would open a stream on this thread's GPU, and it can do without rename."""
    storage: Any = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)  # type: ignore[attr-defined]
    storage.fs.rename = lambda source, target: disk.move(Path(source), Path(target))
    return storage


def _stream(tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str], sink: Sink) -> None:
    lazy = {name: LiveTensor(tensor) for name, tensor in tensors.items()}
    header, order = lay_out(lazy, metadata)
    sink.write(header)
    for name in order:
        for start, stop in lazy[name].ranges():
            sink.write(bytes_of(lazy[name].read(start, stop)))
