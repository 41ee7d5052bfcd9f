"""One node's only rank. In the first attempt it saves, leaves a failed meeting in the store, and node b dies."""

import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch
from accelerate import Accelerator

from accel_ckpt import CheckpointError, CheckpointManager


def main(folder, node):
    is_first = not (folder / f"started {node}").exists()
    (folder / f"started {node}").touch()
    accelerator = Accelerator(cpu=True)
    assert accelerator.num_processes == 2
    model = torch.nn.Linear(2, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
    if accelerator.is_main_process and not is_first:
        time.sleep(1)  # The other rank meets the first attempt's keys.
    with CheckpointManager(accelerator, folder / "run", every_steps=2, timeout=20) as manager:
        progress = manager.resume()
        loaded = model.module.weight.tolist()
        for _ in range(2):
            accelerator.backward(model(torch.ones(2)).sum())
            optimizer.step()
            manager.save_if_due()
        manager.save_state(folder / "all")
    result = {"step": progress and progress.step, "loaded": loaded, "last": model.module.weight.tolist()}
    result["restarts"] = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    (folder / f"{'first' if is_first else 'second'} {node}").write_text(json.dumps(result))
    accelerator.wait_for_everyone()
    if is_first and node == "b":
        with suppress(CheckpointError):
            CheckpointManager(accelerator, folder / "run", timeout=1).resume()
        os._exit(1)
    time.sleep(600 * is_first)  # As a rank does that waits in NCCL, until its agent restarts it.


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
