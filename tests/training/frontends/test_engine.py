"""A manager on a DeepSpeed engine, with no Accelerator."""

import pytest
import torch

import accel_ckpt
from accel_ckpt import CheckpointManager
from tests.support import data, jobs
from tests.support.engines import die_at_a_write_into, new_engine, step, train, weights
from tests.support.ranks import RanksFailed, logged, run_ranks

SAMPLES = [data.sample(index) % 24 for index in range(24)]


def loop(root, stage, options, die_in=None):
    """Two epochs of three steps, on DeepSpeed's own loader. Without `root`, it makes no call of ours."""
    engine = new_engine(stage, data=SAMPLES, gradient_accumulation_steps=2)
    teacher = new_engine(3, seed=7 if options is None or die_in else 8, is_frozen=True)
    loader, losses = engine.training_dataloader, []
    loader.num_local_io_workers = 0
    if root is None:
        for epoch in range(2):
            loader.data_sampler.set_epoch(epoch)
            losses += [step(engine, batch) + torch.rand(1).item() for batch in loader]
        return losses, weights(engine), weights(teacher)
    if die_in:
        die_at_a_write_into(die_in)
    with CheckpointManager(engine, root, models={"teacher": teacher}, every_steps=2, **options) as checkpoints:
        checkpoints.resume()
        for batch in checkpoints.batches(loader, epochs=2):
            losses.append(step(engine, batch) + torch.rand(1).item())
            checkpoints.save_if_due()
    assert not [line for line in logged if not line.startswith("INFO")]
    return losses, weights(engine), weights(teacher)


def stock_load(folder, stage):
    engine = new_engine(stage, seed=3, gradient_accumulation_steps=2)
    engine.load_checkpoint(folder)
    return engine.global_steps, weights(engine)


@pytest.mark.parametrize(
    ("stage", "options"), [(3, {}), pytest.param(1, {"background": "overlap"}, marks=pytest.mark.wider)]
)
def test_a_killed_loop_ends_as_an_unbroken_one_and_stock_loads_it(tmp_path, stage, options):
    unbroken = run_ranks(loop, 2, None, stage, None)
    with pytest.raises(RanksFailed):
        run_ranks(loop, 2, tmp_path, stage, options, "checkpoint-4")
    resumed = run_ranks(loop, 2, tmp_path, stage, options | {"keep_last": 2})
    assert resumed == [(losses[4:], *rest) for losses, *rest in unbroken]
    assert [entry.name for entry in accel_ckpt.ls(tmp_path)] == ["checkpoint-4", "checkpoint-6"]
    assert run_ranks(stock_load, 2, tmp_path / "checkpoint-6", stage)[0] == (6, unbroken[0][1])


def pipeline(root, steps):
    engine = new_engine(1, kind="pipeline", gradient_accumulation_steps=2)
    loader = torch.utils.data.DataLoader([(tokens, tokens) for tokens in SAMPLES], batch_size=2)
    with CheckpointManager(engine, root, every_steps=2) as checkpoints:
        checkpoints.resume()
        batches, losses = checkpoints.batches(loader, epochs=None), []
        while engine.global_steps < steps:
            losses.append(engine.train_batch(iter([next(batches), next(batches)])).item())
            checkpoints.save_if_due()
    return losses, weights(engine)


@pytest.mark.wider
def test_a_pipeline_goes_on_in_its_data(tmp_path):
    unbroken = run_ranks(pipeline, 2, tmp_path / "unbroken", 8)
    run_ranks(pipeline, 2, tmp_path / "run", 5)
    assert run_ranks(pipeline, 2, tmp_path / "run", 8) == [(losses[4:], held) for losses, held in unbroken]


def saves_under_one_tag(root):
    checkpoints = CheckpointManager(new_engine(2), models={"critic": new_engine(2, seed=1)})
    with pytest.raises(accel_ckpt.CheckpointError, match="overwrite each other's files"):
        checkpoints.save_state(root / "checkpoint-1", tag="last")
    checkpoints.save_state(root / "checkpoint-2", tag=None)


def test_two_engines_cannot_share_a_tag(tmp_path):
    run_ranks(saves_under_one_tag, 2, tmp_path)
    assert [(entry.name, entry.state) for entry in accel_ckpt.ls(tmp_path)] == [("checkpoint-2", "complete")]


def saves_by_itself(root):
    engine = new_engine(2)
    train(engine, 3)
    engine.save_checkpoint(root)
    return weights(engine)


def resumes(root, with_accelerator):
    job = jobs.Job("zero3") if with_accelerator else None
    engine = job.model if job else new_engine(3, seed=4)
    with CheckpointManager(job.accelerator if job else engine, root) as checkpoints:
        return checkpoints.resume().step, weights(engine)


@pytest.mark.parametrize("with_accelerator", [False, pytest.param(True, marks=pytest.mark.wider)])
def test_a_manager_goes_on_from_stock_tags_on_other_ranks(tmp_path, with_accelerator):
    saved = run_ranks(saves_by_itself, 2, tmp_path)[0]
    assert run_ranks(resumes, 1, tmp_path, with_accelerator) == [(3, saved)]
