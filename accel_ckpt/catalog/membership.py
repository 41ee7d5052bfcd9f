"""Which checkpoints in a folder are the run's own: those that have its names and its identity."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from accel_ckpt.catalog.entry import AUTOMATIC_SERIES, LAST, Entry
from accel_ckpt.formats.names import LIGHTNING_SUFFIX
from accel_ckpt.store.folder import Form
from accel_ckpt.store.run_folder import NAMED_AUTOMATICALLY

if TYPE_CHECKING:
    from accel_ckpt.store.manifest import Lineage

OTHER_RUN, OTHER_TRAINER = "another run's", "another Trainer's"
LINK, COPY, RENAMED, NAMED_OTHERWISE = "a link", "a copy", "renamed or copied", "not named as the others are"
_TEMPORARY = re.compile(r"^[._]|(?<![a-z])(te?mp|part(ial)?|incomplete|staging|saving|new)(?![a-z])", re.IGNORECASE)


def identities(lineages: Sequence["Lineage"], places: Collection[str], name: str) -> set[str]:
    """The ids of the runs that have saved into this folder. `lineages` are oldest first.

    If none has, the folder was moved or is a mirror. It then belongs to the place that most checkpoints come from.
    """
    if lineages and not any(lineage.place in places for lineage in lineages):
        counts = Counter(lineage.place for lineage in lineages)
        places = [max(reversed(lineages), key=lambda lineage: (lineage.folder == name, counts[lineage.place])).place]
    return {lineage.run for lineage in lineages if lineage.place in places}


def strangers_among(
    entries: Sequence[Entry], runs: Collection[str], trainer: int | None, latest: str | None
) -> dict[Entry, str]:
    """The entries that do not belong to the run, each with the reason. `latest` is the tag that DeepSpeed loads."""
    strangers: dict[Entry, str] = {}
    by_save = defaultdict[tuple[str, int], list[Entry]](list)
    for entry in entries:
        if reason := _why_not_ours(entry, runs, trainer):
            strangers[entry] = reason
        elif entry.manifest:
            by_save[entry.manifest.id, entry.manifest.sequence].append(entry)
    for copies in by_save.values():
        if len(copies) == 1:
            continue
        original = max(copies, key=_originality)
        for entry in copies:
            if entry.base_name != original.base_name:
                strangers[entry] = LINK if entry.is_link else COPY

    # A renumbered checkpoint only starts a run. Once the run has saves of its own, it no longer counts.
    if any(entry.manifest and entry not in strangers and not _is_renumbered(entry) for entry in entries):
        strangers |= {entry: RENAMED for entry in entries if entry not in strangers and _is_renumbered(entry)}

    series = main_series([entry for entry in entries if entry not in strangers], latest)
    for entry in entries:
        is_named_so = series in (None, entry.series) or entry.is_named_by_progress or entry.name == latest
        if entry.form is Form.STOCK and not is_named_so:
            strangers[entry] = LINK if entry.is_link else NAMED_OTHERWISE
    return strangers


def main_series(entries: Sequence[Entry], latest: str | None = None) -> str | None:
    """The pattern of the run's numbered names: a usual one such as `checkpoint-N`, or else the most frequent."""
    numbered = [entry for entry in reversed(entries) if entry.number >= 0 and not LAST.fullmatch(entry.name)]
    if tag := next((entry for entry in numbered if entry.name == latest), None):
        return tag.series
    usual = [entry for entry in numbered if entry.is_named_by_progress]
    counts = Counter(entry.series for entry in usual or numbered)
    if AUTOMATIC_SERIES in counts:
        return AUTOMATIC_SERIES
    stems = {entry.series.removesuffix(LIGHTNING_SUFFIX) for entry in entries}
    candidates = [series for series in counts if not any(_is_backup_of(series, stem) for stem in stems)]
    return max(candidates, key=lambda series: counts[series], default=None)


def _is_backup_of(series: str, stem: str) -> bool:
    """As `run_9.bak` is of `run_8`, and `last.bak1` of `last`. In a series, each number is written as 0."""
    name = series.removesuffix(LIGHTNING_SUFFIX)
    if stem.endswith("0"):
        return name != stem and stem in name
    return name.startswith(f"{stem}.")


def _why_not_ours(entry: Entry, runs: Collection[str], trainer: int | None) -> str | None:
    manifest, lineage = entry.manifest, entry.lineage
    if lineage and lineage.run not in runs:
        return OTHER_RUN
    is_readable = entry.form is not Form.INCOMPLETE and not entry.error
    if is_readable and trainer not in (None, lineage.trainer if lineage else 0):
        return OTHER_TRAINER
    if entry.is_named_automatically:  # People move one and leave a link, or begin a run with another's checkpoint.
        return None
    if manifest and manifest.name is not None:
        is_as_saved = _has_its_name(entry)
    else:  # Only stock tools and earlier releases record no name.
        is_as_saved = not (NAMED_AUTOMATICALLY.match(entry.name) or (entry.is_link and entry.form is not Form.STOCK))
    if is_as_saved:
        return None
    return LINK if entry.is_link else RENAMED


def _has_its_name(entry: Entry) -> bool:
    """Whether it has the name that it was saved under, or the script has renamed it from a temporary one."""
    saved_as = (entry.manifest and entry.manifest.name) or entry.base_name
    if entry.base_name == saved_as:
        return True
    if entry.is_link or not _TEMPORARY.search(saved_as):
        return False
    return entry.base_name in saved_as or entry.is_named_by_progress


def _is_renumbered(entry: Entry) -> bool:
    """Whether it is called `checkpoint-N`, but was saved under another name and at another step."""
    return entry.is_named_automatically and not _has_its_name(entry) and entry.number != entry.step


def _originality(entry: Entry) -> tuple[bool, ...]:
    """A sort key among copies of one save. The highest is taken for the original."""
    assert entry.manifest
    return entry.base_name == entry.manifest.name, entry.is_named_automatically, entry.number == entry.step
