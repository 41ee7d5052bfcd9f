"""Which processes a rehearsal takes for the real job."""

import os
import subprocess
import sys
import time

import psutil
import pytest

from accel_ckpt.rehearsal.starts import StartFailed, _require_reached

LAUNCHER = """
import mmap, os, sys
library = open(sys.argv[1], "rb")
mapped = mmap.mmap(library.fileno(), 0, prot=mmap.PROT_READ)
if os.fork() == 0:
    print(os.getpid(), flush=True)
    input()
    os.execvp("cat", ["cat"])
os.wait()
"""


class Events(dict):
    """Its second reading, which is for the launcher's fork, lasts until that has become another program."""

    def __init__(self, launcher, fork, reached):
        super().__init__(reached=[{"pid": pid} for pid in reached])
        self.launcher, self.fork, self.readings = launcher, fork, 0

    def read_on(self):
        self.readings += 1
        if self.readings == 2:
            os.write(self.launcher.stdin.fileno(), b"\n")
            while self.fork.cmdline() != ["cat"]:
                time.sleep(0.01)


def test_a_rank_that_is_just_being_started_is_not_the_real_job(tmp_path):
    library = tmp_path / "libtorch.so"
    library.write_bytes(b"mapped")
    line = [sys.executable, "-c", LAUNCHER, library]
    with psutil.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as launcher:
        fork = psutil.Process(int(launcher.stdout.readline()))
        _require_reached(launcher, Events(launcher, fork, reached=[launcher.pid]))
        assert fork.cmdline() == ["cat"]
        with pytest.raises(StartFailed, match="runs without the rehearsal"):
            _require_reached(launcher, Events(launcher, fork, reached=[]))
