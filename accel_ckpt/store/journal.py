"""A run's journal: one line of JSON for each event, in a file of bounded size that a kill cannot spoil.

The events are listed in docs/format.md. Readers ignore those that they do not know.
"""

import errno
import json
import logging
import os
import time
import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from accel_ckpt.errors import CheckpointError, DamageError, describe_os_error
from accel_ckpt.location import LocalPath, Location
from accel_ckpt.store.abilities import NOT_SUPPORTED
from accel_ckpt.store.lease import machine

Event = dict[str, Any]

JOURNAL = ".accel_ckpt.journal"
MOST_BYTES = 1 << 20
BEAT_SECONDS = 15.0
"""A live job writes at least this often."""
_MOST_PIECES = 16
_FREQUENT = ("progress", "loss", "save", "autosave")
_POINTS = 600
"""How many of each frequent kind outlast a thinning, spread evenly over the steps."""
_CANNOT_APPEND = (*NOT_SUPPORTED, errno.EACCES)
_warned_of: set[Path] = set()


def event(kind: str, **facts: Any) -> Event:
    return {"time": round(time.time(), 3), "event": kind, **facts}


def identity_of(pid: int) -> dict[str, Any]:
    """What tells a live process from all others. Containers may share a name and not their numbers for processes."""
    numbers = "/proc/self/ns/pid"
    host, _, boot = machine().partition("\n")
    place = f"{boot} {os.stat(numbers).st_ino if os.path.exists(numbers) else ''}"
    born = psutil.Process(pid).create_time() - psutil.boot_time()  # Setting the clock changes both.
    return {"host": host, "place": place, "pid": pid, "born": round(born, 2)}


def may_be_kept_in(run: Path) -> bool:
    """Many scripts refuse a folder that has files but no checkpoint, so the journal is never the first file there."""
    if os.path.exists(run / JOURNAL):
        return True
    return os.path.isdir(run) and any(not name.startswith(".accel_ckpt") for name in os.listdir(run))


def append(run: Path, kind: str, **facts: Any) -> None:
    """Records an event now, from any process. It waits for the disk, and so is not for a training thread.

    As in `append(run, "failure", cause="rank 1 was killed by SIGKILL")` or `append(run, "autosave", step=40)`.
    """
    write(run, [event(kind, **facts)])


def write(run: Path, events: Sequence[Event]) -> None:
    """A failure is logged once, and not raised. It never makes the run's folder, which the user may have removed."""
    try:
        if _add(run, _as_lines(events)):
            _shorten(run)
    except FileNotFoundError:
        pass
    except (OSError, CheckpointError) as error:
        if run not in _warned_of:
            _warned_of.add(run)
            cause = describe_os_error("write", run / JOURNAL, error) if isinstance(error, OSError) else error
            logging.getLogger("accel_ckpt").warning(f"`accel-ckpt status` will be out of date. {cause}")


def read(run: Location) -> list[Event]:
    """Oldest first. A line that a kill has cut short is left out."""
    while True:
        names = files_in(run)
        try:
            return _parse((run / name).read(0, (run / name).size()) for name in names)
        except DamageError:
            if files_in(run) == names:  # Else its writer has just joined the pieces.
                raise


def files_in(run: Location) -> list[str]:
    return [name for name in run.names() if name.startswith(JOURNAL)]


def _parse(contents: Iterable[bytes]) -> list[Event]:
    events = []
    for line in dict.fromkeys(line for content in contents for line in content.splitlines()):
        with suppress(ValueError, RecursionError):
            found = json.loads(line)
            if isinstance(found, dict) and isinstance(found.get("time"), int | float) and "event" in found:
                events.append(found)
    return sorted(events, key=lambda found: found["time"])


def _as_lines(events: Iterable[Event]) -> bytes:
    """The first line break ends whatever a killed writer has left."""
    lines = (json.dumps(each, separators=(",", ":"), default=str) for each in events)
    return "\n".join(["", *lines, ""]).encode()


def _add(run: Path, lines: bytes) -> bool:
    """Returns whether the journal has grown too large."""
    try:
        return _write_to(run / JOURNAL, os.O_APPEND, lines) > MOST_BYTES
    except OSError as error:
        if error.errno not in _CANNOT_APPEND:
            raise
    _write_to(_new_piece(run), os.O_EXCL, lines)  # A bucket's mount, or a colleague's file.
    return len(files_in(LocalPath(run))) > _MOST_PIECES


def _new_piece(run: Path) -> Path:
    return run / f"{JOURNAL}.{uuid.uuid4().hex[:12]}"


def _write_to(file: Path, how: int, lines: bytes, is_durable: bool = False) -> int:
    with open(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | how, 0o666), "wb") as opened:
        opened.write(lines)
        opened.flush()
        if is_durable:
            os.fsync(opened.fileno())
        return opened.tell()


def _shorten(run: Path) -> None:
    """The old files go only once the new one is whole. Meanwhile readers take a line that is in both once."""
    old = [run / name for name in files_in(LocalPath(run))]
    events = _parse(file.read_bytes() for file in old)
    lines = _as_lines(events)
    if len(lines) > MOST_BYTES // 2:
        lines = _as_lines(_thinned(events))[-MOST_BYTES // 2 :]
    new = _new_piece(run)
    try:
        _write_to(new, os.O_EXCL, lines, is_durable=True)
    except OSError:
        new.unlink(missing_ok=True)
        raise
    try:
        os.replace(new, run / JOURNAL)
        old = [file for file in old if file.name != JOURNAL]
    except OSError as error:
        if error.errno not in _CANNOT_APPEND:
            raise
    for file in old:
        file.unlink(missing_ok=True)


def _thinned(events: list[Event]) -> list[Event]:
    """Between two rare events, keeps the last of each kind for each range of steps. The figures are totals."""
    steps = {at: each["step"] for at, each in enumerate(events) if isinstance(each.get("step"), int)}
    width = (max(steps.values(), default=0) - min(steps.values(), default=0)) // _POINTS + 1
    last: dict[object, int] = {}
    rare = -1
    for at, each in enumerate(events):
        if each["event"] in _FREQUENT and at in steps:
            last[rare, each["event"], steps[at] // width] = at
        else:
            last[at] = rare = at
    return [events[at] for at in sorted(last.values())]
