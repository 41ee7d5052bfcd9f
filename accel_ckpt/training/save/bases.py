"""Samples of the frozen weights that a save leaves out, as they were when training began.

The fingerprint only says whether a job has exactly the weights of the save. The samples tell another base model from
the same one in another dtype, and from one that training has changed, as merging an adapter for generation does.
"""

from dataclasses import dataclass, field

from accel_ckpt.store.model_info import BaseSamples
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.state import samples
from accel_ckpt.training.state.digests import Span


@dataclass
class OwnSamples:
    """One rank's share of a model's samples, at one save."""

    values: dict[str, samples.Taken] = field(default_factory=dict)
    has_changed: bool = False

    def merge(self, other: "OwnSamples") -> None:
        samples.merge(self.values, other.values)
        self.has_changed |= other.has_changed

    def complete(self) -> BaseSamples:
        return BaseSamples(samples.in_order(self.values), self.has_changed)


class Bases:
    """Remembers a job's samples from before its first step."""

    def __init__(self) -> None:
        self._at_start: dict[tuple[str, str], samples.Taken] = {}

    def note_start(self, models: list[LiveModel]) -> None:
        for model in models:
            if not model.trained:
                continue
            weights = model.backend.weights()
            for name in model.frozen_names() & weights.keys():
                if span := weights[name].span:
                    self._at_start.setdefault((model.name, span.whole_name(name)), samples.take(span))

    def add(self, own: OwnSamples, model: LiveModel, name: str, span: Span) -> None:
        now, at_start = samples.take(span), self._at_start.get((model.name, name), {})
        first = {number: at_start.get(number, value) for number, value in now.items()}
        own.values[model.state_names.get(name, name)] = first
        own.has_changed |= first != now
