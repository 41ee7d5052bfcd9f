"""Export plans as data, against running the traced code on real tensors."""

import itertools
import json
import pickle
import subprocess
import sys
from dataclasses import replace

import pytest
import safetensors.torch
import torch

from accel_ckpt.dtypes import BY_NAME
from accel_ckpt.errors import DamageError, UnsupportedError
from accel_ckpt.export.hf import save_rules
from accel_ckpt.export.hf.torch_tensors import LiveTensor, to_torch
from accel_ckpt.export.hf.trace_save import trace
from accel_ckpt.export.plan import ExportPlan, ParameterIndex
from accel_ckpt.view import ModelView
from tests.support import jobs
from tests.support.files import tree
from tests.support.jobs import assert_same_tensors

SHAPES = {"fused": (3, 4, 5), "a": (4, 3), "b": (3, 2), "unused": (2,)}


def moves(state):
    gate, up = state["fused"].chunk(2, dim=1)
    return {
        "gate": gate.contiguous()[1],
        "up": up.transpose(1, 2).contiguous(),
        "joined": torch.cat([state["a"], state["b"].T]),
        "rope": state["a"].view(2, 2, 3).transpose(0, 1).reshape(4, 3),
        "cloned": state["fused"].permute(2, 0, 1).clone(),
        "swapped": torch.cat([up, gate[:, :0], gate[:, :1], gate], dim=1),
        "columns": torch.cat([state["a"][:3], state["b"]], dim=-1),
        "nested": torch.stack([torch.cat([gate, up]), torch.cat([up, gate])], dim=-1).transpose(0, 1),
    }


def computes(state):
    a, b = state["a"], state["b"]
    return {
        "scaled": (a.T * 2 + 1).contiguous(),
        "clamped": a.clamp(min=0, max=float("inf")),
        "picked": a[torch.tensor([2, 0])],
        "listed": a[:, [2, 0]][[True, False, False, True]],
        "reversed": a.index_select(0, torch.arange(3, -1, -1, device=a.device)),
        "order": b.sort(dim=0, stable=True).indices,
        "half": a.to(torch.float16),
        "padded": torch.cat([a, torch.zeros_like(a, memory_format=torch.contiguous_format)]),
    }


@pytest.fixture
def state():
    return {name: torch.randn(shape).bfloat16() for name, shape in SHAPES.items()}


def view_of(state):
    return ModelView("live", {name: LiveTensor(tensor) for name, tensor in state.items()})


def traced(rearrange):
    return ExportPlan(ParameterIndex(SHAPES), {"": trace(rearrange, SHAPES)}, files={"spiece.model": b"\xff\xfe\0"})


@pytest.mark.parametrize("rearrange", [moves, computes])
def test_tracing_replays_slices_transposes_joins_and_other_operations(state, rearrange):
    expected = rearrange(state)
    tensors = traced(rearrange).apply(view_of(state))[""]
    assert_same_tensors({name: to_torch(tensor.numpy()) for name, tensor in tensors.items()}, expected)


def test_a_join_reads_any_range_and_no_more_than_that(state):
    tensor, flat = traced(moves).apply(view_of(state))[""]["swapped"], moves(state)["swapped"].flatten()
    for start, stop in itertools.combinations(range(len(flat) + 1), 2):
        assert torch.equal(to_torch(tensor.read(start, stop)), flat[start:stop])
    huge = {"a": (1 << 40, 3), "b": (1 << 40, 3)}
    plan = ExportPlan(ParameterIndex(huge), {"": trace(lambda s: {"ab": torch.cat([s["a"], s["b"]], 1)}, huge)})
    view = view_of({"a": state["a"], "b": state["a"] + 1})
    for name, weight in view.weights.items():
        weight.shape = huge[name]  # Only the first rows exist, so reading it all would fail.
    assert torch.equal(to_torch(plan.apply(view)[""]["ab"].read(0, 6)), torch.cat([state["a"][0], state["a"][0] + 1]))


@pytest.mark.parametrize("rearrange", [moves, computes])
def test_a_plan_survives_json_and_pickle_and_needs_torch_only_to_compute(tmp_path, state, rearrange):
    plan = traced(rearrange)
    assert ExportPlan.from_json(plan.to_json(), "plan.json") == plan == pickle.loads(pickle.dumps(plan))
    plan.write(view_of(state), tmp_path / "here", lambda _: None, "The model")
    (tmp_path / "plan.json").write_bytes(plan.to_json())
    safetensors.torch.save_file(state, tmp_path / "weights.safetensors")
    script = """
import pathlib, sys
from accel_ckpt.export.plan import ExportPlan
from accel_ckpt.formats.safetensors import read_safetensors
from accel_ckpt.location import LocalPath
from accel_ckpt.view import ModelView
folder = pathlib.Path(sys.argv[1])
view = ModelView("file", read_safetensors(LocalPath(folder / "weights.safetensors")))
ExportPlan.from_json((folder / "plan.json").read_bytes(), "").write(view, folder / "there", lambda _: None, "")
print("torch" in sys.modules)
"""
    imported = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True, timeout=60)
    assert imported.strip() == str(rearrange is computes)
    assert tree(tmp_path / "there") == tree(tmp_path / "here")
    assert tree(tmp_path / "there")["spiece.model"] == b"\xff\xfe\0"


@pytest.mark.parametrize("kind", ["tied", "mixtral", "lora"])
def test_a_reloaded_plan_and_its_sources_alone_give_what_save_pretrained_writes(tmp_path, kind):
    model = jobs.new_model(kind)
    plan = save_rules.plan_of(model, save_rules.index_of(model))
    plan = plan.with_files(save_rules.config_files(model), BY_NAME["bfloat16"])
    view = view_of({name: model.state_dict()[name] for name in plan.sources})
    ExportPlan.from_json(plan.to_json(), "plan.json").write(view, tmp_path / "ours", lambda _: None, "The model")
    model.bfloat16().save_pretrained(tmp_path / "theirs")
    for name in ["adapter_model.safetensors"] if kind == "lora" else ["model.safetensors", "config.json"]:
        assert tree(tmp_path / "ours")[name] == tree(tmp_path / "theirs")[name]
    assert set(plan.sources) <= {name for name, p in model.named_parameters(remove_duplicate=False) if p.requires_grad}


def test_a_view_that_does_not_fit_the_sources_is_refused(state):
    assert traced(moves).sources == ["fused", "a", "b"]
    with pytest.raises(UnsupportedError, match=r"whole model: fused is missing, b is \[4, 3\], not \[3, 2\]"):
        traced(moves).apply(view_of({"a": state["a"], "b": state["a"]}))


@pytest.mark.parametrize("operator", ["from_file.default", "save.default", "__class__.__init__", "load_library", ""])
def test_a_plan_may_name_only_atens_tensor_operators(state, operator):
    content = json.loads(traced(lambda state: {"a": state["a"] + 1}).to_json())
    content["outputs"][""]["a"]["source"]["operator"] = operator
    with pytest.raises(UnsupportedError, match="not a tensor operator"):
        ExportPlan.from_json(json.dumps(content).encode(), "plan.json").apply(view_of(state))[""]["a"].read()


def test_a_file_that_is_no_plan_or_points_outside_its_folder_is_damaged():
    plan = traced(moves)
    changes = [{"files": {"../config.json": b""}}, {"stem": "/model"}, {"outputs": {"..": {}}}, {"shard_bytes": "big"}]
    for content in [plan.to_json()[:-9], *(replace(plan, **change).to_json() for change in changes)]:
        with pytest.raises(DamageError, match=r"plan\.json is not an export plan"):
            ExportPlan.from_json(content, "plan.json")
