"""A run that looks after itself. Kill it at any time, and run the same command again.

accelerate launch --config_file configs/zero3.yaml examples/long_run.py
"""

import argparse

import torch
import toy_task
from accelerate import Accelerator

from accel_ckpt import Best, CheckpointManager

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--model", help=toy_task.MODEL_HELP)
parser.add_argument("--output", default="out/long-run")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--every-steps", type=int, default=5)
args = parser.parse_args()

toy_task.allow_cpu_ranks()
accelerator = Accelerator()
tokenizer = toy_task.load_tokenizer(args.model)
model = toy_task.load_model(args.model).train()
loader = torch.utils.data.DataLoader(toy_task.load_dataset(tokenizer), batch_size=4, shuffle=True)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * len(loader))
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)

options = {"every_steps": args.every_steps, "keep_last": 2, "keep_best": Best("loss"), "tokenizer": tokenizer}
with CheckpointManager(accelerator, args.output, **options) as checkpoints:
    checkpoints.resume()
    for batch in checkpoints.batches(loader, epochs=args.epochs):
        with accelerator.accumulate(model):
            loss = model(**batch).loss
            accelerator.backward(loss)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        accelerator.print(f"loss {loss.item():.6f} on {accelerator.num_processes} ranks", flush=True)
        checkpoints.save_if_due(metrics={"loss": loss})
    checkpoints.save_state()

accelerator.end_training()
