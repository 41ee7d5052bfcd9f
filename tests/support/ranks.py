"""Runs a function on real ranks, each a new process, within a deadline."""

import faulthandler
import logging
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

PRINT_STACKS = signal.SIGURG
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.support.preload"])


class RanksFailed(AssertionError):
    """A rank raised or died. `exit_codes` says how each one ended."""

    def __init__(self, report, exit_codes):
        super().__init__(f"exit codes {exit_codes}\n{report}")
        self.exit_codes = exit_codes


def run_ranks(function, world, *args, deadline=120, grace=0.0, **kwargs):
    """Returns each rank's result. Like a launcher, kills the others `grace` seconds after one fails."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, str(rank)) for rank in range(world)]
        processes = [
            _context.Process(target=_rank_main, args=(function, args, kwargs, rank, world, port, outputs[rank]))
            for rank in range(world)
        ]
        for process in processes:
            process.start()
        timed_out = _supervise(processes, deadline, grace)
        report = "".join(
            f"--- rank {log.stem}\n{log.read_text()[-6000:]}" for log in sorted(Path(folder).glob("*.log"))
        )
        if timed_out:
            raise TimeoutError(f"the ranks were still running after {deadline} s\n{report}")
        exit_codes = [process.exitcode for process in processes]
        if any(exit_codes):
            raise RanksFailed(report, exit_codes)
        return [pickle.loads(output.read_bytes()) for output in outputs]


def _supervise(processes, deadline, grace):
    end, failed = time.monotonic() + deadline, False
    while (running := [process for process in processes if process.is_alive()]) and time.monotonic() < end:
        wait([process.sentinel for process in running], timeout=0.1)
        if not failed and any(process.exitcode for process in processes):
            end, failed = time.monotonic() + grace, True
    if running and not failed:
        for process in running:
            os.kill(process.pid, PRINT_STACKS)
        time.sleep(0.3)
    for process in processes:
        try:
            os.killpg(process.pid, signal.SIGKILL)  # The rank's own group, which holds its loader workers.
        except ProcessLookupError:
            process.kill()
        process.join()
    return bool(running) and not failed


def _rank_main(function, args, kwargs, rank, world, port, output):
    os.setpgid(0, 0)
    log = os.open(output.with_suffix(".log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.register(PRINT_STACKS, 2)
    multiprocessing.set_start_method("fork", force=True)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    logging.getLogger("accel_ckpt").addHandler(_Recorder())
    status = 0
    try:
        output.write_bytes(pickle.dumps(function(*args, **kwargs)))
        _wait_for_peers(output, world)
    except SystemExit as stop:
        status = stop.code
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # Tearing down gloo and DeepSpeed takes longer than most scenarios.


def _wait_for_peers(output, world):
    """Rank 0 hosts the key-value store, so it must not leave first."""
    while not all((output.parent / str(rank)).exists() for rank in range(world)):
        time.sleep(0.005)


logged = []
"""What the library has logged in this rank."""


class _Recorder(logging.Handler):
    def emit(self, record):
        logged.append(f"{record.levelname}: {record.getMessage()}")
        print(logged[-1], file=sys.stderr)
