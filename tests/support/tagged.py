"""Quick jobs of one process, for stories about a run's folder."""

import os

from accelerate import Accelerator

import accel_ckpt
from accel_ckpt import CheckpointManager
from tests.support.jobs import Job
from tests.support.ranks import run_ranks


def alone(scenario, *arguments):
    return run_ranks(scenario, 1, *arguments, deadline=40)[0]


def states(root):
    return {entry.name.removeprefix("checkpoint-"): entry.state for entry in accel_ckpt.ls(root)}


class Tagged:
    """A new job in this process, whose every save can be told from the others by a number in its weights."""

    def __init__(self, root=None, **options):
        self.job = Job("single", accelerator=None if "LOCAL_RANK" in os.environ else Accelerator(cpu=True))
        self.manager = CheckpointManager(self.job.accelerator, root, **{"unsharded": False, **options})

    @property
    def tag(self):
        return int(self.job.module.seen[0])

    def save(self, tag, *folder, poison=None, **options):
        self.job.train(1)
        self.job.module.seen.fill_(tag)
        if poison:
            self.job.module.scale.data.fill_(poison)
        return self.manager.save_state(*folder, **options)

    def resumed(self):
        with self.manager:
            return self.manager.resume() and self.tag
