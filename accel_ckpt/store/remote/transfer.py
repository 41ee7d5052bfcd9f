"""Copying a checkpoint between locations. Each file is checked before it is published, and the manifest goes last."""

import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import xxhash

from accel_ckpt.errors import CheckpointError, DamageError, Problem, UnsupportedError, UsageError, damaged
from accel_ckpt.formats.file_checks import check_structure
from accel_ckpt.formats.names import TORCH_SUFFIXES, WEIGHTS_FILE
from accel_ckpt.formats.torch_archive.zips import starts_like_a_zip
from accel_ckpt.location import LocalPath, Location
from accel_ckpt.progress import ProgressCallback, progress
from accel_ckpt.store import disk, unsharded_copy
from accel_ckpt.store.abilities import abilities_of
from accel_ckpt.store.checksums import Checker, is_users_to_edit, may_be_removed
from accel_ckpt.store.file_hash import FileHash
from accel_ckpt.store.folder import (
    COPY_MANIFEST,
    MANIFEST,
    SCORES,
    Form,
    committed_files,
    form_of,
    is_bookkeeping,
    later_draws_in,
    read_manifest,
)
from accel_ckpt.store.lease import Busy
from accel_ckpt.store.leftovers import committed_id
from accel_ckpt.store.manifest import FileRecord, Manifest
from accel_ckpt.store.remote.addresses import Address, is_url, local_path, real_path
from accel_ckpt.store.remote.base import without_secrets
from accel_ckpt.store.remote.scratch import cache_folder
from accel_ckpt.store.saved_over import is_saved_over
from accel_ckpt.store.scores import read_scores, scores_text
from accel_ckpt.store.transaction import begin, take_over
from accel_ckpt.threads import in_threads

if TYPE_CHECKING:
    from accel_ckpt.store.remote.staged import Staged

Files = Mapping[str, FileRecord | None]
"""The files to copy, each with its record if a manifest has one."""
_FILES_AT_ONCE = 4
_ARCHIVE_END = 1 << 16
_CACHED = 2
"""How many downloads the cache keeps."""
_IN_CACHE = re.compile("[0-9a-f]{16}")
_WRITTEN_BY_STOCK = re.compile(
    r".*(\.safetensors|\.distcp|_states\.pt)"
    r"|(pytorch_model|adapter_model|optimizer|scheduler|scaler|random_states|rng_state)[\w-]*\.(bin|pt|pth|pkl)"
)


def plain_files(folder: Location) -> list[str]:
    """All files below the folder, except our manifests and bookkeeping."""
    names = (name for name in folder.files() if name not in (MANIFEST, COPY_MANIFEST))
    return [name for name in names if not any(map(is_bookkeeping, name.split("/")))]


def _manifest_of(folder: Location) -> Manifest | None:
    manifest = read_manifest(folder) if form_of(folder) is Form.COMPLETE else None
    return None if manifest and is_saved_over(folder, manifest, folder.names()) else manifest


def files_of(folder: Location, with_copy: bool = True) -> dict[str, FileRecord | None]:
    """The files that make up a checkpoint, without its manifest. For a folder without a manifest, all files."""
    manifest = _manifest_of(folder)
    if manifest is None:
        return dict.fromkeys(plain_files(folder))
    held = committed_files(folder, manifest)
    files: dict[str, FileRecord | None] = {
        name: record for name, record in manifest.files.items() if not may_be_removed(name) or (held / name).is_file()
    }
    files |= dict.fromkeys(later_draws_in(held, manifest.id))
    for link in manifest.links:  # A link would lead nowhere on another machine, so its target's content is copied.
        files |= dict.fromkeys(_files_behind(held, link))

    # If the user has saved the weights again, the files that are there now take the place of the recorded ones.
    checker, weights = Checker(held, manifest.files), list(filter(WEIGHTS_FILE.fullmatch, manifest.files))
    if not any(checker.problem_of(name, thorough=False) for name in weights) and checker.resaved:
        files = {name: record for name, record in files.items() if name not in weights}
        files |= dict.fromkeys(filter(WEIGHTS_FILE.fullmatch, held.names()))
        with_copy = with_copy or any(found and found.copy for found in checker.resaved.values())
    if with_copy and (copy := unsharded_copy.whole(folder, manifest)):
        files |= {**copy, COPY_MANIFEST: None}
    return files


def _files_behind(folder: Location, link: str) -> list[str]:
    target = folder / link
    if target.is_file():
        return [link]
    if target.is_dir() and real_path(folder).is_relative_to(real_path(target)):  # It leads in a circle.
        return []
    return [f"{link}/{name}" for name in target.files()]


def joined_scores(folder: Location, manifest: Manifest | None) -> bytes:
    """The checkpoint's scores as the content of one file, or b"". A bucket has one file for each call of `score`."""
    save = manifest.id if manifest and not manifest.was_stock else None
    scores = read_scores(folder, save)
    return scores_text(folder, save, scores) if scores else b""


def download(source: Location, files: Files, target: Path, advance: ProgressCallback) -> None:
    """Continues where an interrupted call stopped. The folder counts as incomplete until the end."""
    manifest = _manifest_of(source)
    scores = joined_scores(source, manifest)
    source = committed_files(source, manifest) if manifest else source
    transaction = begin(target, timeout=0, keeps_staged=True)
    try:
        staging = transaction.staging
        arrived = sum((staging / name).stat().st_size for name in disk.files_below(staging))
        disk.require_space(target, _size_of(source, files) - arrived)
        for name, record in files.items():
            _fetch(source, name, record, staging, advance)
        disk.remove_files(staging, [name for name in disk.payload_files(staging) if name not in files])
        if scores:
            disk.write_atomically(staging / SCORES, [scores])
        if manifest:
            _require_saved_weights(source, staging, manifest, files)
            transaction.prepare(manifest)
            transaction.commit()
        else:
            transaction.publish()
        transaction.close()
    finally:
        transaction.release()


def _require_saved_weights(source: Location, staging: Path, manifest: Manifest, files: Files) -> None:
    """Checks re-saved weights files by their values. They have no record, so this waits until all have arrived."""
    checker = Checker(LocalPath(staging), manifest.files)
    for name in filter(WEIGHTS_FILE.fullmatch, manifest.files):
        if files.get(name) is None and (problem := checker.problem_of(name)):
            raise damaged(source / name, problem.cause, kind=problem.kind)


def _fetch(source: Location, name: str, record: FileRecord | None, staging: Path, advance: ProgressCallback) -> None:
    """Continues a partial file. If the result is bad, it is downloaded once more from the start."""
    file, path = source / name, staging / name
    if done := _bytes_to_keep(file, name, record, staging):
        _download_from(done, file, path, advance)
        if _problem_of(staging, name, record) is None:
            return
    _download_from(0, file, path, advance)
    if problem := _problem_of(staging, name, record):
        path.unlink()
        advice = "The transfer was whole, so the file at the source is itself bad. Put it there again, or use another."
        raise damaged(file, problem.cause, advice, problem.kind)


def _bytes_to_keep(file: Location, name: str, record: FileRecord | None, staging: Path) -> int:
    size, path = file.size(), staging / name
    if not path.is_file() or is_users_to_edit(name):  # Text that was joined wrongly would pass for edited.
        return 0
    if record is None and not _can_go_on(LocalPath(path), file):
        return 0
    done = path.stat().st_size
    return done if 0 < done <= size and abilities_of(staging).writes_anywhere else 0


def _download_from(start: int, file: Location, path: Path, advance: ProgressCallback) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if not start:
        path.unlink(missing_ok=True)
    advance(start)
    with path.open("ab" if start else "wb") as stream:
        for block in file.blocks(start):
            advance(stream.write(block))
    disk.flush(path)


def _can_go_on(earlier: Location, source: Location) -> bool:
    """Whether a partial download without a record can be continued. Only a torch archive's CRCs can verify the join."""
    size = source.size()
    tail = max(size - _ARCHIVE_END, 0), min(size, _ARCHIVE_END)
    return _is_torch_archive(earlier) and (earlier.size() != size or earlier.read(*tail) == source.read(*tail))


def _problem_of(staging: Path, name: str, record: FileRecord | None) -> Problem | None:
    if record:
        return Checker(LocalPath(staging), {name: record}).problem_of(name)
    file = LocalPath(staging / name)
    if file.name.startswith("._"):  # macOS keeps a file's attributes under its name, with this in front.
        return None
    try:
        if _WRITTEN_BY_STOCK.fullmatch(file.name) or _is_torch_archive(file):  # Others are the user's, in any format.
            check_structure(file)
    except DamageError as error:
        return error.problems[0]
    except UnsupportedError:  # Such as TorchScript: not ours to judge.
        return None
    return None


def _is_torch_archive(file: Location) -> bool:
    return file.name.endswith(TORCH_SUFFIXES) and starts_like_a_zip(file)


def put(target: "Location | Staged", blocks: Callable[[], Iterable[bytes | memoryview]], size: int = 0) -> None:
    """Writes a file atomically. `blocks` is called again for each retry, and `size` decides the size of parts."""
    if isinstance(target, LocalPath):
        disk.write_atomically(target.path, blocks())
    elif hasattr(target, "write"):
        target.write(blocks, size)
    else:
        raise UsageError(f"{target} is on a web server, which can only be read. Use a bucket or a folder.")


def put_bytes(target: Location, content: bytes) -> None:
    put(target, lambda: [content])


def upload(source: Location, files: Files, target: "Location | Staged", advance: ProgressCallback) -> None:
    """Hashes each file while it is sent, so that a damaged one is never published."""

    def checked_blocks(name: str, record: FileRecord | None) -> Iterator[memoryview]:
        digest = FileHash(record.parts if record else None)
        for block in (source / name).blocks():
            digest.update(block)
            advance(len(block))
            yield block
        if record is None or digest.xxh3 == record.xxh3:
            return
        if problem := Checker(source, {name: record}).problem_of(name):  # An edited text file is no problem.
            raise DamageError(problem)

    def send(name: str) -> None:
        put(target / name, lambda: checked_blocks(name, files[name]), (source / name).size())

    if isinstance(target, LocalPath):  # A disk gains nothing from several streams.
        for name in files:
            send(name)
    else:
        in_threads(send, files, _FILES_AT_ONCE)


def folder_for(address: Address) -> Path:
    """Where a checkpoint lies on this machine, or will once `fetch` has run."""
    if not is_url(address):
        return local_path(address)
    return cache_folder() / xxhash.xxh3_64_hexdigest(os.fsencode(without_secrets(address).rstrip("/")))


def _make_room_in_cache(wanted: Path) -> None:
    """Deletes cached downloads, except the most recently used one and any that a job is fetching or loading."""
    if wanted.is_dir():
        with suppress(PermissionError):  # Another user's. It then only seems older.
            os.utime(wanted, ns=(time.time_ns(),) * 2)  # The file system's own clock may not have ticked.
    others = {}
    for name in LocalPath(wanted.parent).names():
        folder = wanted.parent / name
        with suppress(FileNotFoundError):  # Another job is making room too.
            if _IN_CACHE.fullmatch(name) and folder != wanted and form_of(LocalPath(folder)):
                others[folder] = folder.stat().st_mtime_ns
    for folder in sorted(others, key=others.__getitem__, reverse=True)[_CACHED - 1 :]:
        with suppress(Busy, FileNotFoundError, PermissionError), take_over(folder) as transaction:
            transaction.delete([], everything=True)


def fetch(source: Location, target: Path, make_way: Callable[[], None]) -> None:
    """Brings `target` up to date. `make_way` is called if what lies there would be replaced."""
    if form_of(source) in (None, Form.INCOMPLETE):
        raise CheckpointError(f"{source} is not a whole checkpoint. Name one checkpoint's folder.")
    if target.parent == cache_folder() and _IN_CACHE.fullmatch(target.name):
        _make_room_in_cache(target)
    files, local = files_of(source, with_copy=False), LocalPath(target)
    form = form_of(local)
    if form_of(source) is Form.COMPLETE and form is Form.COMPLETE:
        manifest = read_manifest(source)
        is_same = committed_id(target) == manifest.id
        if is_same and not any(map(Checker(local, manifest.files).problem_of, manifest.files)):
            return
    would_overwrite = form is None and any(os.path.lexists(target / name) for name in files)
    if would_overwrite or form in (Form.COMPLETE, Form.STOCK):
        make_way()
    with progress("Downloading", _size_of(source, files)) as advance:
        download(source, files, target, advance)


def _size_of(source: Location, files: Files) -> int:
    return sum(record.size if record else (source / name).size() for name, record in files.items())
