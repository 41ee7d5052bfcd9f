"""What a rank tells `accel-ckpt run --restarts`: one small file for each process, in the attempt's temporary folder."""

import json
import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

FOLDER = "ACCEL_CKPT_ATTEMPT"
LEAST_LIMIT = "ACCEL_CKPT_ATTEMPT_LIMIT"
"""The job is never taken to hang before so many seconds."""
FOLLOWS_A_SAVE = "ACCEL_CKPT_ATTEMPT_FOLLOWS_A_SAVE"
"""Set once an earlier attempt has saved a checkpoint."""
LEAST_HANG_SECONDS = 600.0
GAPS_IN_A_HANG = 5
"""By default, a job hangs once it has been idle for that long, and for that many times its longest earlier pause."""
_BYTES = 1 << 13
"""The file keeps its size and is written in place, so that a disk that fills up does not silence a sound rank."""


@dataclass
class Vitals:
    pid: int
    born: float
    """With `pid` it tells the process, which may have that number only inside a container."""
    began: float
    rank: int
    store: str = ""
    """On several nodes, the address of a key-value store that must be gone before a restart."""
    progress: int = 0
    is_watched: bool = False
    """Whether it is training, so that a long pause is a hang."""
    has_raised: bool = False
    has_loaded: bool = False
    run: str = ""
    """The folder of the run's journal."""
    saved_by: str = ""
    """Which of the script's Trainers made the last finite checkpoint. Each counts its own steps."""
    saved_in: str = ""
    """The folder above that checkpoint."""
    saved_step: int = 0
    diverged: str = ""
    """A checkpoint that holds NaN or Inf."""
    stopped: float = 0.0
    """When all ranks agreed to end, as a signal had asked."""


_own: dict[int, tuple[Vitals, int, threading.RLock]] = {}
"""By process, since a forked child does not speak for its parent: what it has told, and its open file."""


def is_telling() -> bool:
    return os.getpid() in _own


def is_watched() -> bool:
    return is_telling() and _own[os.getpid()][0].is_watched


def is_starting_over() -> bool:
    """Whether an earlier attempt has saved a checkpoint, and this process has loaded none."""
    return FOLLOWS_A_SAVE in os.environ and is_telling() and not _own[os.getpid()][0].has_loaded


def begin(folder: Path, vitals: Vitals) -> None:
    descriptor = os.open(folder / f"{vitals.pid}.json", os.O_WRONLY | os.O_CREAT, 0o600)
    _write(descriptor, vitals)
    _own[vitals.pid] = vitals, descriptor, threading.RLock()


def tell(**facts: Any) -> None:
    """Does nothing without `--restarts`."""
    if not is_telling():
        return
    vitals, descriptor, lock = _own[os.getpid()]
    with lock:
        if any(getattr(vitals, name) != value for name, value in facts.items()):
            vars(vitals).update(facts)
            _write(descriptor, vitals)


def _write(descriptor: int, vitals: Vitals) -> None:
    os.pwrite(descriptor, json.dumps(asdict(vitals)).encode().ljust(_BYTES), 0)


def read(folder: Path) -> Iterator[Vitals]:
    for file in folder.glob("*.json"):
        with suppress(ValueError, FileNotFoundError):  # It is being written, or a cleaner of /tmp has taken it.
            yield Vitals(**json.loads(file.read_bytes()))


def stacks_file(folder: Path, pid: int) -> Path:
    return folder / f"{pid}.stacks"
