"""Which checkpoints in a folder are the run's own: those that have its names and its identity."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from accel_ckpt.catalog.entry import AUTOMATIC_SERIES, LIGHTNING_SERIES, Entry
from accel_ckpt.store.folder import Form
from accel_ckpt.store.run_folder import NAMED_AUTOMATICALLY

if TYPE_CHECKING:
    from accel_ckpt.store.manifest import Lineage

OTHER_RUN, OTHER_TRAINER = "another run's", "another Trainer's"
LINK, COPY, RENAMED, NAMED_OTHERWISE = "a link", "a copy", "renamed or copied", "not named as the others are"


def identities(lineages: Sequence["Lineage"], places: Collection[str], name: str) -> set[str]:
    """The ids of the runs that have saved into this folder. `lineages` are oldest first.

    Where none has, the folder was moved or is a mirror. It is then that of the place which most checkpoints are from.
    """
    if lineages and not any(lineage.place in places for lineage in lineages):
        counts = Counter(lineage.place for lineage in lineages)
        places = [max(reversed(lineages), key=lambda lineage: (lineage.folder == name, counts[lineage.place])).place]
    return {lineage.run for lineage in lineages if lineage.place in places}


def strangers_among(
    entries: Sequence[Entry], runs: Collection[str], trainer: int | None, latest: str | None
) -> dict[Entry, str]:
    """Those that are not the run's, each with the reason. `latest` is the tag that DeepSpeed would load."""
    strangers: dict[Entry, str] = {}
    twins = defaultdict[tuple[str, int], list[Entry]](list)
    for entry in entries:
        if reason := _why_not_ours(entry, runs, trainer):
            strangers[entry] = reason
        elif entry.manifest:
            twins[entry.manifest.id, entry.manifest.sequence].append(entry)
    for same in (same for same in twins.values() if len(same) > 1):
        original = max(same, key=_originality)
        strangers |= {entry: LINK if entry.is_link else COPY for entry in same if entry.base_name != original.base_name}

    series = main_series([entry for entry in entries if entry not in strangers])
    for entry in entries:
        if entry.form is Form.STOCK and series not in (None, entry.series) and entry.name != latest:
            strangers[entry] = LINK if entry.is_link else NAMED_OTHERWISE
    return strangers


def main_series(entries: Sequence[Entry]) -> str | None:
    """That of `checkpoint-N`; or else the largest set of names that differ only in their numbers."""
    sizes = Counter(entry.series for entry in reversed(entries) if entry.number >= 0)
    if known := next((series for series in (AUTOMATIC_SERIES, LIGHTNING_SERIES) if series in sizes), None):
        return known
    # `step_9.bak` is no rival of `step_8`, however many there are.
    rivals = [series for series in sizes if not any(series.startswith(other) for other in sizes if other != series)]
    return max(rivals, key=sizes.__getitem__, default=None)


def _why_not_ours(entry: Entry, runs: Collection[str], trainer: int | None) -> str | None:
    manifest = entry.manifest
    lineage = manifest.lineage if manifest else None
    if lineage and lineage.run not in runs:
        return OTHER_RUN
    is_readable = entry.form is not Form.INCOMPLETE and not entry.error
    if is_readable and trainer not in (None, lineage.trainer if lineage else 0):
        return OTHER_TRAINER
    if entry.is_named_automatically:  # Scripts save under another name first, and people move one and leave a link.
        return None
    if manifest and manifest.name is not None:
        is_as_saved = entry.base_name == manifest.name
    else:  # Only stock tools and earlier releases record no name.
        is_as_saved = not (NAMED_AUTOMATICALLY.match(entry.name) or (entry.is_link and entry.form is not Form.STOCK))
    if is_as_saved:
        return None
    return LINK if entry.is_link else RENAMED


def _originality(entry: Entry) -> tuple[bool, ...]:
    assert entry.manifest
    return entry.base_name == entry.manifest.name, entry.is_named_automatically, entry.number == entry.step
