"""The step count of a job whose optimizers take turns, stop, or are replaced."""

import pytest
import torch
from accelerate import Accelerator

import accel_ckpt
from accel_ckpt import CheckpointManager
from tests.support import jobs
from tests.support.ranks import logged, run_ranks


def steps_in(run):
    return [entry.step for entry in accel_ckpt.ls(run)]


def in_two_stages(root, second, last, is_by_hand):
    """The first optimizer takes ten steps, and another all the rest."""
    accelerator = Accelerator(cpu=True)
    nets = [torch.nn.Linear(2, 2)] * 2 if second == "optimizer" else [torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)]
    optimizers = [accelerator.prepare(net, torch.optim.AdamW(net.parameters()))[1] for net in nets]
    with CheckpointManager(accelerator, root, every_steps=5) as manager:
        for step in range(1 + (progress.step if (progress := manager.resume()) else 0), last + 1):
            nets[step > 10](torch.ones(2)).sum().backward()
            optimizers[step > 10].step()
            manager.save_state() if is_by_hand and step % 5 == 0 else is_by_hand or manager.save_if_due()


@pytest.mark.parametrize(("second", "is_by_hand"), [("model", False), ("optimizer", False), ("model", True)])
def test_the_count_goes_on_once_the_first_optimizer_has_stopped(tmp_path, second, is_by_hand):
    for last in (27, 35):
        run_ranks(in_two_stages, 1, tmp_path, second, last, is_by_hand)
    assert steps_in(tmp_path) == [5, 10, 20, 25, 30, 35]


def with_a_later_optimizer(root, backend, how):
    accelerator, backbone, head = jobs.new_accelerator(backend), jobs.Net(), jobs.Net()

    def adam(net):
        return torch.optim.AdamW(parameter for parameter in net.parameters() if parameter.requires_grad)

    backbone = accelerator.prepare(backbone) if how == "unfreezes" else backbone
    model, optimizer = accelerator.prepare(head, adam(head))
    with CheckpointManager(accelerator, root, every_steps=2) as manager:
        for step in range(8):
            if step == 4 and how == "unfreezes":
                model, optimizer = backbone, accelerator.prepare(adam(backbone))
            elif step == 4:
                accelerator.free_memory()
                model, optimizer = accelerator.prepare(backbone, adam(backbone))
            accelerator.backward(jobs.loss_of(model, torch.randint(jobs.VOCABULARY, (2, 7))))
            optimizer.step()
            optimizer.zero_grad()
            manager.save_if_due()


@pytest.mark.parametrize(("backend", "how"), [("ddp", "unfreezes"), ("ddp", "frees"), ("zero2", "frees")])
def test_it_does_not_start_again_with_an_optimizer_that_is_prepared_later(tmp_path, backend, how):
    run_ranks(with_a_later_optimizer, 2, tmp_path, backend, how, deadline=40)
    assert steps_in(tmp_path) == [2, 4, 6, 8]


def with_a_critic(root, alone):
    accelerator, nets = jobs.new_accelerator("ddp"), [torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)]
    generator, critic = (accelerator.prepare(net, torch.optim.SGD(net.parameters()))[1] for net in nets)
    with CheckpointManager(accelerator, root, every_steps=2, timeout=20) as manager:
        for batch in range(1, 21):
            critic.step()
            generator.step() if batch % 5 == 0 else None
            if batch == 13 and (accelerator.is_main_process or not alone):
                manager.save_state(root / "best", alone=alone)
            manager.save_if_due()


@pytest.mark.parametrize("alone", [False, True])
def test_optimizers_that_take_turns_count_by_the_first(tmp_path, alone):
    run_ranks(with_a_critic, 2, tmp_path, alone, deadline=40)
    assert [entry.name for entry in accel_ckpt.ls(tmp_path)] == ["checkpoint-2", "best", "checkpoint-4"]


class Subclass(torch.optim.AdamW):
    def step(self, closure=None):
        return super().step(closure)


class Wrapper(torch.optim.Optimizer):
    """As SAM does, it has the script call another method than `step`."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.base_optimizer = torch.optim.AdamW(self.param_groups)

    def second_step(self):
        self.base_optimizer.step()


def with_an_unusual_optimizer(root, kind):
    accelerator, net = Accelerator(cpu=True), torch.nn.Linear(2, 2)
    unprepared, optimizer = torch.optim.AdamW(net.parameters()), kind(net.parameters())
    accelerator.prepare(net, optimizer)
    with CheckpointManager(accelerator, root, every_steps=2) as manager:
        for step in range(210):
            getattr(optimizer, "second_step", optimizer.step)() if step < 5 else unprepared.step()
            manager.save_if_due()
    return logged


@pytest.mark.parametrize("kind", [Subclass, Wrapper])
def test_each_step_counts_once_and_a_count_that_stands_still_warns(tmp_path, kind):
    [log] = run_ranks(with_an_unusual_optimizer, 1, tmp_path, kind)
    assert steps_in(tmp_path) == [2, 4] and sum("has seen no optimizer step" in line for line in log) == 1


def with_a_skipped_step(root, name):
    job = jobs.Job("single")
    with CheckpointManager(job.accelerator, root, keep_last=1, keep_every=4) as manager:
        for step in range(1, 7):
            job.train(step != 2)
            manager.save_state(root / name.format(step)) if name else step % 2 or manager.save_state()
    return logged


@pytest.mark.parametrize("name", ["checkpoint-{}", "checkpoint_{}", None])
def test_a_step_that_the_optimizer_skipped_does_not_silently_cost_the_milestones(tmp_path, name):
    [log] = run_ranks(with_a_skipped_step, 1, tmp_path, name)
    assert (3 in steps_in(tmp_path)) == bool(name) != ("no checkpoint of step 4" in "".join(log))
