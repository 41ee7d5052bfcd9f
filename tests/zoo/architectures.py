"""One class for each model type of transformers' auto classes, and a way to make it tiny."""

import copy
import itertools
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

MOST_ELEMENTS = 8_000_000
VOCABULARY = 128
_HEADS_FIRST = ["IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "CAUSAL_LM"]
_DEPTH = re.compile(r"(.*_)?(layers?|depth|blocks)")
_KEPT = re.compile(r"image|patch|window|kernel|chunk|stride|rate|freq|hop|fft|mask|_ids?$|_index$|^top_k$|offset|theta")
_RULES = [
    (r"vocab|codebook_size|max_.*(pos|len)|n_positions|n_ctx|buckets", VOCABULARY),
    (r"per_tok|(?<!index_)top_?k|moe_k", 2),
    (r"expert(s|_num)$", 4),
    (r"head_(dim|size)|d_head|d_kv|kv_channels|dim_head", 16),
    (r"heads?$", 2),
    (r"groups?$", 1),
    (r"moe_inter|expert.*(size|dim)", 24),
    (r"intermediate|ffn|d_ff|d_inner|mlp_(dim|size|hidden)|feed_?forward", 48),
    (r"size|dim|channel|width|d_model|embd|d_embed|hidden|rank|filters|features|d_state", 32),
]
_UNSET = {"head_dim": 16, "num_key_value_heads": 2, "prediction_length": 4, "vocab_size": VOCABULARY}
_UNSET |= {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2, "vocabulary_map": {"<image>": 3}}
"""For the classes whose default config leaves out what they need."""
_DETECTORS = ["Detr", "ConditionalDetr", "DabDetr", "DeformableDetr", "TableTransformer"]
_RESNET = {"model_type": "resnet", "out_indices": [2, 3, 4]}


class TooLarge(Exception):
    """No tiny model of this class could be built."""


def architectures():
    """A class with a head where there is one, since that holds the bare model too."""
    tables = [f"MODEL_FOR_{head}_MAPPING_NAMES" for head in _HEADS_FIRST]
    tables += [name for name in vars(modeling_auto) if re.fullmatch(r"MODEL_FOR_\w+_MAPPING_NAMES", name)]
    chosen = {}
    for table in [*tables, "MODEL_MAPPING_NAMES"]:
        for kind, names in getattr(modeling_auto, table, {}).items():
            chosen.setdefault(kind, names if isinstance(names, str) else names[0])
    return sorted(set(chosen.values()))


def tiny(name):
    """From the default config, made smaller in the first of several ways that the class accepts."""
    reasons = []
    ways = (_to_fixed_sizes, _to_fixed_sizes_with_all_layers, _with_whole_heads, _by(16), _by(8), _by(4), _by(1))
    for shrink, unset in itertools.product(ways, ({}, _UNSET)):
        try:
            cls = getattr(transformers, name)
            settings = _shrunk(cls.config_class(**_required_by(name)), shrink, unset)
            with torch.device("meta"):
                trial = cls(cls.config_class.from_dict(copy.deepcopy(settings)))
            if (count := sum(t.numel() for t in (*trial.parameters(), *trial.buffers()))) <= MOST_ELEMENTS:
                return cls(cls.config_class.from_dict(settings))
            reasons.append(f"{count:,} elements")
        except Exception as error:  # A constructor may raise anything on sizes that it dislikes.
            reasons.append(f"{type(error).__name__}: {' '.join(str(error).split())[:150]}")
    raise TooLarge(reasons[0])


def _required_by(name):
    """These have no default for their parts, or one that needs timm."""
    text, decoder = {"model_type": "bert"}, {"model_type": "bert", "is_decoder": True, "add_cross_attention": True}
    return {
        "EncoderDecoderModel": {"encoder": text, "decoder": decoder},
        "VisionEncoderDecoderModel": {"encoder": {"model_type": "vit"}, "decoder": decoder},
        "SpeechEncoderDecoderModel": {"encoder": {"model_type": "wav2vec2"}, "decoder": decoder},
        "VisionTextDualEncoderModel": {"vision_config": {"model_type": "vit"}, "text_config": text},
        "DbrxForCausalLM": {"attn_config": {"rope_theta": 1e4}},
        "Lfm2MoeForCausalLM": {
            "num_hidden_layers": 2,
            "num_dense_layers": 1,
            "layer_types": ["conv", "full_attention"],
        },
        **{f"{kind}Model": {"backbone_config": dict(_RESNET)} for kind in _DETECTORS},
    }.get(name, {})


def _to_fixed_sizes(key, value):
    return min(value, 2) if _DEPTH.fullmatch(key) else _to_fixed_sizes_with_all_layers(key, value)


def _to_fixed_sizes_with_all_layers(key, value):
    return min(value, next((size for pattern, size in _RULES if re.search(pattern, key)), value))


def _with_whole_heads(key, value):
    """For a model whose rotary sections must add up to a head's size."""
    return value if re.search(_RULES[3][0], key) else _to_fixed_sizes(key, value)


def _by(factor):
    """Keeps the proportions, for a model that checks them."""

    def shrink(key, value):
        if _DEPTH.fullmatch(key) or any(re.search(pattern, key) for pattern, _ in _RULES[:3]):
            return _to_fixed_sizes(key, value)
        is_width = any(re.search(pattern, key) for pattern, _ in _RULES[3:4] + _RULES[6:])
        return value // factor if is_width and value >= 4 * factor and not value % factor else value

    return shrink


def _shrunk(config, shrink, unset):
    settings = config.to_dict()
    small = {}
    for key, value in settings.items():
        if isinstance(value, dict) and isinstance(part := getattr(config, key, None), transformers.PretrainedConfig):
            small[key] = _shrunk(part, shrink, unset)
        elif value is None:
            small[key] = unset.get(key)
        elif type(value) is int and re.search(r"token_(id|index)$|_idx$", key):
            small[key] = value if value < VOCABULARY else 3
        elif _KEPT.search(key) and not re.search(r"vocab|hidden|embed_dim", key):
            small[key] = value
        elif type(value) is int:
            small[key] = shrink(key, value)
        elif isinstance(value, list | tuple) and all(type(item) is int for item in value) and "layer" not in key:
            small[key] = [1 if key == "depths" else shrink(key, item) for item in value]
        else:
            small[key] = value
    return _with_each_kind_of_layer(settings, small)


def _with_each_kind_of_layer(settings, small):
    depth = next((key for key in ("num_hidden_layers", "num_layers", "n_layers") if key in settings), None)
    if depth is None or type(layers := settings[depth]) is not int or small[depth] == layers:
        return small
    lists = [key for key, value in settings.items() if isinstance(value, list) and len(value) == layers]
    rows = [repr([settings[key][layer] for key in lists if "type" in key]) for layer in range(layers)]
    kept = sorted({0, 1, *map(rows.index, rows)})
    small |= {key: None for key in ("out_features", "out_indices") if key in small}
    if special := {int(layer): values for layer, values in (settings.get("per_layer_config") or {}).items()}:
        small["per_layer_config"] = {new: special[old] for new, old in enumerate(kept) if old in special}
    return small | {depth: len(kept)} | {key: [small[key][layer] for layer in kept] for key in lists if small[key]}
