"""The order in which a folder's checkpoints were saved. Ours record it; stock ones have only names and steps."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable

from accel_ckpt.catalog.entry import AUTOMATIC_SERIES, Entry
from accel_ckpt.formats.names import LIGHTNING_SUFFIX
from accel_ckpt.store.folder import MANIFEST, Form

_DECIMAL = re.compile(r"(?<![\d.])\d+\.\d+(?!\.?\d)")


def in_order(unordered: Iterable[Entry], latest: str | None = None) -> list[Entry]:
    """Oldest first. `latest` is the tag that DeepSpeed's file of that name gives, which only breaks ties."""
    entries = list(unordered)
    has_ours = any(entry.manifest for entry in entries)
    ours_by_series = defaultdict[str, list[Entry]](list)
    if not all(entry.manifest for entry in entries):
        numbered = (entry for entry in entries if entry.manifest and entry.number >= 0)
        for entry in sorted(numbered, key=lambda entry: entry.number):
            ours_by_series[entry.series].append(entry)

    def position(entry: Entry) -> tuple[int, int, int, float]:
        if saved := entry.manifest:
            return saved.sequence, 0, saved.step, saved.created.timestamp()
        if MANIFEST in entry.names and entry.number < 0 and entry.created:  # A stock job has saved over one of ours.
            return int(entry.created.timestamp() * 1000), 1, entry.number, 0
        rank = 2 if entry.series == AUTOMATIC_SERIES else 1
        return _sequence_before(entry, ours_by_series[entry.series]), rank, entry.number, 0

    entries.sort(key=position)
    families = defaultdict[str, list[int]](list)
    for index, entry in enumerate(entries):
        if not entry.manifest:
            families[_family_of(entry, has_ours)].append(index)
    for indices in families.values():
        family = [entries[index] for index in indices]
        for index, entry in zip(indices, _by_steps(family, latest), strict=True):
            entries[index] = entry
    return entries


def _sequence_before(entry: Entry, ours: list[Entry]) -> int:
    """An entry without a manifest follows those of `ours` with no higher number, unless they say that it came first."""
    lower = ours[: bisect_right(ours, entry.number, key=lambda each: each.number)]
    manifests = [each.manifest for each in lower if each.manifest]
    if entry.form is Form.STOCK:
        manifests = [manifest for manifest in manifests if entry.name not in manifest.follows]
    return max((manifest.sequence for manifest in manifests), default=-1)


def _family_of(entry: Entry, has_ours: bool) -> str:
    """Entries without a manifest are sorted among the others of the same family."""
    if entry.is_tag:
        return "tags"
    if entry.name.endswith(LIGHTNING_SUFFIX):
        return "Lightning's"
    return "stock" if entry.form is Form.STOCK and not has_ours else entry.series


def _by_steps(family: list[Entry], latest: str | None) -> list[Entry]:
    """Sorts stock names that are not just a count, such as `step100-loss2.91`, a date or `last.ckpt`."""
    is_one_series = len({entry.series for entry in family}) == 1
    if len(family) == 1 or (is_one_series and len(re.findall(r"\d+", family[0].base_name)) == 1):
        return family
    has_steps = all(entry.known_step is not None for entry in family)
    if not (has_steps or is_one_series or family[0].is_tag):
        return family

    def position(entry: Entry) -> tuple[int, bool, list[int], float]:
        numbers = [int(number) for number in re.findall(r"\d{1,18}", _DECIMAL.sub("", entry.name))]
        saved_at = entry.created.timestamp() if entry.created else 0
        return entry.step if has_steps else 0, has_steps and entry.name == latest, numbers, saved_at

    return sorted(family, key=position)
