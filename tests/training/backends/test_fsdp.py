"""FSDP1 and FSDP2 against unbroken runs, and against stock's own saving and loading."""

import re
import shutil
from unittest import mock

import peft
import pytest
import schedulefree
import torch
from accelerate.utils import DynamoBackend
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

import accel_ckpt
from accel_ckpt import CheckpointManager
from tests.support import jobs
from tests.support.jobs import assert_same_tensors, full_weights
from tests.support.marks import needs_fsdp2_full_state, needs_trainer_on_cpu_ranks
from tests.support.ranks import logged, run_ranks
from tests.support.trainers import new_trainer

OTHER_TYPE = {"fsdp1": "fsdp1-full", "fsdp1-full": "fsdp1", "fsdp": "fsdp-full", "fsdp-full": "fsdp"}


def last_proof():
    """How many tensors the last load compared, and what it passed over."""
    line = next(line for line in reversed(logged) if "Proved" in line)
    return int(re.search(r"Proved (\d+) tensors", line)[1]), line.partition("Not compared: ")[2]


class Small(nn.Module):
    """Eight parameters with a tie. Those of `unused` never get a gradient, and some ranks hold nothing of others."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(jobs.VOCABULARY, 5)
        self.block = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 5))
        self.gain = nn.Parameter(torch.ones(1))
        self.unused = nn.Sequential(nn.Linear(2, 2))
        self.head = nn.Linear(5, jobs.VOCABULARY, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.block(self.embed(tokens))) * self.gain


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = {7: 0}

    def forward(self, hidden):
        self.calls[7] += 1
        return hidden * (1 + self.calls[7] / 10)

    def get_extra_state(self):
        return dict(self.calls)

    def set_extra_state(self, state):
        self.calls = {7: state[7]}


class Wrapper(nn.Module):
    """Its state dict drops a prefix. It has extra state, and buffers that differ by rank."""

    def __init__(self):
        super().__init__()
        self.inner, self.norm, self.counting = Small(), nn.BatchNorm1d(7), Counting()

    def forward(self, tokens):
        return self.counting(self.norm(self.inner(tokens))) * (1 + self.norm.running_var.detach().sum())

    def state_dict(self, *arguments, **options):
        for module in (self.norm, self.counting):
            state = module.state_dict(*arguments, **options)
        return state | self.inner.state_dict(*arguments, **options)


OPTIMIZERS = {
    "adam": lambda parameters: torch.optim.AdamW(parameters, lr=0.01),
    "sgd": lambda parameters: torch.optim.SGD(parameters, lr=0.1),
    "schedule-free": lambda parameters: schedulefree.AdamWScheduleFree(parameters, lr=0.01),
}


class Job(jobs.Job):
    def __init__(self, accelerator, seed, model=Small, optimizer="adam", compiled=False):
        accelerator.free_memory()
        self.accelerator = accelerator
        torch.manual_seed(seed)
        self.module = model()
        if accelerator.is_fsdp2:
            self.model, self.optimizer = accelerator.prepare(
                self.module, OPTIMIZERS[optimizer](self.module.parameters())
            )
        else:
            with mock.patch.object(
                accelerator.state.dynamo_plugin, "backend", DynamoBackend("EAGER" if compiled else "NO")
            ):
                self.model = accelerator.prepare(self.module)
            assert hasattr(self.model, "_orig_mod") == compiled
            self.optimizer = accelerator.prepare(OPTIMIZERS[optimizer](self.model.parameters()))
        self.scheduler = accelerator.prepare(torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda _: 1))
        self.optimizer.train()
        torch.manual_seed(seed + 100 + accelerator.process_index)


def accelerator_for(backend, use_orig_params=True):
    torch._dynamo.config.disable = True  # The wrapper matters here, not the tracing.
    return jobs.new_accelerator(backend, {"use_orig_params": use_orig_params} if "fsdp1" in backend else None)


# The job's options, the steps before the save, and the tensors to prove: weights and buffers, then slots.
SCENARIOS = {
    "adam": ({}, 2, 8 + 6 * 2),
    "before the first step": ({}, 0, 8),
    "sgd": ({"optimizer": "sgd"}, 2, 8),
    "schedule-free": ({"optimizer": "schedule-free"}, 2, 8 + 6 * 2),
    "wrapper": ({"model": Wrapper}, 2, 13 + 8 * 2),
    "compiled": ({"compiled": True}, 2, 8 + 6 * 2),
}


def resume_each(backend, use_orig_params, root):
    accelerator = accelerator_for(backend, use_orig_params)
    for index, (name, (options, steps, tensors)) in enumerate(SCENARIOS.items()):
        if name == "compiled" and accelerator.is_fsdp2:
            continue
        expected = Job(accelerator, 0, **options).train(steps + 2)
        job = Job(accelerator, 0, **options)
        with CheckpointManager(accelerator, root / name, background=index % 2 == 0) as manager:
            before = job.train(steps)
            manager.save_state()
            assert before + job.train(2) == expected, name
        job = Job(accelerator, 1, **options)
        with CheckpointManager(accelerator, root / name) as manager:
            assert manager.resume().step == steps, name
        assert before + job.train(2) == expected, name
        if accelerator.is_main_process:
            proved, passed_over = last_proof()
            assert proved >= tensors if name == "wrapper" else proved == tensors, (name, proved)
            assert not passed_over, (name, passed_over)
    assert not [line for line in logged if line.startswith("WARNING") and "No data position" not in line]


@pytest.mark.parametrize(
    ("backend", "use_orig_params"),
    [
        ("fsdp1", True),
        pytest.param("fsdp1", False, marks=pytest.mark.wider),
        pytest.param("fsdp1-full", True, marks=pytest.mark.wider),
        pytest.param("fsdp1-full", False, marks=pytest.mark.wider),
        pytest.param("fsdp", True, marks=pytest.mark.wider),
        pytest.param("fsdp-full", True, marks=[pytest.mark.wider, needs_fsdp2_full_state]),
    ],
)
def test_each_set_up_resumes_exactly_and_is_proved(tmp_path, backend, use_orig_params):
    run_ranks(resume_each, 2, backend, use_orig_params, tmp_path, deadline=40)


def adam_state(job):
    """By torch's own gathering."""
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict

    options = StateDictOptions(full_state_dict=True)
    state = get_optimizer_state_dict(job.model, job.optimizer.optimizer, options=options)["state"]
    return job.weights() | {f"{slot} {name}": t.clone() for name in state for slot, t in state[name].items()}


def save_with_both(backend, use_orig_params, root):
    job = Job(accelerator_for(backend, use_orig_params), 0)
    job.train(2)
    CheckpointManager(job.accelerator).save_state(root / "ours")
    job.accelerator.save_state(root / "stock")
    return adam_state(job)


def load_both(backend, use_orig_params, root):
    accelerator, states = accelerator_for(backend, use_orig_params), []
    for name in ("ours", "stock"):
        job = Job(accelerator, 1)
        with mock.patch("torch.load", wraps=torch.load) as load:
            CheckpointManager(accelerator).load_state(root / name)
        assert all(
            call.kwargs["mmap"] for call in load.mock_calls if re.search("optimizer|fsdp.bin", str(call.args[0]))
        )
        assert not accelerator.is_main_process or last_proof()[0] == 8 + 6 * 2, last_proof()
        states.append(adam_state(job))
        job.train(1)
    return states


@pytest.mark.parametrize(
    ("saver", "loader"),
    [
        (("fsdp1", True), ("fsdp1-full", False)),
        pytest.param(("fsdp1-full", False), ("fsdp1", True), marks=pytest.mark.wider),
        pytest.param(("fsdp1", False), ("fsdp-full", True), marks=[pytest.mark.wider, needs_fsdp2_full_state]),
        pytest.param(("fsdp-full", True), ("fsdp", True), marks=[pytest.mark.wider, needs_fsdp2_full_state]),
    ],
)
def test_ours_and_stocks_load_on_three_ranks_that_write_the_other_type(tmp_path, saver, loader):
    expected = run_ranks(save_with_both, 2, *saver, tmp_path, deadline=40)[0]
    for state in run_ranks(load_both, 3, *loader, tmp_path, deadline=40)[0]:
        assert_same_tensors(state, expected)


def missing_private_name(root):
    job = Job(accelerator_for("fsdp1"), 0)
    del FullyShardedDataParallel.fsdp_modules(job.model)[0]._flat_param._shard_param_infos
    with pytest.raises(accel_ckpt.CheckpointError, match="has no _shard_param_infos"):
        CheckpointManager(job.accelerator).save_state(root / "checkpoint")


def test_a_private_name_that_has_moved_is_named(tmp_path):
    run_ranks(missing_private_name, 2, tmp_path, deadline=40)


def adapted(kind, seed):
    """The base is the same for each seed. All that a checkpoint must bring back is not."""
    torch.manual_seed(0)
    model = jobs.new_model("llama")
    whole = ["norm"] if kind == "lora and norm" else None  # Trainer cannot gather those under FSDP1.
    lora = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, modules_to_save=whole)
    torch.manual_seed(seed)
    if kind.startswith("lora"):
        return peft.get_peft_model(model, lora)
    if kind == "prompt":
        return peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    if kind == "beside":
        model = peft.get_peft_model(model, peft.LoHaConfig(r=2, target_modules=["v_proj"]), adapter_name="policy")
        model.add_adapter("reference", peft.LoHaConfig(r=2, target_modules=["v_proj"], inference_mode=True))
        model.base_model.model.model.layers[0].mlp.requires_grad_(True)
        return model
    return jobs.new_model(kind)


def train(backend, root, kind, seed, ours, stop_at=None):
    options = {"max_steps": 6, "save_steps": 2, "stop_at": stop_at, "callback": {"background": True} if ours else None}
    with mock.patch.object(jobs, "new_model", return_value=adapted(kind, seed)):
        trainer = new_trainer(backend, root, **options)
    trainer.train(resume_from_checkpoint=bool(seed) or None)
    assert not [line for line in logged if line.startswith("WARNING") and "learned prompt" not in line], logged
    proof = last_proof() if ours and seed and trainer.is_world_process_zero() else None
    return trainer.losses, full_weights(trainer.model_wrapped), proof


@pytest.mark.wider
@needs_trainer_on_cpu_ranks
@pytest.mark.parametrize(
    ("backend", "kind"),
    [
        ("fsdp1", "tied"),
        ("fsdp1-full", "lora"),
        ("fsdp1", "lora and norm"),
        pytest.param("fsdp-full", "lora", marks=needs_fsdp2_full_state),
    ],
)
def test_a_plain_trainer_and_the_callback_resume_from_each_other(tmp_path, backend, kind):
    expected = run_ranks(train, 2, backend, tmp_path, kind, 0, False, deadline=40)[0][0]
    shutil.rmtree(tmp_path / "checkpoint-6")
    after_its_own = run_ranks(train, 2, backend, tmp_path, kind, 2, False, deadline=40)[0][0]
    for step in (4, 6):
        shutil.rmtree(tmp_path / f"checkpoint-{step}")
    ours, _, (proved, passed_over) = run_ranks(train, 2, backend, tmp_path, kind, 1, True, 4, deadline=40)[0]
    plain = run_ranks(train, 2, backend, tmp_path, kind, 2, False, deadline=40)[0][0]
    assert proved == 3 * {"tied": 20, "lora": 4, "lora and norm": 5}[kind] and "cannot be digested" not in passed_over
    assert ours == expected[2:4]
    assert plain == after_its_own  # Under FSDP1 that is not the unbroken run: stock loses moments or an adapter.


@needs_trainer_on_cpu_ranks
@pytest.mark.parametrize(
    ("backend", "kind"),
    [
        pytest.param("fsdp1", "beside", marks=pytest.mark.wider),
        pytest.param("fsdp1-full", "beside", marks=pytest.mark.wider),
        ("fsdp", "beside"),
        pytest.param("fsdp", "prompt", marks=pytest.mark.wider),
    ],
)
def test_all_that_trains_beside_an_adapter_comes_back_into_the_other_type(tmp_path, backend, kind):
    losses, weights, _ = run_ranks(train, 2, backend, tmp_path, kind, 0, True, deadline=40)[0]
    shutil.rmtree(tmp_path / "checkpoint-6")
    other = "fsdp1" if kind == "prompt" else OTHER_TYPE[backend]  # Trainer cannot gather a learned prompt.
    after, resumed, proof = run_ranks(train, 2, other, tmp_path, kind, 1, True, deadline=40)[0]
    assert after == losses[4:]
    assert_same_tensors(resumed, weights)
    assert proof[0] == (3 * (8 + 3) + 8 if kind == "beside" else 3) and "cannot be digested" not in proof[1]
    assert not [name for name in accel_ckpt.open_checkpoint(tmp_path).tensors() if "embed_tokens" in name]
