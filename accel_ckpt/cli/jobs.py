"""The commands that start a job."""

import os
import sys
from inspect import Parameter, Signature
from itertools import starmap
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from accel_ckpt.cli.arguments import Json
from accel_ckpt.cli.printing import print_json, print_paragraphs, print_table
from accel_ckpt.cli.signals import exiting_on_sigterm
from accel_ckpt.errors import UsageError, size_text
from accel_ckpt.training.config import OPTIONS, TEXTS, Text

_GIVEN_ENVIRONMENT = dict(os.environ)


def doctor(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="Where the job would keep its checkpoints.")],
    mirror: Annotated[
        str | None, typer.Option(help="Also test a round trip to this folder or bucket.", metavar="URL")
    ] = None,
    params: Annotated[
        str | None, typer.Option(help="Estimate the saves of a model of this many parameters.", metavar="70B")
    ] = None,
    as_json: Json = False,
) -> None:
    """Check that saving and resuming work on this machine and folder; under a launcher, on all nodes."""
    from accel_ckpt.checkup.command import examined

    with exiting_on_sigterm(), examined(folder, mirror, params) as report:
        is_first = os.environ.get("RANK", "0") == "0"
        if is_first and as_json:
            print_json(report, ok=report.ok)
        elif is_first:
            rows: list[tuple[str, str, str]] = []
            for check in report.checks:
                rows.append((check.result, check.name, check.detail.replace("\n", " ")))
                if check.remedy:
                    rows.append((" ", " ", f"-> {check.remedy}"))
            print_table(rows)
        sys.stdout.flush()
    raise typer.Exit(0 if report.ok else 1)


def rehearse(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")],
    steps: Annotated[
        int, typer.Option(help="The steps to train before the save, and again after it.", metavar="N", min=1)
    ] = 7,
    as_json: Json = False,
) -> None:
    """Test whether a training command resumes to the same weights. The real run is not touched.

    The script needs a Trainer, or a CheckpointManager's `save_if_due`.
    """
    from accel_ckpt.rehearsal.command import rehearse

    with exiting_on_sigterm():
        report = rehearse(command, steps=steps, environment=_GIVEN_ENVIRONMENT, echo=True)
    if as_json:
        print_json(report, ok=report.ok)
    else:
        print_paragraphs([f"{report.result.capitalize()}. {report.summary}", *report.notes])
    if report.bytes and not as_json:
        print()
        rows = [
            ("rehearsed", f"{report.subject}, world size {report.ranks}"),
            ("checkpoint", f"{size_text(report.bytes)} at step {report.saved_step}"),
            ("stall", f"{report.stall_seconds:.2f} s"),
        ]
        if report.load_seconds:
            rows.append(("load", f"{report.load_seconds:.2f} s"))
        print_table(rows)
    raise typer.Exit(0 if report.ok else 1)


class RunCommand(TyperCommand):
    def parse_args(self, context: Any, arguments: list[str]) -> list[str]:
        """Lets `--background` stand without a value. The command's own arguments stay as they are."""
        switches = {name for option in self.params if getattr(option, "is_flag", False) for name in option.opts}
        at = 0
        while at < len(arguments) and arguments[at].startswith("--") and arguments[at] != "--":
            if arguments[at] == "--background" and arguments[at + 1 : at + 2] not in (["overlap"], ["true"], ["false"]):
                arguments[at] = "--background=true"
            is_one_word = "=" in arguments[at] or arguments[at] in switches
            at += 1 if is_one_word else 2
        return super().parse_args(context, arguments)


def run(command: list[str], restarts: int | None, hang_after: float | None, **options: Any) -> None:
    """Run a training command, unedited, with its checkpoints going through accel_ckpt."""
    from accel_ckpt.launch.run import run
    from accel_ckpt.rehearsal.records import VARIABLE

    flags = {name: str(value) for name, value in options.items() if value}
    if hang_after is not None and restarts is None:
        raise UsageError("--hang-after needs --restarts. With --restarts 0, a job that hangs is only ended.")
    if hang_after is not None and not hang_after > 0:
        raise UsageError(f"--hang-after cannot be {hang_after:g}: give a positive number of seconds, or inf.")
    if restarts is not None:
        flags["resume"] = "true"
    if restarts is None or VARIABLE in _GIVEN_ENVIRONMENT:  # A rehearsal ends and starts the command itself.
        run(command, flags, _GIVEN_ENVIRONMENT)
    from accel_ckpt.launch.restarts import run_with_restarts

    raise typer.Exit(run_with_restarts(command, flags, _GIVEN_ENVIRONMENT, restarts, hang_after))


def _flag(name: str, text: Text) -> Parameter:
    meaning = OPTIONS[name]["meaning"]
    if OPTIONS[name]["needs_a_loop"]:
        meaning = f"Trainer: {meaning[0].lower()}{meaning[1:]}"
    if not text.metavar:
        switch = typer.Option(False, f"--{name.replace('_', '-')}", help=meaning)
        return Parameter(name, Parameter.KEYWORD_ONLY, default=switch, annotation=bool)
    option = typer.Option(None, metavar=text.metavar, help=meaning)
    return Parameter(name, Parameter.KEYWORD_ONLY, default=option, annotation=str | None)


_COMMAND = Annotated[list[str], typer.Argument(metavar="-- COMMAND...")]
_RESTARTS = typer.Option(
    None, metavar="N", min=0, help="Restart after a failure or a hang, up to N times in a row. Implies --resume."
)
_HANG_AFTER = typer.Option(
    None,
    metavar="SECONDS",
    help="With --restarts: this long without progress is a hang. Default: learnt from the job, at least 600.",
)
_PARAMETERS = [
    Parameter("command", Parameter.KEYWORD_ONLY, annotation=_COMMAND),
    Parameter("restarts", Parameter.KEYWORD_ONLY, default=_RESTARTS, annotation=int | None),
    Parameter("hang_after", Parameter.KEYWORD_ONLY, default=_HANG_AFTER, annotation=float | None),
    *starmap(_flag, TEXTS.items()),
]
vars(run)["__signature__"] = Signature(_PARAMETERS)
run.__annotations__ = {parameter.name: parameter.annotation for parameter in _PARAMETERS}
