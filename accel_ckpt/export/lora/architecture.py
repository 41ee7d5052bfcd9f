"""What a merge must know of the model that the adapter trained on, and how to learn that without torch."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from accel_ckpt.errors import UnsupportedError
from accel_ckpt.export.hf.decoders import HEAD, decoder_of, without_stale_buffers
from accel_ckpt.export.lora.adapter import Adapter
from accel_ckpt.export.plan import ExportPlan, ParameterIndex
from accel_ckpt.view import Weights, ties_in

HEAD_TASKS = {"SEQ_CLS": "SEQUENCE_CLASSIFICATION", "TOKEN_CLS": "TOKEN_CLASSIFICATION"}
HEAD_TASKS |= {"QUESTION_ANS": "QUESTION_ANSWERING"}
"""PEFT's tasks that put a new head on the base, with transformers' names for them."""
SAVED_AS_TRAINED = """BartForConditionalGeneration BloomForCausalLM DeepseekV3ForCausalLM FalconForCausalLM
GPTNeoXForCausalLM MixtralForCausalLM OlmoeForCausalLM OPTForCausalLM Qwen2MoeForCausalLM Qwen3MoeForCausalLM
T5ForConditionalGeneration WhisperForConditionalGeneration""".split()
"""Further models in which a name means the same tensor in the files and in the live model, as a test shows."""


class Misfit(UnsupportedError):
    """The adapter and the base do not make up this architecture. They may make up another."""


@dataclass(frozen=True)
class Architecture:
    name: str
    plan: ExportPlan
    """What its `save_pretrained` would do."""
    config: dict[str, Any] | None
    base: Weights
    """The base's tensors, under the names that the live model has for them."""
    embedding: str | None = None
    """The name of the input embedding's weight."""
    transposed: Collection[str] | None = None
    """The modules whose weights have their inputs first, such as GPT-2's Conv1D. None if that is not known."""
    optional: Collection[str] = ()
    """Tensors that a saved model may lack."""
    can_generate: bool = True
    knows_ties: bool = True
    joined: Weights = field(default_factory=dict)
    """The tensors in the base's files that the live model joins or rearranges, by their names in those files."""


def named_architecture(config: dict[str, Any] | None, base: Weights, adapter: Adapter) -> Architecture | None:
    """The architecture that the config names, if that needs no library: a common one, or one with custom code."""
    settings = adapter.settings
    name = ((config or {}).get("architectures") or ["model"])[0]
    base = without_stale_buffers(base)
    own = adapter.weights | adapter.copies
    weights = base or without_stale_buffers(adapter.weights)
    if config and (settings.get("task_type") in HEAD_TASKS or settings.class_name not in (None, name)):
        return None
    if config and (decoder := decoder_of(config)):
        tables = {table: own[table] for table in (decoder.embedding, HEAD) if table in own}  # They may be resized.
        if plan := decoder.plan_of(config, weights | tables):
            rows = plan.index.shapes[HEAD][0]
            if tables or config.get("vocab_size") == rows:
                resized = config | {"vocab_size": rows}
                return Architecture(name, plan, resized, base, decoder.embedding, decoder.transposed(weights))
    plan = ExportPlan.plain(ParameterIndex({n: tensor.shape for n, tensor in weights.items()}, ties_in(weights)))
    if not config or "auto_map" in config:
        return Architecture(name, plan, config, base, knows_ties=False)
    # Experts are joined in the live model, so any name of theirs sends the merge to transformers.
    has_its_names = base and {*own, *adapter.fingerprint} <= base.keys() and not settings.get("target_parameters")
    if name in SAVED_AS_TRAINED and has_its_names and not plan.index.ties:
        return Architecture(name, plan, config, base, transposed=(), knows_ties=False)
    return None
