"""Small real training jobs, and their state as the libraries' own tools report it."""

import contextlib
import os
import random

import numpy as np
import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin, DistributedType, FullyShardedDataParallelPlugin, PartialState
from torch import nn
from torch.distributed.fsdp import FullStateDictConfig, FullyShardedDataParallel, StateDictType
from torch.distributed.fsdp._flat_param import FlatParamHandle

VOCABULARY = 37


class Net(nn.Module):
    """Odd sizes, a tie, a frozen layer, a parameter smaller than any world, and an integer buffer."""

    def __init__(self, width=13, dropout=0.0):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(1))
        self.embed = nn.Embedding(VOCABULARY, width)
        self.tower = nn.Linear(width, width).requires_grad_(False)
        self.block = nn.Sequential(nn.Linear(width, 29), nn.Tanh(), nn.Dropout(dropout), nn.Linear(29, width))
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("seen", torch.randint(2**40, 2**50, (2,)))
        self.register_buffer("scratch", torch.zeros(3), persistent=False)

    def forward(self, tokens):
        return self.head(self.block(self.tower(self.embed(tokens)))) * self.scale


def tiny_transformer(kind):
    import transformers

    sizes = {"vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 32}
    if kind == "mixtral":
        config = transformers.MixtralConfig(**sizes, num_local_experts=3, num_experts_per_tok=3)
        return transformers.MixtralForCausalLM(config)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, tie_word_embeddings=kind == "tied"))
    if kind in ("lora", "ia3"):
        import peft

        lora = peft.LoraConfig(
            r=2, target_modules=["q_proj", "v_proj"], modules_to_save=["norm"], task_type="CAUSAL_LM"
        )
        return peft.get_peft_model(model, lora if kind == "lora" else peft.IA3Config(task_type="CAUSAL_LM"))
    return model


def new_model(kind="net", **options):
    return Net(**options) if kind == "net" else tiny_transformer(kind)


def deepspeed_config(stage, bf16=True, zero=None, **settings):
    sizes = {"reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}
    if stage == 3:
        sizes |= {"stage3_param_persistence_threshold": 0, "stage3_prefetch_bucket_size": 10_000}
    return {
        "train_micro_batch_size_per_gpu": 2,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {"stage": stage, **sizes, **(zero or {})},
        "bf16": {"enabled": bf16},
        **settings,
    }


def fsdp_settings(backend):
    """The version and the state dict type that a backend's name stands for."""
    return 1 if backend.startswith("fsdp1") else 2, ("FULL" if backend.endswith("-full") else "SHARDED") + "_STATE_DICT"


def allow_fsdp_on_cpu(backend):
    state = PartialState(cpu=True)
    state.distributed_type = DistributedType.MULTI_GPU
    if backend.startswith("fsdp1"):
        state.device = torch.device("cpu")
        # FSDP1 takes a move to the host for a copy, and frees or reuses what it has moved.
        FlatParamHandle.to_cpu = lambda self: contextlib.nullcontext()
        torch.Tensor.cpu = lambda self: self.clone()


def is_layer(module, recurse, nonwrapped_numel):
    return recurse or isinstance(module, nn.Sequential) or type(module).__name__.endswith("DecoderLayer")


def new_accelerator(backend, config=None, accumulate=1, zero_init=False, **options):
    """`backend` is single, ddp, fsdp, fsdp-full, fsdp1, fsdp1-full or zero0 to zero3.

    `config` holds further settings of DeepSpeed, or of the FSDP plugin.
    """
    world = int(os.environ["WORLD_SIZE"])
    if backend == "single":
        del os.environ["LOCAL_RANK"]
    PartialState(cpu=True)
    if backend.startswith("zero"):
        os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
        config = deepspeed_config(int(backend[-1]), gradient_accumulation_steps=accumulate, **(config or {}))
        options["deepspeed_plugin"] = DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=zero_init)
    elif backend.startswith("fsdp"):
        allow_fsdp_on_cpu(backend)
        version, kind = fsdp_settings(backend)
        settings = ({"use_orig_params": True, "auto_wrap_policy": is_layer} if version == 1 else {}) | (config or {})
        options["fsdp_plugin"] = FullyShardedDataParallelPlugin(fsdp_version=version, state_dict_type=kind, **settings)
    else:
        options["cpu"] = True
    accelerator = Accelerator(gradient_accumulation_steps=accumulate, **options)
    assert accelerator.num_processes == world
    assert backend == "single" or dist.get_world_size() == world
    expected = {"zero": "DEEPSPEED", "fsdp": "FSDP", "ddp": "MULTI_CPU", "sing": "NO"}[backend[:4]]
    assert accelerator.distributed_type == expected
    return accelerator


def innermost(optimizer):
    return innermost(optimizer.optimizer) if hasattr(optimizer, "optimizer") else optimizer


def seed_everything(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def two_groups(model):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    matrices = [p for p in trained if len(getattr(p, "ds_shape", p.shape)) > 1]
    others = [p for p in trained if len(getattr(p, "ds_shape", p.shape)) <= 1]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0.0, "lr": 0.02}]
    return [group for group in groups if group["params"]]


def loss_of(model, tokens):
    output = model(tokens)
    logits = getattr(output, "logits", output).float()
    return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


class Job:
    """A model, AdamW with two groups and a decaying schedule, prepared by Accelerate."""

    def __init__(self, backend, seed=0, kind="net", model=None, optimizer=("AdamW", {}), accelerator=None, **options):
        self.accelerator = accelerator or new_accelerator(backend, **options)
        self.rank, self.world = self.accelerator.process_index, self.accelerator.num_processes
        seed_everything(seed)
        self.module = model if isinstance(model, nn.Module) else new_model(kind, **(model or {}))
        optimizer = getattr(torch.optim, optimizer[0])(two_groups(self.module), lr=0.01, **optimizer[1])
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda tick: 1 / (1 + tick / 10))
        self.model, self.optimizer, self.scheduler = self.accelerator.prepare(self.module, optimizer, scheduler)
        seed_everything(seed + 100 + self.rank)

    def step(self, tokens):
        with self.accelerator.accumulate(self.model):
            loss = loss_of(self.model, tokens)
            self.accelerator.backward(loss)
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()
        return loss.item()

    def train(self, steps):
        """Draws its batches from the global generator, so equal losses also show a restored RNG."""
        return [self.step(torch.randint(VOCABULARY, (2, 7))) for _ in range(steps)]

    def weights(self):
        return full_weights(self.model if fsdp1_root(self.model) is not None else self.module)


def fsdp1_root(model):
    model = getattr(model, "_orig_mod", model)
    return model if isinstance(model, FullyShardedDataParallel) else None


def full_weights(module):
    """Every parameter and persistent buffer as the forward pass sees it. A collective.

    Under FSDP1 it takes the model that `prepare` returned, or a Trainer's `model_wrapped`.
    """
    import deepspeed

    if (root := fsdp1_root(module)) is not None:
        with FullyShardedDataParallel.state_dict_type(root, StateDictType.FULL_STATE_DICT, FullStateDictConfig()):
            return {name: tensor.clone() for name, tensor in root.state_dict().items() if torch.is_tensor(tensor)}
    weights = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        # One at a time: gathering several, DeepSpeed 0.16 waits only for the last, which gloo may finish first.
        with deepspeed.zero.GatheredParameters([tensor], enabled=hasattr(tensor, "ds_id")):
            weights[name] = (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()
    return weights


def masters(engine):
    """The fp32 weights of a ZeRO engine, by DeepSpeed's own accessor. A collective."""
    from deepspeed.utils import safe_get_full_fp32_param

    trained = [(name, parameter) for name, parameter in engine.module.named_parameters() if parameter.requires_grad]
    return {name: safe_get_full_fp32_param(parameter).clone() for name, parameter in trained}


def assert_same_tensors(actual, expected):
    assert sorted(actual) == sorted(expected)
    for name, tensor in expected.items():
        assert actual[name].dtype == tensor.dtype, name
        assert torch.equal(actual[name], tensor), name


def full_state(job):
    """Weights, masters, every slot and every counter of a job, by the libraries' own accessors. A collective."""
    from deepspeed.utils import safe_get_full_optimizer_state

    tensors, inner = job.weights(), job.optimizer
    while hasattr(inner, "optimizer"):
        inner = inner.optimizer
    states = list(inner.state.values())
    slots = sorted(slot for slot in states[0] if slot != "step")
    is_zero = hasattr(job.model, "zero_optimization_stage") and job.model.zero_optimization_stage() > 0
    trained = {name: p for name, p in job.module.named_parameters() if p.requires_grad}
    tensors |= {f"master {name}": t for name, t in (masters(job.model) if is_zero else trained).items()}
    if hasattr(zero := getattr(job.model, "optimizer", None), "_lazy_init_hp_params_optimizer_state"):
        zero._hp_optimizer_states_linked = False  # Or the accessor sees only the first group's moments.
        zero._lazy_init_hp_params_optimizer_state()
    for name, p in trained.items():
        for slot in slots:
            tensors[f"{slot} {name}"] = safe_get_full_optimizer_state(p, slot) if is_zero else inner.state[p][slot]
    facts = {
        "steps": {
            float(getattr(job.model, "global_steps", states[0]["step"])),
            *(float(state["step"]) for state in states),
        },
        "own counters": len({id(state["step"]) for state in states}) == len(states),
        "groups": [{key: group[key] for key in ("lr", "weight_decay", "eps")} for group in inner.param_groups],
    }
    return {"tensors": {name: tensor.detach().clone() for name, tensor in tensors.items()}, "facts": facts}


def as_torch(array):
    return torch.frombuffer(bytearray(array.tobytes()), dtype=getattr(torch, array.dtype.name)).view(array.shape)
