"""Runs faults against a subject, and judges what a resume in a new process then gives."""

import itertools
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
        self._states, self._numbers = [], itertools.count()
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
        root = self._work / f"run-{next(self._numbers)}"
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
        return random.Random(0).sample(faults := self.faults(), min(count, len(faults)))

    def _strike(self, fault):
        """Returns the run's folder as the fault left it; None if the fault never came."""
        root = self._fresh_root()
        try:
            # The survivor gets a moment in which to do harm, as it would before a launcher notices.
            self._run(0, "two_more_saves", root, fault, grace=0.05)
        except RanksFailed:
            if fault.mode == "full disk" and self._subject != "stock":
                raise
            return root
        return root if fault.mode == "full disk" else None  # Ranks race to make a folder, so their counts vary.

    def _judge(self, root, state):
        committed = max(map(int, Path(f"{root}.journal").read_text().split()))
        shutil.rmtree(root)
        if state in self._states:
            return "sound" if self._states.index(state) >= committed else "lost"
        return "lost" if None in state else "silently wrong"

    def _resume(self, roots):
        """One new job resumes from each in turn, unless its subject can resume only once."""
        try:
            return [list(state) for state in zip(*self._run(1, "resume_each", roots), strict=True)]
        except (RanksFailed, TimeoutError):
            return [[None]] if len(roots) == 1 else [self._resume([root])[0] for root in roots]

    def tally(self, faults):
        outcomes, struck = Counter(), {}
        for fault in faults:
            try:
                if root := self._strike(fault):
                    struck[root] = fault
            except TimeoutError:
                outcomes["hang"] += 1
        roots, size = list(struck), SUBJECTS[self._subject].resumes_in_one_job
        for batch in (roots[start : start + size] for start in range(0, len(roots), size)):
            for root, state in zip(batch, self._resume(batch), strict=True):
                outcomes[outcome := self._judge(root, state)] += 1
                if outcome != "sound" and self._subject != "stock":
                    fault = struck[root]
                    print(f"{outcome}: {fault} at {self.operations[fault.rank][fault.index]}", flush=True)
        return outcomes
