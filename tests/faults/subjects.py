"""The jobs under test. Each resumes from one checkpoint, keeps only the last, saves, and saves over that save."""

import contextlib
import hashlib
import re
from unittest import mock

import torch
import transformers
from accelerate.utils import ProjectConfiguration

from accel_ckpt import CheckpointCallback, CheckpointError, CheckpointManager
from tests.support import data, mounts
from tests.support.arguments import new_arguments
from tests.support.jobs import VOCABULARY, Job
from tests.support.trainers import On, RecordingTrainer


def fingerprint(job):
    """Of the weights, and of the next two losses, which depend on the optimizer, the schedule and the RNG."""
    weights = b"".join(tensor.float().numpy().tobytes() for tensor in job.weights().values())
    return hashlib.sha256(weights + repr(job.train(2)).encode()).hexdigest()


class Subject:
    resumes_in_one_job = 40

    def resume_each(self, roots):
        return [self.resume(root) for root in roots]


class Manager(Subject):
    options = (("keep_last", 1),)

    def __init__(self, seed=0):
        self.job = Job("zero3", seed=seed, model={"dropout": 0.1})

    def manager(self, root):
        return CheckpointManager(self.job.accelerator, root, **dict(self.options))

    def first_save(self, root, steps=1):
        self.job.train(steps)
        with self.manager(root) as manager:
            manager.save_state()

    def two_more_saves(self, root, injector):
        with self.manager(root) as manager:
            manager.resume()
            for _ in range(2):
                self.job.train(1)
                injector.begin_save()
                with contextlib.suppress(CheckpointError):  # After a full disk, training goes on.
                    manager.save_state(step=2)
                    manager.wait()

    def resume(self, root):
        with self.manager(root) as manager:
            return fingerprint(self.job) if manager.resume() else None


class Background(Manager):
    options = (("keep_last", 1), ("background", True))


class Autosaving(Manager):
    """Its two saves are autosaves, and it never reaches a clean end."""

    mount = "tmpfs"

    def __init__(self, seed=0):
        super().__init__(seed)
        mock.patch("accel_ckpt.catalog.lineage.place_of", lambda _: "here").start()  # The campaign moves the folders.
        mock.patch("accel_ckpt.training.autosave.folder.kind_of_mount", lambda _: self.mount).start()
        mock.patch("accel_ckpt.training.autosave.folder._LEFT_TO_OTHERS", 0).start()  # The real disk may be full.
        mock.patch("accel_ckpt.training.autosave.pace.Pace.is_due", lambda *_: False).start()

    def manager(self, root):
        return CheckpointManager(self.job.accelerator, root / "run", autosave=root / "fast")

    def two_more_saves(self, root, injector):
        manager = self.manager(root)
        manager.resume()
        for _ in range(2):
            self.job.train(1)
            manager._core.triggers.take_vote()
            injector.begin_save()
            manager._core.triggers.is_autosave_due = True
            manager.save_if_due()
            manager.wait()


class AutosavingToADisk(Autosaving):
    mount = "ext4"


class OnGcsfuse(Manager):
    mount = "gcsfuse"

    def __init__(self, seed=0):
        super().__init__(seed)
        mounts.imitate(self.mount, lambda path: re.search(r"/(run|after|read)-[^/]*/.", path))


class OnMountpoint(OnGcsfuse):
    mount = "mountpoint-s3"


class Callback(Subject):
    def __init__(self, seed=0):
        self._seed = seed

    def _trainer(self, root, steps, **arguments):
        """It stops after so many steps of its own. One layer makes the same files as many."""
        arguments = new_arguments("zero3", root, save_steps=1, save_total_limit=1, **arguments)
        torch.manual_seed(self._seed)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        config = transformers.LlamaConfig(vocab_size=VOCABULARY, attention_dropout=0.1, **sizes)

        def stop(state, control):
            control.should_training_stop |= len(trainer.losses) == steps

        trainer = RecordingTrainer(
            transformers.LlamaForCausalLM(config),
            arguments,
            train_dataset=[{"input_ids": data.sample(index), "labels": data.sample(index)} for index in range(24)],
            data_collator=transformers.default_data_collator,
            processing_class=transformers.ByT5Tokenizer(extra_ids=0),
            callbacks=[On(on_step_end=stop), CheckpointCallback()],
        )
        assert trainer.is_deepspeed_enabled
        return trainer

    def first_save(self, root, steps=1):
        self._trainer(root, steps).train()

    def two_more_saves(self, root, injector):
        trainer = self._trainer(root, 2)
        save = trainer._save_checkpoint

        def watched_save(*arguments):
            injector.begin_save()
            with contextlib.suppress(CheckpointError):
                save(*arguments)

        trainer._save_checkpoint = watched_save
        trainer.train(resume_from_checkpoint=True)

    def resume(self, root):
        trainer = self._trainer(root, 2, save_strategy="no")
        trainer.train(resume_from_checkpoint=True)
        return repr(trainer.losses) if trainer.state.global_step > 2 else None


class Stock(Subject):
    resumes_in_one_job = 1

    def __init__(self, seed=0):
        self.project = ProjectConfiguration("unset", automatic_checkpoint_naming=True, total_limit=1)
        self.job = Job("zero3", seed=seed, model={"dropout": 0.1}, project_config=self.project)

    def first_save(self, root, steps=1):
        self.project.set_directories(str(root))
        self.job.train(steps)
        self.job.accelerator.save_state()

    def two_more_saves(self, root, injector):
        accelerator = self.job.accelerator
        self.project.set_directories(str(root))
        accelerator.load_state()
        accelerator.wait_for_everyone()
        self.project.iteration = 1
        for _ in range(2):
            self.job.train(1)
            injector.begin_save()
            accelerator.save_state(root / "checkpoints/checkpoint_1")
            accelerator.wait_for_everyone()
            injector.note_commit()
            self.project.automatic_checkpoint_naming = False

    def resume(self, root):
        self.project.set_directories(str(root))
        self.job.accelerator.load_state()
        return fingerprint(self.job)


SUBJECTS = {
    "manager": Manager,
    "background": Background,
    "trainer": Callback,
    "autosave": Autosaving,
    "autosave-disk": AutosavingToADisk,
    "gcsfuse": OnGcsfuse,
    "mountpoint-s3": OnMountpoint,
    "stock": Stock,
}
