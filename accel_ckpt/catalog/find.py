"""From whatever path people give to the checkpoint that they mean."""

import re
from dataclasses import replace

from accel_ckpt.catalog.catalog import Catalog, State, resume_order
from accel_ckpt.catalog.entry import LIGHTNING_NAME, Entry
from accel_ckpt.catalog.lineage import read_records
from accel_ckpt.catalog.listing import entries_in
from accel_ckpt.catalog.selector import selected
from accel_ckpt.checkpoint.contents import (
    index_naming,
    open_as_stock,
    open_exactly,
    open_single,
    tags_in,
    with_hooks_models,
)
from accel_ckpt.checkpoint.saved import SavedCheckpoint, SavedModel, open_folder
from accel_ckpt.checkpoint.weights import require_some_weights
from accel_ckpt.errors import CheckpointError, DamageError, UsageError, escape, first_few
from accel_ckpt.formats.names import AUTOMATIC_FOLDER, CLOSING_FILES, LATEST, STOCK_FOLDER, TRAINER_STATE
from accel_ckpt.formats.registry import READERS, is_part
from accel_ckpt.formats.zero.files import is_tag_folder
from accel_ckpt.location import Location
from accel_ckpt.store.folder import COPY_MANIFEST, MANIFEST, form_of
from accel_ckpt.store.remote.addresses import Address, locate
from accel_ckpt.store.run_folder import NAMED_AUTOMATICALLY

_STANDS_FOR_ITS_FOLDER = re.compile(
    rf"(layer|expp_rank)_\d+.*\.pt|(adapter_)?config\.json|{LATEST}|{re.escape(TRAINER_STATE)}"
    rf"|{re.escape(MANIFEST)}|{re.escape(COPY_MANIFEST)}"
)


def find_checkpoint(
    source: Address | Location, tag: str | None = None, whole_only: bool = True, despite_manifest: bool = False
) -> SavedCheckpoint:
    """Opens the checkpoint that `source` names. For a run's folder, that is its newest.

    With `whole_only`, newer ones whose weights are damaged or not finite are skipped, with a note. With
    `despite_manifest`, a folder whose manifest is damaged is opened as a stock checkpoint.
    """
    location = source if isinstance(source, Location) else locate(selected(source))
    if location.is_file():
        if not (is_part(location.name) or _STANDS_FOR_ITS_FOLDER.fullmatch(location.name)):
            return open_single(index_naming(location) or location).held()
        location = location.parent
    elif not location.is_dir():
        raise UsageError(f"{escape(location)} does not exist. Give a checkpoint, a run's folder or a weights file.")
    if tag is not None:
        if not (location / tag).is_dir():
            tags = first_few(tags_in(location), 20) or "none"
            raise UsageError(f"{escape(location)} has no tag '{escape(tag)}'. It has: {tags}.")
        location = location / tag
    try:
        found = _newest_in(location, whole_only) if _is_run(location) else None
        found = found or open_named(location, whole_only) or _newest_in(location, whole_only)
    except DamageError as error:
        if not (despite_manifest and error.problems[0].file.endswith(MANIFEST)):
            raise
        found = open_as_stock(location)
    if found is None:
        if form_of(location):
            require_some_weights(location)
        raise CheckpointError(
            f"{escape(location)} holds no checkpoint: no DeepSpeed shards, .distcp files or weights, "
            "and no finished checkpoint folder. Check the path."
        )
    names_one_model = any(reader.detect(location) for reader in READERS) or found.path.is_file()
    return (found if names_one_model else with_hooks_models(found)).held()


def open_named(folder: Location, whole_only: bool = False) -> SavedCheckpoint | None:
    """Opens this folder itself as a checkpoint. If DeepSpeed has saved several tags there, it takes the newest."""
    found, names = open_exactly(folder), folder.names()
    is_of_tags = found and not found.manifest and CLOSING_FILES.isdisjoint(names) and tags_in(folder)
    if not is_of_tags or any(STOCK_FOLDER.fullmatch(name) and name.startswith("pytorch") for name in names):
        return found
    catalog = Catalog(folder, [entry for entry in entries_in(folder) if entry.is_tag], read_records(folder))
    entry, notes = _choose(catalog, whole_only)
    if entry is None:
        return found
    if len(catalog.entries) > 1 or catalog.latest not in (entry.name, None):
        note = f"Using the newest tag, {escape(entry.name)}."
        if catalog.latest not in (entry.name, None):
            note += f" The file `latest` names '{escape(catalog.latest)[:80]}'."
        notes.append(f"{note} To choose another, give its folder.")
    if entry.manifest:
        return replace(open_folder(entry.folder), notes=notes)
    return SavedCheckpoint(folder, {"model": SavedModel("model", entry.folder)}, notes=notes)


def _is_run(folder: Location) -> bool:
    """Whether the folder holds a run's checkpoints. They win over a final model that lies beside them."""
    names = folder.names()
    if MANIFEST in names:
        return False
    below = (folder / AUTOMATIC_FOLDER).names() if AUTOMATIC_FOLDER in names else []
    if any(map(NAMED_AUTOMATICALLY.fullmatch, [*names, *below])) and not NAMED_AUTOMATICALLY.fullmatch(folder.name):
        return True
    if form_of(folder) is not None:
        return False
    if any(map(LIGHTNING_NAME.fullmatch, names)):
        return True
    numbered = (folder / name for name in names if re.fullmatch(r"[^.]*\d|checkpoint", name))
    return any(not is_tag_folder(each) and form_of(each) for each in numbered)


def _newest_in(run: Location, whole_only: bool) -> SavedCheckpoint | None:
    entry, notes = _choose(Catalog.read(run), whole_only)
    if entry is None or str(entry.folder) == str(run):
        return None
    found = open_named(entry.folder, whole_only)
    if found is None:
        require_some_weights(entry.folder)
        found = None if whole_only else open_folder(entry.folder)
    if found:
        found.notes[:0] = [*notes, f"Using the newest complete checkpoint, {escape(entry.folder)}."]
    return found


def _choose(catalog: Catalog, whole_only: bool) -> tuple[Entry | None, list[str]]:
    """The newest sound checkpoint, and notes on those skipped. If none is sound, the newest, so that it is reported."""
    line = catalog.on_line
    if catalog.strangers and not catalog.own:
        newest = catalog.entries[-1]
        return newest, [f"{escape(newest.folder)} is {catalog.strangers[newest]}, and the folder holds no run."]
    if not line:
        return None, []
    if not whole_only:
        return line[-1], []
    chosen = next(resume_order(catalog, weights_suffice=True), None)
    if chosen is None:
        finished = list(filter(catalog.is_finished, line))
        chosen = (finished or line)[-1]
    skipped = line[line.index(chosen) + 1 :]
    notes = [_passing_over(entry, catalog.state(entry)) for entry in reversed(skipped)]
    if catalog.state(chosen) in (State.DAMAGED, State.WEIGHTS_ONLY) and catalog.resumed:
        notes.append(
            f"{escape(chosen.folder)} has its weights, but a resume would take {escape(catalog.resumed.name)}."
        )
    return chosen, notes


def _passing_over(entry: Entry, state: State) -> str:
    if state is State.NOT_FINITE:
        return f"Passing over {escape(entry.name)}: the run had diverged."
    return f"Passing over {escape(entry.folder)}, which is not whole; `accel-ckpt verify` on it says why."
