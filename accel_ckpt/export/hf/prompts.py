"""The prompt that PEFT saves for prompt learning, which its encoder computes."""

import json
import math
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import peft
import torch

from accel_ckpt.dtypes import Array, DType
from accel_ckpt.errors import UnsupportedError, escape
from accel_ckpt.export.hf.torch_tensors import LiveTensor, to_torch
from accel_ckpt.export.pieces import Piece, Prompt, whole
from accel_ckpt.view import LazyTensor, Shape, cast

_PREFIXES = ("PREFIX_TUNING", "CARTRIDGE")
_COMPUTED = (*_PREFIXES, "P_TUNING", "CPT")


def prompt_of(config: Any, adapter: str, shapes: Mapping[str, Shape]) -> Piece:
    prefix = f"prompt_encoder.{adapter}."
    names = [name for name in shapes if name.startswith(prefix)]
    if names == [f"{prefix}embedding.weight"]:
        return whole(names[0], shapes[names[0]])
    if config.peft_type in _PREFIXES:
        shape = (config.num_virtual_tokens, config.num_layers * 2 * config.token_dim)
    else:
        shape = (config.num_virtual_tokens * config.num_transformer_submodules, config.token_dim)
    settings = json.loads(json.dumps(config.to_dict()))
    own_names = tuple(name.removeprefix(prefix) for name in names)
    inputs = tuple(whole(name, shapes[name]) for name in names)
    return whole(Prompt(settings, own_names, inputs, math.prod(shape)), shape)


def compute(prompt: Prompt, inputs: list[LazyTensor], dtype: DType) -> Array:
    """PEFT's own code, on a new encoder that has these weights. It runs without dropout, and draws no random number."""
    if (kind := prompt.settings.get("peft_type")) not in _COMPUTED:
        raise UnsupportedError(f"A prompt of the kind '{escape(kind)}' can be saved only by its own save_pretrained.")
    config = peft.PeftConfig.from_peft_type(**prompt.settings)
    config.token_dim = prompt.settings["token_dim"]  # CPT's config forgets it.
    config.inference_mode = kind == "CPT"  # In training, CPT starts from the base's embeddings.
    arguments = (config, None) if kind == "CPT" else (config,)
    with torch.device("meta"):
        encoder = peft.PEFT_TYPE_TO_TUNER_MAPPING[config.peft_type](*arguments)
    weights = {name: to_torch(cast(tensor, dtype).numpy()) for name, tensor in zip(prompt.names, inputs, strict=True)}
    encoder.load_state_dict(weights, assign=True)
    tokens = torch.arange(config.num_virtual_tokens * config.num_transformer_submodules, device="cpu")
    model = SimpleNamespace(prompt_encoder={"": encoder.eval()}, prompt_tokens={"": tokens}, peft_config={"": config})
    with torch.enable_grad():  # As PEFT has it. Without, an LSTM takes a kernel that rounds differently.
        return cast(LiveTensor(peft.PeftModel.get_prompt_embedding_to_save(model, "")), dtype).read()
