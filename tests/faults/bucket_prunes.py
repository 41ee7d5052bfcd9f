"""Kills `prune` before each request with which it changes a run in a bucket."""

import os
import pickle
import random
import signal
import threading
import traceback
import uuid
from collections import Counter

from safetensors.torch import load_file

import accel_ckpt
from tests.support import files
from tests.support.jobs import assert_same_tensors
from tests.support.ranks import run_ranks
from tests.support.servers import S3_READS, s3_requests

from .prunes import RULES


def killed_at(index, log, work):
    """Does the work in a fork, which dies before that change. Returns the changes, if it lived to the end."""
    changes, lock = [], threading.Lock()

    def before(method, key):
        with lock:
            if method not in S3_READS:
                if len(changes) == index:
                    os.kill(os.getpid(), signal.SIGKILL)
                changes.append((method, key))

    log.unlink(missing_ok=True)
    if not (pid := os.fork()):
        try:
            with s3_requests(before):
                work()
            log.write_bytes(pickle.dumps(changes))
        finally:
            os._exit(0)
    assert os.waitpid(pid, 0)[1] == (0 if log.exists() else signal.SIGKILL)
    return pickle.loads(log.read_bytes()) if log.exists() else None


def _campaign(sample, work, environment, count):
    import s3fs

    os.environ.update(environment, ACCEL_CKPT_CACHE=str(work / "cache"))
    driver = s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)
    driver.mkdir(bucket := uuid.uuid4().hex)

    def pruned_until(index):
        contents = {f"{bucket}/{index}/{name}": content for name, content in files.tree(sample.top).items()}
        driver.pipe(contents)
        # As in a stock save, no model's file is newer than the random states.
        driver.pipe({name: contents[name] for name in contents if name.endswith((".pth", ".pkl"))})
        top = f"s3://{bucket}/{index}"
        return top, killed_at(index, work / "log", lambda: accel_ckpt.prune(top, **RULES))

    def names_in(top):
        return {name.split("/", 2)[2] for name in driver.find(top)}

    def judge(top):
        newest = files.tree(sample.at(4))
        assert {name: driver.cat_file(f"{top}/{sample.names[4]}/{name}") for name in newest} == newest
        listed = accel_ckpt.ls(top)
        assert [entry.step for entry in listed if entry.is_resumed] == [4]
        assert all(entry.state != "damaged" for entry in listed)
        assert all(accel_ckpt.verify(entry.path).ok for entry in listed[:-1] if entry.state != "incomplete")
        for step in (2, 3):
            accel_ckpt.convert(f"{top}/{sample.names[step]}", work / "model", force=True)
            assert_same_tensors(load_file(work / "model/model.safetensors"), sample.weights[step])
        assert accel_ckpt.prune(top, **RULES).ok
        assert names_in(top) == expected

    unharmed, changes = pruned_until(None)
    assert [entry.state for entry in accel_ckpt.ls(unharmed)][:-1] == ["weights only"] * 2
    expected, outcomes = names_in(unharmed), Counter()
    for index in random.Random(0).sample(range(len(changes)), min(count, len(changes))):
        top, has_lived = pruned_until(index)
        try:
            assert not has_lived
            judge(top)
            outcomes["sound"] += 1
        except (AssertionError, accel_ckpt.CheckpointError):
            outcomes[f"killed at {changes[index]}: {traceback.format_exc(3)}"] += 1
        driver.rm(top, recursive=True)
    return outcomes, len(changes)


def campaign(sample, work, environment, count):
    """The outcomes of a seeded sample of the kills, and how many there are. `environment` points at an S3 server."""
    return run_ranks(_campaign, 1, sample, work, environment, count, deadline=120 + 60 * min(count, 100))[0]
