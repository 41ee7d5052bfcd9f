"""DeepSpeed's parallel layouts, against what the live jobs held."""

import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import accel_ckpt
from accel_ckpt.errors import UnsupportedError
from accel_ckpt.formats.zero.layout import keep_whole, place_together
from tests.support import files

DATA = files.DATA / "parallel"
SAMPLES = sorted(path.name for path in DATA.glob("ds*") if "muon" not in path.name)
AUTOTP, OLD_AUTOTP = "ds0.20.3-autotp2-zero1-w4", "ds0.16.4-autotp2-zero1-w2"
MOE, AUTOEP = "ds0.20.3-moe-ep2-zero2-w4", "ds0.20.3-autoep2-zero3-w4"
PIPELINE, NVME = "ds0.20.3-pipe2-zero1-w4", "ds0.20.3-offload-nvme-zero3-w2"


def tag_of(name, folder):
    return next(files.sample(f"parallel/{name}/checkpoint", folder).glob("global_step*"))


def assert_same_bits(tensors, expected):
    assert tensors.keys() - {"lm_head.weight"} == expected.keys() - {"lm_head.weight"}  # It may be a tied alias.
    for name, tensor in expected.items():
        assert tensors[name].shape == tensor.shape, name
        assert tensors[name].read().tobytes() == tensor.flatten().view(torch.uint8).numpy().tobytes(), name


@pytest.mark.parametrize("name", SAMPLES)
def test_reads_the_model_as_it_was_before_it_was_split(name, tmp_path):
    source, weights = DATA / name / "checkpoint", load_file(DATA / name / "weights.safetensors")
    checkpoint, slots = accel_ckpt.open_checkpoint(source), ("exp_avg", "exp_avg_sq")
    assert_same_bits(checkpoint.tensors(), weights)
    moments = {f"{name}.{slot}": tensor for slot in slots for name, tensor in checkpoint.tensors(role=slot).items()}
    assert_same_bits(moments, load_file(DATA / name / "optimizer.safetensors"))
    assert accel_ckpt.inspect(source).world_size == int(name.rpartition("-w")[2])
    accel_ckpt.convert(source, tmp_path / "out", dtype="float32")
    converted = load_file(tmp_path / "out/model.safetensors")
    assert all(torch.equal(converted[name], tensor.float()) for name, tensor in weights.items())
    assert accel_ckpt.diff(source, tmp_path / "out").equal
    assert accel_ckpt.verify(source).ok


@pytest.mark.parametrize(
    "name",
    [
        "ds0.20.3-autotp2-fused-zero2-w2",
        pytest.param(
            AUTOEP, marks=pytest.mark.needs("transformers", "5", "its Mixtral has other weights than the sample's")
        ),
    ],
)
def test_converts_to_a_model_that_transformers_loads(name, tmp_path):
    from transformers import AutoModelForCausalLM

    accel_ckpt.convert(DATA / name / "checkpoint", tmp_path / "out", config=DATA / name / "model")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.float32).state_dict()
    for key, master in load_file(DATA / name / "weights.safetensors").items():
        assert torch.equal(loaded[key], master.bfloat16().float()), key


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        (AUTOTP, "tensor-parallel 2"),
        (MOE, "expert-parallel 2"),
        (PIPELINE, "pipeline-parallel 2"),
        (NVME, "NVMe offload"),
        ("ds0.16.4-mics2-zero3-w4", "MiCS shards of 2"),
    ],
)
def test_inspect_names_the_layout(name, layout):
    assert accel_ckpt.inspect(DATA / name / "checkpoint").models[0].layout == layout


@pytest.mark.parametrize("harm", ["missing", "cut short"])
@pytest.mark.parametrize("name", [AUTOTP, MOE, AUTOEP, PIPELINE, NVME])
def test_verify_names_any_harmed_file(name, harm, tmp_path):
    tag = tag_of(name, tmp_path)
    for relative, content in files.tree(tag).items():
        file = tag / relative
        if re.search(r"pp_rank_[12]|expert_[12]|exp_avg", relative):  # The first and the last of a kind will do.
            continue
        file.unlink() if harm == "missing" else files.cut_short(file)
        report = accel_ckpt.verify(tag.parent)
        if (relative, harm) == ("layer_00-model_states.pt", "missing"):
            assert any("tied_modules.embed" in note for note in report.notes)
        else:
            assert [(problem.file, problem.kind) for problem in report.problems] == [(str(file), harm)]
        file.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "pattern"),
    [(AUTOTP, "*rank_1_mp_*"), (AUTOTP, "mp_*"), (MOE, "layer_1_expert_[12]*"), (PIPELINE, "layer_0[13]*")],
)
def test_swapped_files_are_reported_and_not_converted(name, pattern, tmp_path):
    tag = tag_of(name, tmp_path)
    files.swap(*(pair := sorted(tag.glob(pattern))))
    found = [(problem.file, problem.kind) for problem in accel_ckpt.verify(tag).problems]
    assert found == [(str(file), "mixed up") for file in pair]
    with pytest.raises(accel_ckpt.CheckpointError, match="swapped"):
        accel_ckpt.convert(tag, tmp_path / "out")


def newer_map(state):
    state["universal_checkpoint_info"]["affine_map"]["version"] = 2


def scaled_piece(state):
    entry = next(iter(state["universal_checkpoint_info"]["affine_map"]["params"].values()))
    entry["ranks"][1]["pieces"][0]["scale"] = 0.5


def other_names(state):
    for named in (state["module"], *state["param_shapes"]):
        for key in list(named):
            named[key.replace("o_proj", "dense")] = named.pop(key)


@pytest.mark.parametrize(("name", "change"), [(AUTOTP, newer_map), (AUTOTP, scaled_piece), (OLD_AUTOTP, other_names)])
def test_an_unknown_split_is_refused_and_is_no_damage(name, change, tmp_path):
    tag = tag_of(name, tmp_path)
    for file in tag.glob("mp_*"):
        change(state := torch.load(file, weights_only=False))
        torch.save(state, file)
    assert accel_ckpt.verify(tag).ok
    with pytest.raises(UnsupportedError):
        accel_ckpt.convert(tag, tmp_path / "out")


@pytest.mark.parametrize("name", [AUTOTP, MOE, AUTOEP, PIPELINE, NVME])
def test_recover_and_universal_refuse_what_they_would_get_wrong(name, tmp_path):
    with pytest.raises(UnsupportedError, match="recover cannot repair"):
        accel_ckpt.recover(DATA / name / "checkpoint", tmp_path / "out")
    if name != NVME:
        with pytest.raises(UnsupportedError, match="no universal checkpoint"):
            accel_ckpt.convert(DATA / name / "checkpoint", tmp_path / "out", to="universal")
    assert not (tmp_path / "out").exists()


def test_muons_momentum_is_a_slot_of_each_matrix():
    """After one step it is half the gradient, which the sample has from plain autograd."""
    sample = DATA / "ds0.20.3-muon-zero1-w3"
    momenta = accel_ckpt.open_checkpoint(sample / "checkpoint").tensors(role="momentum_buffer")
    expected = load_file(sample / "optimizer.safetensors")
    assert {f"{name}.momentum_buffer" for name in momenta} == expected.keys()
    for name, tensor in momenta.items():
        np.testing.assert_allclose(tensor.numpy().astype("float32"), expected[f"{name}.momentum_buffer"], rtol=0.02)


def test_whole_copies_are_read_from_the_ranks_that_own_their_elements():
    # Rank 0 keeps parameters 0 and 1, rank 1 only 1, and rank 2 keeps 1 and 2.
    copies = keep_whole(place_together([3, 10, 4], run=6))
    pieces = [[piece[:2] for piece in copy.pieces(0, copy.owned.numel)] for copy in copies]
    assert pieces == [[(0, 0)], [(0, 3), (1, 3), (2, 9)], [(2, 10)]]
