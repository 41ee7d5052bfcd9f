"""Weights alone, the script's hyperparameters, and skipped data."""

import os
import signal
from dataclasses import replace
from functools import partial

import pytest
import torch
from accelerate.utils import DummyOptim, DummyScheduler
from torch.optim import lr_scheduler

import accel_ckpt
from accel_ckpt import CheckpointError, CheckpointManager
from accel_ckpt.training.restorer import Restorer
from tests.support import data, jobs
from tests.support.marks import needs_data_skipping, needs_trainer_on_cpu_ranks
from tests.support.ranks import RanksFailed, logged, run_ranks
from tests.support.trainers import On, new_trainer


def weights_alone(backend, root):
    accelerator = jobs.new_accelerator(backend)

    def new_job(**options):
        accelerator.free_memory()
        return jobs.Job(backend, accelerator=accelerator, **options)

    job = new_job()
    job.train(2)
    folder, saved = CheckpointManager(accelerator, root / "run").save_state(), job.weights()
    job = new_job(seed=1, model=jobs.Net().requires_grad_(True))
    manager, tokens = CheckpointManager(accelerator, root / "next"), torch.arange(14).view(2, 7)
    assert manager.resume(init_from=root / "run") is None
    jobs.assert_same_tensors(job.weights(), saved)
    first = [job.step(tokens) for _ in range(3)]
    with torch.no_grad():
        job.model(tokens)
    manager.load_state(folder, only="weights")
    assert [job.step(tokens) for _ in range(3)] == first
    assert manager.save_state().name == "checkpoint-3"
    assert manager.resume(init_from=root / "nowhere").step == 3
    before = job.weights()
    with pytest.raises(CheckpointError, match="is not of this job's"):
        manager.load_state(root / "mixtral", only="weights")
    with pytest.raises(ValueError, match="`only`"):
        manager.load_state(folder, only="optimizer")
    jobs.assert_same_tensors(job.weights(), before)
    for kind in ("mixtral", "lora"):
        job, expected = new_job(kind=kind, seed=int(kind != "lora")), torch.load(root / f"{kind}.pt")
        CheckpointManager(accelerator).load_state(root / kind, only="weights")
        actual = job.weights()
        jobs.assert_same_tensors(actual, {name: tensor.to(actual[name].dtype) for name, tensor in expected.items()})


@pytest.mark.parametrize(
    "backend",
    [
        pytest.param("ddp", marks=pytest.mark.wider),
        pytest.param("zero2", marks=pytest.mark.wider),
        "zero3",
        pytest.param("fsdp", marks=pytest.mark.wider),
        pytest.param("fsdp1", marks=pytest.mark.wider),
    ],
)
def test_weights_alone_start_a_run_afresh(backend, tmp_path):
    for kind in ("mixtral", "lora"):
        jobs.seed_everything(0)
        model = jobs.new_model(kind)
        for parameter in model.parameters():
            parameter.data += parameter.requires_grad * torch.rand_like(parameter)
        model.save_pretrained(tmp_path / kind)
        torch.save(model.state_dict(), tmp_path / f"{kind}.pt")
    run_ranks(weights_alone, 2, backend, tmp_path, deadline=40)


SCHEDULES = {
    "none": lambda o, lr: None,
    "lambda": lambda o, lr: lr_scheduler.LambdaLR(o, lambda tick: 1 / (1 + tick)),
    "one cycle": lambda o, lr: lr_scheduler.OneCycleLR(o, lr, total_steps=30),
    "sequential": lambda o, lr: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, 0.1, total_iters=3), lr_scheduler.CosineAnnealingLR(o, 20)], [3]
    ),
}


def other_rates(backend, root):
    in_config = {"optimizer": {"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto", "torch_adam": True}}}
    in_config["scheduler"] = {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": 9}}
    accelerator = jobs.new_accelerator(backend, in_config if backend == "zero3" else None)

    def run(name, kind, lr, steps, **resume):
        accelerator.free_memory()
        model = jobs.Net()
        if kind == "config":
            accelerator.deepspeed_plugin.deepspeed_config["optimizer"]["params"].update(
                lr=lr, weight_decay=lr, torch_adam=True
            )
            accelerator.deepspeed_plugin.deepspeed_config["scheduler"]["params"]["warmup_max_lr"] = lr
            scheduler = DummyScheduler(optimizer := DummyOptim(model.parameters(), lr, weight_decay=lr), 20, 9)
        else:
            scheduler = SCHEDULES[kind](optimizer := torch.optim.AdamW(model.parameters(), lr, weight_decay=lr), lr)
        model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
        logged.clear()
        with CheckpointManager(accelerator, root / name, unsharded=False) as manager:
            manager.resume(**resume)
            rates = []
            for _ in range(steps):
                rates += [optimizer.param_groups[0][key] for key in ("lr", "weight_decay")]
                accelerator.backward(jobs.loss_of(model, torch.arange(14).view(2, 7)))
                optimizer.step()
                if scheduler:
                    scheduler.step()
            if steps:
                manager.save_state()
        return rates, any("hyperparameters=" in line for line in logged)

    for kind in ["config"] if backend == "zero3" else SCHEDULES:
        expected, _ = run(f"{kind} unbroken", kind, 0.001, 5)
        run(kind, kind, 0.01, 2)
        assert run(kind, kind, 0.001, 0)[1] == (accelerator.is_main_process and kind != "config")
        assert run(kind, kind, 0.001, 2, hyperparameters="script") == (pytest.approx(expected[4:8]), False)
        assert run(kind, kind, 0.001, 1) == (pytest.approx(expected[8:]), False)


@pytest.mark.parametrize(
    "backend", [pytest.param("ddp", marks=pytest.mark.wider), pytest.param("zero2", marks=pytest.mark.wider), "zero3"]
)
def test_the_scripts_hyperparameters_win_and_last(backend, tmp_path):
    run_ranks(other_rates, 2, backend, tmp_path, deadline=40)


def batches_by_step(root, steps, skip=0):
    plan = Restorer.plan
    if skip:
        Restorer.plan = lambda self, found, options: plan(self, replace(found, skip_steps=skip), options)
    job, loader = data.job_with_loader("ddp", "seedable", accumulate=2)
    manager, seen = CheckpointManager(job.accelerator, root, unsharded=False), [[]]
    manager.resume()
    for batch in manager.batches(loader, epochs=None) if steps else ():
        job.step(batch)
        seen[-1] += data.indices_of(batch)
        seen += [[]] * job.accelerator.sync_gradients
        if len(seen) > steps:
            break
    manager.save_state()
    return seen[:-1]


def test_a_skip_crosses_epochs_and_survives_a_save(tmp_path):
    run = partial(run_ranks, batches_by_step, 2, deadline=40)
    unbroken = run(tmp_path / "unbroken", 10)
    run(tmp_path / "run", 2)
    run(tmp_path / "run", 0, skip=5)
    assert run(tmp_path / "run", 3) == [steps[7:] for steps in unbroken]


def trainer_skips(root):
    local_rank = os.environ["LOCAL_RANK"]

    def train(name, skip=0, resume=True, **options):
        os.environ["LOCAL_RANK"] = local_rank
        if skip:
            accel_ckpt.rollback(root / name, to=2, skip_steps=skip)
        trainer = new_trainer("single", root / name, count=12, save_steps=2, **options)
        trainer.train(resume_from_checkpoint=resume)
        return trainer

    order, rates = train("long", num_train_epochs=4).seen, train("unbroken").rates
    for skip, first in ((1, {}), (4, {}), (7, {"callback": None})):
        train(str(skip), resume=None, stop_at=2, **first)
        skipping, later = train(str(skip), skip, stop_at=4, ignore_data_skip=skip == 1), train(str(skip))
        assert skipping.seen + later.seen == order[2 * (2 + skip) :][:20]
        assert skipping.rates + later.rates == rates[2:]
    train("rate", stop_at=2)
    slower = train("rate", learning_rate=0.001, callback={"hyperparameters": "script"})
    assert slower.rates == pytest.approx([rate / 10 for rate in rates[2:]])


@needs_data_skipping
def test_trainer_skips_data_and_takes_the_scripts_rate(tmp_path):
    run_ranks(trainer_skips, 1, tmp_path, deadline=40)


def from_only_model(backend, root, stop_at):
    seen = []
    note = On(on_train_begin=lambda *_: seen.append(jobs.full_weights(trainer.model)))
    trainer = new_trainer(backend, root, "mixtral", stop_at, stop_at, others=[note], save_only_model=True, save_steps=2)
    trainer.train(resume_from_checkpoint=True)
    return seen[0], jobs.full_weights(trainer.model), any("holds only weights" in line for line in logged)


@needs_trainer_on_cpu_ranks
def test_sharded_trainers_resume_from_save_only_model(tmp_path):
    _, saved, _ = run_ranks(from_only_model, 2, "zero3", tmp_path, 2, deadline=40)[0]
    for backend, stop_at in (("zero2", 4), ("fsdp-full", 6)):
        loaded, trained, has_warned = run_ranks(from_only_model, 2, backend, tmp_path, stop_at, deadline=40)[0]
        jobs.assert_same_tensors({name: tensor.bfloat16() for name, tensor in loaded.items()}, saved)
        assert has_warned
        saved = trained


def terminated_late(root):
    late = On(on_epoch_end=lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    new_trainer("single", root, others=[late], max_steps=2).train()


def test_sigterm_after_trainers_last_step_ends_the_job(tmp_path):
    with pytest.raises(RanksFailed) as failure:
        run_ranks(terminated_late, 1, tmp_path, deadline=40)
    assert failure.value.exit_codes == [143]
