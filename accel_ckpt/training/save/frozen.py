"""Digests of the frozen weights that a background save leaves out. They have no snapshot, so they are read live."""

import torch

from accel_ckpt.training.backends.inventory import Key
from accel_ckpt.training.passes import device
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
        """On the training thread, which digests a weight that has changed since the last save.

        The writer thread must make no call to a device. So a weight there is digested here at its first save too.
        """
        is_on_host = device.is_host(span.holder.device)
        sample = _sample(span) if is_on_host else _sample(span) + _sum_of_words(span)
        has_changed = key in self._last and self._last[key][0] != sample
        is_due = has_changed or not (is_on_host or key in self._last)
        if is_due:
            self._last[key] = sample, digests.measure(span)
        if is_due or not is_on_host:
            return [(key, self._last[key][1])]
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


def _sum_of_words(span: Span) -> bytes:
    """Any change of a few values shows in it, and the device needs one pass and no memory for it."""
    content = span.elements().reshape(-1).view(torch.uint8)
    start = min(-content.storage_offset() % 8, len(content))
    stop = start + (len(content) - start) // 8 * 8
    total = content[start:stop].view(torch.int64).sum() if stop > start else content.new_zeros(8)
    return torch.cat([content[:start], content[stop:], total.reshape(-1).view(torch.uint8)]).cpu().numpy().tobytes()
