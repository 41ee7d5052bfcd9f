"""The commands that work on one checkpoint."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Annotated

import typer

from accel_ckpt.cli.arguments import Json, Source
from accel_ckpt.cli.printing import metrics_text, print_json, print_notes, print_paragraphs, print_table
from accel_ckpt.errors import DamageError, escape, size_text

Target = Annotated[str, typer.Argument(metavar="DST", help="The folder to write, as a path or a URL.")]
Tag = Annotated[str | None, typer.Option("--tag", "-t", help="A DeepSpeed tag folder in SRC. Default: the newest.")]
Model = Annotated[str | None, typer.Option(metavar="NAME", help="The model to use, if the checkpoint has several.")]


def inspect(source: Source, as_json: Json = False, tag: Tag = None) -> None:
    """Show a checkpoint's format, ranks, models and parameters, and what it can resume."""
    from accel_ckpt.commands.inspect import inspect

    report = inspect(source, tag=tag)
    if as_json:
        print_json(report)
    else:
        facts = {
            "path": report.path,
            "manifest": "yes" if report.has_manifest else "no",
            "step": report.step,
            "ranks": report.world_size,
            "can resume": ", ".join(report.can_resume) or "nothing",
            "metrics": metrics_text(report.metrics),
            "written with": ", ".join(f"{name} {version}" for name, version in report.versions.items()),
        }
        print_table((key, value) for key, value in facts.items() if value not in (None, ""))
        print()
        heading = ("MODEL", "FORMAT", "DTYPE", "TENSORS", "PARAMETERS", "FROZEN", "OPTIMIZER")
        rows = [
            (m.name, m.format, m.dtype, m.tensors, m.parameters, m.frozen_parameters, ", ".join(m.optimizer_slots))
            for m in report.models
        ]
        print_table([heading, *rows])
        print_paragraphs(report.problems)
        print_notes(report.notes)
    raise typer.Exit(1 if report.problems else 0)


def verify(
    source: Source,
    every: Annotated[
        bool, typer.Option("--all", help="Check every checkpoint of the run, not only the newest.")
    ] = False,
    as_json: Json = False,
    tag: Tag = None,
) -> None:
    """Check every byte of a checkpoint, and report each damaged file with its cause and the next step."""
    from accel_ckpt.commands.verify import verify

    report = verify(source, tag=tag, all=every)
    if as_json:
        print_json(report, ok=report.ok)
    else:
        for each in report.checkpoints or [report]:
            files = "file" if len(each.problems) == 1 else "files"
            verdict = "is sound" if each.ok else f"has {len(each.problems)} bad {files}"
            print(f"{escape(each.path)} {verdict} ({each.files} checked, {size_text(each.bytes)}).")
        of_each = (note for each in report.checkpoints for note in each.notes)
        print_paragraphs([*report.problems, *dict.fromkeys([*of_each, *report.notes])])
    raise typer.Exit(0 if report.ok else 1)


def convert(
    source: Source,
    destination: Target,
    dtype: Annotated[str | None, typer.Option(help="float32, bfloat16 or float16. Default: as trained.")] = None,
    to: Annotated[
        str, typer.Option(help="hf for from_pretrained, or DeepSpeed's universal checkpoint.", metavar="hf|universal")
    ] = "hf",
    model: Model = None,
    rename: Annotated[
        str | None,
        typer.Option(help='A JSON file that renames tensors, such as {"blocks.*": "layers.*"}.', metavar="FILE"),
    ] = None,
    config: Annotated[str | None, typer.Option(help="The model's folder or Hub name, if SRC has no config.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace an earlier output in DST.")] = False,
    tag: Tag = None,
    max_shard_size: Annotated[
        str | None,
        typer.Option(
            "--max-shard-size",
            "--max_shard_size",
            help="The largest size of one output file, such as 5GB. Default: 50GB.",
        ),
    ] = None,
    exclude_frozen_parameters: Annotated[
        bool,
        typer.Option(
            "--exclude-frozen-parameters", "--exclude_frozen_parameters", help="Write only the trained weights."
        ),
    ] = False,
    merge_lora: Annotated[bool, typer.Option("--merge-lora", help="Merge a LoRA adapter into its base model.")] = False,
    base: Annotated[
        str | None,
        typer.Option(
            metavar="DIR",
            help="With --merge-lora: the base model's folder or Hub name. Default: the one that was trained on.",
        ),
    ] = None,
    average: Annotated[
        int | None, typer.Option(metavar="N", help="Write the mean of the run's last N checkpoints.")
    ] = None,
    as_json: Json = False,
    _safe: Annotated[bool, typer.Option("--safe_serialization", "--safe-serialization", hidden=True)] = True,
) -> None:
    """Write the weights as a safetensors folder that from_pretrained loads."""
    from accel_ckpt.commands.convert import convert

    with _suggesting_verify():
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
            merge_lora=merge_lora,
            base=base,
            average=average,
        )
    if as_json:
        print_json(done)
        return
    print_notes(done.notes)
    print(f"Wrote {done.tensors} tensors ({size_text(done.bytes)}) from {escape(done.source)} to {escape(done.path)}.")


@contextmanager
def _suggesting_verify() -> Iterator[None]:
    try:
        yield
    except DamageError as error:
        *first, last = error.problems
        advice = f"{last.advice}\n`accel-ckpt verify` checks the other files, and says if `recover` can help."
        raise DamageError(*first, replace(last, advice=advice)) from error


def recover(
    source: Source,
    destination: Target,
    like: Annotated[
        str | None, typer.Option(help="If FSDP's .metadata file is lost: another checkpoint of the same run.")
    ] = None,
    config: Annotated[
        str | None, typer.Option(help="In place of --like: the model's folder, Hub name or saved state dict.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Save what is left of a damaged checkpoint, and report how far each tensor can be trusted."""
    from accel_ckpt.commands.recover.command import recover
    from accel_ckpt.commands.recover.standing import PROVED

    report = recover(source, destination, like=like, config=config)
    if as_json:
        print_json({"lost": report.lost, **vars(report)})
        raise typer.Exit(1 if report.lost else 0)
    rows = [(m, name, t.standing, t.reason) for m, named in report.tensors.items() for name, t in named.items()]
    if unproved := [row for row in rows if row[2] != PROVED]:
        print_table([("MODEL", "TENSOR", "STANDING", "WHY"), *unproved])
    if proved := len(rows) - len(unproved):
        print(f"{'The other' if unproved else 'All'} {proved} tensors are proved by checksum.")
    print_notes(report.notes)
    if report.is_whole:
        written = "a whole checkpoint, which a job can resume from,"
    elif report.remains:
        written = "the weights, what is left of the training state, which a job can go on from,"
    else:
        written = "the weights"
    print(f"Wrote {written} and the report to {escape(report.path)}.")
    print(f"For a model, run: accel-ckpt convert {escape(shlex.quote(report.path))} NEW_FOLDER")
    raise typer.Exit(1 if report.lost else 0)


def copy(
    source: Source,
    destination: Annotated[str, typer.Argument(metavar="DST", help="A new folder or URL.")],
    as_json: Json = False,
) -> None:
    """Copy a checkpoint to or from a URL, checking each file. Run it again to continue an interrupted download."""
    from accel_ckpt.commands.copy import copy

    done = copy(source, destination)
    if as_json:
        print_json(done)
        return
    print_notes(done.notes)
    print(f"Copied {done.files} files ({size_text(done.bytes)}) from {escape(done.source)} to {escape(done.path)}.")
