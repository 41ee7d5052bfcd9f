"""Before each save of a job, lets a copy of the job meet each of that save's faults."""

import contextlib
import itertools
import os
import random
import shutil
import traceback
import uuid
from datetime import datetime
from pathlib import Path
from unittest import mock

import torch.distributed as dist

from .forks import fork_job
from .injection import Injector

UNCONNECTED = "unconnected"
"""Now and then gloo hangs as it connects the copies, before any of their work."""


def _repeat_ids_and_times(now):
    """Copies that get equally far then leave equal bytes, and one resume speaks for them all."""
    ids, ticks = random.Random(f"{dist.get_rank()} {now}"), itertools.count(int(now.timestamp() * 1e9), 10**6)
    mock.patch("uuid.uuid4", lambda: uuid.UUID(int=ids.getrandbits(128))).start()
    mock.patch("time.time_ns", lambda: next(ticks)).start()
    mock.patch("accel_ckpt.store.manifest.datetime", type("Clock", (datetime,), {"now": lambda *_: now})).start()


class Striker(Injector):
    def __init__(self, root, faults):
        super().__init__(root)
        self._faults, self._pid, self._finished = faults, os.getpid(), Path(f"{root}.finished")
        self.struck = []
        """On rank 0: each fault, how its job ended, and the run's folder as it was left."""

    def begin_save(self):
        super().begin_save()
        if os.getpid() != self._pid:
            return
        journal, original = Path(f"{self.root}.journal"), f"{self.root}.original"
        self.is_paused, is_first, now = True, dist.get_rank() == 0, datetime.now().astimezone()
        dist.barrier()
        if is_first:
            so_far = journal.read_text()
            os.rename(self.root, original)
        for fault in (fault for fault in self._faults if fault.save == len(self.operations) - 1):
            if is_first:
                shutil.copytree(original, self.root)
            if (in_time := fork_job(f"{self.root}.log")) is None:
                _repeat_ids_and_times(now)
                self.arm(fault)
                Path(f"{self.root}.armed").touch()
                self.is_paused = False
                return
            if is_first:
                os.rename(self.root, left := Path(f"{self.root}-{len(self.struck)}"))
                shutil.copy(journal, f"{left}.journal")
                journal.write_text(so_far)
                ending = self._ending(in_time)
                self.struck.append((fault, ending, left))
        if is_first:
            os.rename(original, self.root)
        dist.barrier()
        self.is_paused = False

    def _ending(self, in_time):
        """A copy that ends by itself before its fault must not pass for one that was killed."""
        has_finished, has_fired = self._finished.exists(), (fired := Path(f"{self.root}.fired")).exists()
        self._finished.unlink(missing_ok=True)
        fired.unlink(missing_ok=True)
        log = Path(f"{self.root}.log").read_text()
        Path(f"{self.root}.log").unlink()
        if not (armed := Path(f"{self.root}.armed")).exists() and not has_fired:
            return UNCONNECTED
        armed.unlink(missing_ok=True)
        if not has_fired:
            return "missed" if has_finished else f"{'ended' if in_time else 'stuck'} before the fault\n{log}"
        return "finished" if has_finished else "died" if in_time else "hang"

    @contextlib.contextmanager
    def ending_copies(self):
        """Only the ranks themselves leave this block."""
        try:
            yield
            dist.barrier()
            if os.getpid() != self._pid:
                self._finished.touch()
        except BaseException:
            if os.getpid() == self._pid:
                raise
            traceback.print_exc()
        finally:
            if os.getpid() != self._pid:
                os._exit(0)
