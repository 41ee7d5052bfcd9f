"""What a background save costs training, beside a plain copy and DCP's async_save. Run as a script, for one size."""

import os
import sys
import time
from pathlib import Path

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

from accel_ckpt import CheckpointManager
from accel_ckpt.training.staging import guard
from tests.support.jobs import Job
from tests.support.ranks import run_ranks

from .measure import REPEATS, record
from .training import Stopwatch, clear, peak_growth
from .workloads import BUCKETS, llama, trained_job


def state_tensors(job):
    states = job.model.optimizer.optimizer.state
    return [t.detach() for flat, state in states.items() for t in (flat, state["exp_avg"], state["exp_avg_sq"])]


def dcp_saver(job, folder):
    """At its best: with a stager that keeps its buffers. It is given a few flat tensors, and no model."""
    stager = DefaultStager(StagingOptions(False, False, False, False))
    group = dist.new_group()  # Its thread's collectives must not cross the stopwatch's, or training's.
    state = {f"{job.rank}.{number}": tensor for number, tensor in enumerate(state_tensors(job))}

    def save():
        return dcp.async_save(state, checkpoint_id=folder, async_stager=stager, process_group=group)

    save().result()
    return save


def time_dcp(job, folder, watch):
    save = dcp_saver(job, folder)
    for _ in range(REPEATS):
        clear(folder)
        with watch("DCP async_save until durable"):
            with watch("DCP async_save stall"):
                future = save()
            future.result()
    clear(folder)


def background(size, folder):
    job, watch, memory = Job("zero3", model=llama(size), config=BUCKETS), Stopwatch(), {}
    manager = CheckpointManager(job.accelerator, background=True, unsharded=False)
    job.train(1)
    memory["one rank's state"] = sum(tensor.nbytes for tensor in state_tensors(job)) / 2**20
    clear(folder)
    with peak_growth(memory, "first background save, beyond the warmed buffers"):
        with watch("first background stall"):
            manager.save_state(folder)
        manager.wait()
    pairs = [(tensor.clone(), tensor) for tensor in state_tensors(job)]
    for _ in range(REPEATS):
        clear(folder)
        with watch("plain copy"):
            for buffer, tensor in pairs:
                buffer.copy_(tensor)
        with watch("background save until durable"):
            with watch("background stall"):
                manager.save_state(folder)
            manager.wait()
        clear(folder)
        with watch("plain write until durable"):
            folder.mkdir(parents=True, exist_ok=True)
            with open(folder / str(job.rank), "wb", buffering=0) as file:
                for buffer, _ in pairs:
                    file.write(buffer.numpy())
                os.fsync(file.fileno())
    del pairs, buffer, manager
    time_dcp(job, folder, watch)
    return watch.medians(), memory


def overlap(size, folder):
    """On one rank, so that a core is free for the copy, as one is beside a GPU."""
    job, watch = Job("zero3", model=llama(size), config=BUCKETS), Stopwatch()
    manager = CheckpointManager(job.accelerator, background="overlap", unsharded=False)
    job.train(1)
    for _ in range(REPEATS):
        clear(folder)
        with watch("overlapped call"):
            manager.save_state(folder)
        with watch.inside("wait at the next step", (guard, "lift")):
            job.train(1)
        manager.wait()
    del manager
    time_dcp(job, folder, watch)
    seconds = watch.medians()
    stall = seconds["overlapped call"] + seconds["wait at the next step"]
    return {f"one rank: {name}": value for name, value in ({"overlapped stall": stall} | seconds).items()}, {}


def lost_time(size, folder):
    """Three steps with a save before them, less three steps alone. It includes what the writer takes from training."""
    job, watch = trained_job(size), Stopwatch()
    modes = {"blocking": False, "background": True, "overlap": "overlap"}
    managers = {name: CheckpointManager(job.accelerator, background=mode) for name, mode in modes.items()}
    save_with_dcp = dcp_saver(job, folder)

    def ours(manager):
        manager.save_state(folder)
        return manager.wait

    savers = {"no save": lambda: time.time, "stock": lambda: job.accelerator.save_state(folder) and time.time}
    savers |= {"DCP async_save": lambda: save_with_dcp().result}
    savers |= {name: lambda manager=manager: ours(manager) for name, manager in managers.items()}
    for _ in range(REPEATS):
        for name, save in savers.items():
            clear(folder)
            with watch(name):
                wait = save()
                job.train(3)
                wait()
    clear(folder)
    seconds = watch.medians()
    alone = seconds.pop("no save")
    return {"three steps": alone} | {f"time lost, {name}": value - alone for name, value in seconds.items()}, {}


if __name__ == "__main__":
    size, folder = sys.argv[1], Path(sys.argv[2])
    parts = {"background": 2, "overlap" if size == "400M" else "lost_time": 1}
    print(f"\nBackground saves of the {size} Llama, ZeRO-3")
    for part in sys.argv[3:] or parts:
        seconds, memory = run_ranks(globals()[part], parts.get(part, 1), size, folder, deadline=1800)[0]
        for unit, values in (("s", seconds), ("MiB", memory)):
            for name, value in values.items():
                print(f"  {name:<52}{value:10.4f} {unit}", flush=True)
        record(size, seconds)
