"""Our folders hold every file that stock's do, and the manager takes and leaves what stock does."""

import subprocess
import sys
from unittest import mock

import pytest
import torch
from accelerate import DataLoaderConfiguration
from accelerate.data_loader import SeedableRandomSampler
from accelerate.utils import ProjectConfiguration
from torch.utils.data import DataLoader, IterableDataset

from accel_ckpt import CheckpointError, CheckpointManager
from accel_ckpt.store.locks import WriterLock
from accel_ckpt.versions import mend_stateful_loader
from tests.support import files, jobs
from tests.support.files import tree
from tests.support.jobs import Job
from tests.support.marks import needs_fsdp2_full_state, needs_trainer_on_cpu_ranks
from tests.support.ranks import logged, run_ranks
from tests.support.trainers import new_trainer
from tests.training.frontends.test_drop_in import Tally

OUR_OWN = ("accel_ckpt", "model_info/", "run_state/", "unsharded/")
STATEFUL = DataLoaderConfiguration(use_stateful_dataloader=True, dispatch_batches=False)


def stock_names(folder):
    return sorted(name for name in tree(folder) if not name.startswith(OUR_OWN))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(16))


def save_both_ways(backend, root):
    accelerator = jobs.new_accelerator(backend, dataloader_config=STATEFUL)
    if backend in ("single", "ddp"):
        accelerator.scaler = torch.amp.GradScaler("cpu")
    job = Job(backend, accelerator=accelerator)
    accelerator.register_for_checkpointing(Tally(3))
    stream, _ = (accelerator.prepare(DataLoader(data, batch_size=2)) for data in (Stream(), range(16)))
    stream.set_sampler(sampler := SeedableRandomSampler(range(16), data_seed=7))
    job.train(1)
    accelerator.save_state(root / "stock")
    manager = CheckpointManager(accelerator, background=True)
    manager.save_state(root / "ours")
    sampler.initial_seed = 0
    manager.load_state(root / "ours")
    return stream.get_sampler().initial_seed


@pytest.mark.parametrize(
    "backend",
    [
        pytest.param("single", marks=pytest.mark.wider),
        "ddp",
        pytest.param("zero0", marks=pytest.mark.wider),
        pytest.param("zero2", marks=pytest.mark.wider),
        "zero3",
        "fsdp",
        pytest.param("fsdp-full", marks=[pytest.mark.wider, needs_trainer_on_cpu_ranks, needs_fsdp2_full_state]),
    ],
)
def test_the_manager_writes_the_files_of_stock(tmp_path, backend):
    seeds = run_ranks(save_both_ways, 1 if backend == "single" else 2, backend, tmp_path)
    assert stock_names(tmp_path / "ours") == stock_names(tmp_path / "stock")
    if backend != "single":  # Only a stream that is shared out has its sampler saved.
        assert (tmp_path / "ours/sampler.bin").is_file()
        assert seeds == [7, 7]


def train_one_step(backend, root, callback):
    new_trainer(backend, root, callback=callback, max_steps=1, save_steps=1).train()


@pytest.mark.parametrize(
    "backend",
    [
        pytest.param("single", marks=pytest.mark.wider),
        "ddp",
        pytest.param("zero0", marks=pytest.mark.wider),
        "zero2",
        pytest.param("zero3", marks=pytest.mark.wider),
        pytest.param("fsdp", marks=needs_trainer_on_cpu_ranks),
        pytest.param("fsdp-full", marks=[pytest.mark.wider, needs_trainer_on_cpu_ranks, needs_fsdp2_full_state]),
    ],
)
def test_the_callback_writes_the_files_of_stock(tmp_path, backend):
    for name, callback in (("stock", None), ("ours", ())):
        run_ranks(train_one_step, 1 if backend == "single" else 2, backend, tmp_path / name, callback)
    stock, ours = (set(stock_names(tmp_path / name / "checkpoint-1")) for name in ("stock", "ours"))
    assert stock <= ours
    # Where stock's folder is no model that `from_pretrained` can load, ours is.
    of_a_model = {"model.safetensors", "config.json", "generation_config.json", "training_args.bin"}
    assert {name for name in ours - stock if "token" not in name} <= of_a_model


def named_automatically(project, is_taken=False):
    config = ProjectConfiguration(project_dir=str(project), automatic_checkpoint_naming=True, total_limit=1)
    job = Job("single", project_config=config)
    manager, second = CheckpointManager(job.accelerator), CheckpointManager(job.accelerator)
    if is_taken:
        with pytest.raises(CheckpointError, match="Another job is saving to"):
            manager.save_state()
        return

    def is_locked():
        probe = "import fcntl, os, sys; fcntl.flock(os.open(sys.argv[1], 0), fcntl.LOCK_EX | fcntl.LOCK_NB)"
        return subprocess.run([sys.executable, "-c", probe, project / "checkpoints"], timeout=60).returncode != 0

    manager.save_state(), second.save_state()
    assert files.names(project) == ["checkpoints"]
    job.accelerator.load_state()
    with pytest.raises(TypeError, match="Unsupported optimizer map location passed"):
        manager.load_state(map_location="invalid")
    workers = iter(DataLoader(range(8), num_workers=1))
    next(workers)
    second.close()
    assert is_locked()
    manager.close()
    assert not is_locked()


def test_automatic_naming_locks_the_run_and_leaves_no_file(tmp_path):
    run_ranks(named_automatically, 1, tmp_path)
    other_job = WriterLock(tmp_path / "checkpoints")
    run_ranks(named_automatically, 1, tmp_path, is_taken=True)
    del other_job


def in_a_folder_for_each_rank(root):
    mock.patch("accel_ckpt.training.cluster.nodes.PATIENCE_SECONDS", 0.1).start()
    accelerator = jobs.new_accelerator("ddp", dataloader_config=STATEFUL)
    loader, manager = accelerator.prepare(DataLoader(range(32), batch_size=2)), CheckpointManager(accelerator)
    mend_stateful_loader(loader)
    own, rest = root / f"rank {accelerator.process_index}", []
    for index, batch in enumerate(loader):
        rest += batch.tolist() * (index > 2)
        if index == 2:
            manager.save_state(own)
    manager.load_state(own)
    assert [sample for batch in loader for sample in batch.tolist()] == rest
    Job("ddp", accelerator=accelerator)
    with pytest.raises(CheckpointError, match="Each would get only a part"):
        manager.save_state(own)
    return len(rest)


def test_a_folder_for_each_rank_is_taken_only_without_models(tmp_path):
    assert run_ranks(in_a_folder_for_each_rank, 2, tmp_path) == [10, 10]


class Fragments:
    """As an average of each rank's part of the ZeRO-3 weights."""

    def __init__(self, module):
        self.parts = [parameter.ds_tensor.clone() for parameter in module.parameters()]

    def state_dict(self):
        return {"parts": self.parts}

    def load_state_dict(self, state):
        self.parts = state["parts"]


def with_state_that_stock_loses(folder, seed):
    accelerator = jobs.new_accelerator("zero3")
    torch.manual_seed(seed)
    optimizer = torch.optim.AdamW((module := jobs.Net()).parameters())
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda tick: 1 / (1 + tick))
    accelerator.prepare(module, optimizer)
    accelerator.register_for_checkpointing(fragments := Fragments(module))
    manager = CheckpointManager(accelerator)
    (manager.load_state if seed else manager.save_state)(folder)
    return torch.cat(fragments.parts).view(torch.int16).tolist(), logged  # The padding may be NaN.


def test_each_rank_gets_its_own_object_back_and_a_lost_schedule_is_named(tmp_path):
    (first, log), (second, _) = run_ranks(with_state_that_stock_loses, 2, tmp_path, 0)
    assert first != second
    assert [parts for parts, _ in run_ranks(with_state_that_stock_loses, 2, tmp_path, 1)] == [first, second]
    assert sum("scheduler that is not saved" in line for line in log) == 1
