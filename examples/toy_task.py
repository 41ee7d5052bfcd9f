"""What the examples share and accel_ckpt does not need: a model, some text, and ranks on a machine without a GPU."""

import os

import torch
from accelerate import PartialState
from transformers import AutoModelForCausalLM, AutoTokenizer, ByT5Tokenizer, LlamaConfig

MODEL_HELP = "a causal language model's name or folder; by default a tiny random Llama, which needs no download"
ON_CPU = not torch.cuda.is_available()
TEXT = " ".join(f"{a} plus {b} is {a + b}." for a in range(1, 9) for b in range(1, 9))


def allow_cpu_ranks():
    """Call before Accelerator(). Without a GPU, Accelerate would otherwise tell every rank that it is alone."""
    if ON_CPU:
        PartialState(cpu=True)
        if os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
            start_deepspeed()


def start_deepspeed():
    import deepspeed

    if ON_CPU:
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It needs a compiler; gloo does not.
    deepspeed.init_distributed("gloo" if ON_CPU else None)


def load_tokenizer(name):
    return AutoTokenizer.from_pretrained(name) if name else ByT5Tokenizer()


def load_model(name, seed=0):
    torch.manual_seed(seed)
    if name:
        return AutoModelForCausalLM.from_pretrained(name)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    return AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=384, **sizes))


def load_dataset(tokenizer, length=32, count=64):
    tokens = torch.tensor(tokenizer(TEXT)["input_ids"])
    starts = torch.linspace(0, len(tokens) - length, count).long()
    return [{"input_ids": tokens[i : i + length], "labels": tokens[i : i + length]} for i in starts]


def trainer_settings():
    """On CPU, Trainer uses DeepSpeed only if it is given the config itself, so it gets the launcher's."""
    settings = {"per_device_train_batch_size": 4, "num_train_epochs": 2, "logging_steps": 4, "report_to": "none"}
    return settings | {"bf16": True, "use_cpu": ON_CPU, "deepspeed": os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE")}
