"""The user's own export into a checkpoint, after the save."""

import json
import os
import shutil

import pytest
import torch
from accelerate import Accelerator
from safetensors.torch import load_file, save_file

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
    if half and options.get("unsharded") is False:  # Nothing can prove these weights.
        with pytest.raises(CheckpointError, match=r"(?s)by rounded ones.*delete accel_ckpt\.json"):
            manager.load_state(folder)
        (folder / "accel_ckpt.json").unlink()
        expected = {name: tensor.float() for name, tensor in halved(model).items()}
        manager.load_state(folder)
        jobs.assert_same_tensors(model.state_dict(), expected)
        return
    assert accel_ckpt.verify(folder).ok
    accel_ckpt.copy(folder, root / "copy")
    resumed, _, manager = build()
    logged.clear()
    manager.load_state(root / "copy")
    jobs.assert_same_tensors(resumed.state_dict(), model.state_dict())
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


def train_with_exports(root, backend, kind, **callback):
    def export(state, _):
        folder = root / f"checkpoint-{state.global_step}"
        trainer.model.config.note = "exported"
        trainer.processing_class.model_max_length = 77
        trainer.args.run_name = "exported"
        trainer.save_model(str(folder))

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
    assert len([line for line in logged if "tokenizer_config.json, training_args.bin" in line]) == 2


def test_trainer_resumes_after_exports_in_on_save(tmp_path):
    run_ranks(train_in_every_way, 1, tmp_path, deadline=40)


def resharded(folder, how):
    """As people do, and as Trainer's own tests do."""
    tensors, file = load_file(folder / "model.safetensors"), folder / "model.safetensors"
    file.unlink()
    stem, save = ("pytorch_model", torch.save) if how.endswith("bin") else ("model", save_file)
    suffix = how.rpartition(" ")[2]
    if not how.startswith("shards"):
        return save(tensors, folder / f"{stem}.{suffix}")
    files = {name: f"{stem}-{index:05}-of-{len(tensors):05}.{suffix}" for index, name in enumerate(tensors, 1)}
    for name, shard in files.items():
        save({name: tensors[name]}, folder / shard)
    return (folder / f"{stem}.{suffix}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def resume_from_other_files(root, kind, how):
    unbroken = new_trainer("single", root / "run", kind, max_steps=6, save_total_limit=None)
    unbroken.train()
    shutil.rmtree(root / "run/checkpoint-6")
    resharded(root / "run/checkpoint-4", how)
    assert accel_ckpt.verify(root / "run").ok and accel_ckpt.ls(root / "run")[0].state == "complete"
    accel_ckpt.copy(root / "run", root / "copy/checkpoint-4")
    resumed = new_trainer("single", root / "copy", kind, seed=1, max_steps=6)
    resumed.train(resume_from_checkpoint=True)
    assert resumed.losses == unbroken.losses[4:]

    job = jobs.Job("single", kind=kind, accelerator=Accelerator(cpu=True))
    job.train(1)
    folder, saved = CheckpointManager(job.accelerator).save_state(root / "state"), job.weights()
    resharded(folder, how)
    job.train(1)
    CheckpointManager(job.accelerator).load_state(folder)
    jobs.assert_same_tensors(job.weights(), saved)
    flip_bit(max(folder.glob("*model*.[sb]*[sn]"), key=lambda file: ("json" not in file.name, file.stat().st_size)))
    assert not accel_ckpt.verify(folder).ok


@pytest.mark.parametrize(
    ("kind", "how"),
    [
        pytest.param("llama", "shards safetensors", marks=pytest.mark.wider),
        ("tied", "shards bin"),
        ("mixtral", "shards safetensors"),
        pytest.param("llama", "bin", marks=pytest.mark.wider),
    ],
)
def test_weights_that_were_split_or_saved_in_another_format_load_exactly(tmp_path, kind, how):
    run_ranks(resume_from_other_files, 1, tmp_path, kind, how, deadline=40)


def test_a_copy_takes_the_attribute_files_of_macos_along(tmp_path):
    CheckpointManager(Accelerator(cpu=True)).save_state(tmp_path / "saved")
    (tmp_path / "saved/._model.safetensors").write_bytes(content := b"\0\5\x16\7" + bytes(4092))
    accel_ckpt.copy(tmp_path / "saved", tmp_path / "copy")
    assert (tmp_path / "copy/._model.safetensors").read_bytes() == content
