"""Keeps a config as its author wrote it, apart from real changes. Each release of a library spells them anew."""

from typing import Any

Settings = dict[str, Any]
_IGNORED_KEYS = frozenset({"use_cache", "transformers_version", "_name_or_path", "dtype", "torch_dtype"})
"""Trainer turns the cache off while it trains, and an export names its own dtype."""


def with_changes(written: Settings, before: Settings, after: Settings) -> Settings:
    """`written` with the changes from `before` to `after`.

    `before` is how the library reads `written`, and `after` is the library's config of the model as it is now.
    """
    if written.get("model_type", after.get("model_type")) != after.get("model_type"):
        return after  # Such as the text model alone of a multimodal one.
    result = dict(written)
    if "id2label" in before and "id2label" not in after:  # Two unnamed labels are the default, which is not written.
        result = {key: value for key, value in written.items() if key not in ("id2label", "label2id", "num_labels")}
    for key, value in after.items():
        if key in _IGNORED_KEYS or value == before.get(key):
            continue
        if key.endswith("_config") and all(isinstance(side.get(key), dict) for side in (written, before, after)):
            result[key] = with_changes(written[key], before[key], value)
            continue
        result[key] = value
        # The older spellings of the same setting must not contradict it.
        if key == "id2label":
            result.pop("num_labels", None)
            result.pop("_num_labels", None)
        elif key == "rope_parameters" and key not in written and "rope_theta" in (value or {}):
            scaling = dict(value)
            result["rope_theta"] = scaling.pop("rope_theta")
            if scaling.get("rope_type", "default") != "default":
                result["rope_scaling"] = scaling
            elif result.get("rope_scaling"):
                result["rope_scaling"] = None
    return result


def without_wrappers(config: Settings) -> Settings:
    """FSDP2 gives a model a class of its own, whose name diffusers and older transformers write into the config."""
    result = dict(config)
    if isinstance(config.get("_class_name"), str):
        result["_class_name"] = config["_class_name"].removeprefix("FSDP")
    if isinstance(config.get("architectures"), list):
        result["architectures"] = [str(name).removeprefix("FSDP") for name in config["architectures"]]
    return result


def spelled_like(written: Settings, tokenizer: Settings) -> Settings:
    """A tokenizer's config, with the keys of transformers 4 if `written` has those. transformers 5 reads both."""
    if "backend" in written or "backend" not in tokenizer:
        return tokenizer
    # transformers 5 keeps these in tokenizer.json alone, where the older classes overrule them.
    result = {key: written[key] for key in ("add_bos_token", "add_eos_token") if key in written} | tokenizer
    if isinstance(result.get("extra_special_tokens"), list):
        result["additional_special_tokens"] = result.pop("extra_special_tokens")
    if result.get("tokenizer_class") == "TokenizersBackend":
        result["tokenizer_class"] = "PreTrainedTokenizerFast"
    return result
