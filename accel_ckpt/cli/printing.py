"""Tables, notes and JSON. Text from a checkpoint is escaped, so that it cannot control the terminal."""

import dataclasses
import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from accel_ckpt.errors import escape


def metrics_text(metrics: dict[str, float]) -> str:
    return " ".join(f"{name}={value:.4g}" for name, value in metrics.items())


def print_table(rows: Iterable[Sequence[object]]) -> None:
    """Plain columns, one row a line, so that the output can be searched and a long path is never folded."""
    cells = [["-" if c in (None, "") else escape(c) for c in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def print_paragraphs(paragraphs: Iterable[object]) -> None:
    for paragraph in paragraphs:
        print(f"\n{_lines(paragraph)}")


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        print(_lines(note), file=sys.stderr)


def _lines(text: object) -> str:
    return "\n".join(map(escape, str(text).split("\n")))


def print_json(report: Any, **verdict: bool) -> None:
    print(as_json(report if isinstance(report, list | dict) else {**verdict, **dataclasses.asdict(report)}, indent=2))


def as_json(value: Any, indent: int | None = None) -> str:
    text = json.dumps(value, default=lambda part: vars(part) if dataclasses.is_dataclass(part) else str(part))
    return json.dumps(json.loads(text, parse_constant=str), indent=indent)  # JSON has no NaN, so it goes as a string.
