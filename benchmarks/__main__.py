"""python -m benchmarks [NAME ...] [--work DIR]: needs 24 GB of memory and 40 GB of disk."""

import argparse
import compileall
import contextlib
import subprocess
import sys
import tempfile
from pathlib import Path

from . import commands

NAMES = "convert dcp memory universal recover stored_plan merge average remote bucket".split()
NAMES += "passes training stalls scale nodes ranks moves streams restarts".split()
BENCHMARKS = {name: getattr(commands, name) for name in NAMES}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)}; default: all")
parser.add_argument("--work", type=Path, help="a folder on the disk to measure, kept for the next run")
args = parser.parse_args()

compileall.compile_dir("accel_ckpt", quiet=1)  # As an installation does.
Path("out").mkdir(exist_ok=True)
with contextlib.ExitStack() as stack:
    work = args.work or Path(stack.enter_context(tempfile.TemporaryDirectory(dir="out")))
    ram = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
    for name in args.names or BENCHMARKS:
        BENCHMARKS[name](work.resolve(), ram)
if not args.names:
    subprocess.run([sys.executable, "-m", "benchmarks.chart"], check=True)
