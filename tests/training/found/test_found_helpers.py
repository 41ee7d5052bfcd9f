"""State in the plain objects, generators, arrays and sets that a module or a Trainer holds."""

import random
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from accel_ckpt import CheckpointManager
from accel_ckpt.training.found.modules import ModuleAttributes
from tests.support import jobs
from tests.support.ranks import logged, run_ranks
from tests.training.found.test_found import alone
from tests.training.found.test_found_contents import Weighted
from tests.training.found.test_found_numbers import Frozen, Slotted


class RunningMean:
    def __init__(self, mean):
        self.mean, self.count, self.last = mean, 0, time.time()

    def advance(self, seen):
        self.count += 1
        self.mean += (float(seen) - self.mean) / self.count
        self.last = time.time()
        return float(self.mean.sum())


class Head(nn.Linear):
    """Its output depends on what `advance` keeps."""

    def __init__(self):
        super().__init__(16, jobs.VOCABULARY, bias=False)
        self.build()

    def forward(self, hidden):
        return super().forward(hidden) * (1 + abs(float(self.advance(hidden.detach().float().mean()))) % 1)


class KeepsHelpers(Head):
    def build(self):
        self.normalizer = self.alias = RunningMean(torch.zeros(3))
        self.by_task = {"first": RunningMean(np.zeros(3)), "rest": [RunningMean(np.zeros(()))]}
        self.view = self.by_task["first"].mean[:1]
        self.outer = SimpleNamespace(inner=Slotted(), rates=[1.0], noise=random.Random(1))
        self.counts, self.seen = np.zeros(2), set()
        self.torchs, self.numpys, self.newer = torch.Generator(), np.random.RandomState(0), np.random.default_rng(0)

    def advance(self, seen):
        self.counts = self.counts + 0.3
        self.outer.rates[0] *= 0.9
        self.seen.add((len(self.seen), 1))
        means = self.normalizer, self.by_task["first"], *self.by_task["rest"]
        parts = [each.advance(seen) for each in means]
        parts += [self.alias.count / 7, self.view[0], self.outer.inner.advance(seen), self.outer.rates[0]]
        parts += [self.counts[0], len(self.seen) / 13, self.outer.noise.random()]
        parts += [torch.rand((), generator=self.torchs), self.numpys.rand(), self.newer.random()]
        return sum(map(float, parts))


class AlsoReplacesOne(KeepsHelpers):
    def build(self):
        super().build()
        self.frozen = Frozen()

    def advance(self, seen):
        self.frozen = Frozen(self.frozen.value + 1)
        return super().advance(seen) + self.frozen.value / 11


class WithHelpers(Weighted):
    head = AlsoReplacesOne

    def __init__(self, model, *arguments, **options):
        model.lm_head = self.head()
        super().__init__(model, *arguments, **options)

    def build(self):
        self.seen = self.alias = set()
        self.left, self.by_task = set(range(100)), {"first": frozenset()}

    def advance(self, loss):
        self.seen.add(len(self.seen))
        self.left.remove(min(self.left))
        self.by_task["first"] |= {loss.item()}
        return len(self.alias) + min(self.left) + max(self.by_task["first"])


def test_a_chain_of_resumes_is_exact(tmp_path):
    unbroken, _, _ = alone(WithHelpers, tmp_path / "0", save_steps=2, callback={"background": True})
    for step in (2, 4):
        source = tmp_path / str(step - 2) / f"checkpoint-{step}"
        resumed, log, _ = alone(WithHelpers, tmp_path / str(step), source, save_steps=2)
        assert resumed == unbroken[step:]
        assert "WARNING" not in log


class Cache:
    length, table = 0, None


class BuildsOnce(Head):
    """Stock resumes it exactly, since it makes the same table again."""

    def build(self):
        self.cache, self.source = Cache(), torch.Generator().manual_seed(0)

    def advance(self, seen):
        if not self.cache.length:
            self.cache.length, self.cache.table = 5000, torch.rand(5000, generator=self.source)
        return self.cache.table[-1]


class HooksByName(WithHelpers):
    head = BuildsOnce

    def build(self):
        self.hooked = set()

    def advance(self, loss):
        if "lm_head" not in self.hooked:
            self.model.lm_head.register_forward_hook(lambda *given: given[-1] * 3)
            self.hooked.add("lm_head")
        return 0


class NotesSteps(transformers.TrainerCallback):
    def __init__(self):
        self.steps = set()

    def on_step_end(self, args, state, control, **_):
        self.steps.add(state.global_step)


def test_what_may_belong_to_the_process_is_left_as_stock_leaves_it_and_named(tmp_path):
    alone(HooksByName, tmp_path, more=[NotesSteps])
    by_stock, _, _ = alone(HooksByName, tmp_path / "a", tmp_path / "checkpoint-3", more=[NotesSteps], callback=None)
    resumed, log, _ = alone(HooksByName, tmp_path / "b", tmp_path / "checkpoint-3", more=[NotesSteps])
    assert resumed == by_stock and len(resumed) == 3
    warnings = "".join(line for line in log.splitlines() if "may not be exact" in line)
    for name in ("lm_head.cache.length", "lm_head.source", "hooked", "NotesSteps.steps"):
        assert name in warnings


class Timer:
    seconds = 0.0

    def __exit__(self, *_):
        self.seconds += 1


def kinds_after(change, **attributes):
    module, found = nn.Module(), ModuleAttributes()
    vars(module).update(attributes)
    found.note_start({"m": module}, again=False)
    change(module)
    return {name: entry["kind"] for name, entry in found.entries().items()}


def test_configs_timers_logs_and_global_generators_are_no_state():
    def change(module):
        module.config.use_cache = False
        module.timer.__exit__()
        module.meter.losses += [0.5] * 100
        module.records.append(SimpleNamespace(loss=0.5))
        torch.rand(1)

    held = {"config": transformers.LlamaConfig(), "timer": Timer(), "meter": SimpleNamespace(losses=[]), "records": []}
    assert kinds_after(change, source=torch.default_generator, **held) == {}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda m: setattr(m, "stage", m.stages[1]), ["m.stage.value"]),
        (lambda m: setattr(m, "later", Frozen(3)), ["m.later.value"]),
        (lambda m: m.seen.update(range(30_000)), ["m.seen"]),
        (lambda m: m.seen.add("text"), ["m.seen"]),
        (lambda m: m.table.fill(1), ["m.table"]),
        (lambda m: vars(m.log).update(rows=[0.5] * 100, written=100), ["m.log.rows", "m.log.written"]),
    ],
    ids=["another helper", "a new helper", "a large set", "a set of texts", "a large array", "an index into a log"],
)
def test_what_cannot_be_put_back_in_a_module_is_named(change, named):
    stages, log = [Frozen(0), Frozen(1)], SimpleNamespace(rows=[], written=0)
    kinds = kinds_after(change, stage=stages[0], stages=stages, seen=set(), table=np.zeros(5000), log=log)
    assert kinds == dict.fromkeys(named, "left out")


class Registered(RunningMean):
    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def loop(folder, backend, is_resuming):
    torch.manual_seed(0)
    net = jobs.Net(width=16)
    net.head = KeepsHelpers()
    net.head.newer, net.large = np.random.default_rng(int(is_resuming)), Registered(torch.zeros(5000))
    job = jobs.Job(backend, model=net)
    job.accelerator.register_for_checkpointing(net.large)
    manager = CheckpointManager(job.accelerator, unsharded=False)
    if is_resuming:
        manager.load_state(folder)
    else:
        net.large.advance(sum(job.train(3)))
        manager.save_state(folder)
    return job.train(3), net.large.advance(1), [line for line in logged if "WARNING" in line]


@pytest.mark.parametrize(
    "backend", ["single", *(pytest.param(each, marks=pytest.mark.wider) for each in ("zero3", "fsdp1", "fsdp"))]
)
def test_the_manager_gives_back_a_modules_helpers(tmp_path, backend):
    world = 1 if backend == "single" else 2
    unbroken = run_ranks(loop, world, tmp_path / "step", backend, False)
    assert run_ranks(loop, world, tmp_path / "step", backend, True) == unbroken
    assert unbroken[0][2] == []
