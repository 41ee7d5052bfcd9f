"""Copying a checkpoint's files between locations. None gets its name unchecked, and the manifest goes last."""

import json
import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path

import xxhash

from accel_ckpt.errors import CheckpointError, DamageError, Problem, UnsupportedError, UsageError, damaged
from accel_ckpt.formats.file_checks import check_structure
from accel_ckpt.formats.names import TORCH_SUFFIXES
from accel_ckpt.formats.torch_archive.zips import starts_like_a_zip
from accel_ckpt.location import LocalPath, Location
from accel_ckpt.progress import ProgressCallback
from accel_ckpt.store import commit, disk
from accel_ckpt.store.abilities import abilities_of, known_abilities
from accel_ckpt.store.checksums import Digest, check_file, is_needed
from accel_ckpt.store.folder import MANIFEST, MARK, State, committed_files, is_saved_over, read_manifest, state_of
from accel_ckpt.store.manifest import FileRecord, Manifest
from accel_ckpt.store.remote.addresses import Address, is_url, local_path
from accel_ckpt.store.remote.tasks import side_by_side
from accel_ckpt.store.resaved import WEIGHTS_FILES
from accel_ckpt.store.sidecar import SIDECARS

Files = Mapping[str, FileRecord | None]
"""With a record where a manifest vouches for the file."""
DOWNLOADS = ".accel_ckpt.download"
_FILES_AT_ONCE = 4
_ARCHIVE_END = 1 << 16
_WRITTEN_BY_STOCK = re.compile(
    r".*(\.safetensors|\.distcp|_states\.pt)"
    r"|(pytorch_model|adapter_model|optimizer|scheduler|scaler|random_states|rng_state)[\w-]*\.(bin|pt|pth|pkl)"
)


def plain_files(folder: Location) -> list[str]:
    """All but our manifests and bookkeeping."""
    manifests = {MANIFEST, *(sidecar.manifest for sidecar in SIDECARS)}
    return [name for name in folder.files() if name not in manifests and "/.accel_ckpt" not in f"/{name}"]


def _manifest_of(folder: Location) -> Manifest | None:
    manifest = read_manifest(folder) if state_of(folder) is State.COMPLETE else None
    return None if manifest and is_saved_over(folder, manifest) else manifest


def files_of(folder: Location, with_sidecars: bool = True) -> dict[str, FileRecord | None]:
    """A checkpoint's own files, less its manifest; of any other folder, all."""
    if not (manifest := _manifest_of(folder)):
        return dict.fromkeys(plain_files(folder))
    held = committed_files(folder, manifest)
    files: dict[str, FileRecord | None] = {
        name: record for name, record in manifest.files.items() if is_needed(name) or (held / name).is_file()
    }
    # Where the user's export has replaced the weights, the unsharded copy has the exact ones.
    weights = {name: manifest.files[name].size for name in WEIGHTS_FILES if name in files and (held / name).is_file()}
    is_replaced = any((held / name).size() != size for name, size in weights.items())
    for sidecar in SIDECARS if with_sidecars or is_replaced else ():
        if (derived := sidecar.records(folder, manifest)) and all((folder / name).is_file() for name in derived):
            files |= {**derived, sidecar.manifest: None}
    return files


def download(source: Location, files: Files, target: Path, advance: ProgressCallback) -> None:
    """Goes on where an interrupted call stopped. The folder counts as incomplete until the end."""
    manifest = _manifest_of(source)
    source = committed_files(source, manifest) if manifest else source
    staging = target / DOWNLOADS
    arrived = sum(path.stat().st_size for path in staging.rglob("*") if path.is_file())
    disk.require_space(target, sum(r.size if r else (source / name).size() for name, r in files.items()) - arrived)
    disk.make_folder(staging)
    commit.mark(target, list(files))
    for name in sorted(files, key=WEIGHTS_FILES.__contains__):  # Those may need the others to vouch for them.
        _fetch(source, name, files[name], staging, advance)
    disk.remove_files(staging, [name for name in LocalPath(staging).files() if name not in files])
    if manifest:
        disk.write_new(staging / MANIFEST, manifest.to_bytes())
    disk.flush_folders(staging)
    disk.publish(staging, target, last=MANIFEST if manifest else "")
    (target / MARK).unlink()
    disk.flush(target)


def _fetch(source: Location, name: str, record: FileRecord | None, staging: Path, advance: ProgressCallback) -> None:
    path, size = staging / name, (source / name).size()
    done = path.stat().st_size if path.is_file() and (record or _can_go_on(LocalPath(path), source / name)) else 0
    for start in (done, 0) if 0 < done <= size and abilities_of(staging).writes_anywhere else (0,):
        path.parent.mkdir(parents=True, exist_ok=True)
        if not start:
            path.unlink(missing_ok=True)
        advance(start)
        with path.open("ab" if start else "wb") as file:
            for block in (source / name).blocks(start):
                advance(file.write(block))
        disk.flush(path)
        if (problem := _problem_of(staging, name, record)) is None:
            return
    assert problem
    path.unlink()
    advice = "The transfer was whole, so the file at the source is itself bad. Put it there again, or use another."
    raise damaged(source / name, problem.cause, advice, problem.kind)


def _can_go_on(earlier: Location, source: Location) -> bool:
    """Without a record, only the CRCs at a torch archive's end show that earlier bytes are of the file there now."""
    size = source.size()
    tail = max(size - _ARCHIVE_END, 0), min(size, _ARCHIVE_END)
    return _is_torch_archive(earlier) and (earlier.size() != size or earlier.read(*tail) == source.read(*tail))


def _problem_of(staging: Path, name: str, record: FileRecord | None) -> Problem | None:
    if record:
        return check_file(LocalPath(staging), name, {name: record})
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


def put(target: Location, blocks: Callable[[], Iterable[bytes | memoryview]], size: int = 0) -> None:
    """The file appears whole or not at all. Given its `size`, a large one goes in parallel parts."""
    if isinstance(target, LocalPath):
        disk.write_atomically(target.path, blocks())
    elif hasattr(target, "write"):
        target.write(blocks, size)
    else:
        raise UsageError(f"{target} is on a web server, which can only be read. Use a bucket or a folder.")


def put_shared(target: Location, content: bytes) -> None:
    """As `put`, for a file that several ranks may write at once, each with the same content."""
    if not isinstance(target, LocalPath):
        return put(target, lambda: [content])
    disk.make_folder(folder := target.path.parent)
    if (known := known_abilities(folder)) and not known.renames_files:
        try:
            disk.write_new(target.path, content)
        except (FileExistsError, PermissionError):  # Mountpoint gives the second for a file that is there.
            if not target.is_file():
                raise
    else:
        disk.write_new(own := folder / f".accel_ckpt.{uuid.uuid4().hex}.partial", content)
        disk.move(own, target.path)
    return disk.flush(folder)


def begin_upload(target: Location) -> None:
    put_shared(target / MARK, json.dumps({"delete": []}).encode())


def upload(source: Location, files: Files, target: Location, advance: ProgressCallback) -> None:
    """Each file is hashed on its way, so that a damaged one is never published."""

    def checked_blocks(name: str, record: FileRecord | None) -> Iterator[memoryview]:
        digest = Digest(record.parts if record else None)
        for block in (source / name).blocks():
            digest.update(block)
            advance(len(block))
            yield block
        is_same = record is None or digest.xxh3 == record.xxh3
        if record and not is_same and (problem := check_file(source, name, {name: record})):
            raise DamageError(problem)

    def send(name: str) -> None:
        put(target / name, lambda: checked_blocks(name, files[name]), (source / name).size())

    if isinstance(target, LocalPath):  # A disk gains nothing from several streams.
        for name in files:
            send(name)
    else:
        side_by_side(send, files, _FILES_AT_ONCE)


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
    files, local = files_of(source, with_sidecars=False), LocalPath(target)
    if state_of(source) is State.COMPLETE and state_of(local) is State.COMPLETE:
        manifest = read_manifest(source)
        is_same = commit.committed_id(target) == manifest.id
        if is_same and not any(check_file(local, name, manifest.files) for name in manifest.files):
            return
    if state_of(local) in (State.COMPLETE, State.STOCK):
        commit.remove(target, everything=True)
    total = sum(record.size if record else (source / name).size() for name, record in files.items())
    with progress(total) as advance:
        download(source, files, target, advance)
