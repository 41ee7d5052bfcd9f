"""Resuming on other ranks and stages: all state bit for bit, and then training on."""

import os

import pytest
import torch

from accel_ckpt import CheckpointError, CheckpointManager
from tests.support import data, jobs
from tests.support.data import job_with_loader
from tests.support.jobs import Job, assert_same_tensors, full_state
from tests.support.marks import needs_zero_option
from tests.support.ranks import logged, run_ranks
from tests.support.teachers import Distillation

SUB_GROUPS = {"zero": {"sub_group_size": 100}}


def assert_same_state(actual, expected):
    assert_same_tensors(actual["tensors"], expected["tensors"])
    assert actual["facts"] == expected["facts"]


def leg(source, target, backend, config, optimizer, stock=False):
    job = Job(backend, seed=int(source is not None), config=config, optimizer=optimizer)
    manager = CheckpointManager(job.accelerator)
    job.train(1)  # So that stale moments, counters and gathered copies are there to be replaced.
    if source:
        manager.load_state(source)
    else:
        job.train(2)
    state = full_state(job)
    (job.accelerator if stock else manager).save_state(target)
    return state, job.train(3), logged


JOURNEYS = {
    "stages": [("zero3", 2, SUB_GROUPS), ("zero1", 3, None), ("zero3", 5, SUB_GROUPS), ("zero2", 1, None)],
    "variants": [
        ("zero2", 2, {"zero": {"parameter_alignment": True}}),
        ("zero1", 2, {"data_types": {"grad_accum_dtype": "fp32"}}),
        ("zero3", 2, {"zero": {"zero_hpz_partition_size": 2, "stage3_param_persistence_threshold": 20}}),
        ("zero3", 2, SUB_GROUPS),
        ("zero2", 3, {"zero": {"offload_optimizer": {"device": "cpu"}}}),
    ],
    "plain": [("zero2", 2, {"bf16": False}), ("single", 1, None), ("ddp", 3, None), ("zero0", 1, {"bf16": False})],
}


@pytest.mark.parametrize(
    ("journey", "optimizer", "stock"),
    [
        ("stages", ("AdamW", {}), True),
        pytest.param("variants", ("RMSprop", {"momentum": 0.5}), False, marks=[pytest.mark.wider, needs_zero_option]),
        pytest.param("plain", ("AdamW", {}), False, marks=pytest.mark.wider),
    ],
)
def test_there_and_back_again(tmp_path, journey, optimizer, stock):
    home, *away = JOURNEYS[journey]
    first = run_ranks(leg, home[1], None, tmp_path / "0", home[0], home[2], optimizer, stock)
    for number, (backend, world, config) in enumerate([*away, home], 1):
        results = run_ranks(leg, world, tmp_path / str(number - 1), tmp_path / str(number), backend, config, optimizer)
        for state, _, _ in results:
            assert_same_state(state, first[0][0])
        assert len([line for line in results[0][2] if "Resharded" in line]) == 1
    # Rank 1 was absent from a leg, and so has a new random stream. The run on rank 0's shows that all else is back.
    assert results[0][1][0] == first[0][1][0]


def with_data(root, backend, batch_size, stop=None, config=None, kind="shuffled", stretch=False):
    job, loader = job_with_loader(backend, kind, batch_size=batch_size, count=48, dropout=0.0, config=config)
    if stretch:
        job.scheduler.scheduler.lr_lambdas = [lambda tick: min(1, 8 / (tick / job.world + 1))] * 2
    manager = CheckpointManager(job.accelerator, root)
    progress = manager.resume()
    steps = []
    for batch in manager.batches(loader, epochs=2) if stop != 0 else ():
        loss = job.accelerator.reduce(torch.tensor(job.step(batch)), "mean").item()
        steps.append((loss, job.optimizer.param_groups[0]["lr"], job.accelerator.gather(batch)))
        if len(steps) == stop:
            break
    manager.save_state()
    return steps, progress, logged, torch.rand(1).item()


def column(steps, index):
    return [step[index] for step in steps]


def test_two_to_three_to_two_ranks_gives_an_unbroken_runs_losses(tmp_path):
    expected = run_ranks(with_data, 2, tmp_path / "unbroken", "zero3", 2, config=SUB_GROUPS)[0][0]
    before = run_ranks(with_data, 2, tmp_path / "run", "zero3", 2, stop=5, config=SUB_GROUPS)[0][0]
    run_ranks(with_data, 3, tmp_path / "run", "zero2", 2, stop=0)
    after = run_ranks(with_data, 2, tmp_path / "run", "zero3", 2, config=SUB_GROUPS)[0][0]
    assert column(before + after, 0) == column(expected, 0)


@pytest.mark.parametrize(
    ("backend", "stretch"),
    [
        ("zero3", False),
        pytest.param("zero1", True, marks=pytest.mark.wider),
        pytest.param("fsdp", False, marks=pytest.mark.wider),
    ],
)
def test_with_the_same_global_batch_training_goes_on_within_rounding(tmp_path, backend, stretch):
    options = {"config": None if backend == "fsdp" else {"bf16": False}, "stretch": stretch}
    expected = run_ranks(with_data, 2, tmp_path / "unbroken", backend, 3, **options)[0][0]
    steps = run_ranks(with_data, 2, tmp_path / "run", backend, 3, stop=5, **options)[0][0]
    for stop in (4, None):  # The second resume, on the same ranks, must keep the pace that the first one set.
        more, _, log, _ = run_ranks(with_data, 3, tmp_path / "run", backend, 2, stop=stop, **options)[0]
        assert not [line for line in log if line.startswith("WARNING")]
        steps += more
    assert column(steps, 1) == pytest.approx(column(expected, 1), rel=1e-12)
    assert column(steps, 0) == pytest.approx(column(expected, 0), rel=1e-4)


@pytest.mark.parametrize(
    "kind",
    [
        "shuffled",
        pytest.param("seedable", marks=pytest.mark.wider),
        pytest.param("stateful", marks=pytest.mark.wider),
        "stream",
    ],
)
def test_no_sample_is_repeated_or_skipped(tmp_path, kind):
    legs = [("single", 1, 3), ("ddp", 3, 2), ("ddp", 2, None)]
    runs = [run_ranks(with_data, world, tmp_path, backend, 3, stop, kind=kind) for backend, world, stop in legs]
    seen = [sample for run in runs for batch in column(run[0][0], 2) for sample in data.indices_of(batch)]
    assert sorted(seen[:48]) == sorted(seen[-48:]) == list(range(48))
    assert len(seen) - 96 < 6  # The loader's padding of the interrupted epoch's last batch.
    assert (runs[2][0][1].step, runs[2][0][1].samples) == (5, 27)
    assert any("global batch size was 3 and is now 9" in line for line in runs[1][0][2])


def draw_after_loading(folder, seed):
    job = Job("zero2", seed=seed)
    CheckpointManager(job.accelerator).load_state(folder)
    return torch.rand(1).item()


def test_new_ranks_get_distinct_reproducible_streams(tmp_path):
    run_ranks(leg, 1, None, tmp_path, "zero2", None, ("AdamW", {}))
    draws = run_ranks(draw_after_loading, 3, tmp_path, 1)
    assert len(set(draws)) == 3
    assert run_ranks(draw_after_loading, 3, tmp_path, 2) == draws


def distil(source, target, kind, stage):
    job = Distillation(kind, seed=int(source is not None), stage=stage)
    manager = CheckpointManager(job.accelerator, models=job.models)
    job.train(1)
    if source:
        manager.load_state(source)
    else:
        job.model.optimizer.loss_scaler.cur_scale = 4.0
    manager.save_state(target)
    return job.teacher_weights(), job.model.optimizer.loss_scaler.cur_scale


def test_a_frozen_engine_and_the_loss_scale_come_along(tmp_path):
    teacher, _ = run_ranks(distil, 2, None, tmp_path / "0", "stage 3", 3)[0]
    for number, (world, kind, stage) in enumerate([(3, "outside", 2), (1, "stage 0 bf16", 3), (2, "stage 3", 1)], 1):
        for weights, scale in run_ranks(distil, world, tmp_path / str(number - 1), tmp_path / str(number), kind, stage):
            assert_same_tensors(weights, teacher)
            assert scale == 4.0


def refused(folder, change, backend="zero3"):
    if change == "grouping":
        jobs.two_groups = lambda model: [{"params": [p for p in model.parameters() if p.requires_grad]}]
    elif change == "order":
        jobs.two_groups = lambda model, groups=jobs.two_groups: groups(model)[::-1]
    model = {"width": 11} if change == "model" else None
    job = Job(backend, seed=1, model=model, optimizer=("SGD" if change == "optimizer" else "AdamW", {}))
    before = job.weights()
    with pytest.raises(CheckpointError) as caught:
        CheckpointManager(job.accelerator).load_state(folder)
    assert_same_tensors(job.weights(), before)
    return str(caught.value)


def test_another_model_grouping_or_optimizer_is_refused(tmp_path):
    run_ranks(leg, 2, None, tmp_path, "zero3", None, ("AdamW", {}))
    assert "embed.weight is [37, 13], not [37, 11]" in run_ranks(refused, 3, tmp_path, "model")[2]
    assert "group 0 by block.0.bias, block.3.bias, scale" in run_ranks(refused, 2, tmp_path, "grouping")[1]
    assert "another kind of optimizer" in run_ranks(refused, 1, tmp_path, "optimizer")[0]


@pytest.mark.parametrize(
    ("backend", "stock"),
    [
        ("single", False),
        pytest.param("single", True, marks=pytest.mark.wider),
        pytest.param("zero2", False, marks=pytest.mark.wider),
    ],
)
def test_another_optimizer_is_refused_on_the_same_ranks_too(tmp_path, backend, stock):
    run_ranks(leg, 1, None, tmp_path, backend, None, ("AdamW", {}), stock)
    assert "another kind of optimizer" in run_ranks(refused, 1, tmp_path, "optimizer", backend)[0]
    for change in ("grouping",) if stock else ("grouping", "order"):
        assert "parameter groups" in run_ranks(refused, 1, tmp_path, change, backend)[0]


def rates_of_joined_schedulers(root, steps, stretch):
    from torch.optim.lr_scheduler import LambdaLR, SequentialLR

    accelerator = jobs.new_accelerator("ddp" if os.environ["WORLD_SIZE"] != "1" else "single")
    model, ticks = torch.nn.Linear(2, 2), accelerator.num_processes if stretch else 2
    optimizer = torch.optim.AdamW(model.parameters(), lr=1.0)
    parts = [LambdaLR(optimizer, lambda t: t / (3 * ticks)), LambdaLR(optimizer, lambda t: 1 - t / (10 * ticks))]
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, SequentialLR(optimizer, parts, [3 * ticks]))
    manager, rates = CheckpointManager(accelerator, root), []
    manager.resume()
    for _ in range(steps):
        rates.append(optimizer.param_groups[0]["lr"])
        accelerator.backward(model(torch.ones(2)).sum())
        optimizer.step()
        scheduler.step()
    manager.save_state()
    return rates


@pytest.mark.parametrize("stretch", [True, pytest.param(False, marks=pytest.mark.wider)])
def test_joined_schedulers_keep_their_rates_on_other_ranks(tmp_path, stretch):
    legs = [run_ranks(rates_of_joined_schedulers, world, tmp_path, 2, stretch)[0] for world in (2, 1, 1, 2)]
    assert [rate for rates in legs for rate in rates] == pytest.approx([0, 1 / 3, 2 / 3, 1, 0.9, 0.8, 0.7, 0.6])
