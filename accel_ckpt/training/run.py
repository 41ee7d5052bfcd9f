"""The folder that a job saves into again and again: its lock, its retention, and what to resume from."""

import os
import re
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import TypeVar

from ..errors import CheckpointError, DamageError
from ..location import LocalPath
from ..store import commit, disk
from ..store.folder import State
from ..store.locks import RunLock, is_being_read
from ..store.retention import Retention
from ..store.run import DAMAGED, RunEntry, find_run, list_run, next_sequence
from .log import WarnOnce, logger
from .ranks import Ranks

T = TypeVar("T")
_NAMED_AUTOMATICALLY = re.compile(r"checkpoint[-_]\d+")


class Run:
    """`resume` is for all ranks; the other methods are rank 0's."""

    def __init__(self, folder: Path, retention: Retention, bookkeeping: Path | None = None) -> None:
        """`bookkeeping` is for a folder in which stock tools would trip on any name that is not a checkpoint's."""
        self.folder, self._retention, self._bookkeeping = folder, retention, bookkeeping or folder
        self._lock: RunLock | None = None
        self._warn_once = WarnOnce()

    def claim(self) -> None:
        if self._lock is None:
            disk.make_folder(self.folder)
            self._lock = RunLock(self._bookkeeping, self.folder)

    def release(self) -> None:
        if self._lock is not None:
            self._lock.release()
            self._lock = None

    def entries(self) -> list[RunEntry]:
        return list_run(LocalPath(self.folder))

    def begin_save(self, step: int) -> int:
        """Returns the new checkpoint's place in the order of saves."""
        self.claim()
        self.clear_leftovers()
        entries = self.entries()
        if further := [entry.folder.name for entry in entries if entry.manifest and entry.manifest.step > step]:
            message = f"Saving step {step}, though {self.folder} holds {further[-1]}. From now on, resume() takes ours."
            self._warn_once(message, topic="behind")
        return next_sequence(entries)

    def prune(self, stock_limit: Callable[[list[RunEntry]], list[RunEntry]] | None = None) -> None:
        """After a commit. `stock_limit` picks what a stock setting would delete, which takes whole folders."""
        entries = [entry for entry in self.entries() if _NAMED_AUTOMATICALLY.fullmatch(entry.folder.name)]
        ours = [(entry, entry.manifest) for entry in entries if entry.manifest]
        kept = self._retention.keep([manifest for _, manifest in ours])
        rule = self._retention.keep_best
        if rule and not any(rule.metric in manifest.metrics for _, manifest in ours):
            self._warn_once(f"No checkpoint has the metric '{rule.metric}' of `keep_best` yet, so none is removed.")
        if stock_limit is None:
            doomed = [entry for index, (entry, _) in enumerate(ours) if index not in kept]
        else:
            spared = [entry for index, (entry, _) in enumerate(ours) if index in kept and self._retention.is_set]
            doomed = [entry for entry in stock_limit(entries) if not entry.error and entry not in spared]
        for entry in doomed:
            if not is_being_read(folder := self.folder / entry.folder.name):
                commit.remove(folder, everything=stock_limit is not None)

    def clear_leftovers(self) -> None:
        for folder in self.folder.iterdir():
            if commit.is_untidy(folder):
                commit.abandon(folder)
            elif _NAMED_AUTOMATICALLY.fullmatch(folder.name):
                disk.remove_if_empty(folder)

    def candidates(self) -> list[Path]:
        """What could be resumed from, newest first."""
        entries = reversed(find_run(LocalPath(self.folder)))
        return [Path(str(entry.folder)) for entry in entries if entry.state is not State.INCOMPLETE]

    def newest_intact(self, ranks: Ranks, check: Callable[[Path], T]) -> tuple[T | None, list[Path]]:
        """Returns what `check` made of it, and the damaged ones that are newer. Only damage is a reason to go back."""

        def begin() -> list[Path]:
            self.claim()
            return self.candidates()

        damaged: dict[Path, DamageError] = {}
        for folder in ranks.on_first("resume", begin):
            try:
                return check(folder), list(damaged)
            except DamageError as error:
                damaged[folder] = error
                if ranks.rank == 0:
                    logger.warning(f"PASSING OVER {folder}, WHICH IS DAMAGED:\n{error}")
        if damaged:
            raise CheckpointError(
                f"None of the {len(damaged)} checkpoints in {self.folder} is intact, so nothing was loaded or moved.\n"
                f"{next(iter(damaged.values()))}\n`accel-ckpt recover` may save the weights. "
                "To start from zero, move the checkpoints away."
            )
        if ranks.rank == 0:
            logger.info(f"{self.folder} holds no checkpoint yet: starting from step 0.")
        return None, []

    def settle(self, damaged: list[Path]) -> None:
        """Once an older checkpoint has loaded, or none was found."""
        for folder in damaged:
            disk.make_folder(aside := self._bookkeeping / DAMAGED)
            names = (folder.name + (f".{number}" if number else "") for number in count())
            target = next(aside / name for name in names if not (aside / name).exists())
            os.replace(folder, target)
            logger.warning(f"The damaged {folder.name} was moved to {target}. Nothing was deleted.")
        self.clear_leftovers()
