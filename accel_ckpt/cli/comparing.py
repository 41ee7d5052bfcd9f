"""The `diff` command. Its output ends with the summary, which is what stays on a terminal's screen."""

from typing import TYPE_CHECKING, Annotated

import typer

from accel_ckpt.cli.arguments import Json
from accel_ckpt.cli.printing import print_json, print_notes, print_table
from accel_ckpt.errors import escape

if TYPE_CHECKING:
    from accel_ckpt.commands.changes import Change
    from accel_ckpt.commands.diff import Comparison


def diff(
    first: Annotated[
        str, typer.Argument(metavar="A", help="A checkpoint, a weights file or a run, as a path or a URL.")
    ],
    second: Annotated[str, typer.Argument(metavar="B", help="The one to compare it with, in any format.")],
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Compare only this model, if there are several.")
    ] = None,
    optimizer: Annotated[bool, typer.Option(help="Compare optimizer state too, if both have it.")] = True,
    as_json: Json = False,
) -> None:
    """Compare two checkpoints across formats, and show which tensors and layers changed most."""
    from accel_ckpt.commands.diff import diff

    report = diff(first, second, model=model, optimizer=optimizer)
    if as_json:
        print_json(report, equal=report.equal)
    else:
        print_notes(report.notes)
        _print_comparison(report)
    raise typer.Exit(0 if report.equal else 1)


def _print_comparison(report: "Comparison") -> None:
    from accel_ckpt.commands.diff import WEIGHT

    if report.equal:
        print(f"All {report.compared} tensors are equal.")
        return
    rows = [(each.name, _change_text(each.change), each.detail) for each in report.differences]
    print_table([("TENSOR", "CHANGE", "DETAIL"), *rows])
    print()
    if report.layers:
        _print_layers(report)
        print()
    print(f"{len(report.differences)} of {report.compared} tensors differ.")
    if report.layers and report.layers[0].role == WEIGHT:
        most = report.layers[0]
        print(f"The weights changed most in {escape(most.name)}: {_change_text(most.change)}.")


def _print_layers(report: "Comparison") -> None:
    """A row for each layer, with a column for its weights and one for each kind of optimizer state."""
    changes = {(layer.name, layer.role): layer.change for layer in report.layers}
    roles = list(dict.fromkeys(layer.role for layer in report.layers))
    rows = [["LAYER", *(role.upper() for role in roles)]]
    for name in dict.fromkeys(layer.name for layer in report.layers):
        rows.append([name, *(_change_text(changes.get((name, role))) for role in roles)])
    print_table(rows)


def _change_text(change: "Change | None") -> str:
    if change is None:
        return ""
    if change.not_finite:
        return "NaN or Inf"
    percent = 100 * change.relative
    if 100 <= percent < 1e6:
        return f"{percent:,.0f}%"
    return f"{percent:.3g}%"
