"""The two records that a save adds to the library's files.

The digests are of the live state, and prove a later load. The "rest" is the state that those files leave out.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from accel_ckpt.errors import as_damage
from accel_ckpt.formats.text import read_json
from accel_ckpt.location import Location
from accel_ckpt.training.backends.inventory import Key
from accel_ckpt.training.state.digests import Digest, Part
from accel_ckpt.training.state.sums import Sum

Parts = list[tuple[Key, Part]]
Sums = dict[Key, Sum]


def own_rest(rank: int) -> str:
    """The name of the file for what this rank holds differently from rank 0."""
    return f"run_state/rank_{rank}.pt"


@dataclass
class Digests:
    values: dict[Key, Digest | float] = field(default_factory=dict)
    in_rest: set[Key] = field(default_factory=set)
    """What is saved in the rest, and not in the library's files."""
    by_hooks: set[Key] = field(default_factory=set)
    """What the user's own code saves, or chose not to."""
    classes: set[str] = field(default_factory=set)
    """The classes in the optimizers' and the schedulers' state, which a load may therefore unpickle."""

    def to_bytes(self) -> bytes:
        rows = [[*key, repr(value) if isinstance(value, float) else value] for key, value in self.values.items()]
        lists = {"in_rest": sorted(self.in_rest, key=str), "by_hooks": sorted(self.by_hooks, key=str)}
        return json.dumps({"values": rows, **lists, "classes": sorted(self.classes)}, separators=(",", ":")).encode()

    @classmethod
    def read(cls, file: Location) -> "Digests":
        with as_damage("a list of digests", file):
            saved = read_json(file)
            values = {Key(*key): float(v) if isinstance(v, str) else Digest(*v) for *key, v in saved["values"]}
            in_rest, by_hooks = ({Key(*key) for key in saved[name]} for name in ("in_rest", "by_hooks"))
            return cls(values, in_rest, by_hooks, set(saved.get("classes", ())))


def add_up(parts: Parts) -> Sums:
    """Adds up one rank's parts by key."""
    sums: Sums = {}
    for key, part in parts:
        sums[key] = sums[key].plus(Sum.of(part)) if key in sums else Sum.of(part)
    return sums


def merge_sums(sums: Sums, others: Sums) -> Sums:
    for key, other in others.items():
        sums[key] = sums[key].plus(other) if key in sums else other
    return sums


def digests_in(sums: Sums) -> dict[Key, set[Digest]]:
    return {key: each.digests() for key, each in sums.items()}


def as_rest(state: dict[Key, Any]) -> dict[tuple[str, ...], Any]:
    """With plain tuples as keys, so that torch alone can read the file."""
    return {tuple(key[:3]): value.detach() if torch.is_tensor(value) else value for key, value in state.items()}


def read_rest(file: Path, device: torch.device | str) -> dict[Key, Any]:
    saved = torch.load(file, device, weights_only=False)
    return {Key(*key): value for key, value in saved.items()}
