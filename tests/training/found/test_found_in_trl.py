"""TRL's moving reference models, and the completions that its online trainers keep between steps."""

import os

import pytest
import torch
import transformers

from accel_ckpt import CheckpointCallback, inspect
from tests.support import jobs
from tests.support.arguments import new_arguments
from tests.support.ranks import logged, run_ranks
from tests.training.frontends.test_libraries import bases, texts, trl  # noqa: F401

_ONLINE = {"max_completion_length": 3, "num_generations": 2}
_SYNCED = {"sync_ref_model": True, "ref_model_sync_steps": 2}
TRAINERS = {
    "DPO": ("DPO", {}),
    "synced DPO": ("DPO", _SYNCED),
    "synced GRPO": ("GRPO", _ONLINE | _SYNCED | {"beta": 0.5, "num_iterations": 2}),
    "GRPO": ("GRPO", _ONLINE | {"steps_per_generation": 4, "gradient_accumulation_steps": 2, "num_iterations": 2}),
    "RLOO": ("RLOO", _ONLINE | {"steps_per_generation": 2, "num_iterations": 2}),
}


def reward(completions, **_):
    return [float(sum(map(ord, text)) % 7) for text in completions]


def train(name, backend, folder, root, checkpoint, options):
    kind, arguments = TRAINERS[name]
    config = getattr(trl, f"{kind}Config")
    arguments = arguments | {"gradient_checkpointing": False, "max_steps": 6, "save_steps": 3}
    args = new_arguments(backend, root, kind=config, **arguments)
    given = {"processing_class": transformers.AutoTokenizer.from_pretrained(folder / "llama")}
    if kind == "DPO":
        given |= texts("prompt", "chosen", "rejected")
    else:
        given |= texts("prompt") | {"reward_funcs": reward}
    trainer = getattr(trl, f"{kind}Trainer")(str(folder / "llama"), args=args, **given)
    assert args.world_size == int(os.environ["WORLD_SIZE"])
    if options is not None:
        trainer.add_callback(CheckpointCallback(**options))
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    return jobs.full_weights(trainer.model), [line for line in logged if "WARNING" in line]


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("synced DPO", "zero3"),
        pytest.param("synced DPO", "zero2", marks=pytest.mark.wider),
        pytest.param("synced DPO", "fsdp", marks=pytest.mark.wider),
        pytest.param("synced DPO", "fsdp1", marks=pytest.mark.wider),
        pytest.param("synced DPO", "ddp", marks=pytest.mark.wider),
        pytest.param("synced GRPO", "single", marks=pytest.mark.wider),
        ("GRPO", "zero2"),
        pytest.param("RLOO", "single", marks=pytest.mark.wider),
    ],
)
def test_a_resume_ends_with_the_weights_of_a_run_without_us(tmp_path, bases, name, backend):  # noqa: F811
    def run(root, checkpoint=None, options=None):
        return run_ranks(train, 1 if backend == "single" else 2, name, backend, bases, root, checkpoint, options)[0]

    unbroken, _ = run(tmp_path / "stock")
    run(tmp_path / "ours", options={"background": True})
    resumed, warnings = run(tmp_path / "resumed", tmp_path / "ours/checkpoint-3", {})
    jobs.assert_same_tensors(resumed, unbroken)
    assert not warnings
    if backend == "single":
        by_stock, _ = run(tmp_path / "by stock", tmp_path / "ours/checkpoint-3")
        assert any(not torch.equal(by_stock[key], unbroken[key]) for key in unbroken)


@pytest.mark.parametrize("backend", ["zero3", pytest.param("fsdp", marks=pytest.mark.wider)])
def test_a_reference_that_stays_as_it_is_costs_no_space(tmp_path, bases, backend):  # noqa: F811
    run_ranks(train, 2, "DPO", backend, bases, tmp_path, None, {})
    assert [model.name for model in inspect(tmp_path / "checkpoint-6").models] == ["model"]
