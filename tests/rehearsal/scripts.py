"""Training scripts, as functions. `loop` and `unedited` are sound until they are given something to do."""

import os
import random
from contextlib import nullcontext

import numpy as np
import torch
import transformers

from accel_ckpt import CheckpointManager
from tests.support import data, jobs
from tests.support.trainers import On, new_trainer


def loop(root, backend="single", steps=40, weigh=None, after_backward=None, after_step=None, resumes=True, **options):
    job, loader = data.job_with_loader(backend, "shuffled", count=2 * steps, accumulate=options.pop("accumulate", 1))
    with CheckpointManager(job.accelerator, root, **options) as checkpoints:
        if resumes:
            checkpoints.resume()
        for batch in checkpoints.batches(loader):
            with nullcontext() if backend.startswith("zero") else job.accelerator.accumulate(job.model):
                job.accelerator.backward(jobs.loss_of(job.model, batch) * (weigh() if weigh else 1))
                if after_backward:
                    after_backward(job)
                job.optimizer.step()
                job.scheduler.step()
                job.optimizer.zero_grad()
            if after_step:
                after_step(job, checkpoints)
            checkpoints.save_if_due()


def unedited(root, backend="single", callback=None, **arguments):
    new_trainer(backend, root, callback=callback, count=64, **arguments).train()


def call(function, root, options):
    function(root, **options)


# State that no checkpoint tool can find.

batches_seen = 0


def a_global(root):
    def weigh():
        global batches_seen
        batches_seen += 1
        return min(batches_seen / 20, 1)

    loop(root, weigh=weigh)


def a_closure(root):
    """Only every fourth step shows it."""

    def shrinker():
        calls = 0

        def shrink(state, control):
            nonlocal calls
            calls += 1
            if calls % 4 == 0:
                trainer.model.lm_head.weight.data *= 0.99

        return shrink

    shrink = shrinker()
    trainer = new_trainer("single", root, callback=None, others=[On(on_optimizer_step=shrink)])
    trainer.train()


def a_private_generator(root):
    generator = np.random.default_rng(0)

    def mask(samples):
        batch = transformers.default_data_collator(samples)
        batch["input_ids"][:, generator.integers(7)] = int(generator.integers(30))
        return batch

    trainer = new_trainer("single", root, callback=None)
    trainer.data_collator = mask
    trainer.train()


def a_scheduler_that_nobody_knows(root):
    job, loader = data.job_with_loader("single", "shuffled", count=80)
    decay = torch.optim.lr_scheduler.StepLR(job.optimizer.optimizer, step_size=3, gamma=0.5)
    checkpoints = CheckpointManager(job.accelerator, root)
    checkpoints.resume()
    for batch in checkpoints.batches(loader):
        job.accelerator.backward(jobs.loss_of(job.model, batch))
        job.optimizer.step()
        job.optimizer.zero_grad()
        decay.step()
        checkpoints.save_if_due()


def an_order_without_a_seed(root):
    trainer = new_trainer("single", root, callback=None)
    random.Random().shuffle(trainer.train_dataset)
    trainer.train()


def a_loss_without_a_seed(root):
    generator = np.random.default_rng()
    loop(root, weigh=lambda: 1 + generator.random())


def a_seed_after_the_resume(root):
    def seed(state, control):
        if not started:
            started.append(torch.manual_seed(1))

    started = []
    new_trainer("single", root, callback=None, others=[On(on_step_begin=seed)]).train()


def on_one_rank(root):
    def weigh():
        seen.append(1)
        return 1 + len(seen) * int(os.environ["RANK"])

    seen = []
    loop(root, "ddp", weigh=weigh)


def an_average_beside_the_model(root):
    def update(job, _):
        average.weight.data.lerp_(job.module.embed.weight.data, 0.1)

    average = torch.nn.Embedding.from_pretrained(torch.zeros(jobs.VOCABULARY, 13))
    loop(root, after_step=update)


def noisy(root, loses_state=False):
    """As a GPU's atomic additions, which round differently each time."""

    def round_off(job):
        for parameter in job.model.parameters():
            if parameter.grad is not None:
                parameter.grad *= torch.from_numpy(1 + 1e-6 * generator.standard_normal(parameter.shape)).float()

    def weigh():
        seen.append(1)
        return 1 + loses_state * len(seen) / 1000

    generator, seen = np.random.default_rng(), []
    loop(root, weigh=weigh, after_backward=round_off)
