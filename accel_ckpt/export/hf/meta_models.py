"""Models without weights, built from a config, to learn what `save_pretrained` would write. No remote code runs."""

import json
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from accel_ckpt.errors import UnsupportedError, escape, needing_packages
from accel_ckpt.formats import limits
from accel_ckpt.view import Shape

_RUNTIME_CHOICES = ("attn_implementation", "experts_implementation")
"""These may name kernels on the Hub, which transformers would download and run."""
_PLAIN_STARTS = {"init_lora_weights": True, "prompt_tuning_init": "RANDOM"}
"""Other ways to start an adapter would decompose the base, which has no data, or fetch a tokenizer."""
_NEED_VALUES = ("BOFT", "UNILORA")
"""These methods read their own small tensors as they are built, which the meta device does not allow."""
_AROUND_EMBEDDINGS = ("", "base_layer.", "original_module.", "modules_to_save.default.", "token_adapter.base_layer.")
_HEADS = ("FOR_CAUSAL_LM_", "FOR_SEQ_TO_SEQ_CAUSAL_LM_", "FOR_MASKED_LM_", "FOR_SEQUENCE_CLASSIFICATION_", "")


def meta_models(config: dict[str, Any], others: bool = True) -> Iterator[Any]:
    """The architecture that the config names, then the `others` of its family that are common."""
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        library = f"transformers {transformers.__version__}"
        raise UnsupportedError(f"{library} does not know the model type '{escape(kind)}'.")
    names = [*(config.get("architectures") or [])]
    if others:
        names += [getattr(modeling_auto, f"MODEL_{head}MAPPING_NAMES").get(kind) for head in _HEADS]
    known = (getattr(transformers, name, None) for name in dict.fromkeys(n for n in names if isinstance(n, str)))
    classes = (cls for cls in known if isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel))
    yield from those_that_build(lambda cls: _build(cls, kind, config), classes)


def those_that_build(build: Callable[[Any], Any], choices: Iterable[Any]) -> Iterator[Any]:
    """Builds each choice, and skips those that fail. If all of them fail, it raises the first error."""
    errors, is_any = [], False
    for choice in choices:
        try:
            built = build(choice)
        except UnsupportedError as error:
            errors.append(error)
        else:
            is_any = True
            yield built
    if errors and not is_any:
        raise errors[0]


def _build(cls: Any, kind: str, config: dict[str, Any]) -> Any:
    settings = _harmless(config, 0)
    try:
        with tempfile.TemporaryDirectory() as folder:  # Only its file reader decodes what JSON cannot say, as Inf.
            (file := Path(folder, "config.json")).write_text(json.dumps(settings))
            parsed = transformers.CONFIG_MAPPING[kind].from_json_file(file)
        with torch.device("meta"):
            return cls(parsed)
    except Exception as error:  # A model's constructor may raise anything on a config that it dislikes.
        reason = f"{type(error).__name__}: {escape(error)[:300]}"
        raise UnsupportedError(f"transformers cannot build a {cls.__name__} from this config ({reason}).") from error


def _harmless(section: dict[str, Any], depth: int) -> dict[str, Any]:
    """The config without keys that would fetch code. Raises if it asks for an absurdly large model."""
    limits.enforce("config.json", "levels of nesting", depth, limits.NESTING)
    for key, value in section.items():
        if isinstance(value, int) and key.endswith(("layers", "n_layer", "experts", "num_labels")):
            limits.enforce("config.json", escape(key), value, limits.LAYERS * (1000 if "labels" in key else 1))
    kept = {key: value for key, value in section.items() if not any(word in key for word in _RUNTIME_CHOICES)}
    return {key: _harmless(value, depth + 1) if isinstance(value, dict) else value for key, value in kept.items()}


def resize_to(base: Any, shapes: Mapping[str, Shape]) -> bool:
    """Resizes the base's vocabulary to that of the saved embeddings. Returns whether it had to."""
    size = getattr(base.config, "vocab_size", None)
    tables = [
        name for name, m in base.named_modules() if isinstance(m, torch.nn.Embedding) and m.num_embeddings == size
    ]
    endings = tuple(f"{name}.{inner}weight" for name in tables[:1] for inner in _AROUND_EMBEDDINGS)
    rows = next((shape[0] for name, shape in shapes.items() if name.endswith(endings) and len(shape) == 2), size)
    if rows != size:
        with torch.device("meta"):
            base.resize_token_embeddings(rows, mean_resizing=False)
    return bool(rows != size)


def _peft() -> Any:
    with needing_packages("Converting an adapter"):
        import peft
    return peft


def tuner_prefix(settings: dict[str, Any]) -> str:
    """How the names of a method's parameters begin, such as `lora_`."""
    return str(_peft().mapping.PEFT_TYPE_TO_PREFIX_MAPPING.get(settings.get("peft_type"), "prompt_encoder"))


def with_adapters(base: Any, adapters: dict[str, dict[str, Any]], is_wrapped: bool) -> Any:
    """As a PeftModel, or else as transformers' `add_adapter` makes it."""
    peft, model = _peft(), base
    try:
        for name, settings in adapters.items():
            config = peft.PeftConfig.from_peft_type(**settings)
            config.inference_mode = False  # For inference, a prompt's encoder is left out.
            for option, plain in _PLAIN_STARTS.items():
                if hasattr(config, option):
                    setattr(config, option, plain)
            with torch.random.fork_rng(()), torch.device("cpu" if config.peft_type in _NEED_VALUES else "meta"):
                if not is_wrapped:
                    base.add_adapter(config, name)
                elif model is base:
                    model = peft.get_peft_model(base, config, adapter_name=name)
                else:
                    model.add_adapter(name, config)
            config.base_model_name_or_path = settings.get("base_model_name_or_path")
        if not is_wrapped:
            base.set_adapter(list(adapters))
    except Exception as error:  # PEFT may raise anything on a config that it dislikes.
        reason = f"{type(error).__name__}: {escape(error)[:200]}"
        raise UnsupportedError(f"PEFT cannot build this adapter on a base without weights ({reason}).") from error
    return model
