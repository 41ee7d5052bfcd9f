"""A checkpoint of each released format opens, whole, for good. Never write tests/data/format-1* again."""

import json
import shutil

import pytest
from safetensors.torch import load_file

import accel_ckpt
from accel_ckpt import CheckpointError, CheckpointManager
from accel_ckpt.store.manifest import value_digest
from tests.support import data, jobs
from tests.support.command import command
from tests.support.files import DATA, manifest_of
from tests.support.jobs import assert_same_tensors, full_state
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


def test_a_trainers_format_1_resumes_and_its_data_goes_on_by_samples(tmp_path):
    expected = json.loads((DATA / "format-1-trainer/rest.json").read_text())
    for batch in (2, 4):
        root = shutil.copytree(DATA / "format-1-trainer", tmp_path / str(batch))
        ((seen, losses),) = run_ranks(resume_trainer, 1, root, batch)
        assert seen == expected["samples"]
        assert batch != 2 or losses == pytest.approx(expected["losses"], rel=1e-4)
