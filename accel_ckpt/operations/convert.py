"""`convert`: any checkpoint's weights as a folder that `from_pretrained` loads."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from ..dtypes import parse_dtype
from ..errors import CheckpointError, UsageError, plain, some
from ..formats.records import records_of
from ..location import LocalPath
from ..store.addresses import Address, local_path
from ..store.folder import State, read_manifest, state_of
from ..store.output import WEIGHTS_FILE, staged_output
from ..view import ModelView
from . import checks, finite
from .arranging import Arrangement, arrange, as_it_is
from .configs import find_configs
from .finding import find_checkpoint
from .progress import progress


@dataclass(frozen=True)
class Conversion:
    source: str
    path: Path
    tensors: int
    bytes: int
    notes: tuple[str, ...]
    """What was chosen, and what the output lacks."""


def convert(
    source: Address,
    destination: Address,
    *,
    dtype: object = None,
    model: str | None = None,
    config: Address | None = None,
    force: bool = False,
    tag: str | None = None,
    max_shard_size: int | str | None = None,
    exclude_frozen_parameters: bool = False,
) -> Conversion:
    """Streams the weights into safetensors. Without a `dtype`, each gets the one that it trained in."""
    target, wanted = local_path(destination), None if dtype is None else parse_dtype(dtype)
    shard_bytes = None if max_shard_size is None else _parse_size(max_shard_size)
    checkpoint = find_checkpoint(source, tag)
    saved = checkpoint.model(model)
    view = checks.sound_view(checkpoint, saved)
    watched = finite.watch(view.weights, view.buffers)
    if exclude_frozen_parameters:
        arranged = as_it_is(
            replace(view, weights={n: t for n, t in view.weights.items() if n not in view.frozen}), wanted
        )
    else:
        arranged = arrange(view, find_configs(checkpoint, saved, config), wanted, insist=config is not None)
        _refuse_gaps(view, arranged, saved.location)
    blueprint = replace(arranged.blueprint, shard_bytes=shard_bytes or arranged.blueprint.shard_bytes)
    tensors = [tensor for named in arranged.folders.values() for tensor in named.values()]
    size = sum(tensor.nbytes for tensor in tensors)
    outdated = lambda folder: _outdated(folder, arranged, view)  # noqa: E731
    with staged_output(target, outdated, force) as staging, progress("Converting", size) as advance:
        blueprint.write(staging, arranged.folders, arranged.files, advance)
    notes = (*checkpoint.notes, *arranged.notes, *map(str, finite.problems_of(watched)))
    return Conversion(str(saved.location), target, len(tensors), size, notes)


def _refuse_gaps(view: ModelView, arranged: Arrangement, source: object) -> None:
    if view.missing and arranged.blueprint.stem != "adapter_model":
        raise CheckpointError(
            f"{plain(source)} was saved without {some(view.missing)}: they were frozen and left out, or outside the "
            "optimizer. Pass --exclude_frozen_parameters to convert the trained weights alone."
        )


def _outdated(folder: Path, arranged: Arrangement, view: ModelView) -> Iterable[str]:
    names = [name for name in arranged.files if (folder / name).exists()]
    for below in arranged.folders:
        matches = filter(None, map(WEIGHTS_FILE.fullmatch, LocalPath(folder / below).names()))
        names += [str(Path(below, match[0])) for match in matches if match[1] == arranged.blueprint.stem]
    read = {Path(str(record.file)).resolve() for record in records_of(view.weights.values())}
    owned = read_manifest(LocalPath(folder)).files if state_of(LocalPath(folder)) is State.COMPLETE else {}
    if precious := [name for name in names if name in owned or (folder / name).resolve() in read]:
        raise UsageError(f"Converting into {plain(folder)} would replace the checkpoint's own {some(precious)}.")
    return names


def _parse_size(size: int | str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([KMGT])(I?))?B?", str(size).strip().upper())
    if not match or not float(match[1]):
        raise UsageError(f"'{plain(size)}' is no shard size. Write it as 5GB or 500MB.")
    unit: int = (1024 if match[3] else 1000) ** (" KMGT".index(match[2] or " "))
    return max(int(float(match[1]) * unit), 1)
