"""Writing a command's files, whether they go to a disk or straight into a bucket."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from accel_ckpt.location import LocalPath, Location
from accel_ckpt.progress import ProgressCallback, progress
from accel_ckpt.store import disk
from accel_ckpt.store.abilities import abilities_of
from accel_ckpt.store.remote.buckets import ObjectWriter
from accel_ckpt.store.remote.staged import Staged

if TYPE_CHECKING:
    from accel_ckpt.store.manifest import FileRecord

Destination = Path | Staged
"""A file or a folder of an output."""


def create(file: Destination, size: int = 0) -> AbstractContextManager[disk.DurableFile | ObjectWriter]:
    """Opens a new file for writing. A bucket needs the approximate `size` to choose the size of its parts."""
    if isinstance(file, Staged):
        return file.output.create(file.at, size)
    file.parent.mkdir(parents=True, exist_ok=True)
    return disk.DurableFile(file)


def writes_anywhere(file: Destination) -> bool:
    """Whether the file can be written at any offset, and not only from start to end."""
    if isinstance(file, Staged):
        return False
    file.parent.mkdir(parents=True, exist_ok=True)
    return abilities_of(file.parent).writes_anywhere


def write_new(file: Destination, content: bytes) -> None:
    with create(file, len(content)) as stream:
        stream.write(content)


def copy_file(
    source: Location, file: Destination, advance: ProgressCallback = lambda _: None, stop: int | None = None
) -> None:
    with create(file, source.size()) as stream:
        for block in source.blocks(0, stop):
            advance(stream.write(block))


def copy_files(source: Location, names: Iterable[str], folder: Destination, further_bytes: int = 0) -> None:
    """Copies the named files that exist, after checking for space for them and for `further_bytes`."""
    sizes = {name: (source / name).size() for name in names if (source / name).is_file()}
    require_space(folder, sum(sizes.values()) + further_bytes)
    with progress("Copying", sum(sizes.values())) as advance:
        for name in sizes:
            copy_file(source / name, folder / name, advance)


def require_space(folder: Destination, needed: int) -> None:
    if isinstance(folder, Path):
        disk.require_space(folder, needed)


def names_in(output: Destination) -> list[str]:
    """The files that have been written so far. `output` is the output's top folder."""
    return disk.files_below(output) if isinstance(output, Path) else list(output.output.records)


def record_of(file: Destination) -> "FileRecord":
    from accel_ckpt.store.checksums import record_file  # It imports pydantic, which a stock checkpoint does not need.

    return record_file(LocalPath(file)) if isinstance(file, Path) else file.output.records[file.at]
