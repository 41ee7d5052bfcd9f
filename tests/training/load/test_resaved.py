"""The user's own export into a checkpoint, after the save."""

import json
import os
import shutil

import pytest
import torch
from accelerate import Accelerator

import accel_ckpt
from accel_ckpt import CheckpointError, CheckpointManager
from tests.support import data, jobs
from tests.support.files import flip_bit
from tests.support.ranks import logged, run_ranks
from tests.support.trainers import On, new_trainer


def halved(model):
    return {name: tensor.bfloat16() for name, tensor in model.state_dict().items()}


def export_after_saves(root, kind, half, **options):
    def build():
        accelerator, model = Accelerator(cpu=True), jobs.new_model(kind)
        _, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        return model, optimizer, CheckpointManager(accelerator, **options)

    model, optimizer, manager = build()
    for folder in (root / "earlier", root / "saved"):
        model(tokens := data.sample(0)[None], labels=tokens).loss.backward()
        optimizer.step()
        manager.save_state(folder)
        manager.wait()
        model.save_pretrained(folder, state_dict=halved(model) if half else None)
    assert accel_ckpt.verify(folder).ok
    accel_ckpt.copy(folder, root / "copy")
    resumed, _, manager = build()
    logged.clear()
    manager.load_state(root / "copy")
    is_rounded = half and options.get("unsharded") is False
    expected = {name: tensor.float() for name, tensor in halved(model).items()} if is_rounded else model.state_dict()
    jobs.assert_same_tensors(resumed.state_dict(), expected)
    assert any("Only rounded values are left" in line for line in logged) == is_rounded
    if not is_rounded:
        flip_bit(root / "copy/model.safetensors")
        assert not accel_ckpt.verify(root / "copy").ok
    shutil.copy(root / "earlier/model.safetensors", folder)
    with pytest.raises(CheckpointError, match=r"model\.safetensors"):
        manager.load_state(folder)


def export_in_every_way(root):
    export_after_saves(root / "same", "tied", False, unsharded=False)
    export_after_saves(root / "cast", "tied", True, background=True)
    export_after_saves(root / "rounded", "llama", True, unsharded=False)
    export_after_saves(root / "renamed", "mixtral", False)
    export_after_saves(root / "both", "mixtral", True)


def test_the_manager_resumes_after_save_pretrained(tmp_path):
    run_ranks(export_in_every_way, 1, tmp_path, deadline=40)


def train_with_exports(root, backend, kind, half=False, **callback):
    def export(state, _):
        folder = root / f"checkpoint-{state.global_step}"
        trainer.model.config.note = "exported"
        trainer.processing_class.model_max_length = 77
        trainer.args.run_name = "exported"
        trainer.save_model(str(folder))
        if half:
            trainer.model.save_pretrained(folder, state_dict=halved(trainer.model))

    os.environ["LOCAL_RANK"] = "0"  # Each new Trainer takes it away.
    trainer = new_trainer(backend, root, kind, callback=callback, others=[On(on_save=export)], max_steps=4)
    trainer.train()
    assert accel_ckpt.verify(root).problems == ()
    os.environ["LOCAL_RANK"] = "0"
    resumed = new_trainer(backend, root, kind, seed=1, callback=callback, max_steps=5)
    resumed.train(resume_from_checkpoint=True)
    assert (len(resumed.losses), resumed.state.global_step) == (resumed.args.gradient_accumulation_steps, 5)


def train_in_every_way(root):
    train_with_exports(root / "renamed", "single", "mixtral", background=True)
    train_with_exports(root / "adapter", "single", "lora")
    train_with_exports(root / "rounded", "single", "mixtral", half=True)
    assert any("Only rounded values are left" in line for line in logged)
    config = root / "adapter/checkpoint-5/tokenizer_config.json"
    flip_bit(config, config.read_text().index("ByT5"))
    json.loads(config.read_text())
    assert [problem.file for problem in accel_ckpt.verify(config.parent).problems] == [str(config)]


def test_trainer_resumes_after_exports_in_on_save(tmp_path):
    run_ranks(train_in_every_way, 1, tmp_path, deadline=40)


def test_a_copy_takes_the_attribute_files_of_macos_along(tmp_path):
    CheckpointManager(Accelerator(cpu=True)).save_state(tmp_path / "saved")
    (tmp_path / "saved/._model.safetensors").write_bytes(content := b"\0\5\x16\7" + bytes(4092))
    accel_ckpt.copy(tmp_path / "saved", tmp_path / "copy")
    assert (tmp_path / "copy/._model.safetensors").read_bytes() == content
