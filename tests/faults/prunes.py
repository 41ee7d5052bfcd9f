"""Kills `prune`, or fills the disk under it, at each of its operations on the run's folder."""

import contextlib
import os
import pickle
import random
import shutil
import traceback
from collections import Counter
from pathlib import Path

from safetensors.torch import load_file

import accel_ckpt
from accel_ckpt.store import abilities
from tests.support import files, mounts
from tests.support.jobs import assert_same_tensors
from tests.support.ranks import run_ranks

from .injection import NEED_SPACE, Fault, Injector

RULES = {"keep_last": 3, "keep_resumable": 1, "yes": True}
"""They remove the first checkpoint, and cut the next two down."""


class _FreesSpace(Injector):
    """A full disk has room again once a file of the run has been deleted."""

    def _before(self, kind, target, half=None):
        self.is_full &= not (kind == "unlink" and ".accel_ckpt" not in str(target) and os.path.lexists(target))
        super()._before(kind, target, half)


def _prune_in_a_fork(top, mount, fault=None):
    """Returns the operations, if it lived to the end."""
    log = Path(f"{top}.operations")
    if not (pid := os.fork()):
        try:
            abilities._known.clear()
            if mount:
                mounts.imitate(mount, lambda path: path.startswith(f"{top}/"))
            injector = _FreesSpace(top)
            injector._fault = fault
            injector.begin_save()
            with contextlib.suppress(accel_ckpt.CheckpointError):
                accel_ckpt.prune(top, **RULES)
            log.write_bytes(pickle.dumps(injector.operations[0]))
        finally:
            os._exit(0)
    os.waitpid(pid, 0)
    return pickle.loads(log.read_bytes()) if log.exists() else None


def _judge(sample, run, mount, expected):
    assert files.tree(run.at(4)) == files.tree(sample.at(4))
    for entry in accel_ckpt.ls(run.top):
        assert entry.is_resumed == (entry.step == 4)
    assert accel_ckpt.verify(run.top, all=True).ok
    for step in (2, 3):
        accel_ckpt.convert(run.at(step), out := run.top.with_name("model"), force=True)
        assert_same_tensors(load_file(out / "model.safetensors"), sample.weights[step])
    _prune_in_a_fork(run.top, mount)
    assert _visible(run.top) == expected


def _visible(top):
    return {name for name in files.tree(top) if "/.accel_ckpt" not in f"/{name}"}


def _campaign(sample, work, mount, count):
    operations = _prune_in_a_fork((unharmed := sample.copied_to(work / "unharmed")).top, mount)
    assert [entry.state for entry in accel_ckpt.ls(unharmed.top)][:-1] == ["weights only"] * 2
    faults = [Fault("kill rank", 0, 0, index) for index in range(len(operations))]
    faults += [Fault("full disk", 0, 0, index) for index, (kind, _) in enumerate(operations) if kind in NEED_SPACE]
    outcomes = Counter()
    for number, fault in enumerate(random.Random(0).sample(faults, min(count, len(faults)))):
        run = sample.copied_to(work / f"run-{number}")
        has_lived = _prune_in_a_fork(run.top, mount, fault) is not None
        try:
            assert os.path.exists(f"{run.top}.fired") and has_lived == (fault.mode == "full disk")
            _judge(sample, run, mount, _visible(unharmed.top))
            outcomes["sound"] += 1
        except (AssertionError, accel_ckpt.CheckpointError):
            outcomes[f"{fault.mode} at {operations[fault.index]}: {traceback.format_exc(3)}"] += 1
        shutil.rmtree(run.top)
    return outcomes, len(faults)


def campaign(sample, work, mount, count):
    """The outcomes of a seeded sample of the faults, and how many there are."""
    return run_ranks(_campaign, 1, sample, work, mount, count, deadline=60 + min(count, 1000))[0]
