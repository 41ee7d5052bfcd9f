"""A job that prepares only some of what was saved loads what stock loads."""

import pytest
import torch

from accel_ckpt import CheckpointError, CheckpointManager
from tests.support import jobs
from tests.support.ranks import logged, run_ranks

TOKENS = torch.arange(14).view(2, 7)


def step(accelerator, model, *steppers):
    accelerator.backward(jobs.loss_of(model, TOKENS))
    for each in steppers:
        each.step()
    model.zero_grad()


def first_of_two(backend, root):
    accelerator = jobs.new_accelerator(backend)
    student = jobs.Job(backend, accelerator=accelerator)
    student.train(2)
    critic = jobs.Job(backend, seed=5, accelerator=accelerator)
    saved = student.weights()
    accelerator.save_state(root / "stock")
    CheckpointManager(accelerator).save_state(root / "ours")
    CheckpointManager(accelerator, models={"a": student.model, "b": critic.model}).save_state(root / "named")

    def go_on(load):
        accelerator.free_memory()
        job = jobs.Job(backend, seed=1, accelerator=accelerator)
        logged.clear()
        load()
        jobs.assert_same_tensors(job.weights(), saved)
        return job.train(2), job.scheduler.get_last_lr()

    expected = go_on(lambda: accelerator.load_state(root / "stock"))
    for name in ("stock", "ours", "named"):
        assert go_on(lambda name=name: CheckpointManager(accelerator).load_state(root / name)) == expected
        if accelerator.is_main_process:
            assert any("for which this job has no model" in line for line in logged)
            assert any(line.startswith("INFO: Proved") and "Proved 0" not in line for line in logged)
        accelerator.free_memory()
        if backend not in ("zero2", "fsdp"):  # Stock prepares no model without an optimizer there.
            held = accelerator.prepare(model := jobs.Net())
            CheckpointManager(accelerator).load_state(root / name)
            jobs.assert_same_tensors(jobs.full_weights(held if backend == "fsdp1-full" else model), saved)


@pytest.mark.parametrize(
    "backend",
    [
        pytest.param("ddp", marks=pytest.mark.wider),
        pytest.param("zero2", marks=pytest.mark.wider),
        "zero3",
        pytest.param("fsdp", marks=pytest.mark.wider),
        pytest.param("fsdp1-full", marks=pytest.mark.wider),
    ],
)
def test_the_first_of_two_models_goes_on_as_under_stock(backend, tmp_path):
    run_ranks(first_of_two, 2, backend, tmp_path, deadline=60)


def fewer_optimizers(root):
    accelerator = jobs.new_accelerator("single")

    def build(seed, count):
        accelerator.free_memory()
        torch.manual_seed(seed)
        model, other = jobs.Net(), jobs.Net()
        optimizers = [torch.optim.AdamW(part.parameters()) for part in (model.block, model.embed, other)]
        schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in optimizers]
        model, _, *steppers = accelerator.prepare(model, other, *optimizers[:count], *schedulers[: count - 1])
        return model, other, steppers

    model, other, steppers = build(0, 3)
    step(accelerator, model, *steppers)
    accelerator.save_state(root / "stock")
    CheckpointManager(accelerator).save_state(root / "ours")
    for count in (1, 2):
        results = []
        for is_ours, name in ((False, "stock"), (True, "stock"), (True, "ours")):
            model, other, steppers = build(1, count)
            (CheckpointManager(accelerator) if is_ours else accelerator).load_state(root / name)
            step(accelerator, model, *steppers)
            results.append(torch.nn.ModuleList([model, other]).state_dict())
        for result in results[1:]:
            jobs.assert_same_tensors(result, results[0])


def test_fewer_optimizers_and_schedulers(tmp_path):
    run_ranks(fewer_optimizers, 1, tmp_path, deadline=40)


def never_the_wrong_model(root):
    accelerator = jobs.new_accelerator("single")
    teacher, average = accelerator.prepare(jobs.Net().requires_grad_(False)), jobs.Net()
    student = jobs.Job("single", accelerator=accelerator)
    student.train(1)
    named = {"teacher": teacher, "student": student.model, "average": average}
    CheckpointManager(accelerator, models=named).save_state(root / "named")
    CheckpointManager(accelerator, frozen="skip").save_state(root / "skipped")
    saved = student.weights()

    accelerator.free_memory()
    job = jobs.Job("single", seed=1, accelerator=accelerator)
    before = job.weights()
    for folder, models, message in (
        ("named", {}, "holds the models"),
        ("named", {"pupil": job.model}, "holds the models"),
        ("skipped", {}, "holds the models"),
    ):
        with pytest.raises(CheckpointError, match=message):
            CheckpointManager(accelerator, models=models).load_state(root / folder)
    with pytest.raises(CheckpointError, match="holds the models"):
        CheckpointManager(accelerator).load_state(root / "named", only="weights")
    jobs.assert_same_tensors(job.weights(), before)
    (root / "named/model.safetensors").write_bytes(b"The teacher is not needed.")
    CheckpointManager(accelerator, models={"student": job.model}).load_state(root / "named")
    jobs.assert_same_tensors(job.weights(), saved)

    accelerator.free_memory()
    accelerator.prepare(jobs.Net(), jobs.Net(), jobs.Net())
    with pytest.raises(CheckpointError, match="holds the models"):  # Stock finds no file of the average.
        CheckpointManager(accelerator).load_state(root / "named")


def test_a_model_never_gets_anothers_weights_by_a_guess(tmp_path):
    run_ranks(never_the_wrong_model, 1, tmp_path, deadline=40)
