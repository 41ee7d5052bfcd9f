"""Counts the first trained model's optimizer steps. Only DeepSpeed keeps that number itself."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from .models import LiveModel

_counts: WeakKeyDictionary[torch.optim.Optimizer, int] = WeakKeyDictionary()


def _count(optimizer: torch.optim.Optimizer, *_: object) -> None:
    _counts[optimizer] = _counts.get(optimizer, 0) + 1


# For all optimizers, because a manager may be made before the one that matters is prepared.
register_optimizer_step_post_hook(_count)


class StepCounter:
    def __init__(self, models: list[LiveModel]) -> None:
        model = next((model for model in models if model.trained), None)
        self._engine = model.engine if model else None
        self._optimizer: Any = model and model.optimizer and model.optimizer.optimizer
        self.restore(None)

    @property
    def steps(self) -> int:
        if self._engine is not None:
            return int(self._engine.global_steps)
        return _counts.get(self._optimizer, 0) if self._optimizer is not None else 0

    def restore(self, steps: int | None) -> None:
        """Without a recorded number, takes the one that Adam and its kin keep in their state."""
        if self._optimizer is not None:
            kept = (int(state["step"]) for state in self._optimizer.state.values() if "step" in state)
            _counts[self._optimizer] = max(kept, default=self.steps) if steps is None else steps
