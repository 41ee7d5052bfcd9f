"""A ZeRO student whose loss depends on a frozen teacher."""

import os

import deepspeed
import torch
from accelerate import Accelerator, DeepSpeedPlugin, PartialState
from accelerate.utils.deepspeed import DeepSpeedEngineWrapper

from tests.support import jobs

TEACHER_CONFIGS = {
    "stage 3": jobs.deepspeed_config(3),
    "stage 3, small parameters whole": jobs.deepspeed_config(3, zero={"stage3_param_persistence_threshold": 100}),
    "stage 0 bf16": jobs.deepspeed_config(0),
    "stage 0 fp32": jobs.deepspeed_config(0, bf16=False),
    "evaluation mode": jobs.deepspeed_config(0),
    "outside": jobs.deepspeed_config(3),
}


class Distillation(jobs.Job):
    def __init__(self, kind, seed=0, teacher_first=False, teacher_width=13, teacher_seed=None, stage=3, zero=None):
        os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
        PartialState(cpu=True)
        configs = {"student": jobs.deepspeed_config(stage, zero=zero), "teacher": TEACHER_CONFIGS[kind]}
        plugins = {name: DeepSpeedPlugin(hf_ds_config=c, zero3_init_flag=False) for name, c in configs.items()}
        accelerator = Accelerator(deepspeed_plugins=plugins)
        assert accelerator.num_processes == torch.distributed.get_world_size() == int(os.environ["WORLD_SIZE"])
        torch.manual_seed(50 + (seed if teacher_seed is None else teacher_seed))
        self.teacher_module = jobs.Net(teacher_width)
        if teacher_first:
            self._prepare_teacher(accelerator, kind)
        super().__init__("", seed, accelerator=accelerator)
        if not teacher_first:
            self._prepare_teacher(accelerator, kind)
        # accelerator.backward binds to the first engine prepared, even a frozen one.
        accelerator.deepspeed_engine_wrapped = DeepSpeedEngineWrapper(self.model)
        self.models = {"student": self.model, "teacher": self.teacher}

    def _prepare_teacher(self, accelerator, kind):
        accelerator.state.select_deepspeed_plugin("teacher")
        if kind == "outside":
            self.teacher = deepspeed.initialize(model=self.teacher_module, config=TEACHER_CONFIGS[kind])[0]
        elif kind == "evaluation mode":
            self.teacher = accelerator.prepare_model(self.teacher_module, evaluation_mode=True)
        else:
            self.teacher = accelerator.prepare(self.teacher_module)
        accelerator.state.select_deepspeed_plugin("student")

    def step(self, tokens):
        with torch.no_grad():
            target = self.teacher(tokens).float()
        loss = (self.model(tokens).float() - target).square().mean()
        self.accelerator.backward(loss)
        self.scheduler.step()
        return loss.item()

    def teacher_weights(self):
        return jobs.full_weights(self.teacher_module)
