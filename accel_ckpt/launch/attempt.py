"""One start of the command under `run --restarts`, followed until it ends, hangs or diverges."""

import ctypes
import signal
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from accel_ckpt import vitals
from accel_ckpt.launch import stacks
from accel_ckpt.launch.hangs import HangClock
from accel_ckpt.launch.old_store import OldStore
from accel_ckpt.launch.processes import Family, is_alive, leads_to_any, through_a_shell
from accel_ckpt.launch.relay import STOPPING, Relay

_POLL_SECONDS = 0.1
_PR_SET_PDEATHSIG = 1
_ASKED_TO_STOP = (128 + signal.SIGTERM, 128 + signal.SIGINT)


@dataclass(frozen=True)
class Ending:
    status: int
    failure: str = ""
    """The cause, in sentences. Empty if the command has finished, or was asked to stop."""
    stacks: str = ""


class Attempt:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str], folder: Path, clock: HangClock) -> None:
        self._folder, self._clock = folder, clock
        self.ranks: dict[int, vitals.Vitals] = {}
        """By process id, also those that have ended."""
        self._processes: dict[int, psutil.Process] = {}
        self._last_seen_alive: dict[int, float] = {}
        self.killed_at: dict[int, float] = {}
        """By rank, when it died in mid-training without an exception."""
        self._was_signalled_alone = False
        self._terminated: set[psutil.Process] = set()
        self.store: OldStore | None = None
        variables = {**environment, vitals.FOLDER: str(folder), vitals.LEAST_LIMIT: str(clock.least_limit)}
        # If this process is killed, the job saves and ends.
        end_with_us = partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, int(signal.SIGTERM))
        self._command = psutil.Popen(through_a_shell(command), env=variables, close_fds=False, preexec_fn=end_with_us)
        self._family = Family(self._command, vitals.FOLDER, str(folder))

    def follow(self, relay: Relay) -> Ending:
        """After a failure, all its processes are gone."""
        ending, looked = None, time.monotonic()
        while ending is None:
            time.sleep(_POLL_SECONDS)
            self._pass_on(relay)
            status = self._command.poll()
            has_moved = self._read_vitals()
            self._note_deaths()
            before, looked = looked, time.monotonic()
            self._clock.tick(looked - before, has_moved, self._is_watched())
            ending = self._judge(status, is_asked_to_stop=relay.stopped_by is not None)
        if ending.failure:
            self._family.kill()
        elif relay.stopped_by:
            self._let_the_ranks_end(relay)
        return ending

    def _pass_on(self, relay: Relay) -> None:
        for number in relay.missed_by_the_command():
            self._was_signalled_alone |= number in STOPPING
            for process in self._heads():
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(number)

    def _heads(self) -> list[psutil.Process]:
        """The command, or the processes that it has left behind, without their children."""
        if self._command.returncode is None:
            return [self._command]
        left, heads = self._family.alive(), []
        for process in left:
            with suppress(psutil.NoSuchProcess):
                if process.parent() not in left:
                    heads.append(process)
        return heads

    def _read_vitals(self) -> bool:
        """Returns whether any rank has made progress."""
        has_moved = False
        for rank in vitals.read(self._folder):
            if rank.pid in self.ranks:
                has_moved |= rank.progress != self.ranks[rank.pid].progress
            else:
                self._find_process(rank)
            self.ranks[rank.pid] = rank
            if rank.store and self.store is None:
                self.store = OldStore(rank.store)
        return has_moved

    def _find_process(self, rank: vitals.Vitals) -> None:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(rank.pid)
            if abs(process.create_time() - rank.born) < 2:  # The time of the boot is known to a second.
                self._processes[rank.pid] = process
                self._family.known.append(process)

    def _note_deaths(self) -> None:
        """The survivors only raise that they have lost a connection, which would hide the cause."""
        now = time.time()
        before, self._last_seen_alive = self._last_seen_alive, {process.pid: now for process in self._live_ranks()}
        if ended := before.keys() - self._last_seen_alive.keys():
            for rank in vitals.read(self._folder):
                if rank.pid in ended and rank.is_watched and not rank.has_raised:
                    self.killed_at[rank.rank] = before[rank.pid]

    def _live_ranks(self) -> list[psutil.Process]:
        return [process for process in self._processes.values() if is_alive(process)]

    def _is_watched(self) -> bool:
        """If all its ranks are stopped, the job has been suspended."""
        watched = [process for process in self._live_ranks() if self.ranks[process.pid].is_watched]
        return not all(map(stacks.is_stopped, watched))

    def _judge(self, code: int | None, is_asked_to_stop: bool) -> Ending | None:
        status = 128 - code if code and code < 0 else code
        is_asked_to_stop |= status in _ASKED_TO_STOP or self._have_ranks_stopped()
        if status is not None and is_asked_to_stop:
            return Ending(status)
        if not is_asked_to_stop and (diverged := max((rank.diverged for rank in self.ranks.values()), default="")):
            return Ending(1, f"The run has diverged: {diverged} holds NaN or Inf.")
        if status is None:
            return self._describe_hang() if self._clock.has_run_out else None
        if code and code < 0:
            return Ending(status, f"The command was ended by signal {-code} ({signal.strsignal(-code)}).")
        return Ending(status, f"The command failed with status {status}." if status else "")

    def _have_ranks_stopped(self) -> bool:
        """A launcher reports that as a failure. It may also have started new ranks since, as when a node joins."""
        ranks = self.ranks.values()
        return bool(ranks) and max(rank.stopped for rank in ranks) > max(rank.began for rank in ranks)

    def _describe_hang(self) -> Ending:
        taken = [
            stacks.take(self.ranks[process.pid].rank, process, vitals.stacks_file(self._folder, process.pid))
            for process in sorted(self._live_ranks(), key=stacks.is_stopped)
            if self.ranks[process.pid].is_watched
        ]
        taken.sort(key=lambda each: each.rank)
        cause = f"The job has made no progress for {self._clock.limit:g} s. {stacks.likely_cause(taken)}"
        return Ending(1, cause, "\n".join(f"Stacks of rank {each.rank}:\n{each.text}" for each in taken))

    def _let_the_ranks_end(self, relay: Relay) -> None:
        """A shell script or the `deepspeed` command ends at a signal without passing it on, or waiting for the save.

        So may a script that it has started. Processes beside the ranks come last, since `tee` takes their output.
        """
        deadline = time.monotonic() + self._clock.limit
        while (ranks := self._live_ranks()) and time.monotonic() < deadline:
            self._terminate_once([head for head in self._heads() if leads_to_any(head, ranks)])
            time.sleep(_POLL_SECONDS)
            self._pass_on(relay)
            if self._read_vitals():
                deadline = time.monotonic() + self._clock.limit
        while self._terminate_once(self._heads()):
            time.sleep(_POLL_SECONDS)

    def _terminate_once(self, processes: list[psutil.Process]) -> bool:
        """Returns whether any had yet to get the signal."""
        if not self._was_signalled_alone:
            return False
        due = set(processes) - self._terminated
        self._terminated |= due
        for process in due:
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        return bool(due)
