"""Decides which numbers come back to an object that holds no tensors of its own.

They are those that training has changed. Each is saved with the value that it began with, and comes back only to a job
that begins with the same. So what the user changes between two starts stays. What may belong to one process and not to
the run is left out, and the load names it.
"""

import time
from enum import Enum
from typing import Any, NamedTuple

from accel_ckpt.training.code_names import names_in_class
from accel_ckpt.training.found.entries import Entries, attribute_entry, left_out_entry
from accel_ckpt.training.found.walk import MOST_ITEMS, Owner, Path, is_a, is_plain_set

FLAG = "A flag or a text may record what only that process has done."
_LARGE_SET = f"A set is saved only up to {MOST_ITEMS:,} members."
_CLOCKS_AT_IMPORT = {clock: clock() for clock in (time.time, time.monotonic, time.perf_counter)}


class Change(NamedTuple):
    path: Path
    value: Any
    began_as: str
    is_made: bool
    """Whether it was absent or empty at the start."""


def entries_of(owner: Owner, changes: list[Change], obstacle: str | None) -> Entries:
    """With an `obstacle`, which is a sentence, all are left out."""
    obstacle = obstacle or _obstacle_in(owner, changes)
    entries = Entries()
    for path, value, began_as, is_made in changes:
        if is_a_time_stamp(value, owner):
            continue
        reason = obstacle
        if is_a(value, (bool, str, Enum)):
            reason = obstacle or FLAG
        elif not is_made:
            reason = obstacle or obstacle_in_set(value)
        if reason:
            entries[owner.name_of(path)] = left_out_entry(path, value, reason)
        else:
            entries[owner.name_of(path)] = attribute_entry(path, value) | {"began_as": began_as}
    return entries


def obstacle_in_set(value: Any) -> str | None:
    """A set of texts is a flag for each, as of the modules that have been hooked."""
    if not is_plain_set(value):
        return None
    if len(value) > MOST_ITEMS:
        return _LARGE_SET
    return FLAG if any(type(member) is str for member in value) else None


def goes_with(name: str) -> str:
    """Code that makes several things at its first step tests for only one of them, so it needs all or none."""
    return f"The object needs all or none of what training has set in it, and {name} cannot be restored."


def _obstacle_in(owner: Owner, changes: list[Change]) -> str | None:
    for kind in map(type, owner.holders if changes else ()):
        if "should_training_stop" in names_in_class(kind):
            return f"{kind.__name__} can stop the run, as at a time limit, and might stop this job at once."
        if hasattr(kind, "close") or hasattr(kind, "__exit__"):
            return f"A {kind.__name__} is opened and closed by one process."
    for change in changes:
        if change.is_made and (is_a(change.value, (bool, str, Enum)) or is_a_time_stamp(change.value, owner)):
            return FLAG if len(changes) == 1 else goes_with(owner.name_of(change.path))
    return None


def is_a_time_stamp(value: Any, owner: Owner) -> bool:
    """The other clocks count from the machine's start. A sum may be as large, so the code must name them too."""
    if type(value) is not float:
        return False
    for clock, at_import in _CLOCKS_AT_IMPORT.items():
        is_read = clock is time.time or any(clock.__name__ in names_in_class(type(each)) for each in owner.holders)
        if is_read and at_import <= value <= clock():
            return True
    return False
