"""The set-ups. Every model takes `input_ids` and `labels`, and gives a `loss`."""

import os
import tempfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import peft
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

from tests.support import data, hidden_state, jobs

EVERY_BACKEND = ("single", "ddp", "zero2", "zero3", "fsdp1", "fsdp")


def llama():
    model = jobs.tiny_transformer("llama")
    for layer in model.model.layers:
        layer.self_attn.attention_dropout = 0.1
    return model


def lora(**options):
    return peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"} | options)


def adapted(config):
    return lambda: peft.get_peft_model(llama(), config)


def named_adapter_and_projector():
    model = peft.get_peft_model(llama(), lora(modules_to_save=["norm"]), adapter_name="mine")
    model.base_model.model.model.layers[0].mlp.requires_grad_(True)
    return model


def with_reference_adapter():
    model = peft.get_peft_model(llama(), lora())
    model.add_adapter("ref", lora(init_lora_weights=False))
    model.base_model.set_adapter(["default", "ref"])
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".default." in name)
    return model


def with_add_adapter():
    (model := llama()).add_adapter(lora(use_dora=True))
    return model


def qlora():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)
    with tempfile.TemporaryDirectory() as folder:
        whole = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=jobs.VOCABULARY, **sizes))
        whole.config.to_json_file(f"{folder}/config.json")  # `save_pretrained` writes only on rank 0.
        save_file(whole.state_dict(), f"{folder}/model.safetensors")
        base = transformers.AutoModelForCausalLM.from_pretrained(
            folder, quantization_config=four_bits, device_map={"": "cpu"}
        )
    return peft.get_peft_model(base, lora())


class Wrapper(nn.Module):
    _keys_to_ignore_on_save = None

    def __init__(self, inner=None, **parts):
        super().__init__()
        self.inner, self.parts = inner or llama(), nn.ModuleDict(parts)

    def forward(self, input_ids, labels):
        output = self.inner(input_ids=input_ids, labels=labels, output_hidden_states=True)
        hidden = output.hidden_states[-1].flatten(0, 1)
        return {"loss": output.loss + sum(part(hidden).float().square().mean() for part in self.parts.values())}


class ValueHead(Wrapper):
    def __init__(self):
        super().__init__(value=nn.Linear(16, 1))

    def state_dict(self, *arguments, **options):
        state = super().state_dict(*arguments, **options)
        for name in list(state):
            state[name.replace("inner.", "", 1)] = state.pop(name)
        return state


class SharedStorage(nn.Module):
    """Two parameters that are halves of one tensor, as a fused projection's often are."""

    def __init__(self):
        super().__init__()
        self.first, self.second = map(nn.Parameter, torch.randn(8, 16).split(4))

    def forward(self, hidden):
        return hidden @ self.first.T * (hidden @ self.second.T)


class Annealed(nn.Linear):
    """Its output depends on a count that is no tensor, and on a running mean that each rank keeps for itself."""

    def __init__(self):
        super().__init__(16, 3)
        self.calls = 0
        self.register_buffer("mean", torch.zeros(3))

    def forward(self, hidden):
        self.calls += 1
        output = super().forward(hidden)
        self.mean.lerp_(output.detach().mean(0).to(self.mean.dtype), 0.5)
        return (output - self.mean.clone()) / self.calls

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


class Lookahead(torch.optim.AdamW):
    """Its state dict is not torch's, as those of many wrappers are not."""

    def state_dict(self):
        return {"base": super().state_dict(), "k": 5}

    def load_state_dict(self, state):
        super().load_state_dict(state["base"])


class SlowWeights(torch.optim.Optimizer):
    """A wrapper that leaves its own slots out of its state dict."""

    def __init__(self, parameters, lr):
        self.base = torch.optim.AdamW(parameters, lr)
        super().__init__(self.base.param_groups, self.base.defaults)
        self.param_groups, self.state = self.base.param_groups, defaultdict(dict)

    @torch.no_grad()
    def step(self, closure=None):
        self.base.step()
        for parameter in (parameter for group in self.param_groups for parameter in group["params"]):
            parameter.lerp_(self.state[parameter].setdefault("slow", parameter.clone()).lerp_(parameter, 0.5), 0.5)

    def state_dict(self):
        return self.base.state_dict()

    def load_state_dict(self, state):
        self.base.load_state_dict(state)
        self.param_groups = self.base.param_groups


def schedule_free(parameters, lr):
    import schedulefree

    return schedulefree.AdamWScheduleFree(parameters, lr)


class RankTally:
    """Scales the loss by what this rank has seen."""

    total = 1.0

    def __call__(self, batch):
        self.total += batch["input_ids"].sum().item() / 100
        return 1 / self.total

    def state_dict(self):
        return {"total": torch.tensor(self.total, dtype=torch.float64)}

    def load_state_dict(self, state):
        self.total = state["total"].item()


class KeepsATally(transformers.Trainer):
    """Saves and loads state of its own, as trainers with an EMA do."""

    tally = 0

    def compute_loss(self, *arguments, **options):
        self.tally += 1
        return super().compute_loss(*arguments, **options) / self.tally

    def _save_optimizer_and_scheduler(self, output_dir):
        super()._save_optimizer_and_scheduler(output_dir)
        os.makedirs(output_dir, exist_ok=True)
        torch.save(self.tally, f"{output_dir}/tally-{self.args.process_index}.pt")

    def _load_optimizer_and_scheduler(self, checkpoint):
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint:
            self.tally = torch.load(f"{checkpoint}/tally-{self.args.process_index}.pt")


class SavesTheInnerModel(transformers.Trainer):
    def _save(self, output_dir=None, state_dict=None):
        state = self.model.state_dict() if state_dict is None else state_dict
        inner = {name.removeprefix("inner."): t for name, t in state.items() if name.startswith("inner.")}
        if self.args.should_save:
            self.accelerator.unwrap_model(self.model).inner.save_pretrained(output_dir, state_dict=inner)


def row(index):
    return {"input_ids": data.sample(index), "labels": data.sample(index)}


class ShortStream(torch.utils.data.IterableDataset):
    """Two steps long, so that the save falls into its second pass."""

    def __iter__(self):
        return map(row, range(4 * int(os.environ["WORLD_SIZE"])))


def shuffled_stream():
    import datasets

    stream = datasets.Dataset.from_dict({"index": range(900)}).to_iterable_dataset(4).shuffle(1, buffer_size=20)
    return stream.map(row, input_columns="index", remove_columns="index")


def masked(rows):
    batch = transformers.default_data_collator(rows)
    return batch | {"input_ids": batch["input_ids"] * (torch.rand(batch["input_ids"].shape) > 0.3)}


@dataclass(frozen=True)
class Setup:
    model: Callable = llama
    optimizer: Callable = torch.optim.AdamW
    scheduler: Callable | None = None
    dataset: Callable = lambda: list(map(row, range(20)))
    collator: Callable = transformers.default_data_collator
    registered: Callable | None = None
    trainer: type = transformers.Trainer
    deepspeed: dict = field(default_factory=dict)
    is_compiled: bool = False
    evaluates: bool = False
    workers: int = 0
    batches_per_step: int = 1
    """Enough of them take a stream far enough for its state to be used."""
    steps_per_batch: int = 1
    deadline: int = 40
    backends: tuple = EVERY_BACKEND
    frontends: tuple = ("manager", "callback")


_UNSHARDED = ("single", "ddp")
_ZERO, _CAUSAL = ("zero2", "zero3"), {"task_type": "CAUSAL_LM"}
_OVERFLOWING = {"enabled": True, "initial_scale_power": 19, "hysteresis": 1}
_ZENFLOW = {"topk_ratio": 0.25, "update_interval": 3, "select_strategy": "step", "select_interval": 4}
_OFFLOAD, _CPU_ADAM = {"offload_optimizer": {"device": "cpu"}}, {"type": "AdamW", "params": {"lr": "auto"}}
_COMPILES = {"frontends": ("callback",), "deadline": 900}
SETUPS = {
    "full fine-tuning": Setup(),
    "compiled": Setup(is_compiled=True),
    "named adapter, projector beside it": Setup(named_adapter_and_projector),
    "adapter with a new head": Setup(adapted(lora(modules_to_save=["lm_head"]))),
    "reference adapter": Setup(with_reference_adapter),
    "DoRA by `add_adapter`": Setup(with_add_adapter),
    "LoKr inside a wrapper": Setup(lambda: Wrapper(adapted(peft.LoKrConfig(r=2, target_modules=["q_proj"]))())),
    "p-tuning": Setup(adapted(peft.PromptEncoderConfig(num_virtual_tokens=2, encoder_hidden_size=8, **_CAUSAL))),
    "QLoRA": Setup(qlora),
    "value head": Setup(ValueHead),
    "shared storage": Setup(lambda: Wrapper(fused=SharedStorage())),
    "non-tensor state, buffers by rank": Setup(lambda: Wrapper(annealed=Annealed())),
    "registered object by rank": Setup(registered=RankTally, frontends=("manager",)),
    "fp16 with skipped steps": Setup(deepspeed={"bf16": False, "fp16": _OVERFLOWING}, backends=_ZERO),
    "`load_universal` left on": Setup(deepspeed={"checkpoint": {"load_universal": True}}, backends=_ZERO),
    "CPU Adam": Setup(deepspeed={"optimizer": _CPU_ADAM, "zero": _OFFLOAD}, backends=_ZERO, **_COMPILES),
    "ZenFlow": Setup(
        deepspeed={"optimizer": _CPU_ADAM, "zero": _OFFLOAD | {"zenflow": _ZENFLOW}}, backends=("zero2",), **_COMPILES
    ),
    "optimizer with its own state dict": Setup(optimizer=Lookahead),
    "optimizer that leaves slots out": Setup(optimizer=SlowWeights, backends=("single", "ddp")),
    "schedule-free optimizer": Setup(optimizer=schedule_free),
    "stream in its second pass": Setup(dataset=ShortStream),
    "shuffled stream with a state": Setup(dataset=shuffled_stream, workers=2, batches_per_step=23),
    "random masking": Setup(collator=masked),
    "random masking in workers": Setup(collator=masked, workers=2),
    "several steps on one batch": Setup(steps_per_batch=2, frontends=("manager",)),
    "evaluation after the save": Setup(evaluates=True),
    "subclass with state of its own": Setup(trainer=KeepsATally, frontends=("callback",)),
    "optimizer that holds objects": Setup(optimizer=hidden_state.Projecting, backends=_UNSHARDED),
    "optimizer with state in its groups": Setup(optimizer=hidden_state.KeepsAllInItsGroups),
    "optimizer with state in attributes": Setup(optimizer=hidden_state.KeepsAllInAttributes, backends=_UNSHARDED),
    "an optimizer for each layer": Setup(trainer=hidden_state.Layerwise, backends=("single",), frontends=("callback",)),
    "scheduler inside a scheduler": Setup(scheduler=hidden_state.WarmThen),
    "AdaLoRA": Setup(
        hidden_state.adalora, trainer=hidden_state.Allocating, backends=_UNSHARDED, frontends=("callback",)
    ),
    "critic on the Trainer": Setup(trainer=hidden_state.WithACritic, frontends=("callback",)),
    "teacher that a callback makes": Setup(trainer=hidden_state.WithAMeanTeacher, frontends=("callback",)),
    "batches that the model generates": Setup(trainer=hidden_state.GeneratesItsBatches, frontends=("callback",)),
    "work between steps": Setup(trainer=hidden_state.WithWorkBetweenSteps, frontends=("callback",)),
    "subclass that saves the inner model": Setup(
        lambda: Wrapper(head=nn.Linear(16, 2)), trainer=SavesTheInnerModel, frontends=("callback",)
    ),
}
