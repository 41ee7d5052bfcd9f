"""`accel-ckpt rehearse`, with real commands and launchers."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import accel_ckpt
from tests.rehearsal import scripts
from tests.support.command import command
from tests.support.rehearsals import rehearse
from tests.test_examples import run_example

ROOT = Path(__file__).parents[2]
REHEARSE = [sys.executable, "-m", "accel_ckpt", "rehearse"]


def environment(temporary):
    temporary.mkdir()
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    return os.environ | {"PATH": path, "TMPDIR": str(temporary), "PYTHONPATH": str(ROOT), "CXX": "no-compiler"}


@pytest.mark.wider
@pytest.mark.parametrize(
    ("launcher", "example", "ranks"),
    [
        ("python", "long_run.py", 1),
        ("torchrun --standalone --local-addr=127.0.0.1 --nproc-per-node=2", "trainer.py", 2),
        ("accelerate launch --config_file configs/zero3.yaml", "long_run.py", 2),
    ],
)
def test_the_examples_are_exact(tmp_path, launcher, example, ranks):
    line = [*REHEARSE, "--json", "--", *launcher.split(), f"examples/{example}", "--output", tmp_path / "run"]
    done = subprocess.run(line, cwd=ROOT, env=environment(tmp_path / "t"), capture_output=True, text=True, timeout=280)
    found = json.loads(done.stdout)
    assert (done.returncode, found["ok"], found["result"], found["ranks"]) == (0, True, "exact", ranks), done.stdout
    assert "Resumed at step 7" in done.stderr
    assert not (tmp_path / "run").exists()
    assert not list((tmp_path / "t").glob("accel_ckpt*"))


@pytest.mark.wider
@pytest.mark.parametrize(
    ("example", "config"),
    [("trainer.py", "zero3.json"), ("lora.py", "zero2.json"), ("diffusers_lora.py", "zero2.json")],
)
def test_the_other_examples_are_exact(tmp_path, example, config):
    found = rehearse(run_example, example, config, "--output", tmp_path / "run", world=2)
    assert (found.result, found.ranks) == ("exact", 2), found.summary
    assert not list(tmp_path.iterdir())


STUBBORN = """
import os, signal, subprocess, tempfile, time
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, signal.SIG_IGN)
tempfile.mkdtemp()
orphan = subprocess.run("sleep 200 > /dev/null 2>&1 & echo $!", shell=True, capture_output=True, start_new_session=True)
print(os.getpid(), int(orphan.stdout), subprocess.Popen(["sleep", "200"], env={}, start_new_session=True).pid)
time.sleep(200)
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_leaves_no_process_and_no_folder(tmp_path, number):
    line = [*REHEARSE, "--", "sh", "-c", 'python -c "$0"; touch "$1"', STUBBORN, tmp_path / "went-on"]
    options = {"stderr": subprocess.PIPE, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(line, env=environment(tmp_path / "t"), **options) as rehearsal:
        started = [psutil.Process(int(pid)) for pid in rehearsal.stderr.readline().split()]
        rehearsal.send_signal(number)
        rehearsal.communicate(timeout=30)
    assert (rehearsal.returncode, len(started)) == (128 + number, 3)
    assert [each for each in started if each.is_running() and each.status() != psutil.STATUS_ZOMBIE] == []
    assert list(tmp_path.rglob("*")) == [tmp_path / "t"]


def resists_being_stopped(root):
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    try:
        scripts.loop(root)
    finally:
        signal.pause()


def test_a_script_cannot_hang_on_being_stopped(tmp_path):
    assert rehearse(resists_being_stopped, tmp_path, steps=1).result == "exact"


@pytest.mark.parametrize("start", ["PYTHONPATH=. python", pytest.param("python -I", marks=pytest.mark.wider)])
def test_a_process_that_the_rehearsal_does_not_reach_is_stopped(tmp_path, start):
    line = ["sh", "-c", f'{start} -c \'import torch; open("{tmp_path}/touched", "w")\'; true']
    found = accel_ckpt.rehearse(line, environment=environment(tmp_path / "t"))
    assert (found.result, "runs without the rehearsal" in found.summary) == ("failed", True), found.summary
    assert not (tmp_path / "touched").exists()


def test_a_failure_and_wrong_usage_have_their_statuses():
    failed = command("rehearse", "--", "sh", "-c", "echo no data; exit 3")
    assert (failed.status, failed.out) == (1, "\nFailed. The command failed with status 3. Its output ends:\nno data\n")
    for arguments in (["train.py"], ["--steps", "0", "true"], []):
        wrong = command("rehearse", "--json", *arguments)
        assert (wrong.status, json.loads(wrong.out)["ok"]) == (2, False)
    with pytest.raises(ValueError, match="a list of the program"):
        accel_ckpt.rehearse("python train.py")
