"""The entries that each stand for a kind of trouble. `make zoo` tries them all."""

import pytest

from tests.support.marks import needs_newer_configs
from tests.zoo.batches import run_batch

ARCHITECTURES = ["Mamba2ForCausalLM", "Qwen3VLMoeForConditionalGeneration", "T5ForConditionalGeneration"]
METHODS = ["lora-outside", "lora-resized", "lora-several", "lora-add-adapter", "p_tuning", "multitask_prompt_tuning"]


@pytest.mark.parametrize(
    "names",
    [pytest.param(ARCHITECTURES, marks=needs_newer_configs), [f"peft-{name}" for name in METHODS]],
    ids=["architectures", "peft"],
)
def test_the_copy_and_convert_load_with_the_live_values(names):
    assert run_batch(names) == [(name, "passed", "") for name in names]
