"""The libraries' loaders are sabotaged, and the proof after the load must catch each fault."""

import re
import shutil
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from accel_ckpt import CheckpointError, CheckpointManager
from tests.support import jobs
from tests.support.marks import needs_fsdp2_full_state, needs_fsdp2_optimizer_names, needs_trainer_on_cpu_ranks
from tests.support.ranks import logged, run_ranks
from tests.support.trainers import new_trainer


def world_of(backend):
    return 1 if backend == "single" else 2


def local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def inner(optimizer):
    return inner(optimizer.optimizer) if hasattr(optimizer, "optimizer") else optimizer


@contextmanager
def after(owner, method, harm):
    """Lets the library's own `method` run, and then `harm` what it has loaded."""
    real = getattr(owner, method)

    def sabotaged(self, *arguments, **options):
        result = real(self, *arguments, **options)
        with torch.no_grad():
            harm(self)
        return result

    with mock.patch.object(owner, method, sabotaged):
        yield


def largest_state(optimizer):
    return max((s for s in optimizer.state.values() if "exp_avg" in s), key=lambda s: local(s["exp_avg"]).numel())


def drop_a_slot(_):
    return after(torch.optim.Optimizer, "load_state_dict", lambda o: o.state and largest_state(o).pop("exp_avg_sq"))


def restart_the_count(_):
    return after(torch.optim.Optimizer, "load_state_dict", lambda o: [s["step"].zero_() for s in o.state.values()])


def stale_partition(_):
    """The last rank keeps moments that are not the checkpoint's."""
    is_last = not dist.is_initialized() or dist.get_rank() == dist.get_world_size() - 1

    def harm(optimizer):
        if is_last and optimizer.state:
            local(largest_state(optimizer)["exp_avg"]).mul_(0.9)

    return after(torch.optim.Optimizer, "load_state_dict", harm)


def swap_two_ranks(_):
    def harm(optimizer):
        for state in optimizer.state.values():
            dist.all_gather_object(both := [None, None], (own := local(state["exp_avg"]).view(-1)).clone())
            shared = min(map(len, both))
            own[:shared] = both[1 - dist.get_rank()][:shared]

    return after(torch.optim.Optimizer, "load_state_dict", harm)


@contextmanager
def skip_a_layer(job):
    """Every loader leaves the layer as this job had made it."""
    if hasattr(job.model, "load_checkpoint"):
        weight = job.module.block[0].weight
        kept = getattr(weight, "ds_tensor", weight).detach().clone()
        with after(type(job.model), "load_checkpoint", lambda _: getattr(weight, "ds_tensor", weight).copy_(kept)):
            yield
        return
    real = torch.nn.Module._load_from_state_dict

    def skipping(self, state, prefix, *rest):
        if not prefix.replace("_fsdp_wrapped_module.", "").endswith("block.0."):
            real(self, state, prefix, *rest)

    kept = [(parameter, local(parameter.detach()).clone()) for parameter in job.module.block[0].parameters()]

    def put_back(_):  # DCP has read into the live shards already.
        for parameter, value in kept:
            local(parameter).copy_(value)

    patch = mock.patch.object(torch.nn.Module, "_load_from_state_dict", skipping)
    with patch, after(torch.nn.Module, "load_state_dict", put_back):
        yield


SABOTAGE = {
    skip_a_layer: r"weight block\.0\.weight in 'model'",
    drop_a_slot: r"exp_avg_sq of \S+ in 'model'",
    restart_the_count: r"step of \S+ in 'model'",
    stale_partition: r"exp_avg of \S+ in 'model'",
    swap_two_ranks: r"exp_avg of \S+ in 'model'",
}


def save_both(backend, folder):
    job = jobs.Job(backend)
    job.train(2)
    CheckpointManager(job.accelerator).save_state(folder / "ours")
    job.accelerator.save_state(folder / "stock")


def load_with_each_sabotage(backend, folder):
    job, caught = jobs.Job(backend, seed=1), {}
    manager = CheckpointManager(job.accelerator)
    for kind in ("ours", "stock"):
        for sabotage in SABOTAGE:
            if sabotage is not swap_two_ranks or backend not in ("single", "ddp"):  # There all ranks have the same.
                job.train(1)
                with sabotage(job), pytest.raises(CheckpointError) as error:
                    manager.load_state(folder / kind)
                caught[kind, sabotage] = str(error.value)
                inner(job.optimizer).state.clear()
                manager.load_state(folder / kind)
    return caught, logged


@pytest.mark.parametrize(
    "backend",
    [
        pytest.param("single", marks=pytest.mark.wider),
        pytest.param("ddp", marks=pytest.mark.wider),
        pytest.param("zero2", marks=pytest.mark.wider),
        "zero3",
        pytest.param("fsdp", marks=needs_fsdp2_optimizer_names),
        pytest.param("fsdp-full", marks=[pytest.mark.wider, needs_fsdp2_full_state]),
        pytest.param("fsdp1", marks=pytest.mark.wider),
        pytest.param("fsdp1-full", marks=pytest.mark.wider),
    ],
)
def test_each_sabotage_is_caught_on_all_ranks_and_a_sound_load_never_is(tmp_path, backend):
    run_ranks(save_both, world_of(backend), backend, tmp_path)
    ranks = run_ranks(load_with_each_sabotage, world_of(backend), backend, tmp_path)
    caught, log = ranks[0]
    assert all(other == caught for other, _ in ranks)
    for (kind, sabotage), message in caught.items():
        assert re.search(f"These differ: .*{SABOTAGE[sabotage]}", message), (kind, sabotage.__name__, message)
    proofs = [line for line in log if "Proved" in line]
    assert len(proofs) == len(caught) >= 8
    assert all(int(re.search(r"Proved (\d+) tensors", line)[1]) >= 20 for line in proofs), proofs
    assert not [line for line in log if line.startswith("WARNING") or ("Not compared" in line and "digests" in line)]


def reshard(backend, folder, is_sabotaged):
    job = jobs.Job(backend, seed=1)
    manager = CheckpointManager(job.accelerator)
    if is_sabotaged:
        with stale_partition(job), pytest.raises(CheckpointError, match=r"These differ: exp_avg of"):
            manager.load_state(folder)
    manager.load_state(folder)
    return logged


@pytest.mark.parametrize(
    ("backend", "world", "passed_over"), [("zero2", 3, False), pytest.param("single", 1, True, marks=pytest.mark.wider)]
)
def test_the_proof_holds_on_other_ranks_and_stages(tmp_path, backend, world, passed_over):
    run_ranks(save_both, 2, "zero3", tmp_path)
    (line,) = (line for line in run_ranks(reshard, world, backend, tmp_path / "ours", True)[0] if "Proved" in line)
    assert int(re.search(r"Proved (\d+) tensors", line)[1]) >= 19
    assert ("Not compared: 2 in another dtype" in line) == passed_over  # The frozen layer, saved in bfloat16.


def resume_trainer(backend, root, is_sabotaged):
    trainer = new_trainer(backend, root, seed=1, max_steps=5)
    if not is_sabotaged:
        return trainer.train(resume_from_checkpoint=True).global_step
    with stale_partition(None), pytest.raises(CheckpointError, match="These differ: exp_avg of"):
        trainer.train(resume_from_checkpoint=True)
    return trainer.losses


def first_steps(backend, root):
    new_trainer(backend, root, max_steps=4).train()


@pytest.mark.parametrize(
    "backend",
    [
        pytest.param("ddp", marks=[pytest.mark.wider, needs_trainer_on_cpu_ranks]),
        "zero3",
        pytest.param("fsdp", marks=[pytest.mark.wider, needs_trainer_on_cpu_ranks]),
    ],
)
def test_under_trainer_no_step_follows_a_faulty_load(tmp_path, backend):
    run_ranks(first_steps, 2, backend, tmp_path)
    assert run_ranks(resume_trainer, 2, backend, tmp_path, True) == [[], []]
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-4"]


def load_what_may_differ(folder):
    def proof_line(job, **options):
        CheckpointManager(job.accelerator).load_state(folder / "ours", **options)
        job.accelerator.free_memory()
        return [line for line in logged if "Proved" in line][-1]

    first = jobs.Job("single", seed=1)
    lines = {"same": proof_line(first)}
    lines["dtype"] = proof_line(jobs.Job("single", model=jobs.Net().bfloat16(), accelerator=first.accelerator))
    wider = jobs.Net()
    wider.register_buffer("new", torch.ones(2))
    del wider.seen
    lines["lenient"] = proof_line(jobs.Job("single", model=wider, accelerator=first.accelerator), strict=False)
    first.accelerator.prepare(jobs.Net())
    lines["evaluation"] = proof_line(first)
    return lines


def test_what_may_rightly_differ_is_counted(tmp_path):
    run_ranks(save_both, 1, "single", tmp_path)
    shutil.rmtree(tmp_path / "stock")
    (lines,) = run_ranks(load_what_may_differ, 1, tmp_path)
    assert lines["same"].startswith("INFO: Proved 21 tensors and ")
    assert "Not compared" not in lines["same"]
    assert lines["dtype"].endswith("Not compared: 20 in another dtype.")
    assert "1 that the checkpoint has no record of, 1 that this job's model has no name for" in lines["lenient"]
    assert re.search(r"Proved 9 tensors.*Not compared: \d+ that this load leaves out", lines["evaluation"])
