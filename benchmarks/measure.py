"""Timing whole processes, and printing the results."""

import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

BIN = Path(sys.executable).parent
ACCEL_CKPT = BIN / "accel-ckpt"
RESULTS = Path("out/benchmarks.json")
REPEATS = int(os.environ.get("BENCH_REPEATS", 3))


@dataclass
class Cost:
    seconds: float
    mebibytes: float


def run_once(command, flush=False, open_files=None):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (open_files, open_files))

    with tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=log, stderr=log, preexec_fn=limit if open_files else None)
        _, status, usage = os.wait4(process.pid, 0)
        if flush:
            os.sync()
        seconds = time.perf_counter() - started
        log.seek(0)
        assert status == 0, f"{command} failed:\n{log.read().decode()[-3000:]}"
    return Cost(seconds, usage.ru_maxrss / 1024)


def side_by_side(commands, output, repeats=REPEATS, **options):
    """Medians of commands that take turns, each writing to a fresh `output`."""
    costs = {name: [] for name in commands}
    for _ in range(repeats):
        for name, command in commands.items():
            shutil.rmtree(output, ignore_errors=True)
            os.sync()
            costs[name].append(run_once(command, **options))
    shutil.rmtree(output, ignore_errors=True)
    return {
        name: Cost(statistics.median(c.seconds for c in runs), max(c.mebibytes for c in runs))
        for name, runs in costs.items()
    }


def report(title, costs):
    """The first is ours, and each ratio is a peer's time over it."""
    ours = next(iter(costs.values()))
    print(f"\n{title}")
    for name, cost in costs.items():
        print(
            f"  {name:<42}{cost.seconds:8.2f} s{cost.mebibytes:8.0f} MiB{cost.seconds / ours.seconds:8.2f}x", flush=True
        )
    record(title, {name: cost.seconds for name, cost in costs.items()})


def recorded():
    return json.loads(RESULTS.read_text()) if RESULTS.exists() else {}


def record(title, seconds):
    """For the chart."""
    results = recorded()
    RESULTS.parent.mkdir(exist_ok=True)
    RESULTS.write_text(json.dumps(results | {title: results.get(title, {}) | seconds}, indent=1))
