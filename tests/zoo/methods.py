"""Each method of PEFT, and the ways of using one that change what it saves."""

import peft
import torch

from tests.zoo.architectures import VOCABULARY

TARGETS = {"target_modules": ["q_proj", "v_proj"]}
_SETTINGS = {
    "ADALORA": {"init_r": 4, "target_r": 2, "total_step": 10},
    "ADAMSS": {"r": 8, "num_subspaces": 2},
    "ADAPTION_PROMPT": {"adapter_len": 3, "adapter_layers": 1, "target_modules": None},
    "C3A": {"block_size": 8},
    "CPT": {"cpt_token_ids": [5, 6, 7, 8], "cpt_mask": [1] * 4, "cpt_tokens_type_mask": [1, 2, 3, 4]},
    "FOURIERFT": {"n_frequency": 16},
    "IA3": {"feedforward_modules": []},
    "LN_TUNING": {"target_modules": ["input_layernorm"]},
    "MISS": {"r": 4},
    "MULTITASK_PROMPT_TUNING": {"num_tasks": 2},
    "OFT": {"oft_block_size": 4},
    "P_TUNING": {"encoder_hidden_size": 8},
    "PSOFT": {"r": 4},
    "ROAD": {"group_size": 4},
    "SHIRA": {"r": 2},
    "TRAINABLE_TOKENS": {"token_indices": [1, 5], "target_modules": ["embed_tokens"]},
    "VBLORA": {"num_vectors": 8, "vector_length": 8},
    "WAVEFT": {"n_frequency": 16},
}


def config_of(kind, **settings):
    cls = peft.PEFT_TYPE_TO_CONFIG_MAPPING[kind]
    if issubclass(cls, peft.PromptLearningConfig):
        usual = {"num_virtual_tokens": 4}
    else:
        usual = TARGETS if "target_modules" in cls.__dataclass_fields__ else {}
    return cls(**{"task_type": "CAUSAL_LM"} | usual | _SETTINGS.get(kind, {}) | settings)


def _method(kind, name="default", **settings):
    return lambda base: peft.get_peft_model(base, config_of(kind, **settings), name)


def resize(base):
    base.resize_token_embeddings(VOCABULARY + 5, mean_resizing=False)
    return base


def _several(base):
    model = _method("LORA", modules_to_save=["norm"])(base)
    model.add_adapter("ref", config_of("LORA", r=2, target_modules=["k_proj"]))
    return model


def _added(name):
    def add(base):
        base.add_adapter(config_of("LORA"), name)
        return base

    return add


def _with_outside(base):
    model = _method("LORA")(base)
    for module in (base.model.layers[0].mlp, base.model.norm, base.model.layers[1].self_attn.q_proj):
        module.requires_grad_(True)
    return model


def _pruned(base):
    model = _method("ADALORA")(base)
    names = [name for name, _ in base.named_parameters() if "lora_E" in name]
    model.peft_config["default"].rank_pattern = {name: [True, False, False, True] for name in names}
    return model


def _mixture(base):
    folder = f"{base.name_or_path}/expert"
    with torch.random.fork_rng():
        _method("LORA")(type(base).from_pretrained(base.name_or_path)).save_pretrained(folder)
    return _method("XLORA", hidden_size=base.config.hidden_size, xlora_size=8, adapters={"0": folder})(base)


LLAMA, TIED = "LlamaForCausalLM", "Gemma2ForCausalLM"
METHODS = {f"peft-{kind.value.lower()}": (LLAMA, _method(kind.value)) for kind in peft.PeftType}
METHODS["peft-xlora"] = (LLAMA, _mixture)
METHODS |= {
    f"peft-{name}": entry
    for name, entry in {
        "adalora-pruned": (LLAMA, _pruned),
        "cartridge-frozen-tokens": (LLAMA, _method("CARTRIDGE", num_frozen_tokens=2)),
        "lora-add-adapter": (LLAMA, _added("default")),
        "lora-add-adapter-named": (LLAMA, _added("sft")),
        "lora-batchnorm": (
            "ResNetForImageClassification",
            _method("LORA", target_modules=["convolution"], modules_to_save=["normalization"], task_type=None),
        ),
        "lora-bias": ("OPTForCausalLM", _method("LORA", bias="all")),
        "lora-classifier": (
            "BertForSequenceClassification",
            _method("LORA", target_modules=["query"], task_type="SEQ_CLS"),
        ),
        "lora-dora": (LLAMA, _method("LORA", use_dora=True)),
        "lora-embeddings": (LLAMA, _method("LORA", target_modules=["embed_tokens", "lm_head"])),
        "lora-experts": ("Qwen3MoeForCausalLM", _method("LORA", target_parameters=["mlp.experts.down_proj"])),
        "lora-modules-to-save": (LLAMA, _method("LORA", modules_to_save=["lm_head", "norm"])),
        "lora-named": (LLAMA, _method("LORA", "sft")),
        "lora-outside": (LLAMA, _with_outside),
        "lora-replicated-layers": (LLAMA, _method("LORA", layer_replication=[[0, 2], [1, 2]])),
        "lora-resized": (LLAMA, lambda base: _method("LORA")(resize(base))),
        "lora-resized-tied": (TIED, lambda base: _method("LORA", modules_to_save=["embed_tokens"])(resize(base))),
        "lora-several": (LLAMA, _several),
        "lora-trainable-tokens": (TIED, _method("LORA", trainable_token_indices=[1, 5, 7])),
        "p_tuning-lstm": (LLAMA, _method("P_TUNING", encoder_reparameterization_type="LSTM")),
        "prefix_tuning-projected": (LLAMA, _method("PREFIX_TUNING", prefix_projection=True, encoder_hidden_size=8)),
        "prompt_tuning-seq2seq": ("T5ForConditionalGeneration", _method("PROMPT_TUNING", task_type="SEQ_2_SEQ_LM")),
        "vblora-top-k": (LLAMA, _method("VBLORA", save_only_topk_weights=True)),
    }.items()
}
