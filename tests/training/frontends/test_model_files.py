"""Each model file that a plain Trainer writes, the callback writes too, with the same names and values."""

from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import transformers
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import load_file

from accel_ckpt import CheckpointCallback
from accel_ckpt.store.journal import JOURNAL
from tests.matrix import setups
from tests.support import files, jobs
from tests.support.arguments import new_arguments
from tests.support.marks import needs_trainer_on_cpu_ranks
from tests.support.ranks import logged, run_ranks
from tests.support.trainers import new_trainer


class Renaming(transformers.LlamaForCausalLM):
    def save_pretrained(self, folder, state_dict, **options):
        super().save_pretrained(folder, state_dict={name: 2 * t for name, t in (state_dict or {}).items()}, **options)


def from_base(base, config, resize=False, reference=False):
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    if resize:
        model.resize_token_embeddings(jobs.VOCABULARY + 3, mean_resizing=False)
    model = peft.get_peft_model(model, config)
    if reference:
        model.add_adapter("ref", setups.lora(init_lora_weights=False))
        model.set_adapter("default")
    return model


_PROMPT = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=8)
KINDS = {
    "inner model": lambda _: (setups.Wrapper(head=torch.nn.Linear(16, 2)), setups.SavesTheInnerModel),
    "own save_pretrained": lambda base: (Renaming.from_pretrained(base), transformers.Trainer),
    "added tokens": lambda base: (from_base(base, setups.lora(), resize=True), transformers.Trainer),
    "reference adapter": lambda base: (from_base(base, setups.lora(), reference=True), transformers.Trainer),
    "p-tuning": lambda base: (from_base(base, _PROMPT), transformers.Trainer),
}


def train(kind, backend, base, root, is_ours, seed=0):
    """A plain Trainer writes weights under ZeRO-3 only if it is told to gather them. The callback is not told."""
    gathers = {"zero": {"stage3_gather_16bit_weights_on_model_save": not is_ours}} if backend == "zero3" else {}
    arguments = new_arguments(backend, root, gathers, max_steps=2, save_steps=1)
    torch.manual_seed(seed)
    model, trainer_type = KINDS[kind](base)
    dataset, callbacks = list(map(setups.row, range(8))), [CheckpointCallback()] * is_ours
    trainer = trainer_type(model, arguments, transformers.default_data_collator, dataset, callbacks=callbacks)

    def create_optimizer(*_):  # Trainer's own has an empty group, which ZeRO drops.
        trainer.optimizer = torch.optim.AdamW([p for p in trainer.model.parameters() if p.requires_grad], lr=0.02)
        return trainer.optimizer

    trainer.create_optimizer = create_optimizer
    trainer.train(resume_from_checkpoint=str(root / "checkpoint-1") if seed else None)
    trainer.save_model(root / "final")
    return logged


def weights_in(folder):
    return {
        f"{file.relative_to(folder)}: {name}": tensor
        for file in folder.rglob("*.safetensors")
        for name, tensor in load_file(file).items()
    }


def save_base(folder):
    torch.manual_seed(0)
    jobs.tiny_transformer("llama").save_pretrained(folder)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    run_ranks(save_base, 1, folder := tmp_path_factory.mktemp("base"))
    return folder


@pytest.mark.parametrize(
    ("kind", "backend"),
    [
        ("inner model", "zero2"),
        pytest.param("own save_pretrained", "zero2", marks=pytest.mark.wider),
        pytest.param("added tokens", "zero2", marks=pytest.mark.wider),
        pytest.param("reference adapter", "zero2", marks=pytest.mark.wider),
        pytest.param("p-tuning", "zero2", marks=pytest.mark.wider),
        pytest.param("inner model", "zero3", marks=pytest.mark.wider),
        ("own save_pretrained", "zero3"),
    ],
)
def test_the_model_files_are_a_plain_trainers(tmp_path, base, kind, backend):
    run_ranks(train, 2, kind, backend, base, tmp_path / "stock", False)
    log, _ = run_ranks(train, 2, kind, backend, base, tmp_path / "ours", True)
    for name in ("checkpoint-1", "checkpoint-2", "final"):
        expected = weights_in(tmp_path / "stock" / name)
        assert expected
        jobs.assert_same_tensors(weights_in(tmp_path / "ours" / name), expected)
    is_untraced = kind in ("inner model", "own save_pretrained")
    assert len([line for line in log if "so it is called for each save" in line]) == is_untraced, log


@pytest.mark.parametrize(
    ("kind", "backend"),
    [
        ("added tokens", "zero3"),
        pytest.param("reference adapter", "fsdp", marks=[pytest.mark.wider, needs_trainer_on_cpu_ranks]),
    ],
)
def test_the_frozen_weights_that_an_adapter_needs_are_restored(tmp_path, base, kind, backend):
    run_ranks(train, 2, kind, backend, base, tmp_path, True)
    expected = weights_in(tmp_path / "final")
    assert any("embed_tokens" in name or name.startswith("ref/") for name in expected)
    log, _ = run_ranks(train, 2, kind, backend, base, tmp_path, True, seed=1)
    jobs.assert_same_tensors(weights_in(tmp_path / "final"), expected)
    assert not [line for line in log if line.startswith("WARNING") and "Saving step" not in line]


def train_beside_adapter(backend, root):
    arguments = new_arguments(backend, root, max_steps=1, save_steps=1)
    torch.manual_seed(0)
    model = peft.get_peft_model(jobs.tiny_transformer("llama"), setups.lora())
    model.base_model.model.model.norm.weight.requires_grad_(True)
    dataset, collator = list(map(setups.row, range(8))), transformers.default_data_collator
    trainer = transformers.Trainer(model, arguments, collator, dataset, callbacks=[CheckpointCallback()])
    trainer.train()
    trainer.save_model(root / "final")
    return trainer.accelerator.get_state_dict(trainer.model_wrapped if backend == "zero2" else trainer.model)


@pytest.mark.parametrize(
    "backend",
    [
        pytest.param("ddp", marks=[pytest.mark.wider, needs_trainer_on_cpu_ranks]),
        "zero2",
        pytest.param("fsdp1-full", marks=[pytest.mark.wider, needs_trainer_on_cpu_ranks]),
    ],
)
def test_what_trains_beside_an_adapter_is_exported_beside_it(tmp_path, backend):
    live, _ = run_ranks(train_beside_adapter, 2, backend, tmp_path)
    expected = {(name := "base_model.model.model.norm.weight"): live[name]}
    assert (live[name] != 1).any()
    for folder in ["final", *["checkpoint-1"] * (backend != "fsdp1-full")]:
        assert (tmp_path / folder / "adapter_model.safetensors").is_file()
        jobs.assert_same_tensors(load_file(tmp_path / folder / "trained_outside_adapter.safetensors"), expected)


def save_a_value_head(root, backend, frozen):
    arguments = new_arguments(backend, root, max_steps=1, save_strategy="no")
    model, dataset = setups.ValueHead(), list(map(setups.row, range(8)))
    model.inner.model.norm.weight.requires_grad_(not frozen)
    callbacks, collator = [CheckpointCallback()], transformers.default_data_collator
    (trainer := transformers.Trainer(model, arguments, collator, dataset, callbacks=callbacks)).train()
    trainer.save_model(root / "final")
    return jobs.full_weights(model)


@pytest.mark.parametrize(
    ("backend", "frozen"),
    [
        pytest.param("zero3", False, marks=pytest.mark.wider),
        ("zero3", True),
        pytest.param("zero2", True, marks=pytest.mark.wider),
    ],
)
def test_the_closing_save_of_a_wrapper_whose_state_dict_drops_its_prefix(tmp_path, backend, frozen):
    live, _ = run_ranks(save_a_value_head, 2, tmp_path, backend, frozen)
    jobs.assert_same_tensors(load_file(tmp_path / "final/model.safetensors"), live)


def with_a_buffer(root, is_resuming):
    trainer = new_trainer("single", root, seed=int(is_resuming), max_steps=6)
    if is_resuming:
        trainer.model.register_buffer("tally", torch.zeros(3))
    trainer.train(resume_from_checkpoint=str(root / "checkpoint-4") if is_resuming else None)
    return trainer.losses


def test_a_buffer_that_the_checkpoint_lacks_is_left_as_trainer_leaves_it(tmp_path):
    (unbroken,) = run_ranks(with_a_buffer, 1, tmp_path, False)
    assert run_ranks(with_a_buffer, 1, tmp_path, True) == [unbroken[4:]]


def push(root):
    pushed = set()

    def upload(_, folder_path, **options):
        names = files.tree(Path(folder_path))
        assert ".accel_ckpt.lock" in names or Path(folder_path) != root
        pushed.update(filter_repo_objects(names, ignore_patterns=options.get("ignore_patterns")))
        return mock.Mock(done=lambda: True)

    mock.patch("huggingface_hub.HfApi.upload_folder", upload).start()
    mock.patch("transformers.trainer.upload_folder", lambda **options: upload(None, **options), create=True).start()
    mock.patch("transformers.Trainer.init_hf_repo", lambda self: setattr(self, "push_in_progress", None)).start()
    (root / "damaged/checkpoint-1").mkdir(parents=True)
    (root / "damaged/checkpoint-1/optimizer.pt").write_text("set aside")
    new_trainer("single", root, stop_at=4, push_to_hub=True).train()
    return pushed


def test_our_bookkeeping_never_reaches_the_hub_and_only_the_journal_stays(tmp_path):
    (pushed,) = run_ranks(push, 1, tmp_path)
    assert "model.safetensors" in pushed
    assert not [name for name in pushed if "accel_ckpt" in name or "damaged" in name]
    assert list(tmp_path.rglob(".accel_ckpt*")) == [tmp_path / JOURNAL]
