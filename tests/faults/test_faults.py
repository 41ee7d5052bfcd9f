"""A seeded slice of the fault campaign, and the order of flushes and renames, which no kill can show."""

import pytest

from tests.faults.campaign import Campaign
from tests.faults.subjects import SUBJECTS


@pytest.fixture(scope="module", params=[name for name in SUBJECTS if name != "stock"])
def campaign(request, tmp_path_factory):
    return Campaign(request.param, tmp_path_factory.mktemp("faults"))


def test_no_fault_loses_a_checkpoint(campaign):
    assert len(campaign.faults()) >= 300
    outcomes = campaign.tally(campaign.sample(5))
    assert outcomes.keys() == {"sound"}
    assert outcomes["sound"] >= 4


def test_data_and_folders_are_flushed_before_the_commit_and_the_commit_before_any_deletion(campaign):
    leader, follower = (first + second for first, second in campaign.operations)
    staging = "checkpoint-2/.accel_ckpt.staging"
    commit = leader.index(("rename", f"{staging}/.accel_ckpt.json.partial"))
    before, after = leader[:commit], leader[commit:]
    for operations in (before, follower):
        for index, (kind, path) in enumerate(operations):
            if kind in ("create", "write") and path.startswith(staging):
                assert ("flush", path) in operations[index:]
    folders = {
        path.rpartition("/")[0] for kind, path in before + follower if kind == "create" and path.startswith(staging)
    }
    assert {("flush", folder) for folder in {*folders, staging, "checkpoint-2"}} <= set(before)
    assert after[1] == ("flush", staging)
    published = after.index(("rename", f"{staging}/accel_ckpt.json"))
    assert after[published - 1] == after[published + 1] == ("flush", "checkpoint-2")
    old = [operation for operation in after if operation[1].startswith("checkpoint-1")]
    assert after.index(old[0]) > published
    assert next(path for kind, path in old if kind == "unlink") == "checkpoint-1/accel_ckpt.json"
    assert not [path for _, path in before if path.startswith("checkpoint-1")]
