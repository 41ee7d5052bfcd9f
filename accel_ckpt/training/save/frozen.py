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
        """On the training thread. Returns the weight's digest, or nothing if that is left to the writer thread.

        It is not left if the weight has changed since the last save, and so may change again; or if it is on a
        device, which the writer thread must not call.
        """
        is_on_host = device.is_host(span.holder.device)
        sample = _sample(span) if is_on_host else _sample(span) + _sum_of_words(span)
        is_new = key not in self._last
        has_changed = not is_new and self._last[key][0] != sample
        if is_on_host and not has_changed:
            self._waiting.append((key, span._replace(holder=span.holder.detach()), sample))
            return []
        if is_new or has_changed:
            self._last[key] = sample, digests.measure(span)
        return [(key, self._last[key][1])]

    def measure(self) -> list[tuple[Key, Part]]:
        """On the writer thread. A weight that has changed since the save keeps its last digest, if it has one."""
        waiting, self._waiting = self._waiting, []
        for key, span, sample in waiting:
            if not _is_as_sampled(span, sample):
                continue
            part = digests.measure(span)
            if _is_as_sampled(span, sample):  # Training may have changed it during the read.
                self._last[key] = sample, part
        return [(key, self._last[key][1]) for key, *_ in waiting if key in self._last]


def _is_as_sampled(span: Span, sample: bytes) -> bool:
    """Also false if offloading has freed its memory."""
    return span.holder.untyped_storage().nbytes() >= span.holder.nbytes and _sample(span) == sample


def _sample(span: Span) -> bytes:
    stride = (span.count // _SAMPLES) | 1  # An odd one does not keep to one column.
    values = span.elements().reshape(-1)[::stride]
    return values.to("cpu", copy=True, memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()


def _sum_of_words(span: Span) -> bytes:
    """A cheap checksum that shows a change of a few values. The device needs one pass and no memory for it."""
    content = span.elements().reshape(-1).view(torch.uint8)
    start = min(-content.storage_offset() % 8, len(content))
    stop = start + (len(content) - start) // 8 * 8
    total = content[start:stop].view(torch.int64).sum() if stop > start else content.new_zeros(8)
    return torch.cat([content[:start], content[stop:], total.reshape(-1).view(torch.uint8)]).cpu().numpy().tobytes()
