"""Saves and loads in a live job, beside stock. Run as a script, for one size."""

import os
import pickle
import shutil
import statistics
import sys
import threading
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import psutil
import torch
import torch.distributed as dist

from accel_ckpt import CheckpointManager
from accel_ckpt.training import restorer
from accel_ckpt.training.cluster.link import Link
from accel_ckpt.training.frontends.base import Frontend
from accel_ckpt.training.load import prove
from accel_ckpt.training.save.coverage import Coverage
from tests.support.jobs import Job, deepspeed_config
from tests.support.ranks import run_ranks

from .measure import REPEATS, record
from .workloads import BUCKETS, llama, trained_job


def barrier():
    if dist.is_initialized():
        dist.barrier()


class Stopwatch:
    """Times from one barrier to the next, so that the slowest rank counts."""

    def __init__(self):
        self.seconds, self.extra_memory = defaultdict(list), defaultdict(int)

    @contextmanager
    def __call__(self, name):
        barrier()
        started = time.perf_counter()
        yield
        barrier()
        self.seconds[name].append(time.perf_counter() - started)

    @contextmanager
    def inside(self, name, *functions):
        """This rank's time in some of the product's own functions, each given as its owner and its name."""
        self.seconds[name].append(0)

        def timed(function):
            def call(*arguments):
                started, result = time.perf_counter(), function(*arguments)
                self.seconds[name][-1] += time.perf_counter() - started
                return result

            return call

        with ExitStack() as stack:
            for owner, attribute in functions:
                stack.enter_context(mock.patch.object(owner, attribute, timed(getattr(owner, attribute))))
            yield

    def medians(self):
        return {name: statistics.median(times) for name, times in self.seconds.items()}


def resident():
    return psutil.Process().memory_info().rss / 2**20


@contextmanager
def peak_growth(into, name):
    before, done, peak = resident(), threading.Event(), [0.0]

    def watch():
        while not done.wait(0.005):
            peak[0] = max(peak[0], resident())

    (watcher := threading.Thread(target=watch)).start()
    yield
    done.set()
    watcher.join()
    into[name] = max(peak[0], resident()) - before


def clear(folder):
    barrier()
    if not dist.is_initialized() or dist.get_rank() == 0:
        shutil.rmtree(folder, ignore_errors=True)
        os.sync()
    barrier()


def blocking(size, folder):
    job, watch, memory = trained_job(size), Stopwatch(), {}
    bare, whole = CheckpointManager(job.accelerator, unsharded=False), CheckpointManager(job.accelerator)
    with peak_growth(memory, "blocking save"):
        whole.save_state(folder)
    for _ in range(REPEATS):
        clear(folder)
        with watch("stock save + sync"):
            with watch("stock save"):
                job.accelerator.save_state(folder)
            os.sync()
        with watch("stock gather"):
            gathered = job.model._zero3_consolidated_16bit_state_dict()
            if job.rank == 0:
                job.module.save_pretrained(folder / "gathered", state_dict=gathered)
                os.sync()
            del gathered
        clear(folder)
        with watch("ours with the unsharded copy"):
            whole.save_state(folder)
        clear(folder)
        coverage = [(Coverage, step) for step in ("take_stock", "measure", "record")]
        with watch("ours, no copy"), watch.inside("of which coverage and digests", *coverage):
            bare.save_state(folder)
    for _ in range(REPEATS):
        with watch("stock load"):
            job.accelerator.load_state(folder)
        proof = (Frontend, "take_stock"), (restorer, "load_rest"), (prove, "measure"), (prove, "_judge")
        with watch("checked load"), watch.inside("of which the proof", *proof):
            bare.load_state(folder)
    return watch.medians(), memory


def other_ranks(size, folder):
    job, watch = trained_job(size), Stopwatch()
    for _ in range(REPEATS):
        with watch("checked load of 2 ranks on 3"):
            CheckpointManager(job.accelerator).load_state(folder)
    return watch.medians(), {}


def steady_state(size, folder):
    job, watch, memory = trained_job(size), Stopwatch(), {}
    with CheckpointManager(job.accelerator, folder, background=True, keep_last=1) as manager:
        for number in range(50):
            manager.save_state(step=number)
            manager.wait()
            if number == 4:
                early = resident()
        memory["growth from save 5 to 50"] = resident() - early
        barrier()
        started = time.perf_counter()
        for _ in range(2000):
            job.model.global_steps += 1  # As if a step had been taken, so that the ranks must agree.
            manager.save_if_due()
        watch.seconds["save_if_due, nothing due"].append((time.perf_counter() - started) / 2000)
    clear(folder)
    return watch.medians(), memory


def two_nodes(size, folder):
    """Each rank has a folder of its own. Also counts what one save sends to rank 0."""
    job, watch = trained_job(size), Stopwatch()
    own = folder / f"node-{job.rank}" / "checkpoint"
    bare, whole = CheckpointManager(job.accelerator, unsharded=False), CheckpointManager(job.accelerator)
    bare.save_state(own)
    for name, manager in (("node-local save with the copy", whole), ("node-local save, no copy", bare)) * 2:
        clear(folder)
        with watch(name):
            manager.save_state(own)
    clear(folder)
    with mock.patch.object(Link, "pack", autospec=True, side_effect=Link.pack) as counted:
        bare.save_state(folder / "shared")
        sent = [len(pickle.dumps(call.args[1])) for call in counted.call_args_list]
    clear(folder)
    counts = [None, None]
    dist.all_gather_object(counts, {"meetings in a save": len(sent), "bytes that a rank sends to them": sum(sent)})
    return watch.medians(), counts[1]


def new_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file() and path.stat().st_nlink == 1)


def frozen(size, folder):
    import deepspeed
    import peft

    torch.manual_seed(0)
    job = Job("zero3", model=peft.get_peft_model(llama(size), peft.LoraConfig(r=16)), config=BUCKETS)
    job.train(1)
    teacher = deepspeed.initialize(model=llama(size), config=deepspeed_config(3, **BUCKETS))[0]
    CheckpointManager(job.accelerator, frozen="skip").save_state(lora := folder / "lora")
    manager = CheckpointManager(job.accelerator, models={"teacher": teacher}, frozen={"model": "skip"})
    manager.save_state(folder / "first")
    whole = new_bytes(folder / "first/pytorch_model_1")
    barrier()
    manager.save_state(folder / "second")
    third = manager.save_state(folder / "third")
    ratios = {
        "third save of a teacher, new bytes over its size": (
            new_bytes(third / "pytorch_model_1") + new_bytes(third / "model_info/teacher")
        )
        / whole,
        "LoRA checkpoint over its adapter": (
            new_bytes(lora) / (lora / "unsharded/model/adapter_model.safetensors").stat().st_size
        ),
    }
    clear(folder)
    return {}, ratios


if __name__ == "__main__":
    size, folder = sys.argv[1], Path(sys.argv[2])
    parts = {"blocking": 2, "other_ranks": 3, "frozen" if size == "400M" else "steady_state": 2}
    print(f"\nSaving and loading the {size} Llama, ZeRO-3")
    for part in sys.argv[3:] or parts:
        seconds, others = run_ranks(globals()[part], parts.get(part, 2), size, folder, deadline=1800)[0]
        for name, value in seconds.items():
            print(f"  {name:<52}{value:10.4f} s", flush=True)
        for name, value in others.items():
            print(f"  {name:<52}{value:10.4f}{'' if part in ('frozen', 'two_nodes') else ' MiB'}", flush=True)
        record(size, seconds)
