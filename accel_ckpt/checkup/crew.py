"""Runs each check in a forked process on every rank, so that one which stalls, crashes or patches a library ends alone.

The processes that fork use no GPU and no process group. They only pass findings through the launcher's store.
"""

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
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

from torch._C._distributed_c10d import HashStore, PrefixStore, TCPStore
from torch.distributed.rendezvous import rendezvous

from accel_ckpt.checkup.findings import Finding
from accel_ckpt.errors import CheckpointError, describe_os_error
from accel_ckpt.store.remote.base import without_secrets

T = TypeVar("T")
PATIENCE_SECONDS = 120.0
"""For a check, and for the other ranks to start."""
_KNOCK_ON_SECONDS = 2.0
"""After a failure on one rank, the others have this long to end by themselves."""
_TICK = 0.1


class Crew:
    """The ranks of the launch. Until `join`, and once a rank is lost, this one works as if it were alone."""

    def __init__(self) -> None:
        self.rank, self.world = 0, 1
        self.loss: str | None = None
        self._store: Any = None
        self._prefix, self._round = "", 0
        self._signal: int | None = None

    def interrupt(self, number: int) -> None:
        """For a signal's handler: `run` then exits. An exception from the handler itself could be lost in a fork."""
        self._signal = number

    def _exit_if_interrupted(self) -> None:
        if self._signal:
            sys.exit(128 + self._signal)

    def join(self) -> None:
        started = (
            int(os.environ.get(name, 1)) for name in ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
        )
        if "WORLD_SIZE" not in os.environ and max(started) > 1:
            self.loss = "srun or mpirun has started ranks that know nothing of each other. Have it start torchrun"
        elif int(os.environ.get("WORLD_SIZE", 1)) > 1:
            try:
                store, rank, world = next(rendezvous("env://", timeout=timedelta(seconds=PATIENCE_SECONDS)))
                # torchrun's store outlives a restart, and its nodes may differ in their counts of restarts.
                self._prefix = f"accel_ckpt doctor/{(store.add('accel_ckpt doctor', 1) - 1) // world}"
            except (RuntimeError, ValueError) as error:
                self._lose(error)
            else:
                self._store, self.rank, self.world = store, rank, world

    def _lose(self, error: Exception) -> None:
        self.loss = str(error).partition("\n")[0]
        self._store, self.rank, self.world = None, 0, 1

    def _key(self, name: object) -> str:
        return f"{self._prefix}/{self._round}/{name}"

    def _ask(self, question: Callable[[Any], T]) -> T | None:
        try:
            return None if self._store is None else question(self._store)
        except RuntimeError as error:
            self._lose(error)
            return None

    def gather(self, own: T) -> list[T]:
        """Every rank's value, on every rank."""

        def exchange(store: Any) -> list[T]:
            keys = [self._key(rank) for rank in range(self.world)]
            store.set(keys[self.rank], pickle.dumps(own))
            # Another rank may have a whole check still to go.
            store.wait(keys, timedelta(seconds=PATIENCE_SECONDS + 5 * _KNOCK_ON_SECONDS))
            return list(map(pickle.loads, store.multi_get(keys)))

        values = self._ask(exchange) or [own]
        self._round += 1
        return values

    def leave(self) -> None:
        """Waits for all ranks. Rank 0 may host the store, so it goes last."""
        self.gather(None)
        self._ask(lambda store: store.set(self._key(self.rank), ""))
        if self.rank == 0:
            self._ask(lambda store: store.wait([self._key(rank) for rank in range(self.world)]))

    def store_of_check(self) -> Any:
        """In a check's process: a connection and keys of its own, for its process group."""
        if self._store is None:
            return HashStore()
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        return PrefixStore(self._key("group"), TCPStore(address, port, wait_for_workers=False))

    def run(self, work: Callable[[], Finding], remedy: str, is_joint: bool = False) -> list[Finding]:
        """Every rank's finding. `remedy` is for work that raises, dies or stalls.

        In work that `is_joint` the ranks wait for each other, so a failure on one stops the rest.
        """
        reading, writing = os.pipe()
        sys.stdout.flush()
        sys.stderr.flush()
        if not (child := os.fork()):
            self._work(work, remedy, writing)
        os.close(writing)
        try:
            finding = self._await(child, reading, remedy, is_joint)
            self._exit_if_interrupted()
            if finding.result == "fail" and is_joint:
                failures = self._ask(lambda store: store.add(self._key("failed"), 1)) or 1
                finding = replace(finding, is_knock_on=failures > 1)
            return self.gather(finding)  # The process stays until now, or its peers would lose their connections.
        finally:
            os.close(reading)
            os.kill(child, signal.SIGKILL)
            # One that is stuck in a dead mount cannot even be killed.
            (reaper := threading.Thread(target=os.waitpid, args=(child, 0), daemon=True)).start()
            reaper.join(5)

    def _await(self, child: int, pipe: int, remedy: str, is_joint: bool) -> Finding:
        end, has_peer_failed = time.monotonic() + PATIENCE_SECONDS, False
        while not select.select([pipe], [], [], _TICK)[0]:
            self._exit_if_interrupted()
            if is_joint and not has_peer_failed and self._ask(lambda store: store.check([self._key("failed")])):
                end, has_peer_failed = time.monotonic() + _KNOCK_ON_SECONDS, True
            if time.monotonic() > end:
                return Finding("fail", f"It did not end within {PATIENCE_SECONDS:g} s.", remedy)
        with open(pipe, "rb", closefd=False) as stream:
            if stream.peek(1):
                finding: Finding = pickle.load(stream)
                return finding
        ended = os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
        assert ended
        how = "with status" if ended.si_code == os.CLD_EXITED else "by signal"
        return Finding("fail", f"Its process ended {how} {ended.si_status}.", remedy)

    def _work(self, work: Callable[[], Finding], remedy: str, pipe: int) -> NoReturn:
        try:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.dup2(2, 1)
            sys.stdout = sys.stderr
            try:
                finding = work()
            except CheckpointError as error:
                finding = Finding("fail", without_secrets(error), remedy)
            except OSError as error:
                finding = Finding("fail", without_secrets(describe_os_error("use", "a file", error)), remedy)
            except Exception as error:
                print(without_secrets(traceback.format_exc()), flush=True)
                finding = Finding("fail", without_secrets(f"{type(error).__name__}: {error}")[:1000], remedy)
            os.write(pipe, pickle.dumps(finding))
            time.sleep(2 * PATIENCE_SECONDS)
        finally:
            os._exit(1)
