"""The save on the first Ctrl-C, and after an exception."""

import errno
import os
import signal
import subprocess
import sys
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import accel_ckpt
from accel_ckpt import CheckpointManager
from accel_ckpt.store import disk
from accel_ckpt.training import preemption
from accel_ckpt.training.cluster import roll_call
from tests.support import data
from tests.support.jobs import Job
from tests.support.marks import needs_trainer_on_cpu_ranks
from tests.support.ranks import RanksFailed, logged, run_ranks
from tests.support.trainers import On, new_trainer


def saved(root):
    return [(entry.step, entry.state) for entry in accel_ckpt.ls(root)]


def as_in_a_terminal():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    roll_call.PATIENCE[None] = 2


def out_of_memory():
    raise torch.OutOfMemoryError("in the evaluation")


def trainer_that_meets(fault, backend, root, **options):
    """At step 3, after which it evaluates. Returns its losses, and what `train` raised."""
    as_in_a_terminal()
    rank = int(os.environ["RANK"])

    def at_step_begin(state, _):
        if state.global_step == 2 and (fault == "Ctrl-C" or (fault == "Ctrl-C on rank 1" and rank == 1)):
            os.killpg(0, signal.SIGINT)  # The rank's own group, which holds its loader workers.
        if state.global_step == 2 and fault == "Ctrl-C twice":
            signal.raise_signal(signal.SIGINT), signal.raise_signal(signal.SIGINT)
        if state.global_step == 2 and fault == "Ctrl-C twice under torchrun":
            os.environ["TORCHELASTIC_RUN_ID"] = "0"
            signal.raise_signal(signal.SIGINT), signal.raise_signal(signal.SIGTERM)

    def at_step_end(state, control):
        if fault == "average swapped in" and control.should_evaluate:
            for parameter in trainer.model.parameters():
                parameter.data.mul_(0.99)

    def in_the_last_layer(module, *_):
        if module.training or fault in (None, "in the metrics") or fault.startswith("Ctrl-C"):
            return
        if fault == "full disk":
            mock.patch.object(disk.DurableFile, "write_at", side_effect=OSError(errno.ENOSPC, "No space")).start()
        if fault == "in different places" and rank == 1:
            dist.all_reduce(torch.ones(1), async_op=True)
        if fault != f"not on rank {rank}":
            out_of_memory()

    events = On(on_step_begin=at_step_begin, on_step_end=at_step_end)
    if fault == "in the metrics":
        events = On(on_evaluate=lambda *_: out_of_memory())
    options = {"max_steps": 5, "eval_strategy": "steps", "eval_steps": 3, "save_steps": 2} | options
    trainer = new_trainer(backend, root, others=[events], **options)
    last = [module for name, module in trainer.model.named_modules() if name.endswith("mlp")][-1]
    last.register_forward_pre_hook(in_the_last_layer)
    try:
        trainer.train(resume_from_checkpoint=True)
    except (KeyboardInterrupt, torch.OutOfMemoryError) as error:
        if fault.startswith("not on rank"):
            raise SystemExit(7 if any("not all ranks have raised" in line for line in logged) else 8) from error
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        return trainer.losses, type(error), logged
    return trainer.losses, None, logged


@pytest.mark.parametrize(
    ("fault", "backend", "options"),
    [
        pytest.param("Ctrl-C", "ddp", {"dataloader_num_workers": 1}, marks=needs_trainer_on_cpu_ranks),
        pytest.param("Ctrl-C on rank 1", "zero3", {"callback": {"background": True}}, marks=pytest.mark.wider),
        pytest.param("in a layer", "ddp", {}, marks=[pytest.mark.wider, needs_trainer_on_cpu_ranks]),
        ("in a layer", "zero3", {}),
        pytest.param("in a layer", "fsdp", {}, marks=[pytest.mark.wider, needs_trainer_on_cpu_ranks]),
        pytest.param(
            "in a layer", "zero2", {"callback": {"background": "overlap"}, "kind": "lora"}, marks=pytest.mark.wider
        ),
        pytest.param(
            "in a layer",
            "ddp",
            {"eval_strategy": "epoch", "count": 12, "callback": {"background": True}},
            marks=[pytest.mark.wider, needs_trainer_on_cpu_ranks],
        ),
        pytest.param("in the metrics", "fsdp", {}, marks=[pytest.mark.wider, needs_trainer_on_cpu_ranks]),
        pytest.param("in the metrics", "fsdp1", {}, marks=[pytest.mark.wider, needs_trainer_on_cpu_ranks]),
    ],
)
def test_a_trainer_saves_and_goes_on_as_if_unbroken(tmp_path, fault, backend, options):
    unbroken = run_ranks(trainer_that_meets, 2, None, backend, tmp_path / "unbroken", **options)
    first = run_ranks(trainer_that_meets, 2, fault, backend, tmp_path / "run", deadline=60, **options)
    is_ctrl_c, step = fault.startswith("Ctrl-C"), 4 if fault == "Ctrl-C on rank 1" else 3
    assert [kind for _, kind, _ in first] == [KeyboardInterrupt if is_ctrl_c else torch.OutOfMemoryError] * 2
    assert saved(tmp_path / "run") == [(2, "complete"), (step, "complete")], first[0][2]
    assert accel_ckpt.status(tmp_path / "run").state == ("stopped" if is_ctrl_c else "crashed")
    second = run_ranks(trainer_that_meets, 2, None, backend, tmp_path / "run", seed=1, **options)
    assert [a[0] + b[0] for a, b in zip(first, second, strict=True)] == [each[0] for each in unbroken]
    assert accel_ckpt.diff(tmp_path / "run", tmp_path / "unbroken").equal


@needs_trainer_on_cpu_ranks
@pytest.mark.parametrize(
    ("fault", "backend", "reason"),
    [
        ("average swapped in", "ddp", "no longer that step's"),
        pytest.param("average swapped in", "fsdp", "no longer that step's", marks=pytest.mark.wider),
        ("in different places", "ddp", "different places"),
        ("full disk", "ddp", "No space"),
        pytest.param("in a layer", "fsdp1", "The save after the OutOfMemoryError failed", marks=pytest.mark.wider),
        pytest.param("Ctrl-C twice", "ddp", "Press it again", marks=pytest.mark.wider),
        ("Ctrl-C twice under torchrun", "ddp", "Press it again"),
    ],
)
def test_in_doubt_there_is_no_save_and_the_exception_stays(tmp_path, fault, backend, reason):
    found = run_ranks(trainer_that_meets, 2, fault, backend, tmp_path, deadline=60)
    assert {kind for _, kind, _ in found} == {KeyboardInterrupt if "Ctrl-C" in fault else torch.OutOfMemoryError}
    assert saved(tmp_path) == [(2, "complete")]
    assert any(reason in line for line in found[0][2]), found[0][2]


@pytest.mark.parametrize(
    ("spared", "backend"),
    [
        pytest.param(0, "ddp", marks=[pytest.mark.wider, needs_trainer_on_cpu_ranks]),
        pytest.param(1, "ddp", marks=needs_trainer_on_cpu_ranks),
        pytest.param(0, "zero3", marks=pytest.mark.wider),
        pytest.param(1, "fsdp", marks=[pytest.mark.wider, needs_trainer_on_cpu_ranks]),
    ],
)
def test_a_rank_that_raises_alone_does_not_hang(tmp_path, spared, backend):
    with pytest.raises(RanksFailed) as failure:
        run_ranks(trainer_that_meets, 2, f"not on rank {spared}", backend, tmp_path, deadline=60, grace=20)
    assert failure.value.exit_codes == [1 if rank == spared else 7 for rank in range(2)]
    assert saved(tmp_path) == [(2, "complete")]
    assert "OutOfMemoryError: in the evaluation" in accel_ckpt.status(tmp_path).cause


class Samples(data.Indexed):
    fails = False

    def __getitem__(self, index):
        return out_of_memory() if self.fails else super().__getitem__(index)


def loop_that_meets(fault, backend, root):
    """An epoch has four steps."""
    as_in_a_terminal()
    job, losses, samples = Job(backend, model={"dropout": 0.1}), [], Samples(16)
    loader = job.accelerator.prepare(torch.utils.data.DataLoader(samples, batch_size=2, shuffle=True))

    def at(place, step=2):
        if fault == place and len(losses) == step:
            signal.raise_signal(signal.SIGINT) if place == "Ctrl-C" else out_of_memory()

    try:
        with CheckpointManager(job.accelerator, root) as manager:
            manager.resume()
            for _, batches in manager.epochs(loader, 2):
                at("at an epoch's start", 4)
                for batch in batches:
                    at("in the next step"), at("in the next epoch", 4)
                    losses.append(job.step(batch))
                    at("before save_if_due"), at("Ctrl-C")
                    manager.save_if_due()
                    samples.fails = fault == "in the data" and len(losses) == 2
                    if fault == "after a further step" and len(losses) == 2:
                        job.step(batch), at(fault)
                    at("after save_if_due")
                at("at an epoch's end", 4)
    except (KeyboardInterrupt, torch.OutOfMemoryError):
        return losses
    assert fault is None
    return losses


@pytest.mark.parametrize(
    ("fault", "backend", "step"),
    [
        ("Ctrl-C", "ddp", 2),
        ("after save_if_due", "zero3", 2),
        pytest.param("after save_if_due", "fsdp", 2, marks=pytest.mark.wider),
        pytest.param("after save_if_due", "fsdp1", 2, marks=pytest.mark.wider),
        ("at an epoch's end", "ddp", 4),
        pytest.param("at an epoch's start", "ddp", 4, marks=pytest.mark.wider),
    ],
)
def test_a_loop_saves_and_goes_on_as_if_unbroken(tmp_path, fault, backend, step):
    unbroken = run_ranks(loop_that_meets, 2, None, backend, tmp_path / "unbroken")
    first = run_ranks(loop_that_meets, 2, fault, backend, tmp_path / "run", deadline=60)
    assert saved(tmp_path / "run") == [(step, "complete")]
    second = run_ranks(loop_that_meets, 2, None, backend, tmp_path / "run")
    assert [a + b for a, b in zip(first, second, strict=True)] == unbroken


@pytest.mark.parametrize(
    "fault", ["in the next step", "in the next epoch", "before save_if_due", "in the data", "after a further step"]
)
def test_a_loop_does_not_save_once_training_has_gone_on(tmp_path, fault):
    run_ranks(loop_that_meets, 2, fault, "ddp", tmp_path, deadline=60)
    assert saved(tmp_path) == []


def loop_under_autocast(root):
    job = Job("single")
    job.module.unused = torch.nn.Parameter(torch.ones(3, dtype=torch.float16), requires_grad=False)
    with pytest.raises(torch.OutOfMemoryError), CheckpointManager(job.accelerator, root) as manager:
        for step, batch in enumerate(manager.batches(torch.utils.data.DataLoader(Samples(), batch_size=2)), 1):
            job.step(batch)
            with torch.autocast("cpu", torch.bfloat16):
                manager.save_if_due()
            if step == 3:
                out_of_memory()


def test_weights_of_several_types_are_sampled_under_autocast(tmp_path):
    run_ranks(loop_under_autocast, 1, tmp_path)
    assert saved(tmp_path) == [(3, "complete")]


def ctrl_c_where_no_save_follows(root):
    as_in_a_terminal()
    job, heard = Job("single"), []

    def step():
        job.train(1)
        manager.save_if_due()

    with CheckpointManager(job.accelerator, root) as manager, pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)  # Before the first step.

    with pytest.raises(KeyboardInterrupt), manager:
        step()
        signal.raise_signal(signal.SIGINT)
        heard.append("the block goes on")

    preemption._LEAST_PATIENCE_SECONDS = 0.1
    step()
    with pytest.raises(KeyboardInterrupt):  # Without `with`, nothing says that the loop has ended.
        signal.raise_signal(signal.SIGINT)
        time.sleep(60)
    manager.close()

    signal.signal(signal.SIGINT, lambda *_: heard.append("the script's handler"))
    with manager:
        step()
        signal.raise_signal(signal.SIGINT)
        step()
    return heard


def test_ctrl_c_is_never_lost_and_a_scripts_handler_decides(tmp_path):
    assert run_ranks(ctrl_c_where_no_save_follows, 1, tmp_path, deadline=40) == [
        ["the block goes on", "the script's handler"]
    ]
    assert saved(tmp_path) == []


def printing_into_a_pipe(root, number):
    """As with `python train.py | tee log`, where the signal comes to both."""
    as_in_a_terminal()
    reader = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
    os.dup2(reader.stdin.fileno(), 1)
    with open(1, "w", buffering=1, closefd=False) as sys.stdout:
        send = On(on_step_begin=lambda state, _: state.global_step == 2 and (os.killpg(0, number), reader.wait()))
        with pytest.raises(KeyboardInterrupt if number == signal.SIGINT else SystemExit):
            new_trainer("single", root, others=[send], logging_steps=1).train()
    sys.stdout = sys.__stdout__


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_that_also_ends_the_reader_of_the_output_saves(tmp_path, number):
    run_ranks(printing_into_a_pipe, 1, tmp_path, number, deadline=40)
    assert saved(tmp_path) == [(3, "complete")]


def rejecting_a_step(root, step):
    job = Job("single")
    manager = CheckpointManager(job.accelerator, root, every_steps=3, keep_last=1)
    with pytest.raises(ValueError, match="spike"), manager:
        manager.resume()
        for number, _ in enumerate(manager.batches(torch.utils.data.DataLoader(range(9))), 1):
            job.train(1)
            manager.save_if_due()
            if number == step:
                raise ValueError("a spike, see https://bob:hunter2@host.invalid/x?signature=abc123")


def test_a_state_that_the_script_rejects_takes_no_checkpoints_place(tmp_path):
    run_ranks(rejecting_a_step, 1, tmp_path, 5)
    assert [step for step, _ in saved(tmp_path)] == [3, 5]
    recorded = (tmp_path / ".accel_ckpt.journal").read_text()
    assert "host.invalid/x" in recorded and "hunter2" not in recorded and "abc123" not in recorded


def test_a_crash_before_any_save_leaves_the_folder_empty(tmp_path):
    run_ranks(rejecting_a_step, 1, tmp_path, 1)
    assert not list(tmp_path.iterdir())


def test_a_failed_evaluation_after_the_last_step_is_not_saved_over(tmp_path):
    run_ranks(trainer_that_meets, 1, "in the metrics", "single", tmp_path, max_steps=3)
    assert [step for step, _ in saved(tmp_path)] == [2]
