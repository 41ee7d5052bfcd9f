"""The ranks as a tree, so that none has more than a few others to hear from.

Each subtree is a range of ranks, and its root is the first of them. So the results of neighbouring ranks, whose shards
adjoin, are merged first.
"""

import math

FAN_OUT = 10


def children_of(subtree: range) -> list[range]:
    below = subtree[1:]
    size = max(math.ceil(len(below) / FAN_OUT), 1)
    return [below[start : start + size] for start in range(0, len(below), size)]


def path_to(rank: int, world: int) -> list[range]:
    """The subtrees from the whole job down to the rank's own."""
    path = [range(world)]
    while path[-1].start != rank:
        path.append(next(child for child in children_of(path[-1]) if rank in child))
    return path
