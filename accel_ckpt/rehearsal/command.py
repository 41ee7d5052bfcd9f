"""`rehearse`: one start of the command that saves and trains on, and two that resume from that save."""

import os
import shutil
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from accel_ckpt.errors import UsageError, first_few, require_positive
from accel_ckpt.launch.processes import program_of
from accel_ckpt.rehearsal.compare import Difference, compare, stands_still
from accel_ckpt.rehearsal.records import Events, Plan
from accel_ckpt.rehearsal.starts import Command, StartFailed, start

STEPS = 7
"""A prime, so that the save falls in the middle of whatever a script does every few steps."""
_PATIENCE, _LEAST_SECONDS = 10, 120
"""A resumed start counts as hung after this multiple of the first start's time, and at least these seconds."""


@dataclass
class Rehearsal:
    result: Literal["exact", "within noise", "different", "failed"] = "failed"
    summary: str = ""
    difference: Difference | None = None
    subject: str | None = None
    """The class of the Trainer or manager that was rehearsed."""
    ranks: int | None = None
    saved_step: int | None = None
    last_step: int | None = None
    bytes: int | None = None
    stall_seconds: float | None = None
    load_seconds: float | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return self.result in ("exact", "within noise")


def rehearse(
    command: Sequence[str | os.PathLike[str]],
    *,
    steps: int = STEPS,
    environment: Mapping[str, str] | None = None,
    echo: bool = False,
) -> Rehearsal:
    """Tries whether a training command resumes to the same batches, learning rates, losses and weights.

    The script needs a Trainer, or a manager's `save_if_due`. It is started three times, and each time killed after a
    few steps. Its checkpoints go into a temporary folder, and its mirror, trackers and uploads are switched off.

    Args:
        command: The program and its arguments, with any launcher.
        steps: How many to take before the save, and how many after it.
        environment: The command's variables. By default those of this process.
        echo: Copy the command's output to stderr.

    Returns:
        The `result`, which is "exact", "within noise", "different" or "failed", and `ok` for the first two. Also a
        `summary`, the first `difference`, and the save's `bytes`, `stall_seconds` and `load_seconds`.

    Raises:
        ValueError: The command is no program, or `steps` is not a positive whole number.

    Example:
        >>> rehearsal = accel_ckpt.rehearse(["torchrun", "--nproc-per-node=8", "train.py"])
        >>> assert rehearsal.ok, rehearsal.summary
    """
    require_positive("steps", steps, int)
    if isinstance(command, str) or not command:
        raise UsageError('`command` is a list of the program and its arguments, as in ["python", "train.py"].')
    line = [os.fspath(word) for word in command]
    program_of(line)
    if environment is None:
        environment = os.environ
    report = Rehearsal()
    with tempfile.TemporaryDirectory(prefix="accel_ckpt-rehearsal-") as folder:
        try:
            _rehearse(Command(line, environment, echo), Path(folder).resolve(), steps, report)
        except StartFailed as error:
            report.summary = str(error)
    return report


def _rehearse(command: Command, folder: Path, steps: int, report: Rehearsal) -> None:
    began = time.monotonic()
    plan, unbroken = _save_and_train_on(command, folder, steps, report)
    seconds = max(_PATIENCE * (time.monotonic() - began), _LEAST_SECONDS)
    starts = [unbroken]
    for name in ("resumed", "resumed-again"):
        _remove_later_saves(starts[-1], plan)
        try:
            starts.append(start(command, replace(plan, folder=str(folder / name)), seconds))
        except StartFailed as error:
            raise StartFailed(f"The save at step {plan.saved_step} was not resumed. {error}") from error
    report.load_seconds = max((event["load_seconds"] for event in starts[1]["step"]), default=None)
    report.difference, noise, variables = compare(plan.saved_step, *starts)
    if variables:
        report.notes.append(
            f"These variables of the script have another value after a resume: {first_few(variables, 8)}. They did "
            "not change these steps. Check that none matters later, as an average of weights or a best score would."
        )
    compared = f"steps {plan.saved_step + 1} to {report.last_step}"
    if stands_still(unbroken):
        report.notes.append(
            f"The weights did not change in {compared}, so these show little. Check the loss and the learning rate."
        )
    if difference := report.difference:
        report.result = "different"
        report.summary = f"After a resume from step {plan.saved_step}, {difference.detail}.\n{difference.cause}"
    elif noise is None:
        report.result = "exact"
        report.summary = f"After a resume, {compared} have the same batches, learning rates, losses and weights."
    else:
        report.result = "within noise"
        report.summary = (
            f"After a resume, {compared} have the same batches and learning rates. "
            f"Losses and weights differ about as much as between two resumes, whose weights end {noise:.1e} apart."
        )


def _save_and_train_on(command: Command, folder: Path, steps: int, report: Rehearsal) -> tuple[Plan, Events]:
    """Returns the plan for a resume from its save, and what it did."""
    plan = Plan(str(folder / f"unbroken-{steps}"), str(folder / "files"), steps)
    events = start(command, plan)
    if not events["step"]:
        raise StartFailed(
            "The command ended without a training step of a Trainer, or one that was followed by `save_if_due`. "
            "A rehearsal needs one of the two. For another script, compare the last checkpoints of a resumed and an "
            "uninterrupted run with `accel-ckpt diff`."
        )
    subject, taken = events["subject"][0], sorted({event["step"] for event in events["step"]})
    report.subject, report.ranks, report.last_step = subject["name"], subject["ranks"], taken[-1]
    if len(events["subject"]) < subject["ranks"]:
        raise StartFailed("Not all ranks were heard from. On several machines, set TMPDIR to a folder that they share.")
    if not any(save["step"] < taken[-1] for save in events["saved"]):
        half = (len(taken) - 1) // 2
        fewer = half if half % 2 else half + 1  # Odd, for the reason that STEPS is a prime.
        if len(taken) < 2 or fewer >= steps:
            raise StartFailed(f"Training ended at step {taken[-1]}. A rehearsal needs a save, and a step after it.")
        shutil.rmtree(plan.shadow, ignore_errors=True)
        return _save_and_train_on(command, folder, fewer, report)
    checkpoint, saved_step = events["saved"][0]["folder"], events["saved"][0]["step"]
    report.saved_step = saved_step
    report.bytes = sum(path.stat().st_size for path in Path(checkpoint).rglob("*") if path.is_file())
    report.stall_seconds = max(event["stall_seconds"] for event in events["step"])
    report.notes += dict.fromkeys(event["text"] for event in events["note"])
    if not events["done"] or events["done"][0]["is_early"]:
        report.notes.append(f"Training ended by itself at step {taken[-1]}. What comes after it was not rehearsed.")
    return replace(plan, checkpoint=checkpoint, saved_step=saved_step), events


def _remove_later_saves(events: Events, plan: Plan) -> None:
    """The script's own, which it would take for the newest."""
    for folder in {event["folder"] for event in events["later save"]} - {plan.checkpoint}:
        if Path(folder).is_relative_to(plan.shadow):
            shutil.rmtree(folder, ignore_errors=True)
