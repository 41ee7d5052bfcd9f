"""Whatever a script changes straight after an overlapped save, the checkpoint holds the state at the call."""

import gc
import multiprocessing
import os
import threading
import weakref
from unittest import mock

import pytest
import schedulefree
import torch
from accelerate import Accelerator

import accel_ckpt
from accel_ckpt import CheckpointError, CheckpointManager
from accel_ckpt.training.backends.base import innermost
from accel_ckpt.training.save import gate
from accel_ckpt.training.save.pipeline import Saver
from accel_ckpt.training.staging import buffers, overlap
from accel_ckpt.training.state import digests
from tests.support import jobs
from tests.support.jobs import Job
from tests.support.marks import needs_fsdp2_optimizer_names
from tests.support.ranks import run_ranks


class Held:
    """Keeps the writer thread from starting until the block ends, and counts the bytes that are copied late."""

    def __enter__(self):
        self.go, self.late, finish, copy = threading.Event(), 0, Saver._finish, overlap._copy

        def held(*arguments):
            assert self.go.wait(30)
            finish(*arguments)

        def counted(step):
            self.late += step.source.size
            copy(step)

        self.patches = [mock.patch.object(Saver, "_finish", held), mock.patch.object(overlap, "_copy", counted)]
        for patch in self.patches:
            patch.start()
        return self

    def __exit__(self, *_):
        self.go.set()
        for patch in self.patches:
            patch.stop()


def with_batch_norm(backend):
    model = jobs.Net(width=14)
    model.block.append(torch.nn.BatchNorm1d(7))
    return model.bfloat16() if backend.startswith("zero") else model


def local(tensor):
    return getattr(tensor, "ds_tensor", getattr(tensor, "_local_tensor", tensor))


def swap_in_an_average(job, _):
    for parameter in job.module.parameters():
        local(parameter).data.mul_(0.5)


def reset_the_moments(job, _):
    for state in innermost(job.optimizer).state.values():
        state["exp_avg"].data.zero_()


def set_a_master(job, _):
    from deepspeed.utils import safe_set_full_fp32_param

    safe_set_full_fp32_param(job.module.embed.weight, torch.ones(jobs.VOCABULARY, 14))


def set_a_moment(job, _):
    from deepspeed.utils import safe_set_full_optimizer_state

    safe_set_full_optimizer_state(job.module.embed.weight, torch.ones(jobs.VOCABULARY, 14), "exp_avg")


def run_forward(job, _):
    with torch.no_grad():
        jobs.loss_of(job.model, torch.randint(jobs.VOCABULARY, (2, 7)))


CHANGES = {
    "a step": lambda job, _: job.train(2),
    "batch statistics": run_forward,
    "an average": swap_in_an_average,
    "moments": reset_the_moments,
    "a stock load": lambda job, root: job.accelerator.load_state(root / "earlier"),
}
OF_DEEPSPEED = {"a master": set_a_master, "a moment": set_a_moment}
WITHOUT_WAIT = ("batch statistics", "an average")


def tensors_in(folder):
    checkpoint = accel_ckpt.open_checkpoint(folder)
    roles = ((role, checkpoint.tensors(role=role)) for role in ("weights", "exp_avg", "exp_avg_sq"))
    return {(role, name): tensor.numpy().tobytes() for role, tensors in roles for name, tensor in tensors.items()}


def change_everything(backend, root):
    job = Job(backend, model=with_batch_norm(backend))
    manager = CheckpointManager(job.accelerator, background="overlap", unsharded=False)
    job.train(1)
    (blocking := CheckpointManager(job.accelerator, unsharded=False)).save_state(root / "earlier")
    for name, change in (CHANGES | OF_DEEPSPEED if backend.startswith("zero") else CHANGES).items():
        job.train(1)
        blocking.save_state(root / "blocking" / name)
        with Held() as held:
            manager.save_state(root / name)
            assert not held.late
            gate.training_goes_on()  # Or a look at any file would wait for the writer, which this test holds up.
            change(job, root)
            assert not (held.late and name in WITHOUT_WAIT), name
            job.train(1)
            assert bool(held.late) == (backend != "ddp" or job.rank == 0), name
        manager.wait()
        assert tensors_in(root / name) == tensors_in(root / "blocking" / name), name
    assert {type(state["exp_avg"]).__module__ for state in innermost(job.optimizer).state.values()} <= {
        "torch",
        "torch.distributed.tensor",
    }
    manager.save_state(root / "last")
    losses = job.train(2)
    manager.wait()
    return losses


def go_on(backend, root):
    job = Job(backend, seed=1, model=with_batch_norm(backend))
    CheckpointManager(job.accelerator).load_state(root / "last")
    return job.train(2)


@pytest.mark.parametrize(
    "backend",
    [
        "zero3",
        pytest.param(
            "zero2",
            marks=[
                pytest.mark.wider,
                pytest.mark.needs("deepspeed", "0.20", "its accessor fails on this optimizer state"),
            ],
        ),
        "ddp",
        pytest.param("fsdp", marks=[pytest.mark.wider, needs_fsdp2_optimizer_names]),
    ],
)
def test_the_state_at_the_call_is_on_disk(tmp_path, backend):
    unbroken = run_ranks(change_everything, 2, backend, tmp_path, deadline=60)
    assert run_ranks(go_on, 2, backend, tmp_path) == unbroken


def average_in_float32(root):
    job = Job("zero3", config={"bf16": False})
    manager = CheckpointManager(job.accelerator, background="overlap", unsharded=False)
    job.train(1)
    CheckpointManager(job.accelerator, unsharded=False).save_state(root / "blocking")
    with Held():
        manager.save_state(root / "overlapped")
        swap_in_an_average(job, root)
    manager.wait()


def test_masters_that_the_model_runs_with_are_copied_at_once(tmp_path):
    run_ranks(average_in_float32, 2, tmp_path, deadline=40)
    assert tensors_in(tmp_path / "overlapped") == tensors_in(tmp_path / "blocking")


def schedule_free(root):
    accelerator = jobs.new_accelerator("zero2")
    model = jobs.Net()
    optimizer = schedulefree.AdamWScheduleFree([p for p in model.parameters() if p.requires_grad], lr=0.01)
    engine, _ = accelerator.prepare(model, optimizer)
    optimizer.train()
    for _ in range(3):
        accelerator.backward(jobs.loss_of(engine, torch.randint(jobs.VOCABULARY, (2, 7))))
    manager, masters = CheckpointManager(accelerator, background="overlap"), jobs.masters(engine)
    with Held() as held:
        manager.save_state(root)
        optimizer.eval()
    manager.wait()
    assert not held.late
    assert not torch.equal(jobs.masters(engine)["scale"], masters["scale"])
    saved = accel_ckpt.open_checkpoint(root)
    jobs.assert_same_tensors({name: jobs.as_torch(saved.read(name)) for name in masters}, masters)


def test_an_optimizer_that_is_not_known_is_copied_at_once(tmp_path):
    run_ranks(schedule_free, 2, tmp_path)


def through_an_earlier_view(root):
    job = Job("single")
    job.train(1)
    manager = CheckpointManager(job.accelerator, root, background="overlap")
    manager.save_state(step=1)
    manager.wait()
    view = next(iter(job.optimizer.state.values()))["exp_avg"].view(-1)
    with Held():
        manager.save_state(step=2)
        view.zero_()
    with pytest.raises(CheckpointError, match="changed through an earlier view"):
        manager.wait()
    assert [entry.name for entry in accel_ckpt.ls(root)] == ["checkpoint-1"]


def test_a_change_that_could_not_wait_fails_the_save(tmp_path):
    run_ranks(through_an_earlier_view, 1, tmp_path)


def save_in_inference_mode(root):
    """With several threads, torch makes the copies, as it does from a GPU."""
    torch.set_num_threads(2)
    job = Job("single", optimizer=("AdamW", {"amsgrad": True}))
    manager = CheckpointManager(job.accelerator, background="overlap", unsharded=False)
    job.train(1)
    CheckpointManager(job.accelerator, unsharded=False).save_state(root / "blocking")
    with torch.inference_mode():
        manager.save_state(root / "within")
    manager.save_state(root / "after")
    manager.wait()


def test_a_save_may_come_in_inference_mode(tmp_path):
    run_ranks(save_in_inference_mode, 1, tmp_path, deadline=40)
    assert tensors_in(tmp_path / "within") == tensors_in(tmp_path / "after") == tensors_in(tmp_path / "blocking")


def fork_during_the_copy(folder):
    job, copy, is_copying, has_forked = Job("single"), overlap._copy, threading.Event(), threading.Event()
    manager = CheckpointManager(job.accelerator, background="overlap", unsharded=False)
    job.train(1)

    def held(*arguments):
        is_copying.set()
        assert has_forked.wait(20)
        copy(*arguments)

    with mock.patch.object(overlap, "_copy", held):
        manager.save_state(folder)
        assert is_copying.wait(20)
        (child := multiprocessing.Process(target=reset_the_moments, args=(job, None))).start()
        has_forked.set()
        manager.wait()
    child.join(10)
    return child.exitcode


def test_a_process_that_is_forked_during_the_copy_does_not_wait_for_it(tmp_path):
    assert run_ranks(fork_during_the_copy, 1, tmp_path, deadline=40) == [0]


def first_save(backend, folder):
    job = Job(backend, model={"width": 64})
    mock.patch.object(buffers, "_SPARE", 8000 + 64 * 65 * 4).start()  # The random states, and what is frozen.
    manager = CheckpointManager(job.accelerator, background=True)
    job.train(1)
    if not manager._core.saver._snapshots.buffers.blocks:  # Under DDP, this rank saves none of the model.
        manager.save_state(folder)
        return manager.wait()
    with mock.patch.object(buffers, "new_block", side_effect=buffers.new_block) as allocated:
        manager.save_state(folder)
        manager.wait()
    assert not allocated.called
    [block] = manager._core.saver._snapshots.buffers.blocks
    return block.used


@pytest.mark.parametrize(
    "backend",
    [pytest.param("zero3", marks=pytest.mark.wider), "zero2", pytest.param("ddp", marks=pytest.mark.wider), "fsdp"],
)
def test_the_first_save_finds_its_buffers(tmp_path, backend):
    assert run_ranks(first_save, 2, backend, tmp_path)[0] > 40_000


def drop_the_manager(root):
    job = Job("single")
    job.train(1)
    with CheckpointManager(job.accelerator, root, background=True) as manager:
        manager.save_state()
    kept = weakref.ref(manager._core.saver._snapshots.buffers)
    del manager
    gc.collect()
    return kept() is None


def test_a_dropped_manager_gives_its_buffers_back(tmp_path):
    assert run_ranks(drop_the_manager, 1, tmp_path, deadline=40) == [True]


def skip_a_base(backend, root):
    job = Job(backend, kind="lora")
    manager = CheckpointManager(job.accelerator, background=True, frozen="skip")
    base = [local(p).data for name, p in job.module.named_parameters() if "base_layer" in name]
    pristine, here, measure = [tensor.clone() for tensor in base], [], digests.measure

    def counted(span):
        here.append(span.count * (threading.current_thread() is threading.main_thread()))
        return measure(span)

    def restore():
        for tensor, values in zip(base, pristine, strict=True):
            tensor.copy_(values)

    job.train(1)
    with mock.patch.object(digests, "measure", counted):
        manager.save_state(root / "plain")
        manager.wait()
        with Held():
            manager.save_state(root / "merged afterwards")
            torch._foreach_add_(base, 1)
        manager.wait()
    assert not any(here)
    assert here or job.rank
    with Held():
        manager.save_state(root / "merged before")
        restore()
    manager.wait()
    base[0].view(-1)[1] += 1
    manager.save_state(root / "one value changed")
    manager.wait()
    restore()
    for name in ("plain", "merged afterwards"):
        manager.load_state(root / name)
    for name in ("merged before", "one value changed"):
        with pytest.raises(CheckpointError, match=r"this job has others: .*base_layer"):
            manager.load_state(root / name)


@pytest.mark.parametrize("backend", ["zero3", pytest.param("ddp", marks=pytest.mark.wider)])
def test_a_base_is_digested_beside_training_as_it_was_at_the_call(tmp_path, backend):
    run_ranks(skip_a_base, 2, backend, tmp_path)


def fused_on_a_gpu(folder):
    del os.environ["LOCAL_RANK"]
    job = Job("", accelerator=Accelerator(), optimizer=("AdamW", {"fused": True}))
    batch = torch.randint(jobs.VOCABULARY, (2, 7), device="cuda")
    manager = CheckpointManager(job.accelerator, background="overlap")
    job.step(batch)
    manager.save_state(folder)
    expected = job.step(batch), job.step(batch)
    manager.load_state(folder)
    assert (job.step(batch), job.step(batch)) == expected


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_an_overlapped_save_from_a_gpu_resumes(tmp_path):
    run_ranks(fused_on_a_gpu, 1, tmp_path)
