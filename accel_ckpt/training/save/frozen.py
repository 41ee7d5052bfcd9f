"""Digests of the frozen weights that a background save leaves out. They have no snapshot, so they are read live."""

import torch

from accel_ckpt.training.backends.inventory import Key
from accel_ckpt.training.state import digests
from accel_ckpt.training.state.digests import Part, Span

_SAMPLES = 64


class FrozenDigests:
    """A few values of each weight, taken at the save, tell whether the writer thread still finds it as it was.

    That is needed because frozen weights do change: generating in reinforcement learning merges an adapter into them.
    """

    def __init__(self) -> None:
        self._last: dict[Key, tuple[bytes, Part]] = {}
        """The sample and the digest at an earlier save."""
        self._waiting: list[tuple[Key, Span, bytes]] = []

    def begin(self) -> None:
        self._waiting = []

    def add(self, key: Key, span: Span) -> list[tuple[Key, Part]]:
        """On the training thread, which digests only a weight that has changed since the last save."""
        sample = _sample(span)
        if key in self._last and self._last[key][0] != sample:
            self._last[key] = sample, (part := digests.measure(span))
            return [(key, part)]
        self._waiting.append((key, span._replace(holder=span.holder.detach()), sample))
        return []

    def measure(self) -> list[tuple[Key, Part]]:
        """On the writer thread. A weight that has changed since the save keeps its last digest, if it has one."""
        waiting, self._waiting = self._waiting, []
        for key, span, sample in waiting:
            if _is_as_sampled(span, sample) and (part := digests.measure(span)) and _is_as_sampled(span, sample):
                self._last[key] = sample, part
        return [(key, self._last[key][1]) for key, *_ in waiting if key in self._last]


def _is_as_sampled(span: Span, sample: bytes) -> bool:
    """Offloading may have taken its memory away."""
    return span.holder.untyped_storage().nbytes() >= span.holder.nbytes and _sample(span) == sample


def _sample(span: Span) -> bytes:
    values = span.elements().reshape(-1)[:: span.count // _SAMPLES | 1]
    return values.to("cpu", copy=True, memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()
