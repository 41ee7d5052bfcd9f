"""Resuming early and late in a stream of Parquet files. Run as a script, with a folder."""

import gc
import shutil
import statistics
import sys
import time
from pathlib import Path

import datasets
import numpy as np
import pyarrow
import pyarrow.parquet
import torch

from accel_ckpt import CheckpointManager
from tests.support.jobs import Job
from tests.support.ranks import run_ranks

from .measure import REPEATS, record

FILES, ROWS, TOKENS, BATCH = 30, 7_300, 32, 2
EARLY, LATE = 100, 100_000


def write_files(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(FILES):
        tokens = np.random.default_rng(number).integers(30_000, size=(ROWS, TOKENS))
        table = pyarrow.table({"input_ids": list(tokens)})
        pyarrow.parquet.write_table(table, folder / f"{number:02}.parquet", row_group_size=1000)


def collate(rows):
    return torch.tensor([row["input_ids"] for row in rows])


def measure(folder, is_shuffled):
    job = Job("single")
    manager = CheckpointManager(job.accelerator, unsharded=False)

    def new_loader():
        files = sorted(map(str, folder.glob("*.parquet")))
        stream = datasets.IterableDataset.from_parquet(files, cache_dir=str(folder / "cache"))
        stream = stream.shuffle(seed=0) if is_shuffled else stream
        return job.accelerator.prepare(torch.utils.data.DataLoader(stream, BATCH, collate_fn=collate))

    following, loader = {}, new_loader()
    started = time.perf_counter()
    for count, batch in enumerate(manager.batches(loader), 1):
        if count in (EARLY, LATE):
            manager.save_state(folder / str(count))
        if count - 1 in (EARLY, LATE):
            following[count - 1] = batch
        if count > LATE:
            break
    seconds = {f"reading up to batch {LATE:,}": time.perf_counter() - started}
    times = {count: [] for count in following}
    for _ in range(REPEATS):
        for count, wanted in following.items():
            loader = new_loader()
            gc.collect()  # `datasets` sleeps for seconds when the last loop's iterator goes.
            started = time.perf_counter()
            manager.load_state(folder / str(count))
            batches = manager.batches(loader)
            batch = next(batches)
            times[count].append(time.perf_counter() - started)
            batches.close()
            assert torch.equal(batch, wanted)
    return seconds | {f"resuming at batch {count:,}": statistics.median(each) for count, each in times.items()}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    write_files(folder)
    for name in sys.argv[2:] or ("plain", "shuffled"):
        print(f"\nA {name} stream: from the load to the first batch")
        seconds = run_ranks(measure, 1, folder, name == "shuffled", deadline=1800)[0]
        for label, value in seconds.items():
            print(f"  {label:<52}{value:10.3f} s", flush=True)
        record(f"streams {name}", seconds)
    shutil.rmtree(folder)
