"""`watch`, `save` and `prune`, beside a job that is running."""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from accelerate.utils import ProjectConfiguration
from safetensors.torch import load_file

import accel_ckpt
from accel_ckpt import CheckpointError, CheckpointManager
from accel_ckpt.commands import save
from accel_ckpt.store.reading import is_being_read
from tests.support.command import command
from tests.support.jobs import Job, assert_same_tensors
from tests.support.ranks import run_ranks

ACCEL_CKPT = [sys.executable, "-m", "accel_ckpt"]


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_each_model_is_given_once_and_a_failed_one_again(run, tmp_path):
    script = 'echo $1 >> "$2/log"; [ $1 != 3 ] || [ -e "$2/mended" ] || exit 7; cp "$0/model.safetensors" "$2/$1"'
    words = ["watch", run.top, "--once", "--", "sh", "-c", script, "{model}", "{step}", tmp_path]
    failed = command(*words)
    assert failed.status == 1 and "status 7" in failed.err
    accel_ckpt.prune(run.top, keep_resumable=1, yes=True)
    (tmp_path / "mended").touch()
    assert command(*words).status == command(*words).status == 0
    assert (tmp_path / "log").read_text().split() == ["1", "2", "3", "4", "3"]
    for step in run.names:
        assert_same_tensors(load_file(tmp_path / str(step)), run.weights[step])


def test_the_command_can_score_the_model_that_it_got(samples, tmp_path):
    run = samples("stock ZeRO-3").copied_to(tmp_path / "run")
    watch = [*ACCEL_CKPT, "watch", run.top, "--once", "--json", "--", *ACCEL_CKPT, "score", "{model}", "seen={step}"]
    lines = subprocess.run(watch, capture_output=True, check=True, timeout=60).stdout.splitlines()
    assert [json.loads(line)["step"] for line in lines] == [entry.metrics["seen"] for entry in accel_ckpt.ls(run.top)]
    assert len(lines) == 4 and len(os.listdir(run.top / "checkpoints")) == 4
    assert not list(run.top.rglob("*.safetensors"))


def test_a_command_that_cannot_work_is_refused(ours):
    assert command("watch", ours.top, "--", "echo").status == 2
    assert "Could not start" in command("watch", ours.top, "--", "no-such-program", "{model}").err


def train_until_stopped(root, naming="root", **options):
    project = ProjectConfiguration(str(root), automatic_checkpoint_naming=naming == "automatic")
    job = Job("zero3", kind="llama", project_config=project)
    with CheckpointManager(job.accelerator, root if naming == "root" else None, **options) as manager:
        root.with_name("started").touch()
        while not job.accelerator.check_trigger():
            job.train(1)
            manager.save_if_due()
            if root.with_name("stop").exists():
                job.accelerator.set_trigger()
    return job.weights()


@pytest.fixture
def job(tmp_path):
    with ThreadPoolExecutor(1) as pool:

        def start(**options):
            future = pool.submit(run_ranks, train_until_stopped, 2, tmp_path / "run", deadline=100, **options)
            until(lambda: (tmp_path / "started").exists() or (future.done() and future.result()))
            return future

        yield start
        (tmp_path / "stop").touch()


@pytest.mark.parametrize(
    "options", [{"background": True, "keep_last": 1}, pytest.param({"naming": "automatic"}, marks=pytest.mark.wider)]
)
def test_save_prints_the_path_of_a_new_checkpoint(job, tmp_path, monkeypatch, options):
    running, root = job(**options), tmp_path / "run"
    first, second = command("save", root, "--wait").out.strip(), accel_ckpt.save(root, wait=True)
    assert first != second.path and Path(second.path, "unsharded/model/model.safetensors").is_file()
    (tmp_path / "stop").touch()
    running.result()
    monkeypatch.setattr(save, "_GRACE_SECONDS", 0.1)
    refused = command("save", root, "--wait")
    assert refused.status == 1 and "No job is running" in refused.err and not list(root.rglob("SAVE"))


def test_a_watched_checkpoint_outlives_the_jobs_pruning(job, tmp_path):
    running, root = job(keep_last=1), tmp_path / "run"
    script = 'touch "$1/begun"; until [ -e "$1/go" ]; do sleep 0.1; done; ls "$0/model.safetensors" >> "$1/log"'
    words = ["sh", "-c", script, "{model}", str(tmp_path)]
    with subprocess.Popen([*ACCEL_CKPT, "watch", root, "--", *words]) as watcher:
        try:
            saved = [accel_ckpt.save(root, wait=True).path]
            until((tmp_path / "begun").exists)
            with pytest.raises(CheckpointError, match="Another `watch`"):
                accel_ckpt.watch(root, words, once=True)
            for _ in range(2):
                saved.append(accel_ckpt.save(root, wait=True).path)
                until(lambda: is_being_read(Path(saved[-1])))
            assert {each.action for each in accel_ckpt.prune(root, keep_last=1, yes=True).checkpoints} == {"keep"}
            (tmp_path / "go").touch()
            until(lambda: (tmp_path / "log").exists() and (tmp_path / "log").read_text().count("\n") == 3)
        finally:
            watcher.send_signal(signal.SIGTERM)
    assert watcher.returncode == 143 and not running.done()
    assert (tmp_path / "log").read_text().splitlines() == [
        f"{path}/unsharded/model/model.safetensors" for path in saved
    ]


def test_prune_beside_a_job_that_saves_at_every_step(job, tmp_path):
    running, root, cut = job(every_steps=1, keep_last=4, background=True), tmp_path / "run", set()

    def prune():
        done = accel_ckpt.prune(root, keep_last=3, keep_resumable=1, incomplete=True, damaged=True, yes=True)
        cut.update(each.name for each in done.checkpoints if each.action == "cut down")
        assert done.ok, done.failures
        return len(cut) >= 8

    until(prune)
    (tmp_path / "stop").touch()
    weights, newest = running.result()[0], accel_ckpt.ls(root)[-1]
    assert accel_ckpt.verify(root, all=True).ok and newest.is_resumed
    assert_same_tensors(load_file(f"{newest.model}/model.safetensors"), weights)
