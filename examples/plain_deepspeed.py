"""A DeepSpeed engine without an Accelerator. Kill it at any time, and run the same command again.

torchrun --nproc-per-node 2 examples/plain_deepspeed.py
"""

import argparse

import deepspeed
import torch
import toy_task

from accel_ckpt import CheckpointManager

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--model", help=toy_task.MODEL_HELP)
parser.add_argument("--output", default="out/plain-deepspeed")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--stage", type=int, default=3)
parser.add_argument("--local_rank", help="the `deepspeed` launcher passes it")
args = parser.parse_args()

toy_task.start_deepspeed()
tokenizer = toy_task.load_tokenizer(args.model)
model = toy_task.load_model(args.model).train()
config = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_accumulation_steps": 2,
    "bf16": {"enabled": True},
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "torch_adam": True}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 1e-4, "warmup_num_steps": 10}},
    "zero_optimization": {"stage": args.stage, "reduce_bucket_size": 20_000_000},
}
engine, _, loader, _ = deepspeed.initialize(model=model, config=config, training_data=toy_task.load_dataset(tokenizer))

with CheckpointManager(engine, args.output, every_steps=3, keep_last=2, tokenizer=tokenizer) as checkpoints:
    checkpoints.resume()
    for batch in checkpoints.batches(loader, epochs=args.epochs):
        loss = engine(**{name: value.to(engine.device) for name, value in batch.items()}).loss
        engine.backward(loss)
        engine.step()
        if engine.global_rank == 0:
            print(f"loss {loss.item():.6f} on {engine.world_size} ranks", flush=True)
        checkpoints.save_if_due()
    checkpoints.save_state()

torch.distributed.destroy_process_group()
