"""Trainer with the callback. The same command starts the run and resumes it.

accelerate launch --config_file configs/zero3.yaml examples/trainer.py
"""

import argparse

import toy_task
from transformers import Trainer, TrainingArguments

from accel_ckpt import CheckpointCallback

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--model", help=toy_task.MODEL_HELP)
parser.add_argument("--output", default="out/trainer")
args = parser.parse_args()

toy_task.allow_cpu_ranks()
arguments = TrainingArguments(args.output, save_steps=5, save_total_limit=2, **toy_task.trainer_settings())
tokenizer = toy_task.load_tokenizer(args.model)
trainer = Trainer(
    toy_task.load_model(args.model),
    arguments,
    train_dataset=toy_task.load_dataset(tokenizer),
    processing_class=tokenizer,
    callbacks=[CheckpointCallback()],
)
trainer.train(resume_from_checkpoint=True)
trainer.save_model()
