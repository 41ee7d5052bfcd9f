"""What diffusers loads: a model's own folder, or for adapters the file that `load_lora_weights` takes.

It goes by names alone, so it imports neither diffusers nor torch, and runs no collective.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from accel_ckpt.checkpoint.companions import CONFIG
from accel_ckpt.checkpoint.configs import Configs
from accel_ckpt.errors import as_damage, first_few
from accel_ckpt.export.config_changes import without_wrappers
from accel_ckpt.export.hf.classes import is_a
from accel_ckpt.export.pieces import Piece
from accel_ckpt.export.plan import ONE_FILE, OUTSIDE_ADAPTER, ExportPlan, ParameterIndex, folder_of_adapter
from accel_ckpt.export.write import json_bytes
from accel_ckpt.formats.names import LORA_STEM
from accel_ckpt.formats.records import records_of
from accel_ckpt.formats.safetensors import is_safetensors, read_metadata
from accel_ckpt.formats.text import read_json
from accel_ckpt.store.model_info import ADAPTERS
from accel_ckpt.view import ModelView, clean_names

_STEM, _SHARD_BYTES = "diffusion_pytorch_model", 10 * 10**9
_SETTINGS = "lora_adapter_metadata"
"""The key in a LoRA file's header. Without it, diffusers takes alpha to be the rank."""

_COMPONENT = re.compile(r"(unet|transformer|text_encoder)(_\d)?")
_COMPONENT_OF_CLASS = {"unet": "unet", "controlnet": "controlnet", "autoencoder": "vae"}
_ADAPTER_WEIGHT = re.compile(
    r"(.*\.(?:lora_(?:embedding_)?[AB]|lora_magnitude_vector|lokr_\w+))\.(?!weight$|bias$)([^.]+)((?:\.\w+)?)"
)
"""PEFT's live name for a tensor of a kind that diffusers loads. The groups: the layer, the adapter, any `.weight`."""


@dataclass
class Adapters:
    """What must be known of a model's adapters beyond the names of their weights."""

    components: dict[str, str]
    """The pipeline's name for each part that has adapters, and how its weights' names start in the model."""
    settings: dict[str, dict[str, dict[str, Any]]] = field(default_factory=dict)
    """PEFT's configs, by component and then by adapter."""
    trained: list[str] = field(default_factory=list)
    """Trained weights that belong to no adapter."""


def is_diffusers(model: Any) -> bool:
    """A diffusers model, or the user's module around a denoiser with adapters."""
    return _is_model(model) or bool(_adapted_parts(model))


def plan_of(model: Any, index: ParameterIndex) -> ExportPlan:
    if adapters := _adapters_of(model):
        return _lora_plan(index, adapters)
    return ExportPlan.plain(index, stem=_STEM, shard_bytes=_SHARD_BYTES)


def config_files(model: Any) -> dict[str, bytes]:
    """Those under `base/` are kept for `convert`, and are not part of the unsharded copy."""
    files = {CONFIG: json_bytes(without_wrappers(json.loads(model.to_json_string())))} if _is_model(model) else {}
    if adapters := _adapters_of(model):
        return {f"base/{name}": content for name, content in (files | {ADAPTERS: json_bytes(asdict(adapters))}).items()}
    return files


def _is_model(model: Any) -> bool:
    return is_a(model, "diffusers", "ModelMixin")


def _adapted_parts(model: Any) -> dict[str, Any]:
    """The modules that `add_adapter` was called on, by attribute, or under '' the model itself."""
    if hasattr(model, "save_pretrained"):  # PEFT's and transformers' models have rules of their own.
        return {"": model} if _is_model(model) and getattr(model, "peft_config", None) else {}
    parts = {name: part for name, part in model.named_children() if vars(part).get("_hf_peft_config_loaded")}
    return parts if any(map(_is_model, parts.values())) and all(map(_COMPONENT.fullmatch, parts)) else {}


def _adapters_of(model: Any) -> Adapters | None:
    if not (parts := _adapted_parts(model)):
        return None
    parameters = dict(model.named_parameters())
    trained = [clean for name, clean in clean_names(parameters).items() if parameters[name].requires_grad]
    adapters = Adapters({}, trained=[name for name in trained if not _ADAPTER_WEIGHT.fullmatch(name)])
    for attribute, part in parts.items():
        classes = (cls.__name__ for cls in type(part).__mro__ if "Mixin" not in cls.__name__)
        component = attribute or _component_of(classes)
        adapters.components[component] = f"{attribute}." if attribute else ""
        settings = {name: config.to_dict() for name, config in part.peft_config.items()}
        adapters.settings[component] = json.loads(json.dumps(settings, default=sorted))  # Some are sets.
    return adapters


def _component_of(classes: Iterable[str]) -> str:
    found = (part for name in classes for word, part in _COMPONENT_OF_CLASS.items() if word in name.lower())
    return next(found, "transformer")


def _lora_plan(index: ParameterIndex, adapters: Adapters) -> ExportPlan:
    """One file for each adapter. As with PEFT, `default` or an only one is at the top, and others in a folder each."""
    files: dict[str, dict[str, str | Piece]] = {}
    for component, start in adapters.components.items():
        for name in index.shapes:
            if name.startswith(start) and (match := _ADAPTER_WEIGHT.fullmatch(name.removeprefix(start))):
                ending = "" if match[1].endswith("lora_magnitude_vector") else match[3]
                files.setdefault(match[2], {})[f"{component}.{match[1]}{ending}"] = name
    folders = {adapter: "" if len(files) == 1 else folder_of_adapter(adapter) for adapter in files}
    outputs = {folders[adapter]: named for adapter, named in files.items()}
    outside = {_name_after_loading(name): name for name in adapters.trained if name in index.shapes}
    headers = {folder: _header(adapters, adapter) for adapter, folder in folders.items()}
    return ExportPlan(index, outputs, LORA_STEM, ONE_FILE, outside=outside, headers=headers)


def _name_after_loading(name: str) -> str:
    return re.sub(r"\.modules_to_save\.[^.]+", "", name)


def _header(adapters: Adapters, adapter: str) -> dict[str, str]:
    settings = {
        f"{component}.{key}": None if key == "modules_to_save" else value  # Those are outside the file.
        for component, by_adapter in adapters.settings.items()
        for key, value in by_adapter.get(adapter, {}).items()
    }
    return {_SETTINGS: json.dumps(settings, indent=2, sort_keys=True)} if settings else {}


def choose_plan(view: ModelView, configs: Configs, dtype: str | None, notes: list[str]) -> ExportPlan | None:
    """The plan for saved weights, or None if nothing shows that they are a diffusers model's."""
    index = ParameterIndex.of(view.weights)
    if (header := _header_of_lora_file(view)) is not None:
        names: dict[str, str | Piece] = {re.sub(r"^(\w+)\.module\.", r"\1.", name): name for name in index.shapes}
        if names.keys() != index.shapes.keys():
            notes.append("The names had a DeepSpeed engine's `module.`, which diffusers cannot load. It was removed.")
        return ExportPlan(
            index, {"": names}, LORA_STEM, ONE_FILE, headers={"": header}, files=dict(configs.files), dtype=dtype
        )
    config = configs.model if configs.model and "_diffusers_version" in configs.model else None
    if configs.adapters and any(name.startswith("base_model.") for name in view.weights):  # `get_peft_model` made it.
        return None
    if adapters := _recorded(view, configs) or (config and _guessed(view, config, configs, notes)):
        plan = _lora_plan(index, adapters)
        if plan.outside:
            notes.append(f"{first_few(plan.outside)} trained outside the adapter, and are in {OUTSIDE_ADAPTER}.")
        written = set(plan.sources)
        if base := [name for name in view.weights if name not in written]:
            notes.append(f"This is the adapter alone. The base's {first_few(base)} were not written.")
        return replace(plan, files=dict(configs.files), dtype=dtype)
    if config is None:
        return None
    return ExportPlan.plain(
        index,
        stem=_STEM,
        shard_bytes=_SHARD_BYTES,
        files={**configs.files, CONFIG: json_bytes(without_wrappers(config))},
        dtype=dtype,
    )


def _header_of_lora_file(view: ModelView) -> dict[str, str] | None:
    """The file's metadata, if the weights come from a file that `load_lora_weights` takes as it is."""
    file = next((record.file for record in records_of(list(view.weights.values())[:1])), None)
    header = read_metadata(file) if file and is_safetensors(file) else {}
    return header if _SETTINGS in header or (file and file.name.startswith(f"{LORA_STEM}.")) else None


def _recorded(view: ModelView, configs: Configs) -> Adapters | None:
    file = next((place / ADAPTERS for place in configs.places if (place / ADAPTERS).is_file()), None)
    if file is None:
        return None
    from pydantic import TypeAdapter  # It takes 0.1 s to import, which a stock checkpoint need not pay.

    with as_damage("a list of adapters", file):
        adapters = TypeAdapter(Adapters).validate_python(read_json(file))
    return adapters if _has_adapter_weights(view) or not view.weights.keys().isdisjoint(adapters.trained) else None


def _has_adapter_weights(view: ModelView) -> bool:
    return any(map(_ADAPTER_WEIGHT.fullmatch, view.weights))


def _guessed(view: ModelView, config: dict[str, Any], configs: Configs, notes: list[str]) -> Adapters | None:
    """The adapters of a checkpoint that does not record them."""
    if not _has_adapter_weights(view):
        return None
    if not configs.adapters:
        notes.append(
            "The checkpoint does not record the adapter's settings, so diffusers will take lora_alpha to be the rank. "
            "If it was not, save the LoraConfig beside config.json, and pass that folder as --config."
        )
    component = _component_of([str(config.get("_class_name"))])
    learned = view.weights.keys() - view.frozen - view.buffers if view.frozen or view.missing else set()
    trained = sorted(name for name in learned if not _ADAPTER_WEIGHT.fullmatch(name))
    return Adapters({component: ""}, {component: configs.adapters}, trained)
