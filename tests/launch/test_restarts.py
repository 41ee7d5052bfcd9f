"""`accel-ckpt run --restarts`: with shell scripts, with real ranks, and with real launchers."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import psutil
import pytest

import accel_ckpt
from accel_ckpt.launch.hangs import HangClock
from accel_ckpt.launch.processes import is_alive
from accel_ckpt.launch.stacks import Stacks, likely_cause
from accel_ckpt.location import LocalPath
from accel_ckpt.store import journal
from tests.clusters.launches import free_port, until
from tests.launch import troubled
from tests.support.command import command
from tests.support.ranks import run_ranks
from tests.support.supervised import RUN, Node, supervised

WATCHED = ["--restarts", 1, "--hang-after", troubled.HANG_AFTER]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    found = {}

    def weights(backend="ddp"):
        if backend not in found:
            found[backend] = run_ranks(troubled.train, 2, tmp_path_factory.mktemp("stock") / "run", {}, backend)[0][0]
        return found[backend]

    return weights


def shell(script, folder, restarts=2):
    return Node([*RUN, "--restarts", restarts, "--", "sh", "-c", script], cwd=folder, start_new_session=True)


def is_gone(pid):
    with suppress(psutil.NoSuchProcess):
        return not is_alive(psutil.Process(int(pid)))
    return True


@pytest.fixture(autouse=True)
def importable_from_any_folder(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.getcwd(), prepend=os.pathsep)


def test_it_gives_up_with_the_commands_status_and_no_process_outlives_its_attempt(tmp_path):
    script = """
        for pid in $(cat left); do grep -qs '^State:.[^Z]' /proc/$pid/status && touch overlap; done
        setsid sh -c 'trap "" TERM; sleep 100' & echo $! >> left
        echo $ACCEL_CKPT_RESUME >> starts; exit 7
    """
    with shell(script, tmp_path) as node:
        assert node.status() == 7
    assert (tmp_path / "starts").read_text().split() == ["true"] * 3
    assert all(map(is_gone, (tmp_path / "left").read_text().split())) and not (tmp_path / "overlap").exists()
    assert "Giving up" in node.log


@pytest.mark.parametrize(
    ("ending", "status", "starts"), [("exit 0", 0, 1), ("kill -TERM $$", 143, 1), ("kill -KILL $$", 137, 2)]
)
def test_what_counts_as_a_failure(tmp_path, ending, status, starts):
    with shell(f"echo >> starts; {ending}", tmp_path, restarts=1) as node:
        assert node.status() == status
    assert len((tmp_path / "starts").read_text()) == starts


COUNTS_SIGNALS = """
import signal, sys, time
heard = []
for number in signal.SIGTERM, signal.SIGINT, signal.SIGUSR1:
    signal.signal(number, lambda number, _: (heard.append(number), print("heard", number, flush=True)))
print("up", flush=True)
while set(heard) <= {signal.SIGUSR1}:
    time.sleep(0.01)
time.sleep(0.6)
sys.exit(1)
"""


@pytest.mark.parametrize(
    ("send", "number"),
    [pytest.param(os.kill, signal.SIGTERM, marks=pytest.mark.wider), (os.killpg, signal.SIGINT)],
    ids=["to run", "to all"],
)
def test_a_signal_reaches_the_command_once_and_is_no_failure(send, number):
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    node = Node([*RUN, "--restarts", 2, "--", sys.executable, "-c", COUNTS_SIGNALS], start_new_session=True)
    signal.signal(signal.SIGINT, earlier)
    with node:
        until(lambda: "up" in node.log)
        os.kill(node.process.pid, signal.SIGUSR1)
        until(lambda: "heard" in node.log)
        send(node.process.pid, number)
        assert node.status() == 1
    lines = [line for line in node.log.splitlines() if line.startswith(("up", "heard"))]
    assert lines == ["up", f"heard {signal.SIGUSR1.value}", f"heard {number.value}"]


SLEEPER = "sh -c 'echo $$ > pid; exec sleep 100'"


@pytest.mark.parametrize(
    ("number", "script"),
    [
        (signal.SIGTERM, f"{SLEEPER}; true"),
        (signal.SIGTERM, f"({SLEEPER}; true); true"),
        (signal.SIGKILL, f"exec {SLEEPER}"),
    ],
    ids=["in a script", "in a script's script", "SIGKILL"],
)
def test_the_job_does_not_go_on_without_run(tmp_path, number, script):
    with shell(script, tmp_path) as node:
        until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
        node.process.send_signal(number)
        until(lambda: is_gone((tmp_path / "pid").read_text()), 20)


A_RANK = """
import os, signal, sys, time
from pathlib import Path
import psutil
from accel_ckpt import vitals
born = psutil.Process().create_time()
vitals.begin(Path(os.environ[vitals.FOLDER]), vitals.Vitals(os.getpid(), born, time.time(), 0))
"""


def as_a_rank(folder, code):
    """The command of a process that tells `run` what a rank would, without the seconds that torch's import takes."""
    (folder / "rank.py").write_text(A_RANK + code)
    return f"{sys.executable} -u rank.py"


SAVES_AT_SIGTERM = """
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
print("up")
assert signal.sigtimedwait([signal.SIGTERM], 30)
time.sleep(0.5)
print("saved")
"""


def test_sigterm_reaches_a_rank_below_two_shells_and_its_output_is_read_to_the_end(tmp_path):
    with shell(f"({as_a_rank(tmp_path, SAVES_AT_SIGTERM)}; touch next) | tee log", tmp_path) as node:
        until(lambda: "up" in node.log)
        node.process.terminate()
        assert node.status(20) == 143
    assert (tmp_path / "log").read_text().split() == ["up", "saved"] and not (tmp_path / "next").exists()


@pytest.mark.parametrize("kind", ["file", "pipe"])
def test_each_attempt_reads_the_same_input(tmp_path, kind):
    (tmp_path / "job.sh").write_text("echo >> starts; exit 3\n")
    line = f"{' '.join(RUN)} --restarts 2 -- sh"
    script = f"{line} < job.sh" if kind == "file" else f"exec {line} <<END\n$(cat job.sh)\nEND"
    assert subprocess.run(["sh", "-c", script], cwd=tmp_path, timeout=60).returncode == 3
    assert len((tmp_path / "starts").read_text()) == 3


def test_input_that_the_command_does_not_read_is_left_to_the_shell():
    script = f"printf 'a\\nb\\n' | while read word; do {' '.join(RUN)} --restarts 1 -- echo $word; done"
    assert subprocess.run(["sh", "-c", script], capture_output=True, timeout=60).stdout == b"a\nb\n"


@pytest.mark.parametrize(("after", "is_warned"), [("", True), (" again", False)], ids=["pipe", "own retry"])
def test_a_failure_that_the_commands_status_hides_is_named(tmp_path, after, is_warned):
    job = as_a_rank(tmp_path, "vitals.tell(has_raised=len(sys.argv) == 1); sys.exit(len(sys.argv) == 1)")
    with shell(f"{job} || {job}{after} | cat", tmp_path) as node:
        assert node.status() == 0
    assert ("pipefail" in node.log) == is_warned


SAVES_AND_FAILS = """
with open("starts", "a") as starts:
    count = starts.tell() + starts.write("x")
folder, step = ("second", 10 * count) if sys.argv[1] == "resumes" else (f"second-{count}", 10)
vitals.tell(saved_by="0", saved_in="first" if count == 1 else folder, saved_step=1000 if count == 1 else step)
sys.exit(count < 6)
"""


@pytest.mark.parametrize(("habit", "status", "starts"), [("resumes", 0, 6), ("starts anew", 1, 3)])
def test_a_second_training_makes_progress_with_fewer_steps_than_the_first(tmp_path, habit, status, starts):
    with shell(f"{as_a_rank(tmp_path, SAVES_AND_FAILS)} '{habit}'", tmp_path) as node:
        assert node.status() == status
    assert len((tmp_path / "starts").read_text()) == starts


@pytest.mark.parametrize(
    "flags", [["--hang-after", 5], ["--restarts", -1], ["--restarts", 1, "--hang-after", 0], ["--hang-after=nan"]]
)
def test_wrong_usage(flags):
    assert command("run", *flags, "--", "no such program").status == 2
    assert "no such program" not in command("run", *flags, "--", "no such program").text


TELLS_OF_A_STORE = """
import os, sys, time
from pathlib import Path
from accel_ckpt import vitals
vitals.begin(Path(os.environ[vitals.FOLDER]), vitals.Vitals(os.getpid(), 0, time.time(), 1, sys.argv[1]))
sys.exit(3)
"""


def test_a_node_comes_back_only_once_the_old_store_has_gone_though_a_new_one_has_its_port():
    with socket.create_server(("127.0.0.1", 0)) as store:
        store.settimeout(30)
        address = f"127.0.0.1:{store.getsockname()[1]}"
        with Node([*RUN, "--restarts", 1, "--", sys.executable, "-c", TELLS_OF_A_STORE, address]) as node:
            with store.accept()[0]:
                until(lambda: "Waiting for the node" in node.log)
                time.sleep(0.3)
                assert "Starting the command again" not in node.log
            assert node.status(30) == 3
    assert "Starting the command again" in node.log


def test_the_limit_is_learnt_from_gaps_that_ended_and_grows_after_a_restart_in_vain():
    clock = HangClock(None)

    def wait(seconds, is_watched=True):
        for _ in range(2 * seconds):
            clock.tick(0.5, False, is_watched)

    wait(5000, is_watched=False)
    clock.tick(5000, False, True)  # It was suspended.
    wait(599)
    assert (clock.limit, clock.has_run_out) == (600, False)
    wait(1)
    assert clock.has_run_out
    clock.begin_attempt(in_vain=1)
    assert (clock.limit, clock.has_run_out) == (1200, False)
    wait(700)
    clock.tick(0.5, True, True)
    clock.begin_attempt(in_vain=0)
    assert clock.limit == 3500


def test_the_odd_rank_is_named_where_all_wait_for_a_device():
    def rank(number, function):
        return Stacks(number, f'Thread 0x1 (most recent call first):\n  File "/train.py", line 3 in {function}\n')

    waiting = [rank(0, "log"), rank(1, "log")]
    assert likely_cause([*waiting, rank(2, "read")]) == "The likely cause is rank 2, in read (/train.py:3)."
    assert likely_cause(waiting).startswith("No rank here stands out.")
    assert "rank 2, which does not answer" in likely_cause([*waiting, Stacks(2, "")])


def failures(run):
    return [event["cause"] for event in journal.read(LocalPath(run)) if event["event"] == "failure"]


@pytest.mark.parametrize(
    "backend", ["ddp", pytest.param("zero3", marks=pytest.mark.wider), pytest.param("fsdp", marks=pytest.mark.wider)]
)
def test_a_kill_and_a_hang_end_in_an_unbroken_runs_weights(tmp_path, unbroken, backend):
    run = tmp_path / "run"
    with supervised(WATCHED, troubled.train, run, {5: "SIGKILL", 9: "hang"}, backend) as job:
        assert job.nodes[0].status() == 0  # One restart in a row is enough, as each attempt has saved.
    assert (job.starts, job.results) == (3, [(unbroken(backend), 4)] * 2)
    assert "The likely cause is rank 1, in wait_for_ever" in failures(run)[-1]
    assert accel_ckpt.status(run).attempts[0].cause == "rank 1 was killed, or crashed outside Python"
    stacks = (run / ".accel_ckpt.stacks.0").read_text()
    assert stacks.count("Stacks of rank") == stacks.count("in _inner_training_loop") == 2
    assert stacks.partition("\n\n")[2] in job.nodes[0].log


@pytest.mark.wider
def test_a_stopped_rank_is_a_hang(tmp_path):
    with supervised(["--restarts", 0, *WATCHED[2:]], troubled.train, tmp_path / "run", {2: "SIGSTOP"}) as job:
        assert job.nodes[0].status() == 1
    assert job.starts == 1 and "rank 1, which a signal or a debugger had stopped" in job.nodes[0].log
    assert job.nodes[0].log.count("in _inner_training_loop") == 2


def test_a_job_that_always_dies_at_one_step_is_given_up(tmp_path):
    with supervised(["--restarts", 1], troubled.train, tmp_path / "run", {5: "always SIGKILL"}) as job:
        assert job.nodes[0].status() == 1
    assert job.starts == 2


def test_a_diverged_save_ends_the_attempt_on_each_node(tmp_path, unbroken):
    with supervised(["--restarts", 1], troubled.train, tmp_path / "run", {6: "nan"}, nodes=2) as job:
        assert [node.status() for node in job.nodes] == [0, 0]
    assert (job.starts, job.results) == (2, [(unbroken(), 8)] * 2)
    assert all("The run has diverged" in node.log for node in job.nodes)


def test_an_autosave_counts_as_a_newer_checkpoint(tmp_path, unbroken):
    flags = ["--restarts", 1, "--autosave", tmp_path / "fast"]
    with supervised(flags, troubled.autosaving_often, tmp_path / "run", {7: "SIGKILL", 11: "SIGKILL"}) as job:
        assert job.nodes[0].status() == 0
    assert (job.starts, job.results[0][0]) == (3, unbroken())


def test_sigterm_to_a_rank_is_no_failure_though_the_launcher_says_so(tmp_path):
    with supervised(WATCHED, troubled.train, tmp_path / "run", {0: "SIGTERM"}, nodes=2) as job:
        assert [node.status() for node in job.nodes] == [1, 1]
    assert (job.starts, len(accel_ckpt.ls(tmp_path / "run")), failures(tmp_path / "run")) == (1, 1, [])


@pytest.mark.parametrize(
    "phases",
    [
        pytest.param("start end", marks=pytest.mark.wider),
        "evaluation",
        pytest.param("generation", marks=pytest.mark.wider),
        pytest.param("modules", marks=pytest.mark.wider),
        pytest.param("writing", marks=pytest.mark.wider),
    ],
    ids=lambda phases: phases,
)
def test_a_sound_job_is_not_killed_on_any_node(tmp_path, phases):
    with supervised(WATCHED, troubled.with_pauses, tmp_path / "run", phases, nodes=2) as job:
        assert [node.status() for node in job.nodes] == [0, 0]
    assert (job.starts, job.results) == (1, [4, 4])


@pytest.mark.parametrize("with_run", [pytest.param(True, marks=pytest.mark.wider), False], ids=["whole", "ranks"])
def test_a_suspended_job_is_not_killed(tmp_path, with_run):
    with supervised(WATCHED, troubled.with_pauses, tmp_path / "run", "suspension") as job:
        until(lambda: sum(bool(file.read_text()) for file in tmp_path.glob("pid *")) == 2)
        pids = [int(file.read_text()) for file in tmp_path.glob("pid *")] + [job.nodes[0].process.pid] * with_run
        for pid in pids[::-1]:
            os.kill(pid, signal.SIGSTOP)
        time.sleep(troubled.PAUSE)
        (tmp_path / "resumed").touch()
        for pid in pids:
            os.kill(pid, signal.SIGCONT)
        assert job.nodes[0].status() == 0
    assert (job.starts, job.results) == (1, [4, 4])


@pytest.mark.wider
@pytest.mark.parametrize(
    ("is_stuck", "background"),
    [
        (False, "false"),
        (False, "true"),
        (True, "false"),
        (True, "true"),
    ],
)
def test_a_closing_save_is_a_hang_only_if_it_stands_still(tmp_path, background, is_stuck):
    with supervised(
        [*WATCHED, "--background", background], troubled.with_a_slow_disk, tmp_path / "run", is_stuck
    ) as job:
        assert job.nodes[0].status() == 0
    assert job.starts == 1 + is_stuck and job.results[0] >= 5


@pytest.mark.wider
def test_a_script_with_its_own_loop(tmp_path):
    with supervised(WATCHED, troubled.own_loop, tmp_path / "run") as job:
        assert job.nodes[0].status() == 0
    assert (job.starts, job.results) == (2, [2, 2])
    assert "The likely cause is rank 0, in wait_for_ever" in job.nodes[0].log


def test_a_script_that_never_loads_is_warned_at_its_restart(tmp_path):
    with supervised(["--restarts", 1], troubled.never_loading, tmp_path / "run") as job:
        assert job.nodes[0].status() == 0
    [[warning], []] = job.results
    assert job.starts == 2 and "This restart has loaded no checkpoint" in warning


def test_a_resume_by_the_scripts_own_manager_counts_as_a_load(tmp_path):
    with supervised(["--restarts", 1], troubled.resuming_by_a_manager, tmp_path / "run") as job:
        assert job.nodes[0].status() == 0
    assert (job.starts, job.results) == (2, [[], []])


TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


@pytest.mark.wider
def test_launched_beside_torchruns_own_restarts(tmp_path, unbroken):
    launcher = [*TORCHRUN, "--standalone", "--nproc-per-node=2", "--max-restarts=1"]
    line = [*RUN, "--restarts", 1, "--hang-after", 5, "--", *launcher, troubled.__file__, tmp_path / "run"]
    with Node([*line, "5=SIGKILL", "9=hang"], env=os.environ | ON_LOOPBACK) as node:
        assert node.status(130) == 0
    # torchrun's own restart may fail, when gloo reads the old ranks' addresses from the store. Then ours follows.
    assert (node.log.count(f"{unbroken()} 4"), node.log.count("has made no progress")) == (2, 1)


@pytest.mark.wider
@pytest.mark.parametrize("rendezvous", ["static", "c10d"])
def test_launched_as_two_nodes(tmp_path, unbroken, rendezvous):
    port, nodes = free_port(), []
    with ExitStack() as stack:
        for number in range(2):
            launcher = [*TORCHRUN, "--nnodes=2", f"--rdzv-backend={rendezvous}", f"--rdzv-endpoint=127.0.0.1:{port}"]
            launcher.append(f"--node-rank={number}" if rendezvous == "static" else f"--rdzv-conf=is_host={1 - number}")
            line = [*RUN, "--restarts", 3, "--hang-after", 5, "--", *launcher, troubled.__file__, tmp_path / "run"]
            nodes.append(stack.enter_context(Node([*line, "5=SIGKILL", "9=hang"], env=os.environ | ON_LOOPBACK)))
        assert [node.status(130) for node in nodes] == [0, 0]
    assert [node.log.count(f"{unbroken()} 4") for node in nodes] == [1, 1]
    assert "The likely cause is rank 1, in wait_for_ever" in "".join(node.log for node in nodes)


@pytest.mark.wider
@pytest.mark.parametrize("backend", ["ddp", "zero3", "fsdp"])
def test_launched_as_two_nodes_of_which_one_loses_its_autosaves(tmp_path, unbroken, backend):
    port, run, nodes = free_port(), tmp_path / "run", []
    with ExitStack() as stack:
        for number in range(2):
            flags = ["--restarts", 3, "--keep-last", 1, "--autosave", tmp_path / f"node-{number}"]
            launcher = [*TORCHRUN, "--nnodes=2", f"--node-rank={number}", f"--rdzv-endpoint=127.0.0.1:{port}"]
            script = [troubled.__file__, run, f"backend={backend}", "7=reboot", "11=SIGKILL"]
            line = [*RUN, *flags, "--", *launcher, *script]
            nodes.append(stack.enter_context(Node(line, env=os.environ | ON_LOOPBACK)))
        assert [node.status(130) for node in nodes] == [0, 0]
    assert all(f"RESULT {unbroken(backend)}" in node.log for node in nodes)
    assert "None of them is there on every node" in nodes[0].log
    assert [attempt.first_step for attempt in accel_ckpt.status(run).attempts] == [0, 4, 10]
    assert [entry.name for entry in accel_ckpt.ls(run)] == ["checkpoint-12"]
    assert not list(tmp_path.glob("node-*/*"))
