"""Starts the command once, and ends all its processes when they have done what the plan says."""

import fcntl
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from accel_ckpt.errors import CheckpointError, escape
from accel_ckpt.launch.processes import Family, through_a_shell
from accel_ckpt.launch.run import with_start_up_file
from accel_ckpt.rehearsal.records import VARIABLE, Events, Plan

_POLL_SECONDS = 0.05
_LAST_LINES = 25


class StartFailed(CheckpointError):
    """The command has not come as far as a comparison needs."""


@dataclass(frozen=True)
class Command:
    line: Sequence[str]
    environment: Mapping[str, str]
    echoes: bool


def start(command: Command, plan: Plan, seconds: float | None = None) -> Events:
    plan.write()
    events, log = Events(plan), Path(plan.folder, "output")
    variables = {"PYTHONUNBUFFERED": "1", **with_start_up_file(command.environment), VARIABLE: str(plan.file)}
    with plan.file.open("r+") as held, log.open("wb") as output:
        fcntl.flock(held, fcntl.LOCK_EX)  # A rank that has finished waits for it, and so cannot outlive us.
        process = _open(command.line, variables, output.fileno())
        try:
            _follow(process, plan, events, command.echoes, seconds)
        finally:
            Family(process, VARIABLE, str(plan.file)).kill()
            events.read_on()
            _clear_up(events)
    return events


def _open(line: Sequence[str], variables: Mapping[str, str], output: int) -> psutil.Popen:
    """In a session of its own, so that Ctrl-C does not reach the script, which might answer it with a save."""
    shell = through_a_shell(line)
    return psutil.Popen(
        shell, env=variables, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
    )


def _follow(process: psutil.Popen, plan: Plan, events: Events, echoes: bool, seconds: float | None) -> None:
    log, began = Path(plan.folder, "output"), time.monotonic()
    with log.open(errors="replace", newline="") as output:
        while True:
            status = process.poll()
            events.read_on()
            if echoes:
                print(output.read(), end="", file=sys.stderr, flush=True)
            if events["failed"]:
                raise StartFailed(events["failed"][0]["reason"])
            if events["done"] and len(events["done"]) >= events["done"][0]["ranks"]:
                return
            if status == 0:
                return
            if status is not None:
                raise StartFailed(f"The command failed with status {status}. {_last_lines(log)}")
            if seconds and time.monotonic() - began > seconds:
                raise StartFailed(f"The command had not taken its steps after {seconds:.0f} s. {_last_lines(log)}")
            if not events["folder"]:
                _require_reached(process, events)
            time.sleep(_POLL_SECONDS)


def _last_lines(log: Path) -> str:
    """From the first traceback on, since a launcher adds a long one of its own."""
    lines = log.read_text(errors="replace").splitlines()
    end = len(lines)
    tracebacks = [number for number, line in enumerate(lines) if line.endswith("Traceback (most recent call last):")]
    if len(tracebacks) > 1 and any("ChildFailedError" in line for line in lines):
        end = tracebacks[-1]
    return "\n".join(["Its output ends:", *lines[:end][-_LAST_LINES:]])


def _require_reached(process: psutil.Popen, events: Events) -> None:
    """A process that lacks our start-up file would be the real job. Importing torch takes long enough to catch it."""
    with suppress(psutil.Error, OSError):  # It has just ended, or the system has no /proc.
        for each in (process, *process.children(recursive=True)):
            # Read first: a fork that then starts another program must not be judged by its parent's libraries.
            line = each.cmdline()
            if not line or "libtorch" not in Path(f"/proc/{each.pid}/maps").read_text():
                continue
            events.read_on()
            is_reached = any(event["pid"] == each.pid for event in events["reached"])
            is_forked = each is not process and line == each.parent().cmdline()
            if not (is_reached or is_forked):
                raise StartFailed(
                    f"`{escape(' '.join(line))}` runs without the rehearsal, so it was stopped before it "
                    "could touch the real run. Use the Python in which accel_ckpt is installed, without -E, -I or -S. "
                    "Add to PYTHONPATH, as in PYTHONPATH=$PYTHONPATH:src, and do not replace it."
                )


def _clear_up(events: Events) -> None:
    """What killed processes could not remove, and what a script made in its run's folder before it had named that."""
    for event in events["temporary"]:
        shutil.rmtree(event["path"], ignore_errors=True)
    for path in sorted({event["path"] for event in events["made"]}, reverse=True):
        with suppress(OSError):  # It is gone, or a real job has put something into it.
            if os.path.isdir(path) and not os.path.islink(path):
                os.rmdir(path)
            else:
                os.unlink(path)
