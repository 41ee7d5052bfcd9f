"""`diff` names the layer that moved, with numbers that torch agrees with."""

import json

import pytest
import torch
from safetensors.torch import save_file

from accel_ckpt import CheckpointManager, diff
from tests.support import jobs
from tests.support.command import command
from tests.support.marks import needs_newer_dtypes
from tests.support.ranks import run_ranks


def saved(folder, first, second):
    save_file(first, folder / "a.safetensors")
    save_file(second, folder / "b.safetensors")
    return folder / "a.safetensors", folder / "b.safetensors"


def relative(first, second):
    first, second = (torch.cat([tensor.double().flatten() for tensor in side]) for side in (first, second))
    return float((second - first).norm() / first.norm())


@pytest.mark.parametrize(("dtype", "scale"), [(torch.float32, 1), (torch.bfloat16, 1), (torch.float32, 1e-30)])
def test_tensors_and_layers_go_by_relative_change(tmp_path, monkeypatch, dtype, scale):
    monkeypatch.setattr("accel_ckpt.view.BLOCK", 4 * 101)
    torch.manual_seed(0)
    noise = {"net.layers.1.up.weight": 0.1, "net.layers.1.norm.weight": 0, "net.layers.10.up.weight": 0.5}
    noise |= {"net.layers.2.experts.0.weight": 0.02, "net.layers.2.experts.1.weight": 0.9, "head.weight": 0.05}
    first = {name: torch.randn(30, 20) * scale * (1000 if name == "head.weight" else 1) for name in noise}
    second = {name: (t + torch.randn_like(t) * t.abs().mean() * noise[name]).to(dtype) for name, t in first.items()}
    found = diff(*saved(tmp_path, first, second))
    first = {name: tensor.to(dtype) for name, tensor in first.items()}
    assert [each.name for each in found.differences] == sorted(filter(noise.get, noise), key=noise.get, reverse=True)
    for each in found.differences:
        a, b = first[each.name].double(), second[each.name].double()
        assert each.change.relative == pytest.approx(relative([a], [b]), rel=1e-5)
        assert each.change.largest == pytest.approx(float((a - b).abs().max()), rel=1e-6, abs=0)
        assert (each.change.differing, each.change.values) == (int((a != b).sum()), 600)
    assert [layer.name for layer in found.layers] == ["net.layers.2", "net.layers.10", "net.layers.1", "head"]
    for layer in found.layers:
        sides = ([t for name, t in side.items() if name.startswith(f"{layer.name}.")] for side in (first, second))
        assert layer.change.relative == pytest.approx(relative(*sides), rel=1e-5)


def test_a_container_is_no_layer_and_a_count_is_no_weight(tmp_path):
    def block():
        return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))

    body = torch.nn.ModuleDict({"embed": torch.nn.Embedding(3, 4), "layers": torch.nn.ModuleList([block(), block()])})
    first = torch.nn.Sequential(body, torch.nn.Linear(4, 2)).state_dict()
    second = {name: t * 1.01 if t.is_floating_point() else t + 500 for name, t in first.items()}
    second["0.embed.weight"] = first["0.embed.weight"] * 1.5
    second["0.layers.1.0.weight"] = first["0.layers.1.0.weight"] * 9
    found = diff(*saved(tmp_path, first, second))
    changes = {layer.name: layer.change.relative for layer in found.layers}
    assert list(changes)[:2] == ["0.layers.1", "0.embed"] and changes.keys() >= {"0.layers.0", "1"}
    assert changes["0.layers.0"] == pytest.approx(0.01, rel=1e-3)
    assert "0.layers.0.1.num_batches_tracked" in [each.name for each in found.differences]


def test_nan_leads_and_all_numbers_in_json_are_finite(tmp_path):
    nan, inf = float("nan"), float("inf")
    first = {"a.bias": [0.0, 0], "b.mask": [-inf, nan, 1], "c.weight": [3.0, 4, 1], "d.shape": [1.0], "e.n": [2**60]}
    second = {"a.bias": [0.0, 2], "b.mask": [-inf, nan, 1], "c.weight": [3.0, 4.5, nan], "d.shape": [1.0, 1]}
    sides = ({name: torch.tensor(v) for name, v in side.items()} for side in (first, second | {"e.n": [2**60 + 1]}))
    paths = saved(tmp_path, *sides)
    outcome = command("diff", *paths, "--json")
    changes = {each["name"]: each["change"] for each in json.loads(outcome.out)["differences"]}
    assert list(changes) == ["c.weight", "a.bias", "e.n", "d.shape"]
    assert (changes["c.weight"]["not_finite"], changes["c.weight"]["distance"]) == (1, 0.5)
    assert (changes["a.bias"]["relative"], changes["e.n"]["differing"], changes.pop("d.shape")) == (1, 1, None)
    assert all(isinstance(number, int | float) for change in changes.values() for number in change.values())
    assert "The weights changed most in c: NaN or Inf." in command("diff", *paths).out


@pytest.mark.parametrize(
    "name", ["bool", "int8", "float8_e4m3fn", "float16", "float64", pytest.param("complex64", marks=needs_newer_dtypes)]
)
def test_other_types_are_measured_too(tmp_path, name):
    first, second = (torch.tensor(values).to(getattr(torch, name)) for values in ([1.0, 1, 1, 1], [1.0, 1, 1, 0]))
    others = {"empty": torch.zeros(0, 3), "scalar": torch.tensor(2.0)}
    (found,) = diff(*saved(tmp_path, {"w": first} | others, {"w": second} | others)).differences
    assert (found.change.relative, found.change.largest, found.change.differing) == (0.5, 1, 1)


def save_around_a_spike(folder, backend, is_ours):
    job = jobs.Job(backend, kind="llama")
    save = CheckpointManager(job.accelerator).save_state if is_ours else job.accelerator.save_state
    job.train(2)
    save(folder / "before")
    job.train(1)
    job.module.model.layers[1].mlp.down_proj.weight.data.mul_(30)
    save(folder / "after")


@pytest.mark.parametrize(("backend", "is_ours"), [("zero3", True), ("single", False)])
def test_optimizer_state_is_ranked_apart_from_the_weights_or_left_out(tmp_path, backend, is_ours):
    run_ranks(save_around_a_spike, 1, tmp_path, backend, is_ours)
    both, weights = (diff(tmp_path / "before", tmp_path / "after", optimizer=wanted) for wanted in (True, False))
    assert list(dict.fromkeys(layer.role for layer in both.layers)) == ["weight", "exp_avg", "exp_avg_sq"]
    assert weights.layers == tuple(layer for layer in both.layers if layer.role == "weight")
    assert diff(tmp_path / "after", tmp_path / "after").equal
    assert "EXP_AVG_SQ" in command("diff", tmp_path / "before", tmp_path / "after").out
    assert "exp_avg" not in command("diff", tmp_path / "before", tmp_path / "after", "--no-optimizer").out.lower()
    if not is_ours:  # Under ZeRO, the masters know nothing of a change to the live weights.
        assert weights.layers[0].name == "model.layers.1"
        moments = [torch.load(tmp_path / name / "optimizer.bin")["state"][3]["exp_avg"] for name in ("before", "after")]
        (found,) = (each for each in both.differences if each.name == "optimizer.parameter_3 (exp_avg)")
        assert found.change.relative == pytest.approx(relative(moments[:1], moments[1:]), rel=1e-5)
