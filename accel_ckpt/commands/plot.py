"""The picture of `status --plot`: a run's loss, with its checkpoints, restarts and rollbacks."""

from pathlib import Path
from typing import Any

from accel_ckpt.catalog.timeline import Loss, Timeline
from accel_ckpt.errors import CheckpointError, UsageError, escape, reporting_os_errors


def draw(file: Path, title: str, timeline: Timeline, checkpoints: list[int]) -> None:
    """`checkpoints` are the steps of those that are still there."""
    try:
        from matplotlib.figure import Figure  # Not pyplot, which would choose a backend for the caller's process.
    except ImportError as error:
        raise CheckpointError("A plot needs matplotlib. Install it with `pip install matplotlib`.") from error
    figure = Figure(figsize=(10, 5), dpi=120, layout="constrained")
    if file.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise UsageError(f"The name {escape(file)} does not say which kind of picture. End it in .png, .svg or .pdf.")
    axes = figure.subplots()
    axes.set_title(title, parse_math=False)
    axes.set(xlabel="step", ylabel="training loss")
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    axes.grid(alpha=0.2)
    _curve(axes, timeline.losses, label="loss", color="tab:blue", linewidth=1.2, zorder=3)
    for losses in timeline.undone:  # Wide, since an exact resume draws the same curve over it.
        _curve(axes, losses, label="steps that were undone", color="tab:orange", linewidth=4, alpha=0.35)
    if not (timeline.losses or timeline.undone):
        axes.text(0.5, 0.5, "The job has recorded no loss.", ha="center", transform=axes.transAxes)
    _marks(axes, checkpoints, label="checkpoint", color="tab:green")
    removed = sorted(set(timeline.saves) - set(checkpoints))
    _marks(axes, removed, label="removed or abandoned", color="tab:green", markerfacecolor="none")
    for step in timeline.rollbacks:
        axes.axvline(step, label="rollback", color="tab:purple", linewidth=5, alpha=0.35)
    for step in timeline.restarts:
        axes.axvline(step, label="restart", color="tab:red", linestyle="--", linewidth=1)
    handles, labels = axes.get_legend_handles_labels()
    if by_label := dict(zip(labels, handles, strict=True)):
        figure.legend(by_label.values(), by_label.keys(), loc="outside lower center", ncols=6, frameon=False)
    with reporting_os_errors("write", file):
        figure.savefig(file)


def _curve(axes: Any, losses: list[Loss], **style: Any) -> None:
    if losses:
        axes.plot(*zip(*losses, strict=True), marker="." if len(losses) == 1 else None, **style)


def _marks(axes: Any, steps: list[int], **style: Any) -> None:
    """Along the lower edge."""
    if steps:
        axes.plot(steps, [0.02] * len(steps), "^", transform=axes.get_xaxis_transform(), zorder=4, **style)
