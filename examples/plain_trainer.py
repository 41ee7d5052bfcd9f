"""A Trainer script that knows nothing of accel_ckpt, and never resumes by itself.

accel-ckpt run --restarts 3 -- accelerate launch --config_file configs/zero3.yaml examples/plain_trainer.py
"""

import argparse

import toy_task
from transformers import Trainer, TrainingArguments

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--model", help=toy_task.MODEL_HELP)
parser.add_argument("--output", default="out/plain")
args = parser.parse_args()

toy_task.allow_cpu_ranks()
arguments = TrainingArguments(
    args.output, max_steps=100, save_steps=20, disable_tqdm=True, **toy_task.trainer_settings()
)
dataset = toy_task.load_dataset(toy_task.load_tokenizer(args.model))
Trainer(toy_task.load_model(args.model), arguments, train_dataset=dataset).train()
