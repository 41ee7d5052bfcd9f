"""The CPU that saves, a resume and `ls` take in a large run, beside an empty one: `python -m benchmarks.scale DIR`.

The model is tiny, so that the run's bookkeeping is all there is to see. The earlier checkpoints are manifests alone.
"""

import itertools
import json
import logging
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import torch
from accelerate import Accelerator
from transformers import PrinterCallback, Trainer, TrainingArguments

import accel_ckpt
from accel_ckpt import Best, CheckpointCallback, CheckpointManager
from tests.support.long_runs import add_earlier_checkpoints

from .measure import REPEATS, record

RUNS = {"empty": (0, 1), "2,000 checkpoints": (2000, 1), "100 of 1,024 ranks": (100, 1024)}
FIRST_STEP = 100_000
KEEP = {"keep_every": 10, "keep_best": Best("loss")}
"""These keep all the earlier checkpoints, while each save removes one of the job's own."""
_steps = itertools.count(FIRST_STEP + 1, 10)


class Model(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}


@contextmanager
def cpu(seconds, label, clock=time.thread_time):
    started = clock()
    yield
    seconds[label].append(clock() - started)


def new_manager(root, **options):
    accelerator, model = Accelerator(cpu=True), Model(4, 4)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    accelerator.backward(model(torch.ones(2, 4))["loss"])
    optimizer.step()
    return CheckpointManager(accelerator, root, **options)


def time_saves(seconds, title, save, wait):
    for number in range(2 * REPEATS):
        label = f"{title}, {'later' if number else 'first'} save"
        with cpu(seconds, f"{label}, all threads", time.process_time):
            with cpu(seconds, f"{label}, training thread"):
                save(next(_steps))
            wait()


def through_manager(seconds, root, background):
    manager = new_manager(root, background=background, keep_last=2, **KEEP)
    title = "manager, background" if background else "manager, blocking"
    with cpu(seconds, "resume"):
        manager.resume()
    time_saves(seconds, title, lambda step: manager.save_state(step=step, metrics={"loss": 1.0}), manager.wait)
    manager.close()


def through_callback(seconds, root):
    arguments = TrainingArguments(
        root, max_steps=1, save_strategy="no", save_total_limit=2, use_cpu=True, disable_tqdm=True, report_to=[]
    )
    callback = CheckpointCallback(background=True, **KEEP)
    trainer = Trainer(Model(4, 4), arguments, train_dataset=[{"x": torch.ones(4)}], callbacks=[callback])
    trainer.remove_callback(PrinterCallback)
    trainer.train()

    def save(step):
        trainer.state.global_step = step
        trainer._save_checkpoint(trainer.model, None)

    time_saves(seconds, "callback, not resumed, background", save, callback.wait)


def measure(folder, count, ranks):
    seconds = defaultdict(list)
    with tempfile.TemporaryDirectory(dir=folder) as work:
        root = Path(work, "run")
        with new_manager(root) as manager:
            manager.save_state(step=FIRST_STEP, metrics={"loss": 0.0})
        add_earlier_checkpoints(root / f"checkpoint-{FIRST_STEP}", range(0, 10 * count, 10), ranks)
        with cpu(seconds, "ls"):
            accel_ckpt.ls(root)
        through_manager(seconds, root, background=True)
        through_manager(seconds, root, background=False)
        through_callback(seconds, root)
    return {label: statistics.median(values) for label, values in seconds.items()}


def list_stock_run(folder, count=2000):
    """A plain Trainer's. Each state repeats the log, which gains a line with each checkpoint."""
    seconds, log = defaultdict(list), []
    with tempfile.TemporaryDirectory(dir=folder) as work:
        for step in range(10, 10 * count + 1, 10):
            (checkpoint := Path(work, f"checkpoint-{step}")).mkdir()
            for name in "config.json model.safetensors optimizer.pt rng_state.pth scheduler.pt".split():
                (checkpoint / name).touch()
            log.append(json.dumps({"loss": 1.0, "step": step}, indent=2).replace("\n", "\n    "))
            state = f'{{"global_step": {step}, "log_history": [\n    ' + ",\n    ".join(log) + "]}"
            (checkpoint / "trainer_state.json").write_text(state)
        with cpu(seconds, "ls"):
            assert len(accel_ckpt.ls(work)) == count
    print(f"\nCPU for ls of {count:,} stock checkpoints: {1000 * seconds['ls'][0]:.0f} ms")


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    logging.disable(logging.WARNING)
    measure(folder, 0, 1)  # Imports and other costs of a first call.
    list_stock_run(folder)
    results = {name: measure(folder, *size) for name, size in RUNS.items()}
    print(f"\n{'CPU by the size of the run':<64}" + "".join(f"{name:>24}" for name in RUNS))
    for label, empty in results["empty"].items():
        cells = (f"{1000 * found[label]:11.1f} ms{found[label] / empty:9.1f}x" for found in results.values())
        print(f"  {label:<62}{''.join(cells)}", flush=True)
    for name, seconds in results.items():
        record(f"scale, {name}", seconds)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
