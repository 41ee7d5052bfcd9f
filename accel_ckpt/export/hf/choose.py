"""Chooses the names and files under which a saved model is written, from whatever config there is."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from accel_ckpt.checkpoint.configs import ADAPTER_CONFIG, CONFIG, Configs, config_source
from accel_ckpt.dtypes import DType, is_castable
from accel_ckpt.errors import CheckpointError, UnsupportedError, escape, first_few
from accel_ckpt.export.plan import Blueprint, Folders, ParameterIndex, config_with_dtype
from accel_ckpt.export.write import json_bytes
from accel_ckpt.formats.state_dict import read_state_dict
from accel_ckpt.formats.text import read_json
from accel_ckpt.view import ModelView, Shape

_NO_CONFIG = (
    "No config.json was found, so the tensors have the model's own names and from_pretrained cannot load the folder. "
    "Pass --config with the model's folder or Hub name for that."
)
_NO_TOKENIZER = "No tokenizer or processor was found. If the model has one, copy it from where the run started."


@dataclass(frozen=True)
class Arrangement:
    blueprint: Blueprint
    folders: Folders
    files: dict[str, bytes] = field(default_factory=dict)
    notes: tuple[str, ...] = ()


def as_it_is(view: ModelView, dtype: DType | None, stem: str = "model") -> Arrangement:
    index = ParameterIndex({name: tensor.shape for name, tensor in view.weights.items()})
    blueprint = Blueprint.plain(index, stem=stem)
    return Arrangement(blueprint, blueprint.arrange(view, dtype, "The checkpoint"))


def arrange(view: ModelView, configs: Configs, dtype: DType | None, insist: bool) -> Arrangement:
    """A config that does not fit is an error if the user gave it (`insist`), and else is passed over with a note."""
    try:
        if configs.adapters and any(
            name.startswith(("base_model.", "prompt_")) or "lora_" in name for name in view.weights
        ):
            return _adapter(view, configs, dtype)
        if configs.model and "_diffusers_version" in configs.model:
            arranged = as_it_is(view, dtype, "diffusion_pytorch_model")
            return replace(arranged, files={CONFIG: json_bytes(configs.model)})
        if configs.model and (insist or "model_type" in configs.model):
            return _pretrained(view, configs.model, configs.files, dtype)
        note = _NO_CONFIG
    except UnsupportedError as error:
        if insist:
            raise
        note = f"{error} The tensors have the model's own names, and from_pretrained cannot load the folder."
    return replace(as_it_is(view, dtype), files=configs.files, notes=(note,))


def shapes_from(configs: Configs) -> dict[str, Shape]:
    if not (configs.model and "model_type" in configs.model):
        return {}
    from accel_ckpt.export.hf import meta_models, save_rules

    return next((save_rules.index_of(model).shapes for model in meta_models.meta_models(configs.model)), {})


def _pretrained(view: ModelView, config: dict[str, Any], files: dict[str, bytes], dtype: DType | None) -> Arrangement:
    if "auto_map" in config or "quantization_config" in config:
        arranged = as_it_is(view, dtype)
        note = "The model has code of its own or is quantized, so its tensors were not checked against its config."
        return replace(
            arranged, files=files | {CONFIG: config_with_dtype(config, _main_dtype(arranged))}, notes=(note,)
        )
    from accel_ckpt.export.hf import (
        meta_models,  # Seconds of imports, which only a config makes necessary.
        save_rules,
    )

    arranged, model = _best_fit(view, meta_models.meta_models(config), dtype)
    written = save_rules.config_files(model) | files
    written[CONFIG] = config_with_dtype(json.loads(written[CONFIG]), _main_dtype(arranged))
    notes = () if files.keys() - {"generation_config.json"} else (_NO_TOKENIZER,)
    return replace(arranged, files=written, notes=(*arranged.notes, *notes))


def _adapter(view: ModelView, configs: Configs, dtype: DType | None) -> Arrangement:
    files = configs.files.copy()
    files.pop("generation_config.json", None)
    for name, settings in configs.adapters.items():
        files[ADAPTER_CONFIG if name == "default" else f"{name}/{ADAPTER_CONFIG}"] = json_bytes(settings)
    if not any(part in configs.adapters for name in view.weights for part in name.split(".")):
        return replace(as_it_is(view, dtype, "adapter_model"), files=files)  # PEFT has already saved it.
    from accel_ckpt.export.hf import meta_models

    try:
        bases = meta_models.meta_models(configs.model or _base_config(configs))
        arranged, _ = _best_fit(view, (meta_models.with_adapters(base, configs.adapters) for base in bases), dtype)
    except UnsupportedError as error:
        saved = [file for place in configs.places if (file := place / "adapter_model.safetensors").is_file()]
        exported = read_state_dict(saved[0]) if saved and list(configs.adapters) == ["default"] else None
        if exported is None or not all(tensor.numel for tensor in exported.weights.values()):
            raise
        note = f"{error} The adapter was taken from {escape(saved[0])}, not from the shards."
        arranged = replace(as_it_is(exported, dtype, "adapter_model"), notes=(note,))
    return replace(arranged, files=files)


def _base_config(configs: Configs) -> dict[str, Any]:
    name = next(iter(configs.adapters.values())).get("base_model_name_or_path")
    try:
        return read_json(config_source(name if isinstance(name, str) else "") / CONFIG)
    except CheckpointError as error:
        raise UnsupportedError(f"The config of the adapter's base, '{escape(name)}', needs --config.") from error


def _best_fit(view: ModelView, models: Iterator[Any], dtype: DType | None) -> tuple[Arrangement, Any]:
    from accel_ckpt.export.hf import save_rules

    faults: list[str] = []
    for model in models:
        blueprint = save_rules.blueprint_of(model, save_rules.index_of(model))
        try:
            folders = blueprint.arrange(view, dtype, f"For a {type(model).__name__}, the checkpoint")
        except CheckpointError as error:
            faults.append(str(error))
            continue
        known = blueprint.index.shapes.keys() | folders.get("", {}).keys()
        extra = [] if save_rules.has_adapters(model) else [name for name in view.weights if name not in known]
        kept = as_it_is(replace(view, weights={name: view.weights[name] for name in extra}), dtype).folders[""]
        notes = (f"A {type(model).__name__} has no {first_few(extra)}. They were written too.",) if extra else ()
        return Arrangement(
            blueprint, {**folders, "": folders.get("", {}) | kept} if kept else folders, notes=notes
        ), model
    raise UnsupportedError(faults[0] if faults else "The config names no architecture that transformers has.")


def _main_dtype(arranged: Arrangement) -> DType:
    tensors = [tensor for tensor in arranged.folders[""].values() if is_castable(tensor.dtype)]
    return max(tensors, key=lambda tensor: tensor.numel).dtype if tensors else np.dtype("float32")
