"""Models without weights, built from a config, to learn what `save_pretrained` would write. No remote code runs."""

from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from accel_ckpt.errors import UnsupportedError, escape
from accel_ckpt.formats import limits

_RUNTIME_CHOICES = ("attn_implementation", "experts_implementation")
"""These may name kernels on the Hub, which transformers would download and run."""
_HEADS = ("FOR_CAUSAL_LM_", "FOR_SEQ_TO_SEQ_CAUSAL_LM_", "FOR_MASKED_LM_", "FOR_SEQUENCE_CLASSIFICATION_", "")


def meta_models(config: dict[str, Any]) -> Iterator[Any]:
    """The architecture that the config names, then the other common ones of its family."""
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        library = f"transformers {transformers.__version__}"
        raise UnsupportedError(f"{library} does not know the model type '{escape(kind)}'.")
    names = [*(config.get("architectures") or [])]
    names += [getattr(modeling_auto, f"MODEL_{head}MAPPING_NAMES").get(kind) for head in _HEADS]
    for name in dict.fromkeys(name for name in names if isinstance(name, str)):
        cls = getattr(transformers, name, None)
        if isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel):
            yield _build(cls, kind, config)


def _build(cls: Any, kind: str, config: dict[str, Any]) -> Any:
    settings = _harmless(config, 0)
    try:
        with torch.device("meta"):
            return cls(transformers.CONFIG_MAPPING[kind].from_dict(settings))
    except Exception as error:  # A model's constructor may raise anything on a config that it dislikes.
        reason = f"{type(error).__name__}: {escape(error)[:300]}"
        raise UnsupportedError(f"transformers cannot build a {cls.__name__} from this config ({reason}).") from error


def _harmless(section: dict[str, Any], depth: int) -> dict[str, Any]:
    limits.enforce("config.json", "levels of nesting", depth, limits.NESTING)
    for key, value in section.items():
        if isinstance(value, int) and key.endswith(("layers", "n_layer", "experts", "num_labels")):
            limits.enforce("config.json", escape(key), value, limits.LAYERS * (1000 if "labels" in key else 1))
    kept = {key: value for key, value in section.items() if not any(word in key for word in _RUNTIME_CHOICES)}
    return {key: _harmless(value, depth + 1) if isinstance(value, dict) else value for key, value in kept.items()}


def with_adapters(base: Any, adapters: dict[str, dict[str, Any]]) -> Any:
    try:
        import peft
    except ModuleNotFoundError as error:
        raise UnsupportedError("Converting an adapter needs PEFT: pip install peft.") from error
    model = None
    try:
        for name, settings in adapters.items():
            config = peft.PeftConfig.from_peft_type(**settings)
            if hasattr(config, "init_lora_weights"):  # Some schemes would decompose the base, which has no data.
                config.init_lora_weights = True
            with torch.device("meta"):
                if model is None:
                    model = peft.get_peft_model(base, config, adapter_name=name)
                else:
                    model.add_adapter(name, config)
            config.base_model_name_or_path = settings.get("base_model_name_or_path")
    except Exception as error:  # As above.
        reason = f"{type(error).__name__}: {escape(error)[:300]}"
        raise UnsupportedError(f"PEFT cannot build this adapter ({reason}).") from error
    return model
