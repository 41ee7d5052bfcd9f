"""An ordinary Accelerate script, with save_state and load_state replaced.

accelerate launch --config_file configs/zero3.yaml examples/drop_in.py --output out/drop-in
accelerate launch --config_file configs/zero3.yaml examples/drop_in.py --output out/drop-in --load out/drop-in/epoch-0
"""

import argparse

import torch
import toy_task
from accelerate import Accelerator

from accel_ckpt import CheckpointManager

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--model", help=toy_task.MODEL_HELP)
parser.add_argument("--output", default="out/drop-in")
parser.add_argument("--load", help="an epoch-N folder to go on from")
parser.add_argument("--epochs", type=int, default=2)
args = parser.parse_args()

toy_task.allow_cpu_ranks()
accelerator = Accelerator()
tokenizer = toy_task.load_tokenizer(args.model)
model = toy_task.load_model(args.model).train()
loader = torch.utils.data.DataLoader(toy_task.load_dataset(tokenizer), batch_size=4)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-4), loader)

checkpoints = CheckpointManager(accelerator, tokenizer=tokenizer)
first_epoch = 0
if args.load:
    checkpoints.load_state(args.load)  # was accelerator.load_state(...)
    first_epoch = int(args.load.rstrip("/").rpartition("-")[2]) + 1

for epoch in range(first_epoch, args.epochs):
    for batch in loader:
        loss = model(**batch).loss
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    accelerator.print(f"epoch {epoch} on {accelerator.num_processes} ranks: loss {loss.item():.6f}")
    checkpoints.save_state(f"{args.output}/epoch-{epoch}")  # was accelerator.save_state(...)

accelerator.end_training()
