"""The command line, run in this process."""

import contextlib
import io
from dataclasses import dataclass
from unittest import mock

from accel_ckpt.cli import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def text(self):
        return self.out + self.err


def command(*arguments):
    out, err = io.StringIO(), io.StringIO()
    argv = mock.patch("sys.argv", ["accel-ckpt", *map(str, arguments)])
    with argv, contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            main()
        except SystemExit as stop:
            return Outcome(stop.code or 0, out.getvalue(), err.getvalue())
    raise AssertionError("the command did not exit")
