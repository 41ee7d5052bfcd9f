"""A job's cache of its run's entries, so that a save need not read every checkpoint.

A folder is read again when its `_signature` has changed. Whoever changes a checkpoint beside a job must therefore write
its manifest, or add, rename or remove a file directly in its folder, as `disk.write_atomically` does.

In a long run a change can go unseen for some saves, and only the beginning of an older checkpoint's long manifest is
read. So nothing may be deleted without `confirm`.
"""

import os
import threading
import time
from collections.abc import Iterable
from itertools import islice
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from accel_ckpt.catalog.entry import Entry
from accel_ckpt.catalog.listing import is_listed, read_entry
from accel_ckpt.formats.names import LIGHTNING_SUFFIX
from accel_ckpt.location import LocalPath
from accel_ckpt.store.folder import MANIFEST
from accel_ckpt.store.leftovers import is_left_over

_LOOKS = 64
"""How many cached folders a quick listing checks: those that have gone unchecked the longest."""
_TICK_NS = 2 * 10**9
"""The coarsest resolution of file times. Two changes within it may get the same time stamp."""

_Signature = tuple[tuple[int, int, int, int] | None, ...]


class _Known(NamedTuple):
    signature: _Signature | None
    """None if the folder had changed too recently for its times to be relied on."""
    entry: Entry | None
    is_untidy: bool


class RunMemory:
    def __init__(self, folder: Path) -> None:
        self._folder = LocalPath(folder)
        self._known: dict[str, _Known] = {}
        """Least recently checked first."""
        self._lock = threading.Lock()

    def entries(self, quickly: bool = False) -> list[Entry]:
        """The run's entries, in no order.

        With `quickly`, folders that have come or gone are noticed, but only some of the others are checked, in turn.
        """
        with self._lock:
            names = list(filter(self._may_be_checkpoint, self._folder.names()))
            for name in self._known.keys() - names:
                del self._known[name]
            due = islice(self._known, _LOOKS if quickly else None)
            new = [name for name in names if name not in self._known]
            for name in dict.fromkeys([*due, *self._untidy(), *new]):
                self._look_at(name)
            while True:
                entries = [entry for name in names if (entry := self._known[name].entry)]
                unchecked = {entry.name for entry in _ends(entries) if entry.is_skimmed}
                if not unchecked:
                    return entries
                for name in unchecked:
                    self._look_at(name, must_read=True)

    def _may_be_checkpoint(self, name: str) -> bool:
        """A job neither saves nor loads Lightning's files, so a `.ckpt` file here is likely a pretrained model."""
        return is_listed(name) and not (name.endswith(LIGHTNING_SUFFIX) and (self._folder / name).is_file())

    def confirm(self, names: Iterable[str]) -> bool:
        """Reads these folders again, whatever their signatures say. False if one was not as remembered."""
        with self._lock:
            before = {name: _entry_in(self._known.get(name)) for name in names}
            after = {name: self._look_at(name, must_read=True).entry for name in before}
            for name, entry in after.items():
                if entry is None:
                    del self._known[name]  # It may not exist, and must then count as new when it appears.
            return all(_version_of(before[name]) == _version_of(after[name]) for name in before)

    def forget(self, name: str) -> None:
        """Makes the next listing read this folder. Call it for a folder that this job changes."""
        with self._lock:
            self._known.pop(name, None)

    def untidy(self) -> list[str]:
        """The folders in which a save or a removal had not ended when they were last read."""
        with self._lock:
            return self._untidy()

    def _untidy(self) -> list[str]:
        return [name for name, known in self._known.items() if known.is_untidy]

    def _look_at(self, name: str, must_read: bool = False) -> _Known:
        known, signature = self._known.get(name), _signature(os.path.join(self._folder.path, name))
        if must_read or not known or known.is_untidy or not signature or signature != known.signature:
            known = self._read(name, signature, _entry_in(known), may_skim=not must_read)
        self._known.pop(name, None)
        self._known[name] = known
        return known

    def _read(self, name: str, signature: _Signature | None, earlier: Entry | None, may_skim: bool) -> _Known:
        entry = read_entry(earlier.folder if earlier else self._folder / name, earlier, may_skim)
        return _Known(signature, entry, is_left_over(self._folder.path / name))


def _ends(entries: list[Entry]) -> list[Entry]:
    """The entries that may be the newest. The highest number is included, as damage can lower a manifest's sequence."""
    ours = sorted((entry for entry in entries if entry.manifest), key=attrgetter("manifest.sequence"))
    return [*ours[-2:], max(ours, key=attrgetter("number"))] if ours else []


def _entry_in(known: _Known | None) -> Entry | None:
    return known.entry if known else None


def _version_of(entry: Entry | None) -> object:
    return entry.version if entry else None


def _signature(folder: str) -> _Signature | None:
    def of(path: str) -> tuple[int, int, int, int] | None:
        try:
            status = os.stat(path)
        except OSError:  # Reading the folder tells whether that matters.
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    signature = of(folder), of(os.path.join(folder, MANIFEST))
    return None if any(part and time.time_ns() - part[-1] < _TICK_NS for part in signature) else signature
