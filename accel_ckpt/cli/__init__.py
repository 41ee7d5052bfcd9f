"""The accel-ckpt command: arguments in, text out. Each command calls the public function of its name."""

import atexit
import gc
import io
import os
import sys
from itertools import takewhile
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from accel_ckpt.cli import checkpoints, comparing, jobs, runs, status
from accel_ckpt.cli.printing import print_json, print_notes
from accel_ckpt.errors import CheckpointError, UsageError, describe_os_error
from accel_ckpt.store.remote.base import without_secrets


class _Commands(TyperGroup):
    def parse_args(self, context: Any, args: list[str]) -> list[str]:
        """Typer's help would show `<bool>` after a switch, as if that took a value."""
        for command in (self, *self.commands.values()):
            for parameter in command.get_params(context):
                if getattr(parameter, "is_flag", False):
                    parameter.metavar = ""
        return super().parse_args(context, args)

    def invoke(self, context: Any) -> Any:
        """Prints an error as a message without a traceback, and with `--json` also as JSON."""
        as_json = "--json" in takewhile(lambda word: word != "--", context.args)
        try:
            return super().invoke(context)
        except BrokenPipeError:
            raise
        except (CheckpointError, OSError) as error:
            message = describe_os_error("use", "a file", error) if isinstance(error, OSError) else str(error)
            print_notes([message])
            if as_json:
                print_json({"ok": False, "error": message, "problems": getattr(error, "problems", ())})
            raise typer.Exit(2 if isinstance(error, UsageError) else 1) from error
        except Exception as error:
            if hasattr(error, "format_message") and hasattr(error, "message"):  # Typer does not export that class.
                error.message = without_secrets(error.message)  # It quotes the argument that it did not expect.
                if as_json:
                    print_json({"ok": False, "error": error.format_message(), "problems": ()})
            raise


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"accel-ckpt {version('accel_ckpt')}")
        raise typer.Exit


def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
    _local_rank: Annotated[int, typer.Option("--local_rank", hidden=True)] = 0,  # The deepspeed launcher passes it.
) -> None:
    """Inspect, verify, convert, prune and rescue training checkpoints.

    Exit status: 0 sound or equal; 1 damaged, different or failed; 2 wrong usage.
    """


app = typer.Typer(
    cls=_Commands,
    callback=_options,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_PANELS: dict[str, list[Any]] = {
    "A checkpoint": [
        checkpoints.inspect,
        checkpoints.verify,
        checkpoints.convert,
        comparing.diff,
        checkpoints.recover,
        checkpoints.copy,
    ],
    "A run": [status.status, runs.ls, runs.prune, runs.watch, runs.score, runs.save, runs.rollback],
    "A job": [jobs.doctor],
}
for _panel, _commands in _PANELS.items():
    for _command in _commands:
        app.command(rich_help_panel=_panel)(_command)
app.command(context_settings={"allow_interspersed_args": False}, rich_help_panel="A job")(jobs.rehearse)
app.command(cls=jobs.RunCommand, context_settings={"allow_interspersed_args": False}, rich_help_panel="A job")(jobs.run)


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy would start a thread for each core, and we use none.
    gc.set_threshold(50_000)  # Imports make many objects and no garbage.
    atexit.register(gc.freeze)  # Nor is there any need to look for garbage on the way out.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="accel-ckpt")
