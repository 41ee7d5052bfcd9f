"""Distillation from a frozen ZeRO-3 teacher, which stock save_state cannot save.

accelerate launch --config_file configs/distil.yaml examples/distil.py --steps 4
accelerate launch --config_file configs/distil.yaml examples/distil.py --steps 8 --load out/distil/step-4
"""

import argparse
from pathlib import Path

import torch
import toy_task
from accelerate import Accelerator, DeepSpeedPlugin
from torch.nn.functional import kl_div
from transformers import AutoModelForCausalLM
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from accel_ckpt import CheckpointManager

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--model", help=toy_task.MODEL_HELP)
parser.add_argument("--output", default="out/distil")
parser.add_argument("--load", help="a step-N folder to go on from")
parser.add_argument("--steps", type=int, default=4)
args = parser.parse_args()

toy_task.allow_cpu_ranks()
configs = Path(__file__).parent.parent / "configs"
plugins = {
    "student": DeepSpeedPlugin(hf_ds_config=str(configs / "zero3.json"), zero3_init_flag=False),
    "teacher": DeepSpeedPlugin(hf_ds_config=str(configs / "zero3_frozen.json"), zero3_init_flag=False),
}
accelerator = Accelerator(deepspeed_plugins=plugins)
tokenizer = toy_task.load_tokenizer(args.model)
student, teacher = toy_task.load_model(args.model, seed=0).train(), toy_task.load_model(args.model, seed=1).eval()
loader = torch.utils.data.DataLoader(toy_task.load_dataset(tokenizer, count=8 * args.steps), batch_size=2)

# The student comes first: accelerator.backward binds to the first engine prepared.
student, optimizer, loader = accelerator.prepare(student, torch.optim.AdamW(student.parameters(), lr=1e-4), loader)
accelerator.state.select_deepspeed_plugin("teacher")
teacher = accelerator.prepare(teacher)
accelerator.state.select_deepspeed_plugin("student")

checkpoints = CheckpointManager(accelerator, models={"student": student, "teacher": teacher}, tokenizer=tokenizer)
if args.load:
    checkpoints.load_state(args.load)

for batch in accelerator.skip_first_batches(loader, student.global_steps):
    if student.global_steps >= args.steps:
        break
    with torch.no_grad():
        target = teacher(batch["input_ids"]).logits.float().log_softmax(-1)
    output = student(**batch)
    loss = output.loss + kl_div(output.logits.float().log_softmax(-1), target, log_target=True, reduction="batchmean")
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    accelerator.print(f"step {student.global_steps} on {accelerator.num_processes} ranks: loss {loss.item():.6f}")

folder = checkpoints.save_state(f"{args.output}/step-{student.global_steps}")

tokens = tokenizer("2 plus 3 is", return_tensors="pt")["input_ids"].to(accelerator.device)
student.eval()
with torch.no_grad():
    live = student(tokens).logits
    if accelerator.is_main_process:
        unset_hf_deepspeed_config()  # Or from_pretrained would partition the copy too, and wait for the other ranks.
        copy = AutoModelForCausalLM.from_pretrained(folder / "unsharded/student", dtype="auto").to(accelerator.device)
        gap = (copy(tokens).logits - live).abs().max().item()
        print(f"from_pretrained('{folder}/unsharded/student'): logits differ from the live student's by {gap:g}")

accelerator.end_training()
