"""`if accelerator.is_main_process: save_state(...)` under DDP."""

import time

import pytest
import torch.distributed as dist
from accelerate.utils import ProjectConfiguration

from accel_ckpt import CheckpointError, CheckpointManager
from accel_ckpt.training.cluster import roll_call
from tests.support.jobs import Job, assert_same_tensors
from tests.support.ranks import logged, run_ranks


def savers(folder):
    return sorted(int(path.stem.rpartition("_")[2]) for path in folder.glob("random_states_*.pkl"))


def patience(long, short=0.05):
    roll_call.PATIENCE.update({True: 600, None: long, False: short})


def in_turns(root, background):
    job = Job("ddp")
    is_main, everyone = job.rank == 0, [0, 1, 2]
    assert dist.get_world_size() == 3
    with CheckpointManager(job.accelerator, root / "run", every_steps=2, background=background) as manager:

        def saved_by(name):
            manager.wait()
            dist.barrier()
            return savers(root / name)

        patience(0.3)
        for _ in range(2):  # The others have gone on to a vote.
            job.train(1)
            if is_main:
                manager.save_state(root / "best")
            manager.save_if_due()
            patience(600)  # A second long wait would outlast the test.
        assert (saved_by("best"), saved_by("run/checkpoint-2")) == ([0], everyone)
        weights = job.weights()

        if job.rank != 1:  # As with is_local_main_process.
            assert manager.save_state(root / "local") == root / "local"
        assert saved_by("local") == [0]

        for expected in ([0], everyone):  # A late rank brings the longer wait back.
            job.train(1)
            time.sleep(0.7 * (job.rank == 2))
            assert manager.save_state(root / "late") == root / "late"
            assert saved_by("late") == expected

        patience(0.5, 0.5)
        if is_main:  # The others have gone on to a save of their own.
            manager.save_state(root / "first")
        patience(600, 600)
        manager.save_state(root / "second")
        assert (saved_by("first"), saved_by("second")) == ([0], everyone)
        with pytest.raises(CheckpointError, match="different folders"):
            manager.save_state(root / f"rank {job.rank}")

        manager.load_state(root / "best")
        assert_same_tensors(job.weights(), weights)
        patience(0.1)
        if is_main:  # The others have left the block.
            manager.save_state(root / "final")
    assert saved_by("final") == [0]

    job.accelerator.project_configuration = ProjectConfiguration(str(root / "auto"), automatic_checkpoint_naming=True)
    manager = CheckpointManager(job.accelerator, background=background)
    if is_main:
        manager.save_state()
    manager.wait()
    job.train(1)
    patience(600, 600)
    assert manager.save_state().name == "checkpoint_1"
    assert saved_by("auto/checkpoints/checkpoint_1") == everyone
    return logged


@pytest.mark.parametrize("background", [pytest.param(False, marks=pytest.mark.wider), True])
def test_rank_0_saves_alone_and_all_stay_in_step(tmp_path, background):
    lines = [line for lines in run_ranks(in_turns, 3, tmp_path, background, deadline=40) for line in lines]
    assert sum("rank 0 saves alone" in line for line in lines) == 1
