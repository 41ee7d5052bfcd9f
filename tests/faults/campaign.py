"""Runs faults against a subject, and judges what a resume in a new process then gives."""

import random
import shutil
from collections import Counter
from pathlib import Path

from tests.support.ranks import RanksFailed, run_ranks

from .injection import NEED_SPACE, Fault
from .subjects import SUBJECTS

WORLD = 2


def _call(subject, seed, method, *arguments):
    return getattr(SUBJECTS[subject](seed), method)(*arguments)


class Campaign:
    def __init__(self, subject, work):
        self._subject, self._work = subject, work
        self._states = []
        for steps in (1, 2, 3):
            self._run(0, "first_save", work / f"after-{steps}", steps)
            self._states.append(
                self._run(1, "resume", shutil.copytree(work / f"after-{steps}", work / f"read-{steps}"))
            )
        assert len({tuple(state) for state in self._states}) == 3
        self.operations = self._run(0, "two_more_saves", self._fresh_root(), None)

    def _run(self, seed, method, *arguments, **options):
        return run_ranks(_call, WORLD, self._subject, seed, method, *arguments, deadline=30, **options)

    def _fresh_root(self):
        shutil.rmtree(root := self._work / "run", ignore_errors=True)
        Path(f"{root}.journal").write_text("0\n")
        return shutil.copytree(self._work / "after-1", root)

    def faults(self):
        return [
            Fault(mode, rank, index)
            for rank, operations in enumerate(self.operations)
            for index, (kind, _) in enumerate(operations)
            for mode in ("kill rank", "kill job", "full disk")
            if mode != "full disk" or kind in NEED_SPACE
        ]

    def sample(self, count):
        return random.Random(0).sample(self.faults(), count)

    def outcome(self, fault):
        root = self._fresh_root()
        try:
            # The survivor gets a moment in which to do harm, as it would before a launcher notices.
            self._run(0, "two_more_saves", root, fault, grace=0.1)
            if fault.mode != "full disk":  # Ranks race to make a folder, so their counts vary by one or two.
                return None
        except RanksFailed:
            if fault.mode == "full disk" and self._subject != "stock":
                raise
        except TimeoutError:
            return "hang"
        committed = max(map(int, Path(f"{root}.journal").read_text().split()))
        try:
            state = self._run(1, "resume", root)
        except (RanksFailed, TimeoutError):
            return "lost"
        if state in self._states:
            return "sound" if self._states.index(state) >= committed else "lost"
        return "lost" if None in state else "silently wrong"

    def tally(self, faults):
        outcomes = Counter()
        for fault in faults:
            if (outcome := self.outcome(fault)) is None:
                continue
            outcomes[outcome] += 1
            if outcome != "sound" and self._subject != "stock":
                print(f"{outcome}: {fault} at {self.operations[fault.rank][fault.index]}", flush=True)
        return outcomes
