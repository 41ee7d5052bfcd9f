"""The time that one Trainer job loses to seeded kills and hangs: under `run --restarts`, and under torchrun's own."""

import argparse
import compileall
import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from accel_ckpt.location import LocalPath
from accel_ckpt.store import journal

from .measure import ACCEL_CKPT

TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]
VARIABLES = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu"}
NO_TIMEOUT = 1800


@dataclass
class Outcome:
    began: float
    seconds: float
    events: list
    journal: list

    def times(self, event):
        return [at for kind, _, at in self.events if kind == event]

    @property
    def training(self):
        return self.times("step")[-1] - self.times("step")[0]

    @property
    def autosaves(self):
        return sum(event["event"] == "autosave" for event in self.journal)

    @property
    def stalled(self):
        """The seconds for which training stood still for saves, before the last step."""
        last_step = self.times("step")[-1]
        return max((event.get("saving", 0) for event in self.journal if event["time"] < last_step), default=0)

    @property
    def weights(self):
        return next(value for kind, value, _ in self.events if kind == "weights")


def run_job(work, launcher, **plan):
    """Only the run is in `work`, so that slow storage does not hold up the notes and the log."""
    with tempfile.TemporaryDirectory() as notes, tempfile.TemporaryDirectory(dir=work) as storage:
        return run_in(Path(notes), Path(storage, "run"), launcher, plan)


def run_in(folder, run, launcher, plan):
    (folder / "plan.json").write_text(json.dumps(plan | {"run": str(run)}))
    os.sync()
    line = [*map(str, launcher), "-m", "benchmarks.faulty_job", str(folder)]
    with (folder / "log").open("w") as log:
        began = time.time()
        status = subprocess.call(line, env=os.environ | VARIABLES, stdout=log, stderr=log)
        seconds = time.time() - began
    assert status == 0, f"{line} failed:\n{(folder / 'log').read_text()[-6000:]}"
    assert len(list(folder.glob("fault *"))) == len(plan["faults"])
    events = [json.loads(row) for row in (folder / "events").read_text().splitlines()]
    return Outcome(began, seconds, events, journal.read(LocalPath(run)))


def schedule(steps, count, seed):
    """By step: kills and hangs in turn, each of a random rank."""
    draw = random.Random(seed)
    at = sorted(draw.sample(range(2, steps), count))
    return {step: (("kill", "hang")[number % 2], draw.randrange(2)) for number, step in enumerate(at)}


def compare(work, ram, backend, steps, faults):
    job = {"backend": backend, "steps": steps}
    calm = job | {"faults": {}, "save_steps": steps, "timeout": NO_TIMEOUT}
    unbroken = run_job(work, TORCHRUN, **calm)
    longest_step = max(later - earlier for earlier, later in pairwise(unbroken.times("step")))
    save = unbroken.times("save")[-1] - unbroken.times("step")[-1]
    between_faults = unbroken.training / len(faults)
    # Young's formula gives the best interval. Each limit is just above the longest silence that it must sit out.
    save_steps = max(1, round(math.sqrt(2 * save * between_faults) / (unbroken.training / (steps - 1))))
    timeout, hang_after = math.ceil(1.25 * save + 2 * longest_step), math.ceil(2 * longest_step)
    print(f"\n{backend}, {steps} steps, faults by step and rank: {faults}")
    print(f"  unbroken: {unbroken.seconds:.1f} s, of which {unbroken.times('step')[0] - unbroken.began:.1f} s", end="")
    print(f" until the first step, {unbroken.training:.1f} s of training and {save:.1f} s for a save")
    print(f"  a save every {save_steps} steps, a group timeout of {timeout} s, --hang-after {hang_after}", flush=True)

    ours = [ACCEL_CKPT, "run", "--restarts", len(faults), "--background", "--autosave", ram]
    guarded = run_job(work, [*ours, "--", *TORCHRUN], **calm)
    print(f"  no fault, with --restarts and --autosave: {guarded.training:.1f} s of training", end="")
    print(f", {guarded.training / unbroken.training - 1:+.1%}; {guarded.autosaves} autosaves held it up for", end="")
    print(f" {guarded.stalled / guarded.training:.1%}", flush=True)

    job |= {"faults": faults, "save_steps": save_steps}
    launchers = {
        "accel-ckpt run --restarts": ([*ours, "--hang-after", hang_after, "--", *TORCHRUN], NO_TIMEOUT),
        "torchrun --max-restarts": ([*TORCHRUN, f"--max-restarts={2 * len(faults)}"], timeout),
    }
    for name, (launcher, limit) in launchers.items():
        outcome = run_job(work, launcher, timeout=limit, **job)
        redone, is_exact = len(outcome.times("step")) - steps, outcome.weights == unbroken.weights
        print(f"  {name:<28}lost {outcome.seconds - unbroken.seconds:6.1f} s, {redone:3} steps redone,", end="")
        print(f" {outcome.autosaves} autosaves,", end="")
        print(f" {'the' if is_exact else 'NOT the'} unbroken run's weights", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--backends", nargs="+", choices=["ddp", "zero3", "fsdp"], default=["ddp", "zero3", "fsdp"])
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--faults", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    compileall.compile_dir("accel_ckpt", quiet=1)  # As an installation does.
    args.work.mkdir(parents=True, exist_ok=True)
    for backend in args.backends:
        with tempfile.TemporaryDirectory(dir="/dev/shm") as ram:
            compare(args.work.resolve(), ram, backend, args.steps, schedule(args.steps, args.faults, args.seed))
