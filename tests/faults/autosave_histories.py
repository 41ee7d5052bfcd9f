"""Seeded histories of two runs that share a folder for autosaves. Each job is a process, and most are killed."""

import os
import random
import shutil
import signal
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from unittest import mock

import accel_ckpt
from accel_ckpt.catalog.lineage import place_of
from accel_ckpt.location import LocalPath
from accel_ckpt.training.frontends.attachment import attached_to

from .forks import die_within, in_a_fork
from .run_model import Save, line_to
from .tagged_jobs import RESUME, ManagerJob, Policy, TrainerJob

EVENTS = 10
_CLEAN_END = 77


@dataclass(frozen=True)
class Autosaving(Policy):
    fast: Path | None = None

    def options(self):
        return super().options() | {"autosave": self.fast}


@dataclass(eq=False)
class Run:
    folder: Path
    head: Save | None = None
    autosaves: set[Save | None] = field(default_factory=lambda: {None})
    """Which may be the newest whole one since the run's last save or rollback. A crash leaves that open."""


def _autosave(job, save):
    job._stamp(save.tag, save.health)
    if isinstance(job, TrainerJob):
        attached_to(job._trainer)._core.triggers.is_autosave_due = True
        attached_to(job._trainer)._autosave_if_due()
    else:
        job._checkpoints._autosave(job._checkpoints._folders.run, job.step)
    job._stamp(-1, "finite")  # What goes on beside training must not see this.
    job._checkpoints.wait()


class AutosaveHistory:
    """An autosave's `parent` is the checkpoint that its job had last saved or loaded."""

    def __init__(self, seed, work):
        self.random, self.work, self.story, self.seen = random.Random(seed), work, [], Counter()
        self.frontend = TrainerJob if seed % 3 == 0 else ManagerJob
        self.policy = Autosaving(None, None, None, self.random.random() < 0.5, fast=work / "fast")
        self.runs, self.saves = [Run(work / "ours/run"), Run(work / "theirs/run")], {0: None}
        self.story.append(f"{self.frontend.__name__}, {self.policy}")

    def play(self):
        events = {self.resume: 7, self.load: 1, self.rollback: 1.5, self.damage: 0.7, self.lose: 0.5, self.wipe: 0.7}
        for _ in range(EVENTS):
            self.random.choices(list(events), events.values())[0](self.random.choice([self.runs[0], *self.runs]))
        for run in self.runs:
            self.resume(run, actions=0)

    def _tell(self, kind, details=""):
        self.seen[kind] += 1
        self.story.append(f"{kind} {details}".replace(f"{self.work}/", ""))

    def resume(self, run, actions=None):
        self._tell("resume", run.folder)
        allowed = {each if each and each.parent is run.head else run.head for each in run.autosaves}
        loaded = self._job(run, RESUME, [], ending="kill")
        assert loaded in allowed, f"got {loaded}, not one of {allowed}"
        if loaded is not run.head:
            self._tell("took an autosave", loaded)
            run.autosaves = {loaded}
        if actions != 0:
            self._train(run, RESUME, loaded, run.head)

    def load(self, run):
        if line := line_to(run.head):
            self._tell("load", save := self.random.choice(line))
            self._train(run, self._path_of(run, save), save, save)

    def _path_of(self, run, save):
        return next(Path(entry.path) for entry in accel_ckpt.ls(run.folder) if entry.metrics["tag"] == save.tag)

    def _train(self, run, source, loaded, parent):
        step, plan, own = loaded.step if loaded else 0, [], None if loaded is parent else loaded
        ending = self.random.choices(["kill", "crash", "clean end"], [5, 3, 1])[0]
        kinds = self.random.choices(["autosave", "save", "NaN autosave"], [6, 2, 1], k=self.random.randint(1, 3))
        for kind in kinds + ["crash"] * (ending == "crash"):
            step += 1
            save = Save(len(self.saves), step, "NaN" if "NaN" in kind else "finite", 0.0, parent, step - 1)
            self.saves[save.tag] = save
            self._tell(kind, save)
            plan.append((kind, save))
            if kind == "save":
                run.head, parent, own, run.autosaves = save, save, None, {None}
            elif kind == "crash":  # One that this job did not go on from may have been removed, or not yet.
                run.autosaves = {save, own} if own else {save, None, *run.autosaves}
            else:
                own = save if save.is_finite else own
                run.autosaves = {own}
        assert self._job(run, source, plan, ending) is loaded
        if ending == "clean end":
            self._tell(ending)
            run.autosaves = {None}
            assert source != RESUME or not self._folders_of(run), "a clean end left autosaves"
        checkpoints = accel_ckpt.ls(run.folder) if run.folder.exists() else []
        tags = [entry.metrics["tag"] for entry in checkpoints if entry.state == "complete"]
        assert tags == [save.tag for save in line_to(run.head)], f"the run's line is {tags}"

    def _job(self, run, source, plan, ending):
        """Returns what it has loaded."""
        told, operations = self.work / "loaded", self.random.randint(1, 40)

        def script(job):
            weights, optimizer = job.tags()
            assert weights == optimizer
            told.write_text(str(weights))
            for kind, save in plan:
                yield
                assert (job.step, job.model.sample) == (save.step, save.sample)
                if kind == "save":
                    job.save(save.tag, save.health, save.score)
                elif kind == "crash":
                    die_within(operations, self.work, partial(_autosave, job, save))
                else:
                    _autosave(job, save)
            if ending == "kill":
                os.kill(os.getpid(), signal.SIGKILL)

        def work():
            mock.patch("accel_ckpt.training.autosave.pace.Pace.is_due", lambda *_: False).start()
            job = self.frontend(run.folder, None, self.policy)
            job.run(source, script(job))
            return _CLEAN_END

        status = in_a_fork(work)
        assert status == (_CLEAN_END if ending == "clean end" else -signal.SIGKILL), f"the job ended with {status}"
        return self.saves[int(told.read_text())]

    def _folders_of(self, run):
        place = place_of(LocalPath(run.folder))
        return list(self.policy.fast.glob(f"*{place}*"))

    def rollback(self, run):
        if line := line_to(run.head):
            self._tell("rollback", target := self.random.choice(line))
            accel_ckpt.rollback(run.folder, to=target.step)
            run.head, run.autosaves = target, {None}

    def damage(self, run):
        self._tell("damage", run.folder)
        for file in (file for folder in self._folders_of(run) for file in folder.rglob("model.safetensors")):
            file.write_bytes(file.read_bytes()[:-4] + b"ROT!")
        run.autosaves = {None}

    def lose(self, _):
        self._tell("reboot")
        shutil.rmtree(self.policy.fast, ignore_errors=True)
        for run in self.runs:
            run.autosaves = {None}

    def wipe(self, run):
        self._tell("wipe", run.folder)
        shutil.rmtree(run.folder, ignore_errors=True)
        run.head, run.autosaves = None, {None}
