"""The arguments that several commands take."""

from typing import Annotated

import typer

Source = Annotated[
    str,
    typer.Argument(metavar="SRC", help="A checkpoint, a file, a run's folder, or RUN@400, RUN@best, RUN@max:METRIC."),
]
Run = Annotated[str, typer.Argument(metavar="RUN", help="The folder that holds a run's checkpoints.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result, or the error, as JSON.")]
