"""LoRA with Trainer, saving in the background. Each checkpoint holds a loadable adapter, and not the base.

accelerate launch --config_file configs/zero2.yaml examples/lora.py
"""

import argparse

import toy_task
from peft import LoraConfig, get_peft_model
from transformers import Trainer, TrainingArguments

from accel_ckpt import CheckpointCallback

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--model", help=toy_task.MODEL_HELP)
parser.add_argument("--output", default="out/lora")
args = parser.parse_args()

toy_task.allow_cpu_ranks()
arguments = TrainingArguments(args.output, save_steps=5, **toy_task.trainer_settings())
model = get_peft_model(toy_task.load_model(args.model), LoraConfig(r=8, task_type="CAUSAL_LM"))
dataset = toy_task.load_dataset(toy_task.load_tokenizer(args.model))
trainer = Trainer(model, arguments, train_dataset=dataset)
trainer.add_callback(CheckpointCallback(trainer, background=True))
trainer.train(resume_from_checkpoint=True)
trainer.save_model()
