"""Trainer's arguments for each backend, on CPU ranks."""

import os

import transformers

from tests.support import jobs


def new_arguments(backend, root, deepspeed=None, kind=transformers.TrainingArguments, **options):
    """`deepspeed` holds further settings for `jobs.deepspeed_config`, and `options` further arguments."""
    given = {"per_device_train_batch_size": 2, "learning_rate": 0.01, "optim": "adamw_torch", "bf16": False}
    given |= {"report_to": "none", "disable_tqdm": True, "remove_unused_columns": False}
    if backend == "single":
        os.environ.pop("LOCAL_RANK", None)
    elif backend.startswith("zero"):
        auto = ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"]
        config = jobs.deepspeed_config(int(backend[-1]), **dict.fromkeys(auto, "auto"), **(deepspeed or {}))
        given |= {"deepspeed": config, "fp16" if "fp16" in config else "bf16": True}
    elif backend.startswith("fsdp"):
        version, state_dict_type = jobs.fsdp_settings(backend)
        config = {"version": version, "state_dict_type": state_dict_type}
        if version == 1:
            config |= {"sync_module_states": False, "cpu_ram_efficient_loading": False, "use_orig_params": True}
        given |= {"fsdp": True, "fsdp_config": config | options.pop("fsdp_config", {})}
    arguments = kind(str(root), use_cpu=True, **(given | options))
    if backend.startswith("fsdp"):
        jobs.allow_fsdp_on_cpu(backend)
    return arguments
