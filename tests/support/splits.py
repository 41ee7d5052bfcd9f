"""DeepSpeed jobs whose model is split or swapped, and their whole state by DeepSpeed's own accessors."""

import os
import re
from types import SimpleNamespace

import deepspeed
import torch
import torch.distributed as dist
import transformers
from accelerate.utils import DummyOptim, DummyScheduler
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from torch import nn

from tests.support.jobs import new_accelerator, two_groups

_SIZES = {"vocab_size": 24, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "initializer_range": 0.3}
_VARIANTS = {"tied": {"tie_word_embeddings": True, "intermediate_size": 17}, "wide": {"hidden_size": 64}}
_ADAM = {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}}


def new_transformer(kind):
    if kind == "mixtral":
        return transformers.MixtralForCausalLM(transformers.MixtralConfig(**_SIZES, num_local_experts=4))
    sizes = _SIZES | _VARIANTS.get(kind, {})
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, attention_bias=kind != "llama"))
    model.model.layers[0].mlp.up_proj.requires_grad_(False)
    return model


class Mixture(nn.Module):
    def __init__(self, ep):
        super().__init__()
        self.embed, self.head = nn.Embedding(24, 7), nn.Linear(7, 24)
        self.moe = MoE(7, nn.Linear(7, 7), num_experts=4, ep_size=ep, use_rts=False, capacity_factor=4)

    def forward(self, input_ids, labels):
        return SimpleNamespace(loss=_loss(self.head(self.moe(self.embed(input_ids))[0]), labels))


def _loss(logits, labels):
    return nn.functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten())


def new_pipeline(stages, method):
    def head(embedding, hidden):
        return hidden @ embedding.weight.T

    layers = [TiedLayerSpec("embed", nn.Embedding, 24, 7), *(LayerSpec(nn.Linear, 7, size) for size in (7, 7, 7, 7))]
    layers += [LayerSpec(nn.Tanh), LayerSpec(nn.Tanh), TiedLayerSpec("embed", nn.Embedding, 24, 7, forward_fn=head)]
    return PipelineModule(layers, num_stages=stages, loss_fn=_loss, partition_method=method)


def _swap_small_tensors():
    from deepspeed.runtime.swap_tensor import optimizer_utils, partitioned_param_swapper

    optimizer_utils.MIN_AIO_BYTES = partitioned_param_swapper.MIN_AIO_BYTES = 1024


def _allow_mics():
    def all_gather_coalesced(outputs, inputs, group, async_op):  # gloo has none.
        for output, part in zip(outputs, inputs, strict=True):
            dist.all_gather_into_tensor(output, part, group)
        return SimpleNamespace(wait=lambda: None)

    deepspeed.comm.all_gather_coalesced = all_gather_coalesced


def settings_of(kind, tp=0, ep=0, muon=False, nvme=None, zero=None):
    settings = {"zero": dict(zero or {})}
    if tp:
        settings["tensor_parallel"] = {"autotp_size": tp}
    if ep and kind == "mixtral":
        settings["expert_parallel"] = {"enabled": True, "autoep_size": ep, "use_grouped_mm": False}
    if kind == "mixtral" or muon:
        settings["optimizer"] = {"type": "Muon", "params": {"lr": 0.01, "torch_adam": True}} if muon else _ADAM
    if muon:
        torch._dynamo.config.disable = True  # Compiling its step takes a minute.
        settings["zero"]["reduce_scatter"] = False
    _swap_small_tensors()
    settings["aio"] = {"block_size": 1024}
    if nvme:
        settings["zero"]["offload_optimizer"] = {"device": "nvme", "nvme_path": f"{nvme}/{os.getpid()}"}
    return settings


def _slot_below_stage_3(zero, parameter, role):
    """DeepSpeed's accessor links only the first group's slots by itself, and does not know Muon's layout."""
    index = next(at for at, group in enumerate(zero.bit16_groups) if any(p is parameter for p in group))
    slot = zero.optimizer.state[zero.single_partition_of_fp32_groups[index]][role]
    if role != "momentum_buffer":
        if parameter._hp_mapping:
            address = parameter._hp_mapping.hp_fragment_address
            parameter._hp_mapping.optim_fragment = {role: slot.narrow(0, address.start, address.numel)}
        return safe_get_full_optimizer_state(parameter, role)
    held = zero.params_in_partition[index]
    parts = zip(held, slot.split([p.numel() for p in held]), strict=True)
    return next((part.view(p.shape).float() for p, part in parts if p is parameter), None)


class WholeState:
    """`model` is what was made of `module`, whose parameters had `shapes` before that."""

    def __init__(self, model, module, optimizer, shapes, options):
        self.model, self.module, self.optimizer, self.shapes = model, module, optimizer, shapes
        self.tp, self.ep, self.has_muon = options.get("tp", 1), options.get("ep", 1), options.get("muon", False)
        self.is_deepspeed = isinstance(model, deepspeed.DeepSpeedEngine)

    def state(self, roles=("master", "exp_avg", "exp_avg_sq", "momentum_buffer")):
        """Masters and moments under the names of the unsplit model. A collective."""
        return {role: self._joined(role) for role in roles}

    def _own(self, parameter, role):
        is_muon, zero = self.has_muon and parameter.use_muon, getattr(self.model, "optimizer", None)
        if role != "master" and is_muon != (role == "momentum_buffer"):
            return None
        if not self.is_deepspeed:
            return parameter if role == "master" else self.optimizer.state[parameter][role]
        if not self.model.zero_optimization_stage():  # These jobs run in float32.
            return parameter if role == "master" else zero.state[parameter][role]
        if role == "master":
            return safe_get_full_fp32_param(parameter)
        if not hasattr(zero, "params_in_partition"):
            return safe_get_full_optimizer_state(parameter, role).float()
        return _slot_below_stage_3(zero, parameter, role)

    def _joined(self, role):
        found = ((name, self._own(p, role)) for name, p in self.module.named_parameters() if p.requires_grad)
        own = {name: tensor.detach().clone() for name, tensor in found if tensor is not None}
        dist.all_gather_object(ranks := [None] * dist.get_world_size(), own)
        whole = {name: tensor for held in reversed(ranks) for name, tensor in held.items()}
        for name, tensor in own.items():
            if match := re.fullmatch(r"(.*deepspeed_experts\.)(\d+)(.*)", name):
                numbers = range(int(match[2]), 4, 4 // self.ep)
                whole |= {f"{match[1]}{number}{match[3]}": ranks[at][name] for at, number in enumerate(numbers)}
            elif re.search(r"experts\.w\d$", name):
                whole[name] = torch.cat([held[name] for held in ranks[: self.ep]])
            elif tensor.shape != self.shapes.get(name, tensor.shape):
                axis = int(tensor.shape[0] == self.shapes[name][0])
                whole[name] = torch.cat([held[name] for held in ranks[: self.tp]], axis)
        for layer in [name.removesuffix("experts.w1") for name in whole if name.endswith("experts.w1")]:
            gate, down, up = (whole.pop(f"{layer}experts.w{number}") for number in "123")
            whole[f"{layer}experts.gate_up_proj"], whole[f"{layer}experts.down_proj"] = torch.cat([gate, up], 1), down
            whole[f"{layer}gate.weight"] = whole.pop(f"{layer}router.gate.weight")
        return whole


class SplitJob(WholeState):
    """`kind` is llama, tied, wide, mixtral, moe or pipeline. `cut` is a pipeline's `num_stages` and method."""

    def __init__(self, backend, kind="llama", seed=0, cut=None, drifts=False, **options):
        settings = settings_of(kind, **options)
        self.kind, tp = kind, options.get("tp", 1)
        is_deepspeed = backend.startswith("zero")
        settings["bf16"] = backend != "zero0"
        self.accelerator = accelerator = new_accelerator(backend, settings if is_deepspeed else None)
        if is_deepspeed:
            deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
            transformers.integrations.deepspeed.unset_hf_deepspeed_config()
        torch.manual_seed(seed)
        module = new_pipeline(*cut) if cut else Mixture(options["ep"]) if kind == "moe" else new_transformer(kind)
        if drifts:
            module.model.norm.weight.register_hook(lambda gradient: gradient * (-1) ** dist.get_rank())
        shapes = {name: parameter.shape for name, parameter in module.named_parameters()}
        if "mics_shard_size" in settings["zero"]:
            _allow_mics()
            config = accelerator.state.deepspeed_plugin.deepspeed_config
            known = {key: config[key] for key in ("train_micro_batch_size_per_gpu", "bf16", "zero_optimization")}
            deepspeed.zero.MiCS_Init(module=module.bfloat16(), config_dict_or_path=known)
        if tp > 1 and deepspeed.__version__.startswith("0.16"):
            module = deepspeed.tp_model_init(module, tp, torch.bfloat16)

        def decaying(optimizer):
            return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda tick: 1 / (1 + tick / 10))

        if is_deepspeed and "optimizer" in settings:
            optimizer = DummyOptim(None)
        elif kind == "mixtral":
            optimizer = torch.optim.AdamW(module.parameters(), lr=0.01)
        else:
            groups = [{**group, "name": str(index)} for index, group in enumerate(two_groups(module))]
            groups = split_params_into_different_moe_groups_for_optimizer(groups) if kind == "moe" else groups
            optimizer = torch.optim.AdamW(groups, lr=0.01)
        scheduler = (
            DummyScheduler(optimizer, lr_scheduler_callable=decaying)
            if isinstance(optimizer, DummyOptim)
            else decaying(optimizer)
        )
        model, optimizer, self.scheduler = accelerator.prepare(module, optimizer, scheduler)
        if hook := getattr(model, "first_dataloader_check", None):
            hook.remove()
        super().__init__(model, module, optimizer, shapes, options)

    def train(self, steps, first=0):
        return [self._step(first + step) for step in range(steps)]

    def _step(self, step):
        rank = self.model.grid.data_parallel_id if self.kind == "pipeline" else dist.get_rank() // self.tp
        tokens = torch.randint(24, (2, 6), generator=torch.Generator().manual_seed(100 * step + rank))
        if self.kind == "pipeline":
            return self.model.train_batch(iter([(tokens, tokens)])).item()
        self.accelerator.backward(loss := self.model(input_ids=tokens, labels=tokens).loss)
        self.optimizer.step()
        self.scheduler.step()
        self.optimizer.zero_grad()
        return loss.item()
