"""The stacks of a job that hangs, and which rank is likely to be the cause."""

import re
import signal
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from accel_ckpt.errors import first_few

WRITE_STACKS = signal.SIGRTMAX - 3
"""No library is known to use it."""
_ANSWER_SECONDS = 2.0
_POLL_SECONDS = 0.02
_CALL = re.compile(r'File "(.*)", line (\S+) in (.*)')
_PASSES_ON = re.compile(r"/(threading|_base|queue|_?contextlib|nvtx)\.py$")
_WAITS_FOR_RANKS = re.compile(
    r"/(torch/(distributed/|autograd/|nn/parallel/|_ops\.py)|deepspeed/(comm|runtime/zero)/|accel_ckpt/training/cluster/)"
)


@dataclass(frozen=True)
class Stacks:
    rank: int
    text: str
    """As `faulthandler` writes them. Empty if the process did not answer."""
    was_stopped: bool = False

    @property
    def calls(self) -> tuple[tuple[str, str, str], ...]:
        """The file, line and function of each call of the main thread, which is listed last. Innermost first."""
        calls = _CALL.findall(self.text.rpartition("(most recent call first)")[2])
        return tuple(call for call in calls if not _PASSES_ON.search(call[0]))

    @property
    def waits_for_others(self) -> bool:
        return bool(self.calls and _WAITS_FOR_RANKS.search(self.calls[0][0]))


def is_stopped(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False


def take(rank: int, process: psutil.Process, file: Path) -> Stacks:
    """A stopped process must go on in order to answer, and so comes after those that wait for it."""
    was_stopped, text = is_stopped(process), ""
    with suppress(psutil.NoSuchProcess, FileNotFoundError):
        process.send_signal(WRITE_STACKS)
        process.resume()
        deadline = time.monotonic() + _ANSWER_SECONDS
        while time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            before, text = text, file.read_text(errors="replace")
            if text and text == before:
                break
    return Stacks(rank, text, was_stopped)


def likely_cause(ranks: list[Stacks]) -> str:
    """The rank that does not wait for the others. Where several do not, as they wait for a GPU, the odd one out."""
    if stopped := [each for each in ranks if each.was_stopped]:
        return f"The likely cause is {_names(stopped)}, which a signal or a debugger had stopped."
    if silent := [each for each in ranks if not each.calls]:
        return f"The likely cause is {_names(silent)}, which does not answer a signal, as when a disk or driver hangs."
    busy = [each for each in ranks if not each.waits_for_others]
    if not busy:
        return "All ranks here wait for others, so the likely cause is another node, the network or a background save."
    alike = Counter(each.calls for each in busy)
    odd = [each for each in busy if alike[each.calls] == min(alike.values())]
    file, line, function = odd[0].calls[0]
    if len(odd) == len(ranks) > 1:
        return f"No rank here stands out. Rank {odd[0].rank} is in {function} ({file}:{line})."
    return f"The likely cause is {_names(odd)}, in {function} ({file}:{line})."


def _names(ranks: list[Stacks]) -> str:
    return first_few(f"rank {each.rank}" for each in ranks)
