"""The accel-ckpt command: arguments in, text out. Each command calls the public function of its name."""

import atexit
import dataclasses
import gc
import io
import json
import os
import signal
import sys
import time
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from accel_ckpt.errors import (
    CheckpointError,
    UsageError,
    describe_os_error,
    escape,
    first_few,
    needing_packages,
    size_text,
)

_GIVEN_ENVIRONMENT = dict(os.environ)
app = typer.Typer(
    help="Inspect, verify, convert and rescue training checkpoints. Exit status: 0 sound or equal; "
    "1 damaged, different or failed; 2 wrong usage.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Source = Annotated[str, typer.Argument(metavar="SRC", help="A checkpoint, a run's folder, a tag folder or a file.")]
Run = Annotated[str, typer.Argument(metavar="RUN", help="The folder that holds a run's checkpoints.")]
Destination = Annotated[str, typer.Argument(metavar="DST", help="The folder to write.")]
Tag = Annotated[str | None, typer.Option("--tag", "-t", help="A DeepSpeed tag folder in SRC. Default: the newest.")]
Model = Annotated[str | None, typer.Option(help="Which model, if there are several.")]
Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]


@app.command()
def ls(run: Run) -> None:
    """List a run's checkpoints, oldest first: step, age, size, state and metrics."""
    from accel_ckpt.commands.ls import ls

    rows = [
        (c.name, c.step, c.created and _age(c.created), c.bytes and size_text(c.bytes), c.state, _metrics(c.metrics))
        for c in ls(run)
    ]
    _print_table([("CHECKPOINT", "STEP", "AGE", "SIZE", "STATE", "METRICS"), *rows] if rows else [["No checkpoints."]])


@app.command()
def inspect(source: Source, as_json: Json = False, tag: Tag = None) -> None:
    """Show a checkpoint's format, ranks, models and parameters, and what it can resume."""
    from accel_ckpt.commands.inspect import inspect

    report = inspect(source, tag=tag)
    if as_json:
        _print_json(report)
    else:
        facts = {
            "path": report.path,
            "manifest": "yes" if report.has_manifest else "no",
            "step": report.step,
            "ranks": report.world_size,
            "can resume": ", ".join(report.can_resume) or "nothing",
            "metrics": _metrics(report.metrics),
            "written with": ", ".join(f"{name} {version}" for name, version in report.versions.items()),
        }
        _print_table((key, value) for key, value in facts.items() if value not in (None, ""))
        print()
        heading = ("MODEL", "FORMAT", "DTYPE", "TENSORS", "PARAMETERS", "FROZEN", "OPTIMIZER")
        rows = [
            (m.name, m.format, m.dtype, m.tensors, m.parameters, m.frozen_parameters, ", ".join(m.optimizer_slots))
            for m in report.models
        ]
        _print_table([heading, *rows])
        _print_paragraphs(report.problems)
        _print_notes(report.notes)
    raise typer.Exit(1 if report.problems else 0)


@app.command()
def verify(source: Source, as_json: Json = False, tag: Tag = None) -> None:
    """Read every byte, and report each damaged file with its cause and the next step."""
    from accel_ckpt.commands.verify import verify

    report = verify(source, tag=tag)
    if as_json:
        _print_json(report, ok=report.ok)
    else:
        verdict = "is sound" if report.ok else f"has {len(report.problems)} bad file{'s' * (len(report.problems) > 1)}"
        print(f"{escape(report.path)} {verdict} ({report.files} checked, {size_text(report.bytes)}).")
        _print_paragraphs([*report.problems, *report.notes])
    raise typer.Exit(0 if report.ok else 1)


@app.command()
def convert(
    source: Source,
    destination: Destination,
    dtype: Annotated[str | None, typer.Option(help="float32, bfloat16 or float16. Default: as trained.")] = None,
    to: Annotated[str, typer.Option(help="hf, or DeepSpeed's universal format.", metavar="hf|universal")] = "hf",
    model: Model = None,
    rename: Annotated[str | None, typer.Option(help="A JSON file of name patterns.", metavar="FILE")] = None,
    config: Annotated[str | None, typer.Option(help="The model's folder or Hub name, if SRC has no config.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace an earlier output in DST.")] = False,
    tag: Tag = None,
    max_shard_size: Annotated[
        str | None, typer.Option("--max-shard-size", "--max_shard_size", help="Such as 5GB. Default: 50GB.")
    ] = None,
    exclude_frozen_parameters: Annotated[
        bool,
        typer.Option("--exclude-frozen-parameters", "--exclude_frozen_parameters", help="Write trained ones only."),
    ] = False,
    _safe: Annotated[bool, typer.Option("--safe_serialization", "--safe-serialization", hidden=True)] = True,
) -> None:
    """Write the weights as a safetensors folder that from_pretrained loads."""
    from accel_ckpt.commands.convert import convert

    done = convert(
        source,
        destination,
        dtype=dtype,
        to=to,  # type: ignore[arg-type]
        rename=rename,
        model=model,
        config=config,
        force=force,
        tag=tag,
        max_shard_size=max_shard_size,
        exclude_frozen_parameters=exclude_frozen_parameters,
    )
    _print_notes(done.notes)
    print(f"Wrote {done.tensors} tensors ({size_text(done.bytes)}) from {escape(done.source)} to {escape(done.path)}.")


@app.command()
def diff(
    first: Annotated[str, typer.Argument(metavar="A")],
    second: Annotated[str, typer.Argument(metavar="B")],
    model: Model = None,
    as_json: Json = False,
) -> None:
    """Compare two checkpoints tensor by tensor, across formats."""
    from accel_ckpt.commands.diff import diff

    report = diff(first, second, model=model)
    if as_json:
        _print_json(report, equal=report.equal)
    else:
        _print_notes(report.notes)
        _print_table((difference.name, difference.detail) for difference in report.differences)
        count = len(report.differences)
        print(f"{count} of {report.compared} tensors differ." if count else f"All {report.compared} tensors are equal.")
    raise typer.Exit(0 if report.equal else 1)


@app.command()
def recover(
    source: Source,
    destination: Destination,
    like: Annotated[str | None, typer.Option(help="Another checkpoint of the run, for a lost .metadata.")] = None,
    config: Annotated[
        str | None, typer.Option(help="The model's folder, Hub name or state dict, failing that.")
    ] = None,
) -> None:
    """Write the best that can be had from a broken checkpoint, and say how sure each tensor is."""
    from accel_ckpt.commands.recover.command import recover
    from accel_ckpt.commands.recover.standing import PROVED

    report = recover(source, destination, like=like, config=config)
    rows = [(m, name, t.standing, t.reason) for m, named in report.tensors.items() for name, t in named.items()]
    if unproved := [row for row in rows if row[2] != PROVED]:
        _print_table([("MODEL", "TENSOR", "STANDING", "WHY"), *unproved])
    if proved := len(rows) - len(unproved):
        print(f"{'The other' if unproved else 'All'} {proved} tensors are proved by checksum.")
    _print_notes(report.notes)
    written = "a whole checkpoint, to resume from or convert," if report.is_whole else "the weights, to convert,"
    print(f"Wrote {written} and the report to {escape(report.path)}.")
    raise typer.Exit(1 if report.lost else 0)


@app.command()
def copy(
    source: Source, destination: Annotated[str, typer.Argument(metavar="DST", help="A new folder or URL.")]
) -> None:
    """Copy a checkpoint to or from a URL, verified. An interrupted download goes on when run again."""
    from accel_ckpt.commands.copy import copy

    done = copy(source, destination)
    _print_notes(done.notes)
    print(f"Copied {done.files} files ({size_text(done.bytes)}) from {escape(done.source)} to {escape(done.path)}.")


@app.command()
def rollback(
    run: Run,
    to: Annotated[int, typer.Option(help="The step of the checkpoint to go on from.", metavar="STEP")],
    skip_steps: Annotated[int, typer.Option(help="Pass over the data of this many steps.", metavar="N")] = 0,
    as_json: Json = False,
) -> None:
    """Make the next resume go on from an earlier checkpoint. Nothing is deleted."""
    from accel_ckpt.commands.rollback import rollback

    done = rollback(run, to=to, skip_steps=skip_steps)
    if as_json:
        _print_json(done)
        return
    skipping = f", and passes over the data of {skip_steps} steps" if skip_steps else ""
    print(f"The next resume takes {escape(done.path)}{skipping}.")
    if done.abandoned:
        print(f"Abandoned, and yours to delete: {first_few(done.abandoned, 20)}.")


@app.command()
def doctor(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="Where the job would keep its checkpoints.")],
    mirror: Annotated[str | None, typer.Option(help="A folder or bucket, for a round trip.", metavar="URL")] = None,
    params: Annotated[str | None, typer.Option(help="Forecast saves of such a model.", metavar="70B")] = None,
    as_json: Json = False,
) -> None:
    """Prove that checkpoints work on this machine and folder; under torchrun, on all nodes."""
    with needing_packages("doctor"):
        from accel_ckpt.checkup.command import doctor

    earlier = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # So that it clears up.
    try:
        report = doctor(folder, mirror=mirror, params=params)
    finally:
        signal.signal(signal.SIGTERM, earlier)
    if "TORCHELASTIC_RUN_ID" in os.environ:  # torchrun stops all ranks once one has failed, perhaps before this prints.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    is_first = os.environ.get("RANK", "0") == "0"
    if is_first and as_json:
        _print_json(report, ok=report.ok)
    elif is_first:
        rows: list[tuple[str, str, str]] = []
        for check in report.checks:
            rows.append((check.result, check.name, check.detail.replace("\n", " ")))
            rows += [(" ", " ", f"-> {check.remedy}")] * bool(check.remedy)
        _print_table(rows)
    raise typer.Exit(0 if report.ok else 1)


class _Run(TyperCommand):
    def parse_args(self, context: Any, arguments: list[str]) -> list[str]:
        """Lets `--background` stand without a value."""
        for at, argument in enumerate(arguments[: arguments.index("--") if "--" in arguments else None]):
            if argument == "--background" and arguments[at + 1 : at + 2] not in (["overlap"], ["true"], ["false"]):
                arguments[at] = "--background=true"
                break
        return super().parse_args(context, arguments)


def _flag(metavar: str, text: str) -> Any:
    return typer.Option(None, metavar=metavar, help=text)


@app.command(cls=_Run, context_settings={"allow_interspersed_args": False})
def run(
    context: typer.Context,
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")],
    resume: Annotated[bool, typer.Option("--resume", help="Trainer: go on, though the script does not ask.")] = False,
    background: str | None = _flag("[overlap]", "Write checkpoints beside training."),
    every_steps: str | None = _flag("N", "Trainer: also save after this many steps."),
    every_minutes: str | None = _flag("N", "Trainer: also save after this many minutes."),
    keep_last: str | None = _flag("N", "Keep only the newest so many."),
    keep_every: str | None = _flag("N", "Also keep those whose step is a multiple of this."),
    keep_best: str | None = _flag("[max:]METRIC", "Trainer: also keep the one with the lowest, or highest, value."),
    mirror: str | None = _flag("URL", "A folder or bucket that receives each checkpoint."),
    frozen: str | None = _flag("save|skip", "Whether to save frozen weights."),
    unsharded: str | None = _flag("false|DTYPE", "The copy that from_pretrained loads."),
    convert_on: str | None = _flag("rank0|all", "Who writes that copy."),
    hyperparameters: str | None = _flag("script", "Trainer: resume with the script's learning rate and schedule."),
    root: str | None = _flag("DIR", "Where an Accelerate script keeps its checkpoints, if not in `project_dir`."),
    storage: str | None = _flag("shared|local", "Whether the nodes share the folder. Default: found out."),
    timeout: str | None = _flag("SECONDS", "Without progress, after which a save or a load fails."),
) -> None:
    """Run a training command, unedited, with its checkpoints going through accel_ckpt."""
    from accel_ckpt.launch.run import run

    flags = {name: str(value) for name, value in context.params.items() if value and name != "command"}
    run(command, flags, _GIVEN_ENVIRONMENT)


def _age(created: datetime) -> str:
    seconds = max(time.time() - created.timestamp(), 0)
    unit, length = next((u for u in (("d", 86400), ("h", 3600), ("min", 60)) if seconds >= 2 * u[1]), ("s", 1))
    return f"{seconds // length:.0f} {unit}"


def _metrics(metrics: dict[str, float]) -> str:
    return " ".join(f"{name}={value:.4g}" for name, value in metrics.items())


def _print_table(rows: Iterable[Sequence[object]]) -> None:
    """Plain columns, one row a line, so that the output can be searched and a long path is never folded."""
    cells = [["-" if c in (None, "") else escape(c) for c in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def _print_paragraphs(paragraphs: Iterable[object]) -> None:
    for paragraph in paragraphs:
        print(f"\n{_lines(paragraph)}")


def _print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        print(_lines(note), file=sys.stderr)


def _lines(text: object) -> str:
    return "\n".join(map(escape, str(text).split("\n")))


def _print_json(report: Any, **verdict: bool) -> None:
    text = json.dumps({**verdict, **dataclasses.asdict(report)}, default=str)
    print(json.dumps(json.loads(text, parse_constant=str), indent=2))  # JSON has no NaN, so it goes as a string.


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy would start a thread for each core, and we use none.
    gc.set_threshold(50_000)  # Imports make many objects and no garbage.
    atexit.register(gc.freeze)  # Nor is there any need to look for garbage on the way out.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="accel-ckpt")
    except CheckpointError as error:
        _print_notes([str(error)])
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except OSError as error:
        _print_notes([describe_os_error("use", "a file", error)])
        sys.exit(1)
