"""What PEFT would save for a model with adapters, and what the model trains besides."""

import copy
import json
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch

from accel_ckpt.checkpoint.configs import folder_at_hand
from accel_ckpt.errors import unless_damaged
from accel_ckpt.export.config_changes import with_changes
from accel_ckpt.export.hf.classes import own_class
from accel_ckpt.export.hf.prompts import prompt_of
from accel_ckpt.export.hf.skeleton import skeleton_of
from accel_ckpt.export.hf.trace_save import State, trace
from accel_ckpt.export.pieces import Piece
from accel_ckpt.export.plan import ADAPTER_STEM, ONE_FILE, ExportPlan, ParameterIndex, folder_of_adapter
from accel_ckpt.export.write import json_bytes
from accel_ckpt.formats.text import read_json
from accel_ckpt.location import LocalPath


def base_of(model: Any) -> Any:
    return model.get_base_model() if isinstance(model, peft.PeftModel) else model


def folders_of(model: Any) -> dict[str, str]:
    """The sub-folder that each adapter is saved in, or '' for the top."""
    if isinstance(model, peft.PeftModel):
        return {name: folder_of_adapter(name) for name in model.peft_config}
    first, *others = model.active_adapters()  # transformers saves the active one, and refuses if there are more.
    return {first: ""} | {name: name for name in others}


def adapter_plan(model: Any, index: ParameterIndex, resized: bool) -> ExportPlan:
    """`resized` says that the vocabulary is not the base's, for which PEFT saves the embeddings too."""
    outputs = {folder: outputs_of(model, name, index, resized) for name, folder in folders_of(model).items()}
    return ExportPlan(index, outputs, ADAPTER_STEM, ONE_FILE)


def outputs_of(model: Any, adapter: str, index: ParameterIndex, resized: bool) -> dict[str, str | Piece]:
    computed: dict[str, str | Piece] = {}

    def stand_in_for_prompt(state: State, _: str) -> torch.Tensor:
        computed["prompt_embeddings"] = prompt_of(model.peft_config[adapter], adapter, index.shapes)
        return next(iter(state.values()))

    def adapter_state(state: State) -> State:
        skeleton = skeleton_of(model, state)
        vars(skeleton)["get_prompt_embedding_to_save"] = partial(stand_in_for_prompt, state)
        return saved_of(skeleton, adapter, state, resized)

    return trace(adapter_state, index.shapes) | computed


def saved_of(skeleton: Any, adapter: str, state: State, resized: bool) -> State:
    """The state dict that PEFT would save for one adapter. This changes the skeleton's config."""
    config = skeleton.peft_config[adapter] = copy.deepcopy(skeleton.peft_config[adapter])
    config.base_model_name_or_path = None  # Or PEFT would ask the Hub for the size of the base's vocabulary.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Setting `save_embedding_layers`")
        chosen = peft.get_peft_model_state_dict(skeleton, state, adapter, save_embedding_layers=resized or "auto")
    prefix = "" if isinstance(skeleton, peft.PeftModel) else "base_model.model."
    return {prefix + name: tensor for name, tensor in chosen.items()}


def is_resized(model: Any) -> bool | None:
    """Whether the vocabulary differs in size from the base's. None if the base's config is not on this machine."""
    names = [config.base_model_name_or_path for config in model.peft_config.values()]
    size = getattr(getattr(model, "config", None), "vocab_size", None)
    base = next(filter(None, names), None)
    if not size or not base:
        return False
    if (folder := folder_at_hand(base)) is None:
        return None
    return bool(type(model.config).from_pretrained(folder).vocab_size != size)


def as_the_base_wrote(base: Any, live: bytes) -> bytes:
    """The config.json of an adapter's base, with only this job's changes. If that is not found, the `live` one."""
    if (folder := folder_at_hand(base.name_or_path)) is None:
        return live
    written = unless_damaged(lambda: read_json(LocalPath(folder / "config.json"))) or {}
    now = json.loads(live)
    if written.get("model_type") != now.get("model_type"):
        return live
    loaded = json.loads(type(base.config).from_pretrained(folder).to_json_string())
    return json_bytes(with_changes(written, loaded, now))


def save_configs(model: Any, folder: str) -> None:
    base = base_of(model)
    for name, below in folders_of(model).items():
        config = copy.deepcopy(model.peft_config[name])
        mapping = None
        if config.peft_type == "ADALORA" and config.rank_pattern:
            config.rank_pattern = {key.replace(f".{name}", ""): kept for key, kept in config.rank_pattern.items()}
        if base is not model:
            config.inference_mode = True
            config.base_model_name_or_path = config.base_model_name_or_path or getattr(base, "name_or_path", "") or None
            if config.task_type is None:
                mapping = {"base_model_class": own_class(base).__name__, "parent_library": own_class(base).__module__}
        config.save_pretrained(str(Path(folder, below)), auto_mapping_dict=mapping)
    if base is model and model.can_generate():
        model.generation_config.save_pretrained(folder)
