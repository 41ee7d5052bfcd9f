"""Probing what a folder's file system supports. Bucket mounts lack much that a disk has."""

import errno
import fcntl
import os
import shutil
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

NOT_SUPPORTED = (errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EXDEV, errno.EINVAL, errno.EMFILE, errno.ESPIPE)
"""The errors with which mounts refuse an operation. gcsfuse returns EMFILE for a folder that it will not rename."""
_ALSO_REFUSALS = (errno.ENOLCK, errno.EBADF, errno.EIO, errno.EACCES, errno.EMLINK)
_LOCAL_DISKS = ("ext4", "xfs", "btrfs", "zfs", "tmpfs", "overlay", "apfs")


@dataclass(frozen=True)
class Abilities:
    renames_files: bool
    renames_folders: bool
    """Atomically. A FUSE mount may copy object by object and report success, so it never counts."""
    links: bool
    locks: bool
    writes_anywhere: bool
    """Whether a file can be opened again and written at any offset."""
    is_local: bool
    """Whether it is a disk that no other machine can see."""


_known: dict[tuple[int, Path], Abilities] = {}


def abilities_of(folder: Path, staging: Path | None = None) -> Abilities:
    """Probes with a scratch file, and caches the result for the folder and all below it. The folder must exist.

    With `staging` the scratch file is made there, so that it is cleaned up even after a kill.
    """
    found = known_abilities(folder)
    if found is None:
        found = _probe(staging or folder)
        _known[folder.stat().st_dev, folder.resolve()] = found
    return found


def known_abilities(folder: Path) -> Abilities | None:
    """The cached result for this folder or one above it, without probing."""
    device, resolved = folder.stat().st_dev, folder.resolve()
    for above in (resolved, *resolved.parents):
        if (device, above) in _known:
            return _known[device, above]
    return None


def kind_of_mount(folder: Path) -> str:
    """The file system's type, such as "ext4" or "fuse.gcsfuse". Empty if it is unknown."""
    import psutil

    resolved = folder.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if resolved.is_relative_to(mount.mountpoint)]
    return max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype if mounts else ""


def is_on_a_local_disk(folder: Path) -> bool:
    if known := known_abilities(folder):
        return known.is_local
    return kind_of_mount(folder) in _LOCAL_DISKS


def _probe(folder: Path) -> Abilities:
    scratch, kind = folder / f".accel_ckpt.abilities.{uuid.uuid4().hex}", kind_of_mount(folder)
    file = scratch / "inner/file"
    try:
        file.parent.mkdir(parents=True)
        file.write_bytes(b"x")
        return Abilities(
            locks=_works(partial(_with_open, file, lambda opened: fcntl.lockf(opened, fcntl.LOCK_EX | fcntl.LOCK_NB))),
            writes_anywhere=_works(partial(_with_open, file, lambda opened: os.pwrite(opened, b"x", 8))),
            links=_works(lambda: os.link(file, file.with_name("link"))),
            renames_files=_works(lambda: os.replace(file, file.with_name("renamed"))),
            renames_folders=not kind.startswith("fuse") and _works(lambda: os.replace(file.parent, scratch / "moved")),
            is_local=kind in _LOCAL_DISKS,
        )
    finally:
        shutil.rmtree(scratch, ignore_errors=True)  # On a mount, a folder may go by itself with its last file.


def _with_open(file: Path, use: Callable[[int], object]) -> None:
    descriptor = os.open(file, os.O_RDWR)
    try:
        use(descriptor)
    finally:
        os.close(descriptor)


def _works(attempt: Callable[[], object]) -> bool:
    try:
        attempt()
    except OSError as error:
        if error.errno not in (*NOT_SUPPORTED, *_ALSO_REFUSALS):
            raise
        return False
    return True
