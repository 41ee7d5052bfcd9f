"""Builds, without weights, the models that an adapter may have trained on, and maps the base's tensors to them."""

import json
import re
from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from accel_ckpt.export.config_changes import with_changes
from accel_ckpt.export.hf import meta_models, save_rules
from accel_ckpt.export.hf.decoders import without_stale_buffers
from accel_ckpt.export.invert import before_export
from accel_ckpt.export.lora.adapter import Adapter
from accel_ckpt.export.lora.architecture import HEAD_TASKS, Architecture
from accel_ckpt.export.pieces import whole_weights
from accel_ckpt.export.plan import ExportPlan
from accel_ckpt.view import ModelView, Shape, Weights

_OLD_SPELLINGS = {
    "LayerNorm.gamma": "LayerNorm.weight",
    "LayerNorm.beta": "LayerNorm.bias",
    ".weight_g": ".parametrizations.weight.original0",
    ".weight_v": ".parametrizations.weight.original1",
}
"""transformers reads these in any model, and saves a model with the spelling that it read."""


def built_architectures(config: dict[str, Any], base: Weights, adapter: Adapter) -> Iterator[Architecture]:
    shapes = {name: tensor.shape for name, tensor in (adapter.weights | adapter.copies).items()}
    for model in _models(config, adapter):
        before = _settings_of(model)
        model = _with_labels_of(model, config, shapes)
        meta_models.resize_to(model, shapes)
        plan = save_rules.plan_of(model, save_rules.index_of(model))
        plan, weights, joined = _as_loaded(plan, model.base_model_prefix, without_stale_buffers(base))
        yield Architecture(
            name=type(model).__name__,
            plan=plan,
            config=with_changes(config, before, _settings_of(model)) | {"architectures": [type(model).__name__]},
            base=weights,
            embedding=_embedding_of(model),
            transposed={name for name, module in model.named_modules() if _has_inputs_first(module)},
            optional=_optional(model),
            can_generate=model.can_generate(),
            joined=joined,
        )


def _settings_of(model: Any) -> dict[str, Any]:
    return dict(json.loads(model.config.to_json_string(use_diff=False)))


def _models(config: dict[str, Any], adapter: Adapter) -> Iterator[Any]:
    """The candidates. There is only one if the adapter's config names a class, or a task with a head of its own."""
    task, name = adapter.settings.get("task_type"), adapter.settings.class_name
    if task in HEAD_TASKS:
        name = getattr(modeling_auto, f"MODEL_FOR_{HEAD_TASKS[task]}_MAPPING_NAMES").get(config.get("model_type"))
    if not (name and hasattr(transformers, name)):
        return meta_models.meta_models(config)
    return meta_models.meta_models(config | {"architectures": [name]}, others=False)


def _with_labels_of(model: Any, config: dict[str, Any], shapes: Mapping[str, Shape]) -> Any:
    """The model with as many labels as the saved head has. The base's config does not know that number."""
    count, own = model.config.num_labels, save_rules.index_of(model).shapes
    saved = {shape[0] for name, shape in shapes.items() if shape and own.get(name, ())[:1] == (count,)} - {count}
    if len(saved) != 1:
        return model
    labels = {str(index): f"LABEL_{index}" for index in range(saved.pop())}
    settings = {key: value for key, value in config.items() if key not in ("num_labels", "_num_labels")}
    settings |= {"id2label": labels, "label2id": {label: int(index) for index, label in labels.items()}}
    return next(meta_models.meta_models(settings | {"architectures": [type(model).__name__]}, others=False))


def _as_loaded(plan: ExportPlan, prefix: str, base: Weights) -> tuple[ExportPlan, Weights, Weights]:
    """Names the base's tensors as `from_pretrained` does.

    Returns the plan that saves them with their old spellings, and the `base` and `joined` of an `Architecture`.
    """
    outputs, shapes = dict(plan.outputs[""]), plan.index.shapes
    known = outputs.keys() | shapes.keys()
    saved: Weights = {}
    spelled: dict[str, str] = {}
    for name, tensor in base.items():
        old, new = _spellings(name, prefix, known)
        saved[new] = tensor
        spelled[new] = old
    # A weight that is only renamed is taken as it is, whatever its shape: the vocabulary may have been resized.
    held = {name: output for name, output in outputs.items() if name in saved}
    renamed = whole_weights(held, shapes)
    others = before_export(plan, ModelView("", {name: saved[name] for name in saved if name not in renamed})).weights
    joined = {name: saved[name] for name in held if name not in renamed}
    plan = replace(plan, outputs={"": {spelled.get(name, name): output for name, output in outputs.items()}})
    return plan, others | {own: saved[name] for name, own in renamed.items()}, joined


def _spellings(name: str, prefix: str, known: Container[str]) -> tuple[str, str]:
    """A base's name, with the model's prefix added or removed as needed, in the base's spelling and the model's."""
    for old in (name, f"{prefix}.{name}", name.removeprefix(f"{prefix}.")):
        for new in (old, _respelled(old)):
            if new in known:
                return old, new
    return name, name


def _respelled(name: str) -> str:
    return next((name.removesuffix(old) + new for old, new in _OLD_SPELLINGS.items() if name.endswith(old)), name)


def _embedding_of(model: Any) -> str | None:
    try:
        table = model.get_input_embeddings()
    except NotImplementedError:  # A model of images or sound.
        return None
    return next((f"{name}.weight" for name, module in model.named_modules() if module is table), None)


def _has_inputs_first(module: torch.nn.Module) -> bool:
    return type(module).__name__ == "Conv1D" or bool(getattr(module, "is_transposed", False))


def _optional(model: Any) -> set[str]:
    """The tensors that a base may lack, such as the pooler, which a masked language model does not save."""
    patterns = [r"^pooler\.", *(model._keys_to_ignore_on_load_missing or ())]
    excused = {name for name in model.state_dict() if any(re.search(pattern, name) for pattern in patterns)}
    return excused | {name for name, _ in model.named_buffers()}
