"""The order in which a folder's checkpoints were saved. Ours record it; stock ones have only names and steps."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable

from accel_ckpt.catalog.entry import AUTOMATIC_SERIES, Entry
from accel_ckpt.store.folder import MANIFEST, Form

_DECIMAL = re.compile(r"(?<![\d.])\d+\.\d+(?!\.?\d)")


def in_order(unordered: Iterable[Entry], latest: str | None = None) -> list[Entry]:
    """Oldest first. `latest` is the tag that DeepSpeed's file of that name gives, which only breaks ties."""
    entries = list(unordered)
    ours = defaultdict[str, list[Entry]](list)
    has_ours = any(entry.manifest for entry in entries)
    if not all(entry.manifest for entry in entries):
        for entry in sorted((e for e in entries if e.manifest and e.number >= 0), key=lambda e: e.number):
            ours[entry.series].append(entry)

    def place(entry: Entry) -> tuple[int, int, int, float]:
        if saved := entry.manifest:
            return saved.sequence, 0, saved.step, saved.created.timestamp()
        if MANIFEST in entry.names and entry.number < 0 and entry.created:  # A stock job has saved over one of ours.
            return int(entry.created.timestamp() * 1000), 1, entry.number, 0
        # It follows the last of ours with a lower number in a name of its kind.
        series = ours[entry.series]
        lower = (e.manifest for e in series[: bisect_right(series, entry.number, key=lambda e: e.number)] if e.manifest)
        before = (m.sequence for m in lower if entry.form is not Form.STOCK or entry.name not in m.follows)
        return max(before, default=-1), 1 + (entry.series == AUTOMATIC_SERIES), entry.number, 0

    entries.sort(key=place)
    families = defaultdict[str, list[int]](list)
    for index, entry in enumerate(entries):
        if not entry.manifest:
            families[_family_of(entry, has_ours)].append(index)
    for indices in families.values():
        for index, entry in zip(indices, _by_steps([entries[i] for i in indices], latest), strict=True):
            entries[index] = entry
    return entries


def _family_of(entry: Entry, has_ours: bool) -> str:
    """Entries without a manifest are sorted among the others of the same family."""
    if entry.is_tag or entry.name.endswith(".ckpt"):
        return "tags" if entry.is_tag else "Lightning's"
    return "stock" if entry.form is Form.STOCK and not has_ours else entry.series


def _by_steps(family: list[Entry], latest: str | None) -> list[Entry]:
    """Sorts stock names that are not just a count, such as `step100-loss2.91`, a date or `last.ckpt`."""
    is_one_series = len({entry.series for entry in family}) == 1
    if len(family) == 1 or (is_one_series and len(re.findall(r"\d+", family[0].base_name)) == 1):
        return family
    has_steps = all(entry.known_step is not None for entry in family)
    if not (has_steps or is_one_series or family[0].is_tag):
        return family

    def place(entry: Entry) -> tuple[int, bool, list[int], float]:
        numbers = [int(number) for number in re.findall(r"\d{1,18}", _DECIMAL.sub("", entry.name))]
        saved_at = entry.created.timestamp() if entry.created else 0
        return entry.step if has_steps else 0, has_steps and entry.name == latest, numbers, saved_at

    return sorted(family, key=place)
