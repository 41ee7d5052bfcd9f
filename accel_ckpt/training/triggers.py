"""When to save. Asked at accumulation boundaries, by all ranks, and answered alike."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from accel_ckpt.store.run_folder import SAVE_FILE
from accel_ckpt.training.cluster.ranks import Cluster
from accel_ckpt.training.config import Config
from accel_ckpt.training.log import logger
from accel_ckpt.training.preemption import Preemption

_MOST_IDLE_CALLS = 200
_STANDS_STILL = (
    f"save_if_due has seen no optimizer step in {_MOST_IDLE_CALLS} calls, and saves only after one, also on SIGTERM. "
    "Unless gradients are still being accumulated, pass the optimizer that steps to accelerator.prepare."
)


class Triggers:
    def __init__(
        self,
        cluster: Cluster,
        preemption: Preemption,
        config: Config,
        wants_autosave: Callable[[float], bool] | None = None,
    ) -> None:
        """Rank 0 asks `wants_autosave`, with the time of the last save or load."""
        self._cluster, self._preemption, self._wants_autosave = cluster, preemption, wants_autosave
        self._every_steps, self._every_minutes = config.every_steps, config.every_minutes
        self._may_fail_later = bool(config.background)
        self.restart(0)

    def restart(self, steps: int) -> None:
        """After a save or a load."""
        self.steps, self._since = steps, time.monotonic()
        self._idle_calls = 0
        self._last_vote: Future[int] | None = None
        self.is_autosave_due = False
        """It stays set, on all ranks, until an autosave or a save is made."""

    def is_due(self, steps: int, run: Path, is_wanted: bool = False) -> bool:
        """`is_wanted` says that this rank has a reason of its own."""
        if steps == self.steps:  # No optimizer step since the last call: gradients are still being gathered.
            self._idle_calls += 1
            if self._idle_calls == _MOST_IDLE_CALLS and self._cluster.rank == 0:
                logger.warning(_STANDS_STILL)
            return False
        self._idle_calls = 0
        self._preemption.note_step()
        interval, before, self.steps = self._every_steps, self.steps, steps
        is_due = bool(interval and steps // interval > before // interval)
        preemption = self._preemption
        if not (preemption.watching or self._every_minutes or self._may_fail_later or self._wants_autosave):
            return is_due
        if self._cluster.rank == 0:
            is_wanted |= bool(self._every_minutes and time.monotonic() - self._since >= 60 * self._every_minutes)
            is_wanted |= preemption.watching and self._take_request(run / SAVE_FILE)
        if preemption.save_requested:
            is_wanted, preemption.save_requested = True, False
        if is_due:
            self._last_vote = None
            return True
        return self.take_vote() or self._vote(is_wanted or preemption.terminated)

    def take_vote(self) -> bool:
        """Whether any rank wanted a save at the last step. Ask it also where no step will follow."""
        vote, self._last_vote = self._last_vote, None
        return bool(vote and self._count(vote.result()))

    def _vote(self, is_wanted: bool) -> bool:
        """Only a rank that wants a save waits for the count. Unless all do, the save comes at the next step."""
        cluster, own = self._cluster, int(is_wanted)
        if self._wants_autosave and not (cluster.rank or self.is_autosave_due) and self._wants_autosave(self._since):
            own += cluster.world + 1
        if cluster.world == 1:
            return bool(self._count(own))
        vote = cluster.count_later("save_if_due", own)
        if is_wanted and vote.result() % (cluster.world + 1) == cluster.world:
            return True
        self._last_vote = vote
        self._preemption.is_save_put_off |= is_wanted
        return False

    def _count(self, votes: int) -> int:
        """Returns the ranks that want a save. A vote for an autosave weighs more than they all can."""
        for_autosave, for_save = divmod(votes, self._cluster.world + 1)
        self.is_autosave_due |= bool(for_autosave)
        return for_save

    def _take_request(self, file: Path) -> bool:
        with self._cluster.heartbeat():  # The disk may have stalled.
            if is_there := file.exists():
                file.unlink(missing_ok=True)
        return is_there
