"""Pruning in a bucket, which has neither locks nor renames.

A removal or a cut first writes a note that lists what it will delete. Deleting or replacing the manifest is the commit.
The note is deleted last, so the next `prune` can finish the work. No job uploads to a folder that is being removed.
"""

import json
import os
import time
from functools import cached_property, partial
from pathlib import Path

from accel_ckpt.catalog.catalog import Catalog
from accel_ckpt.catalog.entry import Entry
from accel_ckpt.catalog.listing import read_entry
from accel_ckpt.catalog.retention import REMOVE_DAMAGED, REMOVE_INCOMPLETE, Action, Verdict
from accel_ckpt.catalog.watchers import awaited
from accel_ckpt.commands.prune import files, storage
from accel_ckpt.commands.prune.cut import CutDown, cut_down
from accel_ckpt.commands.prune.remove import broken_files, has_changed
from accel_ckpt.errors import escape, unless_damaged
from accel_ckpt.location import LocalPath
from accel_ckpt.progress import ProgressCallback
from accel_ckpt.store import disk, unsharded_copy
from accel_ckpt.store.file_hash import is_unchanged
from accel_ckpt.store.folder import (
    CLAIM,
    COPY_MANIFEST,
    CUTTING,
    MANIFEST,
    REMOVED,
    REMOVING,
    SCORES,
    Form,
    is_bookkeeping,
    later_draws_in,
    looks_like_stock,
    names_listed_in,
    read_manifest,
)
from accel_ckpt.store.lease import Busy
from accel_ckpt.store.own_files import ALWAYS_HASHED
from accel_ckpt.store.remote import transfer
from accel_ckpt.store.remote.buckets import BucketPath
from accel_ckpt.store.remote.mirror import claim_of
from accel_ckpt.store.remote.scratch import scratch_folder
from accel_ckpt.threads import in_threads

_FILES_AT_ONCE = 8


class InBucket:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def finish_interrupted(self) -> bool:
        noted = [entry for entry in self._catalog.entries if REMOVING in entry.names or CUTTING in entry.names]
        for entry in noted:
            if entry.form is Form.INCOMPLETE and REMOVING in entry.names:
                _finish(_folder_of(entry), REMOVING)
            elif entry.is_weights_only and CUTTING in entry.names:
                _finish(_folder_of(entry), CUTTING)
            elif REMOVING in entry.names:  # It was killed before its commit.
                _folder_of(entry).remove([REMOVING])
        return bool(noted)

    @cached_property
    def _awaited(self) -> set[Entry]:
        return awaited(self._catalog)

    def obstacle(self, entry: Entry, verdict: Verdict) -> str | None:
        if entry in self._awaited:
            return "a `watch` has yet to come to it"
        if entry.manifest or REMOVING in entry.names or not (verdict == REMOVE_INCOMPLETE or entry.problems):
            return None
        folder, newest = _folder_of(entry), self._catalog.resumed
        changed = max(((folder / name).written_at() for name in _files_in(folder)), default=0)
        if time.time() - changed < storage.IDLE_SECONDS:
            return storage.MAY_BE_ALIVE
        if not (claims := [name for name in entry.names if name.startswith(CLAIM)]):
            return None
        # One large file may upload for longer than that. But a rank uploads one checkpoint at a time, so the upload
        # is dead if its run has completed another since.
        if not (newest and newest.manifest and changed <= (_folder_of(newest) / MANIFEST).written_at()):
            return storage.MAY_BE_ALIVE
        run = claim_of(newest.manifest).rpartition(".")[0]
        return None if all(claim.startswith(run) for claim in claims) else "another run's upload"

    def forecast(self, entry: Entry, verdict: Verdict) -> tuple[int, int]:
        folder = _folder_of(entry)
        saved_files = partial(_saved_files, entry, folder, reads=False)
        if verdict.action is Action.REMOVE:
            to_delete, written = set(saved_files()), 0
        else:
            to_delete, written = CutDown(entry, saved_files).forecast()
        return sum((folder / name).size() for name in to_delete if (folder / name).is_file()), written

    def carry_out(self, entry: Entry, verdict: Verdict, advance: ProgressCallback) -> list[str]:
        folder = _folder_of(entry).fresh()
        if verdict.action is Action.CUT_DOWN:
            _cut_down(entry, folder, advance)
            return []
        if not entry.names:  # One of Lightning's files.
            folder.parent.remove([folder.name])
            return []
        to_delete = _saved_files(entry, _folder_of(entry), reads=True)
        if verdict == REMOVE_DAMAGED:
            to_delete += broken_files(entry)
        _require_as_listed(entry)
        _write_note(folder / REMOVING, delete=to_delete)
        # A job or `score` writes and then looks for the note, so one of us sees the other.
        if set(folder.names()) != {*entry.names, REMOVING}:
            folder.remove([REMOVING])
            raise Busy(f"{escape(folder)} is {storage.IN_USE}.")
        folder.remove([MANIFEST])
        _finish(folder, REMOVING)
        return [name for name in folder.files() if name != REMOVED]


def _folder_of(entry: Entry) -> BucketPath:
    assert isinstance(entry.folder, BucketPath)
    return entry.folder


def _files_in(folder: BucketPath) -> list[str]:
    return [""] if folder.is_file() else list(folder.files())


def _require_as_listed(entry: Entry) -> None:
    if has_changed(entry):
        raise Busy(f"{escape(entry.folder)} was saved again or scored meanwhile.")


def _write_note(note: BucketPath, **lists: list[str]) -> None:
    note.write_bytes(json.dumps(lists).encode())


def _finish(folder: BucketPath, note: str) -> None:
    """Deletes the files that the note lists, except any that were written after it, and then the note."""
    folder = folder.fresh()
    present = set(folder.files())
    if note not in present:  # Another `prune` has been quicker.
        return
    noted_at = (folder / note).written_at()
    listed = present.intersection(names_listed_in(folder / note, "delete")) - {note}
    folder.remove([name for name in sorted(listed) if (folder / name).written_at() <= noted_at])
    if note == REMOVING and looks_like_stock(folder, folder.names()):  # What remains must not pass for a checkpoint.
        _write_note(folder / REMOVED, left=folder.names())
    folder.remove([note])


def _saved_files(entry: Entry, folder: BucketPath, reads: bool) -> list[str]:
    """The files of the upload that are unchanged, and our own notes. Without `reads`, only sizes are compared."""
    present = _files_in(folder)
    if not entry.names:
        return present
    own = {MANIFEST, COPY_MANIFEST, SCORES, *filter(is_bookkeeping, present), *names_listed_in(folder / CUTTING, "add")}
    if not entry.any_manifest:
        return sorted(own.intersection(present) | files.named_as_saved(folder, present))
    manifest, committed_at = read_manifest(folder), (folder / MANIFEST).written_at()
    records = manifest.files | (unless_damaged(partial(unsharded_copy.records, folder)) or {})
    own.update(later_draws_in(folder, manifest.id))
    linked = tuple(f"{link}/" for link in manifest.links)  # What they led to was uploaded in their place.

    def judge(name: str) -> None:
        file = folder / name
        if record := records.get(name):
            is_in_doubt = record.size <= ALWAYS_HASHED or file.written_at() > committed_at
            is_ours = is_unchanged(file, record) if reads and is_in_doubt else file.size() == record.size
        else:
            is_ours = f"{name}/".startswith(linked) and file.written_at() <= committed_at
        if is_ours:
            own.add(name)

    in_threads(judge, present, _FILES_AT_ONCE)
    return sorted(own.intersection(present).difference(manifest.spared))


def _cut_down(entry: Entry, folder: BucketPath, advance: ProgressCallback) -> None:
    """Downloads the checkpoint, cuts it down locally with all the usual checks, and uploads the difference."""
    left_by_a_cut = names_listed_in(folder / CUTTING, "add")
    with scratch_folder() as scratch:
        copy = scratch / entry.name
        names = [name for name in folder.files() if not is_bookkeeping(name) and name not in left_by_a_cut]
        disk.require_space(copy, sum((folder / name).size() for name in names))
        for name in names:
            disk.copy_file(folder / name, copy / name)
            os.utime(copy / name, ((folder / name).written_at(),) * 2)
        before = _sizes_and_times(copy)
        local = read_entry(LocalPath(copy))
        if local is None or local.key != entry.key:
            raise Busy(f"{escape(folder)} was removed or saved again meanwhile.")
        cut_down(local, advance)
        after = _sizes_and_times(copy)
        added = [name for name in after if after[name] != before.get(name) and name != MANIFEST]
        _require_as_listed(entry)
        _write_note(folder / CUTTING, add=added, delete=sorted({*before, *left_by_a_cut} - after.keys()))
        if before.keys() & added:  # Files of the unsharded copy give way, so it no longer counts.
            folder.remove([COPY_MANIFEST])
        records = read_manifest(LocalPath(copy)).files
        transfer.upload(LocalPath(copy), {name: records.get(name) for name in added}, folder, lambda _: None)
        transfer.put(folder / MANIFEST, LocalPath(copy / MANIFEST).blocks)  # The commit.
    _finish(folder, CUTTING)


def _sizes_and_times(folder: Path) -> dict[str, tuple[int, int]]:
    found = {name: (folder / name).stat() for name in disk.payload_files(folder)}
    return {name: (status.st_size, status.st_mtime_ns) for name, status in found.items()}
