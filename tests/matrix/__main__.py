"""python -m tests.matrix [PATTERN] [--stock]: runs the cells whose names match, and prints the table."""

import argparse
import re
import sys

from tests.matrix.cells import EXACT, REFUSED, UNTRAINABLE, Cell, every_cell, outcomes
from tests.matrix.setups import EVERY_BACKEND, SETUPS

HEADINGS = ("Set-up", "One process", "DDP", "ZeRO-2", "ZeRO-3", "FSDP1", "FSDP2", "Plain DeepSpeed")


def entry(found, cells):
    """One word where the cells agree: the manager and the callback, or an engine at stages 2 and 3."""
    words = [found[cell].replace(UNTRAINABLE, "-") for cell in cells if cell in found]
    return " / ".join(words[:1] if len(set(words)) == 1 else words)


def row_of(found, setup):
    columns = [[Cell(setup, backend, frontend) for frontend in SETUPS[setup].frontends] for backend in EVERY_BACKEND]
    columns.append([Cell(setup, backend, "engine") for backend in ("zero2", "zero3")])
    return [setup, *(entry(found, cells) for cells in columns)]


def print_table(found):
    rows = [row_of(found, setup) for setup in SETUPS]
    for row in (HEADINGS, ["---"] * len(HEADINGS), *(row for row in rows if any(row[1:]))):
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help='a regular expression, such as "QLoRA, zero2"')
    parser.add_argument("--stock", action="store_true", help="also save and resume each cell without accel_ckpt")
    args, ours, stock = parser.parse_args(), {}, {}
    for cell in (cell for cell in every_cell() if re.search(args.pattern, str(cell))):
        (ours[cell], details), other = outcomes(cell, args.stock)
        stock |= {cell: other[0]} if args.stock else {}
        print(f"{cell}: {ours[cell]}" + (f"; stock: {other[0]}" if args.stock else ""), flush=True)
        print(details[-2500:] * (ours[cell] != EXACT), file=sys.stderr, flush=True, end="")
    for found in filter(None, (ours, stock)):
        print()
        print_table(found)
    sys.exit(any(word not in (EXACT, REFUSED, UNTRAINABLE) for word in ours.values()))
