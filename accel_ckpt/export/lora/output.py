"""The tensors, config and tokenizer files under which a merged model is written."""

import re
from dataclasses import replace
from typing import Any

from accel_ckpt.checkpoint.companions import CONFIG, MODEL_CARD, TOKENIZER_CONFIG, WHY_LEFT, combined, has_weights
from accel_ckpt.checkpoint.configs import Configs
from accel_ckpt.dtypes import BY_NAME, DType, is_castable
from accel_ckpt.errors import escape, first_few
from accel_ckpt.export.config_changes import spelled_like
from accel_ckpt.export.hf.choose import NO_TOKENIZER, lacks_a_tokenizer
from accel_ckpt.export.hf.fit import same_values
from accel_ckpt.export.lora.model import MergedModel
from accel_ckpt.export.lora.ties import families_of
from accel_ckpt.export.pieces import Piece, weights_of
from accel_ckpt.export.plan import Content, ExportPlan, ParameterIndex, config_with_dtype
from accel_ckpt.export.write import json_bytes
from accel_ckpt.formats.names import GENERATION_CONFIG
from accel_ckpt.formats.text import read_json, read_text
from accel_ckpt.location import Location
from accel_ckpt.view import ModelView

_ADDED_TOKEN = re.compile(r'"id":\s*(\d+),\s*"content"')


def output_of(
    model: MergedModel, configs: Configs, dtype: str | None, notes: list[str]
) -> tuple[ExportPlan, ModelView]:
    architecture, plan, weights = model.architecture, model.architecture.plan, dict(model.weights)
    outputs = {n: out for n, out in plan.outputs[""].items() if all(name in weights for name in weights_of(out))}
    if absent := [name for name in plan.outputs[""] if name not in outputs]:
        notes.append(f"The base has no {first_few(absent)}, and so neither has the output.")
    if dropped := [name for name in architecture.base if name not in plan.index.shapes]:
        notes.append(f"A {escape(architecture.name)} has no {first_few(dropped)}, which were left out.")
    for name, tensor in architecture.joined.items():  # Joining experts only to split them again is slow.
        if name in outputs and all(weights[n] is architecture.base.get(n) for n in weights_of(outputs[name])):
            outputs[name], weights[f"base/{name}"] = f"base/{name}", tensor
    untied = _untied_config(model, notes)
    outputs |= _tied_to_write(model, everything=untied is not None)
    dtypes, main = _dtypes(model)
    files = _files(model, configs, notes)
    if config := untied or architecture.config:
        files[CONFIG] = config_with_dtype(config, BY_NAME[dtype] if dtype else main)
    else:
        notes.append(f"No {CONFIG} was found, so from_pretrained cannot load the folder. Pass --config for that.")
    index = ParameterIndex.of(weights)
    buffers = {name for name in weights if not name.endswith(("weight", "bias")) and name not in model.changed}
    view = ModelView("", weights, dtypes, buffers=buffers)
    return replace(plan, index=index, outputs={"": outputs}, files=files, dtype=dtype), view


def _untied_config(model: MergedModel, notes: list[str]) -> dict[str, Any] | None:
    """The config without tied embeddings, if the adapter has changed tied weights in different ways."""
    weights, config = model.weights, model.architecture.config
    held = ([name for name in family if name in weights] for family in model.families)
    parted = [names for names in held if not all(same_values(weights[names[0]], weights[name]) for name in names)]
    if not parted:
        return None
    names = first_few(name for family in parted for name in family)
    if not config or config.get("is_encoder_decoder") or any(model.architecture.embedding not in f for f in parted):
        raise model.adapter.settings.refusal(
            f"it changes {names} in different ways, and this model cannot untie them", "Keep it as an adapter."
        )
    notes.append(f"The adapter changes {names} in different ways, so they are no longer tied.")

    def untied(section: dict[str, Any]) -> dict[str, Any]:
        nested = {key: untied(sub) for key, sub in section.items() if key == "text_config" and isinstance(sub, dict)}
        return section | nested | {"tie_word_embeddings": False}

    return untied(config)


def _tied_to_write(model: MergedModel, everything: bool) -> dict[str, str | Piece]:
    """Of the names that `save_pretrained` leaves out as tied, those that need a tensor of their own."""
    plan, weights = model.architecture.plan, model.weights
    outputs: dict[str, str | Piece] = {}
    sources = set(plan.sources)
    for family in families_of(plan.index):
        held = [name for name in family if name in weights]
        written = [weights[name] for name in held if name in sources]
        for name in held:
            if name in sources:
                continue
            if everything or not any(same_values(weights[name], tensor) for tensor in written):
                outputs[name] = name
                written.append(weights[name])
    return outputs


def _dtypes(model: MergedModel) -> tuple[dict[str, DType], DType]:
    """Each weight's dtype in the base, and the main dtype: that of the largest weight, which new ones get too."""
    own = {} if model.base.weights else model.adapter.dtypes
    dtypes = {name: own.get(name, tensor.dtype) for name, tensor in model.frozen.items() if is_castable(tensor.dtype)}
    main = dtypes[max(dtypes, key=lambda name: model.frozen[name].numel)]
    return {name: dtypes.get(name, main) for name, t in model.weights.items() if is_castable(t.dtype)}, main


def _files(model: MergedModel, configs: Configs, notes: list[str]) -> dict[str, Content]:
    base, own = model.base.companions, configs.files_of_base | configs.files
    own = {name: file for name, file in own.items() if name != MODEL_CARD}  # It says that this is an adapter.
    # The base's file must not pass for a trained one of its name that was left behind.
    of_base = {n: file for n, file in base.files.items() if not (has_weights(n) and n in configs.left)}
    files = dict[str, Content](combined(own, of_base))
    if TOKENIZER_CONFIG in own and TOKENIZER_CONFIG in base.files:  # Whatever loads the base then loads this too.
        settings = read_json(own[TOKENIZER_CONFIG])
        respelled = spelled_like(read_json(base.files[TOKENIZER_CONFIG]), settings)
        if respelled != settings:
            files[TOKENIZER_CONFIG] = json_bytes(respelled)
    if not model.architecture.can_generate:
        files.pop(GENERATION_CONFIG, None)
    if lacks_a_tokenizer(files):
        notes.append(NO_TOKENIZER)
    if base.left:
        notes.append(f"Not copied from beside the base: {first_few(base.left, 10)}. {WHY_LEFT}")
    last = _last_token(own)
    if model.vocabulary and last >= model.vocabulary and last != _last_token(base.files):
        fault = f"tokenizer has a token {last}, but the model has only {model.vocabulary} embeddings"
        if not (configs.model or model.adapter.holds_base):  # Nothing shows how many it trained with.
            raise model.adapter.settings.refusal(
                f"its {fault}. If they were resized for training, the checkpoint does not hold them",
                "Give --base the model with the resized embeddings. If training never used that token, give --config "
                "the base's folder or Hub name.",
            )
        notes.append(f"The {fault}.")
    return files


def _last_token(files: dict[str, Location]) -> int:
    text = read_text(files["tokenizer.json"]) if "tokenizer.json" in files else ""
    return max(map(int, _ADDED_TOKEN.findall(text)), default=-1)
