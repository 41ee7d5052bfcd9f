"""What may differ from rank to rank, though the library saves only rank 0's: buffers, objects and found state."""

from typing import NamedTuple

from accel_ckpt.training.backends.inventory import FOUND, Key
from accel_ckpt.training.state.digests import Digest


class Alike(NamedTuple):
    """Ranks that hold the same values. As a rule that is all of them, so their messages take the room of one."""

    ranks: list[int]
    digests: dict[Key, Digest]


def merge(groups: list[Alike], later: list[Alike]) -> list[Alike]:
    """Only the first group is compared, since ranks that differ from it seldom equal each other."""
    for group in later:
        if group.digests == groups[0].digests:
            groups[0].ranks.extend(group.ranks)
        else:
            groups.append(group)
    return groups


def differences(groups: list[Alike]) -> dict[int, dict[Key, Digest | None]]:
    """By rank, what it holds differently from rank 0. None stands for found state that only rank 0 has."""
    first = groups[0].digests
    found: dict[int, dict[Key, Digest | None]] = {}
    for ranks, digests in groups[1:]:
        differing: dict[Key, Digest | None] = {key: value for key, value in digests.items() if value != first.get(key)}
        differing |= {key: None for key in first if key.role == FOUND and key not in digests}
        found |= dict.fromkeys(ranks, differing)
    return found
