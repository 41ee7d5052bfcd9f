"""Imported once by the fork server, so that a rank starts in a fraction of a second instead of twenty.

Nothing here may run a tensor operation: thread pools do not survive a fork.
"""

import contextlib
import functools
import gc
import importlib.metadata
import os

os.environ.update(OMP_NUM_THREADS="1", DS_ACCELERATOR=os.environ.get("DS_ACCELERATOR", "cpu"))

import deepspeed

from accel_ckpt.versions import fsdp2_runs_on_cpu
from tests.support import old_torch

if not fsdp2_runs_on_cpu():
    old_torch.allow_fsdp2_on_cpu()

# Skips a C++ build of a minute or more; gloo does the work instead.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

for module in (
    "pytest",
    "accel_ckpt.training.frontends.manager",
    "accel_ckpt.training.frontends.trainer.callback",
    "tests.support.jobs",
    "tests.support.trainers",
    "accel_ckpt.cli",
    "accelerate",
    "peft",
    "torch._dynamo",
    "torch.distributed.checkpoint.state_dict",
    "torchdata.stateful_dataloader",
    "transformers.trainer",
    "transformers.models.byt5.tokenization_byt5",
    "transformers.models.llama.modeling_llama",
    "transformers.models.mixtral.modeling_mixtral",
):
    importlib.import_module(module)

# The oldest supported set lacks these.
for module in (
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "deepspeed.comm.mori",
    "deepspeed.module_inject.auto_ep_layer",
    "deepspeed.module_inject.auto_ep_presets.registry",
    "deepspeed.runtime.determinism",
    "deepspeed.runtime.quantization.config",
    "deepspeed.runtime.superoffload.superoffload_stage3",
    "deepspeed.utils.pin_memory",
    "torch._subclasses.schema_check_mode",
    "torch.profiler._cupti_monitor",
    "torch.utils.serialization",
    "diffusers.models.unets.unet_2d_condition",
    "sentence_transformers",
    *(f"trl.trainer.{kind}_trainer" for kind in ("sft", "dpo", "grpo")),
):
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module(module)

with contextlib.suppress(ModuleNotFoundError):
    # Its first call compiles a thousand patterns, which each rank that saves or loads a transformer would repeat.
    importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")

# Accelerate asks again for each loader and each model that it sees, and each answer parses a package's whole README.
for name in ("metadata", "version"):
    setattr(importlib.metadata, name, look_up := functools.cache(getattr(importlib.metadata, name)))
    for package in ("accelerate", "deepspeed", "peft", "torch", "torchdata", "transformers"):
        look_up(package)

gc.freeze()  # DeepSpeed collects garbage as it starts, which takes 0.3 s with all these modules to look through.
