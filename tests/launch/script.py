"""A script that knows nothing of accel_ckpt, and resumes from its highest checkpoint as most do."""

import os
import signal
import sys
import threading
from pathlib import Path

import torch
from accelerate import Accelerator

_trained = []
"""Dropping a DDP model just after its last collective can deadlock in gloo's destructor, also without accel_ckpt."""


def train(output, die_at=None):
    accelerator = Accelerator(cpu=True, project_dir=output)
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 4)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.1))
    torch.manual_seed(accelerator.process_index + 1)
    if start := max((int(folder.name.split("-")[1]) for folder in Path(output).glob("checkpoint-*")), default=0):
        accelerator.load_state(f"{output}/checkpoint-{start}")
    for step in range(start + 1, 7):
        accelerator.backward(model(torch.randn(2, 4)).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        if step == die_at:
            die_at_a_write_into(f"checkpoint-{step}")
        if step % 2 == 0:
            accelerator.save_state(f"{output}/checkpoint-{step}")
    weights = accelerator.unwrap_model(model).weight.tolist()
    _trained.append(model)
    accelerator.end_training()
    return accelerator.num_processes, start, weights


def die_at_a_write_into(name, pwrite=os.pwrite):
    def write(descriptor, *rest):
        if name in os.readlink(f"/proc/self/fd/{descriptor}") and threading.current_thread().name == "accel_ckpt save":
            os.kill(os.getpid(), signal.SIGKILL)
        return pwrite(descriptor, *rest)

    os.pwrite = write


if __name__ == "__main__":
    print("RESULT", train(sys.argv[1]), flush=True)
