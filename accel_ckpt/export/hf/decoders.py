"""The common language models whose `save_pretrained` renames nothing, so that their plan needs no library."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from accel_ckpt.export.plan import ExportPlan, ParameterIndex
from accel_ckpt.view import LazyTensor

HEAD = "lm_head.weight"
_STALE_BUFFER = re.compile(r"\.(rotary_emb\.inv_freq|h\.\d+\.(attn|crossattention)\.(masked_)?bias)$")
"""Old releases of transformers saved these, and later ones pass over them."""


class Decoder(NamedTuple):
    name: str
    is_tied: bool
    """The default of `tie_word_embeddings`."""
    embedding: str = "model.embed_tokens.weight"
    sizes: tuple[str, str] = ("hidden_size", "num_hidden_layers")

    def plan_of(self, config: dict[str, Any], weights: Mapping[str, LazyTensor]) -> ExportPlan | None:
        """None unless the weights have this model's names, width and depth."""
        shapes = {name: tensor.shape for name, tensor in weights.items()}
        body = self.embedding.partition(".")[0]
        ties = {HEAD: self.embedding} if config.get("tie_word_embeddings", self.is_tied) else {}
        if ties and (shared := shapes.get(self.embedding) or shapes.get(HEAD)):
            shapes |= {self.embedding: shared, HEAD: shared}
        layers = {match[1] for name in shapes if (match := re.match(rf"{body}\.\w+\.(\d+)\.", name))}
        width, depth = (config.get(key) for key in self.sizes)
        has_its_names = HEAD in shapes and all(name.startswith((f"{body}.", "lm_head.")) for name in shapes)
        if not has_its_names or shapes.get(self.embedding) != shapes[HEAD] or shapes[HEAD][1:] != (width,):
            return None
        if len(layers) != depth:
            return None
        saved = [name for name in shapes if name not in ties]
        metadata = {"total_parameters": sum(math.prod(shapes[name]) for name in saved)}
        return ExportPlan(ParameterIndex(shapes, ties), {"": {name: name for name in saved}}, index_metadata=metadata)

    def transposed(self, names: Iterable[str]) -> set[str]:
        """Its Conv1D modules, whose weights have their inputs first."""
        if self is not DECODERS["gpt2"]:
            return set()
        modules = (name.rpartition(".")[0] for name in names)
        return {module for module in modules if module.endswith((".c_attn", ".q_attn", ".c_proj", ".c_fc"))}


DECODERS = {
    "cohere": Decoder("CohereForCausalLM", True),
    "gemma": Decoder("GemmaForCausalLM", True),
    "gemma2": Decoder("Gemma2ForCausalLM", True),
    "gemma3_text": Decoder("Gemma3ForCausalLM", True),
    "gpt2": Decoder("GPT2LMHeadModel", True, "transformer.wte.weight", ("n_embd", "n_layer")),
    "granite": Decoder("GraniteForCausalLM", False),
    "llama": Decoder("LlamaForCausalLM", False),
    "mistral": Decoder("MistralForCausalLM", False),
    "olmo": Decoder("OlmoForCausalLM", False),
    "olmo2": Decoder("Olmo2ForCausalLM", False),
    "olmo3": Decoder("Olmo3ForCausalLM", False),
    "phi": Decoder("PhiForCausalLM", False),
    "phi3": Decoder("Phi3ForCausalLM", False),
    "qwen2": Decoder("Qwen2ForCausalLM", False),
    "qwen3": Decoder("Qwen3ForCausalLM", False),
    "smollm3": Decoder("SmolLM3ForCausalLM", True),
    "starcoder2": Decoder("Starcoder2ForCausalLM", True),
}
"""By model type. A test compares each with transformers."""


def decoder_of(config: dict[str, Any]) -> Decoder | None:
    decoder = DECODERS.get(str(config.get("model_type")))
    return decoder if decoder and config.get("architectures") == [decoder.name] else None


def without_stale_buffers(weights: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    return {name: tensor for name, tensor in weights.items() if not _STALE_BUFFER.search(f".{name}")}
