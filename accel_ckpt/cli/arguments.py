"""The arguments that several commands take."""

from typing import Annotated

import typer

Source = Annotated[
    str,
    typer.Argument(
        metavar="SRC",
        help="A checkpoint, a weights file, or a run's folder for its newest checkpoint, as a path or a URL. "
        "RUN@400, RUN@best and RUN@max:METRIC choose another of the run.",
    ),
]
Run = Annotated[str, typer.Argument(metavar="RUN", help="The folder that holds a run's checkpoints.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result, or the error, as JSON.")]
