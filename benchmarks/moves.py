"""Resuming in another parallel layout, beside a load of the job's own. Run as a script, for one size."""

import sys
from pathlib import Path

from accel_ckpt import CheckpointManager
from tests.support.jobs import Job, seed_everything
from tests.support.ranks import run_ranks

from .measure import REPEATS, record
from .training import Stopwatch, clear, peak_growth
from .workloads import BUCKETS, llama

# In float32, which is what FSDP2 holds its shards in.
LAYOUTS = {
    "AutoTP": ("zero1", {"bf16": False, "tensor_parallel": {"autotp_size": 2}}),
    "ZeRO-3": ("zero3", {"bf16": False, **BUCKETS}),
    "FSDP2": ("fsdp", None),
}


def take_over(size, folder, name, source):
    backend, config = LAYOUTS[name]
    job, watch, memory = Job(backend, model=llama(size), config=config), Stopwatch(), {}
    manager = CheckpointManager(job.accelerator, unsharded=False)
    if source is None:
        seed_everything(0)  # Tensor-parallel ranks take the same batch.
        job.train(1)
    else:
        manager.load_state(folder / source)
    manager.save_state(folder / name)
    for _ in range(REPEATS):
        with watch(f"{name} into {name}"):
            manager.load_state(folder / name)
        if source:
            with peak_growth(memory, f"extra memory of a rank, {source} into {name}"), watch(f"{source} into {name}"):
                manager.load_state(folder / source)
    if source:
        clear(folder / source)
    if name == list(LAYOUTS)[-1]:
        clear(folder)
    return watch.medians(), memory


if __name__ == "__main__":
    size, folder = sys.argv[1], Path(sys.argv[2])
    print(f"\nResuming the {size} Llama in another layout, on two ranks")
    for name, source in zip(LAYOUTS, [None, *LAYOUTS], strict=False):
        seconds, memory = run_ranks(take_over, 2, size, folder, name, source, deadline=1800)[0]
        for unit, values in (("s", seconds), ("MiB", memory)):
            for label, value in values.items():
                print(f"  {label:<52}{value:10.2f} {unit}", flush=True)
        record(f"moves {size}", seconds)
