"""Two nodes of two ranks, each seeing only its own folder."""

import os
import shutil
import threading
from pathlib import Path
from unittest import mock

import pytest
from safetensors.torch import load_file

import accel_ckpt
from accel_ckpt import CheckpointError, CheckpointManager
from accel_ckpt.location import LocalPath
from accel_ckpt.training.cluster import nodes
from tests.support import files
from tests.support.command import command
from tests.support.jobs import Job, assert_same_tensors, full_weights
from tests.support.ranks import RanksFailed, logged, run_ranks
from tests.support.trainers import new_trainer


def move_in(disks):
    """Each rank gives the same relative path, as it would on its own machine."""
    nodes.PATIENCE_SECONDS = 0.2
    disk = disks[int(os.environ["RANK"]) * len(disks) // int(os.environ["WORLD_SIZE"])]
    disk.mkdir(exist_ok=True)
    os.chdir(disk)


def train(disks, steps, backend="zero3", die=None, step=None, **options):
    move_in(disks)
    job = Job(backend, seed=steps)
    with CheckpointManager(job.accelerator, "run", keep_last=2, **options) as manager:
        progress = manager.resume()
        weights = job.weights()
        if die and job.rank == 2:
            mock.patch(die, lambda *_: os._exit(9)).start()
        for _ in range(steps):
            job.train(1)
            manager.save_state(step=step)
        return progress and progress.step, weights, job.weights(), job.train(2)


@pytest.mark.parametrize(
    ("backend", "background"),
    [
        ("zero3", True),
        pytest.param("zero2", False, marks=pytest.mark.wider),
        pytest.param("fsdp", False, marks=pytest.mark.wider),
    ],
)
def test_nodes_save_convert_and_resume_in_another_order(tmp_path, backend, background):
    a, b = tmp_path / "a", tmp_path / "b"
    first = run_ranks(train, 4, [a, b], 3, backend, background=background, mirror=tmp_path / "mirror")
    assert_same_tensors(load_file(a / "run/checkpoint-3/unsharded/model/model.safetensors"), first[0][2])
    for disk, others in ((a, "2, 3"), (b, "0, 1")):
        assert [entry.step for entry in accel_ckpt.ls(disk / "run")] == [2, 3]
        assert f"lacks files of rank {others}." in command("verify", disk / "run").out
    assert "lacks files of rank 2, 3" in command("convert", a / "run", tmp_path / "out").err
    assert accel_ckpt.verify(tmp_path / "mirror/checkpoint-3").ok
    for (step, weights, _, losses), expected in zip(run_ranks(train, 4, [b, a], 0, backend), first, strict=True):
        assert_same_tensors(weights, expected[2])
        assert (step, losses) == (3, expected[3])


@pytest.mark.parametrize(
    ("die", "is_kept"),
    [
        ("os.pwrite", False),
        pytest.param("accel_ckpt.store.transaction.ByMarker._commit", True, marks=pytest.mark.wider),
    ],
)
def test_a_node_is_lost_in_mid_save_over_the_only_checkpoint(tmp_path, die, is_kept):
    disks = [tmp_path / "a", tmp_path / "b"]
    before = run_ranks(train, 4, disks, 1)[0][2]
    with pytest.raises(RanksFailed, match=r", 9, "):
        run_ranks(train, 4, disks, 1, die=die, step=1, grace=0.5)
    step, weights, _, _ = run_ranks(train, 2, disks, 0, "zero2")[1]
    assert (step, files.manifest_of(disks[1] / "run/checkpoint-1")["optimizer_steps"]) == (1, 1 + is_kept)
    assert weights["embed.weight"].equal(before["embed.weight"]) != is_kept


def test_a_checkpoint_counts_only_when_every_nodes_part_is_there(tmp_path):
    disks = [tmp_path / "a", tmp_path / "b"]
    run_ranks(train, 4, disks, 2, mirror=tmp_path / "mirror")
    shutil.rmtree(disks[1] / "run/checkpoint-2")
    assert {result[0] for result in run_ranks(train, 4, disks, 0)} == {1}
    assert (disks[0] / "run/damaged/checkpoint-2").is_dir()
    disks[1] = tmp_path / "a new machine"
    with pytest.raises(RanksFailed, match="None of this job's nodes has it"):
        run_ranks(train, 4, disks, 0)
    assert {result[0] for result in run_ranks(train, 4, disks, 0, mirror=tmp_path / "mirror")} == {2}


def on_a_slow_network(root):
    job = Job("zero2")
    visible, names, exists = threading.Event(), LocalPath.names, os.path.exists
    threading.Timer(1, visible.set).start()
    mock.patch("socket.gethostname", return_value=f"machine-{job.rank}").start()
    mock.patch.object(
        LocalPath, "names", lambda self: [n for n in names(self) if visible.is_set() or "probe" not in n]
    ).start()
    mock.patch("os.path.exists", lambda path: exists(path) and (visible.is_set() or "probe" not in str(path))).start()
    CheckpointManager(job.accelerator, root).save_state()
    return logged


def test_machines_that_share_a_slow_file_system_are_one_node(tmp_path):
    assert not [line for line in run_ranks(on_a_slow_network, 2, tmp_path)[0] if "do not share" in line]
    assert files.manifest_of(tmp_path / "checkpoint-0")["nodes"] is None
    assert files.names(tmp_path) == ["checkpoint-0"]


def probed_or_told(root):
    job = Job("zero2")
    job.train(1)
    accelerator, names = job.accelerator, LocalPath.names

    def saved_on(name, **options):
        CheckpointManager(accelerator, **options).save_state(f"{name}/saved")
        return job.rank == 0 and files.manifest_of(Path(name, "saved"))["nodes"]

    # With this patience, a wait for a probe's file would outlast the test.
    nodes.PATIENCE_SECONDS = 600
    (own := root / f"disk {job.rank}").mkdir()
    os.chdir(own)
    found = [saved_on("one machine")]
    mock.patch("socket.gethostname", return_value=f"machine-{job.rank}").start()
    found.append(saved_on("told", storage="local"))
    os.chdir(root)
    with mock.patch.object(LocalPath, "names", lambda self: [n for n in names(self) if "probe" not in n]):
        found.append(saved_on("stale listing"))
    with mock.patch.object(nodes, "_probe", side_effect=AssertionError):
        found.append(saved_on("shared", storage="shared"))

    nodes.PATIENCE_SECONDS = 0.1
    os.chdir(own)
    with pytest.raises(CheckpointError, match='storage="shared" was given, but rank 1 does not see'):
        saved_on("wrong", storage="shared")
    Path("wrong/.saved.accel_ckpt.new").mkdir(parents=True, exist_ok=True)  # As a crash leaves it.
    with pytest.raises(CheckpointError, match='storage="shared" was given, but rank 0 does not see'):
        saved_on("wrong", storage="shared")
    assert not Path("wrong/saved").exists()
    with pytest.raises(ValueError, match="`storage` is"):
        CheckpointManager(accelerator, storage="nfs")
    return found


def test_the_probe_needs_no_listing_and_storage_overrides_it(tmp_path):
    assert run_ranks(probed_or_told, 2, tmp_path, deadline=40)[0] == [[[0], [1]], [[0], [1]], None, None]


def with_trainer(disks, stop_at):
    move_in(disks)
    trainer = new_trainer("zero3", "run", stop_at=stop_at, save_total_limit=1)
    trainer.train(resume_from_checkpoint=True)
    trainer.save_model("final")
    return trainer.losses, full_weights(trainer.model)


@pytest.mark.wider
def test_trainer_on_node_local_disks(tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    losses, weights = run_ranks(with_trainer, 2, [tmp_path / "shared"], None)[1]
    run_ranks(with_trainer, 2, [a, b], 4)
    assert run_ranks(with_trainer, 2, [b, a], None)[1][0] == losses[4:]
    assert_same_tensors(load_file(b / "final/model.safetensors"), weights)
