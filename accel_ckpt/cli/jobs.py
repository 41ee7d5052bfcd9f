"""The commands that start a job."""

import os
import signal
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from accel_ckpt.cli.arguments import Json
from accel_ckpt.cli.printing import print_json, print_table
from accel_ckpt.cli.signals import exiting_on_sigterm
from accel_ckpt.errors import (
    needing_packages,
)

_GIVEN_ENVIRONMENT = dict(os.environ)


def doctor(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="Where the job would keep its checkpoints.")],
    mirror: Annotated[str | None, typer.Option(help="A folder or bucket, for a round trip.", metavar="URL")] = None,
    params: Annotated[str | None, typer.Option(help="Forecast saves of such a model.", metavar="70B")] = None,
    as_json: Json = False,
) -> None:
    """Prove that checkpoints work on this machine and folder; under torchrun, on all nodes."""
    with needing_packages("doctor"):
        from accel_ckpt.checkup.command import doctor

    with exiting_on_sigterm():
        report = doctor(folder, mirror=mirror, params=params)
    if "TORCHELASTIC_RUN_ID" in os.environ:  # torchrun stops all ranks once one has failed, perhaps before this prints.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    is_first = os.environ.get("RANK", "0") == "0"
    if is_first and as_json:
        print_json(report, ok=report.ok)
    elif is_first:
        rows: list[tuple[str, str, str]] = []
        for check in report.checks:
            rows.append((check.result, check.name, check.detail.replace("\n", " ")))
            rows += [(" ", " ", f"-> {check.remedy}")] * bool(check.remedy)
        print_table(rows)
    raise typer.Exit(0 if report.ok else 1)


class RunCommand(TyperCommand):
    def parse_args(self, context: Any, arguments: list[str]) -> list[str]:
        """Lets `--background` stand without a value. The command's own arguments stay as they are."""
        at = 0
        while at < len(arguments) and arguments[at].startswith("--") and arguments[at] != "--":
            if arguments[at] == "--background" and arguments[at + 1 : at + 2] not in (["overlap"], ["true"], ["false"]):
                arguments[at] = "--background=true"
            at += 1 if "=" in arguments[at] or arguments[at] == "--resume" else 2
        return super().parse_args(context, arguments)


def _flag(metavar: str, text: str) -> Any:
    return typer.Option(None, metavar=metavar, help=text)


def run(
    context: typer.Context,
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")],
    resume: Annotated[
        bool, typer.Option("--resume", help="Trainer: resume even if the script does not ask to.")
    ] = False,
    background: str | None = _flag("[overlap]", "Write checkpoints beside training."),
    every_steps: str | None = _flag("N", "Trainer: also save after this many steps."),
    every_minutes: str | None = _flag("N", "Trainer: also save after this many minutes."),
    keep_last: str | None = _flag("N", "Keep only the newest N."),
    keep_every: str | None = _flag("N", "Also keep those whose step is a multiple of this."),
    keep_best: str | None = _flag("[max:]METRIC", "Trainer: also keep the one with the lowest, or highest, value."),
    keep_resumable: str | None = _flag("N", "Cut all but the newest N down to their weights."),
    mirror: str | None = _flag("URL", "A folder or bucket that receives each checkpoint."),
    frozen: str | None = _flag("save|skip", "Whether to save frozen weights."),
    unsharded: str | None = _flag("false|DTYPE", "The copy that from_pretrained loads."),
    convert_on: str | None = _flag("rank0|all", "Who writes that copy."),
    hyperparameters: str | None = _flag("script", "Trainer: resume with the script's learning rate and schedule."),
    root: str | None = _flag("DIR", "Where an Accelerate script keeps its checkpoints, if not in `project_dir`."),
    storage: str | None = _flag("shared|local", "Whether the nodes share the folder. Default: test it."),
    timeout: str | None = _flag("SECONDS", "Fail a save or a load after this long without progress."),
) -> None:
    """Run a training command, unedited, with its checkpoints going through accel_ckpt."""
    from accel_ckpt.launch.run import run

    flags = {name: str(value) for name, value in context.params.items() if value and name != "command"}
    run(command, flags, _GIVEN_ENVIRONMENT)
