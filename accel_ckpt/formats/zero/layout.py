"""Where ZeRO puts each element of each parameter. Pure arithmetic, shared by reading and by resharding."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple


class Piece(NamedTuple):
    """`count` elements that begin at `start` in the parameter and at `offset` in a rank's flat tensor."""

    rank: int
    offset: int
    start: int
    count: int  # type: ignore[assignment]


class Placement(NamedTuple):
    """One parameter, lying `lead` elements into a sequence that is cut into equal runs, one for each rank.

    A rank keeps its run at `base` in its flat tensor.
    """

    numel: int
    run: int
    lead: int = 0
    base: int = 0

    def pieces(self, start: int, stop: int) -> Iterator[Piece]:
        while start < stop:
            rank, within = divmod(self.lead + start, self.run)
            count = min(self.run - within, stop - start)
            yield Piece(rank, self.base + within, start, count)
            start += count

    def owned_by(self, rank: int) -> Piece | None:
        start, stop = max(rank * self.run - self.lead, 0), min((rank + 1) * self.run - self.lead, self.numel)
        return next(self.pieces(start, stop), None)


def place_together(numels: Sequence[int], run: int, gaps: Sequence[int] | None = None) -> list[Placement]:
    """Stages 1 and 2: the group is joined, with an alignment gap after each parameter, and then cut."""
    spans = [numel + gap for numel, gap in zip(numels, gaps or [0] * len(numels), strict=True)]
    return [Placement(numel, run, lead=lead) for numel, lead in zip(numels, accumulate(spans, initial=0), strict=False)]


def place_apart(numels: Sequence[int], world: int) -> list[Placement]:
    """Stage 3: each parameter is cut by itself, and a rank joins its pieces."""
    runs = [-(-numel // world) for numel in numels]
    bases = accumulate(runs, initial=0)
    return [Placement(numel, run, base=base) for numel, run, base in zip(numels, runs, bases, strict=False)]
