"""When a job that makes no progress counts as hung."""

from accel_ckpt.vitals import GAPS_IN_A_HANG, LEAST_HANG_SECONDS

_LONGEST_TICK = 0.5
"""A longer tick means that this process was suspended, and the job with it."""


class HangClock:
    """One for all attempts, since what is learnt of the job holds for the next too."""

    def __init__(self, given: float | None) -> None:
        self._given = given
        self.least_limit = given or LEAST_HANG_SECONDS
        self.quiet = self._longest_gap = 0.0

    @property
    def limit(self) -> float:
        return self._given or max(self.least_limit, GAPS_IN_A_HANG * self._longest_gap)

    @property
    def has_run_out(self) -> bool:
        return self.quiet > self.limit

    def begin_attempt(self, in_vain: int) -> None:
        """A restart that was in vain may have met a sound pause again, so each doubles the floor."""
        self.quiet = 0.0
        self.least_limit = self._given or LEAST_HANG_SECONDS * 2 ** min(in_vain, 10)

    def tick(self, seconds: float, has_moved: bool, is_watched: bool) -> None:
        if has_moved:
            self._longest_gap = max(self._longest_gap, self.quiet)
        if has_moved or not is_watched:
            self.quiet = 0.0
        else:
            self.quiet += min(seconds, _LONGEST_TICK)
