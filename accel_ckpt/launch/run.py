"""`accel-ckpt run`: becomes the command, so that its signals and its exit status are the command's own."""

import errno
import os
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from accel_ckpt.errors import UsageError, escape
from accel_ckpt.launch.options import as_variables
from accel_ckpt.launch.processes import program_of
from accel_ckpt.usage import watch_for_use

_STARTUP = str(Path(__file__).with_name("startup"))


def with_start_up_file(environment: Mapping[str, str]) -> dict[str, str]:
    """Each Python process that has these variables runs startup/sitecustomize.py."""
    others = environment["PYTHONPATH"].split(os.pathsep) if environment.get("PYTHONPATH") else []
    return {**environment, "PYTHONPATH": os.pathsep.join(dict.fromkeys([_STARTUP, *others]))}


def environment_of_command(flags: Mapping[str, str], environment: Mapping[str, str]) -> dict[str, str]:
    return with_start_up_file({**environment, **as_variables(flags, environment)})


def run(command: Sequence[str], flags: Mapping[str, str], environment: Mapping[str, str]) -> NoReturn:
    variables = environment_of_command(flags, environment)
    program = program_of(command)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the command would inherit that.
        signal.signal(number, signal.SIG_DFL)
    variables |= watch_for_use()
    try:
        os.execve(program, list(command), variables)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise UsageError(f"'{escape(command[0])}' could not be started: {error.strerror}.") from error
    os.execve("/bin/sh", ["sh", program, *command[1:]], variables)  # As a shell runs a script without a `#!` line.
