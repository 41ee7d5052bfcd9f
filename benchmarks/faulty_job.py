"""A Trainer script that knows nothing of accel_ckpt. It notes its steps, and meets the planned faults."""

import hashlib
import json
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from transformers.trainer_utils import get_last_checkpoint

from tests.support.arguments import new_arguments
from tests.support.jobs import full_weights

folder = Path(sys.argv[1])
plan = json.loads((folder / "plan.json").read_text())
rank = int(os.environ["RANK"])


def note(event, value):
    if rank == 0:
        with (folder / "events").open("a") as file:
            print(json.dumps([event, value, time.time()]), file=file)


class Faults(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        kind, victim = plan["faults"].get(str(state.global_step), (None, None))
        mark = folder / f"fault {state.global_step}"
        if victim == rank and not mark.exists():
            mark.touch()
            if kind == "kill":
                signal.raise_signal(signal.SIGKILL)  # `os.kill` would wait for a background save.
            time.sleep(3600)

    def on_step_end(self, args, state, control, **_):
        note("step", state.global_step)

    def on_save(self, args, state, control, **_):
        note("save", state.global_step)


# Also for the groups that DeepSpeed makes. The store outlives torchrun's restarts, so each needs keys of its own.
dist.distributed_c10d.default_pg_timeout = timeout = timedelta(seconds=plan["timeout"])
store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
store.set(f"up {rank}", "")
store.wait(["up 0", "up 1"])  # The ranks' imports may differ by more than the timeout.
dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
extra = {}
if plan["backend"] == "zero3":
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It needs a compiler; gloo does not.
    extra["deepspeed"] = {"zero": {"reduce_bucket_size": 20_000_000, "stage3_prefetch_bucket_size": 20_000_000}}

run = Path(plan["run"])
arguments = new_arguments(
    plan["backend"], run, max_steps=plan["steps"], save_steps=plan["save_steps"], learning_rate=1e-4, **extra
)
torch.manual_seed(0)
sizes = {"hidden_size": 384, "intermediate_size": 1152, "num_hidden_layers": 8, "num_attention_heads": 6}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8000, **sizes))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(8000, (4 * plan["steps"], 16))]
trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Faults()])
trainer.train(resume_from_checkpoint=get_last_checkpoint(run) if run.is_dir() else None)

digest = hashlib.sha256()
for _, tensor in sorted(full_weights(trainer.model).items()):
    digest.update(tensor.float().numpy())
note("weights", digest.hexdigest())
dist.barrier()
os._exit(0)  # gloo's destructor can deadlock.
