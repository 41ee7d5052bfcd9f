"""The `status` command, and its one screen."""

import time
from typing import TYPE_CHECKING, Annotated

import typer

from accel_ckpt.cli.arguments import Json, Run
from accel_ckpt.cli.printing import print_json, print_table
from accel_ckpt.errors import escape

if TYPE_CHECKING:
    from accel_ckpt.commands.status import Attempt, Status

_ATTEMPTS_SHOWN, _CAUSE_COLUMNS = 8, 48


def status(
    run: Run,
    plot: Annotated[
        str | None, typer.Option(metavar="FILE", help="Draw the loss with checkpoints, restarts and rollbacks.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Say whether a run's job is alive, what a crash would cost, and where the time went."""
    from accel_ckpt.commands.status import status

    found = status(run, plot=plot)
    if as_json:
        print_json(found, ok=found.ok)
    else:
        _show(found)
    raise typer.Exit(0 if found.ok else 1)


def _show(found: "Status") -> None:
    total = f" of {found.total_steps:,}" if found.total_steps else ""
    loss = "" if found.loss is None else f", loss {found.loss:.4g}"
    print(escape(f"{found.path}: {found.state} at step {found.step:,}{total}{loss}"))
    if found.cause:
        print(escape(f"Cause: {found.cause}"))
    if found.attempts:
        last = found.attempts[-1]
        ago = _duration(max(time.time() - last.last_active.timestamp(), 0))
        print(escape(f"Last active {ago} ago. Rank 0: process {last.pid} on {last.host}."))
    print(escape(_at_stake(found)))
    if whole := sum(found.seconds.values()):
        print()
        shares = [(name, _duration(seconds), f"{seconds / whole:.0%}") for name, seconds in found.seconds.items()]
        print_table([("TIME", _duration(whole), "100%"), *shares])
    if found.attempts:
        print()
        rows = [_row(number, attempt) for number, attempt in enumerate(found.attempts, 1)]
        print_table([("START", "AT", "RANKS", "STEPS", "STATE", "CAUSE"), *rows[-_ATTEMPTS_SHOWN:]])


def _at_stake(found: "Status") -> str:
    source = (found.checkpoint or "").rpartition("/")[2]
    if found.is_autosave:
        source = f"the autosave of step {found.saved_step:,}"
    if found.state == "finished":
        return f"The newest checkpoint is {source}." if source else "It has no checkpoint."
    steps = f"{found.unsaved_steps:,} step{'' if found.unsaved_steps == 1 else 's'}"
    cost = f"{steps} ({_duration(found.unsaved_seconds)})" if found.unsaved_steps else "no step"
    if found.state in ("running", "stalled"):
        outcome = f"it would go on from {source}" if source else "nothing is saved"
        return f"A crash now would cost {cost}: {outcome}."
    return f"A restart goes on from {source or 'the beginning'}, and repeats {cost}."


def _row(number: int, attempt: "Attempt") -> tuple[object, ...]:
    cause = attempt.cause or ""
    if len(cause) > _CAUSE_COLUMNS:
        cause = f"{cause[: _CAUSE_COLUMNS - 3]}..."
    steps = f"{attempt.first_step}-{attempt.last_step}"
    return number, f"{attempt.started:%b %d %H:%M:%S}", attempt.ranks, steps, attempt.state, cause


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"
