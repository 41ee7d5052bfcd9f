"""What the search through attributes cannot know about a library."""

from typing import Any

from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.found.walk import Owner

OF_THE_PROCESS = frozenset({"_last_loaded_step"})
"""TRL notes there which weights it has given to vLLM. A resumed job must give them again."""
ADDED_TO_MODULES = ("ds_", "applied_pre_backward_ref_cnt", "_external_params", "exp_counts", "_kernels_mode")
"""How the names of the attributes begin in which DeepSpeed and transformers keep notes for this process."""
CONFIG_OF_DIFFUSERS = "_internal_dict"
"""It is no training state, though the load hooks of diffusers' scripts replace it."""
WITHOUT_HELPERS = frozenset(
    {"accelerate", "bitsandbytes", "deepspeed", "diffusers", "peft", "sentence_transformers", "torch", "torchao"}
    | {"transformer_engine", "transformers", "triton", "trl"}
)
"""What a module holds of these packages' classes is no state, but a config, a hook, a cache or the job."""
BATCHING = ("train_batch_size", "gradient_accumulation_steps", "steps_per_generation", "num_generations")
"""The arguments that a Trainer's work between steps, such as GRPO's completions, was cut for."""


def inside_models(models: list[LiveModel]) -> list[tuple[Owner, tuple[str, ...]]]:
    """AdaLoRA keeps its importance scores and the ranks that it has chosen outside the model's state dict."""
    found: list[tuple[Owner, tuple[str, ...]]] = []
    for model in models:
        for path, module in model.bare.named_modules():
            allocator: Any = vars(module).get("rankallocator")
            if allocator is not None:
                name = ".".join(filter(None, (model.name, path, "rankallocator")))
                found.append((Owner(name, vars(allocator)), ("ipt", "exp_avg_ipt", "exp_avg_unc")))
                found.append((Owner(f"{name}.peft_config", vars(allocator.peft_config)), ("rank_pattern",)))
    return found
