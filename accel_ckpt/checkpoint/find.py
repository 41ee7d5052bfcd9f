"""From whatever path people give to the checkpoint that they mean."""

import re

from accel_ckpt.checkpoint.checks import check_completeness
from accel_ckpt.checkpoint.contents import (
    as_stock,
    index_naming,
    open_exactly,
    open_single,
    passing_over,
    with_hooks_models,
)
from accel_ckpt.checkpoint.saved import SavedCheckpoint, open_folder, positioned_models
from accel_ckpt.checkpoint.selector import selected
from accel_ckpt.checkpoint.survey import entries_in_order
from accel_ckpt.errors import CheckpointError, DamageError, UsageError, escape, first_few
from accel_ckpt.formats.names import LATEST, TRAINER_STATE
from accel_ckpt.formats.registry import READERS, is_part
from accel_ckpt.formats.zero.files import is_tag_folder
from accel_ckpt.location import Location
from accel_ckpt.store.folder import COPY_MANIFEST, MANIFEST, State, state_of
from accel_ckpt.store.remote.addresses import Address, locate
from accel_ckpt.store.retention import last_healthy
from accel_ckpt.store.run_folder import NAMED_AUTOMATICALLY, RunEntry, holds_a_lineage

_STANDS_FOR_ITS_FOLDER = re.compile(
    rf"(layer|expp_rank)_\d+.*\.pt|(adapter_)?config\.json|{LATEST}|{re.escape(TRAINER_STATE)}"
    rf"|{re.escape(MANIFEST)}|{re.escape(COPY_MANIFEST)}"
)


def find_checkpoint(
    source: Address | Location, tag: str | None = None, whole_only: bool = True, despite_manifest: bool = False
) -> SavedCheckpoint:
    """With `whole_only`, passes over those in a run that stock tools left half-written, and notes it.

    With `despite_manifest`, a folder whose manifest is damaged is taken for a stock one.
    """
    location = source if isinstance(source, Location) else locate(selected(source))
    if location.is_file():
        if not (is_part(location.name) or _STANDS_FOR_ITS_FOLDER.fullmatch(location.name)):
            return open_single(index_naming(location) or location).leased()
        location = location.parent
    elif not location.is_dir():
        raise UsageError(f"{escape(location)} does not exist. Give a checkpoint, a run's folder or a weights file.")
    if tag is not None:
        if not (location / tag).is_dir():
            tags = [name for name in location.names() if is_tag_folder(location / name)]
            raise UsageError(f"{escape(location)} has no tag '{escape(tag)}'. It has: {first_few(tags, 20) or 'none'}.")
        location = location / tag
    try:
        found = _newest(location, whole_only) if _is_run(location) else None
        found = found or open_exactly(location, whole_only) or _newest(location, whole_only)
    except DamageError as error:
        if not (despite_manifest and error.problems[0].file.endswith(MANIFEST)):
            raise
        found = as_stock(location, SavedCheckpoint(location, positioned_models(location)), whole_only)
    if found is None:
        raise CheckpointError(
            f"{escape(location)} holds no checkpoint: no DeepSpeed shards, .distcp files or weights, "
            "and no finished checkpoint folder. Check the path."
        )
    names_one_model = any(reader.detect(location) for reader in READERS)
    return (found if names_one_model else with_hooks_models(found)).leased()


def _is_run(folder: Location) -> bool:
    """A run's folder often holds a final model too, which is meant only if its file is named."""
    if MANIFEST in (names := folder.names()):
        return False
    if any(map(NAMED_AUTOMATICALLY.fullmatch, names)):
        return True
    numbered = (folder / name for name in names if re.fullmatch(r"[^.]*\d|checkpoint", name))
    return state_of(folder) is None and any(not is_tag_folder(below) and state_of(below) for below in numbered)


def _newest(run: Location, whole_only: bool) -> SavedCheckpoint | None:
    entries = entries_in_order(run)
    if not (usable := [entry for entry in entries if entry.state is not State.INCOMPLETE]):
        return None
    usable, notes = _on_the_line(run, usable, takes_diverged=not whole_only)
    for entry in reversed(usable):
        found = open_exactly(entry.folder, whole_only)
        if found and (entry is usable[0] or not whole_only or not check_completeness(found)):
            found.notes[:0] = [*notes, f"Using the newest complete checkpoint, {escape(entry.folder)}."]
            return found
        if not whole_only:
            return open_folder(entry.folder)
        notes.append(passing_over(entry.folder))
    return None


def _on_the_line(run: Location, entries: list[RunEntry], takes_diverged: bool) -> tuple[list[RunEntry], list[str]]:
    """Those that a resume would consider, and a note on any newer ones that had diverged."""
    if not holds_a_lineage(run, entries):
        return entries, []  # A stock run need not pay for pydantic's import.
    from accel_ckpt.store.lineage import line_in

    entries = list(filter(line_in(run, entries).holds, entries))
    if takes_diverged or (healthy := last_healthy(entries)) is None:
        return entries, []
    end = entries.index(healthy) + 1
    return entries[:end], [f"Passing over {first_few(e.folder.name for e in entries[end:])}: the run had diverged."]
