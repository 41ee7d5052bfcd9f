"""`accel-ckpt run --restarts`: starts the command again when it fails, hangs or diverges."""

import shlex
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from accel_ckpt.errors import CheckpointError
from accel_ckpt.launch.attempt import Attempt, Ending
from accel_ckpt.launch.hangs import HangClock
from accel_ckpt.launch.old_store import OldStore
from accel_ckpt.launch.processes import program_of
from accel_ckpt.launch.relay import Relay, relaying
from accel_ckpt.launch.run import environment_of_command
from accel_ckpt.launch.stdin import StandardInput
from accel_ckpt.store import disk, journal
from accel_ckpt.training.log import logger
from accel_ckpt.usage import watch_for_use
from accel_ckpt.vitals import FOLLOWS_A_SAVE, Vitals

_LONGEST_PAUSE_SECONDS = 60
_LONGEST_WAIT_SECONDS = 1800


def run_with_restarts(
    command: Sequence[str],
    flags: Mapping[str, str],
    environment: Mapping[str, str],
    restarts: int,
    hang_after: float | None,
) -> int:
    """Returns the last attempt's exit status."""
    variables = environment_of_command(flags, environment)
    program_of(command)
    variables |= watch_for_use()
    clock, furthest, in_a_row = HangClock(hang_after), dict[str, int](), 0
    standard_input = StandardInput()
    with relaying(command) as relay:
        while True:
            with tempfile.TemporaryDirectory(prefix="accel_ckpt-attempt-") as folder:
                attempt = Attempt(command, variables, Path(folder), clock)
                ending = attempt.follow(relay)
            if ending.failure:
                _record(ending, attempt)
            elif ending.status == 0 and not relay.stopped_by:
                _warn_of_a_hidden_failure(attempt.ranks.values())
            if relay.stopped_by or not ending.failure:
                return ending.status
            if _note_checkpoints(attempt.ranks.values(), furthest):
                in_a_row, variables[FOLLOWS_A_SAVE] = 0, "1"
            if in_a_row == restarts:
                logger.error(f"Giving up: `--restarts {restarts}` allows no more restarts without a new checkpoint.")
                return ending.status
            if attempt.store:
                _wait_until_gone(attempt.store, clock, relay)
            clock.begin_attempt(in_vain=in_a_row)
            _pause(min(2**in_a_row - 1, _LONGEST_PAUSE_SECONDS), relay)
            if relay.stopped_by:
                return 128 + relay.stopped_by
            standard_input.rewind()
            in_a_row += 1
            left = restarts - in_a_row
            logger.info(f"Starting the command again. Restarts left, unless it saves a new checkpoint: {left}.")


def _note_checkpoints(ranks: Iterable[Vitals], furthest: dict[str, int]) -> bool:
    """Returns whether any rank has saved a newer checkpoint. Saving the same step again is no progress.

    A second script counts its steps anew, so getting further in a known folder is progress too. A new folder alone is
    none, since a script may start over in one each time.
    """
    is_newer = False
    for rank in ranks:
        furthest.setdefault(rank.saved_by, 0)
        furthest.setdefault(rank.saved_in, rank.saved_step)
        for key in (rank.saved_by, rank.saved_in):
            if rank.saved_step > furthest[key]:
                furthest[key], is_newer = rank.saved_step, True
    return is_newer


def _warn_of_a_hidden_failure(ranks: Iterable[Vitals]) -> None:
    """The status still decides, since the script may mean to ignore that failure."""
    last = {rank.rank: rank for rank in sorted(ranks, key=lambda rank: rank.began)}
    if any(rank.has_raised for rank in last.values()):
        logger.warning(
            "A rank has raised an exception, but the command's status is 0, so it is not started again. "
            "If a pipe hides the rank's status, begin the shell script with `set -o pipefail`."
        )


def _record(ending: Ending, attempt: Attempt) -> None:
    ranks = attempt.ranks.values()
    if ending.stacks:
        with suppress(OSError):  # A terminal that has gone must not cost the restart.
            print(ending.stacks, file=sys.stderr, flush=True)
    logger.error(ending.failure)
    newest = max(ranks, key=lambda rank: (bool(rank.run), rank.began), default=None)
    if not (newest and newest.run and journal.may_be_kept_in(Path(newest.run))):
        return
    deaths = [
        journal.event("failure", time=moment, rank=rank, cause=f"rank {rank} was killed, or crashed outside Python")
        for rank, moment in attempt.killed_at.items()
    ]
    journal.write(Path(newest.run), [*deaths, journal.event("failure", cause=ending.failure)])
    logger.info(f"For the cause and the steps that were lost, run `accel-ckpt status {shlex.quote(newest.run)}`.")
    if ending.stacks:
        file = Path(newest.run, f".accel_ckpt.stacks.{min(rank.rank for rank in ranks)}")  # One for each node.
        try:
            disk.write_atomically(file, [f"{ending.failure}\n\n{ending.stacks}".encode()])
            logger.info(f"The stacks are also in {file}.")
        except (OSError, CheckpointError) as error:
            logger.warning(f"The stacks could not be written to {file}: {error}")


def _wait_until_gone(store: OldStore, clock: HangClock, relay: Relay) -> None:
    """Waits for the old store to go. Its node ends it at the latest when that node sees the job hang."""
    if not store.is_gone():
        logger.info(f"Waiting for the node at {store.address} to end its part of the last attempt.")
    _sleep(min(clock.limit, _LONGEST_WAIT_SECONDS) + _LONGEST_PAUSE_SECONDS, relay, until=store.is_gone)
    store.close()


def _pause(seconds: float, relay: Relay) -> None:
    """A storage or another node that has failed gets time to come back. Signals for the old command are dropped."""
    _sleep(seconds, relay)
    list(relay.missed_by_the_command())


def _sleep(seconds: float, relay: Relay, until: Callable[[], bool] = lambda: False) -> None:
    """A signal that stops the job ends it early."""
    end = time.monotonic() + seconds
    while not (until() or relay.stopped_by) and time.monotonic() < end:
        time.sleep(0.05)
