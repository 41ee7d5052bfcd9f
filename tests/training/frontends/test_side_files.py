"""A config, a tokenizer or arguments that cannot be saved never cost a checkpoint. A failing disk still does."""

import errno
import json
import os
import threading
from pathlib import Path

import numpy as np
import pytest
import transformers

import accel_ckpt
from accel_ckpt import CheckpointManager
from tests.support import files, jobs
from tests.support.marks import needs_fsdp2_full_state
from tests.support.ranks import RanksFailed, logged, run_ranks
from tests.support.trainers import On, RecordingTrainer, new_trainer


def warnings():
    return [line for line in logged if line.startswith("WARNING") and "save" in line]


def spoil(model):
    model.generation_config.temperature = 0.9
    model.config.threshold, model.config.lock = np.float32(0.5), object()


def assert_loads_with_its_values(folder, weights):
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto")
    assert (loaded.generation_config.temperature, loaded.config.threshold) == (0.9, 0.5)
    jobs.assert_same_tensors({name: t.to(weights[name].dtype) for name, t in loaded.state_dict().items()}, weights)


def train_spoiled(backend, root, background, steps=4):
    early = []
    look = On(on_step_begin=lambda *_: early or early.append(warnings()))
    trainer = new_trainer(backend, root, callback={"background": background}, others=[look], max_steps=steps)
    spoil(trainer.model)
    trainer.args.lock, trainer.processing_class.init_kwargs["unsaved"] = threading.Lock(), object()
    trainer.train(resume_from_checkpoint=True)
    said = warnings()
    trainer.save_model(str(root / "final"))
    return jobs.full_weights(trainer.model_wrapped if backend == "fsdp1" else trainer.model), early[0], said


@pytest.mark.parametrize(
    ("backend", "background"),
    [
        ("ddp", False),
        pytest.param("ddp", True, marks=pytest.mark.wider),
        pytest.param("zero2", False, marks=pytest.mark.wider),
        pytest.param("zero2", True, marks=pytest.mark.wider),
        pytest.param("zero3", False, marks=pytest.mark.wider),
        pytest.param("zero3", True, marks=pytest.mark.wider),
        pytest.param("fsdp", False, marks=pytest.mark.wider),
        pytest.param("fsdp", True, marks=pytest.mark.wider),
        pytest.param("fsdp-full", False, marks=[pytest.mark.wider, needs_fsdp2_full_state]),
        pytest.param("fsdp-full", True, marks=[pytest.mark.wider, needs_fsdp2_full_state]),
        pytest.param("fsdp1", False, marks=pytest.mark.wider),
        pytest.param("fsdp1", True, marks=pytest.mark.wider),
    ],
)
def test_a_trainer_saves_all_else_and_says_so_before_its_first_step(tmp_path, backend, background):
    weights, early, said = run_ranks(train_spoiled, 2, backend, tmp_path, background)[0]
    for name in ("GenerationConfig", "LlamaConfig", "ByT5Tokenizer", "training_args.bin"):
        assert sum(name in line for line in early) == sum(name in line for line in said) == 1
    for folder in (tmp_path / "checkpoint-4", tmp_path / "final"):
        assert_loads_with_its_values(folder, weights)
        assert {"training_args.bin", "tokenizer_config.json"}.isdisjoint(os.listdir(folder))
    assert accel_ckpt.verify(tmp_path).ok
    run_ranks(train_spoiled, 2, backend, tmp_path, background, 5)
    assert accel_ckpt.verify(tmp_path / "checkpoint-5").ok


class Unsavable:
    def save_pretrained(self, folder):
        Path(folder, "half.json").write_text("{")
        raise FileNotFoundError(errno.ENOENT, "Its vocabulary has been deleted")


def save_spoiled(folder):
    job = jobs.Job("zero3", kind="llama")
    spoil(job.module)
    manager = CheckpointManager(job.accelerator, tokenizer=Unsavable())
    early = warnings()
    job.train(1)
    manager.save_state(folder / "first")
    job.module.generation_config.max_new_tokens = -1
    manager.save_state(folder / "second")
    return job.weights(), early


def test_the_managers_copy_is_made_all_the_same(tmp_path):
    weights, early = run_ranks(save_spoiled, 2, tmp_path)[0]
    assert all(any(name in line for line in early) for name in ("GenerationConfig", "Unsavable"))
    assert_loads_with_its_values(tmp_path / "first/unsharded/model", weights)
    assert not list(tmp_path.rglob("half.json"))
    transformers.AutoModelForCausalLM.from_pretrained(second := tmp_path / "second/unsharded/model")
    assert json.loads((second / "generation_config.refused.json").read_text())["max_new_tokens"] == -1


def train_with_a_lock_in_the_config(root):
    trainer = new_trainer("single", root, max_steps=4)
    trainer.model.config.lock = threading.Lock()
    trainer.train()
    return warnings()


def test_a_config_that_cannot_even_be_copied_is_left_out(tmp_path):
    (said,) = run_ranks(train_with_a_lock_in_the_config, 1, tmp_path)
    assert any("LlamaConfig cannot be saved" in line for line in said)
    assert accel_ckpt.verify(tmp_path / "checkpoint-4").ok


def train_adapter(root):
    trainer = new_trainer("single", root, kind="lora", max_steps=4)
    trainer.model.peft_config["default"].lora_alpha = np.int64(5)
    trainer.train()


def test_an_adapters_config_is_written_too(tmp_path):
    run_ranks(train_adapter, 1, tmp_path)
    assert json.loads((tmp_path / "checkpoint-4/adapter_config.json").read_text())["lora_alpha"] == 5


def train_on_a_full_disk(root):
    class OnAFullDisk(transformers.ByT5Tokenizer):
        def save_pretrained(self, folder):
            if Path(folder).is_relative_to(root):
                raise Exception("No space left on device (os error 28)")

    trainer = new_trainer("single", root, max_steps=4)
    trainer.processing_class = OnAFullDisk()
    trainer.train()


def test_a_fault_of_the_disk_still_fails_the_save(tmp_path):
    with pytest.raises(RanksFailed, match="No space left"):
        run_ranks(train_on_a_full_disk, 1, tmp_path)
    assert not (tmp_path / "checkpoint-4").exists()


def train_a_subclass(backend, root, background):
    def save(self, output_dir, state_dict=None):
        transformers.Trainer._save(self, output_dir, state_dict)
        step = int(output_dir.split("checkpoint-")[-1])
        Path(output_dir, "step.txt").write_text(str(step))
        with open(Path(output_dir).parent / "steps.txt", "a") as file:
            file.write(f"{step} ")

    RecordingTrainer._save = save
    new_trainer(backend, root, callback={"background": background}, max_steps=8).train()


@pytest.mark.parametrize(
    ("backend", "background"), [pytest.param("ddp", False, marks=pytest.mark.wider), ("zero3", True)]
)
def test_a_subclass_reads_the_step_from_its_folders_name(tmp_path, backend, background):
    run_ranks(train_a_subclass, 2, backend, tmp_path, background)
    assert [(tmp_path / f"checkpoint-{step}/step.txt").read_text() for step in (4, 8)] == ["4", "8"]
    assert set((tmp_path / "steps.txt").read_text().split()) == {"4", "8"}
    assert files.names(tmp_path) == ["checkpoint-4", "checkpoint-8", "steps.txt"]
    assert accel_ckpt.verify(tmp_path / "checkpoint-8").ok
