"""Counts the first trained model's optimizer steps. Only DeepSpeed keeps that number itself."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from accel_ckpt.training.backends.models import LiveModel

_counts: WeakKeyDictionary[torch.optim.Optimizer, int] = WeakKeyDictionary()


def _count(optimizer: torch.optim.Optimizer, *_: object) -> None:
    _counts[optimizer] = _counts.get(optimizer, 0) + 1


# For all optimizers, because a manager may be made before the one that matters is prepared.
register_optimizer_step_post_hook(_count)


class StepCounter:
    def __init__(self, engine: Any, optimizer: Any) -> None:
        self._engine, self._optimizer = engine, optimizer

    @classmethod
    def of(cls, models: list[LiveModel], recorded: int | None = None) -> "StepCounter | None":
        """Without a `recorded` count, goes by the one that Adam and its kin keep in their state."""
        model = next((model for model in models if model.trained and (model.engine or model.optimizer)), None)
        if model is None or model.engine:
            return cls(model.engine, None) if model else None
        optimizer = model.torch_optimizer
        if recorded is None:
            kept = int(next((state["step"] for state in optimizer.state.values() if "step" in state), 0))
            recorded = max(kept, _counts.get(optimizer, 0))
        _counts[optimizer] = recorded
        return cls(None, optimizer)

    @classmethod
    def after_load(cls, models: list[LiveModel], recorded: int | None) -> "StepCounter | None":
        """The steps that this process had taken count no longer."""
        for model in models:
            if model.optimizer is not None:
                _counts.pop(model.torch_optimizer, None)
        return cls.of(models, recorded)

    @property
    def steps(self) -> int:
        return _counts[self._optimizer] if self._engine is None else int(self._engine.global_steps)
