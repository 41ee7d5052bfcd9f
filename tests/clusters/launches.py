"""Real launchers, for `make clusters`. The file's name keeps it out of `make test`."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

import accel_ckpt

WORKER = Path(__file__).with_name("worker.py")
SIGNALLED = Path(__file__).with_name("signalled.py")
TORCHRUN = "torchrun --master-port {port} --nproc-per-node {world}"
DEEPSPEED = "deepspeed --master_port {port} --num_gpus {world}"
ACCELERATE = "accelerate launch --main_process_port {port} --num_processes {world}"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_two_torchrun_agents_resume_after_an_elastic_restart(tmp_path):
    port = free_port()
    line = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1", "--max-restarts=1"]
    line += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=test", "--local-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    agents = [
        subprocess.Popen([*line, f"--rdzv-conf=is_host={int(node == 'a')}", WORKER, tmp_path, node], env=environment)
        for node in "ab"
    ]
    try:
        deadline = time.monotonic() + 240
        assert [agent.wait(deadline - time.monotonic()) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.terminate()
    first, a, b = (json.loads((tmp_path / name).read_text()) for name in ("first a", "second a", "second b"))
    assert (a["restarts"], b["restarts"]) == (0, 1)
    assert a["step"] == b["step"] == 2
    assert a["loaded"] == b["loaded"] == first["last"]
    assert (tmp_path / "run/checkpoint-4/random_states_1.pkl").is_file()


def start(launcher, world, *arguments, stdout=None, **variables):
    program, *options = launcher.format(port=free_port(), world=world).split()
    # LOCAL_SIZE is the number of devices that the deepspeed command finds on a CPU.
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "LOCAL_SIZE": str(world)}
    line = [Path(sys.executable).with_name(program), *options, *map(str, arguments)]
    return subprocess.Popen(line, env=os.environ | variables, stdout=stdout, text=True)


def until(condition, seconds=90):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.05)


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


class Job:
    def __init__(self, folder, launcher, world):
        until(lambda: len(list(folder.glob("ready *"))) == world or launcher.poll() is not None)
        notes = [json.loads((folder / f"ready {rank}").read_text()) for rank in range(world)]
        assert [note["world"] for note in notes] == [world] * world
        self.folder, self.launcher, self.doctor = folder, launcher, notes[0]
        self.ranks = [psutil.Process(note["pid"]) for note in notes]
        self.descendants = psutil.Process(launcher.pid).children(recursive=True)

    def saves(self):
        return len(accel_ckpt.ls(self.folder / "run")) if any(self.folder.glob("run/checkpoint-*")) else 0

    def heard(self):
        return sorted(path.name.removeprefix("heard ") for path in self.folder.glob("heard *"))

    def goes_on(self):
        steps = len(list(self.folder.glob("step *")))
        until((self.folder / f"step {steps + 20}").exists)

    def ends(self, seconds=25):
        """By default, sooner than a launcher's usual 30 s."""
        until(lambda: all(map(is_gone, self.ranks)), seconds)


@contextmanager
def training(folder, launcher, world=2, seconds_after_sigterm=0, **variables):
    process, job = start(launcher, world, SIGNALLED, folder, seconds_after_sigterm, **variables), None
    try:
        job = Job(folder, process, world)
        yield job
    finally:
        with suppress(psutil.NoSuchProcess):
            for each in job.descendants if job else psutil.Process(process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    each.kill()
        process.kill()
        process.wait()


@pytest.mark.parametrize("launcher", [TORCHRUN, DEEPSPEED], ids=["torchrun", "deepspeed"])
def test_a_signal_to_one_rank_saves(tmp_path, launcher):
    with training(tmp_path, launcher) as job:
        job.ranks[1].send_signal(signal.SIGUSR1)
        until((tmp_path / "heard SIGUSR1 1").exists)
        job.goes_on()
        assert job.saves() == 1
        job.ranks[1].terminate()
        job.ends()
        assert job.saves() == 2


@pytest.mark.parametrize("launcher", [TORCHRUN, f"{ACCELERATE} --multi_gpu"], ids=["torchrun", "accelerate"])
def test_sigterm_is_passed_on(tmp_path, launcher):
    with training(tmp_path, launcher) as job:
        job.launcher.terminate()
        job.ends()
        assert (job.heard(), job.saves()) == (["SIGTERM 0", "SIGTERM 1"], 1)
        assert (job.doctor["result"], job.doctor["measured"]["grace"]) == ("pass", 30)


def test_sigterm_to_deepspeed_is_lost_and_to_its_child_saves(tmp_path):
    with training(tmp_path, DEEPSPEED) as job:
        (child,) = psutil.Process(job.launcher.pid).children()
        job.launcher.terminate()
        assert job.launcher.wait(20) == -signal.SIGTERM
        job.goes_on()
        assert (job.heard(), job.saves()) == ([], 0)
        assert job.doctor["result"] == "warn" and "pkill -TERM -P" in job.doctor["remedy"]
        child.terminate()
        job.ends()
        assert job.saves() == 1


@pytest.mark.parametrize(
    ("launcher", "number"),
    [
        (TORCHRUN, signal.SIGUSR1),
        (DEEPSPEED, signal.SIGUSR1),
        (ACCELERATE, signal.SIGUSR1),
        (f"{TORCHRUN} --signals-to-handle SIGINT", signal.SIGTERM),
    ],
)
def test_alone_a_signal_that_the_launcher_does_not_handle_kills_it(tmp_path, launcher, number):
    with training(tmp_path, launcher, world=1) as job:
        job.launcher.send_signal(number)
        assert job.launcher.wait(20) == -number
        job.goes_on()
        assert (job.heard(), job.saves()) == ([], 0)
        assert ("Add SIGTERM" in job.doctor["remedy"]) == (number == signal.SIGTERM)


def test_sigusr1_that_torchrun_handles_saves_but_ends_the_job(tmp_path):
    with training(tmp_path, f"{TORCHRUN} --signals-to-handle SIGTERM,SIGUSR1 --shutdown-timeout 8") as job:
        job.launcher.send_signal(signal.SIGUSR1)
        job.ends()
        assert (job.heard(), job.saves()) == (["SIGUSR1 0", "SIGUSR1 1"], 1)


@pytest.mark.parametrize(
    ("launcher", "variables", "grace", "saves"),
    [
        (TORCHRUN, {}, 30, 0),
        (f"{TORCHRUN} --shutdown-timeout 90", {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "2"}, 90, 1),
        (TORCHRUN, {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "2"}, 2, 0),
        (f"{ACCELERATE} --use_deepspeed", {"PET_SHUTDOWN_TIMEOUT": "90"}, 90, 1),
        (ACCELERATE, {"PET_SHUTDOWN_TIMEOUT": "90"}, 5, 0),
        (DEEPSPEED, {"PET_SHUTDOWN_TIMEOUT": "90"}, 30, 0),
    ],
)
def test_alone_a_step_of_35_s_is_saved_only_if_doctor_finds_more_grace(tmp_path, launcher, variables, grace, saves):
    with training(tmp_path, launcher, world=1, seconds_after_sigterm=35, **variables) as job:
        assert job.doctor["measured"]["grace"] == grace
        job.ranks[0].parent().terminate()
        job.ends(grace + 15)
        assert (job.heard(), job.saves()) == (["SIGTERM 0"], saves)


def test_doctor_under_the_deepspeed_launcher(tmp_path):
    with start(DEEPSPEED, 2, "--module", "accel_ckpt", "doctor", tmp_path, stdout=subprocess.PIPE) as launcher:
        report = launcher.communicate(timeout=240)[0]
    assert launcher.returncode == 0, report
    assert "2 ranks on gloo" in report and "SIGTERM to deepspeed alone does not reach the ranks" in report
    assert list(tmp_path.iterdir()) == []
