"""An adapter that is loaded under another name than it was saved with."""

import peft
import pytest
import torch

from accel_ckpt import CheckpointManager
from tests.support import jobs
from tests.support.marks import needs_trainer_on_cpu_ranks
from tests.support.ranks import RanksFailed, logged, run_ranks
from tests.support.trainers import new_trainer


def lora(name, seed=0):
    torch.manual_seed(0)
    base = jobs.tiny_transformer("llama")
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], modules_to_save=["norm"], task_type="CAUSAL_LM")
    return peft.get_peft_model(base, config, adapter_name=name)


def train(backend, root, name, seed=0, resume=None, **options):
    jobs.new_model = lambda _: lora(name, seed)
    trainer = new_trainer(backend, root, max_steps=4, save_steps=2, **options)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return trainer.losses, list(logged)


@pytest.mark.parametrize(
    ("backend", "saved_as", "is_stocks"),
    [
        ("single", "default", True),
        pytest.param("single", "default", False, marks=pytest.mark.wider),
        ("single", "first", False),
        pytest.param("zero2", "default", True, marks=pytest.mark.wider),
        pytest.param("zero3", "default", False, marks=pytest.mark.wider),
        pytest.param("fsdp", "default", False, marks=[pytest.mark.wider, needs_trainer_on_cpu_ranks]),
    ],
)
def test_trainer_resumes_with_the_unbroken_runs_losses(backend, saved_as, is_stocks, tmp_path):
    def run(*arguments, **options):
        return run_ranks(train, 1 if backend == "single" else 2, backend, *arguments, deadline=40, **options)[0]

    unbroken, _ = run(tmp_path / "a", saved_as, callback=None if is_stocks else ())
    losses, log = run(tmp_path / "b", "other", 1, tmp_path / "a/checkpoint-2")
    assert losses == unbroken[2:]
    assert not any("are not as they were saved" in line for line in log)
    if not is_stocks:
        assert not any("no record of" in line or "no name for" in line for line in log), log
    if backend == "single" and saved_as == "default":
        assert run(tmp_path / "c", "other", 1, tmp_path / "a/checkpoint-2", callback=None)[0] == losses


def test_a_stock_trainers_named_adapter_resumes_under_that_name_alone(tmp_path):
    def run(*arguments, **options):
        return run_ranks(train, 1, "single", *arguments, deadline=40, **options)[0][0]

    unbroken, folder = run(tmp_path / "a", "first", callback=None), tmp_path / "a/checkpoint-2"
    assert run(tmp_path / "b", "first", 1, folder) == unbroken[2:]
    with pytest.raises(RanksFailed, match="holds the adapters first"):  # Stock goes on with an adapter that is new.
        run(tmp_path / "c", "default", 1, folder)


def with_manager(backend, root):
    accelerator = jobs.new_accelerator(backend)

    def save_hook(models, weights, folder):
        if weights:
            weights.pop()
            accelerator.unwrap_model(models[0]).save_pretrained(folder, is_main_process=accelerator.is_main_process)

    def load_hook(models, folder):
        if models:
            state = peft.load_peft_weights(folder)
            peft.set_peft_model_state_dict(accelerator.unwrap_model(models.pop()), state, "other")

    accelerator.register_save_state_pre_hook(save_hook)
    accelerator.register_load_state_pre_hook(load_hook)
    job = jobs.Job(backend, model=lora("default"), accelerator=accelerator)
    job.train(2)
    accelerator.save_state(root / "stock")
    CheckpointManager(accelerator).save_state(root / "ours")
    unbroken, options = job.train(2), {} if backend == "ddp" else {"load_module_strict": False}
    for is_ours, name in ((False, "stock"), (True, "stock"), (True, "ours")):
        accelerator.free_memory()
        job = jobs.Job(backend, model=lora("other", 1), accelerator=accelerator)
        (CheckpointManager(accelerator) if is_ours else accelerator).load_state(root / name, **options)
        assert job.train(2) == unbroken, (is_ours, name)


@pytest.mark.parametrize("backend", ["ddp", pytest.param("zero3", marks=pytest.mark.wider)])
def test_the_manager_resumes_where_stock_does(backend, tmp_path):
    run_ranks(with_manager, 2, backend, tmp_path, deadline=40)


def beside_a_new_adapter(root):
    accelerator = jobs.new_accelerator("single")
    job = jobs.Job("single", model=lora("default"), accelerator=accelerator)
    job.train(2)
    folder, saved = CheckpointManager(accelerator).save_state(root), job.weights()

    def loaded(load, **options):
        accelerator.free_memory()
        job = jobs.Job("single", model=lora("other", 1), accelerator=accelerator)
        load(folder, **options)
        return job.weights()

    load = CheckpointManager(accelerator).load_state
    expected = loaded(accelerator.load_state, strict=False)
    jobs.assert_same_tensors(loaded(load, strict=False), expected)
    jobs.assert_same_tensors(loaded(load, strict=False, only="weights"), expected)
    jobs.assert_same_tensors(loaded(load, only="weights"), {n.replace("default", "other"): t for n, t in saved.items()})


def test_without_strictness_an_adapter_of_another_name_stays_new_as_under_stock(tmp_path):
    run_ranks(beside_a_new_adapter, 1, tmp_path, deadline=40)
