"""Every back end resumes from every other, with the optimizer, the schedule and the data."""

import itertools
import os
from functools import partial

import accelerate
import pytest
import torch
from accelerate import Accelerator, DeepSpeedPlugin, PartialState
from accelerate.utils import DummyOptim, DummyScheduler

import accel_ckpt
from accel_ckpt import CheckpointError, CheckpointManager
from accel_ckpt.training.state.schedule_position import position_in
from tests.support import data, jobs
from tests.support.jobs import Job, as_torch, assert_same_tensors
from tests.support.marks import needs_fsdp2_full_state, needs_trainer_on_cpu_ranks
from tests.support.ranks import logged, run_ranks
from tests.support.splits import SplitJob
from tests.support.trainers import new_trainer

BACKENDS = {"single": 1, "ddp": 2, "zero1": 2, "zero3": 2, "fsdp": 3, "fsdp-full": 2, "fsdp1": 2, "fsdp1-full": 2}


def stored(folder):
    checkpoint = accel_ckpt.open_checkpoint(folder)
    roles = ("weights", "exp_avg", "exp_avg_sq")
    return {f"{role} {n}": as_torch(t.numpy()) for role in roles for n, t in checkpoint.tensors(role=role).items()}


def take_over(backend, sources, target, seed=1):
    """Loads each, and saves what it then holds. Trains on from the last."""
    job = Job(
        backend, seed=seed, config={"bf16": False, "gradient_clipping": 0.0} if backend.startswith("zero") else None
    )
    manager = CheckpointManager(job.accelerator, unsharded=False)
    for source in sources:
        manager.load_state(source)
        manager.save_state(target / source.name)
    jobs.seed_everything(0)  # All ranks take the same batch, so their number makes no difference.
    losses = job.train(2)
    manager.save_state(target / backend)
    assert not [line for line in logged if "Proved" in line and "layout that cannot" in line]
    return losses, job.optimizer.param_groups[1]["lr"]


@needs_fsdp2_full_state
def test_each_back_end_resumes_from_each_other(tmp_path):
    """A chain in which each trains on, and then each takes over what all the others have saved."""
    saves, outcomes = [], {}
    for backend, world in BACKENDS.items():
        outcomes[backend] = run_ranks(take_over, world, backend, saves, tmp_path / "chain" / backend, deadline=60)[0]
        saves.append(tmp_path / "chain" / backend / backend)
    for number, (backend, world) in enumerate(list(BACKENDS.items())[:-1]):
        run_ranks(take_over, world, backend, saves[number + 1 :], tmp_path / "back" / backend, deadline=60)
    for (first, source), (second, backend) in itertools.permutations(enumerate(BACKENDS), 2):
        taken = tmp_path / ("chain" if first < second else "back") / backend / source
        assert_same_tensors(stored(taken), stored(saves[first]))
    expected = run_ranks(unbroken, 1, len(BACKENDS))[0]
    for (backend, (losses, rate)), (expected_losses, expected_rate) in zip(outcomes.items(), expected, strict=True):
        assert [*losses, rate] == pytest.approx([*expected_losses, expected_rate], rel=1e-3), backend


def unbroken(legs):
    job = Job("single", seed=1)
    return [(jobs.seed_everything(0) or job.train(2), job.optimizer.param_groups[1]["lr"]) for _ in range(legs)]


def with_trainer(backend, root, kind, stop_at):
    trainer = new_trainer(backend, root, kind, seed=stop_at, stop_at=stop_at, save_steps=2)
    trainer.train(resume_from_checkpoint=True)
    proofs = [line for line in logged if "Proved" in line or "are not as they were saved" in line]
    return trainer.seen, trainer.rates, proofs


@pytest.mark.wider
@needs_trainer_on_cpu_ranks
@pytest.mark.parametrize("kind", ["mixtral", "lora"])
def test_trainer_moves_between_back_ends(tmp_path, kind):
    seen, rates, _ = run_ranks(with_trainer, 2, "ddp", tmp_path / "unbroken", kind, 10, deadline=60)[1]
    legs = enumerate(["ddp", "fsdp", "zero3", "fsdp1", "ddp"], 1)
    parts = [run_ranks(with_trainer, 2, name, tmp_path / "run", kind, 2 * n, deadline=60) for n, name in legs]
    assert ([i for part in parts for i in part[1][0]], [r for part in parts for r in part[1][1]]) == (seen, rates)
    assert [len(part[0][2]) for part in parts] == [0, 1, 1, 1, 1]


def with_factored_state(backend, folder):
    job = Job(backend, optimizer=("Adafactor", {}))
    manager = CheckpointManager(job.accelerator)
    if not folder.exists():
        job.train(1)
        manager.save_state(folder)
        return job.weights()
    before = job.weights()
    with pytest.raises(CheckpointError, match=r'cannot be cut for other ranks.*only="weights"'):
        manager.load_state(folder)
    assert_same_tensors(job.weights(), before)
    manager.load_state(folder, only="weights")
    return job.weights()


def test_what_cannot_move_is_refused_and_its_weights_can(tmp_path):
    saved = run_ranks(with_factored_state, 1, "single", tmp_path / "saved")[0]
    assert_same_tensors(run_ranks(with_factored_state, 2, "fsdp", tmp_path / "saved", deadline=40)[1], saved)


def sequence_parallel():
    import deepspeed
    from accelerate.utils import DeepSpeedSequenceParallelConfig

    PartialState(cpu=True)
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    handler = DeepSpeedSequenceParallelConfig(sp_seq_length_is_variable=True, sp_attn_implementation="sdpa")
    return accelerate.ParallelismConfig(sp_backend="deepspeed", sp_size=2, sp_handler=handler)


ROWS = [
    {**dict.fromkeys(("input_ids", "labels"), data.sample(n)[:4]), "position_ids": torch.arange(4)} for n in range(8)
]


def with_ulysses(frontend, root, stop):
    os.environ["ACCELERATE_USE_DEEPSPEED"], seed = "true", int(root.exists())
    if frontend == "callback":
        options = {"save_steps": 1, "parallelism_config": sequence_parallel(), "max_steps": 8}
        trainer = new_trainer("zero2", root, seed=seed, stop_at=stop, **options)
        trainer.train_dataset = ROWS
        trainer.train(resume_from_checkpoint=True)
        return trainer.losses
    plugin = DeepSpeedPlugin(hf_ds_config=jobs.deepspeed_config(2))
    accelerator = Accelerator(deepspeed_plugin=plugin, parallelism_config=sequence_parallel())
    jobs.seed_everything(seed)
    model, loader = jobs.new_model("llama"), torch.utils.data.DataLoader(ROWS, batch_size=2, shuffle=True)
    model, _, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
    losses = []
    with CheckpointManager(accelerator, root, every_steps=1) as manager:
        start = progress.step if (progress := manager.resume()) else 0
        for _, batch in zip(range(start, stop), manager.batches(loader, epochs=2), strict=False):
            loss = model(input_ids=batch["input_ids"], position_ids=batch["position_ids"]).logits.float().pow(2).mean()
            accelerator.backward(loss)
            losses.append(loss.item())
            manager.save_if_due()
    return losses


@pytest.mark.needs("accelerate", "1.16", "it has no sequence parallelism")
@pytest.mark.parametrize("frontend", [pytest.param("manager", marks=pytest.mark.wider), "callback"])
def test_ulysses_resumes_between_the_pieces_of_a_batch(tmp_path, frontend):
    expected = run_ranks(with_ulysses, 2, frontend, tmp_path / "unbroken", 8, deadline=40)[1]
    parts = [run_ranks(with_ulysses, 2, frontend, tmp_path / "run", stop, deadline=40)[1] for stop in (3, 5, 8)]
    assert (len(expected), [loss for part in parts for loss in part]) == (8, expected)


IN_CONFIG = {"scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.1, "warmup_num_steps": 10}}}


def with_a_warm_up(backend, kind, source, target=None):
    """Returns the schedule's position and the rate, after a second load that follows some training."""
    in_config = (
        {"optimizer": {"type": "AdamW", "params": {"lr": 0.1, "torch_adam": True}}} if kind == "callable" else {}
    )
    accelerator = jobs.new_accelerator(backend, IN_CONFIG if kind == "config" else in_config)
    model, curve = jobs.Net(), partial(torch.optim.lr_scheduler.LambdaLR, lr_lambda=lambda tick: tick / 20)
    optimizer = DummyOptim(None) if kind == "callable" else torch.optim.AdamW(model.parameters(), lr=0.1)
    schedule = (
        curve(optimizer)
        if kind == "script"
        else DummyScheduler(optimizer, lr_scheduler_callable=(in_config and curve) or None)
    )
    model, optimizer, schedule = accelerator.prepare(model, optimizer, schedule)
    manager = CheckpointManager(accelerator)
    if source:
        manager.load_state(source)
    for _ in range(3):
        accelerator.backward(jobs.loss_of(model, torch.arange(8).view(2, 4)))
        optimizer.step(), schedule.step()
    manager.load_state(source) if source else manager.save_state(target)
    return position_in(schedule.scheduler.state_dict()), optimizer.param_groups[0]["lr"]


def test_schedules_in_the_config_and_in_the_script_stand_in_for_each_other(tmp_path):
    run = partial(run_ranks, with_a_warm_up, deadline=40)
    (warm,) = run(1, "zero2", "config", None, tmp_path / "config")
    run(1, "zero2", "script", None, tmp_path / "script")
    assert run(2, "ddp", "script", tmp_path / "config") == [(6, pytest.approx(0.03))] * 2
    for backend, kind in (("zero2", "script"), ("zero3", "callable")):
        assert run(1, backend, kind, tmp_path / "config") == [(3, pytest.approx(0.015))]
    assert run(1, "zero2", "config", tmp_path / "script") == [warm]


def draw_after_a_move(folder, split):
    job = SplitJob("zero1", **({"tp": 2} if split else {}))
    manager = CheckpointManager(job.accelerator, unsharded=False)
    jobs.seed_everything(job.accelerator.process_index)
    manager.load_state(folder) if split else manager.save_state(folder)
    return torch.rand(1).item()


def test_ranks_that_come_to_share_a_batch_draw_alike(tmp_path):
    draws = [run_ranks(draw_after_a_move, 2, tmp_path / "saved", split, deadline=40) for split in (False, True)]
    assert [len(set(each)) for each in draws] == [2, 1]
