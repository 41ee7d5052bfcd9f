"""Writing so that it survives a power cut: data is flushed before it is named, folders after they change."""

import ctypes
import errno
import os
import shutil
import threading
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from pathlib import Path

from typing_extensions import Self

from accel_ckpt import meter
from accel_ckpt.errors import CheckpointError, escape, size_text
from accel_ckpt.location import LocalPath, Location
from accel_ckpt.store.abilities import NOT_SUPPORTED, known_abilities
from accel_ckpt.store.folder import MANIFEST, MARK, is_bookkeeping

NO_SPACE = (errno.ENOSPC, errno.EDQUOT)
_WRITEBACK_BYTES = 32 << 20
_READ_FIRST = ("adapter_config.json", "config.json", "trainer_state.json")
_sync_file_range = getattr(ctypes.CDLL(None), "sync_file_range", None)
_START_WRITEBACK = 2


class DurableFile:
    """A new file that is flushed to the disk when its `with` block ends. Several threads may write to it at once."""

    def __init__(self, path: Path, is_shared: bool = False) -> None:
        """With `is_shared`, other processes write other ranges of the file, so it may exist already."""
        self._path, self._unflushed, self._appended = path, 0, 0
        self._writers, self._is_closed, self._lock = 0, False, threading.Lock()
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | (0 if is_shared else os.O_EXCL), 0o666)

    def __enter__(self) -> Self:
        return self

    def write(self, data: bytes | memoryview) -> int:
        self.write_at(self._appended, data)
        self._appended += len(data)
        return len(data)

    def tell(self) -> int:
        return self._appended

    def write_at(self, offset: int, data: bytes | memoryview) -> None:
        with self._lock:
            if self._is_closed:  # After Ctrl-C a thread may still write, and the descriptor may have been reused.
                raise OSError(errno.EBADF, os.strerror(errno.EBADF), str(self._path))
            self._writers += 1
        try:
            self._write_at(offset, data)
        finally:
            with self._lock:
                self._writers -= 1

    def _write_at(self, offset: int, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        self._unflushed += len(rest)
        while len(rest):
            count = os.pwrite(self._descriptor, rest, offset)
            rest, offset = rest[count:], offset + count
            meter.advance()
        if _sync_file_range and self._unflushed >= _WRITEBACK_BYTES:
            # Starts the writeback early. It is only a hint: the closing fsync reports any error.
            self._unflushed = 0
            _sync_file_range(self._descriptor, ctypes.c_int64(0), ctypes.c_int64(0), _START_WRITEBACK)

    def __exit__(self, _: object, error: BaseException | None, traceback: object) -> None:
        with self._lock:
            self._is_closed = True
            if self._writers:  # Only after an interrupt. The descriptor is left open, so that it is not reused.
                return
        try:
            if error is None:
                os.fsync(self._descriptor)
        except OSError as failure:
            error = failure
            raise
        finally:
            if isinstance(error, OSError) and error.filename is None:
                error.filename = str(self._path)
            os.close(self._descriptor)


def write_new(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with DurableFile(path) as file:
        file.write_at(0, content)


def copy_file(
    source: Location, path: Path, advance: Callable[[int], None] = lambda _: None, stop: int | None = None
) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with DurableFile(path) as file:
        for block in source.blocks(0, stop):
            advance(file.write(block))


def write_atomically(path: Path, blocks: Iterable[bytes | memoryview]) -> None:
    """Writes a temporary file and renames it. On a mount without rename, a crash may leave a partial file."""
    make_folder(path.parent)
    known = known_abilities(path.parent)
    partial = path if known and not known.renames_files else path.with_name(f".{path.name[:100]}.partial")
    partial.unlink(missing_ok=True)
    with DurableFile(partial) as file:
        for block in blocks:
            file.write(block)
    if partial != path:
        move(partial, path)
    flush(path.parent)


def flush(path: Path) -> None:
    """Flushes a file that someone else wrote, or a folder's entries."""
    if path.is_dir() and not os.access(path, os.R_OK):  # We may write into it, but not open it.
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network and FUSE file systems cannot flush a folder, and have no need to.
        if not (path.is_dir() and error.errno in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)):
            raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        os.close(descriptor)
    meter.advance()


def flush_folders(top: Path) -> None:
    for folder, _, _ in os.walk(top, topdown=False):
        flush(Path(folder))


def make_folder(folder: Path) -> None:
    """Like `mkdir -p`, but flushes each new entry, and explains a file or a dead link that is in the way."""
    if folder.is_dir():
        return
    make_folder(folder.parent)
    try:
        folder.mkdir(exist_ok=True)
    except FileExistsError as error:
        if folder.is_symlink() and not folder.exists():
            raise CheckpointError(
                f"{escape(folder)} is a link to {escape(os.readlink(folder))}, which does not exist, so nothing can "
                "be written there. Create or mount that folder, or remove the link."
            ) from error
        if folder.is_file():
            raise CheckpointError(f"{escape(folder)} is a file, where a folder is needed. Move it away.") from error
        raise
    flush(folder.parent)


def move(source: Path, target: Path) -> None:
    """Renames a file. On a mount without rename it is copied, and the source is deleted once the copy is flushed."""
    if not _rename(source, target):
        target.unlink(missing_ok=True)
        copy_file(LocalPath(source), target)
        flush(target.parent)
        if target.stat().st_size != source.stat().st_size:
            raise OSError(errno.EBUSY, "Another job is writing it too", str(target))
        source.unlink()


def move_folder(source: Path, target: Path) -> None:
    """Renames a folder. Without rename, it moves file by file under the incomplete mark, the manifest last."""
    if source.is_symlink():  # What it leads to is not ours to move.
        target.symlink_to(source.resolve())
        source.unlink()
    elif not _rename_folder(source, target):
        make_folder(target)
        if not (mark := target / MARK).exists():
            write_new(mark, b"{}")
        move_entries(source, target, leave=lambda name: name == MANIFEST)
        if (source / MANIFEST).exists():
            move(source / MANIFEST, target / MANIFEST)
        mark.unlink(missing_ok=True)
        remove_tree(source)
    flush(target.parent)


def _rename(source: Path, target: Path) -> bool:
    """False if the mount does not support it."""
    try:
        os.replace(source, target)
    except OSError as error:
        if error.errno not in (*NOT_SUPPORTED, errno.EBUSY):  # BeeGFS does not move a file that is being read.
            raise
        return False
    return True


def _rename_folder(source: Path, target: Path) -> bool:
    known = known_abilities(source)
    return (known is None or known.renames_folders) and _rename(source, target)


def link_or_copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target)
    except OSError:  # A file system without links. The copy reports any other cause.
        copy_file(LocalPath(source), target)


def move_entries(
    source: Path, target: Path, known: Iterable[str] = (), leave: Callable[[str], bool] = lambda _: False
) -> None:
    """Merges the contents of `source` into `target`, replacing nothing. Top-level names that match `leave` stay.

    The `known` files are moved even if a cached listing lacks them, as it may when other machines wrote them.
    """
    # Indexes go after the weights, and what a loader starts from goes last. A loader that finds it then finds all.
    order = sorted(source.iterdir(), key=lambda entry: (entry.name in _READ_FIRST, entry.suffix == ".json", entry.name))
    for entry in order:
        if leave(entry.name):
            continue
        new = target / entry.name
        if not entry.is_dir() or entry.is_symlink():
            if not os.path.lexists(new):
                move(entry, new)
        elif new.is_dir() or not _rename_folder(entry, new):
            make_folder(new)
            move_entries(entry, new)
    for name in known:
        if (source / name).exists() and not os.path.lexists(target / name):
            make_folder((target / name).parent)
            move(source / name, target / name)
            flush((target / name).parent)
    flush(target)


def files_below(folder: Path) -> list[str]:
    """The relative names of all files. Links count as files and are not followed."""
    found = []
    for parent, folders, files in os.walk(folder):
        links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
        found += [os.path.relpath(os.path.join(parent, name), folder) for name in (*files, *links)]
    return found


def payload_files(folder: Path) -> list[str]:
    """`files_below` without our marks, locks and staging folders."""
    return [name for name in files_below(folder) if not is_bookkeeping(name)]


def link_above(folder: Path, name: str) -> Path | None:
    """The first symbolic link among the folders between `folder` and the file `name`, if there is one."""
    parents = (folder / parent for parent in reversed(Path(name).parents[:-1]))
    return next((parent for parent in parents if parent.is_symlink()), None)


def reveal(path: Path) -> bool:
    """Whether the path exists. NFS caches a missing name for 30 s or more, unless its folder is listed again."""
    if path.exists():
        return True
    if path.parent != path and reveal(path.parent):
        with suppress(OSError):  # Then it stays unseen.
            os.listdir(path.parent)
    return path.exists()


def remove_files(folder: Path, names: Iterable[str]) -> None:
    """Removes these files, and the folders below `folder` that this leaves empty. Never through a link."""
    parents: set[Path] = set()
    for name in names:
        if not link_above(folder, name):
            (folder / name).unlink(missing_ok=True)
            parents.update(Path(name).parents[:-1])
            meter.advance()
    for parent in sorted(parents, reverse=True):
        remove_if_empty(folder / parent)


def remove_if_empty(folder: Path) -> None:
    if folder.is_dir() and not folder.is_symlink() and not any(folder.iterdir()):
        with suppress(FileNotFoundError):  # A bucket's folder goes with its last file.
            folder.rmdir()


def empty(folder: Path, but: Container[str]) -> None:
    """Deletes everything in the folder except the names in `but`."""
    for name in LocalPath(folder).names():
        if name not in but:
            remove_tree(folder / name)


def remove_tree(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, onerror=_unless_gone)
    else:
        path.unlink(missing_ok=True)


def _unless_gone(_: object, path: object, failure: tuple[object, BaseException, object]) -> None:
    if not isinstance(failure[1], FileNotFoundError):
        raise failure[1]


def require_space(target: Path, needed: int) -> None:
    existing = next(folder for folder in (target.absolute(), *target.absolute().parents) if folder.exists())
    usage = shutil.disk_usage(existing)
    if usage.total and usage.free < needed:  # Bucket mounts report a size of zero.
        raise CheckpointError(
            f"{escape(target)} needs {size_text(needed)}, but only {size_text(usage.free)} are free there. "
            "Nothing was written. Free some space or choose another disk."
        )
