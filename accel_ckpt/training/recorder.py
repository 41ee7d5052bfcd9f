"""Keeps a job's part of the run's journal. The training thread only sets numbers, and another thread writes them."""

import math
import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from accel_ckpt import meter, vitals
from accel_ckpt.errors import CheckpointError
from accel_ckpt.hooks.lifetime import Hook
from accel_ckpt.store import journal
from accel_ckpt.store.locks import is_locked
from accel_ckpt.store.remote.base import without_secrets
from accel_ckpt.training.preemption import TERMINATED_STATUS
from accel_ckpt.training.run import Run
from accel_ckpt.training.state import steps

_SHORTEST_PAUSE = 0.2
_LOSSES_AT_ONCE = 20
_LAST_WRITE_SECONDS = 5.0
"""The job does not wait longer for a disk that has stalled."""
_trained_in: set[int] = set()
"""The processes whose time of starting has been counted."""


class Recorder:
    """Every rank has one. Only rank 0 records more than a failure."""

    def __init__(self, rank: int, world: int) -> None:
        self._rank, self._world = rank, world
        self._folder: Path | None = None
        self._job: _Job | None = None
        self._writing: Hook | None = None
        self._being_handled = 0
        """The id of an error in whose `except` block the job has begun, and which so does not end it."""

    def begin(self, run: Run, step: int = 0) -> None:
        """Does nothing while the job is being recorded there."""
        if run.bookkeeping == self._folder:
            return
        self.end(None)
        self._folder, self._being_handled = run.bookkeeping, id(sys.exc_info()[1])
        if self._rank == 0:
            self._job = _Job(run, step, self._world)
            self._writing = Hook(self._job.writing())

    def note(self, kind: str, **facts: Any) -> None:
        if self._job:
            self._job.add(kind, **facts)

    def note_autosave(self, step: int) -> None:
        self.note("autosave", step=step)

    def note_ready(self, step: int, total_steps: int | None = None, loaded: Path | None = None) -> None:
        """The start, or a load, has ended. `loaded` is the checkpoint."""
        if loaded:
            vitals.tell(has_loaded=True)
        if self._job:
            self._job.go_on_from(step, total_steps, loaded)

    def note_step(self, step: int, is_told_each: bool = True) -> None:
        if self._job:
            self._job.take_step(step, is_told_each)

    def note_work(self, saving_seconds: float = 0.0) -> None:
        """An evaluation or a save has made progress."""
        if self._job:
            self._job.saving += saving_seconds
            self._job.touch()

    def note_loss(self, step: int, loss: Any) -> None:
        """A loss on a device is left out, since reading it would wait for the device."""
        if self._job and loss is not None and getattr(loss, "is_cpu", True):
            with suppress(TypeError, ValueError, RuntimeError):  # It is no number, which a save would report.
                self._job.losses.append((step, float(loss.detach() if hasattr(loss, "detach") else loss)))

    def end(self, error: BaseException | None) -> None:
        folder, job = self._folder, self._job
        if id(error) == self._being_handled:
            error = None
        if job:
            job.end(error)
        elif folder and (ending := _ending(error))["state"] == "crashed":
            arguments = folder, self._rank, ending["cause"]
            thread = threading.Thread(target=_record_failure, args=arguments, name="accel_ckpt journal", daemon=True)
            with suppress(RuntimeError):  # Some Pythons start no thread once the script has ended.
                thread.start()
                thread.join(_LAST_WRITE_SECONDS)
        self._folder = self._job = self._writing = None


def _record_failure(folder: Path, rank: int, cause: str) -> None:
    if os.path.exists(folder / journal.JOURNAL):  # Else this node does not see rank 0's folder.
        journal.append(folder, "failure", rank=rank, cause=f"rank {rank}: {cause}")


def _birth_of_process() -> float:
    born: float = psutil.Process().create_time()
    if sys.platform == "linux":  # psutil counts from a time of booting that is cut to whole seconds.
        born += time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) - psutil.boot_time()
    return born


def _ending(error: BaseException | None) -> dict[str, str]:
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return {"state": "finished"}
    if isinstance(error, KeyboardInterrupt):
        return {"state": "stopped", "cause": "Ctrl-C"}
    if isinstance(error, SystemExit) and error.code == TERMINATED_STATUS:
        return {"state": "stopped", "cause": "SIGTERM"}
    first_line = without_secrets(error).strip().partition("\n")[0][:300]
    return {"state": "crashed", "cause": f"{type(error).__name__}: {first_line}".removesuffix(": ")}


class _Job:
    """From a start to its end. It refers to no model, since its thread keeps it alive."""

    def __init__(self, run: Run, step: int, world: int) -> None:
        self._run, self._folder = weakref.ref(run), run.bookkeeping  # A dropped run gives up its lock at once.
        self._process, self._id = os.getpid(), os.urandom(4).hex()
        self._active = self._ready = self._begun = time.time()
        self._since = self._begun if self._process in _trained_in else min(_birth_of_process(), self._begun)
        _trained_in.add(self._process)
        self.saving = self._longest_gap = 0.0
        self.losses = deque[tuple[int, float]](maxlen=100_000)
        self._step, self._steps_seen, self._is_told_each = step, steps.most_seen(), False
        self._total_steps: int | None = None
        self._has_trained = self._has_ended = False
        self._meter = meter.current()
        self._events = deque[journal.Event](maxlen=10_000)
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._keep_writing, name="accel_ckpt journal", daemon=True)
        self.add("start", step=step, since=round(self._since, 3), ranks=world, **journal.identity_of(self._process))

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Ends the job's record when its owner is dropped, or the script ends, with no word of how it went."""
        earlier = getattr(sys, "last_value", None)
        with suppress(RuntimeError):  # Some Pythons start no thread once the script has ended.
            self._thread.start()
        yield
        uncaught = getattr(sys, "last_value", None)
        self.end(None if uncaught is earlier else uncaught)

    def add(self, kind: str, **facts: Any) -> None:
        if os.getpid() != self._process:  # A forked child has no thread, and may have got `_wake` while it was locked.
            return
        self._events.append(journal.event(kind, job=self._id, **facts))
        self._wake.set()

    def touch(self) -> None:
        now = time.time()
        self._longest_gap, self._active = max(self._longest_gap, now - self._active), now

    def take_step(self, step: int, is_told_each: bool) -> None:
        self._has_trained |= step != self._step
        self._step, self._is_told_each = step, self._is_told_each or is_told_each
        if not self._is_told_each:
            self._steps_seen = steps.most_seen()
        self.touch()

    def go_on_from(self, step: int, total_steps: int | None, loaded: Path | None) -> None:
        if self._has_trained:
            self._note_progress()
        self.touch()
        self._step, self._steps_seen, self._total_steps = step, steps.most_seen(), total_steps
        if not self._has_trained:
            self._ready = self._active
        if loaded:
            self.add("resume", step=step, checkpoint=loaded.name)

    def end(self, error: BaseException | None) -> None:
        if self._has_ended or os.getpid() != self._process:
            return
        ending = _ending(error)
        if ending["state"] == "finished":  # Any other end may have followed a hang.
            self.touch()
        self._note_progress()
        self._events.append(journal.event("end", job=self._id, **ending))
        self._has_ended = True
        self._wake.set()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(_LAST_WRITE_SECONDS)

    def _note_progress(self) -> None:
        step = self._step
        if not self._is_told_each:  # The script calls us only to save.
            step += max(steps.most_seen() - self._steps_seen, 0)
            self._has_trained |= step != self._step
        active, saving = self._active, self.saving
        ready = self._ready if self._has_trained else max(active - saving, self._since)
        seconds = {"starting": ready - self._since, "training": max(active - ready - saving, 0), "saving": saving}
        seconds |= {"active": active, "longest_gap": self._longest_gap}
        rounded = {name: round(value, 3) for name, value in seconds.items()}
        self._events.append(journal.event("progress", job=self._id, step=step, of=self._total_steps, **rounded))

    # The thread.

    def _keep_writing(self) -> None:
        work, active, written = (0, 0), 0.0, 0.0
        while True:
            age = time.time() - self._begun
            self._wake.wait(min(max(age / 100, _SHORTEST_PAUSE), journal.BEAT_SECONDS))
            self._wake.clear()
            is_last = self._has_ended
            work, earlier_work = (steps.most_seen(), self._meter.count), work
            if not is_last and work != earlier_work and active == self._active:
                self.touch()
            if is_last or self._events or active != self._active or time.time() - written >= journal.BEAT_SECONDS:
                active, written = self._active, time.time()
                with suppress(OSError, CheckpointError):  # The folder cannot be looked at. A save says so.
                    self._write(is_last)
            if is_last:
                return

    def _is_anothers(self) -> bool:
        run = self._run()
        return run is not None and not run.is_claimed and is_locked(run.folder, run.bookkeeping)

    def _write(self, is_last: bool) -> None:
        folder = self._folder
        if not folder.is_dir() or self._is_anothers():
            return  # The first save makes the folder, or finds that it is another job's.
        if not journal.may_be_kept_in(folder):
            return
        if not (is_last or self._has_ended):
            self._note_progress()
        losses = [self.losses.popleft() for _ in range(len(self.losses))]
        events = [self._events.popleft() for _ in range(len(self._events))]
        stride = len(losses) // _LOSSES_AT_ONCE + 1
        for step, loss in reversed(losses[::-stride]):  # The newest is always among them.
            value = loss if math.isfinite(loss) else str(loss)  # JSON has no NaN.
            events.append(journal.event("loss", job=self._id, step=step, loss=value))
        journal.write(folder, events)
