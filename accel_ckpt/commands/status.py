"""`status`: what a run is doing, and where its time went, from its journal."""

import os
import time
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

import psutil

from accel_ckpt.catalog.catalog import Catalog
from accel_ckpt.catalog.timeline import Start, Timeline, steps_in
from accel_ckpt.commands.plot import draw
from accel_ckpt.errors import UsageError, escape
from accel_ckpt.formats.names import AUTOMATIC_FOLDER
from accel_ckpt.location import Location
from accel_ckpt.store import journal
from accel_ckpt.store.remote.addresses import Address, local_path, locate
from accel_ckpt.vitals import GAPS_IN_A_HANG, LEAST_HANG_SECONDS

JobState = Literal["running", "stalled", "crashed", "stopped", "finished"]
_SILENT_SECONDS = 4 * journal.BEAT_SECONDS
"""A job on another machine that has not written for this long is taken to be dead."""
_VANISHED = "it was killed, or its machine went down"


@dataclass(frozen=True)
class Attempt:
    """One start of the job.

    Attributes:
        started: When rank 0's process began.
        last_active: When it last got on with a step, an evaluation or a save.
        first_step: The step that it went on from.
        last_step: The last one that it recorded.
        state: As the run's.
        cause: Why it has stalled, crashed or stopped.
        host: Rank 0's machine.
        pid: Its process there.
        ranks: The number of ranks.
    """

    started: datetime
    last_active: datetime
    first_step: int
    last_step: int
    state: JobState
    cause: str | None
    host: str | None
    pid: int | None
    ranks: int | None


@dataclass(frozen=True)
class Status:
    """The outcome of `status`.

    Attributes:
        path: The run's folder.
        state: "running"; "stalled" (alive, but suspended or idle for long); "crashed"; "stopped" (by SIGTERM, Ctrl-C
            or a rollback); or "finished".
        cause: Why it has stalled, crashed or stopped.
        step: The last step that was recorded.
        total_steps: The steps that a Trainer means to take.
        loss: The last training loss.
        checkpoint: The one that a resume would take.
        saved_step: The step that a restart would go on from: that checkpoint's, or a newer autosave's.
        is_autosave: Whether that is an autosave's step.
        unsaved_steps: The steps since then, which a crash costs.
        unsaved_seconds: The time that they took.
        seconds: The run's time by cause: "training", "saving", "starting", "redone" and "down".
        attempts: An `Attempt` for each start, oldest first.
    """

    path: str
    state: JobState
    cause: str | None
    step: int
    total_steps: int | None
    loss: float | None
    checkpoint: str | None
    saved_step: int
    is_autosave: bool
    unsaved_steps: int
    unsaved_seconds: float
    seconds: dict[str, float]
    attempts: list[Attempt]

    @property
    def ok(self) -> bool:
        return self.state not in ("stalled", "crashed")


def status(run: Address, *, plot: Address | None = None) -> Status:
    """Says whether a run's job is alive, what a crash would cost, and where the time went. It changes nothing there.

    Args:
        run: The run's folder.
        plot: A file, such as `loss.png`, in which to draw the loss with checkpoints, restarts and rollbacks.
            It needs matplotlib.

    Returns:
        A `Status`.

    Raises:
        CheckpointError: The folder has no journal, or the plot cannot be written.

    Example:
        >>> accel_ckpt.status("run").state
        'running'
    """
    catalog = Catalog.read(folder := locate(run))
    timeline, now = Timeline(journal.read(_home_of(catalog, folder))), time.time()
    if not (timeline.starts or timeline.early_failure):
        raise UsageError(
            f"{escape(folder)} has no journal. A job writes one into a Trainer's `output_dir` or a manager's `root`, "
            "from its first save on, on rank 0's machine and not on a mirror. "
            "Give that folder, or run `accel-ckpt ls` on this one."
        )
    attempts = [_attempt(start, now, start is timeline.starts[-1]) for start in timeline.starts]
    state: JobState
    if attempts:
        state, cause, step = attempts[-1].state, attempts[-1].cause, attempts[-1].last_step
    else:
        state, cause, step = "crashed", timeline.early_failure, 0
    resumed = catalog.resumed
    checkpointed = steps_in(resumed) if resumed else 0
    if timeline.rolled_back_to is not None:
        state, cause, step = "stopped", "a rollback", timeline.rolled_back_to
    elif state == "crashed" or not (attempts and timeline.starts[-1].has_trained):
        step = max(step, checkpointed)  # A kill may cost the last lines, and a job that is starting has yet to load.
    saved = max(checkpointed, timeline.autosaved or 0)
    if plot is not None:
        steps = [steps_in(entry) for entry in catalog.on_line]
        draw(local_path(plot), f"{folder.name}: {state} at step {step:,}", timeline, steps)
    return Status(
        path=str(folder),
        state=state,
        cause=cause,
        step=step,
        total_steps=next((start.total_steps for start in reversed(timeline.starts) if start.total_steps), None),
        loss=timeline.losses[-1].value if timeline.losses else None,
        checkpoint=str(resumed.folder) if resumed else None,
        saved_step=saved,
        is_autosave=saved > checkpointed,
        unsaved_steps=max(step - saved, 0),
        unsaved_seconds=round(timeline.seconds_after(saved), 3),
        seconds=_seconds(timeline, attempts, now if state in ("stalled", "crashed") else None),
        attempts=attempts,
    )


def _home_of(catalog: Catalog, folder: Location) -> Location:
    """With Accelerate's automatic naming it is the project's folder, also before the first checkpoint."""
    if folder.name == AUTOMATIC_FOLDER and not journal.files_in(folder):
        return folder.parent
    return folder if journal.files_in(folder) else catalog.home


def _attempt(start: Start, now: float, is_last: bool) -> Attempt:
    started, active = (datetime.fromtimestamp(moment).astimezone() for moment in (start.since, start.active))
    where = (start.event.get(name) for name in ("host", "pid", "ranks"))
    return Attempt(started, active, start.first_step, start.step, *_judge(start, now, is_last), *where)


def _judge(start: Start, now: float, is_last: bool) -> tuple[JobState, str | None]:
    life = _life_of(start, now) if is_last and not start.ending else None
    if life == psutil.STATUS_STOPPED:
        return "stalled", "its process is suspended"
    if life:
        idle = now - start.active
        if idle > max(LEAST_HANG_SECONDS, GAPS_IN_A_HANG * start.longest_gap):
            return "stalled", f"no step, evaluation step or save for {idle / 60:.0f} minutes"
        return "running", None
    if start.failures:
        return "crashed", start.failures[0]
    if start.ending == "finished":
        return "finished", None
    return ("stopped", start.cause) if start.ending else ("crashed", _VANISHED)


def _life_of(start: Start, now: float) -> str | None:
    """Its process's status, or None if it has ended. Of another machine's, only the time of its last line tells."""
    recorded, here = start.event, journal.identity_of(os.getpid())
    if any(recorded.get(name) != here[name] for name in ("host", "place")):
        return psutil.STATUS_RUNNING if now - start.heard < _SILENT_SECONDS else None
    try:
        is_same = abs(journal.identity_of(recorded["pid"])["born"] - recorded["born"]) < 2
        life = str(psutil.Process(recorded["pid"]).status())
    except psutil.Error:
        return None
    return life if is_same and life != psutil.STATUS_ZOMBIE else None


def _seconds(timeline: Timeline, attempts: list[Attempt], down_until: float | None) -> dict[str, float]:
    seconds = dict.fromkeys(("training", "saving", "starting", "redone", "down"), 0.0)
    down_since = None
    for start, attempt in zip(timeline.starts, attempts, strict=True):
        for name, value in start.seconds.items():
            seconds[name] += value
        if down_since is not None:
            seconds["down"] += max(start.since - down_since, 0)
        down_since = None if attempt.state == "finished" else start.active
    if down_until and down_since:
        seconds["down"] += max(down_until - down_since, 0)
    seconds["redone"] = timeline.redone_seconds
    seconds["training"] = max(seconds["training"] - timeline.redone_seconds, 0)
    return {name: round(value, 3) for name, value in seconds.items()}
