"""The step count of a job whose optimizers take turns, stop, or are replaced."""

import contextlib
import inspect
from unittest import mock

import pytest
import torch
from accelerate import Accelerator

import accel_ckpt
from accel_ckpt import CheckpointManager
from accel_ckpt.training.state import steps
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


@pytest.mark.parametrize(
    ("backend", "how"),
    [("ddp", "unfreezes"), pytest.param("ddp", "frees", marks=pytest.mark.wider), ("zero2", "frees")],
)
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


def with_replayed_steps(root, last):
    """As a CUDA graph does, all but the first steps change the optimizer's state and run none of its hooks."""
    job = jobs.Job("single")
    inner = job.optimizer.optimizer
    with CheckpointManager(job.accelerator, root, every_steps=4) as manager:
        first = progress.step if (progress := manager.resume()) else 0
        for step in range(first, last):
            jobs.loss_of(job.model, torch.ones(2, 7, dtype=torch.long)).backward()
            inner.step() if step < first + 2 else torch.no_grad()(inspect.unwrap(torch.optim.AdamW.step))(inner)
            manager.save_if_due()


def test_steps_that_run_no_hook_are_counted(tmp_path):
    run_ranks(with_replayed_steps, 1, tmp_path / "first", 9)
    assert steps_in(tmp_path / "first") == [4, 8]
    (tmp_path / "first/checkpoint-8/optimizer.bin").unlink()  # From here on, its own count is not the run's.
    accel_ckpt.recover(tmp_path / "first/checkpoint-8", tmp_path / "second/checkpoint-8")
    run_ranks(with_replayed_steps, 1, tmp_path / "second", 17)
    assert steps_in(tmp_path / "second") == [8, 12, 16]


def reads_of_the_count(root):
    job = jobs.Job("single")
    with CheckpointManager(job.accelerator, root, every_steps=100) as manager:
        job.train(1)
        manager.save_if_due()
        with mock.patch.object(steps, "kept_by", wraps=steps.kept_by) as reading:
            for _ in range(5):
                job.train(1)
                manager.save_if_due()
        return reading.call_count, manager.save_state().name


def test_an_ordinary_job_does_not_read_the_optimizers_count_at_each_batch(tmp_path):
    assert run_ranks(reads_of_the_count, 1, tmp_path) == [(0, "checkpoint-6")]


def with_a_late_manager(root, backend, clue):
    accelerator, net = jobs.new_accelerator(backend, accumulate=2), torch.nn.Linear(2, 2)
    sgd = torch.optim.SGD(net.parameters(), momentum=0.9 * ("momentum" in clue), foreach="foreach" in clue)
    net, optimizer = accelerator.prepare(net, sgd)
    schedulers = [accelerator.prepare(torch.optim.lr_scheduler.StepLR(sgd, 9))] if clue == "scheduler" else []

    def train(count):
        for _ in range(count * (2 if clue == "accumulate" else 1)):
            with accelerator.accumulate(net) if clue == "accumulate" else contextlib.nullcontext():
                accelerator.backward(net(torch.ones(2)).sum())
                for each in (optimizer, *schedulers):
                    each.step()

    train(5)
    manager = CheckpointManager(accelerator, root)
    first = manager.save_state().name
    train(2)
    return first, manager.save_state().name


@pytest.mark.parametrize(
    ("backend", "clue"),
    [("ddp", "scheduler"), ("single", "accumulate"), ("single", "momentum"), ("single", "momentum, foreach")],
)
def test_a_manager_made_after_sgd_has_begun_knows_the_step(tmp_path, backend, clue):
    found = run_ranks(with_a_late_manager, 1 if backend == "single" else 2, tmp_path, backend, clue)
    assert found[0] == ("checkpoint-5", "checkpoint-7")
