"""Copying a checkpoint's files between locations. None gets its name unchecked, and the manifest goes last."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path

import xxhash

from accel_ckpt.errors import CheckpointError, DamageError, Problem, UnsupportedError, UsageError, damaged
from accel_ckpt.formats.file_checks import check_structure
from accel_ckpt.formats.torch_archive.zips import LOCAL_MAGIC
from accel_ckpt.location import LocalPath, Location
from accel_ckpt.progress import ProgressCallback
from accel_ckpt.store import commit, disk
from accel_ckpt.store.checksums import Digest, check_file
from accel_ckpt.store.folder import COPY_MANIFEST, MANIFEST, MARK, State, committed_files, read_manifest, state_of
from accel_ckpt.store.manifest import CopyManifest, FileRecord
from accel_ckpt.store.remote.addresses import Address, is_url, local_path

Files = Mapping[str, FileRecord | None]
"""With a record where a manifest vouches for the file."""
DOWNLOADS = ".accel_ckpt.download"
_ARCHIVE_END = 1 << 16
_WRITTEN_BY_STOCK = re.compile(
    r".*(\.safetensors|\.distcp|_states\.pt)"
    r"|(pytorch_model|adapter_model|optimizer|scheduler|scaler|random_states|rng_state)[\w-]*\.(bin|pt|pth|pkl)"
)


def plain_files(folder: Location) -> list[str]:
    """All but our manifests and bookkeeping."""
    names = folder.files()
    return [name for name in names if name not in (MANIFEST, COPY_MANIFEST) and "/.accel_ckpt" not in f"/{name}"]


def files_of(folder: Location, with_copy: bool = True) -> dict[str, FileRecord | None]:
    """A checkpoint's own files, less its manifest; of any other folder, all."""
    if state_of(folder) is not State.COMPLETE:
        return dict.fromkeys(plain_files(folder))
    manifest = read_manifest(folder)
    files: dict[str, FileRecord | None] = dict(manifest.files)
    if with_copy and (folder / COPY_MANIFEST).is_file():
        copy = CopyManifest.read(folder / COPY_MANIFEST)
        if copy.checkpoint == manifest.id and all((folder / name).is_file() for name in copy.files):
            files |= {**copy.files, COPY_MANIFEST: None}
    return files


def download(source: Location, files: Files, target: Path, advance: ProgressCallback) -> None:
    """Goes on where an interrupted call stopped. The folder counts as incomplete until the end."""
    manifest = read_manifest(source) if state_of(source) is State.COMPLETE else None
    source = committed_files(source, manifest) if manifest else source
    staging = target / DOWNLOADS
    arrived = sum(path.stat().st_size for path in staging.rglob("*") if path.is_file())
    disk.require_space(target, sum(r.size if r else (source / name).size() for name, r in files.items()) - arrived)
    disk.make_folder(staging)
    commit.mark(target, list(files))
    for name, record in files.items():
        _fetch(source, name, record, staging, advance)
    disk.remove_files(staging, [name for name in LocalPath(staging).files() if name not in files])
    if manifest:
        disk.write_new(staging / MANIFEST, manifest.to_bytes())
    disk.flush_folders(staging)
    disk.move_entries(staging, target, leave=MANIFEST)
    if manifest:
        os.replace(staging / MANIFEST, target / MANIFEST)
    disk.remove_tree(staging)
    (target / MARK).unlink()
    disk.flush(target)


def _fetch(source: Location, name: str, record: FileRecord | None, staging: Path, advance: ProgressCallback) -> None:
    path, size = staging / name, (source / name).size()
    done = path.stat().st_size if path.is_file() and (record or _can_go_on(LocalPath(path), source / name)) else 0
    for start in (done, 0) if 0 < done <= size else (0,):
        path.parent.mkdir(parents=True, exist_ok=True)
        advance(start)
        with path.open("ab" if start else "wb") as file:
            for block in (source / name).blocks(start):
                advance(file.write(block))
        disk.flush(path)
        if (problem := _problem_of(staging, name, record)) is None:
            return
    path.unlink()
    advice = "The transfer was whole, so the file at the source is itself bad. Put it there again, or use another."
    raise damaged(source / name, problem.cause if problem else "is damaged", advice)


def _can_go_on(earlier: Location, source: Location) -> bool:
    """Without a record, only the CRCs at a torch archive's end show that earlier bytes are of the file there now."""
    size = source.size()
    tail = max(size - _ARCHIVE_END, 0), min(size, _ARCHIVE_END)
    return _is_torch_archive(earlier) and (earlier.size() != size or earlier.read(*tail) == source.read(*tail))


def _problem_of(staging: Path, name: str, record: FileRecord | None) -> Problem | None:
    if record:
        return check_file(LocalPath(staging), name, {name: record})
    file = LocalPath(staging / name)
    try:
        if _WRITTEN_BY_STOCK.fullmatch(file.name) or _is_torch_archive(file):  # Others are the user's, in any format.
            check_structure(file)
    except DamageError as error:
        return error.problems[0]
    except UnsupportedError:  # Such as TorchScript: not ours to judge.
        return None
    return None


def _is_torch_archive(file: Location) -> bool:
    return file.name.endswith((".pt", ".bin", ".pth", ".ckpt")) and file.read(0, min(file.size(), 4)) == LOCAL_MAGIC


def put(target: Location, blocks: Callable[[], Iterable[bytes | memoryview]]) -> None:
    """The file appears whole or not at all."""
    if isinstance(target, LocalPath):
        disk.make_folder(target.path.parent)
        (partial := disk.partial_name(target.path)).unlink(missing_ok=True)
        with disk.DurableFile(partial) as file:
            for block in blocks():
                file.write(block)
        os.replace(partial, target.path)
        disk.flush(target.path.parent)
    elif hasattr(target, "write"):
        target.write(blocks)
    else:
        raise UsageError(f"{target} is on a web server, which can only be read. Use a bucket or a folder.")


def unmark(target: Location) -> None:
    """At the end of an upload that has no manifest to overrule the mark."""
    assert hasattr(target, "remove")
    (target / MARK).remove()  # type: ignore[attr-defined]


def begin_upload(target: Location) -> None:
    put(target / MARK, lambda: [json.dumps({"delete": []}).encode()])


def upload(source: Location, files: Files, target: Location, advance: ProgressCallback) -> None:
    """Each file is hashed on its way, so that a damaged one is never published."""

    def checked_blocks(name: str, record: FileRecord | None) -> Iterator[memoryview]:
        digest = Digest()
        for block in (source / name).blocks():
            digest.update(block)
            advance(len(block))
            yield block
        is_same = record is None or digest.record(source / name).xxh3 == record.xxh3
        if record and not is_same and (problem := check_file(source, name, {name: record})):
            raise DamageError(problem)

    for name, record in files.items():
        put(target / name, lambda name=name, record=record: checked_blocks(name, record))  # type: ignore[misc]


def folder_for(address: Address) -> Path:
    """Where a checkpoint lies on this machine, or will once `fetch` has run."""
    if not is_url(address):
        return local_path(address)
    cache = os.environ.get("ACCEL_CKPT_CACHE") or Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "accel_ckpt")
    without_credentials = re.sub(r"://[^/]*@", "://", os.fspath(address).partition("?")[0], count=1)
    return local_path(cache) / xxhash.xxh3_64_hexdigest(without_credentials.rstrip("/").encode())


def fetch(source: Location, target: Path, progress: Callable[[int], AbstractContextManager[ProgressCallback]]) -> None:
    """Brings `target`, a folder of our own making, up to date."""
    if state_of(source) in (None, State.INCOMPLETE):
        raise CheckpointError(f"{source} is not a whole checkpoint. Name one checkpoint's folder.")
    files, local = files_of(source, with_copy=False), LocalPath(target)
    if state_of(source) is State.COMPLETE and state_of(local) is State.COMPLETE:
        records = read_manifest(source).files
        if not any(check_file(local, name, records) for name in records) and not manifests_differ(source, local):
            return
    if state_of(local) in (State.COMPLETE, State.STOCK):
        commit.remove(target, everything=True)
    total = sum(record.size if record else (source / name).size() for name, record in files.items())
    with progress(total) as advance:
        download(source, files, target, advance)


def manifests_differ(first: Location, second: Location) -> bool:
    try:
        return read_manifest(first).id != read_manifest(second).id
    except DamageError:  # Then they are not the same.
        return True
