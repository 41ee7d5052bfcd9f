"""Numbers that were measured on a checkpoint after its save. They lie in its folder, and count as its metrics."""

import json
from collections.abc import Mapping
from typing import Any

from accel_ckpt.errors import UsageError, as_damage, escape, unless_damaged
from accel_ckpt.formats.text import read_json
from accel_ckpt.location import LocalPath, Location
from accel_ckpt.store import disk
from accel_ckpt.store.folder import SCORES


def read_scores(folder: Location, checkpoint: str | None) -> dict[str, float]:
    """`checkpoint` is the manifest's id, or None for a stock one. Those of an earlier save there do not count."""

    def read() -> dict[str, float]:
        with as_damage("a list of scores", folder / SCORES):
            found = read_json(folder / SCORES)
            return {n: float(v) for n, v in found["scores"].items()} if found["checkpoint"] == checkpoint else {}

    return unless_damaged(read) or {}


def add_scores(folder: LocalPath, checkpoint: str | None, scores: Mapping[str, float]) -> None:
    """The caller is the folder's one writer."""
    value = {"checkpoint": checkpoint, "scores": {**read_scores(folder, checkpoint), **scores}}
    disk.write_atomically(folder.path / SCORES, [json.dumps(value, indent=1).encode() + b"\n"])


def as_numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    numbers = {}
    for name, value in metrics.items():
        try:
            numbers[str(name)] = float(value.detach() if hasattr(value, "detach") else value)
        except (TypeError, ValueError, RuntimeError) as error:
            given = repr(value) if isinstance(value, str) else f"a {type(value).__name__}"
            raise UsageError(f"The metric '{escape(name)}' must be one number, not {given}.") from error
    return numbers
