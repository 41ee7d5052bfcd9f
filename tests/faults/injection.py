"""Counts a rank's operations on a run's folder, and makes one of them go wrong."""

import builtins
import errno
import io
import os
import signal
import threading
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from accel_ckpt.store.journal import JOURNAL

from .forks import gather

NEED_SPACE = ("mkdir", "create", "write")
HIDDEN, STAGED_MANIFEST = ".accel_ckpt.new", ".staging/accel_ckpt.json"
"""A save is committed by renaming the first, or by giving a file the name of the second."""


@dataclass(frozen=True)
class Fault:
    mode: str
    """kill rank, kill job or full disk."""
    rank: int
    save: int
    index: int


def _commits_without_rename(removed):
    """On a mount, it is by removing the mark or the prepared manifest from beside a whole manifest."""
    is_last = removed.name in (".accel_ckpt.incomplete", ".accel_ckpt.json.partial") and removed.is_absolute()
    return is_last and removed.with_name("accel_ckpt.json").exists()


class Injector:
    def __init__(self, root):
        self.root, self.operations = str(root), []
        """A list for each save."""
        self._journal = os.open(f"{root}.journal", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self._lock, self._fault, self._pids = threading.Lock(), None, []
        self.is_full = self.is_paused = False

    def arm(self, fault):
        """A collective."""
        self._pids = gather(os.getpid())
        self._fault = fault if fault.rank == dist.get_rank() else None

    def note_commit(self):
        """The journal says which save a resume must not fall behind."""
        os.write(self._journal, f"{len(self.operations)}\n".encode())

    def begin_save(self):
        if not self.operations:
            self._start()
        self.operations.append([])
        self.is_full = False

    def _before(self, kind, target, half=None):
        path = os.readlink(f"/proc/self/fd/{target}") if isinstance(target, int) else os.path.abspath(target)
        if self.is_paused or not f"{path}/".startswith(f"{self.root}/") or (kind == "mkdir" and os.path.isdir(path)):
            return
        if JOURNAL in path:  # Another thread writes it, at times that do not repeat.
            return
        if kind == "unlink" and not os.path.lexists(path):
            return
        with self._lock:
            save, index = len(self.operations) - 1, len(self.operations[-1])
            self.operations[-1].append((kind, os.path.relpath(path, self.root)))
            if self._fault and (self._fault.save, self._fault.index) == (save, index):
                os.close(os.open(f"{self.root}.fired", os.O_CREAT))
                if half:
                    half()
                if self._fault.mode != "full disk":
                    for pid in [*(self._pids if self._fault.mode == "kill job" else []), 0]:
                        if pid != os.getpid():
                            os.kill(pid or os.getpid(), signal.SIGKILL)
                self.is_full = True
        if self.is_full and kind in NEED_SPACE:
            raise OSError(errno.ENOSPC, "No space left on device", None if kind == "write" else path)

    def _start(self):
        def watch(name, kind):
            real = getattr(os, name)

            def watched(target, *rest, **options):
                folder = options.get("dir_fd")
                self._before(kind, target if folder is None else f"{os.readlink(f'/proc/self/fd/{folder}')}/{target}")
                result = real(target, *rest, **options)
                is_named = kind == "rename" and (str(target).endswith(HIDDEN) or str(rest[0]).endswith(STAGED_MANIFEST))
                if is_named or (kind == "unlink" and not self.is_paused and _commits_without_rename(Path(target))):
                    self.note_commit()
                return result

            mock.patch(f"os.{name}", watched).start()

        kinds = {"mkdir": "mkdir", "rmdir": "rmdir", "unlink": "unlink", "remove": "unlink", "fsync": "flush"}
        for name, kind in {**kinds, "replace": "rename", "rename": "rename", "link": "create"}.items():
            watch(name, kind)
        os_open, pwrite, plain_open, save = os.open, os.pwrite, builtins.open, torch.save

        def watched_os_open(path, flags, *rest, **options):
            if flags & os.O_CREAT:
                self._before("create", path)
            return os_open(path, flags, *rest, **options)

        def watched_pwrite(descriptor, data, offset):
            self._before("write", descriptor, lambda: pwrite(descriptor, data[: len(data) // 2], offset))
            return pwrite(descriptor, data, offset)

        def watched_open(path, mode="r", *rest, **options):
            if "w" in mode and not isinstance(path, int):
                self._before("create", path)
            return plain_open(path, mode, *rest, **options)

        def watched_save(state, file, **options):
            """torch writes to a path from C++, out of our sight."""
            if not isinstance(file, str | os.PathLike):
                return save(state, file, **options)
            save(state, content := io.BytesIO(), **options)
            descriptor = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
            os.pwrite(descriptor, content.getvalue(), 0)
            return os.close(descriptor)

        replacements = {"os.open": watched_os_open, "os.pwrite": watched_pwrite, "builtins.open": watched_open}
        for target, replacement in {**replacements, "torch.save": watched_save}.items():
            mock.patch(target, replacement).start()
