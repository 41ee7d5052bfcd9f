"""Small real runs of four checkpoints, by us and by the stock tools, with the live weights at each."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from accelerate.utils import ProjectConfiguration

from accel_ckpt import Best, CheckpointManager
from tests.support.jobs import Job, full_weights
from tests.support.ranks import run_ranks
from tests.support.trainers import On, new_trainer

LOSSES = {1: 3.0, 2: 1.0, 3: 2.0, 4: 2.5}
KINDS = ("ours", "plain Trainer", "stock ZeRO-3", "plain Trainer, ZeRO-3")


@dataclass
class SampleRun:
    top: Path
    names: dict[int, str]
    """Below `top`, by step."""
    weights: dict[int, dict[str, torch.Tensor]]

    def at(self, step):
        return self.top / self.names[step]

    def copied_to(self, folder):
        return SampleRun(shutil.copytree(self.top, folder), self.names, self.weights)


def by_manager(root, backend="zero3", kind="llama", steps=4, **options):
    job, weights = Job(backend, kind=kind), {}
    with CheckpointManager(job.accelerator, root, **options) as manager:
        for step in range(1, steps + 1):
            job.train(1)
            manager.save_state(metrics={"val": LOSSES[step]})
            weights[step] = job.weights()
    return weights


def by_accelerate(root, backend="zero3", kind="llama"):
    project = ProjectConfiguration(str(root), automatic_checkpoint_naming=True)
    job, weights = Job(backend, kind=kind, project_config=project), {}
    for step in LOSSES:
        job.train(1)
        job.accelerator.save_state()
        weights[step] = job.weights()
    return weights


def by_trainer(root, backend, kind="llama", callback=None, resume=None, others=(), **arguments):
    """Its evaluations report `LOSSES` as `eval_val`."""
    weights = {}
    note = On(on_save=lambda state, _: weights.update({state.global_step: full_weights(trainer.model)}))
    arguments = {"max_steps": 4, "save_steps": 1, "eval_strategy": "steps", "eval_steps": 1} | arguments
    trainer = new_trainer(
        backend,
        root,
        kind,
        callback=callback,
        others=[note, *others],
        metric_for_best_model="val",
        greater_is_better=False,
        **arguments,
    )
    trainer.compute_metrics = lambda _: {"val": LOSSES[trainer.state.global_step]}
    trainer.train(resume_from_checkpoint=resume)
    return weights | {"end": full_weights(trainer.model)}


def _make(kind, top):
    if kind == "ours":
        return by_manager(top, keep_best=Best("val"), keep_last=4, tokenizer=transformers.ByT5Tokenizer(extra_ids=0))
    if kind == "stock ZeRO-3":
        return by_accelerate(top)
    return by_trainer(top, "zero3" if kind.endswith("ZeRO-3") else "single")


def sample_run(kind, top):
    weights = run_ranks(_make, 1 if kind == "plain Trainer" else 2, kind, top)[0]
    names = {s: f"checkpoints/checkpoint_{s - 1}" if kind == "stock ZeRO-3" else f"checkpoint-{s}" for s in LOSSES}
    return SampleRun(top, names, weights)
