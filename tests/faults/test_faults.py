"""A seeded slice of the fault campaign, and the order of flushes and renames, which no kill can show."""

import errno
import os
from unittest import mock

import pytest

from accel_ckpt import CheckpointError, CheckpointManager
from tests.faults.campaign import Campaign
from tests.faults.injection import HIDDEN
from tests.support.jobs import Job, assert_same_tensors
from tests.support.marks import needs_fault_injection
from tests.support.ranks import run_ranks

pytestmark = [
    needs_fault_injection,
    pytest.mark.skipif(not hasattr(os, "pidfd_open"), reason="this Python was built without os.pidfd_open"),
]


@pytest.fixture(scope="module", params=["manager", pytest.param("background", marks=pytest.mark.wider), "trainer"])
def campaign(request, tmp_path_factory):
    return Campaign(request.param, tmp_path_factory.mktemp("faults"))


def test_no_fault_loses_a_checkpoint(campaign):
    assert len(campaign.faults()) >= 300
    outcomes = campaign.tally(campaign.sample(5))
    assert outcomes.keys() == {"sound"}
    assert outcomes["sound"] >= 4


def assert_flushed(staging, before, follower, *further_folders):
    for operations in (before, follower):
        for index, (kind, path) in enumerate(operations):
            if kind in ("create", "write") and path.startswith(staging):
                assert ("flush", path) in operations[index:]
    made = [path for kind, path in before + follower if kind == "create" and path.startswith(staging)]
    folders = {path.rpartition("/")[0] for path in made}
    assert {("flush", folder) for folder in {*folders, staging, *further_folders}} <= set(before)


def published_by_a_rename(name, leader, follower):
    hidden = f".{name}{HIDDEN}"
    commit = leader.index(("rename", hidden))
    assert_flushed(hidden, leader[:commit], follower)
    assert [path for kind, path in leader[:commit] if kind == "create"][-1] == f"{hidden}/accel_ckpt.json"
    assert not [path for _, path in leader[:commit] + follower if path.startswith(name)]
    assert leader[commit + 1] == ("flush", ".")
    return commit + 1


def published_from_inside(name, leader, follower):
    staging = f"{name}/.accel_ckpt.staging"
    commit = leader.index(("rename", f"{staging}/.accel_ckpt.json.partial"))
    assert_flushed(staging, leader[:commit], follower, name)
    assert leader[commit + 1] == ("flush", staging)
    published = leader.index(("rename", f"{staging}/accel_ckpt.json"))
    assert leader[published - 1] == leader[published + 1] == ("flush", name)
    return published + 1


def test_data_and_folders_are_flushed_before_the_commit_and_the_commit_before_any_deletion(campaign):
    without_probes = ([[o for o in save if ".abilities." not in o[1]] for save in rank] for rank in campaign.operations)
    first, second = zip(*without_probes, strict=True)
    publish = published_from_inside if campaign.subject == "background" else published_by_a_rename
    published, leader = publish("checkpoint-2", *first), first[0]
    old = [operation for operation in leader if operation[1].startswith("checkpoint-1")]
    assert leader.index(old[0]) > published
    assert next(path for kind, path in old if kind == "unlink") == "checkpoint-1/accel_ckpt.json"
    if campaign.subject == "trainer":
        published_by_a_rename("checkpoint-3", *second)
    else:
        published_from_inside("checkpoint-2", *second)


@pytest.mark.wider
def test_no_fault_loses_a_checkpoint_without_rename(tmp_path):
    campaign = Campaign("mountpoint-s3", tmp_path)
    assert campaign.tally(campaign.sample(5)).keys() == {"sound"}


@pytest.mark.wider
@pytest.mark.parametrize("subject", ["autosave", "autosave-disk"])
def test_no_fault_loses_an_autosave(subject, tmp_path):
    campaign = Campaign(subject, tmp_path)
    assert len(campaign.faults()) >= 200
    assert campaign.tally(campaign.sample(5)).keys() == {"sound"}


def full_after_the_commit(root):
    job = Job("ddp")
    manager = CheckpointManager(job.accelerator, root)
    job.train(1)
    manager.save_state(step=1)
    job.train(1)
    full = mock.patch("accel_ckpt.store.replacing.move_up", side_effect=OSError(errno.ENOSPC, "No space left"))
    with full, pytest.raises(CheckpointError, match="No space left"):
        manager.save_state(step=1)
    weights = job.weights()
    job.train(1)
    manager.resume()
    assert_same_tensors(job.weights(), weights)


def test_a_disk_that_fills_after_the_commit_gives_all_ranks_our_error_and_keeps_the_save(tmp_path):
    run_ranks(full_after_the_commit, 2, tmp_path, deadline=40)
