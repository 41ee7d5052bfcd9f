"""The smallest real jobs of both frontends. A script drives one, and yields whenever it wants a step of training."""

import math
from dataclasses import dataclass

import torch
import transformers
from accelerate import Accelerator

from accel_ckpt import Best, CheckpointCallback, CheckpointManager
from tests.support.trainers import On

HEALTH = {"finite": 0.0, "NaN": math.nan, "Inf": math.inf}
SAMPLES = 200
RESUME = "resume"
_END = object()


@dataclass(frozen=True)
class Policy:
    keep_last: int | None
    keep_every: int | None
    best: int | None
    """How many of the lowest scores to keep."""
    background: bool
    keep_resumable: int | None = None
    is_stock_limit: bool = True
    """Whether a Trainer gets `keep_last` as its `save_total_limit`."""

    def options(self):
        best = self.best and Best("score", count=self.best)
        rules = {"keep_every": self.keep_every, "keep_best": best, "keep_resumable": self.keep_resumable}
        return rules | {"background": self.background}


class Tagged(torch.nn.Module):
    """Training leaves its weights as they are. It remembers the last sample that it saw."""

    def __init__(self):
        super().__init__()
        self.health, self.tag = torch.nn.Parameter(torch.zeros(2)), torch.nn.Parameter(torch.zeros(2))

    def forward(self, sample):
        self.sample = int(sample)
        return {"loss": (self.tag * 0).sum() + (self.health * 0).sum()}


class TaggedJob:
    """`run` takes RESUME, a checkpoint's folder, or None to load nothing."""

    def __init__(self, root, mirror, policy):
        self.root, self.mirror, self.policy, self.model = root, mirror, policy, Tagged()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.0)

    def tags(self):
        """That of the weights and that of the optimizer. 0 if nothing was loaded."""
        moment = self.optimizer.state.get(self.model.tag, {}).get("exp_avg", [0])
        return int(self.model.tag.data[0]), int(moment[0])

    def _stamp(self, tag, health):
        self.model.tag.data.fill_(tag)
        self.model.health.data.fill_(HEALTH[health])
        self.optimizer.state[self.model.tag]["exp_avg"].fill_(tag)

    def save(self, tag, health, score):
        self._stamp(tag, health)
        self._save({"tag": tag, "score": score})
        self._stamp(-1, "finite" if health != "finite" else "NaN")  # A background save must not see this.
        self.wait()
        self._stamp(tag, health)

    def wait(self):
        self._checkpoints.wait()


class ManagerJob(TaggedJob):
    @property
    def step(self):
        return int(self.optimizer.state[self.model.tag]["step"])

    def run(self, source, script):
        accelerator = Accelerator(cpu=True)
        model, optimizer, loader = accelerator.prepare(
            self.model, self.optimizer, torch.utils.data.DataLoader(range(SAMPLES))
        )
        options = {"keep_last": self.policy.keep_last, "mirror": self.mirror, **self.policy.options()}
        with CheckpointManager(accelerator, self.root, **options) as self._checkpoints:
            if source == RESUME:
                self._checkpoints.resume()
            elif source:
                self._checkpoints.load_state(source)
            batches = self._checkpoints.batches(loader)
            for _ in script:
                accelerator.backward(model(next(batches))["loss"])
                optimizer.step()
                optimizer.zero_grad()

    def _save(self, metrics):
        self._checkpoints.save_state(metrics=metrics)


class StockJob(ManagerJob):
    def run(self, source, script):
        self._accelerator = Accelerator(cpu=True)
        model, optimizer = self._accelerator.prepare(self.model, self.optimizer)
        for _ in script:
            self._accelerator.backward(model(0)["loss"])
            optimizer.step()

    def save(self, tag, health, score):
        self._stamp(tag, health)
        self._accelerator.save_state(self.root / f"checkpoint-{self.step}")


class _InOrder(transformers.Trainer):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(range(SAMPLES))


class TrainerJob(TaggedJob):
    @property
    def step(self):
        return self._trainer.state.global_step

    def _callbacks(self):
        keep_last = None if self.policy.is_stock_limit else self.policy.keep_last
        self._checkpoints = CheckpointCallback(mirror=self.mirror, keep_last=keep_last, **self.policy.options())
        return [self._checkpoints]

    def run(self, source, script):
        def go_on(state, control):
            control.should_training_stop = next(script, _END) is _END

        arguments = transformers.TrainingArguments(
            str(self.root),
            use_cpu=True,
            per_device_train_batch_size=1,
            max_steps=SAMPLES,
            save_strategy="no",
            save_total_limit=self.policy.keep_last if self.policy.is_stock_limit else None,
            report_to="none",
            disable_tqdm=True,
            dataloader_pin_memory=False,
        )
        self._trainer = _InOrder(
            self.model,
            arguments,
            train_dataset=[{"sample": index} for index in range(SAMPLES)],
            optimizers=(self.optimizer, None),
            callbacks=[*self._callbacks(), On(on_train_begin=go_on, on_step_end=go_on)],
        )
        self._trainer.train(resume_from_checkpoint=source == RESUME or (source and str(source)))

    def _save(self, metrics):
        trainer = self._trainer
        trainer.callback_handler.on_evaluate(trainer.args, trainer.state, trainer.control, metrics)
        trainer._save_checkpoint(trainer.model, None)


class StockTrainerJob(TrainerJob):
    def _callbacks(self):
        return []

    def save(self, tag, health, score):
        self._stamp(tag, health)
        self._trainer._save_checkpoint(self._trainer.model, None)
