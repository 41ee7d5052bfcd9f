"""What training waits for: two meetings in a background save, none in a step, and nobody's disk in a collective."""

import os
import signal
import threading
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import accel_ckpt
from accel_ckpt import CheckpointManager
from accel_ckpt.training import preemption
from accel_ckpt.training.cluster.exchange import Exchange
from tests.support import jobs
from tests.support.jobs import Job, assert_same_tensors
from tests.support.marks import needs_fsdp2_full_state
from tests.support.ranks import RanksFailed, run_ranks
from tests.support.trainers import new_trainer
from tests.training.cluster.test_nodes import move_in


def recording_meetings():
    """Those of the training thread."""
    actions, run = [], Exchange.run

    def record(exchange, action, *rest):
        actions.extend([action] * (threading.current_thread() is threading.main_thread()))
        return run(exchange, action, *rest)

    Exchange.run = record
    return actions


def meetings_of_the_manager(root, backend, kind, disks):
    if disks:
        move_in(disks)
    job, meetings, counts = Job(backend, kind=kind), recording_meetings(), []
    job.accelerator.register_save_state_pre_hook(lambda *_: None)
    with CheckpointManager(job.accelerator, root, every_steps=2, keep_last=1, background=True) as manager:
        for _ in range(6):
            job.train(1)
            meetings.clear()
            manager.save_if_due()
            counts.append(len(meetings))
    return counts


@pytest.mark.parametrize(
    ("backend", "kind", "is_split"),
    [
        pytest.param("ddp", "lora", False, marks=pytest.mark.wider),
        ("zero3", "net", True),
        pytest.param("fsdp", "net", False, marks=pytest.mark.wider),
    ],
)
def test_a_background_save_has_two_meetings_and_a_step_none(tmp_path, backend, kind, is_split):
    root, disks = ("run", [tmp_path / "a", tmp_path / "b"]) if is_split else (tmp_path, None)
    for counts in run_ranks(meetings_of_the_manager, 2, root, backend, kind, disks, deadline=60):
        assert counts[2:] == [0, 2, 0, 2]
        assert counts[:2] == [0, 2] or is_split


def meetings_of_trainer(root, backend, kind):
    import transformers

    meetings, counts = recording_meetings(), []

    class Counts(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            counts.append(len(meetings))
            meetings.clear()

    trainer = new_trainer(backend, root, kind=kind, max_steps=6, save_steps=2, callback={"background": True})
    trainer.add_callback(Counts())
    assert trainer.args.world_size == 2
    trainer.train()
    return counts[1:]


@pytest.mark.parametrize(
    ("backend", "kind"),
    [
        ("ddp", "llama"),
        pytest.param("zero3", "lora", marks=pytest.mark.wider),
        pytest.param("fsdp", "llama", marks=pytest.mark.wider),
    ],
)
def test_so_does_trainers(tmp_path, backend, kind):
    assert run_ranks(meetings_of_trainer, 2, tmp_path, backend, kind, deadline=60) == [[0, 2, 0, 2, 0]] * 2


def steps_that_save(root):
    job, saved = Job("ddp"), []
    assert job.world == 2
    with CheckpointManager(job.accelerator, root) as manager:
        for step in range(1, 8):
            job.train(1)
            if step == 2 or (step == 4 and job.rank == 1):
                signal.raise_signal(signal.SIGUSR1)
            if step == 7 and job.rank == 0:  # Until the other has gone past its call.
                dist.barrier()
            if manager.save_if_due():
                saved.append(step)
            if step == 7 and job.rank == 1:
                dist.barrier()
    return saved


def test_a_signal_to_all_saves_at_once_and_a_signal_to_one_a_step_later(tmp_path):
    assert run_ranks(steps_that_save, 2, tmp_path, deadline=40) == [[2, 5]] * 2


def wanted_at_the_last_step(root, how):
    if how == "trainer":
        trainer = new_trainer("ddp", root, max_steps=2, save_strategy="no", callback={})
        trainer.model.register_forward_hook(lambda *_: signal_rank_1(trainer.state.global_step == 1))
        return trainer.train().global_step
    job = Job("ddp")
    manager = CheckpointManager(job.accelerator, root)
    loader = torch.utils.data.DataLoader(range(2))
    for step in manager.batches(loader) if how == "batches" else range(2):
        job.train(1)
        signal_rank_1(step == 1)
        manager.save_if_due()
    return how == "close" and manager.close()


def signal_rank_1(is_time):
    if is_time and dist.get_rank() == 1:
        signal.raise_signal(signal.SIGUSR1)


@pytest.mark.parametrize("how", ["batches", "close", "trainer"])
def test_a_signal_to_one_rank_in_the_last_step_saves(tmp_path, how):
    run_ranks(wanted_at_the_last_step, 2, tmp_path, how, deadline=40)
    assert [each.step for each in accel_ckpt.ls(tmp_path)] == [2]


def terminated_in_a_long_step(root):
    preemption._LEAST_PATIENCE_SECONDS = 0.5
    job = Job("ddp")
    manager = CheckpointManager(job.accelerator, root)
    for step in range(1, 6):
        for batch in range(8):
            job.accelerator.sync_gradients = False
            manager.save_if_due()
            time.sleep(0.1)
            if (step, batch, job.rank) == (2, 0, 1):
                signal.raise_signal(signal.SIGTERM)
        job.accelerator.sync_gradients = True
        job.train(1)
        manager.save_if_due()


@pytest.mark.wider
def test_sigterm_to_one_rank_waits_for_steps_of_many_batches(tmp_path):
    with pytest.raises(RanksFailed, match=r"exit codes \[143, 143\]"):
        run_ranks(terminated_in_a_long_step, 2, tmp_path, grace=20)
    assert [each.step for each in accel_ckpt.ls(tmp_path)] == [3]


class Summed:
    def state_dict(self):
        dist.all_reduce(total := torch.ones(1))
        return {"total": total}

    def load_state_dict(self, state):
        dist.broadcast(state["total"], 0)


def beside_a_slow_hook(folder):
    job = Job("ddp")
    job.accelerator.register_for_checkpointing(Summed())
    job.accelerator.register_save_state_pre_hook(lambda *_: time.sleep((_LIMIT + 0.5) * (job.rank == 0)))
    manager = CheckpointManager(job.accelerator, background=True)
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=_LIMIT))
    manager.save_state(folder)
    with slow_on_rank_0(torch, "load", lambda file, *_: "custom" in str(file)):
        manager.load_state(folder)


@pytest.mark.wider
def test_a_registered_objects_collectives_wait_for_no_disk(tmp_path):
    run_ranks(beside_a_slow_hook, 2, tmp_path / "step", deadline=40)
    assert accel_ckpt.verify(tmp_path / "step").ok


def block_torchs_client(root):
    """As NCCL does in a group's first collective."""
    job = Job("ddp")
    store = dist.distributed_c10d._get_default_store()
    with CheckpointManager(job.accelerator, root, background=True, timeout=10) as manager:
        job.train(1)
        manager.save_state()
        if job.rank:
            return store.get("communicator")
        manager.wait()
        store.set("communicator", "made")
    return None


def test_a_background_save_goes_on_while_torchs_client_waits(tmp_path):
    assert run_ranks(block_torchs_client, 2, tmp_path, deadline=40)[1] == b"made"


_LIMIT = 2


def slow_on_rank_0(target, name, is_slow):
    real, seen = getattr(target, name), set()

    def call(*given, **named):
        if dist.get_rank() == 0 and (what := is_slow(*given)) and what not in seen:
            seen.add(what)
            time.sleep(_LIMIT + 0.5)
        return real(*given, **named)

    return mock.patch.object(target, name, call)


def under_a_short_limit(backend, folder, is_loading, slow_step):
    from accel_ckpt.training.backends.deepspeed.internals import files as engine_files
    from accel_ckpt.training.backends.fsdp.files import SavedState
    from accel_ckpt.training.load import reshard

    config = {"zero": {"stage3_param_persistence_threshold": 20}} if backend == "zero3" else None
    job = Job(backend, seed=is_loading, config=config)
    assert job.world == 2
    job.train(1)
    manager = CheckpointManager(job.accelerator, unsharded=False)
    slow = {
        "weights": lambda: slow_on_rank_0(os, "fsync", lambda file: _is_weights_file(file)),
        "by name": lambda: slow_on_rank_0(reshard, "read_weights", lambda *_: True),
        "shard": lambda: slow_on_rank_0(engine_files, "read_state", lambda file: "optim" in str(file)),
        "FSDP's": lambda: slow_on_rank_0(SavedState, "finish", lambda *_: True),
    }
    groups = list(dist.distributed_c10d._world.pg_map)
    dist.barrier()
    for group in groups if slow_step else ():
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=_LIMIT), group)
    with slow.get(slow_step, mock.MagicMock)():
        (manager.load_state if is_loading else manager.save_state)(folder)
    for group in groups:
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=60), group)
    return jobs.full_weights(job.model if backend.startswith("fsdp1") else job.module)


def _is_weights_file(descriptor):
    return os.readlink(f"/proc/self/fd/{descriptor}").endswith(("pytorch_model_fsdp.bin", "model_states.pt"))


@pytest.mark.parametrize(
    ("saver", "slow_write", "loader", "slow_read"),
    [
        pytest.param("fsdp-full", "weights", "zero2", "by name", marks=[pytest.mark.wider, needs_fsdp2_full_state]),
        ("zero3", "weights", "zero3", "shard"),
        pytest.param("fsdp1-full", "weights", "zero3", "by name", marks=pytest.mark.wider),
        pytest.param("fsdp1", None, "fsdp1", "FSDP's", marks=pytest.mark.wider),
    ],
)
def test_a_disk_may_be_slower_than_the_process_groups_limit(tmp_path, saver, slow_write, loader, slow_read):
    saved, _ = run_ranks(under_a_short_limit, 2, saver, tmp_path / "step", False, slow_write, deadline=60)
    loaded, _ = run_ranks(under_a_short_limit, 2, loader, tmp_path / "step", True, slow_read, deadline=60)
    assert_same_tensors(loaded, {name: value.to(loaded[name].dtype) for name, value in saved.items()})
