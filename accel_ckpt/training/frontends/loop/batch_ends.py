"""Puts a due save off while the script takes further steps on one batch. A resume could only go on at the next."""

from accel_ckpt.training.checkpointer import Checkpointer
from accel_ckpt.training.log import logger
from accel_ckpt.training.run import Run
from accel_ckpt.training.state.data_position import DataTracker

_LEAST_PATIENCE_STEPS = 64
"""A script may have left the loop over the batches without closing it, and then never asks for the next."""


class BatchEnds:
    """Expects as many steps on a batch as any has had. All ranks make the same calls, and so get the same answers."""

    def __init__(self, core: Checkpointer, data: DataTracker) -> None:
        self._core, self._data = core, data
        self._is_waiting = self._has_just_saved = False
        self.is_autosave_due = False
        """As of the last call of `is_due`."""

    def restart(self, steps: int) -> None:
        """After a load. The state that a save was due for is gone."""
        self._is_waiting = self._has_just_saved = False
        self._core.triggers.restart(steps)

    def is_due(self, steps: int, run: Run) -> bool:
        """For `save_if_due`."""
        has_stepped = steps != self._core.triggers.steps
        is_due = self._core.is_due(steps, run)
        self.is_autosave_due = False
        if not has_stepped:
            return False
        taken, expected = self._data.note_step(), max(self._data.steps_per_batch, 1)
        self.is_autosave_due = self._core.triggers.is_autosave_due and taken in (0, self._data.steps_per_batch)
        was_early = self._has_just_saved and taken > 1
        self._has_just_saved = False
        if was_early:
            self._warn("The last save came before the last step on its batch, so another will follow.")
        if not (is_due or was_early or self._is_waiting):
            return False
        self._is_waiting = self._may_have_more_steps(taken, expected)
        if self._is_waiting:
            self._core.preemption.is_save_put_off = True
            return False
        self._has_just_saved = taken == expected
        return True

    def take_waiting(self) -> bool:
        """Whether a save has been put off. It is due now."""
        was_waiting, self._is_waiting = self._is_waiting, False
        return was_waiting

    def _may_have_more_steps(self, taken: int, expected: int) -> bool:
        if not taken:
            return False
        if taken > max(2 * expected, _LEAST_PATIENCE_STEPS):
            self._warn(f"Saving after {taken} steps without a new batch from batches().")
            return False
        if taken == 1 and not self._data.steps_per_batch:
            return self._core.is_terminated()  # No later save could make up for one that came too early.
        return taken != expected

    def _warn(self, text: str) -> None:
        if self._core.cluster.rank == 0:
            logger.warning(f"{text} A resume goes on at the next batch, and so leaves out further steps on this one.")
