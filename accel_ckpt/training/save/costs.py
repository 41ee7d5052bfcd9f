"""What each save has cost, for the job's trackers and its journal."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from accel_ckpt.training.log import WarnOnce
from accel_ckpt.training.recorder import Recorder

_TRACKERS_WITH_NAMED_SERIES = (
    "Aim",
    "ClearML",
    "Comet",
    "MLflow",
    "SwanLab",
    "TensorBoard",
    "Trackio",
    "WandB",
    "Wandb",
)


def takes_any_figures(tracker: object) -> bool:
    """Whether it is a stock tracker that keeps one series for each name. Others may have fixed columns."""
    kind = type(tracker)
    is_stock = kind.__module__.startswith(("accelerate.tracking", "transformers.integrations"))
    return is_stock and kind.__name__.startswith(_TRACKERS_WITH_NAMED_SERIES)


@dataclass
class Cost:
    """The cost of one save, filled in as it goes."""

    asked: float = field(default_factory=time.monotonic)
    """When the script asked for the save."""
    stalled: float = 0.0
    """Seconds for which this rank did not train."""
    written: float = 0.0
    """Seconds from its start to the commit."""
    step: int = 0
    size: int = 0
    on_stall: Callable[[float], None] = lambda _: None

    def add_stall(self, seconds: float) -> None:
        self.stalled += seconds
        self.on_stall(seconds)


class Costs:
    """A save may end on the writer thread, but trackers are called from the training thread alone."""

    def __init__(self, track: Callable[[dict[str, float], int], None], recorder: Recorder) -> None:
        self._track, self._warn_once, self.recorder = track, WarnOnce(), recorder
        self.ended = deque[Cost]()

    def report(self) -> None:
        while self.ended:
            cost = self.ended.popleft()
            figures = {"stall_seconds": cost.stalled, "write_seconds": cost.written, "bytes": cost.size}
            try:
                self._track({f"checkpoint/{name}": value for name, value in figures.items()}, cost.step)
            except Exception as error:  # A tracker that is down, or closed, must not end the job.
                self._warn_once(f"A tracker did not take the figures of a save: {type(error).__name__}: {error}", "log")
