"""A checkpoint's tensors, sorted by their part in a merge and named as in the model without its adapter."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from accel_ckpt.checkpoint.companions import ADAPTER_CONFIG, MODULES
from accel_ckpt.checkpoint.configs import Configs
from accel_ckpt.dtypes import DType
from accel_ckpt.errors import UnsupportedError, escape, first_few
from accel_ckpt.export.lora.settings import Settings
from accel_ckpt.export.origin import Origin
from accel_ckpt.export.plan import ADAPTER_STEM, OUTSIDE_ADAPTER
from accel_ckpt.export.sentence_modules import TRANSFORMER_PREFIX
from accel_ckpt.formats.state_dict import read_state_dict
from accel_ckpt.store.model_info import Fingerprint, read_fingerprint
from accel_ckpt.view import LazyTensor, ModelView, Weights

_WRAPPED = re.compile(rf"(?:.*?\.)??base_model\.model\.|{TRANSFORMER_PREFIX}")
_OWN = re.compile(
    r"(?P<module>.+?)(?:\.token_adapter)?\.(?P<role>lora_(?:embedding_)?[AB]|lora_magnitude_vector|trainable_tokens_\w+)"
    r"(?:\.(?P<adapter>(?!weight$|bias$)[^.]+))?(?:\.weight|(?P<bias>\.bias))?"
)
_COPY = re.compile(r"(?P<module>.+?)\.modules_to_save\.(?:(?P<adapter>[^.]+)\.)?(?P<below>.+)")
_AROUND_THE_BASE = frozenset({"base_layer", "original_module", "token_adapter"})


@dataclass
class Adapter:
    settings: Settings
    layers: dict[str, Weights] = field(default_factory=dict)
    """By module, then by PEFT's name for the tensor, such as `lora_A` or `lora_B.bias`."""
    tokens: Weights = field(default_factory=dict)
    """By module: the rows of its trainable tokens."""
    copies: Weights = field(default_factory=dict)
    """The trained copies of `modules_to_save`. Each stands for one name only, even if the base ties it to others."""
    weights: Weights = field(default_factory=dict)
    """The base's weights that the checkpoint holds: all, or those that trained or were resized."""
    dtypes: dict[str, DType] = field(default_factory=dict)
    """The dtypes that the model held `weights` in."""
    may_have_changed: set[str] = field(default_factory=set)
    """The names in `weights` that are buffers, or are known to have trained."""
    holds_base: bool = False
    fingerprint: Fingerprint = field(default_factory=dict)
    """The type and CRC of each frozen weight that the save left out."""


def read_adapter(origin: Origin, view: ModelView, configs: Configs, from_masters: bool, notes: list[str]) -> Adapter:
    """Without `from_masters`, tensors are rounded to the types that they trained in, as in PEFT's own file."""
    key = _choose_adapter(origin, configs, notes)
    settings = Settings(configs.adapters[key], origin.model.location)
    adapter = Adapter(settings)
    matches = [match for name in view.weights if (match := _OWN.fullmatch(name))]
    if not matches:
        raise settings.refusal("the checkpoint holds no LoRA weights", "If it is merged already, drop --merge-lora.")
    live_name = _live_name(key, {match["adapter"] for match in matches} - {None}, configs, settings)
    if len(prefixes := {_prefix_of(match[0]) for match in matches}) > 1:
        raise settings.refusal(f"there are adapters below each of {first_few(prefixes)}", "Drop one with --rename.")
    prefix = prefixes.pop()
    changing = set(view.buffers)
    if live_name:
        changing |= origin.trained(view) or set()
    for name, tensor in view.weights.items():
        held = tensor if from_masters else view.as_trained(name)
        if name.startswith(prefix) and (own := _add_tensor(adapter, name.removeprefix(prefix), held, live_name)):
            adapter.dtypes[own] = view.as_trained(name).dtype
            if name in changing:
                adapter.may_have_changed.add(own)
    unrelated = [name for name in view.weights if not name.startswith(prefix)]
    fingerprint = read_fingerprint(origin.model.info)
    adapter.fingerprint = {own: fingerprint[name] for name, own in of_the_base(fingerprint).items()}
    lacks_frozen = view.missing or adapter.fingerprint or (view.is_zero and not view.frozen)
    has_a_layer = any(".base_layer." in name for name in view.weights)
    adapter.holds_base = bool(live_name and has_a_layer and not lacks_frozen)
    if origin.is_adapter_file:
        beside = origin.model.location.parent / OUTSIDE_ADAPTER
        outside = (read_state_dict(beside).weights if beside.is_file() else {}) | origin.rest
        inner = next(filter(None, map(_prefix_of, outside)), "")
        unrelated += [name for name in outside if not name.startswith(inner)]
        adapter.weights |= {own: outside[name] for name, own in of_the_base(outside).items()}
    elif not adapter.holds_base:
        adapter.weights = _saved_embeddings(configs, key, settings) | adapter.weights
    if unrelated and not any((place / MODULES).is_file() for place in configs.places):  # Those are copied as files.
        notes.append(f"{first_few(unrelated)} lie outside the model that has the adapter, and were left out.")
    return adapter


def _choose_adapter(origin: Origin, configs: Configs, notes: list[str]) -> str:
    names, place = list(configs.adapters), escape(origin.model.location)
    if not names:
        raise UnsupportedError(
            f"No {ADAPTER_CONFIG} was found for {place}. If it has a LoRA adapter of PEFT's, "
            "give --config the folder with that file. If not, drop --merge-lora."
        )
    if "default" not in names and len(names) > 1:
        raise UnsupportedError(
            f"{place} has the adapters {first_few(names)}. Convert it without --merge-lora, "
            "and then merge the sub-folder of the one that you want."
        )
    chosen = "default" if "default" in names else names[0]
    if others := [name for name in names if name != chosen]:
        notes.append(f"Only the adapter 'default' was merged, and not {first_few(others)}.")
    return chosen


def _live_name(key: str, found: set[str], configs: Configs, settings: Settings) -> str | None:
    """What the tensors' names call the adapter, which a lone config does not say. None in a file that PEFT saved."""
    if not found or (len(found) == 1 == len(configs.adapters)):
        return next(iter(found), None)
    if key in found and found <= configs.adapters.keys():
        return key
    raise settings.refusal(
        f"it has weights of the adapters {first_few(sorted(found))}, and configs of {first_few(configs.adapters)}",
        f"Give --config a folder that has each one's {ADAPTER_CONFIG} in a sub-folder of its name.",
    )


def _prefix_of(name: str) -> str:
    """What a PeftModel, and any wrapper around it, put before the model's own name. `add_adapter` puts nothing."""
    return match[0] if (match := _WRAPPED.match(name)) else ""


def _add_tensor(adapter: Adapter, name: str, tensor: LazyTensor, live_name: str | None) -> str | None:
    """Puts a tensor where it belongs in `adapter`. Returns its name in the base, if it is one of the base's."""
    if match := _OWN.fullmatch(name):
        if match["adapter"] != live_name or match["role"] == "trainable_tokens_original":
            return None
        if match["role"] == "trainable_tokens_delta":
            adapter.tokens[match["module"]] = tensor
        else:
            adapter.layers.setdefault(match["module"], {})[match["role"] + (match["bias"] or "")] = tensor
    elif match := _COPY.fullmatch(name):
        if match["adapter"] == live_name:  # PEFT's file has these a second time, under their plain names.
            adapter.copies[f"{match['module']}.{match['below']}"] = tensor
    elif live_name in name.split(".") and ".lora_" in name:
        raise adapter.settings.refusal(f"accel_ckpt does not know what {escape(name)} is")
    elif (own := _unwrapped(name)) == name and not live_name and adapter.settings.is_copied(name):
        adapter.copies[name] = tensor
    else:
        adapter.weights[own] = tensor
        return own
    return None


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _AROUND_THE_BASE)


def of_the_base(named: Mapping[str, object]) -> dict[str, str]:
    """Maps each of a live model's names that belongs to no adapter to its name in the base."""
    prefix = next(filter(None, map(_prefix_of, named)), "")
    names = (name for name in named if name.startswith(prefix) and not (_OWN.fullmatch(name) or _COPY.fullmatch(name)))
    return {name: _unwrapped(name.removeprefix(prefix)) for name in names}


def _saved_embeddings(configs: Configs, key: str, settings: Settings) -> Weights:
    """Trainer keeps frozen weights out of the shards, but PEFT's file beside them has those that were resized."""
    files = (place / f"{key}/{ADAPTER_STEM}.safetensors".removeprefix("default/") for place in configs.places)
    if not (file := next((file for file in files if file.is_file()), None)):
        return {}
    saved = Adapter(settings)
    for name, tensor in read_state_dict(file).weights.items():
        _add_tensor(saved, name.removeprefix(_prefix_of(name)), tensor, None)
    return {name: tensor for name, tensor in saved.weights.items() if tensor.numel}
