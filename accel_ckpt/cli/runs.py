"""The commands that work on a run's folder."""

import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from accel_ckpt.cli import printing
from accel_ckpt.cli.arguments import Json, Run, Source
from accel_ckpt.cli.listing import table_of
from accel_ckpt.cli.printing import metrics_text, print_json, print_notes, print_table
from accel_ckpt.cli.signals import exiting_on_sigterm
from accel_ckpt.errors import UsageError, escape, first_few, size_text

if TYPE_CHECKING:
    from accel_ckpt.commands.watch.command import Watched


def ls(run: Run, as_json: Json = False) -> None:
    """List a run's checkpoints, oldest first, and mark the best and the one that a resume would take."""
    from accel_ckpt.commands.ls import ls

    entries = ls(run)
    if as_json:
        print_json(entries)
        return
    print_table(table_of(entries) if entries else [["No checkpoints."]])
    if any(entry.state in ("damaged", "set aside") for entry in entries):
        print_notes(["Others may be damaged too: `accel-ckpt verify --all` reads every byte of each."])


def _count(text: str) -> Any:
    return typer.Option(None, metavar="N", help=text)


def prune(
    run: Run,
    keep_last: int | None = _count("Keep the newest N checkpoints, and remove the others."),
    keep_every: int | None = _count("Also keep the checkpoints whose step is a multiple of N."),
    keep_best: Annotated[
        str | None,
        typer.Option(
            metavar="[max:]METRIC", help="Also keep the checkpoint with the lowest METRIC, or with max: the highest."
        ),
    ] = None,
    keep_resumable: int | None = _count("Leave the newest N whole, and cut the other kept ones down to their weights."),
    abandoned: Annotated[bool, typer.Option("--abandoned", help="Remove checkpoints left by a rollback.")] = False,
    damaged: Annotated[bool, typer.Option("--damaged", help="Remove checkpoints with unreadable weights.")] = False,
    incomplete: Annotated[bool, typer.Option("--incomplete", help="Remove half-written checkpoints.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Carry out the plan. By default it is only shown.")] = False,
    as_json: Json = False,
) -> None:
    """Free disk space: remove checkpoints, or delete their optimizer state and keep the weights."""
    from accel_ckpt.commands.prune.command import prune

    done = prune(
        run,
        keep_last=keep_last,
        keep_every=keep_every,
        keep_best=keep_best,
        keep_resumable=keep_resumable,
        abandoned=abandoned,
        damaged=damaged,
        incomplete=incomplete,
        yes=yes,
    )
    if as_json:
        print_json(done, ok=done.ok)
    else:
        rows = [(c.name, c.action, (c.bytes and size_text(c.bytes)) or None, c.reason) for c in done.checkpoints]
        print_table([("CHECKPOINT", "ACTION", "FREES", "WHY"), *rows] if rows else [["No checkpoints."]])
        print_notes([*done.notes, *done.failures])
        if all(each.action == "keep" for each in done.checkpoints):
            print("Nothing was deleted." if yes else "There is nothing to delete.")
        else:
            freed = size_text(done.bytes)
            print(f"Freed {freed}." if yes else f"This would free {freed}. Add --yes to do it.")
        if not yes:
            print_notes(["No checksums were read. With --yes, those of the checkpoint to resume are checked first."])
    raise typer.Exit(0 if done.ok else 1)


def watch(
    run: Run,
    command: Annotated[
        list[str],
        typer.Argument(
            metavar="-- COMMAND...",
            help="{model} becomes a folder that from_pretrained loads. Also {checkpoint} and {step}.",
        ),
    ],
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="The model for {model}, if there are several.")
    ] = None,
    config: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="The model's config, if the checkpoints have none.")
    ] = None,
    once: Annotated[bool, typer.Option("--once", help="Exit when no checkpoint is waiting.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one line of JSON for each checkpoint.")] = False,
) -> None:
    """Run a command once on each checkpoint, in order, and wait for new ones."""
    from accel_ckpt.commands.watch.command import watch

    def report(turn: "Watched") -> None:
        if as_json:
            print(printing.as_json(turn), flush=True)
        elif turn.status == 0:
            print_notes([*turn.notes, f"Done: {turn.path}"])
        else:
            cause = turn.error or f"The command ended with status {turn.status}."
            print_notes([*turn.notes, f"Failed: {turn.path}. {cause}"])

    with exiting_on_sigterm():
        stdout = sys.__stderr__ if as_json else None
        turns = watch(run, command, model=model, config=config, once=once, report=report, stdout=stdout)
    raise typer.Exit(1 if any(turn.status != 0 for turn in turns) else 0)


def score(
    source: Source,
    scores: Annotated[list[str], typer.Argument(metavar="NAME=VALUE...", help="Such as accuracy=0.71.")],
    as_json: Json = False,
) -> None:
    """Record metrics for a saved checkpoint. ls, RUN@max:NAME and keep_best then use them."""
    from accel_ckpt.commands.score import score

    if wrong := [each for each in scores if "=" not in each]:
        raise UsageError(f"'{escape(wrong[0])}' is not a score. Write it as accuracy=0.71.")
    named: dict[str, Any] = {name: value for name, _, value in (each.rpartition("=") for each in scores)}
    done = score(source, named)
    recorded = {name: done.metrics[name] for name in named}
    if as_json:
        print_json(done)
    else:
        print(escape(f"Recorded {metrics_text(recorded)} for {done.path}."))


def save(
    run: Run,
    wait: Annotated[bool, typer.Option("--wait", help="Wait for the checkpoint, and print its path.")] = False,
    as_json: Json = False,
) -> None:
    """Ask the job that is running in RUN to save a checkpoint now."""
    from accel_ckpt.commands.save import save

    with exiting_on_sigterm():
        done = save(run, wait=wait)
    if as_json:
        print_json(done)
    else:
        print(escape(done.path or f"The job in {done.run} saves within two steps."))


def rollback(
    run: Run,
    to: Annotated[int, typer.Option(help="The step of the checkpoint to resume from.", metavar="STEP")],
    skip_steps: Annotated[int, typer.Option(help="Skip the batches of the N steps after it.", metavar="N")] = 0,
    as_json: Json = False,
) -> None:
    """Make the next resume start from an earlier checkpoint. Nothing is deleted."""
    from accel_ckpt.commands.rollback import rollback

    done = rollback(run, to=to, skip_steps=skip_steps)
    if as_json:
        print_json(done)
        return
    skipping = f", and skips the data of {skip_steps} steps" if skip_steps else ""
    print(f"The next resume with accel_ckpt takes {escape(done.path)}{skipping}.")
    if done.abandoned:
        print(f"Abandoned: {first_few(done.abandoned, 20)}. `accel-ckpt prune --abandoned` removes them.")
    print_notes(done.notes)
