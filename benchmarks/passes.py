"""Saves and loads on a RAM disk, where only the CPU counts. Run as a script, with a folder there."""

import os
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed.checkpoint as dcp
import torch_checkpointing
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from accel_ckpt import CheckpointManager
from tests.support import jobs
from tests.support.jobs import new_accelerator
from tests.support.ranks import run_ranks
from tests.support.trainers import new_trainer

from .measure import REPEATS, record
from .training import Stopwatch, clear, peak_growth
from .workloads import llama, trained_job

SHAPES = {
    "1.7 GB": [(2048, 1024)] * 68,
    "4,000 small parameters": [(16, 256)] * 4000,
    "mixed sizes": [(32000, 512), *[(1408, 512), (512,), (512, 512), (7, 33)] * 40],
}


class Layer(torch.nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(shape))


def trained(shapes):
    accelerator = new_accelerator("single")
    blocks = (map(Layer, shapes[start : start + 64]) for start in range(0, len(shapes), 64))
    model = torch.nn.ModuleList(map(torch.nn.ModuleList, blocks))
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    return accelerator, model, optimizer


def side_by_side(shape, folder):
    accelerator, model, optimizer = trained(SHAPES[shape])
    watch, memory, cores = Stopwatch(), {}, len(os.sched_getaffinity(0))
    blocking = CheckpointManager(accelerator, unsharded=False)

    def as_dcp_takes_it():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer.optimizer), strict=True))

    def save_with_dcp():
        dcp.save(as_dcp_takes_it(), storage_writer=dcp.FileSystemWriter(folder, thread_count=cores))

    def load_with_dcp():
        dcp.load(state := as_dcp_takes_it(), checkpoint_id=folder)
        set_state_dict(model, optimizer.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])

    other = torch_checkpointing.CheckpointManager.Config.with_sync_save().build()

    def state_dicts():
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

    peers = {
        "torch-checkpointing": (
            lambda: other.save(str(folder), state_dicts()),
            lambda: other.load(str(folder), into=state_dicts()),
        ),
        "ours": (lambda: blocking.save_state(folder), lambda: blocking.load_state(folder)),
        "stock": (lambda: accelerator.save_state(folder), lambda: accelerator.load_state(folder)),
    }
    if len(SHAPES[shape]) < 1000:  # With more, its planning takes minutes.
        peers["DCP"] = save_with_dcp, load_with_dcp
    with peak_growth(memory, "extra memory of the first save"):
        blocking.save_state(folder)
    for _ in range(REPEATS):
        for name, (save, load) in peers.items():
            clear(folder)
            with watch(f"save, {name}"):
                save()
            with watch(f"load, {name}"):
                load()
    with CheckpointManager(accelerator, unsharded=False, background=True) as background:
        for _ in range(REPEATS):
            clear(folder)
            with watch("background stall"):
                background.save_state(folder)
            background.wait()
    clear(folder)
    return dict(sorted(watch.medians().items())), memory


def on_two_ranks(backend, folder):
    job, watch = trained_job("40M", backend), Stopwatch()
    peers = {"ours": CheckpointManager(job.accelerator, unsharded=False), "stock": job.accelerator}
    for _ in range(REPEATS):
        for name, peer in peers.items():
            clear(folder)
            with watch(f"save, {name}"):
                peer.save_state(str(folder))
            with watch(f"load, {name}"):
                peer.load_state(str(folder))
    clear(folder)
    return dict(sorted(watch.medians().items())), {}


def under_trainer(backend, folder):
    trainer_of, watch = partial(new_trainer, backend, folder, max_steps=1, save_strategy="no"), Stopwatch()
    with mock.patch.object(jobs, "new_model", lambda _: llama("40M")):
        trainers = {"ours": trainer_of(callback={}), "stock": trainer_of(callback=None)}
    for trainer in trainers.values():
        trainer.train()
    for _ in range(REPEATS):
        for name, trainer in trainers.items():
            clear(folder)
            with watch(f"save, {name}"):
                trainer._save_checkpoint(trainer.model, None)
    clear(folder)
    return watch.medians(), {}


RUNS = {shape: (side_by_side, 1, shape) for shape in SHAPES}
RUNS |= {f"40M, {backend}": (on_two_ranks, 2, backend) for backend in ("ddp", "zero2", "zero3", "fsdp", "fsdp1")}
RUNS["40M, Trainer"] = (under_trainer, 1, "single")

if __name__ == "__main__":
    for title in sys.argv[2:] or RUNS:
        print(f"\nWith AdamW on a RAM disk: {title}")
        seconds, memory = run_ranks(*RUNS[title], Path(sys.argv[1]), deadline=900)[0]
        for unit, values in (("s", seconds), ("MiB", memory)):
            for name, value in values.items():
                print(f"  {name:<52}{value:10.4f} {unit}", flush=True)
        record(title, seconds)
