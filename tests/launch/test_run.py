"""`accel-ckpt run`, with real commands."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import accel_ckpt
from tests.launch import script
from tests.support.ranks import run_ranks

RUN = [sys.executable, "-m", "accel_ckpt", "run"]
UNUSED = "has ended without using accel_ckpt"


def run(*arguments, **variables):
    line, environment = [*RUN, *map(str, arguments)], os.environ | variables
    return subprocess.run(line, env=environment, capture_output=True, text=True, timeout=200)


def test_a_process_without_accelerate_pays_nothing_and_keeps_its_own_start_up_file(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.own = 'ran'")
    code = "import sys; print(sys.own, sys.argv[1:], [m for m in sys.modules if 'accel_ckpt' in m]); sys.exit(7)"
    path = f"{tmp_path}:{Path.cwd()}"
    done = run("--background", "--", sys.executable, "-c", code, "--background", "a b; $(c)", "--", PYTHONPATH=path)
    assert (done.returncode, done.stdout) == (7, "ran ['--background', 'a b; $(c)', '--'] []\n")
    assert UNUSED in done.stderr


def test_training_that_we_cannot_see_is_warned_of_once_at_its_first_step():
    code = (
        "import sys, torch\n"
        "optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])\n"
        "for step in range(2): optimizer.step(); print('stepped', file=sys.stderr)"
    )
    done = run("--keep-last", 2, "--", sys.executable, "-c", code)
    warning, *rest = done.stderr.splitlines()
    assert ("trains without a Trainer" in warning, rest) == (True, ["stepped", "stepped"])


@pytest.mark.wider
def test_a_script_may_import_its_arguments_before_its_trainer():
    code = "from transformers import TrainingArguments, trainer_utils as u; print(u.get_last_checkpoint.__code__)"
    done = run("--", sys.executable, "-c", code)
    assert (done.returncode, "last_checkpoint.py" in done.stdout) == (0, True), done.stderr


def test_the_command_gets_the_options_and_nothing_else():
    done = run("--background=overlap", "--mirror", "m", "--resume", "env", "-0", ACCEL_CKPT_KEEP_LAST="2")
    found = dict(row.split("=", 1) for row in done.stdout.split("\0") if row)
    new = {name: value for name, value in found.items() if os.environ.get(name) != value}
    assert new.keys() - {"LC_CTYPE"} == {
        "PYTHONPATH",
        *(f"ACCEL_CKPT_{name}" for name in ("BACKGROUND", "MIRROR", "RESUME", "KEEP_LAST", "UNUSED")),
    }
    assert (new["ACCEL_CKPT_BACKGROUND"], new["ACCEL_CKPT_MIRROR"]) == ("overlap", str(Path("m").absolute()))
    assert not Path(new["ACCEL_CKPT_UNUSED"]).exists()


def test_a_script_without_a_first_line_runs_and_keeps_flags_that_look_like_ours(tmp_path):
    (job := tmp_path / "job.sh").write_text('echo "$@" $ACCEL_CKPT_BACKGROUND')
    job.chmod(0o755)
    assert run("--keep-last", 2, job, "--background").stdout == "--background\n"
    for switch in ("--resume", "--allow-other-base"):
        assert run(switch, "--background", job, "--background").stdout == "--background true\n"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGKILL])
def test_signals_reach_the_command(number):
    line = [*RUN, "--", "sh", "-c", "trap 'exit 5' USR1; echo up; while :; do sleep 0.05; done"]
    process = subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    process.stdout.readline()
    process.send_signal(number)
    process.communicate(timeout=30)
    assert process.returncode == (5 if number == signal.SIGUSR1 else -number)


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["--keep-last", "0", "true"], {}, "--keep-last cannot be '0': give a positive whole number."),
        (["true"], {"ACCEL_CKPT_FROZEN": "no"}, "ACCEL_CKPT_FROZEN cannot be 'no': give save or skip."),
        (["train.py"], {}, "'train.py' is not a program that can be run. Put `python` in front of a script."),
    ],
)
def test_wrong_usage_starts_nothing(arguments, variables, message):
    done = run(*arguments, **variables)
    assert (done.returncode, done.stderr) == (2, message + "\n")


def test_an_unedited_script_under_torchrun(tmp_path):
    unbroken = run_ranks(script.train, 2, tmp_path / "stock")[0]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = run("--background", "--keep-last", 2, "--", *torchrun, "--nproc-per-node=2", script.__file__, tmp_path / "a")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(str(unbroken)) == 2
    assert (done.stderr.count("Active: "), UNUSED in done.stderr) == (1, False)
    assert [(each.name, each.state) for each in accel_ckpt.ls(tmp_path / "a")] == [
        ("checkpoint-4", "complete"),
        ("checkpoint-6", "complete"),
    ]
