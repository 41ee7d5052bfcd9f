"""Real Trainers on each backend."""

import os
from functools import partial

import torch
import transformers

from accel_ckpt import CheckpointCallback
from tests.support import data, jobs
from tests.support.arguments import new_arguments


class RecordingTrainer(transformers.Trainer):
    def __init__(self, *arguments, **options):
        self.losses, self.seen, self.rates = [], [], []
        super().__init__(*arguments, **options)

    def training_step(self, model, inputs, *rest):
        self.seen += data.indices_of(inputs["input_ids"])
        self.rates.append(self.optimizer.param_groups[0]["lr"])
        self.losses.append((loss := super().training_step(model, inputs, *rest)).item())
        return loss


class On(transformers.TrainerCallback):
    """Calls functions with the trainer's state and control, at the events that name them."""

    def __init__(self, **events):
        for event, function in events.items():
            setattr(self, event, partial(self._call, function))

    def _call(self, function, args, state, control, **_):
        function(state, control)


def new_trainer(backend, root, kind="llama", seed=0, stop_at=None, callback=(), others=(), count=24, **arguments):
    """`callback` holds the CheckpointCallback's options, or is None for a plain Trainer."""
    world, is_fsdp = int(os.environ["WORLD_SIZE"]), backend.startswith("fsdp")
    args = new_arguments(backend, root, **({"num_train_epochs": 2, "save_steps": 4} | arguments))
    torch.manual_seed(0 if kind == "lora" else seed)
    model = jobs.new_model(kind)
    for name, parameter in model.named_parameters():
        if "lora_A" in name:
            parameter.data += seed
    for module in model.modules():
        if hasattr(module, "attention_dropout"):
            module.attention_dropout = 0.1

    def stop(state, control):
        control.should_training_stop |= state.global_step == stop_at

    dataset = [{"input_ids": data.sample(index), "labels": data.sample(index)} for index in range(count)]
    trainer = RecordingTrainer(
        model,
        args,
        train_dataset=dataset,
        eval_dataset=dataset[:4],
        data_collator=transformers.default_data_collator,
        processing_class=transformers.ByT5Tokenizer(extra_ids=0),
        callbacks=[
            On(on_step_end=stop),
            *others,
            *([] if callback is None else [CheckpointCallback(**dict(callback))]),
        ],
    )
    assert trainer.args.world_size == trainer.accelerator.num_processes == world
    assert (trainer.is_deepspeed_enabled, trainer.is_fsdp_enabled) == (backend.startswith("zero"), is_fsdp)
    return trainer
