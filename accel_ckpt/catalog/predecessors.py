"""The checkpoints that came before one in its run."""

from accel_ckpt.catalog.catalog import Catalog
from accel_ckpt.catalog.entry import Entry
from accel_ckpt.catalog.find import find_checkpoint
from accel_ckpt.catalog.lineage import Line
from accel_ckpt.checkpoint.saved import SavedCheckpoint
from accel_ckpt.errors import UsageError, escape, first_few
from accel_ckpt.location import Location


def last_checkpoints(last: SavedCheckpoint, count: int) -> dict[str, SavedCheckpoint]:
    """`last` and the `count - 1` before it, by name and oldest first. Each holds a `ReadHandle`."""
    catalog, end = _place_of(last)
    earlier = _before(end, catalog)
    if len(earlier) < count - 1:
        names = first_few((entry.name for entry in [*earlier, end]), 10)
        raise UsageError(
            f"--average {count} needs {count} checkpoints, but {escape(catalog.folder)} has {len(earlier) + 1} "
            f"up to this one: {names}. Average fewer."
        )
    chosen = earlier[len(earlier) + 1 - count :]
    return {entry.name: find_checkpoint(entry.folder) for entry in chosen} | {end.name: last}


def _place_of(checkpoint: SavedCheckpoint) -> tuple[Catalog, Entry]:
    """The checkpoint's run, and its entry in that. A folder of several DeepSpeed tags is a run."""
    tags = [] if checkpoint.manifest else [model.location for model in checkpoint.models.values() if model.zero_shards]
    if len(tags) == 1 and (found := _as_entry(tags[0])) and len(found[0].entries) > 1:
        return found
    if str(checkpoint.path) == str(checkpoint.folder) and (found := _as_entry(checkpoint.folder)):
        return found
    raise UsageError(
        f"{escape(checkpoint.path)} is not one of a run's checkpoint folders, so --average finds none before it. "
        "Give the run's folder or a checkpoint's, and --model if it has several."
    )


def _as_entry(folder: Location) -> tuple[Catalog, Entry] | None:
    catalog = Catalog.read(folder.parent)
    return next(((catalog, entry) for entry in catalog.entries if entry.name == folder.name), None)


def _before(end: Entry, catalog: Catalog) -> list[Entry]:
    """The ancestors of `end`. For an abandoned checkpoint, they need not be on the run's current line."""
    entries = [entry for entry in catalog.entries[: catalog.entries.index(end)] if entry not in catalog.strangers]
    if end in catalog.on_line:
        entries = list(filter(catalog.line.holds, entries))
    elif end.manifest:
        entries = list(filter(Line.ending_in(end.manifest).holds, entries))
    # A stock folder with another kind of name, such as `best`, has no known place in the run.
    entries = [e for e in entries if catalog.is_finished(e) and (e.series == end.series or _are_ours(e, end))]
    # A step that was saved under two names counts once.
    newest = {_moment_of(entry): entry for entry in [*entries, end]}
    return [entry for entry in entries if newest[_moment_of(entry)] is entry]


def _are_ours(*entries: Entry) -> bool:
    """An entry whose manifest is damaged counts as ours, so that the damage is reported."""
    return all(entry.manifest or entry.error for entry in entries)


def _moment_of(entry: Entry) -> int | str:
    return entry.manifest.step if entry.manifest else entry.name
