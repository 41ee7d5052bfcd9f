"""What the benchmarks of --merge-lora and --average read, and the script that people use instead of the first.

python -m benchmarks.merging adapter FOLDER | run FOLDER DTYPE | peft ADAPTER OUTPUT
"""

import sys
from pathlib import Path

import peft
import torch
import transformers


def save_adapter(folder):
    """Of rank 16, on every linear layer of a bfloat16 base."""
    from .workloads import llama

    llama("400M").bfloat16().save_pretrained(folder / "base")
    config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    base = transformers.AutoModelForCausalLM.from_pretrained(folder / "base", dtype="auto")
    peft.get_peft_model(base, config).save_pretrained(folder / "adapter")


def save_run(folder, dtype):
    """Three of Trainer's checkpoints, as `save_only_model` leaves them."""
    from .workloads import llama

    model = llama("400M").to(getattr(torch, dtype))
    for step in (1, 2, 3):
        for parameter in model.parameters():
            parameter.data *= 1.01
        model.save_pretrained(checkpoint := folder / f"checkpoint-{step}")
        transformers.TrainerState(global_step=step).save_to_json(checkpoint / "trainer_state.json")


def merge_with_peft(adapter, output):
    peft.AutoPeftModelForCausalLM.from_pretrained(adapter, dtype="auto").merge_and_unload().save_pretrained(output)


if __name__ == "__main__":
    {"adapter": save_adapter, "run": save_run, "peft": merge_with_peft}[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
