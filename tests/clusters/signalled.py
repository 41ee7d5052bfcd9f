"""A rank that trains until it is stopped. It notes its pid, what doctor says of its launcher, and each signal."""

import json
import os
import signal
import sys
import time
from dataclasses import asdict
from pathlib import Path

import torch
from accelerate import Accelerator

from accel_ckpt import CheckpointManager
from accel_ckpt.checkup.grace import grace


def main(folder, seconds_after_sigterm):
    accelerator = Accelerator(cpu=True)
    rank = accelerator.process_index
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda number, _: (folder / f"heard {signal.Signals(number).name} {rank}").touch())
    model = torch.nn.Linear(2, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.001))
    note = {"pid": os.getpid(), "world": accelerator.num_processes, **asdict(grace())}
    with CheckpointManager(accelerator, folder / "run", timeout=60) as manager:
        (folder / f"note {rank}").write_text(json.dumps(note))
        (folder / f"note {rank}").rename(folder / f"ready {rank}")
        for step in range(3000):
            accelerator.backward(model(torch.ones(2)).sum())
            optimizer.step()
            time.sleep(0.05)
            if seconds_after_sigterm:  # The signal comes during a long step.
                while not (folder / f"heard SIGTERM {rank}").exists():
                    time.sleep(0.05)
                time.sleep(seconds_after_sigterm)
                seconds_after_sigterm = 0
            manager.save_if_due()
            (folder / f"step {step}").touch()


if __name__ == "__main__":
    main(Path(sys.argv[-2]), float(sys.argv[-1]))
