"""State that stock resumes, and that the checks around a save and a load must therefore let through."""

import re

import numpy as np
import pytest
import torch
from torch import nn

from accel_ckpt import CheckpointManager
from tests.support import jobs
from tests.support.ranks import logged, run_ranks


class Plain(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)


class OddBuffers(Plain):
    def __init__(self):
        super().__init__()
        self.register_buffer("column", torch.randn(1, 3)[:, 0])
        self.register_buffer("mean", torch.tensor(0.0))

    def forward(self, inputs):
        self.mean = self.mean + inputs.mean().reshape(1)
        return super().forward(inputs) + self.column + self.mean


class SavesInHalf(Plain):
    def state_dict(self, *given, **options):
        return {name: tensor.half() for name, tensor in super().state_dict(*given, **options).items()}


class History(Plain):
    def __init__(self):
        super().__init__()
        self.calls = []

    def forward(self, inputs):
        self.calls.append(1)
        return super().forward(inputs) / len(self.calls)

    def get_extra_state(self):
        return torch.tensor(self.calls)

    def set_extra_state(self, state):
        self.calls.extend(state.tolist())


class DropsScratch(torch.optim.AdamW):
    def step(self, closure=None):
        super().step(closure)
        for parameter, slots in self.state.items():
            slots["scratch"] = 2 * parameter.detach()

    def load_state_dict(self, state):
        super().load_state_dict(state)
        for slots in self.state.values():
            del slots["scratch"]


class Decay(torch.optim.lr_scheduler.LRScheduler):
    def get_lr(self):
        return [rate / (1 + self.last_epoch) for rate in self.base_lrs]


class RestoresByStepping(Decay):
    def load_state_dict(self, state):
        self.last_epoch = state["last_epoch"] - 1
        self.step()


class Odds:
    def __init__(self):
        self.state = {"pattern": re.compile("a+"), "array": np.random.rand(4, 6)[:, ::2]}
        self.state |= {"conjugate": torch.randn(3, dtype=torch.cfloat).conj(), "itself": self.state}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


CASES = {
    "odd buffers": {"model": OddBuffers},
    "saved in half": {"model": SavesInHalf},
    "saved in half, with a hook": {"model": SavesInHalf, "hook": lambda *_: None},
    "extra state that adds up": {"model": History},
    "own optimizer loader": {"optimizer": DropsScratch, "warns": True},
    "own scheduler loader": {"scheduler": RestoresByStepping, "warns": True},
    "odd registered object": {"registered": Odds},
    "NAdam, saved by stock": {"optimizer": torch.optim.NAdam, "by_stock": True},
    "ASGD, saved by stock": {"optimizer": torch.optim.ASGD, "by_stock": True},
}


def train(name, backend, folder, is_resuming):
    case, accelerator = CASES[name], jobs.new_accelerator(backend, {"bf16": False})
    jobs.seed_everything(int(is_resuming))
    model = case.get("model", Plain)()
    optimizer = case.get("optimizer", torch.optim.AdamW)(model.parameters(), lr=0.05)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, case.get("scheduler", Decay)(optimizer))
    if "hook" in case:
        accelerator.register_save_state_pre_hook(case["hook"])
    if "registered" in case:
        accelerator.register_for_checkpointing(case["registered"]())

    def step():
        accelerator.backward(loss := model(torch.randn(2, 4)).square().mean())
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        return loss.item()

    if is_resuming:
        CheckpointManager(accelerator).load_state(folder, load_kwargs={"weights_only": False})
    else:
        step(), step()
        (accelerator if case.get("by_stock") else CheckpointManager(accelerator)).save_state(str(folder))
    return [step() for _ in range(3)], logged


@pytest.mark.parametrize(("name", "backend"), [*((n, "single") for n in CASES), ("NAdam, saved by stock", "zero2")])
def test_it_resumes_as_the_saving_job_went_on(tmp_path, name, backend):
    world = 1 if backend == "single" else 2
    expected, _ = run_ranks(train, world, name, backend, tmp_path, False, deadline=40)[0]
    losses, log = run_ranks(train, world, name, backend, tmp_path, True, deadline=40)[0]
    assert losses == expected
    assert any(re.search(r"Proved [1-9]", line) for line in log)
    assert any("not as they were saved" in line for line in log) == CASES[name].get("warns", False), log
