"""Fills a snapshot's memory."""

from collections.abc import Iterator
from typing import NamedTuple

from accel_ckpt import meter
from accel_ckpt.cores import own_cores
from accel_ckpt.threads import in_threads
from accel_ckpt.training.passes.sources import Source
from accel_ckpt.training.staging.buffers import Block

_STEP = 32 << 20
"""Copied at a time, so that threads can share a large tensor."""
_WORTH_A_THREAD = 1 << 20


class Copy(NamedTuple):
    """A source and its place in the snapshot's memory."""

    source: Source
    block: Block
    at: int
    start: int = 0
    """Where in the source this step of the copy begins."""

    def steps(self) -> Iterator["Copy"]:
        return (self._replace(start=start) for start in range(0, self.source.size, _STEP))

    def make(self) -> None:
        """Copies one step."""
        source, block, at, start = self
        source.copy_to(block.array, block.address, at + start, start, min(source.size - start, _STEP))


def make_all(copies: list[Copy]) -> None:
    """Copies from a device are only started, on this thread's stream."""
    on_host: list[Copy] = []
    for copy in copies:
        if copy.source.size < _WORTH_A_THREAD:
            copy.make()
        elif copy.source.address is not None:
            on_host += copy.steps()
        else:
            for step in copy.steps():
                step.make()
    meter.advance()
    if on_host:
        in_threads(_make_and_report, on_host, own_cores())


def _make_and_report(step: Copy) -> None:
    step.make()
    meter.advance()
