"""Checks of the folder, and the removal of what all checks have written."""

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from accel_ckpt.checkup.findings import Finding
from accel_ckpt.checkup.site import Site
from accel_ckpt.cores import own_cores
from accel_ckpt.dtypes import Array
from accel_ckpt.errors import first_few, size_text
from accel_ckpt.formats.file_plan import CHUNK, FilePlan, Piece
from accel_ckpt.location import LocalPath
from accel_ckpt.store import disk, engine
from accel_ckpt.store.abilities import abilities_of
from accel_ckpt.store.file_hash import is_unchanged
from accel_ckpt.store.remote.addresses import is_url
from accel_ckpt.training.cluster.nodes import find_nodes

REMEDY = "Check the folder's mount, permissions, quota and free space on every node, or name another folder."
_FIRST_BYTES, _MOST_BYTES, _MOST_SECONDS = 16 << 20, 256 << 20, 3.0
_SLOW_RATE = 20e6
_WITHOUT = {
    "renames_files": "rename files",
    "renames_folders": "rename folders",
    "links": "link, so each checkpoint has its own copy of frozen weights",
    "locks": "lock, so pruning may remove a checkpoint that is being read",
    "writes_anywhere": "write out of order",
}


def folder(site: Site) -> Finding:
    site.folder.mkdir(parents=True, exist_ok=True)
    disk.write_new(site.folder / f"written-by-{site.ranks.rank}", b"accel_ckpt doctor")
    abilities, free = abilities_of(site.folder), shutil.disk_usage(site.folder).free
    detail = f"{site.folder.parent} has {size_text(free)} free."
    if lacking := [text for name, text in _WITHOUT.items() if not getattr(abilities, name)]:
        remedy = (
            "Saves work without that. For every guarantee, save to a disk or NFS, and name the bucket in `mirror=`."
        )
        return Finding("warn", f"{detail} It cannot {'; or '.join(lacking)}.", remedy, {"free": free})
    return Finding("pass", f"{detail} It renames, links and locks.", measured={"free": free})


def sharing(site: Site) -> Finding:
    nodes = find_nodes("doctor", site.folder, site.cluster(), is_run=True)
    measured = {"sharers": len(nodes.own)}
    if not nodes.is_split:
        return Finding("pass", f"All {nodes.cluster.world} ranks see the same folder.", measured=measured)
    detail = f"{len(nodes.groups)} nodes have a folder of their own. Their first ranks are {first_few(nodes.leaders)}."
    remedy = (
        "If a node is lost, so is its part of each checkpoint: set `mirror=`. If it should be shared, check the mounts."
    )
    return Finding("warn", detail, remedy, measured)


class _Noise(engine.Contents):
    """Random bytes, because a file system may compress zeros."""

    def __init__(self) -> None:
        self._block = os.urandom(CHUNK)

    def fill(self, pieces: list[Piece], buffer: Array) -> None:
        buffer.data[:] = self._block


def throughput(site: Site) -> Finding:
    """All ranks write at once, as a save does: hashed on the way, and flushed."""
    cluster = site.cluster()
    path = site.folder / f"throughput-{cluster.rank}"
    most = min(_MOST_BYTES, shutil.disk_usage(site.folder).free // (4 * cluster.world))
    cluster.agree("doctor")
    started, size = time.monotonic(), _FIRST_BYTES
    while True:  # A slow disk is spared the larger files.
        began = time.monotonic()
        record = engine.write_file(path, FilePlan.end_to_end([size]), _Noise(), own_cores())
        rate = size / (time.monotonic() - began)
        size *= 4
        if size > most or time.monotonic() - started > _MOST_SECONDS / 4:
            break
        path.unlink()
    rates = cluster.agree("doctor", lambda: rate, list)
    if not is_unchanged(LocalPath(path), record):
        return Finding("fail", f"{path} does not hold what was written.", "Keep no checkpoints on this storage.")
    path.unlink()
    detail = f"With flush, all ranks write {size_text(sum(rates))}/s, and the slowest {size_text(min(rates))}/s."
    if min(rates) < _SLOW_RATE:
        remedy = "Use `background=True`, or save to a local disk and name this folder in `mirror=`."
        return Finding("warn", detail, remedy, {"write_rate": rate})
    return Finding("pass", detail, measured={"write_rate": rate})


def _local_folders(site: Site) -> list[Path]:
    return [site.folder, *([Path(site.mirror)] if site.mirror and not is_url(site.mirror) else [])]


def absent_folders(site: Site) -> Finding:
    """Before anything is written: the folders that the checks will make, deepest first."""
    absent = {path for top in _local_folders(site) for path in top.parents if not os.path.lexists(path)}
    return Finding("pass", "", measured={"absent": sorted(absent, reverse=True)})


def remove_files(site: Site) -> Finding:
    """Ranks that share a folder get in each other's way here, so errors are left for `remove_rest` to report."""
    for top in _local_folders(site):
        shutil.rmtree(top, ignore_errors=True)
    if site.mirror and is_url(site.mirror) and site.ranks.rank == 0:
        import fsspec

        files, path = fsspec.core.url_to_fs(site.mirror, use_listings_cache=False, skip_instance_cache=True)
        with suppress(FileNotFoundError):  # Nothing arrived.
            files.rm(path, recursive=True)
    return Finding("pass", "")


def remove_rest(site: Site, absent: list[Path]) -> Finding:
    for top in _local_folders(site):
        shutil.rmtree(top, ignore_errors=True)
    for path in absent:
        with suppress(OSError):  # Another rank was first, or someone has put a file there meanwhile.
            path.rmdir()
    if left := [top for top in _local_folders(site) if os.path.lexists(top)]:
        return Finding(
            "fail",
            f"{first_few(left)} could not be removed.",
            "Remove it yourself, and give the job permission to delete: pruning needs it.",
        )
    return Finding("pass", "Nothing is left behind.")
