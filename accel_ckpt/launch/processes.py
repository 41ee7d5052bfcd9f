"""Starting a user's command, and finding and ending all the processes that it has made."""

import shutil
import time
from collections.abc import Sequence
from contextlib import suppress

import psutil

from accel_ckpt.errors import CheckpointError, UsageError, escape, first_few

_POLL_SECONDS = 0.01
_DYING_SECONDS = 600.0
"""A process that gives back much pinned memory takes minutes."""


def program_of(command: Sequence[str]) -> str:
    if not (program := shutil.which(command[0])):
        advice = " Put `python` in front of a script." if command[0].endswith(".py") else ""
        raise UsageError(f"'{escape(command[0])}' is not a program that can be run.{advice}")
    return program


def through_a_shell(command: Sequence[str]) -> list[str]:
    """The shell becomes the command. It also runs a script without a `#!` line."""
    return ["/bin/sh", "-c", 'exec "$@"', "sh", program_of(command), *command[1:]]


class Family:
    """A command and its descendants. One that has lost its parent still has the variable that marks this start."""

    def __init__(self, command: psutil.Popen, variable: str, value: str) -> None:
        self._command, self._variable, self._value = command, variable, value
        self.known: list[psutil.Process] = [command]
        """These count even without the variable, which a process loses when it sets its title."""

    def alive(self) -> list[psutil.Process]:
        """Parents first."""
        found: list[psutil.Process] = []
        for each in self.known:
            with suppress(psutil.NoSuchProcess):
                found += [each, *each.children(recursive=True)]
        for each in psutil.process_iter():
            with suppress(psutil.Error):
                if each.environ().get(self._variable) == self._value:
                    found.append(each)
        return [each for each in dict.fromkeys(found) if is_alive(each)]

    def kill(self) -> None:
        """By SIGKILL, so that no handler, `finally` or further line of a shell script runs. It waits for their end."""
        deadline = time.monotonic() + _DYING_SECONDS
        while found := self.alive():
            self.known = found  # A dying process no longer shows its variables.
            if time.monotonic() > deadline:
                raise CheckpointError(
                    f"The processes {first_few(str(each.pid) for each in found)} of the command have outlived SIGKILL "
                    f"for {_DYING_SECONDS:g} s. Check this machine's disks and devices."
                )
            for each in found:
                with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                    each.kill()
            time.sleep(_POLL_SECONDS)
        self._command.wait()


def leads_to_any(process: psutil.Process, others: Sequence[psutil.Process]) -> bool:
    """Whether it is one of the others, or an ancestor of one."""
    with suppress(psutil.NoSuchProcess):
        return any(each in others for each in (process, *process.children(recursive=True)))
    return False


def is_alive(process: psutil.Process) -> bool:
    """A zombie keeps its locks and ports until its last thread has ended."""
    with suppress(psutil.NoSuchProcess):
        return bool(process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1))
    return False
