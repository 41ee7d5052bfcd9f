"""Chooses the names and files under which a saved model is written, from whatever config there is."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from accel_ckpt.checkpoint.configs import ADAPTER_CONFIG, CONFIG, Configs, config_source
from accel_ckpt.dtypes import BY_NAME, is_castable
from accel_ckpt.errors import CheckpointError, UnsupportedError, escape, first_few
from accel_ckpt.export.plan import ExportPlan, ParameterIndex, config_with_dtype
from accel_ckpt.export.write import json_bytes
from accel_ckpt.formats.state_dict import read_state_dict
from accel_ckpt.formats.text import read_json
from accel_ckpt.view import ModelView, Shape

_NO_CONFIG = (
    "No config.json was found, so the tensors have the model's own names and from_pretrained cannot load the folder. "
    "Pass --config with the model's folder or Hub name for that."
)
_UNCHECKED = "The model has code of its own or is quantized, so its tensors were not checked against its config."
_NO_TOKENIZER = "No tokenizer or processor was found. If the model has one, copy it from where the run started."


def as_it_is(view: ModelView, **options: Any) -> ExportPlan:
    return ExportPlan.plain(ParameterIndex({name: tensor.shape for name, tensor in view.weights.items()}), **options)


def choose_plan(
    view: ModelView, configs: Configs, dtype: str | None, notes: list[str], insist: bool = False
) -> tuple[ExportPlan, ModelView]:
    """A plan, and the view to apply it to. Adds to `notes` what the user should know of the choice.

    A config that does not fit is an error if the user gave it (`insist`), and else is passed over with a note.
    """
    try:
        if configs.adapters and any(n.startswith(("base_model.", "prompt_")) or "lora_" in n for n in view.weights):
            plan, view = _adapter(view, configs, notes)
            return replace(plan, files=_adapter_files(configs), dtype=dtype), view
        if configs.model and "_diffusers_version" in configs.model:
            files = {CONFIG: json_bytes(configs.model)}
            return as_it_is(view, stem="diffusion_pytorch_model", files=files, dtype=dtype), view
        if configs.model and (insist or "model_type" in configs.model):
            return _pretrained(view, configs.model, configs.files, dtype, notes), view
        notes.append(_NO_CONFIG)
    except UnsupportedError as error:
        if insist:
            raise
        notes.append(f"{error} The tensors have the model's own names, and from_pretrained cannot load the folder.")
    return as_it_is(view, files=configs.files, dtype=dtype), view


def shapes_from(configs: Configs) -> dict[str, Shape]:
    if not (configs.model and "model_type" in configs.model):
        return {}
    from accel_ckpt.export.hf import meta_models, save_rules

    return next((save_rules.index_of(model).shapes for model in meta_models.meta_models(configs.model)), {})


def _pretrained(
    view: ModelView, config: dict[str, Any], files: dict[str, bytes], dtype: str | None, notes: list[str]
) -> ExportPlan:
    if "auto_map" in config or "quantization_config" in config:
        plan = as_it_is(view, dtype=dtype)
        notes.append(_UNCHECKED)
    else:
        from accel_ckpt.export.hf import meta_models, save_rules  # Seconds of imports, which only a config needs.

        plan, model = _best_fit(view, meta_models.meta_models(config), notes)
        if not files.keys() - {"generation_config.json"}:
            notes.append(_NO_TOKENIZER)
        plan, files = replace(plan, dtype=dtype), save_rules.config_files(model) | files
        config = json.loads(files[CONFIG])
    floats = [tensor for tensor in plan.apply(view)[""].values() if is_castable(tensor.dtype)]
    main = max(floats, key=lambda tensor: tensor.numel).dtype if floats else BY_NAME["float32"]
    return replace(plan, files=files | {CONFIG: config_with_dtype(config, main)})


def _adapter_files(configs: Configs) -> dict[str, bytes]:
    files = {name: content for name, content in configs.files.items() if name != "generation_config.json"}
    for name, settings in configs.adapters.items():
        files[ADAPTER_CONFIG if name == "default" else f"{name}/{ADAPTER_CONFIG}"] = json_bytes(settings)
    return files


def _adapter(view: ModelView, configs: Configs, notes: list[str]) -> tuple[ExportPlan, ModelView]:
    if not any(part in configs.adapters for name in view.weights for part in name.split(".")):
        return as_it_is(view, stem="adapter_model"), view  # PEFT has already saved it.
    from accel_ckpt.export.hf import meta_models

    try:
        bases = meta_models.meta_models(configs.model or _base_config(configs))
        return _best_fit(view, (meta_models.with_adapters(base, configs.adapters) for base in bases), notes)[0], view
    except UnsupportedError as error:
        saved = [file for place in configs.places if (file := place / "adapter_model.safetensors").is_file()]
        exported = read_state_dict(saved[0]) if saved and list(configs.adapters) == ["default"] else None
        if exported is None or not all(tensor.numel for tensor in exported.weights.values()):
            raise
        notes.append(f"{error} The adapter was taken from {escape(saved[0])}, not from the shards.")
        return as_it_is(exported, stem="adapter_model"), exported


def _base_config(configs: Configs) -> dict[str, Any]:
    name = next(iter(configs.adapters.values())).get("base_model_name_or_path")
    try:
        return read_json(config_source(name if isinstance(name, str) else "") / CONFIG)
    except CheckpointError as error:
        raise UnsupportedError(f"The config of the adapter's base, '{escape(name)}', needs --config.") from error


def _best_fit(view: ModelView, models: Iterator[Any], notes: list[str]) -> tuple[ExportPlan, Any]:
    from accel_ckpt.export.hf import save_rules

    faults: list[str] = []
    for model in models:
        plan = save_rules.plan_of(model, save_rules.index_of(model))
        try:
            folders = plan.apply(view, f"For a {type(model).__name__}, the checkpoint")
        except UnsupportedError as error:
            faults.append(str(error))
            continue
        known = plan.index.shapes.keys() | folders.get("", {}).keys()
        if not save_rules.has_adapters(model) and (extra := [name for name in view.weights if name not in known]):
            notes.append(f"A {type(model).__name__} has no {first_few(extra)}. They were written too.")
            plan.index.shapes.update({name: view.weights[name].shape for name in extra})
            plan.outputs[""].update({name: name for name in extra})
        return plan, model
    raise UnsupportedError(faults[0] if faults else "The config names no architecture that transformers has.")
