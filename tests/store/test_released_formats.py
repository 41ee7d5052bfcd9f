"""A checkpoint of each released format opens, whole, for good. Never write tests/data/format-1* or release-* again."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file

import accel_ckpt
from accel_ckpt import CheckpointError, CheckpointManager
from accel_ckpt.store.manifest import value_digest
from tests.support import data, jobs
from tests.support.command import command
from tests.support.files import DATA, manifest_of
from tests.support.jobs import assert_same_tensors, full_state
from tests.support.marks import needs_data_position
from tests.support.ranks import logged, run_ranks
from tests.support.teachers import Distillation
from tests.support.trainers import new_trainer

SAMPLE = DATA / "format-1"


def job_and_manager(root, seed):
    job = Distillation("stage 3", seed=seed)
    loader = job.accelerator.prepare(data.data.DataLoader(data.Indexed(), batch_size=2, shuffle=True))
    return job, loader, CheckpointManager(job.accelerator, root, models=job.models)


def state_of(job):
    return full_state(job)["tensors"] | {f"teacher {name}": tensor for name, tensor in job.teacher_weights().items()}


def resume(root):
    job, loader, manager = job_and_manager(root, seed=1)
    progress, state = manager.resume(), state_of(job)
    following = data.indices_of(next(manager.batches(loader)))
    return (progress.step, progress.samples, progress.metrics), state, following, logged


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "run")


def test_format_1_resumes_even_after_an_editor_saved_its_manifest(run):
    manifest = run / "checkpoint-3/accel_ckpt.json"
    text = json.dumps(json.loads(manifest.read_text()), indent="\t", sort_keys=True)
    manifest.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    assert accel_ckpt.verify(run).ok
    expected = load_file(SAMPLE / "state.safetensors")
    following = expected.pop("next batches").tolist()
    for rank, (progress, state, batch, log) in enumerate(run_ranks(resume, 2, run)):
        assert (progress, batch) == ((3, 12, {"loss": 0.25}), following[rank])
        assert_same_tensors(state, expected)
        assert not [line for line in log if line.startswith("WARNING")]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "has format version 2, and this release of accel_ckpt reads up to 1. Upgrade"),
        ({"step": 4}, "its own checksum fails"),
        ({"files": {"../outside": {"size": 1, "xxh3": "", "tail": ""}}}, "names a file outside its folder"),
    ],
)
def test_a_newer_or_changed_manifest_is_refused(run, change, message):
    manifest = run / "checkpoint-3/accel_ckpt.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(CheckpointError, match=message):
        accel_ckpt.open_checkpoint(run)
    assert (outcome := command("verify", run)).status == 1
    assert message in outcome.text


def save_a_transformer(folder):
    CheckpointManager(jobs.Job("single", kind="llama").accelerator).save_state(folder)


def test_an_edited_config_is_no_damage_while_it_parses(tmp_path):
    run_ranks(save_a_transformer, 1, tmp_path)
    for config in tmp_path.rglob("config.json"):
        config.write_text(json.dumps(value := json.loads(config.read_text()), indent=8), encoding="utf-16")
    assert accel_ckpt.verify(tmp_path).ok
    config.write_text(json.dumps(value | {"hidden_size": 3}))
    assert accel_ckpt.verify(tmp_path).ok
    config.write_text(json.dumps(value)[:-1])
    assert [problem.file for problem in accel_ckpt.verify(tmp_path).problems] == [str(config)]


def test_a_copy_keeps_the_keys_of_a_later_release(run, tmp_path):
    manifest = manifest_of(run / "checkpoint-3") | {"added_later": [1, 2]}
    del manifest["checksum"]
    (run / "checkpoint-3/accel_ckpt.json").write_text(json.dumps(manifest | {"checksum": value_digest(manifest)}))
    accel_ckpt.copy(run, tmp_path / "copy")
    assert manifest_of(tmp_path / "copy") == manifest_of(run / "checkpoint-3")


def resume_trainer(root, batch):
    trainer = new_trainer("single", root, seed=1, per_device_train_batch_size=batch, num_train_epochs=1)
    trainer.train(resume_from_checkpoint=True)
    return trainer.seen, trainer.losses


@needs_data_position
def test_a_trainers_format_1_resumes_and_its_data_goes_on_by_samples(tmp_path):
    expected = json.loads((DATA / "format-1-trainer/rest.json").read_text())
    for batch in (2, 4):
        root = shutil.copytree(DATA / "format-1-trainer", tmp_path / str(batch))
        ((seen, losses),) = run_ranks(resume_trainer, 1, root, batch)
        assert seen == expected["samples"]
        assert batch != 2 or losses == pytest.approx(expected["losses"], rel=1e-4)


def released(name, tmp_path):
    top = shutil.copytree(DATA / "release-0.2" / name, tmp_path / name, copy_function=shutil.copy)
    return top, load_file(top / "state.safetensors")


def part_of(state, key):
    return {name.partition(" ")[2]: tensor for name, tensor in state.items() if name.startswith(f"{key} ")}


def resume_history(root, mirror, keep_last=None):
    job, teacher = jobs.Job("single", seed=1, model={"width": 3}), torch.nn.Linear(3, 2).requires_grad_(False)
    models = {"model": job.model, "teacher": teacher}
    with CheckpointManager(job.accelerator, root, models=models, mirror=mirror, keep_last=keep_last) as manager:
        step, state = manager.resume().step, full_state(job)["tensors"]
        if keep_last:
            job.train(2), manager.save_state()
    return step, state, teacher.state_dict()


def test_a_run_of_release_0_2_keeps_its_history(tmp_path):
    top, state = released("history", tmp_path)
    root, frozen = top / "run", "pytorch_model_1/mp_rank_00_model_states.pt"
    assert [(e.name, e.state, e.is_resumed, e.metrics.get("accuracy")) for e in accel_ckpt.ls(root)] == [
        ("checkpoint-1", "weights only", False, 0.25),
        ("checkpoint-2", "complete", False, 0.75),
        ("kept-checkpoint-3.b8757e75", "abandoned", False, None),
        ("checkpoint-4", "abandoned", False, None),
        ("checkpoint-3", "complete", True, None),
    ]
    assert accel_ckpt.verify(root, all=True).ok and accel_ckpt.verify(top / "mirror", all=True).ok
    for key, name in {1: "checkpoint-1", 3: "kept-checkpoint-3.b8757e75", 4: "checkpoint-4"}.items():
        read = accel_ckpt.open_checkpoint(root / name).read("embed.weight", model="model")
        assert jobs.as_torch(read).equal(state[f"{key} embed.weight"])

    (root / "checkpoint-3" / frozen).unlink()
    os.link(root / "checkpoint-2" / frozen, root / "checkpoint-3" / frozen)
    shutil.copytree(root / "checkpoint-3", root / "baseline")
    for folder, keep_last in ((top / "empty/run", None), (root, 1)):
        ((step, resumed, teacher),) = run_ranks(resume_history, 1, folder, top / "mirror", keep_last)
        assert_same_tensors(resumed, part_of(state, "again"))
        assert_same_tensors(teacher, part_of(state, "teacher"))
        assert step == 3
    left = sorted(name for name in os.listdir(root) if name[0] != ".")
    assert left == ["baseline", "checkpoint-4", "checkpoint-5", "kept-checkpoint-3.b8757e75"]
    assert accel_ckpt.verify(root, all=True).ok


def resume_narrow(backend, root=None, named=None):
    job = jobs.Job(backend, seed=1, model={"width": 3})
    manager = CheckpointManager(job.accelerator, root)
    manager.load_state(named) if named else manager.resume()
    return job.weights(), job.train(2)


def test_an_fsdp_checkpoint_of_release_0_2_resumes_and_its_copy_in_parts_is_sound(tmp_path):
    top, state = released("fsdp", tmp_path)
    weights, losses = run_ranks(resume_narrow, 2, "fsdp", top / "run")[0]
    assert losses == pytest.approx(state.pop("next losses").tolist(), rel=1e-5) and accel_ckpt.verify(top / "run").ok
    assert_same_tensors(weights, state)


def test_a_stock_run_that_release_0_2_rolled_back_and_cut_down_stays_so(tmp_path):
    top, state = released("stock", tmp_path)
    assert [entry.state for entry in accel_ckpt.ls(top / "run")] == ["weights only", "stock", "abandoned"]
    assert accel_ckpt.verify(top / "run", all=True).ok
    assert_same_tensors(run_ranks(resume_narrow, 1, "single", top / "run")[0][0], part_of(state, 2))


def test_a_save_that_release_0_2_had_committed_when_it_was_killed_is_completed(tmp_path):
    top, state = released("killed", tmp_path)
    assert accel_ckpt.verify(top / "latest").ok
    assert_same_tensors(run_ranks(resume_narrow, 1, "single", named=top / "latest")[0][0], state)
