"""The jobs under test. Each resumes from one checkpoint, keeps only the last, saves, and saves over that save."""

import contextlib
import hashlib

from accelerate.utils import ProjectConfiguration

from accel_ckpt import CheckpointError, CheckpointManager
from tests.support.jobs import Job
from tests.support.trainers import new_trainer

from .injection import Injector


def fingerprint(job):
    """Of the weights, and of the next two losses, which depend on the optimizer, the schedule and the RNG."""
    weights = b"".join(tensor.float().numpy().tobytes() for tensor in job.weights().values())
    return hashlib.sha256(weights + repr(job.train(2)).encode()).hexdigest()


class Subject:
    resumes_in_one_job = 1

    def resume_each(self, roots):
        return [self.resume(root) for root in roots]


class Manager(Subject):
    resumes_in_one_job = 20
    options = (("keep_last", 1),)

    def __init__(self, seed=0):
        self.job = Job("zero3", seed=seed, model={"dropout": 0.1})

    def manager(self, root):
        return CheckpointManager(self.job.accelerator, root, **dict(self.options))

    def first_save(self, root, steps=1):
        self.job.train(steps)
        with self.manager(root) as manager:
            manager.save_state()

    def two_more_saves(self, root, fault):
        injector = Injector(root, fault)
        with self.manager(root) as manager:
            manager.resume()
            injector.start()
            for _ in range(2):
                self.job.train(1)
                injector.begin_save()
                with contextlib.suppress(CheckpointError):  # After a full disk, training goes on.
                    manager.save_state(step=2)
                    manager.wait()
        return injector.operations

    def resume(self, root):
        with self.manager(root) as manager:
            return fingerprint(self.job) if manager.resume() else None


class Background(Manager):
    options = (("keep_last", 1), ("background", True))


class Callback(Subject):
    def __init__(self, seed=0):
        self._seed = seed

    def _trainer(self, root, **arguments):
        return new_trainer("zero3", root, seed=self._seed, save_steps=1, save_total_limit=1, **arguments)

    def first_save(self, root, steps=1):
        self._trainer(root, stop_at=steps).train()

    def two_more_saves(self, root, fault):
        trainer = self._trainer(root, stop_at=3)
        injector, save = Injector(root, fault), trainer._save_checkpoint

        def watched_save(*arguments):
            if trainer.state.global_step == 2:
                injector.start()
            injector.begin_save()
            with contextlib.suppress(CheckpointError):
                save(*arguments)

        trainer._save_checkpoint = watched_save
        trainer.train(resume_from_checkpoint=True)
        return injector.operations

    def resume(self, root):
        trainer = self._trainer(root, stop_at=5, save_strategy="no")
        trainer.train(resume_from_checkpoint=True)
        return repr(trainer.losses) if len(trainer.losses) < 5 else None


class Stock(Subject):
    def __init__(self, seed=0):
        self.project = ProjectConfiguration("unset", automatic_checkpoint_naming=True, total_limit=1)
        self.job = Job("zero3", seed=seed, model={"dropout": 0.1}, project_config=self.project)

    def first_save(self, root, steps=1):
        self.project.set_directories(str(root))
        self.job.train(steps)
        self.job.accelerator.save_state()

    def two_more_saves(self, root, fault):
        injector, accelerator = Injector(root, fault), self.job.accelerator
        self.project.set_directories(str(root))
        accelerator.load_state()
        accelerator.wait_for_everyone()
        self.project.iteration = 1
        injector.start()
        for _ in range(2):
            self.job.train(1)
            injector.begin_save()
            accelerator.save_state(root / "checkpoints/checkpoint_1")
            accelerator.wait_for_everyone()
            injector.note_commit()
            self.project.automatic_checkpoint_naming = False
        return injector.operations

    def resume(self, root):
        self.project.set_directories(str(root))
        self.job.accelerator.load_state()
        return fingerprint(self.job)


SUBJECTS = {"manager": Manager, "background": Background, "trainer": Callback, "stock": Stock}
