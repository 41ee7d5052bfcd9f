"""Rescuing a DCP folder: with its metadata, with that of another checkpoint of the run, or with none at all."""

import re
from collections.abc import Container
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from accel_ckpt.commands.recover import optimizers
from accel_ckpt.commands.recover.archives import Archives
from accel_ckpt.commands.recover.standing import INFERRED, LOST, PROVED, OptimizerRescue, Rescue
from accel_ckpt.errors import CheckpointError, DamageError, as_damage, escape, first_few, unless_damaged
from accel_ckpt.formats.dcp import plans as dcp_plans
from accel_ckpt.formats.dcp.folder import DcpFolder, Item, StoredChunk, parse_metadata, read_dcp, read_metadata
from accel_ckpt.formats.dcp.scan import DATA_FILE, Found, metadata_bytes, scan
from accel_ckpt.formats.names import METADATA
from accel_ckpt.formats.records import records_of
from accel_ckpt.location import Location
from accel_ckpt.store.destination import copy_file, write_new
from accel_ckpt.tiles import Tiled
from accel_ckpt.view import LazyTensor, ModelView, clean_names

_OTHER_NAMES = re.compile(r"\.?metadata(\.\w+)?|__\d+\.metadata(\.tmp)?|.*\.metadata|\.?tmp.*")


def find_metadata(folder: Location) -> DcpFolder | None:
    """Reads the metadata from its usual file, from a temporary one, or from one file for each rank."""
    names = [name for name in folder.names() if _OTHER_NAMES.fullmatch(name) and not name.startswith("._")]
    per_rank = [name for name in names if name.startswith("__")]
    choices = [[name] for name in names if name not in per_rank]
    if per_rank:
        choices.append(per_rank)
    for choice in choices:
        with suppress(DamageError), as_damage("metadata", folder):  # Perhaps the next is whole.
            return parse_metadata(folder, *(read_metadata(folder / name) for name in choice))
    return None


def rescue_by_metadata(
    dcp: DcpFolder, key: str | None, standing: str = PROVED, reason: str = "", foreign: Container[str] = ()
) -> Rescue:
    rescue = Rescue()
    views = dcp.models()
    if key is None and len(views) != 1:  # Several models are kept apart by their outer keys.
        weights = {f"{outer}.{n}".lstrip("."): t for outer, view in views.items() for n, t in view.weights.items()}
    else:
        weights = (views[key] if key is not None else next(iter(views.values()))).weights
    for name, clean in clean_names(weights).items():
        _add_if_it_holds(rescue, clean, weights[name], standing, reason, foreign)
    if not (rescue.lost or foreign) and unless_damaged(lambda: all(item.open().check() for item in dcp.items)):
        metadata = metadata_bytes(dcp)
        rescue.repairs = {str(dcp.folder / METADATA): lambda target: write_new(target, metadata)}
        too_long = {file: length for file, length in dcp.lengths().items() if file.size() > length}
        rescue.repairs |= {str(file): partial(copy_file, file, stop=length) for file, length in too_long.items()}
    return rescue


def _add_if_it_holds(
    rescue: Rescue, name: str, tensor: LazyTensor, standing: str, reason: str, foreign: Container[str] = ()
) -> None:
    try:
        records = [record.check() for record in records_of([tensor])]
    except DamageError as error:
        rescue.add(name, None, LOST, error.summary)
        return
    if others := [record.file.name for record in records if str(record.file) in foreign]:
        rescue.add(name, None, LOST, f"its part in {others[0]} is from another save")
        return
    if standing == PROVED and any(record.crc is None for record in records):
        standing, reason = INFERRED, "its chunks look whole, but have no checksums"
    rescue.add(name, tensor, standing, reason)


def rescue_optimizer(folder: Location, like: Location | None, archives: Archives) -> OptimizerRescue | None:
    """For a folder that holds only an optimizer, as Accelerate and Trainer write one."""
    dcp = find_metadata(folder)
    if dcp is None and like is not None:
        dcp = _metadata_like(folder, like)
    if dcp is None:
        return None
    foreign = foreign_files(dcp, archives)
    view = dcp.optimizer_of(ModelView("", {}))
    if view is None or any(str(item.file) in foreign for item in dcp.values.values()):  # Its rates are lost.
        return None

    def is_sound(tensor: LazyTensor) -> bool:
        records = unless_damaged(lambda: [record.check() for record in records_of([tensor])])
        return records is not None and foreign.isdisjoint(str(record.file) for record in records)

    states: dict[str, dict[str, Any]] = {}
    lost = set()
    for key, path in (dcp.nesting or {}).items():
        if path[1:2] == ("state",):
            name, slot = str(path[2]), str(path[-1])
            try:
                states.setdefault(name, {})[slot] = dcp.tensors.get(key) or dcp.values[key].open().check().value
            except DamageError:
                lost.add(name)
            if len(path) > 4:  # A nested slot, which cannot be put together again.
                lost.add(name)
    return optimizers.rescue_named(view.groups, states, is_sound, lost)


def foreign_files(dcp: DcpFolder, archives: Archives) -> set[str]:
    """The files that are intact, but are not the ones that the manifest recorded."""

    def is_whole(file: Location, length: int) -> bool:
        items = [item for item in dcp.items if item.file == file]
        return file.size() == length and all(item.open().check() for item in items)

    suspects = [(file, length) for file, length in dcp.lengths().items() if archives.is_foreign(file)]
    return {str(file) for file, length in suspects if unless_damaged(partial(is_whole, file, length))}


def rescue_like(folder: Location, sibling: Location) -> Rescue:
    reason = f"its bytes hold by checksum; its name is from {sibling}"
    return rescue_by_metadata(_metadata_like(folder, sibling), None, INFERRED, reason)


def _metadata_like(folder: Location, sibling: Location) -> DcpFolder:
    """Chunks are matched by position, because a value that grew by a byte has moved all that follow it."""
    like, chunks = read_dcp(sibling), scan(folder)
    expected: dict[str, list[tuple[Item, str, StoredChunk | None]]] = {}
    owners = {chunk.item: (key, chunk) for key, tensor in like.tensors.items() for chunk in tensor.chunks}
    for item in sorted(like.items, key=lambda item: item.offset):
        key, chunk = owners.get(item, ("", None))
        expected.setdefault(item.file.name, []).append((item, key, chunk))
    misfit = f"{escape(sibling)} is not of the same run and number of ranks as {escape(folder)}"
    moved: dict[Item, Item] = {}
    for name in expected.keys() | chunks.keys():
        found, wanted = chunks.get(name, []), expected.get(name, [])
        if len(found) != len(wanted):
            raise CheckpointError(f"{misfit}, or a file is missing: {name} has {len(found)} chunks, not {len(wanted)}.")
        for (item, key, chunk), here in zip(wanted, found, strict=True):
            if chunk and (not here.tensor or (here.tensor.shape, here.tensor.dtype) != (chunk.shape, chunk.dtype)):
                raise CheckpointError(f"{misfit}: {name} does not hold the {list(chunk.shape)} of {escape(key)}.")
            moved[item] = here.item
    tensors = {
        key: Tiled(t.shape, t.dtype, [StoredChunk(c.corner, c.shape, c.dtype, moved[c.item]) for c in t.chunks])
        for key, t in like.tensors.items()
    }
    values = {key: moved[item] for key, item in like.values.items()}
    return replace(like, folder=folder, tensors=tensors, values=values, items=list(moved.values()))


def rescue_by_plan(folder: Location, skeleton: dcp_plans.Skeleton) -> Rescue:
    chunks = {(int(m[1]), int(m[2])): found for name, found in scan(folder).items() if (m := DATA_FILE.fullmatch(name))}
    world = 1 + max((rank for rank, _ in chunks), default=0)
    counts = [1 + max((number for rank, number in chunks if rank == own), default=0) for own in range(world)]
    # Step counts and empty chunks say nothing about the weights, and writers differ in where they put them.
    solid = {at: [f for f in found if f.tensor and f.tensor.shape and f.tensor.numel] for at, found in chunks.items()}
    sizes = sorted({f.tensor.dtype.itemsize for found in solid.values() for f in found if f.tensor})
    tried = [(description, *_fit(plan, solid, world)) for description, plan in dcp_plans.plans(skeleton, counts, sizes)]
    fitting = [(description, weights) for description, weights, _ in tried if weights]
    nearest = max((progress for _, _, progress in tried), default=(0, "the start: there are no chunks"))
    if not fitting:
        raise CheckpointError(
            f"No known way of writing this model explains every chunk in {escape(folder)}; the nearest fails at "
            f"{escape(nearest[1])}. Check the config, or give another checkpoint of the run with --like."
        )
    (description, first), *others = fitting
    rescue = Rescue()
    for name, tensor in first.items():
        places = {tuple(chunk.item for chunk in weights[name].chunks) for _, weights in others if name in weights}
        if places - {tuple(chunk.item for chunk in tensor.chunks)}:
            rescue.add(name, None, LOST, "the writers' plans that fit the chunks disagree about where it lies")
        else:
            reason = f"its bytes hold by checksum; its name is from replaying {description}"
            _add_if_it_holds(rescue, name, tensor, INFERRED, reason)
    return rescue


def _fit(
    plan: dcp_plans.WritePlan, solid: dict[tuple[int, int], list[Found]], world: int
) -> tuple[dict[str, Tiled[StoredChunk]], tuple[int, str]]:
    """The weights, if the plan explains every chunk. Also the number of chunks that fit, and where it failed."""
    parts: dict[dcp_plans.WriteItem, list[StoredChunk]] = {}
    squares: list[tuple[str, LazyTensor]] = []
    explained = 0
    for (rank, number), entries in plan.items():
        boxes = [(entry, *entry.rows_of(rank, world)) for entry in entries]
        boxes = [(entry, row, shape) for entry, row, shape in boxes if shape and 0 not in shape]
        found = solid.get((rank, number), [])
        for (entry, row, shape), here in zip(boxes, found, strict=False):
            tensor = here.tensor
            fits = tensor and tensor.shape == shape and (entry.is_replicated or tensor.dtype.itemsize == entry.itemsize)
            if tensor is None or not fits:
                place = f"{entry.name} ({entry.role}), which should be {list(shape)} in rank {rank}'s file"
                return {}, (explained, place)
            explained += 1
            if entry.role == dcp_plans.WEIGHT:
                corner = (row, *[0] * (len(shape) - 1))
                parts.setdefault(entry, []).append(StoredChunk(corner, shape, tensor.dtype, here.item))
            elif entry.role == "exp_avg_sq":
                squares.append((entry.name, tensor))
        if len(boxes) != len(found):
            unplaced = [entry.name for entry, _, _ in boxes[len(found) :]]
            beyond = first_few(unplaced) or "chunks that the model has no place for"
            return {}, (explained, f"the end of __{rank}_{number}.distcp, with {beyond}")
    for name, tensor in squares:  # Tells apart plans that shapes cannot: a mean of squares is never negative.
        if (tensor.read(0, min(tensor.numel, 256)) < 0).any():
            return {}, (explained, f"{name}, whose exp_avg_sq would be negative")
    return {entry.name: Tiled(entry.whole, own[0].dtype, own) for entry, own in parts.items()}, (explained, "")
