"""`convert`: any checkpoint's weights as a folder that `from_pretrained` loads."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Literal

from accel_ckpt.checkpoint import checks, finite
from accel_ckpt.checkpoint.configs import find_configs
from accel_ckpt.checkpoint.find import find_checkpoint
from accel_ckpt.checkpoint.saved import SavedCheckpoint, SavedModel
from accel_ckpt.dtypes import parse_dtype
from accel_ckpt.errors import CheckpointError, UsageError, escape, first_few
from accel_ckpt.export.hf.choose import Arrangement, arrange, as_it_is, shapes_from
from accel_ckpt.export.rename import Renaming
from accel_ckpt.formats.records import records_of
from accel_ckpt.formats.zero.files import is_tag_folder
from accel_ckpt.location import LocalPath
from accel_ckpt.progress import progress
from accel_ckpt.store.folder import State, read_manifest, state_of
from accel_ckpt.store.output import staged_output, weights_files_in
from accel_ckpt.store.remote.addresses import Address, local_path
from accel_ckpt.view import ModelView


@dataclass(frozen=True)
class Conversion:
    source: str
    path: str
    tensors: int
    bytes: int
    notes: tuple[str, ...]
    """What was chosen, and what the output lacks."""


def convert(
    source: Address,
    destination: Address,
    *,
    dtype: object = None,
    to: Literal["hf", "universal"] = "hf",
    model: str | None = None,
    config: Address | None = None,
    rename: Address | None = None,
    force: bool = False,
    tag: str | None = None,
    max_shard_size: int | str | None = None,
    exclude_frozen_parameters: bool = False,
) -> Conversion:
    """Streams the weights into safetensors. Without a `dtype`, each gets the one that it trained in."""
    target, wanted = local_path(destination), None if dtype is None else parse_dtype(dtype)
    shard_bytes = None if max_shard_size is None else _parse_size(max_shard_size)
    if to not in ("hf", "universal"):
        raise UsageError(f"--to is hf or universal, not '{escape(to)}'.")
    if to == "universal" and (dtype or config or rename or max_shard_size or exclude_frozen_parameters):
        raise UsageError("A universal checkpoint keeps its names and precision: only --model, --tag and --force apply.")
    renaming = None if rename is None else Renaming(rename)
    checkpoint = find_checkpoint(source, tag)
    saved = checkpoint.model(model)
    view = checks.sound_view(checkpoint, saved)
    if to == "universal":
        return _to_universal(checkpoint, saved, target, force)
    watched = finite.watch(view.weights, view.buffers)
    configs = find_configs(checkpoint, saved, config)
    notes = list(checkpoint.notes)
    if renaming:
        if idle := renaming.idle_patterns(view):
            notes.append(f"--rename: no tensor matches {first_few(idle)}.")
        view = renaming.apply(view, cache(lambda: shapes_from(configs)))
    if exclude_frozen_parameters and (view.frozen or view.missing):
        trained = {name: tensor for name, tensor in view.weights.items() if name not in view.frozen}
        arranged = as_it_is(replace(view, weights=trained), wanted)
        notes.append("Without its frozen weights this is not a whole model, so no config was written.")
    else:
        if exclude_frozen_parameters:
            notes.append("The checkpoint marks no parameter as frozen, so none was left out.")
        arranged = arrange(view, configs, wanted, insist=config is not None)
        _refuse_gaps(view, arranged, saved.location)
    blueprint = replace(arranged.blueprint, shard_bytes=shard_bytes or arranged.blueprint.shard_bytes)
    tensors = [tensor for named in arranged.folders.values() for tensor in named.values()]
    size = sum(tensor.nbytes for tensor in tensors)
    outdated = lambda folder: _outdated(folder, arranged, view)  # noqa: E731
    with staged_output(target, outdated, force) as staging, progress("Converting", size) as advance:
        blueprint.write(staging, arranged.folders, arranged.files, advance)
    notes += [*arranged.notes, *map(str, finite.problems_of(watched))]
    return Conversion(str(saved.location), str(target), len(tensors), size, tuple(notes))


def _to_universal(checkpoint: SavedCheckpoint, saved: SavedModel, target: Path, force: bool) -> Conversion:
    from accel_ckpt.export.universal import ENTRIES, Universal

    def outdated(folder: Path) -> list[str]:
        if is_tag_folder(LocalPath(folder)) and not (folder / "latest_universal").exists():
            raise UsageError(f"{escape(folder)} holds a DeepSpeed checkpoint, which must stay. Name a new folder.")
        return [name for name in LocalPath(folder).files() if name.partition("/")[0] in ENTRIES]

    universal = Universal(saved)
    size = sum(tensor.nbytes for tensor in universal.tensors.values())
    with staged_output(target, outdated, force) as staging, progress("Converting", size) as advance:
        universal.write(staging, advance)
    return Conversion(
        str(saved.location), str(target), len(universal.tensors), size, (*checkpoint.notes, *universal.warnings())
    )


def _refuse_gaps(view: ModelView, arranged: Arrangement, source: object) -> None:
    if view.missing and arranged.blueprint.stem != "adapter_model":
        raise CheckpointError(
            f"{escape(source)} was saved without {first_few(view.missing)}: they were frozen and left out, or "
            "outside the optimizer. Pass --exclude_frozen_parameters to convert the trained weights alone."
        )


def _outdated(folder: Path, arranged: Arrangement, view: ModelView) -> Iterable[str]:
    names = [name for name in arranged.files if (folder / name).exists()]
    for below in arranged.folders:
        names += [str(Path(below, name)) for name in weights_files_in(folder / below, arranged.blueprint.stem)]
    read = {Path(str(record.file)).resolve() for record in records_of(view.weights.values())}
    owned = read_manifest(LocalPath(folder)).files if state_of(LocalPath(folder)) is State.COMPLETE else {}
    if precious := [name for name in names if name in owned or (folder / name).resolve() in read]:
        raise UsageError(f"Converting into {escape(folder)} would replace the checkpoint's own {first_few(precious)}.")
    return names


def _parse_size(size: int | str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([KMGT])(I?))?B?", str(size).strip().upper())
    if not match or not float(match[1]):
        raise UsageError(f"'{escape(size)}' is no shard size. Write it as 5GB or 500MB.")
    unit: int = (1024 if match[3] else 1000) ** (" KMGT".index(match[2] or " "))
    return max(int(float(match[1]) * unit), 1)
