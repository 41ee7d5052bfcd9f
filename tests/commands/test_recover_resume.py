"""A job that resumes from what `recover` has saved equals an unbroken one that drops the same state by hand."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from accelerate import DataLoaderConfiguration

import accel_ckpt
from accel_ckpt import CheckpointManager
from accel_ckpt.training.backends.base import innermost
from tests.support import data, files, hidden_state
from tests.support.jobs import Job
from tests.support.marks import needs_fsdp2_full_state, needs_trainer_on_cpu_ranks
from tests.support.ranks import logged, run_ranks
from tests.support.trainers import On, new_trainer
from tests.training.found.test_found import alone, train

SAVED_AT, LAST = 3, 9


def warned():
    return [line for line in logged if line.startswith("WARNING")]


def world_of(backend):
    return 1 if backend == "single" else 2


def optimizer_file(folder):
    patterns = ("optimizer.*", "optimizer_0/__1_0.distcp", "*/*zero_pp_rank_1_mp_rank_00_optim_states.pt")
    return next(file for pattern in patterns for file in folder.glob(pattern))


def flip_a_moment(folder):
    file = optimizer_file(folder)
    if file.suffix == ".distcp":  # Its records lie in many small archives.
        metadata = torch.distributed.checkpoint.FileSystemReader(file.parent).read_metadata()
        places = [place for index, place in metadata.storage_data.items() if index.fqn.endswith("exp_avg")]
        place = max((place for place in places if place.relative_path == file.name), key=lambda place: place.length)
        (chunk := folder.parent / "chunk").write_bytes(file.read_bytes()[place.offset :][: place.length])
        files.flip_bit(file, place.offset + files.largest_record(chunk)[0])
    elif "optim_states" in file.name:
        state = torch.load(file, weights_only=False)["optimizer_state_dict"]
        moment = (state.get("optimizer_state_dict") or state["base_optimizer_state"])["state"][0]["exp_avg"]
        files.flip_bit(file, file.read_bytes().index(moment.numpy().tobytes()))
    else:
        files.flip_bit(file)


def delete(*patterns):
    def harm(folder):
        found = [file for pattern in patterns for file in folder.glob(pattern)]
        assert found
        for file in found:
            shutil.rmtree(file) if file.is_dir() else file.unlink()

    return harm


HARMS = {
    "a moment": flip_a_moment,
    "the optimizer": delete("optimizer*"),
    "optimizer and schedule": delete("optimizer*", "scheduler*"),
    "the schedule": delete("scheduler*"),
    "trainer's state": delete("trainer_state.json"),
    "rank 0's position": delete("run_state/position_0.pt"),
}


def put_back(root, harm):
    """On rank 0: damages the run's checkpoint, and puts what is recovered in its place."""
    folder = root / f"checkpoint-{SAVED_AT}"
    HARMS[harm](folder)
    report = accel_ckpt.recover(folder, root.parent / "recovered")
    shutil.rmtree(folder)
    shutil.copytree(report.path, folder)
    assert accel_ckpt.verify(folder).ok
    assert not report.is_whole and report.remains.step == SAVED_AT


def drop_by_hand(root, harm, optimizer, module):
    """Under ZeRO the first group has lost a moment, and elsewhere the one parameter that the report names."""
    inner = innermost(optimizer)
    if "optimizer" in harm:
        inner.state.clear()
    elif harm == "a moment" and "Zero" in type(optimizer.optimizer).__name__:
        del inner.state[next(iter(inner.state))]
    elif harm == "a moment":
        remains = json.loads((root.parent / "recovered/accel_ckpt.recovery.json").read_text())["remains"]
        ((name,),) = remains["fresh"].values()
        by_position = {str(at): p for at, p in enumerate(p for group in inner.param_groups for p in group["params"])}
        by_name = {n.replace("_fsdp_wrapped_module.", ""): p for n, p in module.named_parameters()}
        inner.state.pop((by_position | by_name)[name], None)


def loop(backend, root, harm=None, how=None):
    job, loader = data.job_with_loader(backend, "shuffled", seed=0 if harm else 1)
    manager, steps = CheckpointManager(job.accelerator, root, every_steps=LAST), []
    if how == "load_state":
        job.train(2)  # What it has gathered by itself must not stand in for what is lost.
        manager.load_state(root.parent / "recovered")
    elif how == "resume":
        assert manager.resume().step == SAVED_AT
    for batch in manager.batches(loader, epochs=None):
        rates = [group["lr"] for group in innermost(job.optimizer).param_groups]
        steps.append((data.indices_of(batch), rates, job.step(batch)))
        if harm and len(steps) == SAVED_AT:
            manager.save_state()
            if job.rank == 0:
                put_back(root, harm)
            job.accelerator.wait_for_everyone()
            drop_by_hand(root, harm, job.optimizer, job.module)
        if len(steps) == (LAST if harm else LAST - SAVED_AT):
            break
    return steps[SAVED_AT - LAST :], None if harm else manager.save_state().name, warned()


@pytest.mark.parametrize(
    ("backend", "harm", "how"),
    [
        pytest.param("single", "a moment", "resume", marks=pytest.mark.wider),
        ("single", "optimizer and schedule", "load_state"),
        pytest.param("ddp", "the optimizer", "resume", marks=pytest.mark.wider),
        ("zero2", "a moment", "resume"),
        pytest.param("zero3", "a moment", "load_state", marks=pytest.mark.wider),
        pytest.param("fsdp", "a moment", "resume", marks=pytest.mark.wider),
        pytest.param("fsdp", "the optimizer", "load_state", marks=pytest.mark.wider),
        pytest.param("fsdp1", "a moment", "resume", marks=pytest.mark.wider),
        pytest.param("fsdp-full", "a moment", "resume", marks=[pytest.mark.wider, needs_fsdp2_full_state]),
        pytest.param("ddp", "rank 0's position", "resume", marks=pytest.mark.wider),
        pytest.param("zero1", "the schedule", "resume", marks=pytest.mark.wider),
        pytest.param("fsdp", "the schedule", "resume", marks=pytest.mark.wider),
    ],
)
def test_the_manager_goes_on_with_what_is_left(tmp_path, backend, harm, how):
    expected = run_ranks(loop, world_of(backend), backend, tmp_path / "run", harm)
    resumed = run_ranks(loop, world_of(backend), backend, tmp_path / "run", None, how)
    assert [steps for steps, *_ in resumed] == [steps for steps, *_ in expected]
    _, next_checkpoint, (said,) = resumed[0]
    assert next_checkpoint == f"checkpoint-{LAST}"
    assert f"Going on at step {SAVED_AT}" in said
    assert ("starts afresh" in said) == ("moment" in harm or "optimizer" in harm)


def trainers_run(backend, root, kind, harm=None, callback=()):
    def on_save(state, _):
        if harm and state.global_step == SAVED_AT:
            trainer.accelerator.wait_for_everyone()
            if state.is_world_process_zero:
                put_back(root, harm)
            trainer.accelerator.wait_for_everyone()
            drop_by_hand(root, harm, trainer.optimizer, trainer.model)

    options = {
        "save_steps": SAVED_AT,
        "max_steps": 8,
        "warmup_steps": 2,
        "callback": callback,
    }
    trainer = new_trainer(backend, root, kind, seed=0 if harm else 1, others=[On(on_save=on_save)], **options)
    trainer.train(resume_from_checkpoint=not harm)
    saved = sorted(folder.name for folder in root.glob("checkpoint-*"))
    return (trainer.losses[-5:], trainer.rates[-5:], trainer.seen[-10:], saved), len(trainer.losses), warned()


@pytest.mark.parametrize(
    ("backend", "kind", "harm", "saver"),
    [
        pytest.param("single", "llama", "a moment", "ours", marks=pytest.mark.wider),
        pytest.param("single", "lora", "the optimizer", "stock", marks=pytest.mark.wider),
        pytest.param("single", "mixtral", "trainer's state", "ours", marks=pytest.mark.wider),
        pytest.param("ddp", "lora", "the optimizer", "ours", marks=[pytest.mark.wider, needs_trainer_on_cpu_ranks]),
        ("zero2", "lora", "a moment", "ours"),
        pytest.param("zero3", "tied", "a moment", "ours", marks=pytest.mark.wider),
        pytest.param("zero2", "llama", "a moment", "stock", marks=pytest.mark.wider),
        pytest.param("fsdp", "mixtral", "a moment", "ours", marks=[pytest.mark.wider, needs_trainer_on_cpu_ranks]),
        pytest.param(
            "fsdp", "lora", "optimizer and schedule", "ours", marks=[pytest.mark.wider, needs_trainer_on_cpu_ranks]
        ),
        pytest.param("fsdp", "lora", "a moment", "stock", marks=[pytest.mark.wider, needs_trainer_on_cpu_ranks]),
        pytest.param("fsdp1-full", "llama", "a moment", "ours", marks=[pytest.mark.wider, needs_trainer_on_cpu_ranks]),
    ],
)
def test_trainer_goes_on_with_what_is_left(tmp_path, backend, kind, harm, saver):
    root, world = tmp_path / "run", world_of(backend)
    expected = run_ranks(trainers_run, world, backend, root, kind, harm, () if saver == "ours" else None)
    for later in ("checkpoint-6", "checkpoint-8"):
        shutil.rmtree(root / later)
    resumed = run_ranks(trainers_run, world, backend, root, kind)
    assert [rank[0] for rank in resumed] == [rank[0] for rank in expected]
    _, steps, (said,) = resumed[0]
    assert steps == 5 and f"Going on at step {SAVED_AT}" in said
    if kind != "lora":
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "recovered", output_loading_info=True)
        assert not any(loaded[1].values())


def test_a_trainer_without_the_callback_resumes_a_plain_model_whose_optimizer_has_gaps(tmp_path):
    expected = run_ranks(trainers_run, 1, "single", tmp_path / "run", "llama", "a moment", None)
    for later in ("checkpoint-6", "checkpoint-8"):
        shutil.rmtree(tmp_path / "run" / later)
    assert run_ranks(trainers_run, 1, "single", tmp_path / "run", "llama", None, None)[0][:2] == (expected[0][0], 5)


def stock_loop(root, is_resuming, split_batches=False, by_hand=False):
    loading = DataLoaderConfiguration(split_batches=split_batches)
    job = Job("ddp", dataloader_config=loading, step_scheduler_with_optimizer=not by_hand)
    if not is_resuming:
        job.train(4)
        job.accelerator.save_state(root / "latest")
        return None
    manager = CheckpointManager(job.accelerator, root / "run")
    manager.load_state(root / "recovered")
    job.train(1)
    manager.load_state(manager.save_state())
    job.train(1)
    return manager.save_state().name


@pytest.mark.parametrize(
    "options",
    [
        {"split_batches": False},
        pytest.param({"split_batches": True}, marks=pytest.mark.wider),
        pytest.param({"by_hand": True}, marks=pytest.mark.wider),
    ],
)
def test_a_step_that_only_the_scheduler_tells(tmp_path, options):
    run_ranks(stock_loop, 2, tmp_path, False, **options)
    (tmp_path / "latest/optimizer.bin").unlink()
    accel_ckpt.recover(tmp_path / "latest", tmp_path / "recovered")
    assert run_ranks(stock_loop, 2, tmp_path, True, **options) == ["checkpoint-6"] * 2


@pytest.mark.parametrize(
    "kind", [hidden_state.WithACritic, pytest.param(hidden_state.WithWorkBetweenSteps, marks=pytest.mark.wider)]
)
def test_found_state_comes_back_with_what_is_left(tmp_path, kind):
    unbroken, _, _ = alone(kind, tmp_path)
    (tmp_path / "checkpoint-3/scheduler.pt").unlink()
    accel_ckpt.recover(tmp_path / "checkpoint-3", tmp_path / "recovered")
    assert alone(kind, tmp_path / "next", tmp_path / "recovered")[0] == unbroken[3:]


def test_found_state_of_each_rank_is_not_taken_from_what_is_left_by_other_ranks(tmp_path):
    run_ranks(train, 2, hidden_state.WithACritic, tmp_path, backend="ddp")
    (tmp_path / "checkpoint-3/scheduler.pt").unlink()
    accel_ckpt.recover(tmp_path / "checkpoint-3", tmp_path / "recovered")
    _, log, _ = alone(hidden_state.WithACritic, tmp_path / "next", tmp_path / "recovered")
    assert "Each of 2 ranks had its own" in log


@pytest.mark.parametrize("harm", [files.flip_bit, pytest.param(Path.unlink, marks=pytest.mark.wider)])
def test_a_lost_found_model_does_not_cost_the_training_state(tmp_path, harm):
    alone(hidden_state.WithAMeanTeacher, tmp_path)
    [file] = (tmp_path / "checkpoint-3/pytorch_model_1").iterdir()
    harm(file)
    report = accel_ckpt.recover(tmp_path / "checkpoint-3", tmp_path / "recovered")
    assert not report.is_whole and "'MeanTeacher.teacher' is damaged" in " ".join(report.notes)
    losses, log, _ = alone(hidden_state.WithAMeanTeacher, tmp_path / "next", tmp_path / "recovered")
    assert len(losses) == 3 and "not exact: MeanTeacher.teacher" in log
