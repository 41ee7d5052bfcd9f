"""A save holds all the live state: what the libraries leave out is added, and what cannot be added fails the save."""

from unittest import mock

import pytest
import torch
from torch import nn

import accel_ckpt
from accel_ckpt import CheckpointError, CheckpointManager
from tests.support import jobs
from tests.support.ranks import logged, run_ranks


def forgetful(job, backend):
    """Makes the library's own state dict leave something out that no other file can hold."""
    if backend == "fsdp":
        whole = nn.Module.state_dict

        def without_a_weight(*given, **options):
            state = whole(*given, **options)
            state.pop("block.0.weight", None)
            return state

        return mock.patch.object(nn.Module, "state_dict", without_a_weight)
    real = torch.optim.Optimizer.state_dict

    def without_squares(self):
        state = real(self)
        state["state"] = {
            k: {s: v for s, v in slots.items() if s != "exp_avg_sq"} for k, slots in state["state"].items()
        }
        return state

    return mock.patch.object(torch.optim.Optimizer, "state_dict", without_squares)


def save_with_a_gap(backend, root, background):
    job = jobs.Job(backend)
    manager = CheckpointManager(job.accelerator, root, keep_last=1, background=background)
    job.train(1)
    manager.save_state()
    job.train(1)
    with forgetful(job, backend), pytest.raises(CheckpointError) as error:
        manager.save_state()
        manager.wait()
    return str(error.value)


@pytest.mark.parametrize(
    ("backend", "background", "named"),
    [
        pytest.param("zero2", False, "exp_avg_sq of ", marks=pytest.mark.wider),
        ("zero3", True, "exp_avg_sq of "),
        ("fsdp", False, "weight block.0.weight"),
    ],
)
def test_a_save_with_a_gap_fails_names_it_and_prunes_nothing(tmp_path, backend, background, named):
    first, second = run_ranks(save_with_a_gap, 2, backend, tmp_path, background)
    assert first == second
    assert f"would not hold the {named}" in first
    assert [(entry.name, entry.state) for entry in accel_ckpt.ls(tmp_path)] == [("checkpoint-1", "complete")]


class Secretive(jobs.Net):
    """Its state dict leaves out a trained layer and a buffer."""

    def state_dict(self, *arguments, **options):
        state = super().state_dict(*arguments, **options)
        for name in [name for name in state if "block.3" in name or name.endswith("seen")]:
            del state[name]
        return state


def leave_out(folder, is_resuming, background):
    accelerator = jobs.new_accelerator("ddp")
    jobs.seed_everything(is_resuming)
    net, temperature = Secretive(), nn.Parameter(torch.rand(1) + 1)
    model, optimizer = accelerator.prepare(net, torch.optim.AdamW([*net.block.parameters(), temperature], lr=0.1))
    manager = CheckpointManager(accelerator, background=background)

    def train():
        (model(torch.ones(1, 2).long()) / temperature).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        return {
            name: t.detach().clone() for name, t in [*net.named_parameters(), ("seen", net.seen), ("t", temperature)]
        }

    if is_resuming:
        manager.load_state(folder)
    else:
        train()
        manager.save_state(folder)
    state = train()
    manager.wait()
    return state, logged


@pytest.mark.parametrize("background", [False, pytest.param(True, marks=pytest.mark.wider)])
def test_what_no_state_dict_holds_is_saved_beside_it(tmp_path, background):
    (unbroken, _), _ = run_ranks(leave_out, 2, tmp_path, False, background)
    (resumed, log), _ = run_ranks(leave_out, 2, tmp_path, True, background)
    jobs.assert_same_tensors(resumed, unbroken)
    assert any("Proved 20 tensors" in line and "Not compared" not in line for line in log), log


def hooks_take_over(folder, is_resuming):
    job = jobs.Job("single", seed=is_resuming)

    def save(models, weights, output):
        torch.save({name: tensor.half() for name, tensor in weights.pop().items() if "block" in name}, f"{output}/own")

    def load(models, source):
        models.pop().load_state_dict(torch.load(f"{source}/own"), strict=False)

    job.accelerator.register_save_state_pre_hook(save)
    job.accelerator.register_load_state_pre_hook(load)
    manager = CheckpointManager(job.accelerator, unsharded=False)
    manager.load_state(folder) if is_resuming else (job.train(1), manager.save_state(folder))
    return logged


def test_what_a_hook_takes_over_is_recorded_as_the_hooks(tmp_path):
    run_ranks(hooks_take_over, 1, tmp_path, False)
    assert not (tmp_path / "run_state/rest.pt").exists()
    ((line,),) = run_ranks(hooks_take_over, 1, tmp_path, True)
    assert "Proved 12 tensors" in line
    assert line.endswith("Not compared: 9 that your own code saves and loads.")
