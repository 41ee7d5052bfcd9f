"""Runs faults against a subject, and judges what a resume in a new process then gives."""

import hashlib
import itertools
import pickle
import random
import shutil
from collections import Counter, defaultdict
from pathlib import Path

from accel_ckpt.store.journal import JOURNAL
from tests.support.ranks import RanksFailed, run_ranks

from .forks import DEADLINE
from .injection import NEED_SPACE, Fault
from .strikes import UNCONNECTED, Striker
from .subjects import SUBJECTS

WORLD = 2


def _call(subject, seed, method, *arguments):
    return getattr(SUBJECTS[subject](seed), method)(*arguments)


def _strike_each(subject, root, faults):
    striker = Striker(root, faults)
    with striker.ending_copies():
        SUBJECTS[subject]().two_more_saves(root, striker)
    return striker.operations, striker.struck


def _content(root):
    """Every name and every byte, but for the journal, which has times."""
    paths = (path for path in sorted(root.rglob("*")) if not path.name.startswith(JOURNAL))
    found = [(str(path.relative_to(root)), path.is_file() and path.read_bytes()) for path in paths]
    return hashlib.sha256(pickle.dumps(found)).digest()


class Campaign:
    def __init__(self, subject, work):
        self.subject, self._work = subject, work
        self._states, self._numbers = [], itertools.count()
        for steps in (1, 2, 3):
            self._run(0, "first_save", work / f"after-{steps}", steps)
            self._states.append(
                self._run(1, "resume", shutil.copytree(work / f"after-{steps}", work / f"read-{steps}"))
            )
        assert len({tuple(state) for state in self._states}) == 3
        self.operations = [operations for operations, _ in self._strike([])]
        """By rank and by save."""

    def _run(self, seed, method, *arguments, deadline=30):
        return run_ranks(_call, WORLD, self.subject, seed, method, *arguments, deadline=deadline)

    def _strike(self, faults):
        root = shutil.copytree(self._work / "after-1", self._work / f"run-{next(self._numbers)}")
        Path(f"{root}.journal").write_text("0\n")
        return run_ranks(_strike_each, WORLD, self.subject, root, faults, deadline=30 + DEADLINE * len(faults))

    def faults(self):
        return [
            Fault(mode, rank, save, index)
            for rank, saves in enumerate(self.operations)
            for save, operations in enumerate(saves)
            for index, (kind, _) in enumerate(operations)
            for mode in ("kill rank", "kill job", "full disk")
            if mode != "full disk" or kind in NEED_SPACE
        ]

    def sample(self, count):
        return random.Random(0).sample(faults := self.faults(), min(count, len(faults)))

    def _judge(self, root, state):
        committed = max(map(int, Path(f"{root}.journal").read_text().split()))
        shutil.rmtree(root)
        if state in self._states:
            return "sound" if self._states.index(state) >= committed else "lost"
        return "lost" if None in state else "silently wrong"

    def _resume(self, roots):
        """One new job resumes from each in turn, unless its subject can resume only once."""
        try:
            states = self._run(1, "resume_each", roots, deadline=30 + len(roots))
            return [list(state) for state in zip(*states, strict=True)]
        except (RanksFailed, TimeoutError):
            return [[None]] if len(roots) == 1 else [self._resume([root])[0] for root in roots]

    def tally(self, faults):
        outcomes, struck = Counter(), defaultdict(dict)
        strikes = self._strike(faults)[0][1]
        for _ in range(3):
            if again := [fault for fault, ending, _ in strikes if ending == UNCONNECTED]:
                strikes = [strike for strike in strikes if strike[1] != UNCONNECTED] + self._strike(again)[0][1]
        for fault, ending, root in strikes:
            if ending == "died" and fault.mode == "full disk" and self.subject != "stock":
                ending = "ended by a full disk"
            if ending in ("died", "finished"):
                struck[_content(root)][root] = fault
            elif ending != "missed":  # Ranks race to make a folder, so their counts vary.
                outcomes[ending] += 1
                self._report(ending, fault)
        groups, size = list(struck.values()), SUBJECTS[self.subject].resumes_in_one_job
        for batch in (groups[start : start + size] for start in range(0, len(groups), size)):
            for alike, state in zip(batch, self._resume([next(iter(alike)) for alike in batch]), strict=True):
                for root, fault in alike.items():
                    outcomes[outcome := self._judge(root, state)] += 1
                    if outcome != "sound":
                        self._report(outcome, fault)
        return outcomes

    def _report(self, outcome, fault):
        if self.subject != "stock":
            print(f"{outcome}: {fault} at {self.operations[fault.rank][fault.save][fault.index]}", flush=True)
