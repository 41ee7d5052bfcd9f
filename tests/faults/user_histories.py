"""Seeded histories with a user and a stock job in the run's folder, between saves and during them.

They hold three things: no byte that we did not write is lost, a named checkpoint is the one loaded, and all commands
agree with each other and with a resume.
"""

import contextlib
import random
import signal
import sys
import threading
from collections import Counter
from pathlib import Path

from safetensors.torch import load_file

import accel_ckpt
from accel_ckpt import CheckpointError

from .forks import die_within, in_a_fork
from .tagged_jobs import RESUME, ManagerJob, Policy, StockJob, StockTrainerJob, TrainerJob
from .user import WEIGHTS, User

EVENTS = 10
_UNCHECKED = ("incomplete", "unreadable", "set aside", "abandoned", "not in run")
_CHANGES = ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.listdir")
_interruptions = []


def _interrupt(event, arguments):
    # The journal is written at times that do not repeat.
    if _interruptions and event in _CHANGES and threading.current_thread().name != "accel_ckpt journal":
        _interruptions[-1]([str(argument) for argument in arguments[:2]])


def tag_in(folder):
    """By the library's own loader. None if it has no weights."""
    files = [folder / WEIGHTS] if (folder / WEIGHTS).exists() else sorted(folder.glob("model-*.safetensors"))
    files = files or list(folder.glob(f"unsharded/model/{WEIGHTS}"))
    return next((int(tensors["tag"][0]) for tensors in map(load_file, files) if "tag" in tensors), None)


def _problems_by_inspect(path):
    try:
        return accel_ckpt.inspect(path).problems
    except CheckpointError as error:
        return error.problems


class UserHistory:
    is_hooked = False

    def __init__(self, seed, work):
        self.random, self.work, self.story, self.seen = random.Random(seed), work, [], Counter()
        self.root, self.tag = work / "run", 0
        self.root.mkdir()
        self.frontend, self.stock = (TrainerJob, StockTrainerJob) if seed % 3 == 0 else (ManagerJob, StockJob)
        self.user = User(self.random, self.root)
        self.story.append(self.frontend.__name__)
        if not UserHistory.is_hooked:
            UserHistory.is_hooked = sys.addaudithook(_interrupt) is None

    def play(self):
        events = {self.resume: 4, self.load: 2, self.act: 7, self.stock_job: 1.5, self.prune: 1.5, self.rollback: 1}
        events |= {self.bring_anothers: 0.7, self.unprotect: 0.7}
        try:
            for _ in range(EVENTS):
                self.random.choices(list(events), events.values())[0]() if self.user.checkpoints() else self.resume()
                self.user.check()
                self.compare_commands()
        finally:
            self.user.unprotect()

    def _tell(self, kind, details=""):
        self.seen[kind] += 1
        self.story.append(f"{kind} {details}".replace(f"{self.work}/", ""))

    def _policy(self):
        pick = self.random.choice
        best, resumable = pick([None, None, 1]), pick([None, None, None, 1])
        return Policy(pick([None, 1, 1, 2]), None, best, pick([False, True]), resumable, is_stock_limit=False)

    # The user.

    def act(self):
        folder = self.random.choice(self.user.checkpoints())
        self._tell(self.user.act(folder), folder)

    def unprotect(self):
        self.user.unprotect()

    def bring_anothers(self):
        job = self.frontend(other := self.work / f"other-{len(self.story)}", None, Policy(None, None, None, False))
        job.run(None, self._saves(job, 1, self.random.randint(1, 8), is_ours=False))
        self._tell("another run's")
        self.user.copy(next(other.glob("checkpoint-*")))

    @contextlib.contextmanager
    def _interrupted(self, saving, is_background):
        """Before one of the save's operations on the disk, the user does something."""
        left = [self.random.randint(1, 150)]

        def interrupt(paths):
            if not paths[0].startswith(str(self.root)) or (left.append(left.pop() - 1) or left[0]):
                return
            has_returned = is_background and threading.current_thread() is not threading.main_thread()
            if has_returned and self.random.random() < 0.5 and not any(path.endswith(WEIGHTS) for path in paths):
                self._tell(f"{self.user.act(saving, [self.user.add, self.user.export])} during its save", saving)
                return
            idle = [f for f in self.user.checkpoints() if f != saving and not any(f"{f}/" in f"{p}/" for p in paths)]
            if idle:
                self._tell(f"{self.user.act(folder := self.random.choice(idle))} during a save", folder)

        _interruptions.append(interrupt)
        try:
            yield
        finally:
            _interruptions.clear()

    # Jobs.

    def _saves(self, job, count, steps, is_ours=True):
        for number in range(count):
            for _ in range(steps if number == 0 else self.random.randint(1, 2)):
                yield
            self.tag += 1
            if is_ours:
                if self._save(job, self.root / f"checkpoint-{job.step}"):
                    return
            else:
                job.save(self.tag, "finite", self.random.random())

    def _save(self, job, folder):
        """Returns whether the job ends."""
        arguments = self.tag, "finite", self.random.random()
        how = self.random.choices(["save", "interrupted save", "crash"], [3, 5, 1])[0]
        self._tell(how, f"{self.tag} to {folder}")
        if self.user.is_protected(folder):
            self.story.append("  is not tried: it is protected")
            return True
        self.user.before_a_save_to(folder)
        if how == "crash":
            operations = self.random.randint(1, 70)
            assert in_a_fork(lambda: die_within(operations, self.work, lambda: job.save(*arguments))) == -signal.SIGKILL
            return True
        with self._interrupted(folder, job.policy.background) if how != "save" else contextlib.nullcontext():
            job.save(*arguments)
        self.user.check()
        assert tag_in(folder) == self.tag or folder / WEIGHTS in self.user.bytes, "the save left no checkpoint"
        return False

    def _run(self, source, check, saves):
        """Returns False if the load was refused."""
        job, started = self.frontend(self.root, None, self._policy()), []
        self.story.append(f"  {job.policy}")

        def script():
            started.append(True)
            check(*job.tags())
            yield from self._saves(job, saves, self.random.randint(1, 2))

        try:
            job.run(source, script())
        except CheckpointError as error:
            if started:
                raise
            self._tell("refused", str(error).partition("\n")[0])
        return bool(started)

    def resume(self):
        expected = [Path(entry.path) for entry in accel_ckpt.ls(self.root) if entry.is_resumed]
        tag = tag_in(self._settled(expected[0])) if expected else 0
        self._tell("resume", expected)

        def check(weights, optimizer):
            assert weights == tag, f"ls marks {expected} with {tag}, but the resume took {weights}"

        is_loaded = self._run(RESUME, check, self.random.randint(1, 3))
        assert is_loaded or not expected, f"ls marks {expected}, but the resume was refused"

    def _settled(self, folder):
        """A crash may have left a committed save half moved into its place."""
        staged = folder / ".accel_ckpt.staging"
        return staged if (staged / "accel_ckpt.json").exists() and (staged / WEIGHTS).exists() else folder

    def load(self):
        listed = [entry for entry in accel_ckpt.ls(self.root) if entry.state not in ("incomplete", "unreadable")]
        folder = Path(self.random.choice(listed).path)
        self._tell("load", folder)
        tag, is_sound = tag_in(self._settled(folder)), accel_ckpt.verify(folder).ok
        has_optimizer = bool(list(folder.glob("optimizer.*")))

        def check(weights, optimizer):
            assert weights == tag, f"{folder} has the weights {tag}, but the job got {weights}"
            assert is_sound, f"{folder} was loaded, though verify finds it damaged"

        is_loaded = self._run(folder, check, self.random.randint(0, 2))
        assert is_loaded or not (is_sound and has_optimizer and tag), f"{folder} is sound, but was refused"

    def stock_job(self):
        """It starts from zero, and saves once: after the highest checkpoint, or over one."""
        steps = [int(folder.name[11:]) for folder in self.user.checkpoints()]
        folder = self.root / f"checkpoint-{self.random.choice([max(steps) + 1, max(steps) + 2, *steps[-2:]])}"
        if self.user.is_protected(folder) or list(folder.glob(".accel_ckpt*")):
            return
        self._tell("stock save", folder)
        self.user.before_a_save_to(folder)
        job = self.stock(self.root, None, Policy(None, None, None, False))
        job.run(None, self._saves(job, 1, int(folder.name[11:]), is_ours=False))
        self.user.note_stock_save(folder)
        entry = next(entry for entry in accel_ckpt.ls(self.root) if entry.name == folder.name)
        assert entry.state == "stock", f"ls calls the new stock save {entry.state}"

    # Commands.

    def prune(self):
        rules = self.random.choice([{"keep_last": 1}, {"keep_resumable": 1}, {"damaged": True, "incomplete": True}])
        rules |= self.random.choice([{}, {"abandoned": True}])
        self._tell("prune", rules)
        before = {entry.path: entry for entry in accel_ckpt.ls(self.root)}
        with self.user.looking_everywhere():
            weights = {path: tag_in(Path(path)) for path in before}
        for each in accel_ckpt.prune(self.root, yes=True, **rules).checkpoints:
            if each.action == "keep" or each.path not in before:
                continue
            self.story.append(f"  {each.action} {each.name}: {each.reason}")
            assert not before[each.path].is_resumed or before[each.path].state == "stock"
            assert before[each.path].state != "not in run"
            assert each.reason != "damaged" or weights[each.path] is None, "its weights could be read"
            if before[each.path].state == "stock" or not before[each.path].metrics.get("tag"):
                self.user.before_a_prune_of(Path(each.path))

    def rollback(self):
        if usable := [entry for entry in accel_ckpt.ls(self.root) if entry.state in ("complete", "stock")]:
            self._tell("rollback", step := self.random.choice(usable).step)
            done = accel_ckpt.rollback(self.root, to=step)
            assert [entry.path for entry in accel_ckpt.ls(self.root) if entry.is_resumed] in ([done.path], []) or (
                not list(Path(done.path).glob("optimizer.*"))
            )

    def compare_commands(self):
        listed = accel_ckpt.ls(self.root)
        self.story.append(f"  ls: {[f'{e.name} {e.state}' + '*' * e.is_resumed for e in listed]}")
        for entry in (entry for entry in listed if entry.state not in _UNCHECKED):
            is_sound = entry.state != "damaged"
            assert accel_ckpt.verify(entry.path).ok == is_sound, (
                f"{entry.name}: {accel_ckpt.verify(entry.path).problems}"
            )
            assert bool(_problems_by_inspect(entry.path)) != is_sound, f"inspect disagrees on {entry}"
        if not (resumed := next((entry for entry in listed if entry.is_resumed), None)):
            return
        plan = {each.path: each for each in accel_ckpt.prune(self.root, keep_last=1, keep_resumable=1).checkpoints}
        assert plan[resumed.path].action == "keep", f"prune would take {resumed.name}"
        # A newer one may have lost its optimizer, and still have the weights to export.
        newer = [entry for entry in listed[listed.index(resumed) :] if entry.state not in _UNCHECKED]
        exportable = [e for e in newer if e is resumed or not list(Path(e.path).glob("optimizer.*"))]
        source = Path(accel_ckpt.convert(self.root, self.work / "model", force=True).source)
        assert any(source.is_relative_to(entry.path) for entry in exportable), f"convert took {source}"
        assert source.is_relative_to(accel_ckpt.inspect(self.root).path)
