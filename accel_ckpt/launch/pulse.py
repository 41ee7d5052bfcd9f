"""Inside a rank under `run --restarts`: counts the job's progress, and tells it from a thread.

A rank is watched from an optimizer step until its training ends, since nobody knows how long the rest may take.
"""

import faulthandler
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

import psutil
import torch
from accelerate import Accelerator
from torch.utils.data.dataloader import _BaseDataLoaderIter

from accel_ckpt import meter, vitals
from accel_ckpt.hooks import collector, exit
from accel_ckpt.hooks.attributes import intercepted
from accel_ckpt.hooks.imports import when_imported
from accel_ckpt.hooks.lifetime import Hook
from accel_ckpt.hooks.optimizers import around_steps
from accel_ckpt.launch.old_store import address_to_outwait
from accel_ckpt.launch.stacks import WRITE_STACKS
from accel_ckpt.training.cluster.link import Link, link_of_job
from accel_ckpt.training.cluster.ranks import own_rank, world_size
from accel_ckpt.training.cluster.watchdog import WatchedThread
from accel_ckpt.training.log import logger

_LEAST_BYTES = 1 << 20
"""Within one beat. Logs and monitors move less."""
_hooks: list[Hook] = []
"""They stay for the life of the process."""


def begin() -> None:
    if vitals.is_telling():
        return
    folder, pid = Path(os.environ[vitals.FOLDER]), os.getpid()
    store = address_to_outwait() if _may_have_other_nodes() else ""
    try:
        stacks = os.open(vitals.stacks_file(folder, pid), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        faulthandler.register(WRITE_STACKS, stacks)  # It needs neither the GIL nor a main thread that answers.
        vitals.begin(folder, vitals.Vitals(pid, psutil.Process().create_time(), time.time(), own_rank(), store))
    except OSError as error:
        logger.warning(
            f"Rank {own_rank()} cannot write to {folder} ({error.strerror}), so `--restarts` sees neither its hangs "
            "nor its checkpoints. Start `accel-ckpt run` on each node, and give it a TMPDIR with free space."
        )
        return
    pulse = _Pulse(float(os.environ[vitals.LEAST_LIMIT]))
    _hooks.append(Hook(around_steps(None, pulse.note_step)))
    _hooks.append(Hook(intercepted(_BaseDataLoaderIter, "__next__", pulse.counted)))
    _hooks.append(Hook(intercepted(Accelerator, "end_training", _ending_the_watch)))
    when_imported("transformers.generation.stopping_criteria", pulse.count_tokens)
    exit.before_exit(_note_the_scripts_end)
    threading.Thread(target=pulse.keep_telling, name="accel_ckpt pulse", daemon=True).start()


def _note_the_scripts_end() -> None:
    """A rank that has raised stays watched, since it may still hang on its way out."""
    has_raised = exit.has_raised()
    vitals.tell(is_watched=has_raised, has_raised=has_raised)


def _may_have_other_nodes() -> bool:
    return world_size() > int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _ending_the_watch(_: object, stock: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
    vitals.tell(is_watched=False)
    return stock(*given, **named)


class _Pulse:
    def __init__(self, limit: float) -> None:
        self._limit, self._calls = limit, 0
        self._thread, self._meter = threading.current_thread(), meter.current()
        self._other_nodes: _OtherNodes | None = None

    def note_step(self, _: object) -> None:
        self._calls += 1
        self._thread, self._meter = threading.current_thread(), meter.current()
        if self._other_nodes is None and _may_have_other_nodes():
            self._other_nodes = _OtherNodes(link_of_job(), self._limit / 20)
        vitals.tell(is_watched=True)

    def counted(self, _: object, stock: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
        self._calls += 1
        return stock(*given, **named)

    def count_tokens(self, module: ModuleType) -> None:
        """Every kind of generation asks after each token whether to stop."""
        _hooks.append(Hook(intercepted(module.StoppingCriteriaList, "__call__", self.counted)))

    def keep_telling(self) -> None:
        beat, progress, quiet = min(self._limit / 20, 1), 0, 0.0
        work, moved = self._work(), _bytes_moved()
        while True:
            time.sleep(beat)
            work_before, work = work, self._work()
            moved_before, moved = moved, _bytes_moved()
            has_moved = work != work_before or moved - moved_before >= _LEAST_BYTES
            if not has_moved and quiet > self._limit / 4 and vitals.is_watched():
                has_moved = _is_in_a_new_forward_pass(self._thread)
            quiet = 0.0 if has_moved else quiet + beat
            if self._other_nodes and vitals.is_watched():
                has_moved |= self._other_nodes.exchange(has_moved)
            progress += has_moved
            vitals.tell(progress=progress)

    def _work(self) -> list[int]:
        """Steps, batches and tokens, and what saves, loads and uploads have reported."""
        threads = [thread for thread in threading.enumerate() if isinstance(thread, WatchedThread)]
        return [self._calls, self._meter.work, *(thread.meter.work for thread in threads)]


def _bytes_moved() -> int:
    """A script's own save or upload reports nothing else."""
    try:
        counters = psutil.Process().io_counters()
    except (psutil.Error, OSError, ValueError):  # This kernel does not count.
        return 0
    return int(counters.read_chars + counters.write_chars)


def _is_in_a_new_forward_pass(thread: threading.Thread) -> bool:
    """For evaluations and pipelines that use no loader. A hook on all modules would slow them, and upset compilers.

    A call that was seen is marked by a flag that only debuggers read, since keeping its frame would keep its tensors.
    """
    with collector.paused():  # On Python 3.11 a collection in here lets the thread run on, and the process crashes.
        frame: FrameType | None = sys._current_frames().get(thread.ident or 0)
        while frame and frame.f_code is not torch.nn.Module._wrapped_call_impl.__code__:
            frame = frame.f_back
        if frame is None:
            return False
        is_new, frame.f_trace_lines = frame.f_trace_lines, False
        return is_new


class _OtherNodes:
    """A node whose ranks all wait is sound while another works, as when rank 0 evaluates alone."""

    def __init__(self, link: Link, interval: float) -> None:
        self._link, self._interval, self._asked_at = link, interval, 0.0
        self._has_news, self._total = False, 0
        self._answer: Future[bool] | None = None

    def exchange(self, has_moved: bool) -> bool:
        """Returns whether another rank has made progress. It never waits for the store, whose host may be stuck."""
        self._has_news |= has_moved
        if time.monotonic() - self._asked_at < self._interval:
            return False
        if self._answer and (not self._answer.done() or self._answer.exception()):  # A lost store stays lost.
            return False
        has_heard = bool(self._answer and self._answer.result())
        news, self._has_news, self._asked_at = int(self._has_news), False, time.monotonic()
        self._answer = self._link.submit(lambda store: self._add(store, news))
        return has_heard

    def _add(self, store: Any, news: int) -> bool:
        before, self._total = self._total, store.add("pulse", news)
        return bool(self._total - news != before)
