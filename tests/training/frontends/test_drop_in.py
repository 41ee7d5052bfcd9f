"""save_state and load_state on every backend, against an unbroken run and against the stock tools."""

import subprocess
import sys
from importlib.metadata import version

import pytest
import safetensors.torch
import torch
from accelerate.utils import DummyOptim, DummyScheduler, ProjectConfiguration

from accel_ckpt import CheckpointError, CheckpointManager
from tests.support import jobs
from tests.support.files import manifest_of, tree
from tests.support.jobs import Job, assert_same_tensors
from tests.support.marks import needs_fsdp2_full_state, needs_fsdp2_optimizer_load
from tests.support.ranks import logged, run_ranks

OFFLOAD = {"zero": {"offload_optimizer": {"device": "cpu"}}}
DROPOUT = {"dropout": 0.2}


def tools(job, which):
    return job.accelerator if which == "stock" else CheckpointManager(job.accelerator)


def save_and_train_on(backend, folder, which="ours", config=None):
    job = Job(backend, model=DROPOUT, config=config)
    job.train(3)
    assert tools(job, which).save_state(folder) == folder
    job.accelerator.wait_for_everyone()
    return job.weights(), job.train(3)


def load_and_train_on(backend, folder, which="ours", config=None):
    job = Job(backend, seed=1, model=DROPOUT, config=config)
    assert tools(job, which).load_state(folder) is None
    return job.weights(), job.train(3)


def assert_same_runs(resumed, unbroken):
    for (weights, losses), (expected_weights, expected_losses) in zip(resumed, unbroken, strict=True):
        assert_same_tensors(weights, expected_weights)
        assert losses == expected_losses


@pytest.mark.parametrize(
    ("backend", "world", "config"),
    [
        pytest.param("single", 1, None, marks=pytest.mark.wider),
        ("ddp", 2, None),
        pytest.param("fsdp", 2, None, marks=needs_fsdp2_optimizer_load),
        pytest.param(
            "fsdp-full", 2, None, marks=[pytest.mark.wider, needs_fsdp2_full_state, needs_fsdp2_optimizer_load]
        ),
        pytest.param("zero0", 2, None, marks=pytest.mark.wider),
        pytest.param("zero0", 2, {"bf16": False}, marks=pytest.mark.wider),
        pytest.param("zero1", 3, None, marks=pytest.mark.wider),
        pytest.param("zero1", 2, {"data_types": {"grad_accum_dtype": "fp32"}}, marks=pytest.mark.wider),
        pytest.param("zero2", 3, None, marks=pytest.mark.wider),
        pytest.param("zero2", 2, OFFLOAD, marks=pytest.mark.wider),
        pytest.param("zero3", 1, None, marks=pytest.mark.wider),
        ("zero3", 3, {"zero": {"sub_group_size": 100}}),
        pytest.param(
            "zero3", 2, {"zero": {**OFFLOAD["zero"], "offload_param": {"device": "cpu"}}}, marks=pytest.mark.wider
        ),
    ],
)
def test_we_and_stock_resume_from_our_checkpoint(tmp_path, backend, world, config):
    folder = tmp_path / "step 3 [é]"
    unbroken = run_ranks(save_and_train_on, world, backend, folder, config=config)
    assert_same_runs(run_ranks(load_and_train_on, world, backend, folder, config=config), unbroken)
    (tmp_path / "link").symlink_to(folder)  # Stock DeepSpeed cannot load from a path with brackets.
    assert_same_runs(run_ranks(load_and_train_on, world, backend, tmp_path / "link", "stock", config), unbroken)
    assert_same_tensors(safetensors.torch.load_file(folder / "unsharded/model/model.safetensors"), unbroken[0][0])
    manifest = manifest_of(folder)
    assert (manifest["format_version"], manifest["step"], manifest["world_size"]) == (1, 3, world)
    assert manifest["versions"]["torch"] == version("torch")
    ours = {name: len(data) for name, data in tree(folder).items() if not name.startswith(("accel_ckpt", "unsharded"))}
    assert {name: record["size"] for name, record in manifest["files"].items()} == ours


@pytest.mark.parametrize(
    "backend",
    [
        pytest.param("ddp", marks=pytest.mark.wider),
        "fsdp",
        pytest.param("fsdp-full", marks=[pytest.mark.wider, needs_fsdp2_full_state]),
        pytest.param("zero0", marks=pytest.mark.wider),
        pytest.param("zero2", marks=pytest.mark.wider),
        "zero3",
    ],
)
def test_we_resume_from_a_stock_checkpoint(tmp_path, backend):
    unbroken = run_ranks(save_and_train_on, 2, backend, tmp_path, "stock")
    assert_same_runs(run_ranks(load_and_train_on, 2, backend, tmp_path), unbroken)


def save_masters(folder):
    job = Job("zero3")
    job.train(2)
    CheckpointManager(job.accelerator, unsharded="fp32").save_state(folder)
    return jobs.masters(job.model)


def test_zero_to_fp32_and_the_float32_copy_give_the_masters(tmp_path):
    masters = run_ranks(save_masters, 2, tmp_path)[0]
    subprocess.run([sys.executable, tmp_path / "zero_to_fp32.py", tmp_path, tmp_path / "out"], check=True, timeout=120)
    stock = torch.load(tmp_path / "out/pytorch_model.bin")
    ours = safetensors.torch.load_file(tmp_path / "unsharded/model/model.safetensors")
    for weights in (stock, ours):
        assert_same_tensors({name: weights[name] for name in masters}, masters)
    assert (ours["seen"].dtype, ours["tower.weight"].dtype) == (torch.int64, torch.float32)


def job_from_the_config(folder, seed):
    import deepspeed

    config = {
        "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 10}},
    }
    job = Job.__new__(Job)
    job.accelerator = jobs.new_accelerator("zero3", config)
    torch.manual_seed(seed)
    with deepspeed.zero.Init(config_dict_or_path=jobs.deepspeed_config(3)):
        job.module = jobs.Net()
    optimizer = DummyOptim([p for p in job.module.parameters() if p.requires_grad])
    job.model, job.optimizer, job.scheduler = job.accelerator.prepare(job.module, optimizer, DummyScheduler(optimizer))
    manager = CheckpointManager(job.accelerator)
    if seed:
        manager.load_state(folder)
    else:
        job.train(3)
        manager.save_state(folder)
    return job.weights(), job.train(3)


def test_dummy_optimizer_and_scheduler_with_zero_init(tmp_path):
    unbroken = run_ranks(job_from_the_config, 2, tmp_path, 0)
    assert_same_runs(run_ranks(job_from_the_config, 2, tmp_path, 1), unbroken)
    assert manifest_of(tmp_path)["models"][0]["trained"]


def with_a_parameter_outside_the_optimizer(folder, seed):
    job = Job.__new__(Job)
    job.accelerator = jobs.new_accelerator("zero3")
    torch.manual_seed(seed)
    job.module = jobs.Net()
    job.module.spare = torch.nn.Linear(5, 3)
    optimizer = torch.optim.SGD(job.module.block.parameters(), lr=0.1)
    job.model, job.optimizer = job.accelerator.prepare(job.module, optimizer)
    manager = CheckpointManager(job.accelerator)
    (manager.load_state if seed else manager.save_state)(folder)
    return job.weights()


def test_a_trainable_parameter_outside_the_optimizer_is_not_lost(tmp_path):
    saved = run_ranks(with_a_parameter_outside_the_optimizer, 2, tmp_path, 0)[0]
    assert_same_tensors(run_ranks(with_a_parameter_outside_the_optimizer, 2, tmp_path, 1)[0], saved)
    assert_same_tensors(safetensors.torch.load_file(tmp_path / "unsharded/model/model.safetensors"), saved)


class Tally:
    def __init__(self, count):
        self.count = count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def hooks_and_registered_objects(backend, folder):
    job = Job(backend)
    tally, seen = Tally(7), []

    def save_hook(models, weights, output_dir):
        seen.append((len(models), len(weights)))
        if job.rank == 0:
            torch.save(weights.pop() if weights else {}, f"{output_dir}/hooked.pt")
        weights.clear()

    def load_hook(models, input_dir):
        state = torch.load(f"{input_dir}/hooked.pt")
        seen.append(len(models))
        if models:
            models.pop().load_state_dict(state)

    job.accelerator.register_for_checkpointing(tally)
    job.accelerator.register_save_state_pre_hook(save_hook)
    job.accelerator.register_load_state_pre_hook(load_hook)
    manager = CheckpointManager(job.accelerator)
    manager.save_state(folder)
    saved, tally.count = job.weights(), 0
    job.train(1)
    manager.load_state(folder)
    assert_same_tensors(job.weights(), saved)
    job.accelerator.register_for_checkpointing(Tally(1))
    with pytest.raises(CheckpointError, match="holds 1 registered objects, but this job has 2"):
        manager.load_state(folder)
    return tally.count, seen


@pytest.mark.parametrize(
    ("backend", "seen"), [pytest.param("ddp", [(1, 1), 1], marks=pytest.mark.wider), ("zero3", [(1, 0), 0])]
)
def test_hooks_run_and_their_files_belong_to_the_checkpoint(tmp_path, backend, seen):
    assert run_ranks(hooks_and_registered_objects, 2, backend, tmp_path) == [(7, seen)] * 2
    assert "hooked.pt" in manifest_of(tmp_path)["files"]
    assert not (tmp_path / "model.safetensors").exists()


def automatic_naming(project, resume, saves, limit=2):
    config = ProjectConfiguration(project_dir=str(project), automatic_checkpoint_naming=True, total_limit=limit)
    job = Job("zero2", seed=resume, project_config=config)
    manager = CheckpointManager(job.accelerator)
    if resume:
        manager.load_state()
    names = []
    for _ in range(saves):
        job.train(1)
        names.append(manager.save_state("ignored, as by Accelerate").name)
    return names, job.model.global_steps


def test_automatic_naming_goes_on_after_a_resume(tmp_path):
    assert run_ranks(automatic_naming, 2, tmp_path, False, 3)[0] == ([f"checkpoint_{n}" for n in range(3)], 3)
    assert run_ranks(automatic_naming, 2, tmp_path, True, 1) == [(["checkpoint_3"], 4)] * 2
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["checkpoint_2", "checkpoint_3"]


def failing_save_at_the_limit(project):
    config = ProjectConfiguration(project_dir=str(project), automatic_checkpoint_naming=True, total_limit=1)
    job = Job("single", project_config=config)
    manager = CheckpointManager(job.accelerator)
    manager.save_state()
    job.accelerator.register_save_state_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(CheckpointError, match="ZeroDivisionError") as caught:
        manager.save_state()
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    manager.load_state()
    config.iteration = 0
    with pytest.raises(ValueError, match="already exists"):
        manager.save_state()


def test_old_checkpoints_go_only_after_the_new_one_is_committed(tmp_path):
    run_ranks(failing_save_at_the_limit, 1, tmp_path)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["checkpoint_0"]


def skip_by_hand(folder, resume):
    job = Job("zero2", seed=resume)
    data = torch.randint(jobs.VOCABULARY, (24, 7), generator=torch.Generator().manual_seed(0))
    loader = job.accelerator.prepare(torch.utils.data.DataLoader(data, batch_size=2))
    manager = CheckpointManager(job.accelerator)
    if resume:
        manager.load_state(folder)
        return [job.step(batch) for batch in job.accelerator.skip_first_batches(loader, 2)]
    losses = []
    for batch in loader:
        losses.append(job.step(batch))
        if len(losses) == 2:
            manager.save_state(folder)
    return losses[2:]


def test_skipping_batches_by_hand_still_works(tmp_path):
    unbroken = run_ranks(skip_by_hand, 2, tmp_path, False)
    assert len(unbroken[0]) == 4
    assert run_ranks(skip_by_hand, 2, tmp_path, True) == unbroken


def two_plain_models(folder, order, seed):
    accelerator = jobs.new_accelerator("ddp")
    pair = {name: Job("ddp", seed=seed + len(name), accelerator=accelerator) for name in order}
    manager = CheckpointManager(accelerator, models={name: job.model for name, job in pair.items()})
    if seed:
        manager.load_state(folder)
    else:
        pair["actor"].train(1), pair["critic"].train(3)
        manager.save_state(folder, safe_serialization=False)
    return pair["actor"].train(2), pair["critic"].train(2)


def test_models_optimizers_and_schedulers_are_matched_by_name(tmp_path):
    unbroken = run_ranks(two_plain_models, 2, tmp_path, ["actor", "critic"], 0)
    assert run_ranks(two_plain_models, 2, tmp_path, ["critic", "actor"], 10) == unbroken


def steps_without_a_counter_in_the_state(folder, resume):
    job = Job("single", optimizer=("SGD", {}), accumulate=2)
    manager = CheckpointManager(job.accelerator)
    if resume:
        manager.load_state(folder)
    job.train(6)
    manager.save_state(folder, metrics={"loss": torch.tensor(0.5), "diverged": float("nan")})
    return logged


def test_the_manifest_counts_optimizer_steps(tmp_path):
    run_ranks(steps_without_a_counter_in_the_state, 1, tmp_path, False)
    (log,) = run_ranks(steps_without_a_counter_in_the_state, 1, tmp_path, True)
    assert manifest_of(tmp_path)["step"] == 6
    assert manifest_of(tmp_path)["metrics"] == {"loss": 0.5, "diverged": "NaN"}
    assert len(log) == 2
    assert log[0].startswith("INFO: Proved ")
    assert log[1].startswith("INFO: Saved step 6: ")
    assert log[1].endswith(str(tmp_path))
