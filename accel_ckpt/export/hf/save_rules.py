"""What transformers, PEFT and diffusers would save for a model, live or built without weights from its config."""

import copy
import math
import re
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from accel_ckpt import versions
from accel_ckpt.errors import UnsupportedError
from accel_ckpt.export.hf.trace_save import trace
from accel_ckpt.export.plan import ExportPlan, ParameterIndex
from accel_ckpt.view import clean_names

_NO_LIMIT = 1 << 62
_DIFFUSERS_SHARD_BYTES = 10 * 10**9


def index_of(module: torch.nn.Module) -> ParameterIndex:
    state = {n: value for n, value in module.state_dict(keep_vars=True).items() if isinstance(value, torch.Tensor)}
    clean, first = clean_names(state), dict[int, str]()
    owners = {clean[name]: first.setdefault(id(tensor), clean[name]) for name, tensor in state.items()}
    return ParameterIndex(
        shapes={clean[name]: _shape_of(tensor) for name, tensor in state.items()},
        ties={name: owner for name, owner in owners.items() if name != owner},
    )


def _shape_of(tensor: torch.Tensor) -> tuple[int, ...]:
    """ZeRO-3 leaves an empty tensor in a parameter's place, and notes the real shape on it. A lazy one has none yet."""
    return (0,) if torch.nn.parameter.is_lazy(tensor) else tuple(getattr(tensor, "ds_shape", tensor.shape))


def _is_a(model: object, library: str, name: str) -> bool:
    """By name, so that a library is never imported only to learn that it is not in use."""
    return any(cls.__name__ == name and cls.__module__.startswith(library) for cls in type(model).__mro__)


def has_adapters(model: object) -> bool:
    return _is_a(model, "peft", "PeftModel") or bool(getattr(model, "_hf_peft_config_loaded", False))


def plan_of(model: Any, index: ParameterIndex) -> ExportPlan:
    if has_adapters(model) and not _is_a(model, "diffusers", "ModelMixin"):
        folders = _adapter_folders(model).items()
        outputs = {folder: trace(partial(_adapter_state, model, name), index.shapes) for name, folder in folders}
        return ExportPlan(index, outputs, "adapter_model", _NO_LIMIT)
    if _is_a(model, "transformers", "PreTrainedModel"):
        if getattr(model, "hf_quantizer", None) is not None:
            raise UnsupportedError("A quantized model can be saved only by its own save_pretrained.")
        names = {clean_names([name])[name] for name, _ in model.named_parameters()}
        metadata = {"total_parameters": sum(math.prod(index.shapes[n]) for n in names if n in index.shapes)}
        outputs = {"": trace(partial(_pretrained_state, model, index), index.shapes)}
        return ExportPlan(index, outputs, shard_bytes=versions.pretrained_shard_bytes(), index_metadata=metadata)
    if _is_a(model, "diffusers", "ModelMixin"):
        return ExportPlan.plain(index, stem="diffusion_pytorch_model", shard_bytes=_DIFFUSERS_SHARD_BYTES)
    return ExportPlan.plain(index)


def _pretrained_state(model: Any, index: ParameterIndex, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    from transformers import modeling_utils

    patterns = modeling_utils._get_tied_weight_keys(model)
    for owner in set(index.ties.values()):
        family = sorted([owner, *(alias for alias, first in index.ties.items() if first == owner)])
        declared = [name for name in family if any(re.search(pattern, name) for pattern in patterns)]
        for name in declared[: len(family) - 1]:
            del state[name]
    for name in model._keys_to_ignore_on_save or ():
        state.pop(name, None)
    return versions.names_on_disk(model, state)


def _adapter_folders(model: Any) -> dict[str, str]:
    if not _is_a(model, "peft", "PeftModel"):  # transformers saves the one active adapter of its own models.
        return {model.active_adapters()[0]: ""}
    return {name: "" if name == "default" else name for name in model.peft_config}


def _adapter_state(model: Any, adapter: str, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    from peft import get_peft_model_state_dict

    if model.peft_config[adapter].is_prompt_learning:  # PEFT would run its encoder, which under ZeRO-3 is a collective.
        raise UnsupportedError("PEFT computes a learned prompt as it saves, so only save_pretrained can write it.")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Setting `save_embedding_layers`")
        embeddings = _saves_embeddings(model, model.peft_config[adapter])
        chosen = get_peft_model_state_dict(model, state, adapter, save_embedding_layers=embeddings)
    prefix = "" if _is_a(model, "peft", "PeftModel") else "base_model.model."
    return {prefix + name: tensor for name, tensor in chosen.items()}


def _saves_embeddings(model: Any, config: Any) -> bool | str:
    """PEFT's own rule, except that a resized vocabulary is noticed without asking the Hub."""
    from huggingface_hub import try_to_load_from_cache

    base = config.base_model_name_or_path
    if not base or Path(base).is_dir():
        return "auto"
    layers = [model.get_input_embeddings(), model.get_output_embeddings()] if hasattr(model, "config") else []
    if any(hasattr(layer, "base_layer") for layer in layers) and not getattr(config, "trainable_token_indices", None):
        return True
    is_hub_name = re.fullmatch(r"[\w.-]+(/[\w.-]+)?", base)
    if not is_hub_name or not isinstance(try_to_load_from_cache(base, "config.json"), str):
        return False
    original = type(model.config).from_pretrained(base, local_files_only=True)
    return bool(getattr(original, "vocab_size", None) != getattr(model.config, "vocab_size", None))


def config_files(model: Any) -> dict[str, bytes]:
    """What `save_pretrained` writes beside the weights. For an adapter, its base's config is under `base/`."""
    if _is_a(model, "diffusers", "ModelMixin"):
        return files_written_by(model.save_config)
    if has_adapters(model):
        base = model.get_base_model() if _is_a(model, "peft", "PeftModel") else model
        files = {f"base/{name}": content for name, content in _pretrained_files(base).items()}
        return files | files_written_by(partial(_save_adapter_configs, model, base))
    return _pretrained_files(model)


def _pretrained_files(model: Any) -> dict[str, bytes]:
    return files_written_by(partial(_save_configs, model)) if _is_a(model, "transformers", "PreTrainedModel") else {}


def _save_configs(model: Any, folder: str) -> None:
    from transformers.dynamic_module_utils import custom_object_save

    config = copy.deepcopy(model.config)
    config.dtype = str(model.dtype).removeprefix("torch.")
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    if model._auto_class is not None:
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


def _save_adapter_configs(model: Any, base: Any, folder: str) -> None:
    for name, below in _adapter_folders(model).items():
        config = copy.deepcopy(model.peft_config[name])
        mapping = None
        if base is not model:
            config.inference_mode = True
            config.base_model_name_or_path = config.base_model_name_or_path or getattr(base, "name_or_path", "") or None
            if config.task_type is None:
                mapping = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
        config.save_pretrained(str(Path(folder, below)), auto_mapping_dict=mapping)


def files_written_by(save: Callable[[str], object]) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        save(folder)
        return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
