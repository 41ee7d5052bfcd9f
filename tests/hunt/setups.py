"""The set-ups. Each is an unedited script with a tiny model, which trains in one process."""

import math
import os
import runpy
import sys
from dataclasses import dataclass, field
from importlib import import_module

import datasets
import peft
import tokenizers
import torch
import transformers
from transformers.training_args import OptimizerNames

from tests.support import jobs
from tests.support.arguments import new_arguments
from tests.support.trainers import new_trainer

_CHAT = "{% for m in messages %}{{ m['role'] }} {{ m['content'] }} [EOS] {% endfor %}"
_CHAT += "{% if add_generation_prompt %}assistant {% endif %}"
_PAIRS = ("prompt", "chosen", "rejected")
_SAMPLING = {"max_completion_length": 4, "num_generations": 2}
_BUFFERED = _SAMPLING | {"steps_per_generation": 2, "num_iterations": 2}
_SYNCED = {"sync_ref_model": True, "ref_model_sync_steps": 3}
_EVALUATING = {"eval_strategy": "steps", "eval_steps": 7, "per_device_eval_batch_size": 6}
_ADAPTIVE = {"use_adaptive_entropy": True, "entropy_coef": 0.01, "entropy_target": 9}
_SELF_TAUGHT = ("prompt", "privileged_context")


def save_models(folder):
    """GOLD takes only a tokenizer of bytes."""
    words = ["[PAD]", "[UNK]", "[EOS]", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({word: n for n, word in enumerate(words)}, []))
    core.pre_tokenizer, core.decoder = tokenizers.pre_tokenizers.ByteLevel(False), tokenizers.decoders.ByteLevel()
    special = {"pad_token": "[PAD]", "unk_token": "[UNK]", "eos_token": "[EOS]"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=_CHAT, **special)
    for seed, name in enumerate(("model", "teacher")):
        torch.manual_seed(seed)
        model = jobs.tiny_transformer("llama")
        model.resize_token_embeddings(len(words), mean_resizing=False)
        model.config.update({"attention_dropout": 0.1, "max_position_embeddings": 256, "pad_token_id": 0})
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)


def table(columns):
    """So short that epochs end before the save and after it."""

    def cell(name, row, n):
        text = f"w{row % 30} w{row * n % 29} "
        if name == "messages":
            return [{"role": "user", "content": text}, {"role": "assistant", "content": f"w{row * 7 % 30}"}]
        return row % 3 == 0 if name == "label" else text

    return datasets.Dataset.from_dict({c: [cell(c, row, n) for row in range(6)] for n, c in enumerate(columns, 2)})


def reward(completions, **_):
    return [1 + math.sin(sum(str(text).encode())) for text in completions]


@dataclass(frozen=True)
class Trl:
    trainer: str
    """Below `trl`. Its config has the same name, unless `config` gives one."""
    columns: tuple[str, ...]
    options: dict = field(default_factory=dict)
    needs: tuple[str, ...] = ()
    config: str = ""

    def __call__(self, models, root):
        kind = _find(self.config or self.trainer.replace("Trainer", "Config"))
        options = {"max_steps": 20, "gradient_checkpointing": False, **self.options}
        if "label" in self.columns or "chosen" in self.columns:
            options["remove_unused_columns"] = kind.__dataclass_fields__["remove_unused_columns"].default
        args = new_arguments("single", root, kind=kind, **options)
        torch.manual_seed(0)
        given = {"processing_class": transformers.AutoTokenizer.from_pretrained(models / "model")}
        for need in self.needs:
            given |= _NEEDS[need](models)
        model = given.pop("model", None) or _load(models / "model")
        _find(self.trainer)(model=model, args=args, train_dataset=table(self.columns), **given).train()


def _find(path):
    module, _, name = f"trl.{path}".rpartition(".")
    return getattr(import_module(module), name)


def _load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


_NEEDS = {
    "reward": lambda _: {"reward_funcs": reward},
    "evaluation": lambda _: {"eval_dataset": table(("prompt", "messages"))},
    "teacher": lambda models: {"teacher_model": _load(models / "teacher")},
    "classifier": lambda models: {"model": str(models / "model")},
    "lora": lambda _: {"peft_config": peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")},
    "bema": lambda _: {"callbacks": [_find("BEMACallback")(update_freq=2)]},
    "bema reference": lambda _: {
        "callbacks": [
            _find("experimental.bema_for_ref_model.BEMACallback")(
                update_freq=2, update_ref_model=True, ref_model_update_freq=4
            )
        ]
    },
}
_GOLD = {"max_completion_length": 4, "max_length": 128}
TRAINERS = {
    "SFT": Trl("SFTTrainer", ("text",)),
    "SFT, packing": Trl("SFTTrainer", ("text",), {"packing": True, "packing_strategy": "wrapped", "max_length": 6}),
    "SFT, LoRA": Trl("SFTTrainer", ("text",), needs=("lora",)),
    "SFT, BEMA": Trl("SFTTrainer", ("text",), needs=("bema",)),
    "DPO": Trl("DPOTrainer", _PAIRS),
    "DPO, LoRA": Trl("DPOTrainer", _PAIRS, needs=("lora",)),
    "DPO, synced reference": Trl("DPOTrainer", _PAIRS, _SYNCED),
    "DPO, precomputed reference": Trl("DPOTrainer", _PAIRS, {"precompute_ref_log_probs": True}),
    "KTO": Trl("KTOTrainer", ("prompt", "completion", "label")),
    "Reward": Trl("RewardTrainer", ("chosen", "rejected"), needs=("classifier",)),
    "GRPO": Trl("GRPOTrainer", ("prompt",), _SAMPLING, ("reward",)),
    "GRPO, buffered": Trl("GRPOTrainer", ("prompt",), _BUFFERED, ("reward",)),
    "GRPO, synced reference": Trl("GRPOTrainer", ("prompt",), _SAMPLING | _SYNCED | {"beta": 0.1}, ("reward",)),
    "GRPO, adaptive entropy": Trl("GRPOTrainer", ("prompt",), _SAMPLING | _ADAPTIVE, ("reward",)),
    "GRPO, buffered, evaluating": Trl("GRPOTrainer", ("prompt",), _BUFFERED | _EVALUATING, ("reward", "evaluation")),
    "RLOO": Trl("RLOOTrainer", ("prompt",), _SAMPLING, ("reward",)),
    "RLOO, buffered": Trl("RLOOTrainer", ("prompt",), _BUFFERED, ("reward",)),
    "Distillation": Trl("DistillationTrainer", ("prompt",), {"max_completion_length": 4}, ("teacher",)),
    "Distillation, accumulating": Trl(
        "DistillationTrainer", ("prompt",), {"max_completion_length": 4, "gradient_accumulation_steps": 2}, ("teacher",)
    ),
    "DPO, BEMA reference": Trl(
        "experimental.bema_for_ref_model.DPOTrainer", _PAIRS, {}, ("bema reference",), "DPOConfig"
    ),
    "CPO": Trl("experimental.cpo.CPOTrainer", _PAIRS),
    "ORPO": Trl("experimental.orpo.ORPOTrainer", _PAIRS),
    "Online DPO": Trl("experimental.online_dpo.OnlineDPOTrainer", ("prompt",), {"max_new_tokens": 4}, ("reward",)),
    "GKD": Trl("experimental.gkd.GKDTrainer", ("messages",), {"max_new_tokens": 4}, ("teacher",)),
    "GKD, evaluating": Trl(
        "experimental.gkd.GKDTrainer", ("messages",), {"max_new_tokens": 4} | _EVALUATING, ("teacher", "evaluation")
    ),
    "GOLD": Trl("experimental.gold.GOLDTrainer", ("messages",), _GOLD, ("teacher",)),
    "GOLD, accumulating": Trl(
        "experimental.gold.GOLDTrainer", ("messages",), _GOLD | {"gradient_accumulation_steps": 2}, ("teacher",)
    ),
    "IW-OPD": Trl("experimental.iw_opd.IWOPDTrainer", ("messages",), _GOLD, ("teacher",)),
    "GMPO": Trl("experimental.gmpo.GMPOTrainer", ("prompt",), _SAMPLING, ("reward",)),
    "GMPO, buffered": Trl("experimental.gmpo.GMPOTrainer", ("prompt",), _BUFFERED, ("reward",)),
    "SDFT": Trl("experimental.sdft.SDFTTrainer", _SELF_TAUGHT, _SAMPLING | {"distillation_topk": 8}),
    "SDFT, buffered, EMA teacher": Trl(
        "experimental.sdft.SDFTTrainer", _SELF_TAUGHT, _BUFFERED | {"distillation_topk": 8, "teacher_model_kind": "ema"}
    ),
    "SDPO": Trl("experimental.sdpo.SDPOTrainer", ("prompt",), _SAMPLING, ("reward",)),
    "SDPO, buffered": Trl("experimental.sdpo.SDPOTrainer", ("prompt",), _BUFFERED, ("reward",)),
    "SDPO, LoRA": Trl("experimental.sdpo.SDPOTrainer", ("prompt",), _SAMPLING, ("reward", "lora")),
}
NEED_A_SERVER = ("AsyncGRPOTrainer", "HarnessAsyncGRPOTrainer", "AsyncDistillationTrainer", "ServerDistillationTrainer")


@dataclass(frozen=True)
class Script:
    """One that TRL ships."""

    name: str
    columns: tuple[str, ...]
    arguments: str = ""

    def __call__(self, models, root):
        data = models / self.name
        if not data.exists():
            table(self.columns).to_json(data / "train.jsonl")
        datasets.config.HF_DATASETS_CACHE = models / "cache"
        os.environ.pop("LOCAL_RANK")
        places = ["--model_name_or_path", models / "model", "--dataset_name", data, "--output_dir", root]
        arguments = "--use_cpu --bf16 false --max_steps 20 --per_device_train_batch_size 2 --learning_rate 0.01"
        sys.argv = [self.name, *map(str, places), *arguments.split(), *self.arguments.split()]
        runpy.run_module(f"trl.scripts.{self.name}", run_name="__main__")


_ONLINE = f"--reward_funcs {__name__}.reward --max_completion_length 4 --num_generations 2 --num_iterations 2"
SCRIPTS = [Script("sft", ("text",)), Script("dpo", _PAIRS), Script("grpo", ("prompt",), _ONLINE)]


@dataclass(frozen=True)
class Optim:
    name: str

    def __call__(self, _, root):
        options = {}
        if self.name.startswith(("galore", "apollo")):  # The projection is made anew between the save and the end.
            options = {"optim_target_modules": ["self_attn", "mlp"], "optim_args": "rank=4,update_proj_gap=5"}
        if self.name == "adalomo":  # It needs a GPU only to put its moments there.
            torch.Tensor.cuda = lambda tensor: tensor
        trainer = new_trainer("single", root, callback=None, optim=self.name, **options)
        # bitsandbytes keeps the state of a tensor with fewer than 4,096 elements in 32 bits.
        trainer.model.resize_token_embeddings(512, mean_resizing=False)
        trainer.train()


SETUPS = {
    **TRAINERS,
    **{f"trl/scripts/{each.name}.py": each for each in SCRIPTS},
    **{f"optim={each.value}": Optim(each.value) for each in OptimizerNames},
}
