"""Runs each check in a forked process, so that one which stalls, crashes or patches a library affects no other."""

import os
import pickle
import select
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn

from accel_ckpt.checkup.findings import Finding
from accel_ckpt.checkup.ranks import Ranks
from accel_ckpt.errors import CheckpointError, describe_os_error
from accel_ckpt.store.remote.base import without_secrets

_AFTER_A_FAILURE_SECONDS = 2.0
"""After a joint check has failed on one rank, the others have this long to end by themselves."""
_POLL_SECONDS = 0.1


def run_check(ranks: Ranks, work: Callable[[], Finding], remedy: str, is_joint: bool = False) -> list[Finding]:
    """Runs `work` on every rank, and returns all their findings. `remedy` is for work that raises, dies or stalls.

    In work that `is_joint` the ranks wait for each other, so a failure on one stops the rest.
    """
    reading, writing = os.pipe()
    sys.stdout.flush()
    sys.stderr.flush()
    child = os.fork()
    if child == 0:
        _run_in_child(work, remedy, writing, 2 * ranks.timeout)
    os.close(writing)
    try:
        finding = _wait_for(ranks, child, reading, remedy, is_joint)
        ranks.exit_if_interrupted()
        if finding.result == "fail" and is_joint:
            finding = replace(finding, is_knock_on=ranks.count_failure() > 1)
        return ranks.gather(finding)  # The child lives until now, or its peers would lose their connections.
    finally:
        os.close(reading)
        os.kill(child, signal.SIGKILL)
        # A process that is stuck in a dead mount cannot even be killed, so this wait has a limit.
        reaper = threading.Thread(target=os.waitpid, args=(child, 0), daemon=True)
        reaper.start()
        reaper.join(5)


def _wait_for(ranks: Ranks, child: int, pipe: int, remedy: str, is_joint: bool) -> Finding:
    deadline = time.monotonic() + ranks.timeout
    has_peer_failed = False
    while not select.select([pipe], [], [], _POLL_SECONDS)[0]:
        ranks.exit_if_interrupted()
        if is_joint and not has_peer_failed and ranks.has_any_failed():
            has_peer_failed = True
            deadline = time.monotonic() + _AFTER_A_FAILURE_SECONDS
        if time.monotonic() > deadline:
            return Finding("fail", f"It did not end within {ranks.timeout:g} s.", remedy)
    with open(pipe, "rb", closefd=False) as stream:
        if stream.peek(1):
            finding: Finding = pickle.load(stream)
            return finding
    ended = os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
    assert ended
    how = "with status" if ended.si_code == os.CLD_EXITED else "by signal"
    return Finding("fail", f"Its process ended {how} {ended.si_status}.", remedy)


def _run_in_child(work: Callable[[], Finding], remedy: str, pipe: int, linger_seconds: float) -> NoReturn:
    """Sends its finding through the pipe, and then waits for the parent to kill it."""
    try:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.dup2(2, 1)
        sys.stdout = sys.stderr
        os.write(pipe, pickle.dumps(_finding_of(work, remedy)))
        time.sleep(linger_seconds)
    finally:
        os._exit(1)


def _finding_of(work: Callable[[], Finding], remedy: str) -> Finding:
    try:
        return work()
    except CheckpointError as error:
        return Finding("fail", without_secrets(error), remedy)
    except OSError as error:
        return Finding("fail", without_secrets(describe_os_error("use", "a file", error)), remedy)
    except Exception as error:
        print(without_secrets(traceback.format_exc()), flush=True)
        return Finding("fail", without_secrets(f"{type(error).__name__}: {error}")[:1000], remedy)
