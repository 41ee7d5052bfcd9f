"""DeepSpeed's universal format, judged by DeepSpeed's own loader."""

import pytest
import torch
from safetensors.torch import load_file

import accel_ckpt
from tests.support.command import command
from tests.support.files import DATA
from tests.support.jobs import Job, assert_same_tensors, full_state
from tests.support.ranks import run_ranks


def test_the_sample_that_ds_to_universal_dies_on(tmp_path):
    sample = DATA / "ds0.14.5-zero3-w3-two-groups-frozen"
    outcome = command("convert", sample / "checkpoint", tmp_path, "--to", "universal")
    assert outcome.status == 0
    for fault in ("frozen parameters (tower.bias", "the first group's weight_decay", "count runs fast"):
        assert fault in outcome.err
    expected = load_file(sample / "optimizer.safetensors")
    files = {name: tmp_path / "zero" / "/".join(name.rsplit(".", 1)) for name in expected}
    assert_same_tensors({name: torch.load(f"{file}.pt", mmap=True) for name, file in files.items()}, expected)
    assert command("convert", sample / "checkpoint", tmp_path, "--to", "universal").status == 1


def save(folder, backend):
    job = Job(backend)
    job.train(2)
    job.accelerator.save_state(folder)
    return full_state(job)["tensors"]


def load(folder, backend):
    job = Job(backend, seed=1, config={"checkpoint": {"load_universal": True}})
    job.model.load_checkpoint(str(folder), load_module_strict=False)
    return full_state(job)["tensors"], job.model.global_steps, job.train(1)


@pytest.mark.parametrize(
    "backend",
    [
        pytest.param(
            "zero2",
            marks=[
                pytest.mark.wider,
                pytest.mark.needs("deepspeed", "0.20", "its accessor then returns a moment for the masters"),
            ],
        ),
        pytest.param(
            "zero3", marks=pytest.mark.needs("deepspeed", "0.20", "its stage 3 loader fails on several groups")
        ),
    ],
)
def test_stock_deepspeed_loads_it_on_other_ranks(tmp_path, backend):
    saved = run_ranks(save, 2, tmp_path / "saved", backend)[0]
    accel_ckpt.convert(tmp_path / "saved", tmp_path / "universal", to="universal")
    loaded, step, _ = run_ranks(load, 3, tmp_path / "universal", backend)[2]
    trained = [name for name in saved if name.startswith(("master", "exp_avg"))]
    assert_same_tensors({name: loaded[name] for name in trained}, {name: saved[name] for name in trained})
    assert step == 2
