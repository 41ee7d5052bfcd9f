"""Numbers that were measured on a checkpoint after its save. They lie in its folder, and count as its metrics."""

import json
import re
import uuid
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from accel_ckpt.errors import UsageError, as_damage, escape, unless_damaged
from accel_ckpt.formats.text import read_json
from accel_ckpt.location import LocalPath, Location, stays_inside
from accel_ckpt.store import disk
from accel_ckpt.store.file_hash import tail_of
from accel_ckpt.store.folder import SCORES
from accel_ckpt.store.saved_over import witness_in

_ADDED = re.compile(r"\.accel_ckpt\.scores\.(\d+)\.\w+\.json")


def score_files(names: Collection[str]) -> list[str]:
    """The score files among these names, oldest first. A bucket has no locks, so there each `score` adds a file."""
    numbers = {name: int(match[1]) for name in names if (match := _ADDED.fullmatch(name))}
    added = sorted(numbers, key=lambda name: numbers[name])
    return [SCORES, *added] if SCORES in names else added


def read_scores(folder: Location, checkpoint: str | None) -> dict[str, float]:
    """`checkpoint` is the manifest's id, or None for a stock one. Scores of an earlier save there are ignored."""

    def read(file: Location) -> dict[str, float]:
        with as_damage("a list of scores", file):
            found = read_json(file)
            if found["checkpoint"] != checkpoint or _has_changed(folder, found.get("witness")):
                return {}
            return {name: float(value) for name, value in found["scores"].items()}

    scores: dict[str, float] = {}
    for name in score_files(folder.names()):
        scores |= unless_damaged(partial(read, folder / name)) or {}
    return scores


def _has_changed(folder: Location, witness: list[str] | None) -> bool:
    """A witness that is gone does not count, since cutting a checkpoint down deletes it."""
    if witness is None:
        return False
    name, tail = witness
    return stays_inside(name) and _tail_in(folder, name) not in (tail, None)


def _tail_in(folder: Location, name: str) -> str | None:
    return unless_damaged(lambda: tail_of(folder / name, (folder / name).size()))


def scores_text(folder: Location, checkpoint: str | None, scores: Mapping[str, float]) -> bytes:
    """A stock checkpoint has no id, so its scores are tied to the last bytes of one of its files."""
    content: dict[str, object] = {"checkpoint": checkpoint, "scores": scores}
    if checkpoint is None and (name := witness_in(folder, folder.names())):
        content["witness"] = name, _tail_in(folder, name)
    return json.dumps(content, indent=1).encode() + b"\n"


def add_scores(folder: LocalPath, checkpoint: str | None, scores: Mapping[str, float]) -> None:
    """The caller must hold the folder's writer lock."""
    content = scores_text(folder, checkpoint, {**read_scores(folder, checkpoint), **scores})
    disk.write_atomically(folder.path / SCORES, [content])
    disk.remove_files(folder.path, filter(_ADDED.fullmatch, folder.names()))


def next_score_file(folder: Location) -> str:
    """A new name for a score file in a bucket, which sorts after the existing ones."""
    return f".accel_ckpt.scores.{len(score_files(folder.names()))}.{uuid.uuid4().hex[:12]}.json"


def as_numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    numbers = {}
    for name, value in metrics.items():
        try:
            numbers[str(name)] = float(value.detach() if hasattr(value, "detach") else value)
        except (TypeError, ValueError, RuntimeError) as error:
            given = repr(value) if isinstance(value, str) else f"a {type(value).__name__}"
            raise UsageError(f"The metric '{escape(name)}' must be one number, not {given}.") from error
    return numbers
