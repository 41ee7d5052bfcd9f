"""Seeded histories of a run, each event checked against `run_model`; and those with a user in them.

`python -m tests.faults.histories --seed N` tells one of them, event by event.
"""

import argparse
import contextlib
import gc
import itertools
import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import threading
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import accel_ckpt
from accel_ckpt import CheckpointError
from tests.support.command import command
from tests.support.permissions import obey_permissions
from tests.support.ranks import run_ranks

from . import IN_MEMORY
from .autosave_histories import AutosaveHistory
from .forks import die_within, in_a_fork
from .run_model import (
    REFUSAL,
    Copy,
    Save,
    best_of,
    line_to,
    on_line,
    resumable,
    retained,
    spared_by_a_divergence,
    state_of,
)
from .tagged_jobs import RESUME, ManagerJob, Policy, TrainerJob
from .user_histories import UserHistory

EVENTS = 8
WORKERS = 2
_WEIGHTS = "model.safetensors"
_ROT = b"ROT!"


@dataclass(eq=False)
class Run:
    folder: Path
    head: Save | None = None
    is_rolled_back: bool = False
    """Whether a rollback made `head` the end of the line."""
    mirror_knows_line: bool = False
    rolled_back: set[Save] = field(default_factory=set)
    """What a rollback abandoned, and no save has brought back onto the line."""


class History:
    def __init__(self, seed, work):
        self.random, self.work, self.story, self.seen = random.Random(seed), work, [], Counter()
        self.frontend = TrainerJob if seed % 3 == 0 else ManagerJob
        self.mirror = work / "mirror" if self.random.random() < 0.5 else None
        self.runs = [
            Run(work / name) for name in ["ours", "theirs"][: self.random.choice([1, 2]) if self.mirror else 1]
        ]
        self.saves, self.owners, self.readers, self.policy = {}, {}, [], self._new_policy()
        self.story.append(f"{self.frontend.__name__}, mirror: {bool(self.mirror)}")

    def play(self):
        events = {self.job: 6, self.rollback: 2, self.damage: 2, self.delete: 0.5, self.hold: 1, self.let_go: 0.5}
        events |= {self.wipe: 1.5, self.visit: 0.5} if self.mirror else {}
        for _ in range(EVENTS):
            run = self.random.choice([self.runs[0], *self.runs])
            (self.random.choices(list(events), events.values())[0] if self.on_disk(run) else self.job)(run)
        for run in (run for run in self.runs if run.head):
            self._start(run, RESUME, saves=0)
        self.let_go()

    def _tell(self, kind, details=""):
        self.seen[kind] += 1
        self.story.append(f"{kind} {details}".replace(f"{self.work}/", ""))

    def _new_policy(self):
        pick = self.random.choice
        return Policy(pick([None, 1, 2, 2, 3]), pick([None, None, 3]), pick([None, None, 1, 2]), pick([False, True]))

    # What is there.

    def _copy(self, tag, path):
        staging = path / ".accel_ckpt.staging"
        is_yet_to_move = (staging / "accel_ckpt.json").exists() and (staging / _WEIGHTS).exists()
        weights = (staging if is_yet_to_move else path) / _WEIGHTS
        is_rotten = weights.exists() and weights.read_bytes().endswith(_ROT)
        return Copy(self.saves[int(tag)], path, not is_rotten)

    def _listed(self, run):
        return accel_ckpt.ls(run.folder) if run.folder.exists() else []

    def on_disk(self, run):
        entries = [entry for entry in self._listed(run) if entry.state not in ("set aside", "incomplete")]
        assert all(entry.metrics for entry in entries), entries
        copies = [self._copy(entry.metrics["tag"], Path(entry.path)) for entry in entries]
        assert all(self.owners[copy.save] is run for copy in copies), f"another run's checkpoint is among {copies}"
        return copies

    def on_mirror(self, run):
        manifests = sorted(self.mirror.glob("*/accel_ckpt.json")) if self.mirror else []
        copies = [self._copy(json.loads(file.read_text())["metrics"]["tag"], file.parent) for file in manifests]
        return sorted((copy for copy in copies if self.owners[copy.save] is run), key=lambda copy: copy.save.tag)

    def _check_states(self, run):
        for entry in (entry for entry in self._listed(run) if entry.state not in ("set aside", "incomplete")):
            expected = state_of(self.saves[int(entry.metrics["tag"])], run.head)
            is_rotten = not self._copy(entry.metrics["tag"], Path(entry.path)).is_intact
            assert entry.state in (expected, *["damaged"] * is_rotten), (
                f"ls calls {entry.name} {entry.state}, not {expected}"
            )

    # Jobs.

    def job(self, run):
        if self.random.random() < 0.3:
            self.policy = self._new_policy()
        if copies := self.on_disk(run):
            source = self.random.choices([RESUME, self.random.choice(copies), None], [6, 2, 1])[0]
        else:  # A new run that resumed would take over the mirror's only one.
            source = RESUME if run.head or not any(map(self.on_mirror, self.runs)) else None
        self._start(run, source, saves=self.random.randint(1, 3))

    def _start(self, run, source, saves):
        before, is_resume = self.on_disk(run), source == RESUME
        if is_resume:
            allowed = resumable(run.head, before + self.on_mirror(run))
        else:
            allowed = [source and (source.save if source.is_intact else REFUSAL)]
        path = source.path if isinstance(source, Copy) else source
        self._tell("resume" if is_resume else "load" if source else "fresh start", f"{run.folder} {path} {self.policy}")
        job, started = self.frontend(run.folder, self.mirror, self.policy), []

        def script():
            started.append(True)
            job.wait()  # A resume uploads its checkpoint again, which retention spares meanwhile.
            weights, optimizer = job.tags()
            assert weights == optimizer, f"the weights are of save {weights}, the optimizer of {optimizer}"
            loaded = self.saves[weights] if weights else None
            assert loaded in allowed, f"got {loaded}, not one of {allowed}"
            self._check_load(run, before, loaded, is_resume)
            yield
            skips = [0, *loaded.skips] if loaded else [0]
            if is_resume and run.is_rolled_back and loaded is run.head:
                skips = skips[-1:]
            elif run.is_rolled_back:  # The rules leave open what an older checkpoint then skips.
                skips.append(run.head.skips[-1])
            expected = [(loaded.sample if loaded else -1) + 1 + skip for skip in skips]
            assert job.model.sample in expected, f"the data goes on at {job.model.sample}, not at {expected}"
            yield from self._train(run, job, loaded, saves)

        try:
            job.run(path, script())
        except CheckpointError:
            if started or REFUSAL not in allowed:
                raise
            self._tell("refused")
            assert set(before) <= set(self.on_disk(run)), "a refused load removed a checkpoint"

    def _check_load(self, run, before, loaded, is_resume):
        after = self.on_disk(run)
        assert {c.save for c in before if c.is_intact} <= {c.save for c in after}, "a load removed a checkpoint"
        if is_resume and loaded:
            newer = line_to(run.head)[len(line_to(loaded)) - 1 :]
            passed = [copy for copy in before if copy.save in newer and copy.save.is_finite and not copy.is_intact]
            aside = {entry.metrics.get("tag") for entry in self._listed(run) if entry.state == "set aside"}
            assert all(c not in after and c.save.tag in aside for c in passed), f"{passed} are not all set aside"
            run.mirror_knows_line |= run.is_rolled_back or loaded is run.head
        self._check_states(run)

    def _train(self, run, job, parent, saves):
        step, health = (parent.step if parent else 0) + 1, "finite"
        for _ in range(saves):
            for _ in range(self.random.randint(0, 1)):
                step += 1
                yield
            if not parent and run.head:
                # Between the newest that is there and the newest that was, the rules can be read both ways.
                line = on_line(run.head, self.on_disk(run))
                while (line[-1].step if line else 0) <= step <= run.head.step:
                    step += 1
                    yield
                parent = run.head if step > run.head.step else None
            health = self.random.choices([health, "NaN", "Inf"], [17, 2, 1])[0]
            save = Save(len(self.saves) + 1, step, health, self.random.random(), parent, job.model.sample)
            self.saves[save.tag], self.owners[save], parent = save, run, save
            how = self.random.choices(["save", "save beside a reader", "crash"], [8, 1, 1])[0]
            self._save(run, job, save, how)
            if how == "crash":
                return
            if self.random.random() < 0.02:
                self._refused_rollback(run, save)
            step += 1
            yield

    def _save(self, run, job, save, how):
        before, mirrored = self.on_disk(run), self.on_mirror(run)
        self._tell(how, save)
        self.seen[save.health] += 1
        arguments = save.tag, save.health, save.score
        if how == "crash":
            operations = self.random.randint(1, 70)
            status = in_a_fork(lambda: die_within(operations, self.work, lambda: job.save(*arguments)))
            assert status == -signal.SIGKILL, f"the save ended with status {status} before its crash"
        else:
            with self._reading(run) if how != "save" else contextlib.nullcontext():
                job.save(*arguments)
        left, now_mirrored = self.on_disk(run), self.on_mirror(run)
        after = {copy.save for copy in left}
        self.story.append(f"  leaves {[(copy.path.name, copy.save.tag) for copy in left]}")
        assert set(mirrored) <= set(now_mirrored), "the mirror lost a checkpoint"
        is_mirrored = any(copy.save is save for copy in now_mirrored)
        if save not in after:
            assert how == "crash", "the save left no checkpoint"
            assert after == {copy.save for copy in before}, "a save that was not committed removed a checkpoint"
            assert not is_mirrored
        else:
            assert is_mirrored or how == "crash" or not self.mirror, "the save is not on the mirror"
            run.head, run.is_rolled_back, run.mirror_knows_line = save, False, is_mirrored
            self._check_retention(run, save, before, after, is_exact=how == "save")
        self._check_states(run)

    def _check_retention(self, run, save, before, after, is_exact):
        saves = [copy.save for copy in before]
        replaced = {copy.save for copy in before if copy.path.name == f"checkpoint-{save.step}"}
        line = [*on_line(save, before), save]
        is_trainer = self.frontend is TrainerJob
        must = retained(line, self.policy, is_trainer) | (set(saves) - set(line) - replaced)
        must |= {held.save for held, _ in self.readers if held in before} - replaced
        must |= replaced & set(best_of([*saves, save], self.policy))
        must |= spared_by_a_divergence(line, replaced)
        run.rolled_back -= set(line)
        must |= replaced & run.rolled_back
        may = must | (replaced & set(best_of(saves, self.policy))) | (set() if is_exact else set(line))
        may |= {held.save for held, _ in self.readers} & set(line)
        may |= {copy.save for copy in before if copy.path.name.startswith("kept-")} - set(line)
        assert must <= after, f"lost {must - after}"
        assert after <= may, f"kept {after - may}"

    # What happens between jobs.

    def rollback(self, run):
        copies = self.on_disk(run)
        everywhere = {copy.save for copy in copies + self.on_mirror(run)}
        steps = Counter(save.step for save in everywhere)
        sound = [copy.save for copy in copies if copy.is_intact and copy.save.is_finite]
        if not (targets := [save for save in sound if save in line_to(run.head) or steps[save.step] == 1]):
            return
        target, skip = self.random.choice(targets), self.random.choice([0, 0, 1, 3])
        self._tell("rollback", f"{run.folder} to {target}, skipping {skip}")
        if self.random.random() < 0.5:
            accel_ckpt.rollback(run.folder, to=target.step, skip_steps=skip)
        else:
            outcome = command("rollback", run.folder, "--to", target.step, "--skip-steps", skip)
            assert outcome.status == 0, outcome.text
        target.skips.append(skip)
        run.rolled_back |= set(on_line(run.head, copies))
        run.rolled_back -= set(line_to(target))
        run.head, run.is_rolled_back, run.mirror_knows_line = target, True, False
        assert set(self.on_disk(run)) == set(copies), "the rollback changed the checkpoints"
        self._check_states(run)

    def _refused_rollback(self, run, save):
        self._tell("rollback under a job")
        assert in_a_fork(lambda: command("rollback", run.folder, "--to", save.step).status) > 0

    def damage(self, run):
        copies = [*self.on_disk(run)[-2:], *self.on_mirror(run)[-2:]]
        if copies := [copy for copy in copies if (copy.path / _WEIGHTS).exists() and _is_settled(copy)]:
            self._tell("damage", (copy := self.random.choice(copies)).path)
            self.let_go()
            (copy.path / _WEIGHTS).write_bytes((copy.path / _WEIGHTS).read_bytes()[: -len(_ROT)] + _ROT)

    def delete(self, run):
        if len(copies := self.on_disk(run)) > 1:
            self._tell("delete", path := self.random.choice(copies[-2:]).path)
            self.let_go()
            shutil.rmtree(path)
            self._check_states(run)

    def wipe(self, run):
        if run.mirror_knows_line and self.on_mirror(run):
            self._tell("wipe", run.folder)
            self.let_go()
            shutil.rmtree(run.folder)
            self.job(run)

    def visit(self, run):
        """An empty folder of another name takes the mirror's only run."""
        if run.mirror_knows_line and [other for other in self.runs if self.on_mirror(other)] == [run]:
            self._tell("visit")
            home, run.folder = run.folder, self.work / f"visitor-{len(self.story)}"
            self._start(run, RESUME, saves=0)
            run.folder = home

    # Readers.

    def hold(self, run):
        if copies := [copy for copy in self.on_disk(run) if copy.is_intact and _is_settled(copy)]:
            self._tell("hold", (copy := self.random.choice(copies)).path)
            reader = accel_ckpt.open_checkpoint(copy.path)
            assert reader.read("tag")[0] == copy.save.tag
            self.readers.append((copy, reader))

    def let_go(self, _=None):
        if not self.readers:
            return
        self._tell("let go")
        for copy, reader in self.readers:
            try:
                assert _tags_in(reader) == {copy.save.tag}, f"the reader of {copy} got {_tags_in(reader)}"
            except CheckpointError:
                if copy in self.on_disk(self.owners[copy.save]):
                    raise
        self.readers = reader = []
        gc.collect()

    @contextlib.contextmanager
    def _reading(self, run):
        """Reads of rotten safetensors are not checksummed, so the reader keeps away from a run that has any."""
        done, is_sound = threading.Event(), all(copy.is_intact for copy in self.on_disk(run))

        def read():
            while is_sound and not done.wait(0.002):
                with contextlib.suppress(CheckpointError):
                    tags = _tags_in(accel_ckpt.open_checkpoint(run.folder))
                    assert len(tags) == 1, f"a reader got a mixture of the saves {tags}"

        with ThreadPoolExecutor(1) as pool:
            reading = pool.submit(read)
            try:
                yield
            finally:
                done.set()
            reading.result()
        gc.collect()


KINDS = {"jobs": History, "users": UserHistory, "autosaves": AutosaveHistory}


def _is_settled(copy):
    """A crash may have left a committed save half moved into its place."""
    return not (copy.path / ".accel_ckpt.staging").exists()


def _tags_in(reader):
    return {int(value) for role in ("weights", "exp_avg") for value in reader.read("tag", role=role)}


def _play_share(kind, seeds):
    """The workers are started as ranks, but each is a job of one process."""
    share, results = seeds[int(os.environ["RANK"]) :: WORKERS], []
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        del os.environ[name]
    multiprocessing.process._parent_process = None  # It stands for a script of its own, whose saves need not block.
    obey_permissions()
    for seed in share:
        with tempfile.TemporaryDirectory(dir=IN_MEMORY) as work:
            history, failure = kind(seed, Path(work)), None
            try:
                history.play()
            except Exception:
                failure = traceback.format_exc(limit=-3)
        results.append((seed, history.story, history.seen, failure))
    return results


def play(kind, seeds, tell=False):
    """Returns how often each kind of event came, and the story of each history that failed, by seed."""
    seen, failures = Counter(), {}
    for batch in (seeds[start : start + 100] for start in range(0, len(seeds), 100)):
        shares = run_ranks(_play_share, WORKERS, kind, batch, deadline=30 + 10 * len(batch))
        for seed, story, events, failure in itertools.chain(*shares):
            seen += events
            if failure:
                failures[seed] = "\n".join([f"seed {seed}:", *story, failure])
                print(failures[seed], flush=True)
            elif tell:
                print("\n".join(story))
    return seen, failures


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--count", type=int, default=1000, help="play the seeds below this")
    parser.add_argument("--seed", type=int, action="append", help="play and tell only this one")
    parser.add_argument("--kind", choices=KINDS, action="append", help="play only these")
    args, has_failed = parser.parse_args(), False
    for kind in args.kind or KINDS:
        seen, failures = play(KINDS[kind], seeds := args.seed or range(args.count), tell=bool(args.seed))
        print(f"histories of {kind}: {len(seeds) - len(failures)} of {len(seeds)} sound, {dict(seen)}")
        has_failed |= bool(failures)
    return has_failed


if __name__ == "__main__":
    sys.exit(main())
