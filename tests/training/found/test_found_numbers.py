"""Numbers, slots, named tuples, modules' attributes and gradients that nobody has registered."""

import dataclasses
import os
import time
from typing import NamedTuple

import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import prune

from accel_ckpt import CheckpointManager, install
from accel_ckpt.training.found.modules import ModuleAttributes
from tests.support import jobs
from tests.support.ranks import logged, run_ranks
from tests.training.found.test_found import alone, train


class Controller:
    updates = 0

    def __init__(self):
        self.value, self.decay, self.path = 1.0, float(os.environ.get("DECAY", 0.9)), f"/logs/{os.getpid()}"
        self.temperature = float(os.environ.get("TEMPERATURE", 2))
        self.started = self.last = time.time()

    def advance(self):
        self.value, self.temperature, self.last = self.value * self.decay, self.temperature / 2, time.time()
        self.updates += 1
        return self.value + self.temperature + self.updates


class Slotted:
    __slots__ = ("__count", "later", "total")

    def __init__(self):
        self.__count, self.total = 0, torch.zeros(())

    def advance(self, loss):
        self.__count += 1
        self.total += loss
        self.later = getattr(self, "later", 0) + loss
        return self.__count + self.total + self.later


@dataclasses.dataclass(slots=True)
class Count:
    value: int = 0


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: int = 0


class Moments(NamedTuple):
    count: int
    mean: torch.Tensor
    scale: float


class Annealed(nn.Linear):
    """It has a weight, since FSDP keeps views of those among a module's plain attributes."""

    def __init__(self, plain):
        super().__init__(plain.in_features, plain.out_features, bias=False)
        self.calls, self.temperature, self.rates, self.mean = 0, torch.tensor(2.0), {"a": 1.0}, None
        self.alias = self.temperature
        self.register_buffer("drift", torch.zeros(2), persistent=False)
        self.register_buffer("table", torch.rand(5000), persistent=False)

    def forward(self, hidden):
        self.calls += 1
        self.temperature.data *= 0.9
        self.rates["a"] += 0.1
        self.drift += 0.1
        self.mean = torch.ones(()) if self.mean is None else self.mean * 0.8
        return super().forward(hidden) * float(self.calls + self.alias + self.rates["a"] + self.drift[0] + self.mean)


class KeepsEveryKind(transformers.Trainer):
    def __init__(self, model, *arguments, **options):
        model.lm_head = Annealed(model.lm_head)
        super().__init__(model, *arguments, **options)
        self.controller, self.slotted, self.count, self.frozen = Controller(), Slotted(), Count(), Frozen()
        self.moments, self.tokens = Moments(0, torch.zeros(()), 1.0), 0
        self.critic = nn.Linear(1, 1)
        self.critic_optimizer = torch.optim.SGD(self.critic.parameters(), lr=0.1)

    def compute_loss(self, *arguments, **options):
        loss = super().compute_loss(*arguments, **options)
        seen = loss.detach().float()
        self.count.value += 1
        self.frozen = Frozen(self.frozen.value + 1)
        self.moments = Moments(self.moments.count + 1, self.moments.mean + seen, self.moments.scale)
        self.tokens += 8
        self.critic(seen.view(1)).sum().backward()
        if self.count.value % 5 == 0:
            self.critic_optimizer.step()
            self.critic_optimizer.zero_grad()
        parts = self.controller.advance(), self.slotted.advance(seen), self.count.value, self.frozen.value, self.tokens
        return loss * float(sum(parts) + sum(self.moments) + self.critic.weight.detach().sum()) / 100

    def report(self):
        return dict(vars(self.controller)) | {"pid": os.getpid()}


@pytest.mark.parametrize(
    "backend",
    ["single", *(pytest.param(each, marks=pytest.mark.wider) for each in ("ddp", "zero3", "fsdp1", "fsdp"))],
)
def test_a_chain_of_resumes_is_exact(tmp_path, backend):
    def run(step, source):
        given = (KeepsEveryKind, tmp_path / str(step), source, backend, {"background": True})
        return run_ranks(train, 1 if backend == "single" else 2, *given, save_steps=2)

    unbroken = run(0, None)
    for step in (2, 4):
        resumed = run(step, tmp_path / str(step - 2) / f"checkpoint-{step}")
        assert [losses for losses, *_ in resumed] == [losses[step:] for losses, *_ in unbroken]
        assert "WARNING" not in resumed[0][1]


def with_other_settings(*given):
    os.environ.update(DECAY="0.5", TEMPERATURE="64")
    return time.time(), *train(*given)[1:]


def test_what_the_user_changes_between_two_starts_stays(tmp_path):
    alone(KeepsEveryKind, tmp_path)
    given = (KeepsEveryKind, tmp_path / "next", tmp_path / "checkpoint-3")
    [(began, log, own)] = run_ranks(with_other_settings, 1, *given)
    assert (own["updates"], own["value"], own["temperature"]) == (6, pytest.approx(0.9**3 * 0.5**3), 64 / 2**3)
    assert own["path"] == f"/logs/{own['pid']}" and own["started"] >= began
    assert log.count("WARNING") == 1 and "may not be exact: controller.temperature had changed" in log


class StopsOnASignal(transformers.TrainerCallback):
    steps = 0

    def on_step_end(self, args, state, control, **_):
        self.steps += 1
        control.should_training_stop |= self.steps >= 3


class HooksOnce(transformers.TrainerCallback):
    is_hooked = False

    def on_step_begin(self, args, state, control, model, **_):
        if not self.is_hooked:
            model.lm_head.register_forward_hook(lambda *given: given[-1] * 3)
        self.is_hooked = True


class Times(transformers.TrainerCallback):
    steps, began = 0, None

    def on_step_end(self, args, state, control, **_):
        if not self.steps:
            self.began = time.perf_counter()
        self.steps += 1
        assert time.perf_counter() - self.began >= 0 and self.steps <= 3


class Freezes(transformers.TrainerCallback):
    frozen = 0

    def on_step_begin(self, args, state, control, model, **_):
        while self.frozen < state.global_step:
            list(model.parameters())[self.frozen].requires_grad_(False)
            self.frozen += 1


class Curriculum(transformers.TrainerCallback):
    stage = 0

    def on_step_begin(self, args, state, control, model, **_):
        if self.stage != state.global_step // 2:
            self.stage = state.global_step // 2
            model.lm_head.forward = lambda hidden: hidden @ model.lm_head.weight.T * (1 + self.stage)


class IndexesItsLog(transformers.TrainerCallback):
    def __init__(self):
        self.rows, self.written = [], Count()

    def on_step_end(self, args, state, control, **_):
        self.rows.append(state.global_step)
        assert self.rows[self.written.value] == state.global_step
        self.written.value += 1


@pytest.mark.parametrize(
    ("more", "named"),
    [
        ([StopsOnASignal, HooksOnce, Times], ["StopsOnASignal.steps", "HooksOnce.is_hooked", "Times.steps"]),
        ([Freezes, StopsOnASignal], ["Freezes.frozen"]),
        ([Curriculum], ["Curriculum.stage"]),
        ([IndexesItsLog], ["IndexesItsLog.written.value"]),
    ],
    ids=["flags and timers", "freezing", "a stage with a side effect", "an index into a log"],
)
def test_what_may_belong_to_the_process_is_left_as_stock_leaves_it_and_named(tmp_path, more, named):
    alone(transformers.Trainer, tmp_path, more=more)
    by_stock, _, _ = alone(transformers.Trainer, tmp_path / "a", tmp_path / "checkpoint-3", more=more, callback=None)
    resumed, log, _ = alone(transformers.Trainer, tmp_path / "b", tmp_path / "checkpoint-3", more=more)
    assert resumed == by_stock and len(resumed) == 3
    warnings = "".join(line for line in log.splitlines() if "may not be exact" in line)
    assert [name for name in named if name not in warnings] == []


class Decays(transformers.TrainerCallback):
    steps = 0

    def on_step_end(self, args, state, control, model, **_):
        self.steps += 1
        model.lm_head.weight.data *= 1 + 1 / self.steps

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def test_a_callbacks_state_dict_is_restored(tmp_path):
    unbroken, _, _ = alone(transformers.Trainer, tmp_path, more=[Decays])
    resumed, log, _ = alone(transformers.Trainer, tmp_path / "next", tmp_path / "checkpoint-3", more=[Decays])
    assert resumed == unbroken[3:] and "WARNING" not in log


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_only_what_training_has_changed_in_a_module_is_found():
    pruned = prune.l1_unstructured(nn.Linear(64, 64), "weight", 0.5)
    model = nn.Sequential(pruned, nn.utils.spectral_norm(nn.Linear(64, 64)), nn.utils.weight_norm(nn.Linear(64, 64)))
    model.register_buffer("unset", torch.full((5000,), torch.nan), persistent=False)
    model.register_buffer("removed", torch.ones(2), persistent=False)
    del model._buffers["removed"]
    model.mask, model.moved = torch.ones(8).expand(1 << 20, 1 << 20, 8), torch.ones(64, 64).T
    attributes = ModuleAttributes()
    attributes.note_start({"model": model}, again=False)
    with torch.no_grad():
        model(torch.ones(64))
    model.moved += 1
    assert list(attributes.entries()) == ["model.moved"]


class Caching(nn.Module):
    def __init__(self):
        super().__init__()
        self.length, self.table = 0, torch.zeros(0)

    def forward(self, length):
        if length > self.length:
            self.length, self.table = length, torch.arange(length)
        return self.table[length - 1].item()


def two_optimizers(folder, is_resuming, backend="single", clears_first=False):
    """The second steps on every fourth batch. With `clears_first`, it does on each, as in a GAN."""
    job = jobs.Job(backend)
    torch.manual_seed(0)
    critic = nn.Sequential(nn.Linear(2, 2), Annealed(nn.Linear(2, 1)))
    critic, optimizer = job.accelerator.prepare(critic, torch.optim.Adam(critic.parameters(), lr=0.1))
    caching = Caching()
    manager = CheckpointManager(job.accelerator, models={"caching": caching}, unsharded=False)
    if is_resuming:
        manager.load_state(folder)
    for step in range(6 if is_resuming else 0, 9):
        if step == 6 and not is_resuming:
            manager.save_state(folder)
        assert caching(5000) == 4999
        if clears_first:
            optimizer.zero_grad()
        critic(torch.full((2,), step + job.accelerator.process_index + 1.0)).square().sum().backward()
        if clears_first:
            optimizer.step()
            critic(torch.ones(2)).sum().backward()
        elif step % 4 == 3:
            optimizer.step()
            optimizer.zero_grad()
        job.train(1)
    return critic(torch.ones(2)).tolist(), [line for line in logged if "WARNING" in line]


@pytest.mark.parametrize(
    ("backend", "clears_first"),
    [
        ("single", False),
        ("single", True),
        *(pytest.param(each, False, marks=pytest.mark.wider) for each in ("ddp", "fsdp1", "fsdp")),
    ],
)
def test_the_manager_gives_back_pending_gradients_and_a_modules_attributes(tmp_path, backend, clears_first):
    world = 1 if backend == "single" else 2
    unbroken = run_ranks(two_optimizers, world, tmp_path / "step", False, backend, clears_first)
    resumed = run_ranks(two_optimizers, world, tmp_path / "step", True, backend, clears_first)
    assert [output for output, _ in resumed] == [output for output, _ in unbroken]
    [warning] = resumed[0][1]
    assert "caching.length" in warning and "caching.table" in warning and "only if they are small" in warning
    rest = torch.load(tmp_path / "step/run_state/rest.pt", weights_only=False)
    assert any("gradients" in name for *_, name in rest) != clears_first


def unedited(folder, is_resuming):
    install()
    accelerator = jobs.Accelerator(cpu=True)
    torch.manual_seed(0)
    model = Annealed(nn.Linear(2, 1))
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.01))
    if is_resuming:
        accelerator.load_state(folder)
    for step in range(3 if is_resuming else 0, 5):
        if step == 3 and not is_resuming:
            accelerator.save_state(folder)
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return next(model.parameters()).tolist(), [line for line in logged if "WARNING" in line]


def test_an_unedited_scripts_first_checkpoint_has_a_modules_attributes(tmp_path):
    [(unbroken, _)] = run_ranks(unedited, 1, tmp_path / "step", False)
    assert run_ranks(unedited, 1, tmp_path / "step", True) == [(unbroken, [])]
