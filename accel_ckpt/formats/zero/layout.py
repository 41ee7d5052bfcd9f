"""Where ZeRO puts each element of each parameter. Pure arithmetic, shared by reading and by resharding."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple


class Segment(NamedTuple):
    """`count` elements that begin at `start` in the parameter and at `offset` in a rank's flat tensor."""

    rank: int
    offset: int
    start: int
    count: int  # type: ignore[assignment]


class FlatPlacement(NamedTuple):
    """Where one parameter lies in the ranks' flat tensors.

    It begins `lead` elements into a sequence that is cut into runs of `run` elements, one for each rank. A rank keeps
    its run at the offset `base` of its flat tensor.
    """

    numel: int
    run: int
    lead: int = 0
    base: int = 0

    def pieces(self, start: int, stop: int) -> Iterator[Segment]:
        while start < stop:
            rank, within = divmod(self.lead + start, self.run)
            count = min(self.run - within, stop - start)
            yield Segment(rank, self.base + within, start, count)
            start += count

    def owned_by(self, rank: int) -> Segment | None:
        start, stop = max(rank * self.run - self.lead, 0), min((rank + 1) * self.run - self.lead, self.numel)
        return next(self.pieces(start, stop), None)


class KeptWhole(NamedTuple):
    """Muon's momentum at stages 1 and 2: a rank joins whole copies of all the parameters that its run touches.

    An element is read from the rank that owns it. The copy begins at `base` on the first such rank, and at 0 on others.
    """

    owned: FlatPlacement
    base: int

    def pieces(self, start: int, stop: int) -> Iterator[Segment]:
        for segment in self.owned.pieces(start, stop):
            is_first = segment.rank == self.owned.lead // self.owned.run
            yield segment._replace(offset=segment.start + (self.base if is_first else 0))


def keep_whole(placements: Sequence[FlatPlacement]) -> list[KeptWhole]:
    """`placements` are those of `place_together`."""
    filled = Counter[int]()  # By rank, the elements of the copies so far.
    found = []
    for placement in placements:
        base = filled[placement.lead // placement.run] if placement.numel else 0
        found.append(KeptWhole(placement, base))
        for segment in placement.pieces(0, placement.numel):
            filled[segment.rank] += placement.numel
    return found


def place_together(numels: Sequence[int], run: int, gaps: Sequence[int] | None = None) -> list[FlatPlacement]:
    """Stages 1 and 2: the group is joined, with an alignment gap after each parameter, and then cut."""
    spans = [numel + gap for numel, gap in zip(numels, gaps or [0] * len(numels), strict=True)]
    return [
        FlatPlacement(numel, run, lead=lead) for numel, lead in zip(numels, accumulate(spans, initial=0), strict=False)
    ]


def place_apart(numels: Sequence[int], world: int) -> list[FlatPlacement]:
    """Stage 3: each parameter is cut by itself, and a rank joins its pieces."""
    runs = [-(-numel // world) for numel in numels]
    bases = accumulate(runs, initial=0)
    return [FlatPlacement(numel, run, base=base) for numel, run, base in zip(numels, runs, bases, strict=False)]
