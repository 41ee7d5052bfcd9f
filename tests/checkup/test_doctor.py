"""`doctor` passes on a sound set-up, and each of its checks fails on one that is broken for it."""

import errno
import importlib
import json
import os
import re
import resource
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch

import accel_ckpt
from accel_ckpt.checkup import examination as checkup
from accel_ckpt.checkup import forecast, grace, stack, trials
from accel_ckpt.checkup.findings import Finding
from accel_ckpt.checkup.ranks import Ranks
from accel_ckpt.location import LocalPath
from accel_ckpt.training.cluster import link, nodes
from tests.support.command import command
from tests.support.ranks import run_ranks
from tests.support.servers import s3_server


@contextmanager
def in_this_process(*request):
    ranks = Ranks()
    ranks.join()
    yield checkup.examine(ranks, *request)
    ranks.leave()


@contextmanager
def with_steps(steps):
    """The checks are forked from this process, so that they meet the faults that a test has set up in it."""
    with (
        mock.patch.object(checkup, "STEPS", steps),
        mock.patch("accel_ckpt.checkup.command._in_a_new_process", in_this_process),
    ):
        yield


def only(*names):
    return with_steps([step for step in checkup.STEPS if step.name in names])


def examine(folder, *names, **options):
    """The named checks, by the public function."""
    with only(*names):
        return {check.name: check for check in accel_ckpt.doctor(folder, **options).checks}


def expect(check, result, *words):
    assert check.result == result, check
    assert all(word in f"{check.detail} {check.remedy}" for word in words), check
    assert bool(check.remedy) == (result != "pass")


def on_rank(rank, patch):
    return patch if os.environ["RANK"] == str(rank) else mock.patch.dict({})


@contextmanager
def files_up_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_FSIZE, before)


def whole_command(top):
    os.environ["TORCHELASTIC_RUN_ID"] = "test"
    with with_steps(checkup.STEPS):
        return command("doctor", top / "new" / "runs", "--mirror", top / "mirror", "--params", "1M", "--json")


def test_a_sound_set_up_passes_and_nothing_is_left(tmp_path):
    first, second = run_ranks(whole_command, 2, tmp_path)
    checks = {check["name"]: check for check in json.loads(first.out)["checks"]}
    assert (first.status, second.status, second.out) == (0, 0, ""), first.out
    assert {name for name in checks if checks[name]["result"] == "skip"} == {"FSDP1", "device memory"}
    assert {name for name in checks if checks[name]["result"] == "warn"} <= {"throughput", "network"}  # A busy machine.
    assert len(checks) == 21
    assert checks["network"]["detail"].startswith("2 ranks on gloo")
    assert "over this job's 2 ranks, each has 6.0 MB" in checks["forecast: stall"]["detail"]
    assert list(tmp_path.iterdir()) == []


def broken_machine(top):
    import transformers

    del os.environ["WORLD_SIZE"], os.environ["RANK"], os.environ["LOCAL_RANK"], os.environ["MASTER_ADDR"]
    real = metadata.version
    for release, result, words in (("1.5.2", "fail", "'accelerate>=1.6'"), ("9.0", "warn", "Not tested")):
        with mock.patch.object(metadata, "version", lambda name, r=release: r if name == "accelerate" else real(name)):
            expect(examine(top, "versions")["versions"], result, words)
    with mock.patch.object(transformers.Trainer, "_save_rng_state", None):
        expect(examine(top, "private names")["private names"], "fail", "Trainer._save_rng_state")
    with mock.patch("psutil.virtual_memory", lambda: mock.Mock(available=10**8)):
        expect(examine(top, "memory")["memory"], "fail", "100.0 MB", "memory limit")
    with mock.patch.dict(sys.modules, deepspeed=None):
        checks = examine(top, "versions", "ZeRO-3", "conversion", "folder")
        expect(checks["ZeRO-3"], "skip", "not installed")
        expect(checks["conversion"], "pass", "FSDP2")
        assert "deepspeed" not in checks["versions"].detail
    with mock.patch("os.link", side_effect=OSError(errno.EPERM, "no links")):
        expect(examine(top, "folder")["folder"], "warn", "cannot link")
    with files_up_to(1 << 20):
        expect(examine(top, "folder", "throughput")["throughput"], "fail", "File too large")
    with mock.patch("shutil.rmtree"):
        expect(examine(top / "kept", "folder")["clean-up"], "fail", "could not be removed")

    (top / "file").touch()
    with only("versions", "folder", "DDP"):
        outcome = command("doctor", top / "file" / "runs")
    assert outcome.status == 1
    assert re.findall(r"^(\w+) +(\w+)", outcome.out, re.MULTILINE)[:3] == [
        ("pass", "versions"),
        ("fail", "folder"),
        ("skip", "DDP"),
    ]
    assert sorted(path.name for path in top.iterdir()) == ["file", "kept"]


def test_faults_of_one_machine(tmp_path):
    run_ranks(broken_machine, 1, tmp_path, deadline=40)


def broken_library(top):
    from accel_ckpt.commands import convert

    del os.environ["WORLD_SIZE"]
    names = ("DDP", "ZeRO-2", "ZeRO-3", "FSDP2")
    with mock.patch.object(torch, "set_rng_state"):  # The load seems to work, but the run goes another way.
        checks = examine(top, *names)
    for name in names:
        expect(checks[name], "fail", "the losses after a reload")
    real = convert.convert
    with mock.patch.object(convert, "convert", lambda *paths: real(*paths, dtype="bfloat16")):
        expect(examine(top, "conversion")["conversion"], "fail", "`convert`", "differ from the live weights")
    assert list(top.iterdir()) == []


def test_a_wrong_reload_or_conversion(tmp_path):
    run_ranks(broken_library, 1, tmp_path, deadline=40)


@contextmanager
def on_a_machine_that_sees_no_new_files():
    exists = os.path.exists
    with (
        mock.patch("socket.gethostname", lambda: "another"),
        mock.patch.object(LocalPath, "names", lambda _: []),
        mock.patch("os.path.exists", lambda path: "probe" not in str(path) and exists(path)),
    ):
        yield


def broken_cluster(top):
    rank = int(os.environ["RANK"])
    keeps_the_store = next(torch.distributed.rendezvous("env://"))
    with on_rank(1, mock.patch("platform.python_version", lambda: "3.99")):
        expect(examine(top, "versions")["versions"], "fail", "Rank 1 has Python 3.99")
    with on_rank(1, mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="absent0")):
        checks = examine(top, "network", "folder", "DDP")
    expect(checks["network"], "fail", "Rank 1", "absent0", "GLOO_SOCKET_IFNAME")
    expect(checks["folder"], "pass")
    expect(checks["DDP"], "skip", "network")
    with mock.patch.object(nodes, "PATIENCE_SECONDS", 0.1):
        expect(examine(top / f"disk{rank}", "folder", "shared folder")["shared folder"], "warn", "2 nodes", "mirror=")
        with on_rank(1, on_a_machine_that_sees_no_new_files()):
            expect(examine(top, "shared folder")["shared folder"], "fail", "disagree")
    unpack = link.Link.unpack
    with on_rank(1, mock.patch.object(link.Link, "unpack", lambda *given: garbled(unpack(*given)))):
        expect(examine(top, "network")["network"], "fail", "came back changed")

    def on_second(fault):
        return lambda site: fault() if site.ranks.rank else Finding("pass", "")

    faults = {
        "stalls": lambda: time.sleep(100),
        "crashes": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "raises": lambda: 1 / 0,
        "prints": lambda: print("noise") or Finding("pass", ""),
    }
    steps = [checkup.Step(name, on_second(fault), "Mend it.") for name, fault in faults.items()]
    with with_steps(steps), mock.patch("accel_ckpt.checkup.ranks.TIMEOUT_SECONDS", 2):
        outcome = command("doctor", top, "--json")
    del keeps_the_store
    return outcome


def garbled(message):
    if isinstance(message, list) and isinstance(getattr(message[0], "outcome", None), bytes):
        return [answer._replace(outcome=answer.outcome[::-1]) for answer in message]
    return message


@pytest.mark.wider
def test_faults_of_one_rank_are_named_and_hide_nothing(tmp_path):
    first, second = run_ranks(broken_cluster, 2, tmp_path, deadline=40)
    assert (first.status, second.status) == (1, 1)
    assert [(check["result"], check["detail"]) for check in json.loads(first.out)["checks"][:4]] == [
        ("fail", "Rank 1: It did not end within 2 s."),
        ("fail", "Rank 1: Its process ended by signal 9."),
        ("fail", "Rank 1: ZeroDivisionError: division by zero"),
        ("pass", ""),
    ]
    assert list(tmp_path.iterdir()) == []


def missing_peer(top):
    os.environ["WORLD_SIZE"] = "2"
    with mock.patch("accel_ckpt.checkup.ranks.TIMEOUT_SECONDS", 1):
        checks = examine(top, "versions")
    expect(checks["launch"], "fail", "went on alone")
    expect(checks["versions"], "pass")


def test_a_missing_rank_is_a_failure(tmp_path):
    run_ranks(missing_peer, 1, tmp_path, deadline=40)
    assert list(tmp_path.iterdir()) == []


CALLER = """
import os, signal, sys, torch, accel_ckpt
signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
torch.cuda.is_available()
accel_ckpt.doctor(sys.argv[1])
"""
SPY = """
import os, sys

def note(what):
    with open(os.environ["NOTES"], "a") as file:
        print(os.getpid(), what, file=file)

def on_import(event, details):
    if event == "import" and details[0] in ("accelerate", "deepspeed", "transformers"):
        note("asks")  # Any of them may.
    cuda = sys.modules.get("torch.cuda")
    if event == "import" and hasattr(cuda, "device_count") and not hasattr(cuda, "is_spied"):
        cuda.is_spied = True
        for name in ("is_available", "device_count", "_lazy_init"):
            setattr(cuda, name, lambda real=getattr(cuda, name): note("asks") or real())

sys.addaudithook(on_import)
os.register_at_fork(before=lambda: note("forks"))
"""


@pytest.mark.parametrize(
    "ending",
    [
        "terminated",
        pytest.param("killed", marks=pytest.mark.wider),
        pytest.param("loses its process", marks=pytest.mark.wider),
    ],
)
def test_no_process_that_asked_for_cuda_forks_and_a_stop_leaves_nothing(tmp_path, ending):
    (tmp_path / "sitecustomize.py").write_text(SPY)
    paths = os.pathsep.join([str(tmp_path), str(Path(accel_ckpt.__file__).parents[1])])
    environment = os.environ | {"PYTHONPATH": paths, "NOTES": str(tmp_path / "notes")}
    line = [sys.executable, "-c", CALLER, tmp_path / "runs"]
    last = "folder" if ending == "terminated" else "versions"
    with subprocess.Popen(line, env=environment, stderr=subprocess.PIPE, text=True) as caller:
        assert any(f"Checking: {last}" in printed for printed in caller.stderr)
        (process,) = psutil.Process(caller.pid).children()
        if ending == "terminated":
            assert "Checking: shared folder" in next(filter(lambda printed: "Checking" in printed, caller.stderr))
            assert (tmp_path / "runs").exists()
            caller.terminate()
        elif ending == "killed":
            caller.kill()
        else:
            process.terminate()
        rest = caller.communicate(timeout=60)[1]
    assert caller.returncode == {"terminated": 143, "killed": -9, "loses its process": 1}[ending]
    assert ("ended with status 143 and no report" in rest) == (ending == "loses its process")
    assert "Checking: mirror" not in rest and not (tmp_path / "runs").exists()
    notes = set((tmp_path / "notes").read_text().splitlines())
    assert {f"{caller.pid} asks", f"{process.pid} forks"} <= notes
    assert not {f"{caller.pid} forks", f"{process.pid} asks"} & notes


def round_trips(top, environment):
    os.environ.update(environment)
    importlib.import_module("s3fs")  # Once, and not in each check's process.
    expect(examine(top, "mirror", mirror="s3://doctor/runs")["mirror"], "pass")
    expect(examine(top, "mirror", mirror="s3://absent/runs")["mirror"], "fail", "Create the bucket")


@pytest.mark.wider
def test_the_mirror_in_a_bucket(tmp_path):
    import boto3

    with s3_server() as environment, mock.patch.dict(os.environ, environment):
        (client := boto3.Session().client("s3")).create_bucket(Bucket="doctor")
        client.put_object(Bucket="doctor", Key="runs/theirs", Body=b"")
        run_ranks(round_trips, 1, tmp_path, environment, deadline=40)
        assert [item["Key"] for item in client.list_objects_v2(Bucket="doctor")["Contents"]] == ["runs/theirs"]


def notice(option):
    return {"SLURM_JOB_ID": "7", "SBATCH_SIGNAL": option, "PATH": ""}


@pytest.mark.needs("torch", "2.13", "its torchrun has no shutdown timeout to set")
def test_the_grace_is_the_shortest_that_is_visible(tmp_path):
    scontrol = tmp_path / "scontrol"
    scontrol.write_text('#!/bin/sh\n[ $1 = show ] && echo "KillWait   = 20 sec" || echo "#SBATCH --signal=B:USR1@300"')
    scontrol.chmod(0o755)
    torchrun, slurm = {"TORCHELASTIC_RUN_ID": "1"}, {"SLURM_JOB_ID": "7", "PATH": str(tmp_path)}
    for environment, result, words in [
        ({}, "skip", "No launcher"),
        (torchrun, "pass", "torchrun 30 s"),
        (torchrun | {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "3"}, "fail", "3 s from SIGTERM"),
        (torchrun | slurm, "warn", "KillWait (--signal=B:USR1@300 gives notice of the time limit) 20 s"),
        ({"KUBERNETES_SERVICE_HOST": "127.0.0.1"}, "pass", "assumed) 30 s"),
        (torchrun | {"PET_SHUTDOWN_TIMEOUT": "20", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "3"}, "warn", "torchrun 20 s"),
        (torchrun | {"TORCHELASTIC_SIGNALS_TO_HANDLE": "SIGUSR1"}, "warn", "Add SIGTERM"),
        (torchrun | notice("USR1@300"), "warn", "without a save"),
        (torchrun | notice("R:10"), "warn", "without a save"),
        (torchrun | notice("USR1@300") | {"TORCHELASTIC_SIGNALS_TO_HANDLE": "SIGTERM,SIGUSR1"}, "pass", "30 s"),
        (torchrun | notice("SIGTERM@300"), "pass", "30 s"),
        (notice("USR1@300"), "pass", "30 s"),
        (notice("USR2@300"), "warn", "without a save"),
    ]:
        with mock.patch.dict(os.environ, environment, clear=True):
            expect(grace.grace(), result, words)


@pytest.mark.parametrize(
    ("change", "name", "result", "words"),
    [
        # 70B on 8 ranks: 105 GB each, copied in 5 s and written in 10 s; 140 GB of bf16 weights take 13.3 s.
        ({}, "stall", "pass", "for 15.0 s, and 13.3 s more for a bf16 unsharded copy; with background=True, for 5.0 s"),
        ({"copy_rate": 1e9}, "stall", "warn", "for 105.0 s"),
        ({}, "host memory", "pass", "105.0 GB for each rank"),
        ({"memory": 100e9}, "host memory", "warn", "Saves will block"),
        ({}, "disk", "pass", "takes 980.0 GB"),
        ({"free": 1.5e12}, "disk", "fail", "room for 1."),
        ({}, "grace", "pass", "15.0 s of the 40 s"),
        ({"grace": 20}, "grace", "warn", "of the 20 s"),
        ({"write_rate": 1e9}, "grace", "fail", "110.0 s"),
    ],
)
def test_the_forecast_goes_by_the_worst_rank(change, name, result, words):
    rank = {"copy_rate": 21e9, "write_rate": 10.5e9, "memory": 200e9, "free": 5e12, "sharers": 8, "grace": 40}
    findings = dict(forecast.forecast(forecast.parse_count("70B"), [*[rank] * 7, rank | change]))
    expect(findings[f"forecast: {name}"], result, words)
    assert {finding.result for _, finding in forecast.forecast(1, [rank, {}])} == {"skip"}


def test_a_peak_of_device_memory():
    expect(trials.device_memory([{"peak DDP": 0}, {"peak DDP": 2000}]), "pass", "DDP 2.0 kB")
    expect(trials.device_memory([{"peak DDP": 0}, {"peak FSDP2": 10**9}]), "fail", "FSDP2 1.0 GB")


@pytest.mark.parametrize("wrong", [["d", "--params", "many"], ["s3://bucket"], ["d", "--mirror", "http://127.0.0.1/"]])
def test_wrong_usage(wrong):
    outcome = command("doctor", *wrong)
    assert (outcome.status, outcome.out) == (2, "")


def test_the_tested_versions_are_those_of_the_requirements():
    for end, file in enumerate(("requirements-oldest.txt", "requirements.txt")):
        pins = dict(re.findall(r"^([\w-]+)==(\S+)", (Path(__file__).parents[2] / file).read_text(), re.MULTILINE))
        assert all(f"{pins[name]}.".startswith(f"{ends[end]}.") for name, ends in stack.TESTED.items())
