"""When to save. Asked at accumulation boundaries, by all ranks, and answered alike."""

import time
from pathlib import Path

from accel_ckpt.store.jobs import SAVE_FILE
from accel_ckpt.training.cluster.ranks import Cluster
from accel_ckpt.training.config import Config
from accel_ckpt.training.preemption import Preemption


class Triggers:
    def __init__(self, cluster: Cluster, preemption: Preemption, config: Config) -> None:
        self._cluster, self._preemption = cluster, preemption
        self._every_steps, self._every_minutes = config.every_steps, config.every_minutes
        self.restart(0)

    def restart(self, steps: int) -> None:
        """After a save or a load."""
        self._steps, self._since = steps, time.monotonic()

    def is_due(self, steps: int, run: Path, has_failed: bool | None = None) -> bool:
        """`has_failed` is given if saves run in the background. The save that it asks for raises the failure."""
        if steps == self._steps:  # No optimizer step since the last call: gradients are still being gathered.
            return False
        interval, before, self._steps = self._every_steps, self._steps, steps
        wanted = bool(interval and steps // interval > before // interval)
        preemption = self._preemption
        if not preemption.watching and self._every_minutes is None and has_failed is None:
            return wanted
        if self._cluster.rank == 0:
            wanted |= bool(self._every_minutes and time.monotonic() - self._since >= 60 * self._every_minutes)
            wanted |= preemption.watching and self._take_request(run / SAVE_FILE)
        if preemption.save_requested:
            wanted, preemption.save_requested = True, False
        return self._cluster.any(wanted or preemption.terminated or bool(has_failed))

    def _take_request(self, file: Path) -> bool:
        with self._cluster.heartbeat():  # The disk may have stalled.
            if is_there := file.exists():
                file.unlink(missing_ok=True)
        return is_there
