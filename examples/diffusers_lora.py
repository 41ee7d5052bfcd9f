"""A diffusers LoRA with an EMA. Kill it at any time, and run the same command again.

accelerate launch --config_file configs/zero2.yaml examples/diffusers_lora.py

For `pipeline.load_lora_weights`, each checkpoint holds the LoRA in unsharded/unet, and its average in unet_ema.
"""

import argparse

import torch
import toy_task
from accelerate import Accelerator
from diffusers import DDPMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from diffusers.training_utils import EMAModel
from peft import LoraConfig, get_peft_model_state_dict

from accel_ckpt import CheckpointManager

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--model", help="a Stable Diffusion pipeline's name or folder; by default a tiny random UNet")
parser.add_argument("--output", default="out/diffusers-lora")
parser.add_argument("--epochs", type=int, default=3)
args = parser.parse_args()

toy_task.allow_cpu_ranks()
accelerator = Accelerator()
torch.manual_seed(0)
if args.model:
    unet = UNet2DConditionModel.from_pretrained(args.model, subfolder="unet")
else:
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["UpBlock2D"], "layers_per_block": 1}
    unet = UNet2DConditionModel(8, block_out_channels=[32], cross_attention_dim=16, **blocks)
lora = LoraConfig(r=4, lora_alpha=8, target_modules=["to_q", "to_k", "to_v", "to_out.0"])
unet.requires_grad_(False).add_adapter(lora)
trained = {name: parameter for name, parameter in unet.named_parameters() if parameter.requires_grad}
ema = EMAModel(trained.values(), decay=0.99)  # It reads whole parameters, so use ZeRO-2 at most.
accelerator.register_for_checkpointing(ema)


def save_ema(models, weights, output_dir):
    if accelerator.is_main_process:
        layers = get_peft_model_state_dict(unet, dict(zip(trained, ema.shadow_params, strict=True)))
        folder = f"{output_dir}/unet_ema"
        StableDiffusionPipeline.save_lora_weights(folder, layers, unet_lora_adapter_metadata=lora.to_dict())


accelerator.register_save_state_pre_hook(save_ema)

size, noising = unet.config.sample_size, DDPMScheduler()
# These stand in for a VAE's latents and a text encoder's states.
samples = torch.randn(32, unet.config.in_channels, size, size), torch.randn(32, 8, unet.config.cross_attention_dim)
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*samples), batch_size=4, shuffle=True)
model, optimizer, loader = accelerator.prepare(unet, torch.optim.AdamW(trained.values(), lr=1e-3), loader)
torch.manual_seed(1 + accelerator.process_index)

options = {"models": {"unet": model}, "frozen": "skip", "every_steps": 5, "keep_last": 2}
with CheckpointManager(accelerator, args.output, **options) as checkpoints:
    checkpoints.resume()
    ema.to(accelerator.device)
    for latents, prompts in checkpoints.batches(loader, epochs=args.epochs):
        noise, times = torch.randn_like(latents), torch.randint(1000, (len(latents),), device=latents.device)
        noisy = noising.add_noise(latents, noise, times)
        predicted = model(noisy.to(unet.dtype), times, prompts.to(unet.dtype)).sample
        loss = torch.nn.functional.mse_loss(predicted.float(), noise)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        ema.step(trained.values())
        accelerator.print(f"loss {loss.item():.6f} on {accelerator.num_processes} ranks", flush=True)
        checkpoints.save_if_due()
    checkpoints.save_state()

accelerator.end_training()
