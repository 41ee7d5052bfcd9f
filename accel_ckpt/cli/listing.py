"""The table of `ls`, which fits 100 columns."""

import re
import time
from datetime import datetime
from typing import TYPE_CHECKING

from accel_ckpt.cli.printing import metrics_text
from accel_ckpt.errors import escape, size_text

if TYPE_CHECKING:
    from accel_ckpt.commands.ls import Listed

_COLUMNS, _LEAST_FOR_METRICS, _GAP = 100, 16, 2
_HEADING = ["CHECKPOINT", "STEP", "AGE", "SIZE", "STATE", "MODEL", "MARK", "METRICS"]
_NO_RESULT = re.compile(r"epoch|learning_rate|grad_norm|.*(runtime|_time|_per_second|num_tokens|tokens_seen)")
"""What Trainer logs besides results. The table leaves these out."""


def table_of(entries: list["Listed"]) -> list[list[str]]:
    rows = [list(_HEADING), *map(_row, entries)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    room = _COLUMNS - sum(widths[1:-1]) - _GAP * (len(widths) - 1)
    for_names = min(widths[0], room - min(widths[-1], _LEAST_FOR_METRICS))
    for row in rows:
        row[0], row[-1] = _name_within(row[0], for_names), _words_within(row[-1], room - for_names)
    return rows


def _row(entry: "Listed") -> list[str]:
    marks = ",".join(mark for mark, applies in (("best", entry.is_best), ("resume", entry.is_resumed)) if applies)
    results = {name: value for name, value in reversed(entry.metrics.items()) if not _NO_RESULT.fullmatch(name)}
    if entry.loss is not None:
        results.setdefault("loss", entry.loss)
    step, age, size = entry.step, entry.created and _age(entry.created), entry.bytes and size_text(entry.bytes)
    cells = entry.name, step, age, size, entry.state, entry.model and "ready", marks, metrics_text(results)
    return ["-" if cell in (None, "") else escape(cell) for cell in cells]


def _name_within(name: str, width: int) -> str:
    """Shortens a name in the middle, since its number is usually at the end."""
    return name if len(name) <= width else f"{name[: width // 3]}...{name[width // 3 + 3 - width :]}"


def _words_within(text: str, width: int) -> str:
    """Shortens a text at a space, since a number that is cut would read as another number."""
    if len(text) <= width:
        return text
    if whole_words := text[: width - 3].rpartition(" ")[0]:
        return f"{whole_words} ..."
    return _name_within(text.partition(" ")[0], width)


def _age(created: datetime) -> str:
    seconds = max(time.time() - created.timestamp(), 0)
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit}"
    return f"{int(seconds)} s"
